"""ONNX's Resize and Upsample.

The built-in `resize` does nearest and linear sampling of floats. Anything else is a lookup, or a
weighted sum of lookups, along one axis after another.
"""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import FLOAT32, Array, NumPyType, is_float, limits
from registry.core.errors import ArgumentError
from registry.core.tape import one_step
from registry.graph.ir import Value
from registry.onnx.limits import TAPS, check
from registry.onnx.operators import Context, axis_in, operator
from registry.ops._resize import COORDINATES, ROUNDINGS, Proportional, Stretch, stretches_to

_INDEX = np.dtype(np.int64)


def cubic_weight(a: float, distance: Any) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


class _Filter(NamedTuple):
    """How the inputs around a position are weighted."""

    mode: str
    cubic: float
    antialias: bool
    exclude_outside: bool

    def narrowing(self, by: Stretch) -> float:
        return min(by.span / by.old, 1) if self.antialias else 1

    @one_step
    def reach(self, by: Stretch) -> int:
        """Half the number of taps."""
        return math.ceil((2 if self.mode == "cubic" else 1) / self.narrowing(by))


def _taps(how: _Filter, by: Stretch, rule: str, size: int) -> tuple[Array, Array]:
    """The indices and the weights, each as (taps, outputs)."""
    at, reach = COORDINATES[rule](np.arange(size, dtype=float), by), how.reach(by)
    indices = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    away = abs(indices - at) * how.narrowing(by)
    weights = cubic_weight(how.cubic, away) if how.mode == "cubic" else (1 - away).clip(0)
    if how.exclude_outside:
        weights *= (indices >= 0) & (indices < by.old)
    return indices.clip(0, by.old - 1), weights / weights.sum(0)


def _part_of_taps(part: int, dtype: NumPyType, *numbers: Any) -> Array:
    return _taps(*numbers)[part].astype(dtype)


def _nearest(by: Stretch, rule: str, rounding: str, size: int) -> Array:
    return by.positions(rule, rounding, size).astype(_INDEX)


def _weighted(x: Any, indices: Any, weights: Any, axis: int) -> Any:
    trailing = (None,) * (x.ndim - 1 - axis)
    if len(indices) > 4:
        return (np.take(x, indices, axis) * weights[(..., *trailing)]).sum(axis)
    terms = [
        np.take(x, at, axis) * own[(..., *trailing)]
        for at, own in zip(indices, weights, strict=True)
    ]
    return sum(terms[1:], terms[0])


def _rounded(x: Any, low: int, high: int) -> Any:
    return np.clip(np.rint(x), low, high)


def _sample(
    c: Context,
    x: Value,
    sizes: Any,
    scales: Any,
    axes: Any,
    rules: tuple[str, str],
    by: _Filter | None,
) -> Value:
    """Resize with a filter, or else to the nearest input. `rules` place and round the samples."""
    y = (
        x
        if by is None or is_float(x.dtype)
        else c.cast(x, FLOAT32 if x.dtype.itemsize < 4 else np.dtype(float))
    )
    for axis, (stretch, size) in sorted(stretches_to(x.shape, sizes, scales, axes).items()):
        if not (size and stretch.old):
            raise ArgumentError(f"axis {axis} of shape {x.shape} cannot be resized to {size}")
        check(size * (2 * by.reach(stretch) if by else 1), TAPS, "the number of taps along an axis")
        if by is None:
            nearest = c.assembler.computed(_nearest, (stretch, *rules, size), (size,), _INDEX)
            y = c.apply(np.take, [y, nearest], axis)
        else:
            shape, numbers = (2 * by.reach(stretch), size), (by, stretch, rules[0], size)
            tables = [
                c.assembler.computed(_part_of_taps, (k, dtype, *numbers), shape, dtype)
                for k, dtype in enumerate((_INDEX, y.dtype))
            ]
            y = c.apply(_weighted, [y, *tables], axis)
    return y if y.dtype == x.dtype else c.cast(c.apply(_rounded, [y], *limits(x.dtype)), x.dtype)


def _resize(
    c: Context,
    x: Value,
    sizes: Any,
    scales: Any,
    axes: Any,
    mode: str,
    *rules: str,
    cubic: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> Any:
    if is_float(x.dtype) and (mode == "nearest" or (mode == "linear" and not antialias)):
        return c("resize", x, sizes, scales, mode, *rules, axes)
    by = None if mode == "nearest" else _Filter(mode, cubic, antialias, exclude_outside)
    return _sample(c, x, sizes, scales, axes, (rules[0], rules[1]), by)


def _resize_10(c: Context, x: Value, scales: list[float], mode: str) -> Any:
    """Convert opset 10's Resize, whose nearest rounds up where an axis shrinks, else down."""
    axes = list(range(x.ndim))
    if mode == "nearest" and min(scales) < 1:
        x = _resize(c, x, None, [min(k, 1) for k in scales], axes, mode, "asymmetric", "ceil")
        if max(scales) <= 1:
            return x
        scales = [max(k, 1) for k in scales]
    return _resize(c, x, None, scales, axes, mode, "asymmetric", "floor")


@operator("Upsample", mode=("nearest", "linear"))
def _upsample(
    c: Context,
    x: Value,
    given: Any = None,
    *,
    mode: str = "nearest",
    scales: list[float] | None = None,
) -> Any:
    return _resize_10(c, x, c.numbers(given, scales), mode)


@operator(
    "Resize",
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=COORDINATES,
    nearest_mode=ROUNDINGS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def _resize_11(
    c: Context,
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,  # it, and roi, concern only cropping, which is refused
) -> Any:
    if c.opset == 10:
        return _resize_10(c, x, c.numbers(roi), mode)
    axes, sizes = axes or list(range(x.ndim)), c.ints(sizes) or None
    scales = None if sizes else c.numbers(scales)
    if sizes and keep_aspect_ratio_policy != "stretch":
        old = [x.shape[axis_in(x.ndim, axis)] for axis in axes]
        choose = min if keep_aspect_ratio_policy == "not_larger" else max
        scale = choose(Fraction(new, size) for new, size in zip(sizes, old, strict=True))
        sizes = Proportional([(2 * scale * size + 1) // 2 for size in old], scale)
    return _resize(
        c,
        *(x, sizes, scales, axes, mode, coordinate_transformation_mode, nearest_mode),
        cubic=cubic_coeff_a,
        antialias=bool(antialias),
        exclude_outside=bool(exclude_outside),
    )
