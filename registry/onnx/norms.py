"""ONNX's normalizations."""

import math
from typing import Any

import numpy as np

from registry.core.dtypes import FLOAT32
from registry.core.errors import ArgumentError, UnsupportedError
from registry.graph.ir import Value, constant
from registry.onnx import limits
from registry.onnx.halves import Typed
from registry.onnx.operators import Context, axis_in, operator

#: A batch norm's mean, in standard deviations, up to which it may be folded into the shift.
_MOST_DEVIATIONS = 32


def _is_near_zero(mean: Value, variance: Value, epsilon: float) -> bool:
    """Whether x * factor - mean * factor would keep the digits of (x - mean) * factor."""
    if mean.constant is None or variance.constant is None:
        return False
    with np.errstate(all="ignore"):
        deviation = np.sqrt(variance.constant + epsilon)
        return bool(np.all(abs(mean.constant) <= _MOST_DEVIATIONS * deviation))


def _batch_moments(x: Any, mean: Any, variance: Any, *, momentum: float) -> Any:
    """Each channel's mean and variance in this batch, and the new running ones."""
    others = (0, *range(2, x.ndim))
    own = x.mean(others), x.var(others)
    pairs = zip((mean, variance), own, strict=True)
    return (*own, *(old * momentum + new * (1 - momentum) for old, new in pairs))


@operator("BatchNormalization", outputs=3, spatial=[1])
def _batch_norm(
    c: Context,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    running = []
    if training_mode:
        mean, variance, *running = c.formula(_batch_moments, x, mean, variance, momentum=momentum)
    elif c.outputs > 1:
        raise UnsupportedError("training before opset 14 is not supported")
    factor = c("divide", scale, c("sqrt", c("add", variance, epsilon)))
    shape, y = (*x.shape[1:2], *[1] * (x.ndim - 2)), x
    if _is_near_zero(mean, variance, epsilon):
        bias = c("subtract", bias, c("multiply", mean, factor))
    else:
        y = c("subtract", x, c.reshape(mean, shape))
    y = c("add", c("multiply", y, c.reshape(factor, shape)), c.reshape(bias, shape))
    return [c.cast(y, x.dtype), *running]


@operator("LRN")
def _local_response_norm(
    c: Context, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    """Convert LRN, whose window runs along the channels, to a pool with those as its rows."""
    limits.check(size, limits.WINDOW, "its size")
    squares = c.reshape(c("multiply", x, x), (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    margins = ((size - 1) // 2, size // 2, 0, 0)
    means = c("avg_pool2d", squares, (size, 1), 1, margins, count_include_pad=True)
    base = c("add", c("multiply", c.reshape(means, x.shape), alpha), bias)
    if beta == 0.75:  # the default, for which two roots are several times faster than a power
        root = c("sqrt", base)
        return c.cast(c("divide", x, c("multiply", root, c("sqrt", root))), x.dtype)
    return c.cast(c("multiply", x, c("power", base, -beta)), x.dtype)


def _as_rows(c: Context, x: Value, axis: int, *others: Value) -> list[Value]:
    """x with the axes from `axis` on joined into one, and the others to broadcast against that."""
    axis = axis_in(x.ndim, axis)
    made = [c.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))]
    for each in others:
        leading = each.shape[: max(each.ndim - x.ndim + axis, 0)]
        whole = c.assembler.expand(each, (*leading, *x.shape[axis:]))
        made.append(c.reshape(whole, (*leading, made[0].shape[-1])))
    return made


def _moments(x: Any, *, epsilon: float) -> Any:
    """The mean of each row, and the reciprocal of its standard deviation."""
    mean = x.mean(-1, keepdims=True)
    return mean, 1 / np.sqrt(((x - mean) * (x - mean)).mean(-1, keepdims=True) + epsilon)


@operator("LayerNormalization", outputs=3, stash_type=[1])
def _layer_norm(
    c: Context,
    x: Value,
    scale: Value,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    rows, *others = _as_rows(c, x, axis, scale, bias or constant(np.zeros((), x.dtype)))
    y = c.reshape(c("layer_norm", rows, *others, epsilon), x.shape)
    moments = c.formula(_moments, rows, epsilon=epsilon) if c.outputs > 1 else []
    shape = (*rows.shape[:-1], *[1] * (x.ndim - rows.ndim + 1))
    return [y, *(Typed(c.reshape(c.cast(each, FLOAT32), shape), FLOAT32) for each in moments)]


@operator("RMSNormalization", like=1)
def _rms_norm(
    c: Context,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,  # nothing is computed in less than float32
) -> Any:
    y = c("rms_norm", *_as_rows(c, x, axis, scale), epsilon)
    return c.reshape(c.cast(y, scale.dtype), x.shape)


def _group_norm(x: Any, scale: Any, bias: Any, *, epsilon: float) -> Any:
    """Normalize each group of an x of shape (images, groups, a group's channels, pixels)."""
    centred = x - x.mean((2, 3), keepdims=True)
    variance = (centred * centred).mean((2, 3), keepdims=True)
    return centred * (1 / np.sqrt(variance + epsilon)) * scale + bias


@operator("GroupNormalization")
def _group_normalization(
    c: Context,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ArgumentError(f"{num_groups} groups do not divide the channels of shape {x.shape}")
    members = x.shape[1] // num_groups
    groups = c.reshape(x, (x.shape[0], num_groups, members, math.prod(x.shape[2:])))
    shape = (num_groups, members if c.opset >= 21 else -1, 1)  # a group once had one scale
    y = c.formula(
        _group_norm, groups, *(c.reshape(k, shape) for k in (scale, bias)), epsilon=epsilon
    )
    return c.reshape(y, x.shape)


@operator("InstanceNormalization")
def _instance_norm(
    c: Context, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Any:
    return _group_normalization(c, x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def _lp_normalized(x: Any, axis: int, p: int) -> Any:
    norm = abs(x).sum(axis, keepdims=True) if p == 1 else np.sqrt((x * x).sum(axis, keepdims=True))
    return np.where(norm == 0, 0, x / norm)


@operator("LpNormalization", p=[1, 2])
def _lp_norm(c: Context, x: Value, *, axis: int = -1, p: int = 2) -> Any:
    return c.apply(_lp_normalized, [x], axis_in(x.ndim, axis), p)


def _standardized(x: Any, axes: tuple[int, ...], epsilon: float) -> Any:
    return (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + epsilon)


@operator("MeanVarianceNormalization")
def _mean_variance_norm(
    c: Context, x: Value, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9
) -> Any:
    chosen = {axis_in(x.ndim, axis) for axis in axes or range(x.ndim)}
    return c.apply(_standardized, [x], tuple(sorted(chosen)), epsilon)
