"""The convolutions and matmul as NumPy formulas, from which their gradients are derived."""

from typing import Any

import numpy as np

from registry.dispatch import table
from registry.ops._image import as_margins, as_pair, slide, taps


def _finished(y: Any, bias: Any, residual: Any, activation: Any, axes_after: int) -> Any:
    """The epilogue. `axes_after` counts those that follow the channels."""
    if bias is not None:
        y = y + np.reshape(bias, (-1, *[1] * axes_after))
    if residual is not None:
        y = y + residual
    if activation is None:
        return y
    return (table.find(activation) if isinstance(activation, str) else activation)(y)


def matmul(a: Any, b: Any, bias: Any, residual: Any, activation: Any) -> Any:
    return _finished(a @ b, bias, residual, activation, 0)


def conv2d(
    x: Any, weight: Any, stride: Any, padding: Any, dilation: Any, groups: int, **named: Any
) -> Any:
    """A product of the weights and the windows' elements."""
    height, width = map(int, weight.shape[2:])
    rows, columns = slide(x.shape, (height, width), stride, padding, dilation)
    patches = np.stack(taps(np.stack(taps(x, -1, columns), 2), -2, rows), 2)
    terms, pixels = weight.shape[1] * height * width, rows.length * columns.length
    filters = weight.reshape(groups, weight.shape[0] // groups, terms)
    y = filters @ patches.reshape(x.shape[0], groups, terms, pixels)
    y = y.reshape(x.shape[0], weight.shape[0], rows.length, columns.length)
    return _finished(y, named["bias"], named["residual"], named["activation"], 2)


def conv2d_transpose(
    x: Any, weight: Any, stride: Any, padding: Any, dilation: Any, groups: int, **named: Any
) -> Any:
    """A product that gives a window for each pixel, and then the sum of those that overlap."""
    (images, inputs, *size), window = x.shape, [*map(int, weight.shape[2:])]
    filters = weight.reshape(groups, inputs // groups, weight.shape[1] * window[0] * window[1])
    y = filters.swapaxes(1, 2) @ x.reshape(images, groups, inputs // groups, size[0] * size[1])
    y = y.reshape(images, groups * weight.shape[1], *window, *size)
    steps, gaps = as_pair(stride, "stride"), as_pair(dilation, "dilation")
    extras = as_pair(named["output_padding"], "output_padding", least=0)
    for k, (before, after) in enumerate(as_margins(padding)):
        parts, reach = np.moveaxis(y, (2, k - 2), (0, -1)), (size[k] - 1) * steps[k] + 1
        full = reach + (window[k] - 1) * gaps[k] + extras[k]
        total = np.zeros_like(y, shape=(*parts.shape[1:-1], full))
        for tap in range(window[k]):
            total[..., tap * gaps[k] : tap * gaps[k] + reach : steps[k]] += parts[tap]
        y = np.moveaxis(total[..., before : full - after], -1, k - 2)
    return _finished(y, named["bias"], named["residual"], named["activation"], 2)
