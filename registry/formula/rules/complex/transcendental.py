"""Complex roots, powers, logarithms and trigonometry, with C's results at infinities and cuts.

The inverse functions are made of square roots, in which the sign of a zero picks the side of a cut.
"""

import math
from typing import Any

import numpy as np

from registry.formula.recorder.values import Value
from registry.formula.rules.complex.arithmetic import RULES, Pair, analytic, divide, reciprocal
from registry.formula.rules.special.parts import pick, product_error

_INFINITY, _LN2 = math.inf, math.log(2)
#: Below this, NumPy multiplies out a whole exponent.
_WHOLE_POWERS = 100


def _larger(z: Pair) -> Any:
    return np.fmax(abs(z.re), abs(z.im))


def _rescaled(z: Pair, *undoing: float) -> tuple[Pair, Any]:
    """z times 2^-4, 2^60 or 1, so that |z| keeps its digits, and the matching `undoing`."""
    is_huge, is_tiny = _larger(z) > pick(z.re, 1e37, 1e307), _larger(z) < pick(z.re, 1e-36, 1e-306)

    def choose(*numbers: float) -> Any:
        first, second, usual = (z.constant(each).re for each in numbers)
        return np.where(is_huge, first, np.where(is_tiny, second, usual))

    return z.scaled(choose(2.0**-4, 2.0**60, 1)), choose(*undoing)


@analytic(lambda y, z: reciprocal(y + y))
def sqrt(z: Pair) -> Pair:
    near, back = _rescaled(z, 4, 2.0**-30, 1)
    longer = np.sqrt(0.5 * (abs(near.re) + np.hypot(near.re, near.im))) * back
    shorter = np.where(z.is_zero, 0, abs(z.im) / (2 * longer))
    longer, shorter = (np.where(np.isinf(z.im), _INFINITY, each) for each in (longer, shorter))
    root = Pair(shorter, longer).where(z.re < 0, Pair(longer, shorter))
    return Pair(root.re, np.copysign(root.im, z.im))


def _log_size(z: Pair) -> Any:
    """log |z|. Near the unit circle, it is found from |z|^2 - 1, which is computed exactly."""
    x, y = _larger(z), np.minimum(abs(z.re), abs(z.im))
    near, back = _rescaled(z, 4 * _LN2, -60 * _LN2, 0)
    excess = ((x * x - 1) + y * y) + (product_error(x, x) + product_error(y, y))
    on_circle, square = (x > 0.7) & (x < 1.4), 1 + excess
    logarithm = np.log(np.where(on_circle, square, np.hypot(near.re, near.im)))
    lost = (excess - (square - 1)) / square
    return np.where(on_circle, 0.5 * (logarithm + lost), logarithm + back)


@analytic(lambda y, z: reciprocal(z))
def log(z: Pair) -> Pair:
    return Pair(_log_size(z), np.arctan2(z.im, z.re))


def _is_zero_or_nan(x: Value, depth: int = 6) -> bool:
    """Whether the steps behind x show that, as they do for the real part of `2j * t`."""
    op, _, args, value = x.node
    if op == "constant":
        return bool(value == 0)
    own = (depth > 0 and _is_zero_or_nan(Value(x.recording, k, x.dtype), depth - 1) for k in args)
    if op == "multiply":
        return any(own)
    return op in ("add", "subtract", "negative", "convert") and all(own)


def _in_two_factors(x: Any) -> tuple[Any, Any]:
    """A smaller x, and what its exponential lacks. A cosine may bring an overflow back in range."""
    step = pick(x, 80, 700)
    is_large = abs(x) > step
    lacking = np.where(is_large, x.recording.lift(math.exp(step), x.dtype), 1)
    return np.where(is_large, x - np.copysign(step, x), x), lacking


@analytic(lambda y, z: y)
def exp(z: Pair) -> Pair:
    x, turn = z.re, Pair(np.cos(z.im), np.sin(z.im))
    if _is_zero_or_nan(x):
        made = turn.scaled(x + 1)
    else:
        smaller, lacking = _in_two_factors(np.maximum(x, 0))
        made = turn.scaled(np.exp(np.where(x < 0, x, smaller))).scaled(lacking)
        limit = Pair(z.constant(0).re, np.copysign(0, z.im)).where(x < 0, Pair(x, made.im))
        made = limit.where(np.isinf(x) & ~np.isfinite(z.im), made)
    return Pair(made.re, np.where(z.im == 0, z.im, made.im))


def _hyperbolic(z: Pair) -> tuple[Pair, Pair]:
    """sinh and cosh."""
    (x, lacking), y = _in_two_factors(z.re), z.im
    sine, cosine, is_wild = np.sin(y), np.cos(y), ~np.isfinite(y)
    odd = Pair(np.sinh(x) * cosine, np.cosh(x) * sine).scaled(lacking)
    even = Pair(np.cosh(x) * cosine, np.sinh(x) * sine).scaled(lacking)
    odd_re = np.where(is_wild & ((x == 0) | np.isinf(x)), x, odd.re)
    even_im = np.where(y == 0, y * np.copysign(1, x), np.where(is_wild & (x == 0), x, even.im))
    even_re = np.where(is_wild & np.isinf(x), _INFINITY, even.re)
    return Pair(odd_re, np.where(y == 0, y, odd.im)), Pair(even_re, even_im)


@analytic(lambda y, z: cosh(z))
def sinh(z: Pair) -> Pair:
    return _hyperbolic(z)[0]


@analytic(lambda y, z: sinh(z))
def cosh(z: Pair) -> Pair:
    return _hyperbolic(z)[1]


@analytic(lambda y, z: _squared(reciprocal(cosh(z))))
def tanh(z: Pair) -> Pair:
    x, t = z.re, np.tan(z.im)
    secants, s = 1 + t * t, np.sinh(x)
    bottom = 1 + secants * (s * s)
    usual = Pair(secants * np.sqrt(1 + s * s) * s / bottom, t / bottom)
    is_far = abs(x) > pick(x, 10, 20)
    far = Pair(np.copysign(1, x) + 0 * t, t / secants / s / s)
    made = Pair(np.copysign(1, x), np.copysign(0, np.where(t == t, t, z.im))).where(
        np.isinf(x), far.where(is_far, usual)
    )
    return Pair(np.where(x == 0, x, made.re), np.where(z.im == 0, z.im, made.im))


def _squared(z: Pair) -> Pair:
    return z * z


def _roots(z: Pair) -> tuple[Pair, Pair]:
    """Those of 1 - z and of 1 + z."""
    return sqrt(Pair(1 - z.re, -z.im)), sqrt(Pair(1 + z.re, z.im))


def _arcsin_slope(z: Pair) -> Pair:
    a, b = _roots(z)
    return reciprocal(a * b)


def _is_far(z: Pair) -> Any:
    """Whether 1 is lost beside z."""
    return _larger(z) > pick(z.re, 2.0**13, 2.0**27)


def _inverse_height(z: Pair) -> Any:
    """The imaginary part of arcsin."""
    a, b = _roots(z)
    far = np.copysign(_log_size(z) + _LN2, z.im)
    return np.where(_is_far(z), far, np.arcsinh(a.re * b.im - a.im * b.re))


@analytic(lambda y, z: _arcsin_slope(z))
def arcsin(z: Pair) -> Pair:
    a, b = _roots(z)
    angle = np.arctan2(z.re, np.where(_is_far(z), abs(z.im), a.re * b.re - a.im * b.im))
    return Pair(np.where(z.re == 0, z.re, angle), _inverse_height(z))


@analytic(lambda y, z: -_arcsin_slope(z))
def arccos(z: Pair) -> Pair:
    a, b = _roots(z)
    sides = Pair(z.re, abs(z.im)).where(_is_far(z), Pair(b.re, a.re))
    angle = np.arctan2(sides.im, sides.re)
    angle = np.where(z.re == 0, math.pi / 2, np.where(_is_far(z), angle, 2 * angle))
    return Pair(angle, -_inverse_height(z))


def _arccosh(z: Pair) -> Pair:
    turned = arccos(z)
    return turned.over_i.where(np.signbit(z.im), turned.times_i)


@analytic(lambda y, z: reciprocal(Pair(1 - z.re, -z.im) * Pair(1 + z.re, z.im)))
def arctanh(z: Pair) -> Pair:
    x, y = abs(z.re), z.im
    gap, size = np.hypot(1 - x, y), np.hypot(0.5 * x, 0.5 * y)
    is_pole = gap < pick(x, 2.0**-40, 2.0**-200)  # the square would underflow
    real = np.where(is_pole, 0.5 * (_LN2 - np.log(gap)), 0.25 * np.log1p(4 * x / gap / gap))
    usual = Pair(real, 0.5 * np.arctan2(2 * y, (1 - x) * (1 + x) - y * y))
    outer = np.where(size == _INFINITY, 0, 0.25 * x / size / size)
    far = Pair(outer, np.where(y == y, np.copysign(math.pi / 2, y), y))
    made = far.where(_larger(z) > pick(x, 2.0**26, 2.0**55), usual)
    made = Pair(made.re, np.where((x != x) & ~np.isinf(y), x, made.im))
    return Pair(np.copysign(np.where(x == 0, 0, made.re), z.re), made.im)


def _whole_power(z: Pair, n: int) -> Pair:
    if n in (1, 2, 3):
        return [z, z * z, z * (z * z)][n - 1]
    made = one = z.constant(1)
    for bit in range(abs(n).bit_length()):
        made, z = made * z if abs(n) >> bit & 1 else made, z * z
    return made if n >= 0 else divide(one, made)


def _any_whole_power(z: Pair, n: Any) -> Pair:
    """`_whole_power` of an array of exponents."""
    small = [_whole_power(z, k) for k in (1, 2, 3)]
    made, bits = z.constant(1), np.fmin(abs(n), _WHOLE_POWERS).astype("int32")
    for bit in range(_WHOLE_POWERS.bit_length()):
        made, z = (made * z).where(bits & 1 << bit != 0, made), z * z
    for k, each in enumerate(small, 1):
        made = each.where(n == k, made)
    return divide(z.constant(1), made).where(n < 0, made)


def _power_slopes(y: Pair, a: Pair, b: Pair) -> tuple[Pair, Pair]:
    by_base = a.constant(0).where(b.is_zero, b * power(a, Pair(b.re - 1, b.im)))
    return by_base, a.constant(0).where(a.is_zero, y * log(a))


@analytic(_power_slopes)
def power(a: Pair, b: Pair) -> Pair:
    made = exp(b * log(a))
    known = [each.node.value for each in (b.re, b.im) if each.node.op == "constant"]
    if len(known) < 2:
        is_whole = (b.im == 0) & (b.re == np.rint(b.re)) & (abs(b.re) < _WHOLE_POWERS)
        made = _any_whole_power(a, b.re).where(is_whole, made)
    elif known[1] == 0 and abs(known[0]) < _WHOLE_POWERS and known[0] == int(known[0]):
        made = _whole_power(a, int(known[0]))
    of_zero = a.constant(0).where(b.re > 0, a.constant(math.nan, math.nan))
    return a.constant(1).where(b.is_zero, of_zero.where(a.is_zero, made))


def _expm1(z: Pair) -> Pair:
    half = np.sin(0.5 * z.im)
    return Pair(np.expm1(z.re) * np.cos(z.im) - 2 * half * half, np.exp(z.re) * np.sin(z.im))


RULES.update(
    float_power=power,
    exp2=lambda z: exp(z.scaled(_LN2)),
    expm1=_expm1,
    log2=lambda z: log(z).scaled(1 / _LN2),
    log10=lambda z: log(z).scaled(1 / math.log(10)),
    log1p=lambda z: log(Pair(z.re + 1, z.im)),
    sin=lambda z: sinh(z.times_i).over_i,
    cos=lambda z: cosh(z.times_i),
    tan=lambda z: tanh(z.times_i).over_i,
    arcsinh=lambda z: arcsin(z.times_i).over_i,
    arccosh=_arccosh,
    arctan=lambda z: arctanh(z.times_i).over_i,
)
