"""A ufunc call on stand-ins: NumPy picks the dtypes, and a rule records the operations."""

import math
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from registry.core.dtypes import (
    BOOL,
    FLOAT32,
    NumPyType,
    is_complex,
    is_float,
    is_half,
    promote,
    stand_ins,
)
from registry.core.errors import DTypeError, TraceError
from registry.formula.recorder.numbers import Scalar, kind_of
from registry.formula.recorder.operands import FUNCTIONS, traced_dtype
from registry.formula.recorder.primitives import broadcast
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.rules.advice import advice_for
from registry.formula.rules.functions import as_value, traces
from registry.formula.rules.ufunc_rules import RULES
from registry.formula.shapes.sizes import is_unit

_COMPARISONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}


def call_ufunc(
    ufunc: np.ufunc, recording: Recording, *args: Any, dtype: Any = None, by_user: bool = True
) -> Any:
    if ufunc in FUNCTIONS:  # a product
        return FUNCTIONS[ufunc](recording, *args, dtype=dtype)
    name, operands = ufunc.__name__, [recording.operand(arg) for arg in args]
    if ufunc.nout == 1 and not any(isinstance(each, Value) for each in operands):
        scalar = next(each for each in operands if isinstance(each, Scalar))
        if dtype is None:
            return scalar.derive(name, ufunc, *operands)
        return scalar.derive(f"{name} in {np.dtype(dtype)}", partial(ufunc, dtype=dtype), *operands)
    _rule_of(ufunc)
    recording.rules.add(name)
    if dtype is not None and name not in _COMPARISONS:  # theirs is the result's, which is bool
        operands = [recording.lift(each, traced_dtype(dtype)) for each in operands]
    result = _apply(recording, ufunc, operands)
    if ufunc is np.power and by_user:
        result = _with_square_root(result, operands[1])
    if not recording.rounds:
        return result
    return tuple(map(Value.rounded, result)) if ufunc.nout > 1 else result.rounded()


FUNCTIONS[np.ufunc] = partial(call_ufunc, by_user=False)


def call_in_place(ufunc: np.ufunc, recording: Recording, out: Value, *args: Any, **how: Any) -> Any:
    """What `out` holds after the ufunc has written to it."""
    result = as_value(recording, call_ufunc(ufunc, recording, *args, **how))
    (found, wanted), _ = stand_ins([result.dtype, out.dtype])
    if not np.can_cast(found, wanted, "same_kind"):
        raise DTypeError(f"an in-place {ufunc.__name__} cannot put {result.dtype} into {out.dtype}")
    result = result.converted(out.dtype)
    return result if recording.given is None else broadcast(result, out.shape)


def _is_scipys(ufunc: np.ufunc) -> bool:
    return getattr(sys.modules.get("scipy.special._ufuncs"), ufunc.__name__, None) is ufunc


def _special_rules() -> dict[str, Callable[..., Any]]:
    from registry.formula.rules import special  # only now, so that `import registry` stays quick

    return special.RULES


def _rule_of(ufunc: np.ufunc) -> Callable[..., Any]:
    """A ufunc's rule. Its name is not enough, since any library can make a ufunc of any name."""
    name, is_scipys = ufunc.__name__, _is_scipys(ufunc)
    rules = _special_rules() if is_scipys else RULES
    if name not in rules or not (is_scipys or getattr(np, name, None) is ufunc):
        known = f"write it with these: {', '.join(sorted(rules))}; or " * is_scipys
        raise TraceError(f"the ufunc {name} cannot be traced; {known}{advice_for(name)}")
    return rules[name]


def _of_complex(ufunc: np.ufunc, operands: list[Value]) -> Any:
    from registry.formula.rules import complex  # as lazily as the special functions

    if _is_scipys(ufunc) or ufunc.__name__ not in complex.RULES:
        raise DTypeError(f"{ufunc.__name__} cannot be traced for complex numbers; take .real first")
    return complex.rule_for(ufunc.__name__)(*operands)


@traces(np.i0)
def _i0(recording: Recording, x: Any) -> Any:
    x = as_value(recording, x)
    return _special_rules()["i0"](x if is_float(x.dtype) else x.converted(np.dtype("float64")))


def _apply(recording: Recording, ufunc: np.ufunc, operands: list[Any]) -> Any:
    name = ufunc.__name__
    dtypes = _loop(recording, ufunc, operands)
    if name in _COMPARISONS and dtypes[0].kind in "iu":
        for side, each in enumerate(operands):
            if kind_of(each) is int:
                return _compare_with_int(recording, ufunc, operands, side)
        if dtypes[0] != dtypes[1] and recording.corrects("comparing uint64 with signed integers"):
            return _compare_mixed_signs(name, *map(recording.lift, operands, dtypes))
    if len(set(dtypes)) > 1 and name != "ldexp":
        dtypes = [promote(map(kind_of, operands))] * ufunc.nin
    lifted = list(map(recording.lift, operands, dtypes))
    with recording.rounding(False):  # NumPy too computes a ufunc of halves in float32
        if is_complex(dtypes[0]):
            return _of_complex(ufunc, lifted)
        if name == "power" and isinstance(operands[1], Scalar):
            return RULES[name](*lifted, by_number=True)
        return _rule_of(ufunc)(*lifted)


def _with_square_root(power: Any, exponent: Any) -> Any:
    """NumPy takes the root for a lone exponent of 0.5. That differs from `pow` at -0 and -inf."""
    recording, is_general = power.recording, power.node.op == "power" and is_float(power.dtype)
    if recording.released or not (is_general and isinstance(exponent, Value)):
        return power
    x, y = map(recording.at, power.node.args)
    if recording.given is not None:
        if not all(map(is_unit, y.shape)):
            return power
        is_root = y == 0.5
    elif recording.arrays == 1 or any(k >= recording.parameters for k in exponent.spans):
        return power
    else:
        tests = (Scalar.has_rank_0(recording, k) for k in sorted(exponent.spans))
        is_root = reduce(operator.and_, (recording.lift(k, BOOL) for k in tests), y == 0.5)
    made: Any = np.where(is_root & ((x == 0) | (x == -math.inf)), x * 0, power)
    return made.differentiated_as("power", x, y).converted(power.dtype)


def _loop(recording: Recording, ufunc: np.ufunc, operands: list[Any]) -> list[NumPyType]:
    """The dtype that NumPy converts each operand to."""
    kinds = [kind_of(each) for each in operands]
    if ufunc.__name__.startswith("logical_"):
        return [BOOL] * ufunc.nin
    if _is_scipys(ufunc):  # it has no loops for halves, which here keep their dtype
        if is_half(dtype := promote(kinds)):
            return [dtype] * ufunc.nin
        if dtype.itemsize < 4 and not recording.corrects("SciPy's functions of small integers"):
            return [FLOAT32]
    asked, back = stand_ins(kinds)
    try:
        loop = ufunc.resolve_dtypes((*asked, *[None] * ufunc.nout))[: ufunc.nin]
    except TypeError:
        names = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
        raise DTypeError(f"np.{ufunc.__name__} is not defined for {names}; use .astype") from None
    return [back.get(dtype, dtype) for dtype in loop]


def _compare_mixed_signs(name: str, a: Value, b: Value) -> Any:
    """Compare an int64 with a uint64, which no one type holds."""
    signed, samples = (a, (-1, 0)) if a.dtype.kind == "i" else (b, (0, -1))
    as_unsigned = RULES[name](a.astype("uint64"), b.astype("uint64"))
    return np.where(signed < 0, _COMPARISONS[name](*samples), as_unsigned)


def _compare_with_int(recording: Recording, ufunc: np.ufunc, operands: list[Any], side: int) -> Any:
    """Compare an array with a Python int by value, even one outside the array's range."""
    number, array = operands[side], operands[1 - side]
    array = array.converted(promote([array.dtype, int]))
    low, high = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
    name = ufunc.__name__

    def ordered(element: Any, other: Any) -> tuple[Any, Any]:
        return (element, other) if side else (other, element)

    def on_host(what: str, function: Any, dtype: NumPyType) -> Value:
        if isinstance(number, Scalar):
            return recording.lift(number.derive(what, function, number), dtype)
        return recording.lift(function(number), dtype)

    nearest = on_host(f"nearest {array.dtype}", lambda n: min(max(n, low), high), array.dtype)
    inside = RULES[name](*ordered(array, nearest))
    if not isinstance(number, Scalar) and low <= number <= high:
        return inside
    outside = on_host(
        f"{name} {ordered(0, 'n')}", lambda n: _COMPARISONS[name](*ordered(0, n)), BOOL
    )
    fits = on_host(f"fits {array.dtype}", lambda n: low <= n <= high, BOOL)
    return fits.then("select", inside, outside)
