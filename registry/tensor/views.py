"""Device memory described as a NumPy array, so that one code path slices and broadcasts both."""

import math
from typing import Any

import numpy as np

from registry.backends.cuda.memory import Pooled, Storage
from registry.backends.cuda.stream import Stream
from registry.backends.native import native
from registry.core.dtypes import Array, NumPyType, Shape


class DeviceView(np.ndarray[Any, Any]):
    """Its elements cannot be read on the host, so it never reaches a user."""

    __array_ufunc__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on GPU {storage_of(self).device}>"

    __str__ = __repr__


def device_view(
    storage: Storage, address: int, shape: Shape, dtype: NumPyType, strides: Shape | None = None
) -> Array:
    view: Array = native().view(DeviceView, storage, address, shape, strides, dtype)
    return view


def storage_of(view: Any) -> Storage:
    while isinstance(view, np.ndarray):
        view = view.base
    return view  # type: ignore[no-any-return]


def device_of(array: Array) -> int | None:
    return storage_of(array).device if isinstance(array, DeviceView) else None


def memory_order(array: Array) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def is_dense(array: Array) -> bool:
    """Whether the elements fill one block of memory, in some order of the axes."""
    return array.flags.c_contiguous or array.transpose(memory_order(array)).flags.c_contiguous


def restrided(array: Array, shape: Shape, strides: Shape) -> Array:
    """Another view of the memory that starts where `array` does."""
    address = native().address(array)
    if isinstance(array, DeviceView):
        return device_view(storage_of(array), address, shape, array.dtype, strides)
    view: Array = native().view(np.ndarray, array, address, shape, strides, array.dtype)
    return view


def aligned(shape: Shape, dtype: NumPyType, stream: Stream | None) -> Array:
    """It starts on a cache line, so that no whole vector straddles two."""
    if stream:
        return empty(shape, dtype, None, stream)
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(nbytes + 64, np.uint8)
    return memory[-native().address(memory) % 64 :][:nbytes].view(dtype).reshape(shape)


def empty(shape: Shape, dtype: NumPyType, like: Array | None, stream: Stream | None) -> Array:
    """On the stream's GPU, or with none on the host. The axes lie in memory as those of `like`."""
    if like is not None and not like.flags.c_contiguous:
        order = memory_order(like)
        made = empty(tuple(shape[axis] for axis in order), dtype, None, stream)
        return made.transpose(np.argsort(order))
    if stream is None:
        return np.empty(shape, dtype)
    storage = Pooled(stream._queue, math.prod(shape) * dtype.itemsize)
    return device_view(storage, storage.address, shape, dtype)
