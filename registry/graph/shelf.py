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


class _Shelf(mmap.mmap):
    """Unlike a user's own mapping, which may hold changes, this one can drop its pages."""


def shelved(arrays: Sequence[Array]) -> list[Array]:
    """Read-only arrays with the same values. With no room for a file, they are the same arrays."""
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
            memory = _Shelf(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        settings.log(f"the model's weights stay in memory: {error}")
        return list(arrays)
    return [
        np.ndarray(each.shape, each.dtype, memory, offsets[k]) if k in large else each
        for k, each in enumerate(arrays)
    ]


def release(*arrays: Array | None) -> None:
    """For the files that any of these lie in, give back the pages that reading has brought in."""
    owners: Iterable[object] = map(storage_of, arrays)
    for own in {each for each in owners if isinstance(each, _Shelf)}:
        own.madvise(mmap.MADV_DONTNEED)


def taken(array: Array) -> Array:
    """The array, contiguous and in ordinary memory, where a kernel will not wait for the disk."""
    storage: object = storage_of(array)
    return array.copy() if isinstance(storage, _Shelf) or not array.flags.c_contiguous else array
