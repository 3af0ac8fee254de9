"""A formula's gradients from float64 differences of the plain function, with bounds on their error.

Nothing here knows a rule of differentiation.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from registry.checking.expectation import as_list, epsilon, precision, smallest, typical
from registry.core.dtypes import Array, computed_as, is_float, is_half
from registry.dispatch.reference import Numerics

#: In steps. They are uneven, so that no staircase of roundings is met at one phase.
_OFFSETS = (-2.3, -1.0, 0.0, 0.9, 2.1)
#: Steps are relative to the value. The usual one balances curvature against float64's rounding.
_STEP, _FINEST_STEP = 2.0**-20, 2.0**-44
#: In epsilons of the computing type. A gradient's terms cancel more often than a result's.
_TOLERANCE = 1024
#: A gradient may be this many times as far off as the plain function is in the computing type.
_NOISE = 64


class Slope(NamedTuple):
    """One array's gradient, before any sum. `error` is infinite where differences cannot tell."""

    value: Array
    error: Array
    #: Where the function is level. A chain of exact derivatives can give 0 times infinity there.
    level: Array

    def rejects(self, got: Array) -> Array:
        with np.errstate(all="ignore"):
            wide = got.astype(np.float64)
            error = self.error + epsilon(got.dtype) * np.abs(self.value) + smallest(got.dtype)
            overflows = ~np.isfinite((np.abs(self.value) + error).astype(got.dtype))
            near = np.abs(wide - self.value) <= error
        return np.asarray(~(near | overflows | (self.level & ~np.isfinite(wide))))


def slopes(
    function: Callable[..., object],
    arrays: Sequence[Array],
    douts: Sequence[Array],
    numerics: Callable[[Sequence[Array]], Numerics],
) -> list[Slope | None]:
    """The gradient of each float array. The arrays and `douts` all have one shape."""
    shape = douts[0].shape
    wide = [x.astype(np.float64) if is_float(x.dtype) else x for x in arrays]
    own, in_float64 = numerics(arrays), numerics(wide)
    rounding = in_float64.rounding  # as by an `astype`, which makes a staircase of the function
    tolerance = 2 * epsilon(rounding)
    computing = precision([*arrays, *douts], own.rounding)
    tolerance += _TOLERANCE * epsilon(computing)
    versions = [[x.astype(computed_as(x.dtype)) for x in arrays]]
    if own.jumps and is_half(own.rounding):
        versions.append(list(arrays))
        tolerance += 2 * epsilon(own.rounding)
    if is_half(rounding) and in_float64.has_steps:  # its steps cannot be told from its roundings
        tolerance = np.inf

    def run(given: Sequence[Array]) -> Array:
        results = as_list(function(*(each.copy() for each in given)))
        return np.array([np.broadcast_to(each, shape) for each in results], np.float64)

    with np.errstate(all="ignore"):
        exact, weights = run(wide), np.array(douts, np.float64)
        noise = epsilon(rounding) * np.abs(exact)
        strayed = np.max([np.abs(run(each) - exact) for each in versions], 0)
        step = max(_STEP, epsilon(rounding) ** 0.5 / 4)

        def secants_of(k: int, step: float) -> tuple[Array, Array]:
            """The slopes between neighbouring points, and how far rounding can move one."""
            unit = step * np.maximum(np.abs(wide[k]), 0.125)
            points = [np.asarray(wide[k] + offset * unit) for offset in _OFFSETS]
            values = [
                run([*wide[:k], point, *wide[k + 1 :]]) if offset else exact
                for point, offset in zip(points, _OFFSETS, strict=True)
            ]
            pairs = pairwise(zip(points, values, strict=True))
            return np.array([(fb - fa) / (b - a) for (a, fa), (b, fb) in pairs]), noise / unit

        def slope(k: int) -> Slope:
            secants, blur = secants_of(k, step)
            middle, spread = secants.mean(0), np.ptp(secants, axis=0)
            if in_float64.has_steps:  # ones that are close together pass for a slope
                finer, its_blur = secants_of(k, _FINEST_STEP)
                spread += np.maximum(0, np.abs(finer - middle).max(0) - 8 * its_blur)
            size = np.array([np.maximum(np.abs(each), typical(each)) for each in middle])
            level = np.abs(middle) <= 2 * blur + epsilon(computing) * size
            error = 2 * spread + 2 * blur + tolerance * np.maximum(size, level)
            error += _NOISE * strayed * np.maximum(1, np.abs(middle) / _sizes(exact))
            error[~(spread <= np.abs(middle) + 4 * blur)] = np.inf  # a kink, a step or a pole
            total, error = (weights * middle).sum(0), (np.abs(weights) * error).sum(0)
            known = np.isfinite(total) & np.isfinite(error)
            return Slope(np.where(known, total, 0), np.where(known, error, np.inf), level.any(0))

        return [slope(k) if is_float(x.dtype) else None for k, x in enumerate(arrays)]


def _sizes(results: Array) -> Array:
    return np.array([np.maximum(np.abs(each), typical(each) or 1) for each in results])
