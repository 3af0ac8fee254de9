"""The operations of an array formula beside the elementwise ones. All others are made of these.

| Node | Operands | Value | Meaning |
|---|---|---|---|
| view | x, indices | an IndexMap | x, read at other positions |
| reshape | x | a shape | the same elements in C order |
| paste | x, piece | a Region | x, with a region replaced |
| reduce | x | a Fold | x, combined along axes that stay with size 1 |
| scatter | x, indices | an IndexMap and a shape | the transpose of a view: x is added into zeros |
| matmul | a, b | | a product that is large enough for the matmul op |
| scan | x, factors | a Scan | the running totals of x along an axis |
| rank | x, ranks | | the element of each line along the last axis that has this rank |
| search | table, x | a Search | how many entries of a sorted table are before each element |
| iota | | a length | 0, 1, 2, ... |
| size | | a Size or a number, and a label | a constant that kernels take at run time |
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import NumPyType, Shape, computed_as, limits
from registry.formula.recorder.operands import fitted
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.shapes.index_maps import (
    IndexMap,
    Span,
    along,
    axis_map,
    broadcast_map,
    lengths,
    region_map,
    view_maps,
    whole,
)
from registry.formula.shapes.sizes import (
    MOST_CHANNELS,
    Size,
    broadcast_shapes,
    is_unit,
    literal,
    present,
    require,
    same,
)


class Fold(NamedTuple):
    """A reduction. `kind` is add, multiply, maximum or minimum."""

    kind: str
    axes: Shape
    #: Whether the gradient ignores it, because the formula's result does not depend on its value.
    detached: bool = False


class Scan(NamedTuple):
    """A running total. `kind` is a Fold's, or and, or, xor, or linear: y = factor * y + x."""

    kind: str
    axis: int
    reverse: bool = False
    #: As a Fold's.
    detached: bool = False


class Search(NamedTuple):
    #: Whether entries that equal an element count as before it.
    right: bool


def view(x: Value, how: IndexMap, *indices: Value) -> Value:
    """Record x as read through an IndexMap. Indices broadcast to it, and may count from the end."""
    how = _with_unit_axes_fixed(how, x.shape)
    if same(how, along([None if is_unit(n) else k for k, n in enumerate(how.shape)], x.shape)):
        return x.copy()
    while x.node.op == "paste" and not indices and (found := _behind_paste(x, how)):
        x, how, is_piece = found
        if is_piece:
            return view(x, how)
    return x.recording.value("view", x.dtype, x, *indices, value=how, shape=how.shape)


def _with_unit_axes_fixed(how: IndexMap, source: Shape) -> IndexMap:
    """The same map with no steps along an axis of size 1, so that equal views look alike."""
    moving = [not is_unit(size) for size in how.shape]
    steps = tuple(
        tuple(k * (moves and not is_unit(size)) for k, moves in zip(row, moving, strict=True))
        for row, size in zip(how.steps, source, strict=True)
    )
    return how._replace(steps=steps)


def _behind_paste(x: Value, how: IndexMap) -> tuple[Value, IndexMap, bool] | None:
    """If a view, such as one channel, reads only the piece or none of it: what it reads instead."""
    before, piece = (Value(x.recording, each, x.dtype) for each in x.node.args)
    if same(how, _with_unit_axes_fixed(region_map(x.node.value), x.shape)):
        return piece, broadcast_map(piece.shape, how.shape), True
    offsets, is_inside = list(how.offsets), True
    for axis, span in enumerate(x.node.value):
        at, start, length = map(literal, (how.offsets[axis], span.start, span.length))
        if not any(how.steps[axis]) and None not in (at, start, length):
            if at not in range(start, start + length * span.step, span.step):
                return before, how, False
            offsets[axis] = (at - start) // span.step
        else:
            is_inside &= same(span, Span(0, x.shape[axis]))
    if not is_inside:
        return None
    return broadcast(piece, lengths(x.node.value)), how._replace(offsets=tuple(offsets)), True


def views_by(function: Any, x: Value, /, *args: Any, **named: Any) -> Any:
    """What a NumPy function that makes a view, or a sequence of views, gives for x."""
    maps = view_maps(function, x.shape, *args, **named)
    return view(x, maps) if isinstance(maps, IndexMap) else type(maps)(view(x, m) for m in maps)


def sliced(x: Value, axis: int, part: slice) -> Value:
    return view(x, axis_map(x.shape, axis, part))


def broadcast(x: Value, shape: Shape) -> Value:
    return x if same(x.shape, shape) else view(x, broadcast_map(x.shape, shape))


def reshaped(x: Value, shape: Shape) -> Value:
    if same(x.shape, shape):
        return x.copy()
    if x.node.op == "reshape":
        return reshaped(Value(x.recording, x.node.args[0], x.dtype), shape)
    return x.recording.value("reshape", x.dtype, x, value=shape, shape=shape)


def filled(recording: Recording, shape: Shape, number: Any, dtype: NumPyType) -> Value:
    return broadcast(recording.lift(number, dtype), shape)


def pasted(x: Value, region: Sequence[Span], piece: Value) -> Value:
    """x with the piece, which has x's dtype and broadcasts to the region, in that region."""
    shape = lengths(tuple(region))
    if 0 in map(literal, shape):
        return x.copy()
    if same(shape, x.shape):
        return broadcast(piece, shape)
    spans = tuple(each._replace(step=1) if is_unit(each.length) else each for each in region)
    if x.node.op == "paste" and same(x.node.value, spans):  # as in `x[1:] += y`, which writes twice
        x = Value(x.recording, x.node.args[0], x.dtype)
    made = x.recording.value("paste", x.dtype, x, piece, value=spans, shape=x.shape)
    _pin_channels(made)
    return made


def _pin_channels(x: Value) -> None:
    """Fix the size of an axis of a few channels, once the formula has assigned each by number."""
    for axis, size in enumerate(x.shape):
        if literal(size) is None and 1 < present(size) <= MOST_CHANNELS:
            node, assigned = x.node, set[int]()
            while node.op == "paste":
                start, length, step = map(literal, node.value[axis])
                if None not in (start, length):
                    assigned.update(range(start, start + length * step, step))
                node = x.recording.nodes[node.args[0]]
            if len(assigned) == present(size):
                require(size == len(assigned))


def written(x: Value, how: IndexMap, piece: Value) -> Value:
    """x after the piece is assigned to its slicing `how`, which repeats no element."""
    if 0 in map(literal, how.shape):
        return x.copy()
    region, offsets = [], [0] * len(how.shape)
    steps = [[0] * len(x.shape) for _ in how.shape]
    for axis, (first, row) in enumerate(zip(how.offsets, how.steps, strict=True)):
        own = next((k for k, step in enumerate(row) if step and not is_unit(how.shape[k])), None)
        if own is None:
            region.append(Span(first, 1))
            continue
        steps[own][axis] = 1
        if row[own] < 0:
            offsets[own], steps[own][axis] = how.shape[own] - 1, -1
        region.append(Span(first + row[own] * offsets[own], how.shape[own], abs(row[own])))
    back = IndexMap(lengths(tuple(region)), tuple(offsets), tuple(map(tuple, steps)))
    return pasted(x, region, view(broadcast(piece, how.shape), back))


def joined(pieces: Sequence[Value], axis: int) -> Value:
    """The concatenation of arrays of one dtype, which differ in shape only along the axis."""
    first, start = pieces[0], 0
    length = sum(each.shape[axis] for each in pieces)
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    made = filled(first.recording, shape, 0, first.dtype)
    for each in pieces:
        region = list(whole(shape))
        region[axis] = Span(start, each.shape[axis])
        made, start = pasted(made, region, each), start + each.shape[axis]
    return made


def identity(kind: str, dtype: NumPyType) -> Any:
    """What a reduction of nothing gives."""
    if kind in ("add", "multiply"):
        return int(kind == "multiply")
    low, high = (False, True) if dtype.kind == "b" else limits(dtype)
    return low if kind == "maximum" else high


def reduced(x: Value, kind: str, axes: Iterable[int], detached: bool = False) -> Value:
    """Record a reduction that keeps its axes. x is a float, or an integer of 32 bits or more."""
    fold = Fold(kind, tuple(sorted(axes)), detached)
    shape = tuple(1 if k in fold.axes else size for k, size in enumerate(x.shape))
    if not fold.axes:
        return x.copy()
    return x.recording.value("reduce", x.dtype, x, value=fold, shape=shape)


def summed_to(x: Value, shape: Shape) -> Value:
    """The sums over the axes along which an array of this shape broadcasts to x's."""
    added = len(x.shape) - len(shape)
    units = [k for k, size in enumerate(shape, added) if is_unit(size) and not is_unit(x.shape[k])]
    axes = [*range(added), *units]
    return reshaped(reduced(x, "add", axes), shape)


def scattered(x: Value, how: IndexMap, shape: Shape, *indices: Value) -> Value:
    """Zeros of the shape, with each element of x added where `how` would have read it."""
    return x.recording.value("scatter", x.dtype, x, *indices, value=(how, shape), shape=shape)


def product(a: Value, b: Value) -> Value:
    """`a @ b` for floats of one dtype and rank, which is at least 2."""
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return a.recording.value("matmul", a.dtype, a, b, shape=shape)


def scanned(x: Value, how: Scan, *factors: Value) -> Value:
    """Record a scan. x is a float or a signed integer of 32 bits or more, as are any factors."""
    return x.recording.value("scan", x.dtype, x, *factors, value=how, shape=x.shape)


def ranked(x: Value, ranks: Value) -> Value:
    """Record the element of each line of floats that has a rank. Ranks are clamped. NaN is last."""
    return x.recording.value("rank", x.dtype, x, ranks, shape=ranks.shape)


def searched(table: Value, x: Value, right: bool) -> Value:
    """Record a search of a sorted table. Both arrays are floats of one dtype, or int64."""
    how, dtype = Search(right), np.dtype("int64")
    return x.recording.value("search", dtype, table, x, value=how, shape=x.shape)


def preceding(x: Value, axis: int, first: Any, reverse: bool = False) -> Any:
    """For each element: the one before it in a scan, or a number for the first."""
    edge = filled(x.recording, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), first, x.dtype)
    if reverse:
        return joined([sliced(x, axis, slice(1, None)), edge], axis)
    return joined([edge, sliced(x, axis, slice(-1))], axis)


def positions(recording: Recording, shape: Shape, axes: Sequence[int]) -> Value:
    """Each element's number in C order among those that differ from it only along the axes."""
    count = math.prod(shape[k] for k in axes)
    dtype = np.dtype("int32" if count < 2**31 else "int64")
    numbers = recording.value("iota", dtype, value=count, shape=(count,))
    return reshaped(numbers, tuple(size if k in axes else 1 for k, size in enumerate(shape)))


def run_time_size(recording: Recording, number: Any, dtype: NumPyType, label: object) -> Value:
    """A number that follows from a shape. The label keeps it apart from an equal one."""
    own = number if type(number) is Size else fitted(number, computed_as(dtype))
    return recording.value("size", dtype, value=(own, label))
