"""The operations of an array formula beside the elementwise ones. All others are made of these.

| Node | Operands | Value | Meaning |
|---|---|---|---|
| view | x, indices | an IndexMap | x, read at other positions |
| reshape | x | a shape | the same elements in C order |
| paste | x, piece | a Region | x, with a region replaced |
| reduce | x | a Fold | x, combined along axes that stay with size 1 |
| scatter | x, indices | an IndexMap and a shape | the transpose of a view: x is added into zeros |
| matmul | a, b | | a product that is large enough for the matmul op |
| iota | | a length | 0, 1, 2, ... |
| size | | a number and a label | a constant that kernels take at run time |
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from registry.core.dtypes import Array, NumPyType, Shape, computed_as, limits
from registry.formula.operands import Recording, Value, fitted

#: The positions along each axis. Every step is positive.
Region: TypeAlias = tuple[range, ...]


class IndexMap(NamedTuple):
    """Position p of a result reads its source's axis k at `offsets[k] + steps[k] · p`."""

    shape: Shape
    offsets: Shape
    steps: tuple[Shape, ...]
    #: The source's axes that are read where an array of indices says instead.
    lookups: Shape = ()

    @property
    def is_slicing(self) -> bool:
        """Whether it only slices, permutes and broadcasts."""
        lines = (*self.steps, *zip(*self.steps, strict=True))
        return not self.lookups and all(sum(map(bool, line)) <= 1 for line in lines)

    @property
    def repeated_axes(self) -> Shape:
        """The result's axes along which a slicing reads the same element again."""
        longer = (k for k, size in enumerate(self.shape) if size != 1)
        return tuple(k for k in longer if not any(row[k] for row in self.steps))


class Fold(NamedTuple):
    """A reduction. `kind` is add, multiply, maximum or minimum."""

    kind: str
    axes: Shape
    #: Whether the gradient ignores it, because the formula's result does not depend on its value.
    detached: bool = False


def along(axes: Sequence[int | None], shape: Shape) -> IndexMap:
    """The map that lays each axis of a source along an axis of `shape`, or reads it at 0."""
    steps = tuple(tuple(int(k == axis) for k in range(len(shape))) for axis in axes)
    return IndexMap(shape, (0,) * len(axes), steps)


def view(x: Value, how: IndexMap, *indices: Value) -> Value:
    """x through a map. The indices broadcast to its shape, and may count from the end."""
    moving = [size != 1 for size in how.shape]
    how = how._replace(
        steps=tuple(
            tuple(step * (moves and size != 1) for step, moves in zip(row, moving, strict=True))
            for row, size in zip(how.steps, x.shape, strict=True)
        )
    )
    if how == along([k if moves else None for k, moves in enumerate(moving)], x.shape):
        return x.copy()
    return x.recording.value("view", x.dtype, x, *indices, value=how, shape=how.shape)


def views_by(function: Callable[[Array], Any], x: Value) -> Any:
    """What a NumPy function that makes a view, or a sequence of views, gives for x."""
    maps = maps_of(function, x.shape)
    return view(x, maps) if isinstance(maps, IndexMap) else type(maps)(view(x, m) for m in maps)


def maps_of(function: Callable[[Array], Any], shape: Shape) -> Any:
    """The IndexMap of each view that a NumPy function makes of an array of this shape.

    NumPy checks the arguments and does the arithmetic: on an array whose only stride is a byte
    along one axis, a view's offset and strides are that axis's row of the map.
    """
    memory = np.empty(max(shape, default=0) + 1, np.uint8)  # never touched
    start, rank = memory.__array_interface__["data"][0], len(shape)
    units = [[int(k == axis) for k in range(rank)] for axis in range(rank or 1)]
    made = [function(np.ndarray(shape, np.uint8, memory, 0, strides)) for strides in units]

    def read(probes: Sequence[Array]) -> IndexMap:
        offsets = tuple(each.__array_interface__["data"][0] - start for each in probes[:rank])
        return IndexMap(probes[0].shape, offsets, tuple(each.strides for each in probes[:rank]))

    if isinstance(made[0], list | tuple):
        return type(made[0])(map(read, zip(*made, strict=True)))
    return read(made)


def sliced(x: Value, axis: int, part: slice) -> Value:
    made: Value = views_by(lambda probe: probe[(*[slice(None)] * axis, part)], x)
    return made


def broadcast(x: Value, shape: Shape) -> Value:
    made: Value = x if x.shape == shape else views_by(lambda a: np.broadcast_to(a, shape), x)
    return made


def reshaped(x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x.copy()
    if x.node.op == "reshape":
        return reshaped(Value(x.recording, x.node.args[0], x.dtype), shape)
    return x.recording.value("reshape", x.dtype, x, value=shape, shape=shape)


def filled(recording: Recording, shape: Shape, number: Any, dtype: NumPyType) -> Value:
    return broadcast(recording.lift(number, dtype), shape)


def pasted(x: Value, region: Region, piece: Value) -> Value:
    """x with the piece, which has x's dtype and broadcasts to the region, in that region."""
    shape = tuple(map(len, region))
    if 0 in shape:
        return x.copy()
    if shape == x.shape:
        return broadcast(piece, shape)
    region = tuple(range(each[0], each[-1] + 1, each.step if each[1:] else 1) for each in region)
    return x.recording.value("paste", x.dtype, x, piece, value=region, shape=x.shape)


def written(x: Value, how: IndexMap, piece: Value) -> Value:
    """x after the piece is assigned to its slicing `how`, which repeats no element."""
    if 0 in how.shape:
        return x.copy()
    region, offsets = [], [0] * len(how.shape)
    steps = [[0] * len(x.shape) for _ in how.shape]
    for axis, (offset, row) in enumerate(zip(how.offsets, how.steps, strict=True)):
        own = next((k for k, step in enumerate(row) if step and how.shape[k] != 1), None)
        if own is None:
            region.append(range(offset, offset + 1))
            continue
        positions, sign = range(offset, offset + row[own] * how.shape[own], row[own]), 1
        if row[own] < 0:
            offsets[own], sign = how.shape[own] - 1, -1
        steps[own][axis] = sign
        region.append(positions[::sign])
    back = IndexMap(tuple(map(len, region)), tuple(offsets), tuple(map(tuple, steps)))
    return pasted(x, tuple(region), view(broadcast(piece, how.shape), back))


def joined(pieces: Sequence[Value], axis: int) -> Value:
    """The concatenation of arrays of one dtype, which differ in shape only along the axis."""
    first, start = pieces[0], 0
    length = sum(each.shape[axis] for each in pieces)
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    whole = filled(first.recording, shape, 0, first.dtype)
    for each in pieces:
        region = list(map(range, shape))
        region[axis] = range(start, start := start + each.shape[axis])
        whole = pasted(whole, tuple(region), each)
    return whole


def identity(kind: str, dtype: NumPyType) -> Any:
    """What a reduction of nothing gives."""
    if kind in ("add", "multiply"):
        return int(kind == "multiply")
    low, high = (False, True) if dtype.kind == "b" else limits(dtype)
    return low if kind == "maximum" else high


def reduced(x: Value, kind: str, axes: Iterable[int], detached: bool = False) -> Value:
    """x must be a float or an integer of 32 bits or more."""
    fold = Fold(kind, tuple(sorted(axes)), detached)
    shape = tuple(1 if k in fold.axes else size for k, size in enumerate(x.shape))
    if not fold.axes:
        return x.copy()
    if 0 in x.shape:
        return filled(x.recording, shape, identity(kind, x.dtype), x.dtype)
    return x.recording.value("reduce", x.dtype, x, value=fold, shape=shape)


def summed_to(x: Value, shape: Shape) -> Value:
    """The sums over the axes along which an array of this shape broadcasts to x's."""
    added = len(x.shape) - len(shape)
    axes = [k for k, size in enumerate(x.shape) if k < added or size != shape[k - added]]
    return reshaped(reduced(x, "add", axes), shape)


def scattered(x: Value, how: IndexMap, shape: Shape, *indices: Value) -> Value:
    """Zeros of the shape, with each element of x added where `how` would have read it."""
    return x.recording.value("scatter", x.dtype, x, *indices, value=(how, shape), shape=shape)


def product(a: Value, b: Value) -> Value:
    """`a @ b` for floats of one dtype and rank, which is at least 2."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return a.recording.value("matmul", a.dtype, a, b, shape=shape)


def positions(recording: Recording, shape: Shape, axes: Sequence[int]) -> Value:
    """Each element's number in C order among those that differ from it only along the axes."""
    count = math.prod(shape[k] for k in axes)
    dtype = np.dtype("int32" if count < 2**31 else "int64")
    numbers = recording.value("iota", dtype, value=count, shape=(count,))
    return reshaped(numbers, tuple(size if k in axes else 1 for k, size in enumerate(shape)))


def run_time_size(recording: Recording, number: float, dtype: NumPyType, label: object) -> Value:
    """A number that follows from a shape. The label keeps it apart from an equal one."""
    return recording.value("size", dtype, value=(fitted(number, computed_as(dtype)), label))
