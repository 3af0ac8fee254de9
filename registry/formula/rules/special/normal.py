"""The error function's relatives, and the normal distribution."""

import math
from typing import Any

import numpy as np

from registry.formula.rules.special.parts import RULES, exp_of_square, pick, polynomial, special

_TWO_BY_ROOT_PI = 2 / math.sqrt(math.pi)

RULES["erf"] = lambda x: x.then("erf")
RULES["ndtr"] = lambda x: x.then("ndtr")


def _scaled_tail(a: Any) -> Any:
    """erfcx(a) for a >= 0."""
    inside = polynomial("erfcx", 3 / (a + 3)) / (a + 0.5)
    return np.where(a < pick(a, 2.0**-26, 2.0**-55), 1, inside)


@special(lambda y, x: -_TWO_BY_ROOT_PI * exp_of_square(x, -1))
def erfc(x: Any) -> Any:
    tail = _scaled_tail(abs(x)) * exp_of_square(x, -1)
    return np.where(x < 0, 2 - tail, tail)


def _erfcx_slope(y: Any, x: Any) -> Any:
    """The closed form cancels for a large x, where the asymptotic series serves."""
    v, series = 0.5 / (x * x), 1
    for odd in range(17, 1, -2):
        series = 1 - odd * v * series
    far = -_TWO_BY_ROOT_PI * v * series
    return np.where(x > pick(x, 4.5, 16), far, 2 * x * y - _TWO_BY_ROOT_PI)


@special(_erfcx_slope)
def erfcx(x: Any) -> Any:
    tail = _scaled_tail(abs(x))
    return np.where(x < 0, 2 * exp_of_square(x, 1) - tail, tail)


@special(lambda y, x: math.sqrt(2 / math.pi) / erfcx(x * -math.sqrt(0.5)))
def log_ndtr(x: Any) -> Any:
    # Far to the left, x^2 / 2 swamps the logarithm, which need only stay finite.
    scaled = 0.5 * _scaled_tail(abs(x) * math.sqrt(0.5))
    left = np.maximum(scaled, pick(x, 2.0**-23, 2.0**-52)) - 1
    logarithm = np.log1p(np.where(x < 0, left, -(scaled * exp_of_square(x, -0.5))))
    return np.where(x < 0, logarithm - (0.5 * x) * x, logarithm)


def _inverse(x: Any, rest: Any) -> Any:
    """erfinv(x), given `rest` = 1 - |x| with all its digits."""
    in_tail = rest < 0.0034
    w = -np.log(np.where(in_tail, rest, rest * (2 - rest)))
    root = np.sqrt(w)
    tail = root * polynomial("erfinv tail", 1 / np.sqrt(root))
    return np.where(in_tail, np.copysign(tail, x), x * polynomial("erfinv", w))


@special(lambda y, x: exp_of_square(y, 1) / _TWO_BY_ROOT_PI)
def erfinv(x: Any) -> Any:
    return _inverse(x, 1 - abs(x))


@special(lambda y, x: exp_of_square(y, 1) / -_TWO_BY_ROOT_PI)
def erfcinv(x: Any) -> Any:
    return _inverse(1 - x, np.minimum(x, 2 - x))


@special(lambda y, p: exp_of_square(y, 0.5) * math.sqrt(2 * math.pi))
def ndtri(p: Any) -> Any:
    return _inverse(2 * p - 1, 2 * np.minimum(p, 1 - p)) * math.sqrt(2)
