"""Arrays placed where a stray access shows: against guard pages, or among poisoned bytes."""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from registry.backends.interface import HOST
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.keys import Place
from registry.tensor.asarray import asarray
from registry.tensor.layout import LaidOutArray
from registry.tensor.tensor import Tensor, array_of

_MARGIN = 64  # elements; a GPU has no guard pages


def fenced(array: Array, at_end: bool) -> Array:
    """A copy whose last (or first) byte touches a page that may not be read."""
    room = -(-max(array.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    for offset in (0, mmap.PAGESIZE + room):
        if libc.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0):
            raise OSError(ctypes.get_errno(), "a guard page could not be set")
    start = mmap.PAGESIZE + (room - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def poison(shape: Shape, dtype: NumPyType, byte: int) -> Array:
    if dtype.kind == "b":
        return np.full(shape, byte & 1, dtype)
    return np.full(shape, np.full(dtype.itemsize, byte, np.uint8).view(dtype)[0], dtype)


class Buffer:
    """An array inside a larger block, on a place. `argument` is what the op gets."""

    def __init__(self, array: Array, place: Place, strided: bool, at_end: bool) -> None:
        shape, self._view = self._arranged(array.shape, place, strided)
        self._before = poison(shape, array.dtype, 0x7D)
        self._view(self._before)[...] = array
        self._block: Any
        if place == HOST.place:
            self._block = fenced(self._before, at_end)
            self.argument: Any = self._view(self._block)
        else:
            self._block = asarray(self._before, place)
            self.argument = Tensor(LaidOutArray(self._view(array_of(self._block))))

    @staticmethod
    def _arranged(
        shape: Shape, place: Place, strided: bool
    ) -> tuple[Shape, Callable[[Array], Array]]:
        if strided and shape:  # transposed, with gaps, and backwards along the first axis
            return (*shape[::-1], 2), lambda block: block[..., 0].T[::-1]
        margin, size = 0 if place == HOST.place else _MARGIN, int(np.prod(shape))
        return (size + 2 * margin,), lambda block: block[margin : margin + size].reshape(shape)

    def _now(self) -> Array:
        return np.array(self._block.numpy() if isinstance(self._block, Tensor) else self._block)

    def values(self) -> Array:
        return self._view(self._now())

    def was_written(self, inside: bool) -> bool:
        """Whether the block has changed; the array's own elements count only if `inside`."""
        now = self._now()
        if not inside:
            self._view(now)[...] = self._view(self._before)
        return now.tobytes() != self._before.tobytes()
