"""The gamma and beta functions, their logarithms, and digamma.

Below 3.5, x is moved by whole steps to within 1/2 of 2, where one polynomial gives log(gamma).
From there up Stirling's series serves, and below -1/2 the reflection formula.
"""

import math
from typing import Any

import numpy as np

from registry.formula.rules.special.parts import is_odd, pick, polynomial, sinpi_near_zero, special

_STIRLING_FROM = 3.5
_LOG_ROOT_TWO_PI = 0.9189385332046728
#: Where digamma is zero, as a float32 and the rest.
_DIGAMMA_ZERO = 1.4616321325302124, 1.2438149938918909e-08


def _is_pole(x: Any) -> Any:
    return (x <= 0) & (x == np.rint(x))


def _near_two(x: Any) -> tuple[Any, Any, Any]:
    """For |x| < 3.5 and x > -1/2: L, a factor and whether gamma(x) is exp(L) over it, or times."""
    whole = np.rint(x)
    z = x - whole
    factor = np.where(whole < 2, np.where(whole < 1, x * (x + 1), x), z * (whole - 2) + (whole - 1))
    return z * polynomial("gammaln", z), factor, whole < 2


def _stirling(inverse: Any) -> Any:
    """What Stirling's formula leaves out of gammaln(x), from 1 / x."""
    return inverse * polynomial("stirling", inverse * inverse)


def _mirrored(x: Any) -> tuple[Any, Any]:
    """Whether x is reflected, and the argument to go on with."""
    return x < -0.5, np.where(x < -0.5, -x, x)


def _gammaln_above_minus_half(x: Any) -> Any:
    near, factor, divides = _near_two(x)
    is_small = x < _STIRLING_FROM
    logarithm = np.log(np.where(is_small, abs(factor), x))
    large = (x - 0.5) * (logarithm - 1) + (_stirling(1 / x) + (_LOG_ROOT_TWO_PI - 0.5))
    return np.where(is_small, near + np.where(divides, -logarithm, logarithm), large)


@special(lambda y, x: psi(x))
def gammaln(x: Any) -> Any:
    reflects, a = _mirrored(x)
    own = _gammaln_above_minus_half(a)
    reflected = -np.log(abs(a * sinpi_near_zero(a - np.rint(a))) * (1 / math.pi)) - own
    at_pole = np.where(a == math.inf, x, math.inf)  # SciPy gives -inf for -inf
    return np.where(reflects, np.where(a == np.rint(a), at_pole, reflected), own)


@special(lambda y, x: psi(x))
def loggamma(x: Any) -> Any:
    return np.where(x < 0, math.nan, _gammaln_above_minus_half(x))


@special(lambda y, x: None)
def gammasgn(x: Any) -> Any:
    below = np.floor(x)
    left = np.where(below == x, math.nan, np.where(is_odd(below), -1, np.ones_like(x)))
    return np.where(x >= 0, np.copysign(1, x), np.where(x < 0, left, x))


def _gamma_as_fraction(x: Any) -> tuple[Any, Any, Any]:
    """a, b and whether gamma(x) is a * b, or else a / b. Neither overflows before gamma does."""
    reflects, a = _mirrored(x)
    near, factor, divides = _near_two(a)
    is_small, bounded = a < _STIRLING_FROM, np.minimum(a, pick(x, 45, 200))
    root = np.where(is_small, 1, bounded ** (0.5 * bounded - 0.25))
    power = np.exp(np.where(is_small, near, -bounded))
    small = np.where(divides, power / factor, power * factor)
    correction = math.sqrt(2 * math.pi) * np.exp(_stirling(1 / bounded))
    rest = np.where(is_small, small, root * power * correction)
    sine = sinpi_near_zero(a - np.rint(a))
    mirror = np.where(is_odd(np.rint(a)), math.pi, np.full_like(x, -math.pi)) / (a * sine)
    return np.where(reflects, mirror / root, root), rest, ~reflects


@special(lambda y, x: y * psi(x))
def gamma(x: Any) -> Any:
    a, b, multiplies = _gamma_as_fraction(x)
    y = np.where(multiplies, a * b, a / b)
    return np.where(x == np.rint(x), np.where(x < 0, math.nan, np.rint(y)), y)


def _rgamma_slope(y: Any, x: Any) -> Any:
    """At a pole of gamma, the product is 0 times infinity."""
    at_pole = np.where(is_odd(x), -gamma(1 - x), gamma(1 - x))
    return np.where(_is_pole(x), at_pole, -y * psi(x))


@special(_rgamma_slope)
def rgamma(x: Any) -> Any:
    a, b, multiplies = _gamma_as_fraction(x)
    y = np.where(multiplies, 1 / a / b, b / a)
    y = np.where(abs(x) < pick(x, 2.0**-30, 2.0**-60), x, y)
    return np.where((x < 0) & (x == np.rint(x)), 0, y)


def _trigamma(x: Any) -> Any:
    a = np.where(x < 0, 1 - x, x)
    own = 1 / a / a + polynomial("trigamma", 2 / (a + 2)) / (a + 1)
    return np.where(x < 0, np.square(math.pi / sinpi_near_zero(x - np.rint(x))) - own, own)


@special(lambda y, x: _trigamma(x))
def psi(x: Any) -> Any:
    a = np.where(x < 0, 1 - x, x)
    inverse, (zero, rest) = 1 / a, _DIGAMMA_ZERO
    small = ((a - zero) - rest) * polynomial("digamma", 1 / (a + 2)) * inverse
    large = np.log(a) - inverse * (0.5 + inverse * polynomial("digamma tail", inverse * inverse))
    own, r = np.where(a < 4, small, large), x - np.rint(x)
    cotangent = sinpi_near_zero(0.5 - abs(r)) / sinpi_near_zero(r)
    return np.where(x < 0, np.where(r == 0, math.nan, own - math.pi * cotangent), own)


def _beta_arguments(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """The smaller and larger argument, and where the sign changes.

    Beta is finite at a pole of gamma(a) if b is whole and a + b is at a pole too. It is then
    (-1)^b beta(1 - a - b, b).
    """
    low, high = np.minimum(a, b), np.maximum(a, b)
    cancels = (low == np.rint(low)) & (high == np.rint(high)) & (high > 0) & (low + high <= 0)
    low = np.where(cancels, 1 - low - high, low)
    return np.minimum(low, high), np.maximum(low, high), cancels & is_odd(high)


def _log_beta(low: Any, high: Any) -> Any:
    """With a large argument, the two large terms are subtracted in Stirling's formula."""
    total = low + high
    series = _stirling(1 / high) - _stirling(1 / total)
    large = series - (high - 0.5) * np.log1p(low / high) - low * (np.log(total) - 1)
    is_large = np.minimum(high, total) >= _STIRLING_FROM
    rest = np.where(is_large, large, gammaln(high) - gammaln(total))
    result = gammaln(low) + np.where(high == math.inf, low * -math.inf, rest)
    return np.where(_is_pole(low) & (high == high), math.inf, result)


def _log_beta_slopes(a: Any, b: Any) -> tuple[Any, Any]:
    return psi(a) - psi(a + b), psi(b) - psi(a + b)


@special(lambda y, a, b: _log_beta_slopes(a, b), wide=True)
def betaln(a: Any, b: Any) -> Any:
    return _log_beta(*_beta_arguments(a, b)[:2])


@special(lambda y, a, b: tuple(y * each for each in _log_beta_slopes(a, b)), wide=True)
def beta(a: Any, b: Any) -> Any:
    low, high, flips = _beta_arguments(a, b)
    for each in low, high, low + high:
        flips = flips ^ (gammasgn(each) < 0)
    size = np.exp(_log_beta(low, high))
    return np.where(flips & ~(_is_pole(low) | _is_pole(high)), -size, size)
