"""The rules of the NumPy functions that move elements about. None of them copies anything."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from registry.core.dtypes import BOOL, NumPyType, Shape, is_complex
from registry.formula.recorder.numbers import Scalar
from registry.formula.recorder.operands import Operand
from registry.formula.recorder.primitives import (
    broadcast,
    filled,
    joined,
    pasted,
    positions,
    reshaped,
    sliced,
    view,
    views_by,
)
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.rules.functions import as_value, common_dtype, fixed, sized, traces
from registry.formula.rules.indexing import subscripted, take
from registry.formula.shapes.index_maps import VIEWS, IndexMap, Span, along, as_shape, reshaped_to
from registry.formula.structures import leaves_of

#: These give a view or a copy, as the array's layout allows.
RESHAPES = {np.reshape, np.ravel}
#: A border that takes more slices than this is looked up instead.
_MOST_SLICES = 4


def _viewed(function: Any, recording: Recording, a: Any, *args: Any, **named: Any) -> Any:
    named = {name: sized(each) for name, each in named.items()}
    return views_by(function, as_value(recording, a), *sized(args), **named)


for _function in VIEWS:
    traces(_function)(partial(_viewed, _function))


@traces(np.reshape)
def _reshape(
    recording: Recording, a: Any, shape: Any, order: str = "C", *, copy: Any = None
) -> Any:
    x = as_value(recording, a)
    shape = reshaped_to(x.shape, sized(shape))
    if order not in ("C", "F"):
        raise ValueError(f"order={order!r} depends on the layout; give 'C' or 'F'")
    if order == "F":
        return views_by(np.transpose, reshaped(views_by(np.transpose, x), shape[::-1]))
    return reshaped(x, shape)


@traces(np.ravel)
def _ravel(recording: Recording, a: Any, order: str = "C") -> Any:
    return _reshape(recording, a, -1, order)


def _each(recording: Recording, arrays: Any) -> list[Any]:
    """A sequence of arrays, or the rows of one."""
    given = np.unstack(arrays) if isinstance(arrays, Value) else arrays  # type: ignore[call-overload]
    if not len(given):
        raise ValueError("need at least one array to join")
    return [as_value(recording, each) for each in given]


@traces(np.concatenate)
def _concatenate(
    recording: Recording,
    arrays: Any,
    axis: Any = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Value:
    pieces = _each(recording, arrays)
    typed = pieces
    if axis is None and type(arrays) in (list, tuple):  # a Python number then stays weakly typed
        typed = [
            x if type(x) in (Scalar, int, float) else k for x, k in zip(arrays, pieces, strict=True)
        ]
    dtype = common_dtype(typed, dtype, casting)
    if axis is None:
        pieces, axis = list(map(np.ravel, pieces)), 0
    axis = normalize_axis_index(fixed(axis), len(pieces[0].shape))
    if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in pieces}) > 1:
        shapes = ", ".join(str(each.shape) for each in pieces)
        raise ValueError(f"the shapes {shapes} must match but for axis {axis}")
    return joined([each.converted(dtype) for each in pieces], axis)


@traces(np.stack)
def _stack(recording: Recording, arrays: Any, axis: Any = 0, out: Any = None, **how: Any) -> Any:
    pieces = [np.expand_dims(each, axis) for each in _each(recording, arrays)]
    return _concatenate(recording, pieces, axis, **how)


def _stacking(lift: Any, axis: int, recording: Recording, tup: Any, **how: Any) -> Any:
    pieces = list(map(lift, _each(recording, tup)))
    return _concatenate(recording, pieces, min(axis, len(pieces[0].shape) - 1), **how)


def _as_column(x: Any) -> Any:
    return x if len(x.shape) > 1 else np.reshape(x, (-1, 1))


traces(np.vstack)(partial(_stacking, np.atleast_2d, 0))
traces(np.hstack)(partial(_stacking, np.atleast_1d, 1))
traces(np.dstack)(partial(_stacking, np.atleast_3d, 2))
traces(np.column_stack)(partial(_stacking, _as_column, 1))


@traces(np.append)
def _append(recording: Recording, arr: Any, values: Any, axis: Any = None) -> Any:
    return _concatenate(recording, _each(recording, [arr, values]), axis)


@traces(np.roll)
def _roll(recording: Recording, a: Any, shift: Any, axis: Any = None) -> Any:
    x: Value = as_value(recording, a)
    if axis is None:
        return reshaped(_roll(recording, _ravel(recording, x), shift, 0), x.shape)
    if isinstance(shift, Value) and not (shift.host or shift.shape) and np.size(fixed(axis)) == 1:
        [axis] = normalize_axis_tuple(fixed(axis), len(x.shape))
        places: Any = positions(recording, x.shape[axis : axis + 1], [0])
        return take(recording, x, places - shift.converted(np.dtype("int64")), axis, mode="wrap")
    shifts, shift = [0] * len(x.shape), sized(shift)
    axes = normalize_axis_tuple(fixed(axis), len(x.shape), allow_duplicate=True)
    for amount, k in (
        ((shift, k) for k in axes) if isinstance(shift, int) else np.broadcast(shift, axes)
    ):
        shifts[k] += amount if isinstance(amount, int) else int(amount)
    for k, amount in enumerate(shifts):
        if amount:
            cut = -amount % x.shape[k] if abs(amount) > x.shape[k] > 0 else -amount
            x = joined([sliced(x, k, slice(cut, None)), sliced(x, k, slice(cut))], k)
    return x


@traces(np.repeat)
def _repeat(recording: Recording, a: Any, repeats: Any, axis: Any = None) -> Any:
    x, repeats = as_value(recording, a), sized(repeats)
    if axis is None:
        x, axis = _ravel(recording, x), 0
    axis = normalize_axis_index(fixed(axis), len(x.shape))
    if not isinstance(repeats, int) and np.size(repeats) != 1:
        return take(recording, x, np.repeat(np.arange(x.shape[axis]), repeats), axis)
    count = repeats if isinstance(repeats, int) else int(np.ravel(repeats)[0])
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = broadcast(reshaped(x, (*before, 1, *after)), (*before, count, *after))
    return reshaped(spread, (*before[:-1], before[-1] * count, *after))


@traces(np.tile)
def _tile(recording: Recording, A: Any, reps: Any) -> Value:
    x, counts = as_value(recording, A), as_shape(sized(reps))
    rank = max(len(x.shape), len(counts))
    padded = ((1,) * (rank - len(each)) + each for each in (counts, x.shape))
    pairs = list(zip(*padded, strict=True))
    axes = range(2 * (rank - len(x.shape)) + 1, 2 * rank, 2)
    spread = view(x, along(axes, tuple(size for pair in pairs for size in pair)))
    return reshaped(spread, tuple(map(math.prod, pairs)))


@traces(np.diff)
def _diff(
    recording: Recording,
    a: Any,
    n: Any = 1,
    axis: Any = -1,
    prepend: Any = None,
    append: Any = None,
) -> Any:
    x, n = as_value(recording, a), fixed(n)
    if n < 0:
        raise ValueError(f"the order must not be negative, but it is {n}")
    axis = normalize_axis_index(fixed(axis), len(x.shape))
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    pieces = [as_value(recording, each) for each in (prepend, x, append) if each is not None]
    if n and len(pieces) > 1:
        x = _concatenate(recording, [p if p.shape else broadcast(p, edge) for p in pieces], axis)
    for _ in range(n):
        later, earlier = sliced(x, axis, slice(1, None)), sliced(x, axis, slice(-1))
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x


@traces(np.trace)
def _trace(
    _: Recording, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None
) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


def _triangle(keeps: Any, recording: Recording, m: Any, k: Any = 0) -> Any:
    x = as_value(recording, m)
    shape = (x.shape * 2)[-2:]
    row, column = (positions(recording, shape, [axis]) for axis in (0, 1))
    zero: Any = recording.lift(0, x.dtype)
    return np.where(keeps(column - row, k), x, zero)


traces(np.tril)(partial(_triangle, np.less_equal))
traces(np.triu)(partial(_triangle, np.greater_equal))

#: For each mode of padding: from positions outside an axis, and its size, to those that they copy.
_BORDERS: dict[str, Callable[[Any, int], Any]] = {
    "edge": lambda at, size: np.clip(at, 0, size - 1),
    "wrap": lambda at, size: at % size,
    "reflect": lambda at, size: size - 1 - abs(at % max(2 * size - 2, 1) - (size - 1)),
    "symmetric": lambda at, size: np.minimum(at % (2 * size), (-1 - at) % (2 * size)),
}


def _runs(sources: list[int]) -> Iterator[tuple[int, int, int]]:
    """The start, step and length of each stretch of evenly spaced positions."""
    start = 0
    while start < len(sources):
        end = start + 1
        step = sources[end] - sources[start] if end < len(sources) else 0
        while end < len(sources) and sources[end] - sources[end - 1] == step:
            end += 1
        yield sources[start], step, end - start
        start = end


def _border(x: Value, axis: int, mode: str, width: int, is_after: bool) -> list[Value]:
    """The pieces of the padding at one end of an axis."""
    size, runs = x.shape[axis], []
    if width and (mode == "edge" or width + (mode == "reflect") <= size):  # one slice, at any size
        before, after, step = {
            "edge": (0, size - 1, 0),
            "wrap": (size - width, 0, 1),
            "reflect": (width, size - 2, -1),
            "symmetric": (width - 1, size - 1, -1),
        }[mode]
        runs = [(after if is_after else before, step, width)]
    elif width:
        sources = _BORDERS[mode](np.arange(width) + (int(size) if is_after else -width), int(size))
        if len(runs := list(_runs(sources.tolist()))) > _MOST_SLICES:
            return [take(x.recording, x, sources, axis)]
    whole, pieces = along(range(len(x.shape)), x.shape), []

    def at_axis(values: Sequence[Any], own: Any) -> Any:
        return (*values[:axis], own, *values[axis + 1 :])

    for start, step, length in runs:
        steps = at_axis(whole.steps, at_axis(whole.steps[axis], step))
        how = IndexMap(at_axis(x.shape, length), at_axis(whole.offsets, start), steps)
        pieces.append(view(x, how))
    return pieces


def pads(array: Any, pad_width: Any, mode: Any = "constant", **how: Any) -> bool:
    """Whether the rule serves a call of `np.pad`. NumPy's own code is traced for the others."""
    if mode == "constant":
        return how.keys() <= {"constant_values"}
    return mode in _BORDERS and how in ({}, {"reflect_type": "even"})


@traces(np.pad)
def _pad(
    recording: Recording, array: Any, pad_width: Any, mode: Any = "constant", **how: Any
) -> Any:
    x = as_value(recording, array)
    rank = len(x.shape)
    if isinstance(pad_width, dict):
        named = {normalize_axis_index(k, rank): fixed(each) for k, each in pad_width.items()}
        pad_width = [np.broadcast_to(named.get(k, 0), 2) for k in range(rank)]
    widths = np.asarray(fixed(pad_width))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError("pad_width must hold integers that are not negative")
    fills = how.get("constant_values", 0)
    pairs = np.broadcast_to(widths, (rank, 2)).tolist()
    if mode == "constant" and not (
        type(fills) in (list, tuple) or len(getattr(fills, "shape", ()))
    ):
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
        region = tuple(Span(b, size) for size, (b, _) in zip(x.shape, pairs, strict=True))
        return pasted(filled(recording, shape, _fill(recording, fills, x), x.dtype), region, x)
    for axis, (before, after) in enumerate(pairs):
        size, sides = x.shape[axis], []
        if mode != "constant" and before + after and not size:
            raise ValueError(f"the empty axis {axis} can be padded only with constants")
        for side, width in enumerate((before, after)):
            if mode == "constant":
                fill = _fill(recording, _entry(recording, fills, (rank, 2), (axis, side)), x)
                shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
                sides.append([filled(recording, shape, fill, x.dtype)])
            else:
                sides.append(_border(x, axis, mode, width, bool(side)))
        x = joined([*sides[0], x, *sides[1]], axis)
    return x


def _entry(recording: Recording, given: Any, shape: Shape, at: Shape) -> Any:
    """One element of numbers that broadcast to a shape. Any of them may be traced."""
    if any(isinstance(each, Operand) for each in leaves_of(given)):
        return subscripted(recording, broadcast(as_value(recording, given), shape), at)
    return np.broadcast_to(fixed(given), shape)[at]


def _fill(recording: Recording, given: Any, x: Value) -> Value:
    with recording.rounding(True):
        return recording.lift(recording.operand(given), x.dtype)


def in_other_parts(recording: Recording, x: Any, dtype: NumPyType) -> Any:
    """`x.view(dtype)`, from complex numbers to their parts in turns, or back."""
    if not x.shape:
        raise ValueError("an array of rank 0 cannot be viewed with another size of element")
    if is_complex(x.dtype):
        in_turns: Any = np.stack(x.whole_parts(), -1)
        return reshaped(in_turns, (*x.shape[:-1], 2 * x.shape[-1]))
    if x.shape[-1] % 2:
        raise ValueError(f"a view as {dtype} needs an even last axis, but the shape is {x.shape}")
    pairs = reshaped(x, (*x.shape[:-1], x.shape[-1] // 2, 2))
    parts = (sliced(pairs, len(x.shape), slice(k, k + 1)) for k in (0, 1))
    return Value.joined(*(reshaped(each, pairs.shape[:-1]) for each in parts))
