"""The derivative of each function that is smooth but for a few points.

A function that is computed in several steps has a rule of its own wherever those steps' derivatives
would not add up to its own: see `Value.differentiated_as`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from registry.core.dtypes import HALVES

_LN2 = math.log(2)


def guarded(where: Any, exact: Any, usual: Any) -> Any:
    """`usual`, but `exact` at points where computing it may fail. Its derivative is `usual`'s."""
    made: Any = np.where(where, exact, usual)
    return made.differentiated_as("identity", usual)


def _times(g: Any, factor: Any) -> Any:
    """`g * factor`, which is 0 where g is, even if the factor has overflowed."""
    return guarded(g == 0, g, g * factor)


def _power(g: Any, y: Any, a: Any, b: Any) -> Any:
    lower = a ** (b - 1)
    slope = b * lower
    if not g.recording.released:  # at a subnormal a, `lower` can overflow though the slope does not
        slope = np.where(np.isinf(lower) & (abs(b) < 1) & (a != 0), b * y / a, slope)
    # Where b is 0 the slope still changes with b, unless a is 0 too.
    smooth: Any = np.where((b == 0) & (a == 0), 0, _times(g, slope))
    by_base: Any = np.where(b == 0, 0, _times(g, slope))
    by_base.differentiated_as("identity", smooth)
    return by_base, np.where((a == 0) & (b >= 0), 0, _times(g, y * np.log(a)))


def _hypot(g: Any, y: Any, a: Any, b: Any) -> Any:
    if g.recording.released:
        return [np.where(y == 0, 0, g * (each / y)) for each in (a, b)]
    larger = np.maximum(abs(a), abs(b))  # y itself may have overflowed, or lost its digits
    a, b = a / larger, b / larger
    scale = g / np.sqrt(a * a + b * b)
    return [np.where(larger == 0, 0, scale * each) for each in (a, b)]


def _arctan2(g: Any, y: Any, a: Any, b: Any) -> Any:
    radius = np.hypot(a, b)
    parts = g * (b / radius / radius), -g * (a / radius / radius)
    if not g.recording.corrects("the gradient of arctan2"):
        return parts
    return [np.where((radius == 0) | (radius == math.inf), 0, each) for each in parts]


def _divide(g: Any, y: Any, a: Any, b: Any) -> Any:
    """The gradients of `a / b`. That of b is 0 where y is, even if `g / b` overflows."""
    by_divisor = -(g / b) * y
    return g / b, by_divisor if g.recording.released else guarded(y == 0, y, by_divisor)


def _divide_by_few(g: Any, y: Any, a: Any, b: Any) -> Any:
    """The gradients of `a / b` for a broadcast b, whose few reciprocals save the divisions."""
    inverse = 1 / b
    return g * inverse, -(g * (a * inverse)) * inverse


def _logaddexp(g: Any, a: Any, b: Any, scale: float) -> Any:
    difference = guarded(a == b, 0, a - b) * scale
    return g * difference.then("expit"), g * (-difference).then("expit")


def _sinc(g: Any, y: Any, x: Any) -> Any:
    """The gradient of sinc. Near 0 the closed form cancels, so a Taylor series serves there."""
    angle, series = math.pi * x, np.zeros_like(x)
    for k in range(9 if x.dtype == np.float64 else 5, 0, -1):
        series = series * (angle * angle) + (-1) ** k * 2 * k * math.pi / math.factorial(2 * k + 1)
    return g * np.where(abs(angle) < 1, series * angle, (np.cos(angle) - y) / x)


def _tanh(g: Any, y: Any, x: Any) -> Any:
    """The gradient of tanh. `1 - y * y` would be all rounding error in the tails."""
    e: Any = np.exp(-2 * abs(x))
    return g * (4 * e / np.square(1 + e)).differentiated_as("tanh slope", x)


def _expit(g: Any, y: Any, x: Any) -> Any:
    e: Any = np.exp(-abs(x))
    return g * (e / np.square(1 + e)).differentiated_as("expit slope", x)


#: From the gradient g of a result y, and the operands, to each operand's gradient.
RULES: dict[str, Callable[..., Any]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    **dict.fromkeys(("fma", "cancel"), lambda g, y, a, b, c: (g * b, g * a, g)),
    "divide": _divide,
    "divide by few": _divide_by_few,
    "negative": lambda g, y, x: -g,
    "abs": lambda g, y, x: g * np.sign(x),
    "copysign": lambda g, y, a, b: (g * np.sign(a) * np.sign(y), None),
    "fmod": lambda g, y, a, b: (g, -g * np.rint((a - y) / b)),
    "sqrt": lambda g, y, x: g / (2 * y),
    "cbrt": lambda g, y, x: g / (3 * y * y),
    "hypot": _hypot,
    "power": _power,
    "exp": lambda g, y, x: g * y,
    "exp2": lambda g, y, x: g * (y * _LN2),
    "expm1": lambda g, y, x: g * np.exp(x),
    "log": lambda g, y, x: g / x,
    "log2": lambda g, y, x: g / (x * _LN2),
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "log1p": lambda g, y, x: g / (1 + x),
    "sin": lambda g, y, x: g * np.cos(x),
    "cos": lambda g, y, x: -g * np.sin(x),
    "tan": lambda g, y, x: g * (1 + y * y),
    "arcsin": lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)),
    "arccos": lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)),
    "arctan": lambda g, y, x: g / (1 + x * x),
    "arctan2": _arctan2,
    "sinh": lambda g, y, x: g * np.cosh(x),
    "cosh": lambda g, y, x: g * np.sinh(x),
    "tanh": _tanh,
    "tanh slope": lambda g, y, x: g * (-2 * y * np.tanh(x)),
    "arcsinh": lambda g, y, x: g / np.hypot(x, 1),
    "arccosh": lambda g, y, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": lambda g, y, x: g / ((1 - x) * (1 + x)),
    "erf": lambda g, y, x: g * (2 / math.sqrt(math.pi)) * np.exp(-x * x),
    "ndtr": lambda g, y, x: g * (1 / math.sqrt(2 * math.pi)) * np.exp(-0.5 * x * x),
    "expit": _expit,
    "expit slope": lambda g, y, x: g * (-y * np.tanh(0.5 * x)),
    "logaddexp": lambda g, y, a, b: _logaddexp(g, a, b, 1),
    "logaddexp2": lambda g, y, a, b: _logaddexp(g, a, b, _LN2),
    "remainder": lambda g, y, a, b: (g, -g * (a // b)),
    "modf": lambda g, y, x: g,
    "sign": lambda g, y, x: [None],
    "sinc": _sinc,
    **dict.fromkeys(("identity", "convert", "narrow"), lambda g, y, x: g),
    **dict.fromkeys((f"as_{code}" for code in HALVES), lambda g, y, x: g),
}
#: The functions of one operand whose slope overflows when they do.
UNBOUNDED = ("exp", "exp2", "expm1", "sinh", "cosh")
