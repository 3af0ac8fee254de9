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
    """`function` names a built-in, or takes an array, its axes and `keepdims`."""
    axes = c.ints(given, axes) or (() if noop_with_empty_axes else range(x.ndim))
    axes = tuple(sorted({axis_in(x.ndim, axis) for axis in axes}))
    if function == "mean" and not is_float(x.dtype):
        function = _integer_mean
    if not isinstance(function, str):
        return c.cast(c.apply(function, [x], axes, bool(keepdims)), x.dtype)
    counted = c.cast(x, np.dtype("u1")) if x.dtype.kind == "b" else x
    return c.cast(c(function, counted, axes, bool(keepdims)), x.dtype) if axes else x


def _integer_mean(x: Any, axes: Shape, keepdims: bool) -> Any:
    return x.mean(axes, keepdims=keepdims)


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


def _running_sum(x: Any, axis: int, exclusive: bool, reverse: bool) -> Any:
    x = np.moveaxis(x, axis, -1)[..., :: -1 if reverse else 1]
    if exclusive:
        x = np.concatenate([np.zeros_like(x[..., :1]), x[..., :-1]], -1)
    return np.moveaxis(np.cumsum(x, -1, x.dtype)[..., :: -1 if reverse else 1], -1, axis)


@operator("CumSum")
def _cumsum(c: Context, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Any:
    [along] = c.ints(axis)
    return c.apply(_running_sum, [x], axis_in(x.ndim, along), bool(exclusive), bool(reverse))


def _softmax(op: str, c: Context, x: Value, *, axis: int | None = None) -> Any:
    axis = axis_in(x.ndim, (-1 if c.opset >= 13 else 1) if axis is None else axis)
    if c.opset >= 13:
        return c(op, x, -1 if axis == x.ndim - 1 else axis)
    rows = c.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))  # it took in the later axes
    return c.reshape(c(op, rows), x.shape)


operator("Softmax")(partial(_softmax, "softmax"))
operator("LogSoftmax")(partial(_softmax, "log_softmax"))
