"""Complex arithmetic and comparison, in the steps that NumPy takes, so that edge cases agree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from registry.formula.rules import slopes

RULES: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True, eq=False)
class Pair:
    """The real and the imaginary part."""

    re: Any
    im: Any

    def __add__(self, other: "Pair") -> "Pair":
        return Pair(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Pair") -> "Pair":
        return Pair(self.re - other.re, self.im - other.im)

    def __neg__(self) -> "Pair":
        return Pair(-self.re, -self.im)

    def __mul__(self, other: "Pair") -> "Pair":
        a, b = self, other
        return Pair(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)

    def scaled(self, factor: Any) -> "Pair":
        return Pair(self.re * factor, self.im * factor)

    def constant(self, re: float, im: float = 0.0) -> "Pair":
        """A number in this one's dtype."""
        return Pair(*(self.re.recording.lift(each, self.re.dtype) for each in (re, im)))

    def where(self, condition: Any, other: "Pair") -> "Pair":
        """This where the condition holds, and the other elsewhere."""
        return Pair(np.where(condition, self.re, other.re), np.where(condition, self.im, other.im))

    @property
    def times_i(self) -> "Pair":
        return Pair(-self.im, self.re)

    @property
    def over_i(self) -> "Pair":
        return Pair(self.im, -self.re)

    @property
    def is_zero(self) -> Any:
        return (self.re == 0) & (self.im == 0)


def analytic(slope: Callable[..., Any]) -> Callable[[Any], Callable[..., Pair]]:
    """Make the decorated function the rule of the ufunc of its name.

    `slope` takes the result and the operands, and gives the complex derivative by each operand.
    That serves for both parts, since the function's own steps branch where it is smooth.
    """

    def declare(function: Callable[..., Pair]) -> Callable[..., Pair]:
        name = function.__name__

        def rule(*operands: Pair) -> Pair:
            made, parts = function(*operands), [x for z in operands for x in (z.re, z.im)]
            return Pair(
                made.re.differentiated_as(f"real {name} part", *parts),
                made.im.differentiated_as(f"imaginary {name} part", *parts),
            )

        def gradient(is_real: bool, g: Any, *parts: Any) -> list[Any]:
            operands = list(map(Pair, parts[::2], parts[1::2]))
            found = slope(rule(*operands), *operands)
            own = [
                factor
                for d in (found if isinstance(found, tuple) else [found])
                for factor in ((d.re, -d.im) if is_real else (d.im, d.re))
            ]
            return [slopes.guarded(g == 0, g, g * each) for each in own]

        slopes.RULES[f"real {name} part"] = lambda g, y, *parts: gradient(True, g, *parts)
        slopes.RULES[f"imaginary {name} part"] = lambda g, y, *parts: gradient(False, g, *parts)
        RULES[name] = rule
        return rule

    return declare


def _by_size(z: Pair) -> tuple[Any, Any, Any]:
    """Whether z is flat, the ratio of its sides, and |z|^2 over the longer, with no overflow."""
    is_flat = abs(z.re) >= abs(z.im)
    longer, shorter = np.where(is_flat, z.re, z.im), np.where(is_flat, z.im, z.re)
    ratio = shorter / longer
    return is_flat, ratio, longer + shorter * ratio


@analytic(lambda y, a, b: (reciprocal(b), -divide(y, b)))
def divide(a: Pair, b: Pair) -> Pair:
    is_flat, ratio, length = _by_size(b)
    flat = Pair(a.re + a.im * ratio, a.im - a.re * ratio)
    steep = Pair(a.re * ratio + a.im, a.im * ratio - a.re)
    top = a.where(b.is_zero, flat.where(is_flat, steep))
    return top.scaled(1 / np.where(b.is_zero, 0, length))


@analytic(lambda y, z: -(y * y))
def reciprocal(z: Pair) -> Pair:
    is_flat, ratio, length = _by_size(z)
    return Pair(np.where(is_flat, 1, ratio) / length, np.where(is_flat, -ratio, -1) / length)


def _sign(z: Pair) -> Pair:
    size = np.hypot(z.re, z.im)
    usual = z.constant(0).where(size == 0, Pair(z.re / size, z.im / size))
    zero, is_flat = np.zeros_like(size), np.isinf(z.re)
    axis = Pair(np.copysign(1, z.re), zero).where(is_flat, Pair(zero, np.copysign(1, z.im)))
    axis = z.constant(np.nan, np.nan).where(is_flat & np.isinf(z.im), axis)
    return axis.where(np.isinf(size), usual)


def _ordered(compare: np.ufunc) -> Callable[[Pair, Pair], Any]:
    """NumPy orders by the real parts, and then by the imaginary ones."""

    def rule(a: Pair, b: Pair) -> Any:
        apart = compare(a.re, b.re) & (a.im == a.im) & (b.im == b.im)
        return np.where(a.re == b.re, compare(a.im, b.im), apart)

    return rule


RULES.update(
    {
        each.__name__: _ordered(each)
        for each in (np.less, np.less_equal, np.greater, np.greater_equal)
    },
    add=Pair.__add__,
    subtract=Pair.__sub__,
    multiply=Pair.__mul__,
    negative=Pair.__neg__,
    positive=lambda z: z,
    square=lambda z: z * z,
    conjugate=lambda z: Pair(z.re, -z.im),
    absolute=lambda z: np.hypot(z.re, z.im),
    sign=_sign,
    rint=lambda z: Pair(np.rint(z.re), np.rint(z.im)),
    equal=lambda a, b: (a.re == b.re) & (a.im == b.im),
    not_equal=lambda a, b: (a.re != b.re) | (a.im != b.im),
    isnan=lambda z: np.isnan(z.re) | np.isnan(z.im),
    isinf=lambda z: np.isinf(z.re) | np.isinf(z.im),
    isfinite=lambda z: np.isfinite(z.re) & np.isfinite(z.im),
)
