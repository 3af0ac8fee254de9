"""Arithmetic, elementary functions and casts."""

from typing import Any

import numpy as np

from registry.core.dtypes import (
    FLOAT32,
    FLOATS,
    INEXACT,
    NUMBERS,
    REALS,
    USUAL,
    DType,
    limits,
    promote,
)
from registry.dispatch.declare import formula_op
from registry.dispatch.traits import Role
from registry.formula.recorder.numbers import Scalar, kind_of
from registry.formula.recorder.origins import origin_of
from registry.formula.recorder.values import Value
from registry.ops import _special
from registry.tensor import transfer


@formula_op(DType, arrays=2, role=Role.ADD)
def add(x: Any, y: Any) -> Any:
    """x + y."""
    return x + y


@formula_op(NUMBERS, arrays=2, role=Role.SUBTRACT)
def subtract(x: Any, y: Any) -> Any:
    """x - y."""
    return x - y


@formula_op(DType, arrays=2, role=Role.MULTIPLY)
def multiply(x: Any, y: Any) -> Any:
    """x * y."""
    return x * y


@formula_op(DType, arrays=2, role=Role.DIVIDE)
def divide(x: Any, y: Any) -> Any:
    """x / y. Integers give float64."""
    return x / y


@formula_op(REALS, arrays=2)
def floor_divide(x: Any, y: Any) -> Any:
    """x // y. An integer divided by zero gives 0."""
    return x // y


@formula_op(NUMBERS, arrays=2, special=(2, 3, 0.5, -0.5, -1, -2), checks_integers=True)
def power(x: Any, y: Any) -> Any:
    """x ** y. An integer to a negative integer power is an error."""
    if isinstance(y, Scalar):  # so that a number shares the kernel of an array
        y = y.recording.lift(y, promote([kind_of(x), y.kind]))
    return x**y


@formula_op((*REALS, DType.bool), arrays=2)
def maximum(x: Any, y: Any) -> Any:
    """The larger of x and y, or NaN if either is NaN."""
    return np.maximum(x, y)


@formula_op((*REALS, DType.bool), arrays=2)
def minimum(x: Any, y: Any) -> Any:
    """The smaller of x and y, or NaN if either is NaN."""
    return np.minimum(x, y)


@formula_op(DType)
def abs(x: Any) -> Any:
    """The absolute value."""
    return np.abs(x)


@formula_op(NUMBERS)
def negative(x: Any) -> Any:
    """-x."""
    return -x


@formula_op(INEXACT)
def sqrt(x: Any) -> Any:
    """The square root."""
    return np.sqrt(x)


@formula_op(INEXACT)
def exp(x: Any) -> Any:
    """e ** x."""
    return np.exp(x)


@formula_op(INEXACT)
def log(x: Any) -> Any:
    """The natural logarithm."""
    return np.log(x)


@formula_op(FLOATS)
def erf(x: Any) -> Any:
    """The error function."""
    return _special.erf(x)


cast = formula_op(DType, variants=[{"dtype": dtype} for dtype in USUAL])(transfer.cast)


@formula_op(REALS, clamp=lambda min, max: (min, max))
def clip(x: Any, min: float | None = None, max: float | None = None) -> Any:
    """x limited to [min, max]. Either bound may be None."""
    if isinstance(x, Value):  # a missing bound is passed as the dtype's limit, to the same kernel
        is_real = any(getattr(each, "kind", type(each)) is float for each in (min, max))
        low, high = limits(FLOAT32 if is_real else x.dtype)
        min = _bound(x, low, "min") if min is None else min
        max = _bound(x, high, "max") if max is None else max
    return np.clip(x, min, max)


def _bound(x: Value, limit: float, label: str) -> Any:
    return Scalar(x.recording, lambda _: limit, type(limit), label, origin_of(label, limit))
