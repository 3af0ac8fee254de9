"""ONNX's convolutions and products."""

from typing import Any

import numpy as np

from registry.core.dtypes import is_float
from registry.core.errors import ArgumentError, UnsupportedError
from registry.graph.ir import Value
from registry.onnx import limits
from registry.onnx.operators import Context, operator
from registry.onnx.windows import AUTO_PAD, Window, shared


def _stacked_slices(x: Any, like: Any, stride: int, dilation: int, first: int, divisor: int) -> Any:
    """A volume as images, one for each depth of the result, with a window's slices as channels.

    `like` is (depths, window). Tap k of depth d reads the slice (d * stride + k * dilation +
    first) / divisor, or zeros if there is no such slice.
    """
    depths, window = like.shape
    at = np.arange(depths)[:, None] * stride + np.arange(window) * dilation + first
    exists = (at >= 0) & (at < x.shape[2] * divisor) & (at % divisor == 0)
    slices = np.take(x, np.where(exists, at // divisor, 0), 2)
    return np.where(exists[..., None, None], slices, 0).transpose(0, 2, 1, 3, 4, 5)


def _convolve_volume(
    c: Context, x: Value, weight: Value, bias: Any, window: Window, extra: Any, groups: int
) -> Any:
    """A convolution over three axes, as one over the last two."""
    (images, channels, size, *plane), (before, after) = x.shape, window.margins[0]
    taps, stride, dilation = window.window[0], window.strides[0], window.dilations[0]
    options = window.options(slice(1, 3)) | {"groups": groups}
    if extra is None:
        depths = (size + before + after - window.spans[0]) // stride + 1
        op, steps = "conv2d", (stride, dilation, -before, 1)
        weight = c.reshape(weight, (weight.shape[0], weight.shape[1] * taps, *weight.shape[3:]))
    else:
        depths = (size - 1) * stride + window.spans[0] + extra[0] - before - after
        op, steps, options["output_padding"] = (
            "conv2d_transpose",
            (1, -dilation, before, stride),
            extra[1:],
        )
        weight = c.transpose(weight, (0, 2, 1, 3, 4))
        weight = c.reshape(weight, (weight.shape[0] * taps, *weight.shape[2:]))
    if depths < 1 or not size:
        raise ArgumentError(f"its window does not fit shape {x.shape}")
    limits.check_shape(shape := (images * depths, channels * taps, *plane), "its slices")
    stacked = c.apply(_stacked_slices, [x, c.zeros((depths, taps), np.dtype(bool))], *steps)
    y = c(op, c.reshape(stacked, shape), weight, bias, **options)
    return c.transpose(c.reshape(y, (images, depths, *y.shape[1:])), (0, 2, 1, 3, 4))


def _convolve(
    c: Context, x: Value, weight: Value, bias: Any, window: Window, extra: Any, groups: int
) -> Any:
    """Add a convolution over one to three axes. Only a transposed one has `extra` padding."""
    if x.ndim > 5:
        raise UnsupportedError(f"a convolution over {x.ndim - 2} axes is not supported")
    if x.ndim == 5:
        return _convolve_volume(c, x, weight, bias, window, extra, groups)
    options = window.options(slice(2)) | {"groups": groups}
    if extra is not None:
        options["output_padding"] = [*extra, 0][:2]
    x4, weight4 = (c.reshape(each, (*each.shape, 1)[:4]) for each in (x, weight))
    y = c("conv2d" if extra is None else "conv2d_transpose", x4, weight4, bias, **options)
    return c.reshape(y, y.shape[: x.ndim])


def _check_kernel(weight: Value, kernel_shape: Any) -> None:
    if kernel_shape is not None and tuple(kernel_shape) != weight.shape[2:]:
        raise ArgumentError(f"kernel_shape is {kernel_shape}, but the weights are {weight.shape}")


@operator("Conv", auto_pad=AUTO_PAD)
def _conv(
    c: Context,
    x: Value,
    weight: Value,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    _check_kernel(weight, kernel_shape)
    window = Window(x, weight.shape[2:], strides, dilations, pads).pad(auto_pad)
    return _convolve(c, x, weight, bias, window, None, group)


@operator("ConvTranspose", auto_pad=AUTO_PAD)
def _conv_transpose(
    c: Context,
    x: Value,
    weight: Value,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    _check_kernel(weight, kernel_shape)
    window = Window(x, weight.shape[2:], strides, dilations, None if auto_pad == "VALID" else pads)
    extra = list(output_padding or [0] * len(window.sizes))
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [a * b for a, b in zip(window.sizes, window.strides, strict=True)]
    for k, wanted in enumerate((output_shape or [])[-len(extra) :]):
        total = (window.sizes[k] - 1) * window.strides[k] + window.spans[k] + extra[k] - wanted
        window.margins[k], extra[k] = shared(max(total, 0), auto_pad), extra[k] + max(-total, 0)
    return _convolve(c, x, weight, bias, window, extra, group)


@operator("MatMul")
def _matmul(c: Context, a: Value, b: Value) -> Any:
    c.check_one_dtype()
    return c("matmul", a, b) if is_float(a.dtype) else c.apply(np.matmul, [a, b])


@operator("Gemm")
def _gemm(
    c: Context,
    a: Value,
    b: Value,
    addend: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    if b.ndim != 2:
        raise ArgumentError(f"its second factor must be a matrix, not of shape {b.shape}")
    if transA and a.ndim > 1:
        a = c("transpose", a, (*range(a.ndim - 2), -1, -2))
    y = c("matmul", a, c("transpose", b) if transB else b)
    y = y if alpha == 1 else c("multiply", y, alpha)
    if addend is None or beta == 0:
        return y
    total = c("add", y, addend if beta == 1 else c("multiply", addend, beta))
    if total.shape != y.shape:
        raise ArgumentError(f"its addend of shape {addend.shape} does not broadcast to {y.shape}")
    return total


def _einsum(*operands: Any) -> Any:
    *arrays, equation = operands
    return np.einsum(equation, *arrays)


@operator("Einsum")
def _einstein_sum(c: Context, first: Value, *rest: Value, equation: str) -> Any:
    c.check_one_dtype()
    return c.apply(_einsum, [first, *rest], equation.replace(" ", ""))
