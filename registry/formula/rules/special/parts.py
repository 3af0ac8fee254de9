"""What the special functions are made of: polynomials, and a few careful steps."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from registry.core.dtypes import computed_as
from registry.formula.recorder.values import Value
from registry.formula.rules import slopes

#: By the name of SciPy's ufunc. A rule's operands are floats of one dtype.
RULES: dict[str, Callable[..., Any]] = {}
#: Written by templates/include/kr/math/fit_special.py.
_POLYNOMIALS = json.loads(Path(__file__).with_name("polynomials.json").read_text())


def special(slope: Callable[..., Any], wide: bool = False) -> Callable[[Any], Callable[..., Any]]:
    """Make the decorated function the rule of the ufunc of its name.

    `slope` takes the result and the operands, and gives the derivative by each operand. A `wide`
    function would lose too many digits in float32, so it and its slope are computed in float64.
    """

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__

        def rule(*operands: Value) -> Any:
            dtype = operands[0].dtype
            inner = np.dtype("float64") if wide else computed_as(dtype)
            args = [each.converted(inner) for each in operands]
            return function(*args).differentiated_as(name, *args).converted(dtype)

        def gradient(g: Any, *result_and_operands: Any) -> Any:
            found = slope(*result_and_operands)
            each = found if isinstance(found, tuple) else [found]
            return [None if own is None else slopes.guarded(g == 0, g, g * own) for own in each]

        RULES[name], slopes.RULES[name] = rule, gradient
        return rule

    return declare


def pick(x: Value, narrow: float, wide: float) -> float:
    """The first number for float32, and the second for float64."""
    return wide if x.dtype == np.float64 else narrow


def multiply_add(a: Value, b: Any, c: Any) -> Any:
    """a * b + c, rounded once where the place can."""
    return a.then("fma", *(a.recording.lift(each, a.dtype) for each in (b, c)))


def product_error(a: Value, b: Value) -> Any:
    """What the rounded a * b falls short of the exact one by."""
    product: Any = a * b
    return a.then("cancel", b, -product)


def polynomial(name: str, v: Any) -> Any:
    """A fitted polynomial. Its odd and even terms are two chains, which overlap in time."""
    fitted = _POLYNOMIALS[name]
    u = v - fitted["centre"] if fitted["centre"] else v
    terms = fitted[v.dtype.name]

    def horner(variable: Any, own: list[Any]) -> Any:
        total = v.recording.lift(own[-1], v.dtype)
        for each in own[-2::-1]:
            total = multiply_add(total, variable, each)
        return total

    if len(terms) < 9:
        return horner(u, terms)
    return horner(u, [*terms[:2], horner(u * u, terms[2::2]), horner(u * u, terms[3::2])])


def sinpi_near_zero(r: Any) -> Any:
    """sin(pi r) for |r| <= 1/2."""
    return r * polynomial("sinpi", r * r)


def exp_of_square(x: Any, factor: float) -> Any:
    """exp(factor x^2), free of the rounding of x^2. The factor is 1, -1, 1/2 or -1/2."""
    x = np.clip(x, -64, 64)
    power = np.exp((x * x) * factor)
    return power * multiply_add(product_error(x, x), factor, 1)


def is_odd(whole: Any) -> Any:
    return np.rint(whole * 0.5) != whole * 0.5
