"""ONNX's operators that read or write by arrays of indices."""

import math
from functools import partial
from typing import Any

import numpy as np

from registry.backends.loader import can_compile
from registry.core.dtypes import is_float
from registry.core.errors import ArgumentError, DTypeError, UnsupportedError
from registry.graph.ir import Value, constant
from registry.onnx import limits
from registry.onnx.operators import Context, axis_in, operator
from registry.ops._scatter import scatter
from registry.ops._top_k import top_k

_moves = partial(operator, computes=False)
#: Fixed indices in up to this many runs are copied run by run, which needs no new kernel.
_FEW_RUNS = 8
_REDUCTIONS = {
    "none": "assign",
    "add": "add",
    "mean": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


def _check_indices(indices: Value) -> None:
    if indices.dtype.kind not in "iu":
        raise DTypeError(f"{indices.name!r} must hold integers, not {indices.dtype}")


def _runs(c: Context, x: Value, indices: Value, axis: int) -> list[slice]:
    """The runs of consecutive indices, whose values are then fixed for the plan."""
    extent, taken = x.shape[axis], np.array(c.numbers(indices, most=limits.INDICES), np.int64)
    if taken.size and (int(taken.min()) < -extent or int(taken.max()) >= extent):
        raise ArgumentError(f"an index is out of range for axis {axis} of shape {x.shape}")
    breaks = np.flatnonzero((np.diff(taken) != 1) | (taken[1:] == 0)) + 1
    limits.check(len(breaks) + 1, limits.INDEX_RUNS, "the number of runs of consecutive indices")
    runs = np.split(taken, breaks)
    return [slice(int(k[0]), int(k[-1]) + 1 or None) if k.size else slice(0) for k in runs]


@_moves("Gather")
def _gather(c: Context, x: Value, indices: Value, *, axis: int = 0) -> Any:
    _check_indices(indices)
    axis, fixed = axis_in(x.ndim, axis), indices.constant
    is_known = fixed is not None and fixed.size <= limits.INDICES
    is_few = is_known and np.count_nonzero(np.diff(np.asarray(fixed).ravel()) != 1) < _FEW_RUNS
    if not is_few and can_compile(c.assembler.net.place):
        return c.apply(np.take, [x, indices], axis)
    runs = _runs(c, x, indices, axis)
    parts = [c.assembler.slice(x, (*[slice(None)] * axis, each)) for each in runs]
    joined = parts[0] if len(parts) == 1 else c("concat", parts, axis)
    return c.reshape(joined, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _positions(indices: Any, axes: int) -> list[Any]:
    """For each of the first axes of an array of indices, its positions, shaped to broadcast."""
    return [
        np.arange(indices.shape[k])[(..., *[None] * (indices.ndim - 1 - k))] for k in range(axes)
    ]


def _along(indices: Any, axis: int) -> tuple[Any, ...]:
    """The subscript that takes the indices along one axis, and their positions along the rest."""
    own = _positions(indices, indices.ndim)
    return (*own[:axis], indices, *own[axis + 1 :])


def _tuples(indices: Any, batch_dims: int = 0) -> tuple[Any, ...]:
    """The subscript whose parts lie along the last axis of the indices."""
    parts = [indices[..., k] for k in range(indices.shape[-1])]
    return (*_positions(parts[0], batch_dims), *parts)


def _gather_elements(x: Any, indices: Any, axis: int) -> Any:
    return x[_along(indices, axis)]


def _gather_nd(x: Any, indices: Any, batch_dims: int) -> Any:
    return x[_tuples(indices, batch_dims)]


def _same_rank(x: Value, indices: Value, axis: int) -> int:
    _check_indices(indices)
    if x.ndim != indices.ndim:
        raise ArgumentError(f"its indices of shape {indices.shape} must have the rank of {x.shape}")
    return axis_in(x.ndim, axis)


@_moves("GatherElements")
def _gather_along(c: Context, x: Value, indices: Value, *, axis: int = 0) -> Any:
    return c.apply(_gather_elements, [x, indices], _same_rank(x, indices, axis))


@_moves("GatherND")
def _gather_tuples(c: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Any:
    _check_indices(indices)
    if not 0 <= batch_dims < indices.ndim or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ArgumentError(f"{x.shape} and {indices.shape} do not share {batch_dims} batch axes")
    return c.apply(_gather_nd, [x, indices], batch_dims)


def _row_numbers(x: Any, indices: Any, axis: int | None) -> Any:
    """For each update, its row's number in x, where a row is all the axes that are not indexed."""
    number: Any = 0
    for k, own in enumerate(_tuples(indices) if axis is None else _along(indices, axis)):
        number = number * x.shape[k] + np.take(np.arange(x.shape[k]), own)  # checks the range
    return number


def scattered(c: Context, x: Value, numbers: Value, updates: Value, reduction: str) -> Any:
    """A matrix, after each row of the updates is combined into the row with its number."""
    wide, numbers = c.widened(x), c.reshape(numbers, (numbers.size,))
    rows = c.reshape(c.widened(updates), (numbers.size, x.shape[1]))
    y = c(scatter, wide, numbers, rows, kind=_REDUCTIONS[reduction])
    if reduction == "mean":
        one = constant(np.ones((), wide.dtype))
        ones = (c.assembler.expand(one, (size, 1)) for size in (x.shape[0], numbers.size))
        counts = c(scatter, next(ones), numbers, next(ones), kind="add")
        y = c("divide" if is_float(x.dtype) else "floor_divide", y, counts)
    return c.cast(y, x.dtype)


def _scatter(
    c: Context, x: Value, indices: Value, updates: Value, axis: int | None, reduction: str
) -> Any:
    indexed = indices.shape[-1] if axis is None else x.ndim
    wanted = (*indices.shape[:-1], *x.shape[indexed:]) if axis is None else indices.shape
    if updates.shape != wanted or not 0 < indexed <= x.ndim or updates.dtype != x.dtype:
        raise ArgumentError(f"updates of {updates} at {indices} do not fit {x}")
    if x.dtype == np.uint64 and reduction in ("max", "min", "mean"):
        raise UnsupportedError(f"the reduction {reduction!r} of uint64 is not supported")
    numbers = c.apply(_row_numbers, [c.zeros(x.shape, np.dtype(bool)), indices], axis)
    matrix = c.reshape(x, (math.prod(x.shape[:indexed]), math.prod(x.shape[indexed:])))
    return c.reshape(scattered(c, matrix, numbers, updates, reduction), x.shape)


@operator("ScatterND", reduction=_REDUCTIONS)
def _scatter_nd(
    c: Context, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Any:
    _check_indices(indices)
    return _scatter(c, x, indices, updates, None, reduction)


@operator("Scatter", reduction=[])
@operator("ScatterElements", reduction=_REDUCTIONS)
def _scatter_elements(
    c: Context, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Any:
    return _scatter(c, x, indices, updates, _same_rank(x, indices, axis), reduction)


def _updated_cache(past: Any, update: Any, starts: Any, axis: int, circular: bool) -> Any:
    size, count = past.shape[axis], update.shape[axis]
    if not circular:  # checks the range
        starts = np.take(np.arange(size - count + 1), np.where(starts < 0, size + 1, starts))
    since = (np.arange(size) - starts[:, None]) % size
    since = np.expand_dims(since, [k for k in range(1, past.ndim) if k != axis])
    fresh = np.take_along_axis(update, np.minimum(since, count - 1), axis)
    return np.where(since < count, fresh, past)


@_moves("TensorScatter", mode=("linear", "circular"))
def _tensor_scatter(
    c: Context,
    past: Value,
    update: Value,
    starts: Any = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Any:
    axis, starts = axis_in(past.ndim, axis), starts or c.zeros(past.shape[:1], np.dtype(np.int64))
    wanted = (
        *past.shape[:axis],
        min(past.shape[axis], update.shape[axis]),
        *past.shape[axis + 1 :],
    )
    if not axis or update.shape != wanted or starts.shape != past.shape[:1]:
        raise ArgumentError(f"an update of {update} at {starts} does not fit {past}")
    arrays = [past, update, starts]
    return c.apply(_updated_cache, arrays, axis, mode == "circular") if update.size else past


def _reversed_prefixes(x: Any, lengths: Any, time_axis: int) -> Any:
    steps = np.arange(x.shape[time_axis])
    steps, lengths = (steps, lengths[:, None]) if time_axis else (steps[:, None], lengths)
    at = np.where(steps < lengths, lengths - 1 - steps, steps)
    return np.take_along_axis(x, at[(..., *[None] * (x.ndim - 2))], time_axis)


@_moves("ReverseSequence", batch_axis=[0, 1], time_axis=[0, 1])
def _reverse_sequence(
    c: Context, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Any:
    if batch_axis == time_axis or lengths.shape != (x.shape[batch_axis],):
        raise ArgumentError(f"lengths of shape {lengths.shape} do not fit shape {x.shape}")
    return c.apply(_reversed_prefixes, [x, lengths], time_axis)


def _flipped_sign(x: Any) -> Any:
    """uint64 as int64, in the same order."""
    return (x ^ np.uint64(2**63)).astype(np.int64)


@operator("TopK", outputs=2)
def _top_k(
    c: Context,
    x: Value,
    given: Any = None,
    *,
    axis: int = -1,
    k: int | None = None,
    largest: int = 1,
    sorted: int = 1,  # they always are
) -> Any:
    [count], axis, order = c.ints(given, [k]), axis_in(x.ndim, axis), list(range(x.ndim))
    order[axis], order[-1] = order[-1], order[axis]
    keys = c.formula(_flipped_sign, x) if x.dtype == np.uint64 else c.widened(x)
    found = c(top_k, c.transpose(keys, order), count, bool(largest))
    found = c.transpose(found, order)
    return [c.apply(np.take_along_axis, [x, found], axis), found]


def _one_hot(indices: Any, values: Any, like: Any, axis: int) -> Any:
    """`values[1]` at each index and `values[0]` elsewhere. `like` has an element for each class."""
    depth = like.shape[0]
    at = np.expand_dims(np.where(indices < 0, indices + depth, indices), axis)
    classes = np.arange(depth)[(..., *[None] * (indices.ndim - axis))]
    return np.where(at == classes, values[1], values[0])


@operator("OneHot", computes=False, like=2)
def _one_hot_of(c: Context, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Any:
    [count] = c.ints(c.cast(depth, int64 := np.dtype(np.int64)))
    limits.check_shape((*indices.shape, count), "its result")
    arrays = [c.cast(indices, int64), values, c.zeros((count,), np.dtype(bool))]
    return c.apply(_one_hot, arrays, axis_in(indices.ndim + 1, axis))
