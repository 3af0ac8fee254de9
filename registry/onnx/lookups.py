"""ONNX's operators that read or write by arrays of indices."""

from functools import partial
from typing import Any

import numpy as np

from registry.backends.loader import can_compile
from registry.core.errors import ArgumentError, DTypeError
from registry.graph.ir import Value
from registry.onnx import limits
from registry.onnx.operators import Context, axis_in, operator

_moves = partial(operator, computes=False)
#: Fixed indices in up to this many runs are copied run by run, which needs no new kernel.
_FEW_RUNS = 8
_REDUCTIONS = {
    "none": None,
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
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
    is_few = fixed is not None and fixed.size <= limits.INDICES
    is_few = is_few and np.count_nonzero(np.diff(np.ravel(fixed)) != 1) < _FEW_RUNS  # type: ignore[arg-type]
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


def _scatter(x: Any, indices: Any, updates: Any, axis: int | None, reduction: str) -> Any:
    y, subscript = x.copy(), _tuples(indices) if axis is None else _along(indices, axis)
    if ufunc := _REDUCTIONS[reduction]:
        ufunc.at(y, subscript, updates)  # type: ignore[attr-defined]
    else:
        y[subscript] = updates
    return y


@operator("ScatterND", reduction=_REDUCTIONS)
def _scatter_nd(
    c: Context, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Any:
    _check_indices(indices)
    return c.apply(_scatter, [x, indices, updates], None, reduction)


@operator("ScatterElements", reduction=_REDUCTIONS)
def _scatter_elements(
    c: Context, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Any:
    return c.apply(_scatter, [x, indices, updates], _same_rank(x, indices, axis), reduction)


def _one_hot(indices: Any, values: Any, depth: int, axis: int) -> Any:
    at = np.expand_dims(np.where(indices < 0, indices + depth, indices), axis)
    classes = np.arange(depth)[(..., *[None] * (indices.ndim - axis))]
    return np.where(at == classes, values[1], values[0])


@operator("OneHot", computes=False, like=2)
def _one_hot_of(c: Context, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Any:
    [count] = c.numbers(depth)
    limits.check_shape((*indices.shape, int(count)), "its result")
    whole = c.cast(indices, np.dtype(np.int64))
    return c.apply(_one_hot, [whole, values], int(count), axis_in(indices.ndim + 1, axis))
