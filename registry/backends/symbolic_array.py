"""The stand-in for an array while a planner is recorded on a tape (core/tape/).

It has no memory, and its sizes may be Taped. It gives the views that a NumPy array would. Anything
that needs its elements or its address fails, and the planner is then run on real arrays.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import NumPyType, Shape
from registry.core.tape import CannotTape, same, simplest, stays_equal

_Test = Callable[[Any, Any], bool]


@dataclass(eq=False)
class Memory:
    """What some stand-ins are views of. It overlaps no other that is written."""

    #: Which of a launch's pointers gives its address, or None if its views' offsets are addresses.
    pointer: int | None = None


class Address(NamedTuple):
    """Where a stand-in starts."""

    memory: Memory
    offset: int


def dense_strides(shape: Sequence[int], itemsize: int) -> Shape:
    strides = [itemsize]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[: len(shape)][::-1])


class _Flags:
    aligned = True

    def __init__(self, array: "SymbolicArray") -> None:
        self._array, self.writeable = array, array.is_writeable

    @property
    def c_contiguous(self) -> bool:
        array = self._array
        dense = dense_strides(array.shape, array.itemsize)
        axes = zip(array.shape, array.strides, dense, strict=True)
        return (
            all(same(size, 1) or stride == own or size == 1 for size, stride, own in axes)
            or not array.size
        )

    @property
    def forc(self) -> bool:
        return self.c_contiguous or self._array.T.flags.c_contiguous


class SymbolicArray:
    """An array that lies `offset` bytes into some Memory. With no strides, it is in C order."""

    __array_ufunc__ = None

    def __init__(
        self,
        memory: Memory,
        offset: int,
        shape: Sequence[int],
        dtype: NumPyType,
        strides: Sequence[int] | None = None,
        is_writeable: bool = True,
    ) -> None:
        self.memory, self.offset, self.dtype, self.is_writeable = (
            memory,
            offset,
            dtype,
            is_writeable,
        )
        self.shape, self.ndim, self.itemsize = tuple(shape), len(shape), dtype.itemsize
        self.strides = dense_strides(shape, dtype.itemsize) if strides is None else tuple(strides)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def flags(self) -> _Flags:
        return _Flags(self)

    @property
    def T(self) -> "SymbolicArray":
        return self.transpose(range(self.ndim)[::-1])

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise CannotTape("the planner reads an array's elements")

    __bool__ = __iter__ = __array__

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.shape:
            return self.shape
        if function is np.ndim:
            return self.ndim
        if function is np.may_share_memory:
            return getattr(args[0], "memory", None) is getattr(args[1], "memory", None)
        if function is np.broadcast_to:
            shape = tuple(args[1] if args[1:] else kwargs["shape"])
            return SymbolicArray(
                self.memory, self.offset, shape, self.dtype, self.strides_in(shape), False
            )
        raise CannotTape(f"the planner gives an array to {function.__name__}")

    def strides_in(self, shape: Shape) -> Shape:
        """Its strides once it is broadcast to a shape."""
        if (added := len(shape) - self.ndim) < 0:
            raise ValueError("the array has too many axes to be broadcast")
        strides = [0] * added
        for own, stride, size in zip(self.shape, self.strides, shape[added:], strict=True):
            if not same(own, 1) and own == size:
                strides.append(stride)
            elif own == 1:
                strides.append(0)
            else:
                raise ValueError("the array cannot be broadcast to that shape")
        return tuple(strides)

    def restrided(
        self, shape: Sequence[int], strides: Sequence[int] | None, offset: int = 0
    ) -> "SymbolicArray":
        start = self.offset + offset
        return SymbolicArray(self.memory, start, shape, self.dtype, strides, self.is_writeable)

    def transpose(self, *order: Any) -> "SymbolicArray":
        axes = list(order[0] if len(order) == 1 and not isinstance(order[0], int) else order)
        axes = axes if order else list(range(self.ndim))[::-1]
        if sorted(k % self.ndim for k in axes) != list(range(self.ndim)):
            raise ValueError("the axes do not match the array")
        return self.restrided([self.shape[k] for k in axes], [self.strides[k] for k in axes])

    def swapaxes(self, a: int, b: int) -> "SymbolicArray":
        order = list(range(self.ndim))
        order[a], order[b] = order[b], order[a]
        return self.transpose(order)

    def reshape(self, *sizes: Any, copy: bool | None = None) -> "SymbolicArray":
        shape = list(sizes[0] if len(sizes) == 1 and not isinstance(sizes[0], int) else sizes)
        for k, size in enumerate(shape):
            if size == -1:
                shape[k] = self.size // math.prod(shape[:k] + shape[k + 1 :])
        if math.prod(shape) != self.size:
            raise ValueError("the array cannot be reshaped to that size")
        if stays_equal(self.strides, dense_strides(self.shape, self.itemsize)):
            return self.restrided(shape, None)
        if (strides := self._strides_as(shape, stays_equal, same)) is not None:
            return self.restrided(shape, strides)
        if self.flags.c_contiguous:
            return self.restrided(shape, None)
        if (strides := self._strides_as(shape, operator.eq, operator.eq)) is not None:
            return self.restrided(shape, strides)
        if copy is False:
            raise ValueError("the array cannot be reshaped without a copy")
        raise CannotTape("the planner copies an array")

    def _strides_as(self, shape: Sequence[int], equal: _Test, is_size: _Test) -> list[int] | None:
        """The strides of a view in another shape, whose axes must cut up this one's even runs.

        The two tests may miss an equality, and then it may miss a view.
        """
        runs: list[tuple[int, int]] = []  # each a length and a stride, innermost first
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if same(size, 1):
                continue
            if runs and equal(stride, runs[-1][0] * runs[-1][1]):
                runs[-1] = runs[-1][0] * size, runs[-1][1]
            elif not is_size(size, 1):
                runs.append((size, stride))
        strides, covered = [], 1
        for size in reversed(shape):
            if len(runs) > 1 and equal(covered, runs[0][0]):
                runs, covered = runs[1:], 1
            strides.append(covered * runs[0][1] if runs else self.itemsize)
            covered *= size
        return strides[::-1] if len(runs) <= 1 else None

    def __getitem__(self, index: Any) -> "SymbolicArray":
        items = list(index) if type(index) is tuple else [index]
        rest = self.ndim - sum(each is not None and each is not ... for each in items)
        at = next((k for k, each in enumerate(items) if each is ...), len(items))
        if rest < 0:
            raise IndexError("there are too many indices for the array")
        items[at : at + 1] = [slice(None)] * rest
        axes, offset = iter(zip(self.shape, self.strides, strict=True)), 0
        shape, strides = [], []
        for item in items:
            size, stride = (1, 0) if item is None else next(axes)
            if item is None or type(item) is slice:
                start, length, step = _sliced(item or slice(None), size)
                shape.append(length)
                strides.append(stride * step)
            elif isinstance(item, int) and not isinstance(item, bool) and -size <= item < size:
                start = item + size if item < 0 else item
            else:
                raise CannotTape("the planner looks up an array")
            offset += start * stride
        return self.restrided(shape, strides, offset)


def _sliced(taken: slice, size: int) -> tuple[int, int, int]:
    """A slice's first position, its length and its step."""
    step = 1 if taken.step is None else int(taken.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def position(given: Any, otherwise: int) -> Any:
        if given is None:
            return otherwise
        if same(given, 0) and step > 0:
            return 0
        if given < 0:
            return given + size if given + size >= low else low
        return given if given <= high else high

    start = position(taken.start, low if step > 0 else high)
    stop = position(taken.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    if not same(span, size) and span < 0:
        return 0, 0, step
    return start, simplest((span + abs(step) - 1) // abs(step)), step
