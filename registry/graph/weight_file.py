"""Keeps a model's own weights in an unnamed temporary file, and so out of memory.

A plan runs on packed copies. It needs the originals only for another shape, or to be pickled.
"""

import mmap
import tempfile
from collections.abc import Iterable, Sequence

import numpy as np

from registry.backends.device_views import storage_of
from registry.core import settings
from registry.core.dtypes import Array

#: Less is not worth a file, which takes a descriptor for as long as the model lives.
_LEAST_BYTES, _LEAST_TOTAL_BYTES = 2**12, 2**22


class _Mapping(mmap.mmap):
    """A mapped weight file. Unlike a user's mapping, which may hold changes, it can drop pages."""


def moved_to_file(arrays: Sequence[Array]) -> list[Array]:
    """Copy large arrays to a file, and return read-only views of it. With no room, they stay."""
    large = {k: each for k, each in enumerate(arrays) if each.nbytes >= _LEAST_BYTES}
    if sum(each.nbytes for each in large.values()) < _LEAST_TOTAL_BYTES:
        return list(arrays)
    offsets = {}
    try:
        with tempfile.TemporaryFile() as file:
            for k, array in large.items():
                offsets[k] = file.seek(-file.tell() % 64, 1)
                file.write(array.reshape(-1).view(np.uint8).data)
            file.flush()
            memory = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        settings.log(f"the model's weights stay in memory: {error}")
        return list(arrays)
    return [
        np.ndarray(each.shape, each.dtype, memory, offsets[k]) if k in large else each
        for k, each in enumerate(arrays)
    ]


def drop_pages(*arrays: Array | None) -> None:
    """For the files that any of these lie in, give back the pages that reading has brought in."""
    owners: Iterable[object] = map(storage_of, arrays)
    for own in {each for each in owners if isinstance(each, _Mapping)}:
        own.madvise(mmap.MADV_DONTNEED)


def in_memory(array: Array) -> Array:
    """The array, contiguous and in ordinary memory, where a kernel will not wait for the disk."""
    storage: object = storage_of(array)
    return array.copy() if isinstance(storage, _Mapping) or not array.flags.c_contiguous else array
