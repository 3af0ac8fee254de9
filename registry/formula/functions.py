"""The NumPy functions, other than ufuncs, that a formula may call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.core.dtypes import BOOL, NumPyType, is_float, promote
from registry.formula.operands import FUNCTIONS, Recording, Scalar, Value, kind_of, traced_dtype


def _traces(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(functions, rule))
        return rule

    return register


def as_value(recording: Recording, given: Any) -> Any:
    """As `np.asarray` would: a number gets its default dtype."""
    operand = recording.operand(given)
    return recording.lift(operand, promote([kind_of(operand)]))


def as_arguments(recording: Recording, given: Sequence[Any]) -> list[Any]:
    """As an op takes its arrays: a Python number stays one only beside an array."""
    operands = [recording.operand(each) for each in given]
    if any(isinstance(each, Value) for each in operands):
        return operands
    return [as_value(recording, each) for each in operands]


@_traces(np.where)
def _where(recording: Recording, condition: Any, x: Any, y: Any) -> Value:
    x, y = recording.operand(x), recording.operand(y)
    dtype = promote([kind_of(x), kind_of(y)])
    mask = recording.lift(recording.operand(condition), BOOL)
    return mask.then("select", recording.lift(x, dtype), recording.lift(y, dtype), dtype=dtype)


@_traces(np.select)
def _select(recording: Recording, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    choices = [recording.operand(each) for each in (*choicelist, default)]
    dtype = promote(map(kind_of, choices))
    result = recording.lift(choices.pop(), dtype)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = _where(recording, condition, choice, result)
    return result


@_traces(np.clip)
def _clip(
    recording: Recording, a: Any, a_min: Any = None, a_max: Any = None, **named: Any
) -> Value:
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    if named:
        raise TypeError(f"np.clip(..., {next(iter(named))}=) cannot be traced")
    result = as_value(recording, a)
    bounds = [None if each is None else recording.operand(each) for each in (low, high)]
    dtype = promote([result.dtype, *(kind_of(each) for each in bounds if each is not None)])
    result = result.converted(dtype)
    sides = zip(bounds, limits(dtype), (max, min), (np.maximum, np.minimum), strict=True)
    for bound, limit, tighter, ufunc in sides:
        if bound is not None and kind_of(bound) is int and dtype.kind in "iu":
            # An int beyond the dtype's range bounds nothing.
            if isinstance(bound, Scalar):
                bound = bound.derive(tighter.__name__, tighter, bound, limit)
            else:
                bound = tighter(bound, limit)
        if bound is not None:
            edge: Any = recording.lift(bound, dtype)
            result = ufunc(result, edge).differentiated_as(
                f"clip by {ufunc.__name__}", result, edge
            )
    return result  # type: ignore[no-any-return]


def limits(dtype: NumPyType) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return -math.inf, math.inf


@_traces(np.round, np.around)
def _round(recording: Recording, a: Any, decimals: int = 0) -> Any:
    x = as_value(recording, a)
    if decimals < 0:
        return (np.rint(x / 10.0**-decimals) * 10.0**-decimals).converted(x.dtype)
    if not is_float(x.dtype):
        return x
    return np.rint(x * 10.0**decimals) / 10.0**decimals if decimals else np.rint(x)


@_traces(np.full_like)
def _full_like(recording: Recording, a: Any, fill_value: Any, dtype: Any = None) -> Value:
    target = as_value(recording, a).dtype if dtype is None else traced_dtype(dtype)
    return recording.lift(recording.operand(fill_value), target)


@_traces(np.nan_to_num)
def _nan_to_num(
    recording: Recording, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    x = as_value(recording, x)
    if not is_float(x.dtype):
        return x
    infinity = np.array(math.inf, x.dtype)
    largest = float(np.nextafter(infinity, -infinity))
    y = np.where(x == math.inf, largest if posinf is None else posinf, x)
    y = np.where(x == -math.inf, -largest if neginf is None else neginf, y)
    return np.where(x != x, nan, y).converted(x.dtype)  # type: ignore[attr-defined]


@_traces(np.sinc)
def _sinc(recording: Recording, x: Any) -> Any:
    x = as_value(recording, x)
    angle = math.pi * x
    result: Any = np.where(angle == 0, 1, np.sin(angle) / angle)
    return result.differentiated_as("sinc", x)


@_traces(np.polyval)
def _polyval(recording: Recording, p: Any, x: Any) -> Any:
    x = as_value(recording, x)
    result = np.zeros_like(x)
    for coefficient in np.asarray(p):
        result = result * x + coefficient
    return result


@_traces(np.isclose)
def _isclose(
    _: Recording, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    a, b = a * 1.0, b * 1.0
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


FUNCTIONS.update(
    {
        np.zeros_like: lambda recording, a, dtype=None: _full_like(recording, a, 0, dtype),
        np.ones_like: lambda recording, a, dtype=None: _full_like(recording, a, 1, dtype),
        np.astype: lambda recording, x, dtype, copy=True: as_value(recording, x).astype(dtype),
        np.copy: as_value,
        np.real: as_value,
        np.fix: lambda _, x: np.trunc(x),
        np.isposinf: lambda _, x: x == math.inf,
        np.isneginf: lambda _, x: x == -math.inf,
        np.result_type: lambda _, *args: promote(
            kind_of(each)
            if isinstance(each, Value | Scalar | int | float)
            else np.result_type(each)
            for each in args
        ),
    }
)
