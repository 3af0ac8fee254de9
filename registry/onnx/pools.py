"""ONNX's pools."""

import math
from typing import Any

import numpy as np

from registry.core.dtypes import FLOAT32, Shape
from registry.core.errors import ArgumentError
from registry.graph.ir import Value
from registry.onnx.limits import TAPS, check, check_shape
from registry.onnx.lookups import scattered
from registry.onnx.operators import Context, operator
from registry.onnx.windows import AUTO_PAD, Window


def _pool(c: Context, op: str, x: Value, window: Window, **options: Any) -> Any:
    """Add a pool. Both kinds are separable, so other than two axes are pooled one at a time."""
    if x.ndim == 4:
        return c(op, x, window.window, **window.options(slice(2)), **options)
    for k, size in enumerate(window.window):
        before, (extent, *after) = x.shape[: k + 2], x.shape[k + 2 :]
        image = c.reshape(x, (before[0], math.prod(before[1:]), extent, math.prod(after)))
        image = c(op, image, (size, 1), **window.options(slice(k, k + 1)), **options)
        x = c.reshape(image, (*before, image.shape[2], *after))
    return x


def _taps(counts: Shape, axes: tuple[Shape, ...]) -> list[Any]:
    """Where the windows' taps are along each axis. These broadcast to (*counts, *window)."""
    taps, rank = [], len(axes)
    for k, (window, stride, dilation, before) in enumerate(axes):
        starts = np.arange(counts[k])[(..., *[None] * (2 * rank - 1 - k))] * stride - before
        taps.append(starts + np.arange(window)[(..., *[None] * (rank - 1 - k))] * dilation)
    return taps


def _where_largest(x: Any, y: Any, axes: tuple[Shape, ...], by_columns: bool) -> Any:
    """The position in all of x of each window's largest element. y is the pool's result."""
    sizes, rank = x.shape[2:], x.ndim - 2
    inside: Any = True
    position: Any = 0
    told: Any = 0
    for k, at in enumerate(_taps(y.shape[2:], axes)):
        inside = inside & (at >= 0) & (at < sizes[k])
        at = np.clip(at, 0, sizes[k] - 1)
        position = position + at * math.prod(sizes[k + 1 :])
        told = told + at * math.prod(sizes[:k] if by_columns else sizes[k + 1 :])
    shape = (*y.shape[2:], math.prod(each[0] for each in axes))
    inside, position, told = (np.reshape(each, shape) for each in (inside, position, told))
    seen = np.take(x.reshape(*x.shape[:2], math.prod(sizes)), position, 2)
    first = (inside & ((seen == y[..., None]) | (seen != seen))).argmax(-1, keepdims=True)
    planes = np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * rank)
    return np.take_along_axis(told[None, None], first, -1)[..., 0] + planes * math.prod(sizes)


@operator("MaxPool", outputs=2, auto_pad=AUTO_PAD)
def _max_pool(
    c: Context,
    x: Value,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Any:
    window = Window(x, kernel_shape, strides, dilations, pads).pad(auto_pad)
    real = c.cast(x, FLOAT32) if x.dtype.itemsize == 1 else x
    ceil = bool(ceil_mode) and auto_pad in ("NOTSET", "")
    y = c.cast(_pool(c, "max_pool2d", real, window, ceil_mode=ceil), x.dtype)
    if c.outputs < 2:
        return y
    check(math.prod((*y.shape[2:], *window.window)), TAPS, "the number of taps in one channel")
    return [y, c.apply(_where_largest, [x, y], window.axes, bool(storage_order))]


def _average_objection(dilations: Any = None, **others: Any) -> str | None:
    """ONNX's own case counts the cells that ceil_mode adds, and ONNX Runtime does not."""
    counts_added = others.get("ceil_mode") and others.get("count_include_pad")
    is_unclear = counts_added and max(dilations or [1]) > 1
    return "dilations, ceil_mode and count_include_pad together" if is_unclear else None


@operator("AveragePool", auto_pad=AUTO_PAD, objection=_average_objection)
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
    window = Window(x, kernel_shape, strides, dilations, pads).pad(auto_pad)
    ceil = bool(ceil_mode) and auto_pad in ("NOTSET", "")
    return _pool(
        c, "avg_pool2d", x, window, ceil_mode=ceil, count_include_pad=bool(count_include_pad)
    )


def _powers(x: Any, *, p: float) -> Any:
    return abs(x) ** p


def _root(mean: Any, *, count: float, p: float) -> Any:
    return (mean * count) ** (1 / p)


@operator("LpPool", auto_pad=AUTO_PAD)
def _lp_pool(
    c: Context,
    x: Value,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    p: int = 2,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    window = Window(x, kernel_shape, strides, dilations, pads).pad(auto_pad)
    powers = c.formula(_powers, x, p=float(p))
    if ceil_mode and auto_pad in ("NOTSET", ""):  # the cells that it adds count as zeros
        shape = _pool(c, "max_pool2d", powers, window, ceil_mode=True).shape[2:]
        axes = zip(shape, window.strides, window.spans, window.sizes, window.margins, strict=True)
        window.margins = [
            (before, max((count - 1) * step + span - size - before, 0))
            for count, step, span, size, (before, _) in axes
        ]
    means = _pool(c, "avg_pool2d", powers, window, count_include_pad=True)
    return c.formula(_root, means, count=float(math.prod(kernel_shape)), p=float(p))


@operator("GlobalLpPool")
def _global_lp_pool(c: Context, x: Value, *, p: int = 2) -> Any:
    totals = c("sum", c.formula(_powers, x, p=float(p)), tuple(range(2, x.ndim)), True)
    return c.formula(_root, totals, count=1.0, p=float(p))


def _checked(indices: Any, like: Any) -> Any:
    return np.take(np.arange(like.size), indices)


@operator("MaxUnpool")
def _max_unpool(
    c: Context,
    x: Value,
    indices: Value,
    output_shape: Any = None,
    *,
    kernel_shape: Any,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    window = Window(x, kernel_shape, strides, None, pads)
    axes = zip(window.sizes, window.strides, window.spans, window.margins, strict=True)
    sizes = [(size - 1) * step + span - sum(margin) for size, step, span, margin in axes]
    check_shape(shape := c.ints(output_shape, [*x.shape[:2], *sizes]), "its result")
    zeros = c.zeros((math.prod(shape), 1), x.dtype)
    return c.reshape(scattered(c, zeros, c.formula(_checked, indices, zeros), x, "none"), shape)


def _pixel_numbers(image: Any, blocks: Any, axes: tuple[Shape, ...]) -> Any:
    """For each tap of each block, its pixel's number in the image, or -1 in the padding."""
    inside, number = True, 0
    for k, at in enumerate(_taps(blocks.shape, axes)):
        inside, number = inside & (at >= 0) & (at < image.shape[k]), number * image.shape[k] + at
    return np.where(inside, number, -1)


@operator("Col2Im")
def _columns_to_image(
    c: Context,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    """Convert Col2Im, which adds up overlapping blocks."""
    (images, rows, count), sizes, block = x.shape, c.ints(image_shape), c.ints(block_shape)
    check_shape(shape := (images, rows // math.prod(block), *sizes), "its result")
    window = Window(c.zeros(shape, x.dtype), block, strides, dilations, pads)
    axes = zip(sizes, window.margins, window.spans, window.strides, strict=True)
    blocks = [(size + sum(margin) - span) // step + 1 for size, margin, span, step in axes]
    if math.prod(blocks) != count or min(blocks) < 1:
        raise ArgumentError(f"shape {x.shape} does not hold blocks of {block} of {sizes}")
    numbers = c.apply(_pixel_numbers, [c.zeros(k, x.dtype) for k in (sizes, blocks)], window.axes)
    planes = images * shape[1]
    taps = c.transpose(c.reshape(x, (planes, math.prod(block), count)), (2, 1, 0))
    y = scattered(c, c.zeros((math.prod(sizes), planes), x.dtype), numbers, taps, "add")
    return c.reshape(c.transpose(y, (1, 0)), shape)
