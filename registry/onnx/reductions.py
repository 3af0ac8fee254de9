"""ONNX's reductions, running totals and softmaxes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from registry.core.dtypes import Shape, is_float, limits
from registry.graph.ir import Value
from registry.onnx.operators import Context, axis_in, operator


def _global_pool(op: str, c: Context, x: Value) -> Any:
    return c(op, x, tuple(range(2, x.ndim)), True)


operator("GlobalAveragePool")(partial(_global_pool, "mean"))
operator("GlobalMaxPool")(partial(_global_pool, "max"))


def _reduce(
    function: str | Callable[..., Any],
    c: Context,
    x: Value,
    given: Any = None,
    *,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    """Convert a reduction. `function` names a built-in, or takes an array, axes and `keepdims`."""
    axes = c.ints(given, axes) or (() if noop_with_empty_axes else range(x.ndim))
    axes = tuple(sorted({axis_in(x.ndim, axis) for axis in axes}))
    is_usual = is_float(x.dtype) or (x.dtype in (np.int32, np.int64) and function != "mean")
    if isinstance(function, str) and not is_usual:
        function = _OF_ANY_DTYPE[function]
    if not isinstance(function, str):
        return c.cast(c.apply(function, [x], axes, bool(keepdims)), x.dtype)
    return c.cast(c(function, x, axes, bool(keepdims)), x.dtype) if axes else x


def _mean(x: Any, axes: Shape, keepdims: bool) -> Any:
    return x.mean(axes, keepdims=keepdims)


def _sum(x: Any, axes: Shape, keepdims: bool) -> Any:
    return x.sum(axes, keepdims=keepdims)


def _max(x: Any, axes: Shape, keepdims: bool) -> Any:
    return x.max(axes, keepdims=keepdims, initial=False if x.dtype == bool else limits(x.dtype)[0])


_OF_ANY_DTYPE = {"mean": _mean, "sum": _sum, "max": _max}


def _min(x: Any, axes: Shape, keepdims: bool) -> Any:
    return x.min(axes, keepdims=keepdims, initial=True if x.dtype == bool else limits(x.dtype)[1])


def _prod(x: Any, axes: Shape, keepdims: bool) -> Any:
    return x.prod(axes, keepdims=keepdims)


def _l1(x: Any, axes: Shape, keepdims: bool) -> Any:
    return abs(x).sum(axes, keepdims=keepdims)


def _sum_square(x: Any, axes: Shape, keepdims: bool) -> Any:
    return (x * x).sum(axes, keepdims=keepdims)


def _l2(x: Any, axes: Shape, keepdims: bool) -> Any:
    return np.sqrt(_sum_square(x, axes, keepdims))


def _log_sum(x: Any, axes: Shape, keepdims: bool) -> Any:
    return np.log(x.sum(axes, keepdims=keepdims))


def _log_sum_exp(x: Any, axes: Shape, keepdims: bool) -> Any:
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    top = x.max(axes, keepdims=True, initial=-np.inf)
    top = np.where(np.isfinite(top), top, 0)
    y = _log_sum(np.exp(x - top), axes, True) + top
    return y if keepdims else y.squeeze(axes)


for _name, _function in {
    "L1": _l1,
    "L2": _l2,
    "LogSum": _log_sum,
    "LogSumExp": _log_sum_exp,
    "Max": "max",
    "Mean": "mean",
    "Min": _min,
    "Prod": _prod,
    "Sum": "sum",
    "SumSquare": _sum_square,
}.items():
    operator(f"Reduce{_name}")(partial(_reduce, _function))  # type: ignore[arg-type]


def _arg_extreme(x: Any, name: str, axis: int, keepdims: bool, last: bool) -> Any:
    found = getattr(np.flip(x, axis) if last else x, name)(axis, keepdims=keepdims)
    return x.shape[axis] - 1 - found if last else found


def _arg_reduce(
    name: str, c: Context, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    options = axis_in(x.ndim, axis), bool(keepdims), bool(select_last_index)
    return c.apply(_arg_extreme, [x], name, *options)


operator("ArgMax")(partial(_arg_reduce, "argmax"))
operator("ArgMin")(partial(_arg_reduce, "argmin"))


def _running(x: Any, ufunc: np.ufunc, axis: int, exclusive: bool, reverse: bool) -> Any:
    x = np.flip(x, axis) if reverse else x
    if exclusive:
        first, rest = ((*[slice(None)] * axis, slice(stop)) for stop in (1, -1))
        x = np.concatenate([np.full_like(x[first], ufunc.identity), x[rest]], axis)
    y = ufunc.accumulate(x, axis, x.dtype)
    return np.flip(y, axis) if reverse else y


def _accumulate(
    ufunc: np.ufunc, c: Context, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Any:
    [along] = c.ints(axis)
    return c.apply(_running, [x], ufunc, axis_in(x.ndim, along), bool(exclusive), bool(reverse))


operator("CumSum")(partial(_accumulate, np.add))
operator("CumProd")(partial(_accumulate, np.multiply))


def _log_softmax(x: Any, axis: int) -> Any:
    """The logarithm of a softmax. The largest terms stay out of the sum, to keep its digits."""
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    small = np.where(shifted == 0, 0, np.exp(shifted)).sum(axis, keepdims=True)
    ones = (shifted == 0).astype(x.dtype).sum(axis, keepdims=True)
    return shifted - np.log1p(small + (ones - 1))


def _hardmax(x: Any, axis: int) -> Any:
    positions = np.arange(x.shape[axis])[(..., *[None] * (x.ndim - 1 - axis % x.ndim))]
    return (positions == x.argmax(axis, keepdims=True)).astype(x.dtype)


def _softmax(
    function: Callable[..., Any] | None, c: Context, x: Value, *, axis: int | None = None
) -> Any:
    """Convert a softmax or its like. `function` takes an array and an axis, or is None."""
    axis, rows = axis_in(x.ndim, (-1 if c.opset >= 13 else 1) if axis is None else axis), x
    if c.opset < 13:  # it took in the later axes
        rows = c.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    axis = -1 if axis == rows.ndim - 1 else axis
    y = c.apply(function, [rows], axis) if function else c("softmax", rows, axis)
    return c.reshape(y, x.shape)


operator("Softmax")(partial(_softmax, None))
operator("LogSoftmax")(partial(_softmax, _log_softmax))
operator("Hardmax")(partial(_softmax, _hardmax))
