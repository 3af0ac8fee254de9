"""SciPy's careful forms of logarithms, exponentials and sines, and its losses and divergences."""

import math
from typing import Any

import numpy as np

from registry.formula.rules.special.parts import RULES, is_odd, pick, polynomial, special

_INFINITY = math.inf
_LARGEST_EXPONENT = 709.78

RULES.update(
    {each.__name__: each for each in (np.cbrt, np.exp2, np.expm1, np.log1p)},
    round=np.rint,
    expit=lambda x: x.then("expit"),
    exp10=lambda x: 10**x,
    cosm1=lambda x: 0 - 2 * np.square(np.sin(0.5 * x)),
)


@special(lambda y, p: 1 / (p * (1 - p)))
def logit(p: Any) -> Any:
    least = np.minimum(p + 0, 1 - p)
    is_tiny = abs(least) < pick(p, 2.0**-120, 2.0**-1000)  # its reciprocal could overflow
    size = np.log1p((1 - 2 * least) / np.where(is_tiny, least * 2.0**80, least))
    return np.copysign(np.where(is_tiny, size + 80 * math.log(2), size), p - 0.5)


@special(lambda y, x: (-x).then("expit"))
def log_expit(x: Any) -> Any:
    return np.minimum(x, -0.0) - np.log1p(np.exp(-abs(x)))


def _exprel_slope(y: Any, x: Any) -> Any:
    """Near 0 the closed form cancels, so a Taylor series serves there."""
    series = np.zeros_like(x)
    for k in range(int(pick(x, 11, 19)), 0, -1):
        series = series * x + k / math.factorial(k + 1)
    return np.where(abs(x) < 1, series, np.where(y == _INFINITY, y, (np.exp(x) - y) / x))


@special(_exprel_slope)
def exprel(x: Any) -> Any:
    # In float32, exp(x) overflows a little before the quotient does.
    root = np.exp(0.5 * x) if x.dtype == np.float32 else None
    y = np.expm1(x) / x if root is None else np.where(x > 80, root / x * root, np.expm1(x) / x)
    return np.where(x == 0, 1, np.where(x == _INFINITY, x, y))


def _ratio_or_zero(x: Any, y: Any) -> Any:
    return np.where(x == 0, 0, x / y)


@special(lambda _, x, y: (np.where((x == 0) & (y <= 0), 0, np.log(y)), _ratio_or_zero(x, y)))
def xlogy(x: Any, y: Any) -> Any:
    return np.where((x == 0) & (y == y), 0, x * np.log(y))


@special(lambda _, x, y: (np.where((x == 0) & (y <= -1), 0, np.log1p(y)), _ratio_or_zero(x, 1 + y)))
def xlog1py(x: Any, y: Any) -> Any:
    return np.where((x == 0) & (y == y), 0, x * np.log1p(y))


@special(lambda y, x: -1 - np.log(x))
def entr(x: Any) -> Any:
    return np.where(x < 0, -_INFINITY, np.where(x == 0, 0, -x * np.log(x)))


def _log_ratio(x: Any, y: Any) -> Any:
    """log(x / y) for positive numbers, even if they are close or their ratio would overflow."""
    low, high = np.where(x < y, x, y), np.where(x < y, y, x)
    excess = (high - low) / low
    size = np.where(excess < _INFINITY, np.log1p(excess), np.log(high) - np.log(low))
    return np.where(x < y, -size, size)


def _divergence(x: Any, y: Any, inside: Any, at_zero: Any) -> Any:
    outside = np.where((x == 0) & (y >= 0), at_zero, _INFINITY)
    return np.where((x != x) | (y != y) | ((x > 0) & (y > 0)), inside, outside)


@special(lambda _, x, y: (_log_ratio(x, y) + 1, -_ratio_or_zero(x, y)))
def rel_entr(x: Any, y: Any) -> Any:
    return _divergence(x, y, x * _log_ratio(x, y), np.zeros_like(x))


@special(lambda _, x, y: (_log_ratio(x, y), 1 - _ratio_or_zero(x, y)), wide=True)
def kl_div(x: Any, y: Any) -> Any:
    return _divergence(x, y, x * _log_ratio(x, y) - (x - y), y)


@special(lambda _, delta, r: (np.maximum(abs(r) - delta, 0), np.clip(r, -delta, delta)))
def huber(delta: Any, r: Any) -> Any:
    loss = np.where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta))
    return np.where(delta < 0, _INFINITY, loss)


def _pseudo_huber_slopes(y: Any, delta: Any, r: Any) -> Any:
    length = np.hypot(delta, r)
    beyond = abs(r) * (abs(r) / (length + delta))
    return _ratio_or_zero(beyond, length) * beyond, _ratio_or_zero(r, length) * delta


@special(_pseudo_huber_slopes)
def pseudo_huber(delta: Any, r: Any) -> Any:
    low, high = np.minimum(delta, abs(r)), np.maximum(delta, abs(r))
    ratio = low / high
    root = np.sqrt(1 + ratio * ratio)
    loss = low * (abs(r) / (root + np.where(abs(r) < delta, 1, ratio)))
    return np.where(delta < 0, _INFINITY, np.where((delta == 0) | (r == 0), 0, loss))


def _box_cox(logarithm: Any, power: Any) -> Any:
    exponent = power * logarithm
    overflows = exponent >= _LARGEST_EXPONENT
    grown = np.expm1(np.where(overflows, exponent - np.log(abs(power)), exponent))
    y = np.where(overflows, np.copysign(grown, power), grown / power)
    return np.where((abs(power) < 1e-19) | (abs(exponent) < 1e-19), logarithm, y)


def _box_cox_slopes(logarithm: Any, power: Any) -> tuple[Any, Any]:
    exponent = power * logarithm
    by_power = logarithm * logarithm * _exprel_slope(exprel(exponent), exponent)
    return np.where(power == 1, 1, np.exp((power - 1) * logarithm)), by_power


@special(lambda y, x, power: _box_cox_slopes(np.log(x), power), wide=True)
def boxcox(x: Any, power: Any) -> Any:
    return _box_cox(np.log(x), power)


@special(lambda y, x, power: _box_cox_slopes(np.log1p(x), power), wide=True)
def boxcox1p(x: Any, power: Any) -> Any:
    return _box_cox(np.log1p(x), power)


def _box_cox_logarithm(y: Any, power: Any) -> Any:
    """The logarithm that `_box_cox` takes to y."""
    product = power * y
    far = np.log(np.copysign(1, power) * y) + np.log(abs(power))
    logarithm = np.where(product < 1.79e308, np.log1p(product), far) / power
    return np.where((power == 0) | (abs(product) < 1e-19), y, logarithm)


def _inverse_slopes(_: Any, y: Any, power: Any) -> Any:
    by_x, by_power = _box_cox_slopes(_box_cox_logarithm(y, power), power)
    return 1 / by_x, -by_power / by_x


@special(_inverse_slopes, wide=True)
def inv_boxcox(y: Any, power: Any) -> Any:
    return np.exp(_box_cox_logarithm(y, power))


@special(_inverse_slopes, wide=True)
def inv_boxcox1p(y: Any, power: Any) -> Any:
    return np.expm1(_box_cox_logarithm(y, power))


def _half_turns(degrees: Any) -> tuple[Any, Any]:
    """The angle less a multiple of 180, which is exact, and whether that multiple is odd."""
    within = np.fmod(degrees, 360)
    turns = np.rint(within * (1 / 180))
    return within - 180 * turns, is_odd(turns)


def _sine_and_cosine(degrees: Any) -> tuple[Any, Any]:
    rest, flips = _half_turns(degrees)
    sine, cosine = (
        np.clip(each * (polynomial("sinpi", np.square(each / 180)) / 180), -1, 1)
        for each in (rest, 90 - abs(rest))
    )
    sine = np.where(abs(rest) == 90, np.sign(rest), sine)
    cosine = np.where(rest == 0, 1, cosine)
    return np.where(flips, -sine, sine), np.where(flips, -cosine, cosine)


@special(lambda y, x: cosdg(x) * (math.pi / 180))
def sindg(x: Any) -> Any:
    return _sine_and_cosine(x)[0]


@special(lambda y, x: sindg(x) * (-math.pi / 180))
def cosdg(x: Any) -> Any:
    return _sine_and_cosine(x)[1]


@special(lambda y, x: (1 + y * y) * (math.pi / 180))
def tandg(x: Any) -> Any:
    sine, cosine = _sine_and_cosine(x)
    return np.where(cosine == 0, _INFINITY, sine / cosine)


@special(lambda y, x: (1 + y * y) * (-math.pi / 180))
def cotdg(x: Any) -> Any:
    sine, cosine = _sine_and_cosine(x)
    return np.where(_half_turns(x)[0] == 0, _INFINITY, cosine / sine)
