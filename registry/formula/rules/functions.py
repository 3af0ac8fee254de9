"""The rules of the elementwise NumPy functions other than ufuncs, and what all rules share."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from registry.core.dtypes import (
    BOOL,
    NumPyType,
    finite_limit,
    is_complex,
    is_float,
    limits,
    promote,
    stand_ins,
)
from registry.core.errors import TraceError
from registry.formula.outer.sealed import Sealed
from registry.formula.recorder.numbers import Scalar, kind_of
from registry.formula.recorder.operands import FUNCTIONS, traced_dtype
from registry.formula.recorder.primitives import broadcast
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.shapes.index_maps import as_shape
from registry.formula.structures import leaves_of


def traces(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function as the rule of these NumPy functions. It takes the Recording first."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(functions, rule))
        return rule

    return register


def as_value(recording: Recording, given: Any) -> Any:
    """An argument as a Value. A number gets its default dtype, as from `np.asarray`."""
    operand = recording.operand(given)
    return recording.lift(operand, promote([kind_of(operand)]))


def as_arguments(recording: Recording, given: Sequence[Any]) -> list[Any]:
    """Operands as an op takes its arrays: a Python number stays one only beside an array."""
    operands = [recording.operand(each) for each in given]
    if any(isinstance(each, Value) for each in operands):
        return operands
    return [as_value(recording, each) for each in operands]


def fixed(given: Any, keeps_sizes: bool = False) -> Any:
    """An argument that Python must know, such as an axis, with no stand-in left in it."""
    if type(given) in (tuple, list):
        return type(given)(fixed(each, keeps_sizes) for each in given)
    if type(given) is slice:
        return slice(*fixed((given.start, given.stop, given.step), keeps_sizes))
    if keeps_sizes and isinstance(given, Scalar) and given.size is not None:
        return given.size
    if isinstance(given, Value) and given.host:
        return given.host.known(given.recording)
    if isinstance(given, Value):
        raise TraceError(
            "an axis or a size that depends on the data cannot be traced; "
            "pass it as a Python number"
        )
    if isinstance(given, Scalar):
        return given.recording.known(given)
    return np.asarray(given) if type(given) is Sealed else given


def sized(given: Any) -> Any:
    """A shape or a position with no stand-in left, but for a Size where it follows from shapes."""
    return fixed(given, keeps_sizes=True)


def common_dtype(operands: Sequence[Any], dtype: Any, casting: Any) -> NumPyType:
    """The dtype that some operands promote to, or the one that is given if `casting` allows it."""
    kinds = list(map(kind_of, operands))
    made = promote(kinds) if dtype is None else traced_dtype(dtype)
    for own in (each for each in kinds if isinstance(each, np.dtype)):
        (found, wanted), _ = stand_ins([own, made])
        if not np.can_cast(found, wanted, casting):
            raise TypeError(f"{own} cannot be cast to {made} by the rule {casting!r}")
    return made


@traces(np.where)
def _where(recording: Recording, condition: Any, x: Any, y: Any) -> Value:
    x, y = recording.operand(x), recording.operand(y)
    dtype = promote([kind_of(x), kind_of(y)])
    mask = recording.lift(recording.operand(condition), BOOL)
    return mask.then("select", recording.lift(x, dtype), recording.lift(y, dtype), dtype=dtype)


@traces(np.select)
def _select(recording: Recording, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    choices = [recording.operand(each) for each in (*choicelist, default)]
    dtype = promote(map(kind_of, choices))
    result = recording.lift(choices.pop(), dtype)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = _where(recording, condition, choice, result)
    return result


@traces(np.clip)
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


@traces(np.round, np.around)
def _round(recording: Recording, a: Any, decimals: int = 0) -> Any:
    x = as_value(recording, a)
    if is_complex(x.dtype):
        return Value.joined(*(_round(recording, each, decimals) for each in x.parts()))
    if x.dtype == BOOL and not recording.released:
        x = x.astype("float16")
    if decimals < 0:
        return (np.rint(x / 10.0**-decimals) * 10.0**-decimals).converted(x.dtype)
    if not is_float(x.dtype):
        return x
    return np.rint(x * 10.0**decimals) / 10.0**decimals if decimals else np.rint(x)


@traces(np.full_like)
def _full_like(
    recording: Recording,
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = None,
    subok: Any = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Value:
    target = as_value(recording, a).dtype if dtype is None else traced_dtype(dtype)
    fill = recording.lift(recording.operand(fill_value), target)
    if shape is not None:
        return broadcast(fill, as_shape(sized(shape)))
    if recording.given is not None:
        return broadcast(fill, as_value(recording, a).shape)
    fill.spans |= getattr(a, "spans", frozenset())
    return fill


def _filled_like(number: int, recording: Recording, a: Any, *args: Any, **how: Any) -> Any:
    return _full_like(recording, a, number, *args, **how)


def _size_of(function: Any, recording: Recording, a: Any, *args: Any, **named: Any) -> Any:
    phantom = np.broadcast_to(False, as_value(recording, a).shape)
    recording.reads_sizes = True
    return function(phantom, *fixed(args), **named)


@traces(np.nan_to_num)
def _nan_to_num(
    recording: Recording,
    x: Any,
    copy: Any = True,
    nan: Any = 0.0,
    posinf: Any = None,
    neginf: Any = None,
) -> Any:
    x = as_value(recording, x)
    if is_complex(x.dtype):
        how = copy, nan, posinf, neginf
        return Value.joined(*(_nan_to_num(recording, each, *how) for each in x.parts()))
    if not is_float(x.dtype):
        return x
    largest = finite_limit(x.dtype)
    y = np.where(x == math.inf, largest if posinf is None else posinf, x)
    y = np.where(x == -math.inf, -largest if neginf is None else neginf, y)
    return np.where(x != x, nan, y).converted(x.dtype)  # type: ignore[attr-defined]


@traces(np.sinc)
def _sinc(recording: Recording, x: Any) -> Any:
    x = as_value(recording, x)
    angle = math.pi * x
    result: Any = np.where(angle == 0, 1, np.sin(angle) / angle)
    return result.differentiated_as("sinc", x)


@traces(np.polyval)
def _polyval(recording: Recording, p: Any, x: Any) -> Any:
    x = as_value(recording, x)
    result = np.zeros_like(x)
    is_traced = any(isinstance(each, Value | Scalar) for each in leaves_of(p))
    if is_traced and not isinstance(p, Value):
        dtype = promote(as_value(recording, each).dtype for each in p)
        p = [recording.lift(recording.operand(each), dtype) for each in p]
    given: Any = p
    for coefficient in np.unstack(given) if type(p) is Value else p if is_traced else np.asarray(p):
        result = result * x + coefficient
    return result


@traces(np.isclose)
def _isclose(
    _: Recording, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    a, b = a * 1.0, b * 1.0
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@traces(np.angle)
def _angle(recording: Recording, z: Any, deg: Any = False) -> Any:
    z = as_value(recording, z)
    real, imaginary = z.parts() if is_complex(z.dtype) else (z, 0)
    angle = np.arctan2(imaginary, real)
    return angle * (180 / math.pi) if fixed(deg) else angle


def _is_infinity(infinity: float, _: Recording, x: Any) -> Any:
    if is_complex(np.dtype(kind_of(x))):
        raise TypeError("the sign of a complex infinity is ambiguous; test .real or .imag")
    return x == infinity


def with_part(recording: Recording, z: Value, part: Any, position: int) -> Value:
    """z with its real or its imaginary part replaced."""
    parts = list(z.whole_parts())
    parts[position] = _full_like(recording, parts[position], part)
    return Value.joined(*parts)


FUNCTIONS.update(
    {
        np.shape: partial(_size_of, np.shape),
        np.ndim: lambda recording, a: len(as_value(recording, a).shape),
        np.size: partial(_size_of, np.size),
        np.zeros_like: partial(_filled_like, 0),
        np.empty_like: partial(_filled_like, 0),
        np.ones_like: partial(_filled_like, 1),
        np.astype: lambda recording, x, dtype, copy=True: as_value(recording, x).astype(dtype),
        np.copy: lambda recording, a, order=None, subok=False: as_value(recording, a),
        np.real: lambda recording, val: as_value(recording, val).whole_parts()[0],
        np.imag: lambda recording, val: as_value(recording, val).whole_parts()[1],
        np.isreal: lambda _, x: np.imag(x) == 0,
        np.iscomplex: lambda _, x: np.imag(x) != 0,
        np.fix: lambda _, x: np.trunc(x),
        np.isposinf: partial(_is_infinity, math.inf),
        np.isneginf: partial(_is_infinity, -math.inf),
        np.result_type: lambda _, *args: promote(
            kind_of(each)
            if isinstance(each, Value | Scalar | int | float | complex)
            else np.result_type(each)
            for each in args
        ),
    }
)
