"""ONNX's GridSample and AffineGrid."""

import itertools
import math
from functools import reduce
from typing import Any

import numpy as np

from registry.core.errors import ArgumentError
from registry.graph.ir import Value
from registry.onnx import limits
from registry.onnx.operators import Context, operator
from registry.onnx.resizing import cubic_weight

_MODES = {"bilinear": "linear", "bicubic": "cubic"} | {k: k for k in ("linear", "cubic", "nearest")}


def _reflected(at: Any, size: Any, corners: bool) -> Any:
    low, span = (0, size - 1) if corners else (-0.5, size)
    return low + span - abs((at - low) % (2 * span) - span) if span else np.zeros_like(at)


def _taps(unit: Any, size: Any, mode: str, padding: str, corners: bool) -> list[tuple[Any, ...]]:
    """Along one axis: each input that a sample reads, its weight, and whether it is inside."""

    def brought_in(at: Any) -> Any:
        at = _reflected(at, size, corners) if padding == "reflection" else at
        return at if padding == "zeros" else np.clip(at, 0, size - 1)

    at = (unit + 1) / 2 * (size - 1) if corners else ((unit + 1) * size - 1) / 2
    at = at if mode == "cubic" else brought_in(at)
    low = np.floor(at)
    if mode == "nearest":
        taps = [(np.rint(at), 1)]
    elif mode == "linear":
        taps = [(low, 1 - (at - low)), (low + 1, at - low)]
    else:
        taps = [(brought_in(low + k), cubic_weight(-0.75, abs(at - low - k))) for k in range(-1, 3)]
    inside = [(position >= 0) & (position <= size - 1) for position, _ in taps]
    return [
        (np.where(is_inside, position, 0).astype(np.int64), weight, is_inside)
        for (position, weight), is_inside in zip(taps, inside, strict=True)
    ]


def _sampled(x: Any, grid: Any, *options: Any) -> Any:
    """Sample an image at a grid of (images, 1, samples, axes), which has the last axis first."""
    sizes, terms = x.shape[2:], []
    pixels = x.reshape(*x.shape[:2], math.prod(sizes))
    axes = [_taps(grid[..., -1 - k], size, *options) for k, size in enumerate(sizes)]
    for corner in itertools.product(*axes):
        positions, weights, inside = zip(*corner, strict=True)
        index: Any = sum(each * math.prod(sizes[k + 1 :]) for k, each in enumerate(positions))
        term = np.take_along_axis(pixels, index, 2) * math.prod(weights)
        terms.append(np.where(reduce(np.logical_and, inside), term, 0))
    return sum(terms[1:], terms[0])


@operator("GridSample", mode=_MODES, padding_mode=("zeros", "border", "reflection"))
def _grid_sample(
    c: Context,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str | None = None,
    padding_mode: str = "zeros",
) -> Any:
    images, *sizes, axes = grid.shape
    if not 1 <= axes == len(sizes) == x.ndim - 2 <= 3 or images != x.shape[0] or 0 in x.shape[2:]:
        raise ArgumentError(f"a grid of shape {grid.shape} cannot sample shape {x.shape}")
    points = c.reshape(grid, (images, 1, math.prod(sizes), axes))
    y = c.apply(_sampled, [x, points], _MODES[mode or "linear"], padding_mode, bool(align_corners))
    return c.reshape(c.cast(y, x.dtype), (*x.shape[:2], *sizes))


def _affine(theta: Any, like: Any, corners: bool) -> Any:
    """The points of a grid with the shape of `like`, after each image's affine map."""
    rank = like.ndim
    total = theta[(slice(None), *[None] * rank)][..., rank]
    for axis, size in enumerate(like.shape):
        steps = 2 * np.arange(size).astype(theta.dtype)
        unit = steps / max(size - 1, 1) - 1 if corners else (steps + 1) / size - 1
        column = theta[(slice(None), *[None] * rank)][..., rank - 1 - axis]
        total = total + column * unit[(..., *[None] * (rank - axis))]
    return total


@operator("AffineGrid")
def _affine_grid(c: Context, theta: Value, size: Value, *, align_corners: int = 0) -> Any:
    images, _, *sizes = c.ints(size)
    if theta.shape != (images, len(sizes), len(sizes) + 1):
        raise ArgumentError(f"matrices of shape {theta.shape} do not fit a grid of {sizes}")
    limits.check_shape((images, *sizes, len(sizes)), "its result")
    return c.apply(_affine, [theta, c.zeros(sizes, np.dtype(bool))], bool(align_corners))
