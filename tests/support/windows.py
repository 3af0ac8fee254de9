"""float64 references for the ops that slide a window."""

import numpy as np


def taps(x, window, stride, margins, dilation, fill=0.0):
    """For each tap (i, j), what every output reads there."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *margins], constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(window, dilation, strict=True)]
    height, width = (size - span + 1 for size, span in zip(padded.shape[2:], spans, strict=True))
    for i, j in np.ndindex(*window):
        shifted = padded[:, :, i * dilation[0] :, j * dilation[1] :]
        yield i, j, shifted[:, :, : height : stride[0], : width : stride[1]]


def conv2d(x, weight, stride=(1, 1), margins=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    outputs, inputs = weight.shape[:2]
    grouped = weight.astype(np.float64).reshape(groups, outputs // groups, *weight.shape[1:])
    total = 0
    for i, j, seen in taps(x, weight.shape[2:], stride, margins, dilation):
        n, _, h, w = seen.shape
        total = total + grouped[..., i, j] @ seen.reshape(n, groups, inputs, h * w)
    return total.reshape(n, outputs, h, w)


def conv2d_transpose(x, weight, stride, margins, extra, dilation, groups):
    n, channels, h, w = x.shape
    grouped = weight.astype(np.float64).reshape(groups, channels // groups, *weight.shape[1:])
    source = x.astype(np.float64).reshape(n, groups, channels // groups, h * w)
    sizes = [
        (size - 1) * s + (k - 1) * d + 1 + e
        for size, s, k, d, e in zip((h, w), stride, weight.shape[2:], dilation, extra, strict=True)
    ]
    full = np.zeros((n, groups * weight.shape[1], *sizes))
    for i, j in np.ndindex(*weight.shape[2:]):
        target = full[:, :, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]][..., :h, :w]
        target += (grouped[..., i, j].swapaxes(1, 2) @ source).reshape(target.shape)
    (top, bottom), (left, right) = margins
    return full[:, :, top : sizes[0] - bottom, left : sizes[1] - right]
