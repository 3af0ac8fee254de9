"""ONNX's convolutions, pools and products."""

import math
from typing import Any

import numpy as np

from registry.core.dtypes import FLOAT32
from registry.core.errors import ArgumentError, UnsupportedError
from registry.graph.ir import Value
from registry.onnx import limits
from registry.onnx.operators import Context, operator

_AUTO_PAD = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def _shared(total: int, auto_pad: str) -> tuple[int, int]:
    """Split padding into (before, after). Only SAME_UPPER puts the odd cell at the end."""
    small, large = total // 2, total - total // 2
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


class _Window:
    """A window's attributes, with one entry for each spatial axis."""

    def __init__(self, x: Value, window: Any, strides: Any, dilations: Any, pads: Any) -> None:
        self.sizes, rank = x.shape[2:], x.ndim - 2
        self.window, self.strides = list(window), strides or [1] * rank
        self.dilations, pads = dilations or [1] * rank, pads or [0] * 2 * rank
        lengths = {len(self.window), len(self.strides), len(self.dilations), len(pads) / 2}
        if rank < 1 or lengths != {rank} or min(self.strides) < 1:
            raise ArgumentError(
                f"its window, strides, dilations or pads do not fit shape {x.shape}"
            )
        self.margins = list(zip(pads[:rank], pads[rank:], strict=True))
        self.spans = [(k - 1) * d + 1 for k, d in zip(self.window, self.dilations, strict=True)]
        largest = max(*self.spans, *self.strides, *self.dilations, *pads)
        limits.check(largest, limits.WINDOW, "a span, stride, dilation or pad of its window")

    def pad(self, auto_pad: str) -> "_Window":
        if auto_pad == "VALID":
            self.margins = [(0, 0)] * len(self.sizes)
        elif auto_pad.startswith("SAME"):
            axes = zip(self.sizes, self.strides, self.spans, strict=True)
            totals = [
                max(0, (-(-size // step) - 1) * step + span - size) for size, step, span in axes
            ]
            self.margins = [_shared(total, auto_pad) for total in totals]
        return self

    def options(self, axes: slice) -> dict[str, Any]:
        """An op's stride, dilation and padding for two axes, or for one as an image's height."""
        return {
            "stride": [*self.strides[axes], 1][:2],
            "dilation": [*self.dilations[axes], 1][:2],
            "padding": np.ravel([*self.margins[axes], (0, 0)][:2]).tolist(),
        }


def _convolve(c: Context, op: str, x: Value, weight: Value, bias: Any, **options: Any) -> Any:
    if x.ndim > 4:
        raise UnsupportedError(f"a convolution over {x.ndim - 2} axes is not supported")
    x4, weight4 = (c.reshape(each, (*each.shape, 1)[:4]) for each in (x, weight))
    y = c(op, x4, weight4, bias, **options)
    return c.reshape(y, y.shape[: x.ndim])


def _check_kernel(weight: Value, kernel_shape: Any) -> None:
    if kernel_shape is not None and tuple(kernel_shape) != weight.shape[2:]:
        raise ArgumentError(f"kernel_shape is {kernel_shape}, but the weights are {weight.shape}")


@operator("Conv", auto_pad=_AUTO_PAD)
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
    window = _Window(x, weight.shape[2:], strides, dilations, pads).pad(auto_pad)
    return _convolve(c, "conv2d", x, weight, bias, groups=group, **window.options(slice(2)))


@operator("ConvTranspose", auto_pad=_AUTO_PAD)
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
    window = _Window(x, weight.shape[2:], strides, dilations, None if auto_pad == "VALID" else pads)
    extra = list(output_padding or [0] * len(window.sizes))
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = np.multiply(window.sizes, window.strides).tolist()
    for k, wanted in enumerate((output_shape or [])[-len(extra) :]):
        total = (window.sizes[k] - 1) * window.strides[k] + window.spans[k] + extra[k] - wanted
        window.margins[k], extra[k] = _shared(max(total, 0), auto_pad), extra[k] + max(-total, 0)
    options = {"groups": group, "output_padding": [*extra, 0][:2], **window.options(slice(2))}
    return _convolve(c, "conv2d_transpose", x, weight, bias, **options)


def _pool(c: Context, op: str, x: Value, window: _Window, **options: Any) -> Any:
    """Add a pool. Both kinds are separable, so other than two axes are pooled one at a time."""
    if x.ndim == 4:
        return c(op, x, window.window, **window.options(slice(2)), **options)
    for k, size in enumerate(window.window):
        before, (extent, *after) = x.shape[: k + 2], x.shape[k + 2 :]
        image = c.reshape(x, (before[0], math.prod(before[1:]), extent, math.prod(after)))
        image = c(op, image, (size, 1), **window.options(slice(k, k + 1)), **options)
        x = c.reshape(image, (*before, image.shape[2], *after))
    return x


@operator("MaxPool", auto_pad=_AUTO_PAD)
def _max_pool(
    c: Context,
    x: Value,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,  # it concerns only the indices, which are refused
    strides: Any = None,
) -> Any:
    window = _Window(x, kernel_shape, strides, dilations, pads).pad(auto_pad)
    real = c.cast(x, FLOAT32) if x.dtype.itemsize == 1 else x
    ceil = bool(ceil_mode) and auto_pad in ("NOTSET", "")
    return c.cast(_pool(c, "max_pool2d", real, window, ceil_mode=ceil), x.dtype)


@operator("AveragePool", auto_pad=_AUTO_PAD)
def _average_pool(
    c: Context,
    x: Value,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    window = _Window(x, kernel_shape, strides, dilations, pads).pad(auto_pad)
    ceil = bool(ceil_mode) and auto_pad in ("NOTSET", "")
    if ceil and count_include_pad and max(window.dilations) > 1:
        # ONNX's own case counts the cells that ceil_mode adds, and ONNX Runtime does not.
        raise UnsupportedError(
            "dilations with both ceil_mode and count_include_pad are not supported"
        )
    return _pool(
        c, "avg_pool2d", x, window, ceil_mode=ceil, count_include_pad=bool(count_include_pad)
    )


@operator("MatMul")
def _matmul(c: Context, a: Value, b: Value) -> Any:
    return c("matmul", a, b)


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
