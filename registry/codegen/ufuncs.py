"""A ufunc call on stand-ins: NumPy picks the dtypes, and a rule records the operations."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from registry.codegen.operands import Recording, Scalar, Value, kind_of, traced_dtype
from registry.codegen.rules import RULES
from registry.core.dtypes import BOOL, FLOAT32, NumPyType, is_float, promote, stand_ins
from registry.core.errors import DTypeError, TraceError

_COMPARISONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
#: scipy.special has no loops for halves; here they keep their dtype, as with any other function.
_SPECIAL = ("erf", "expit")


def call_ufunc(
    recording: Recording, ufunc: np.ufunc, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    name = ufunc.__name__
    (out, *_), dtype = kwargs.pop("out", (None,)), kwargs.pop("dtype", None)
    if kwargs or not (out is None or (isinstance(out, Value) and ufunc.nout == 1)):
        raise TraceError(
            f"np.{name}(..., {next(iter(kwargs), 'out')}=) cannot be traced; "
            "return the value, and choose elements with np.where"
        )
    operands = [recording.operand(arg) for arg in args]
    if out is None and ufunc.nout == 1 and not any(isinstance(each, Value) for each in operands):
        scalar = next(each for each in operands if isinstance(each, Scalar))
        return scalar.derive(ufunc if dtype is None else partial(ufunc, dtype=dtype), *operands)
    if name not in RULES:
        raise TraceError(
            f"the ufunc {name} cannot be traced; write it with these: {', '.join(sorted(RULES))}"
        )
    if dtype is not None:
        operands = [recording.lift(each, traced_dtype(dtype)) for each in operands]
    result = _apply(recording, ufunc, operands)
    if out is None:
        return result
    (found, wanted), _ = stand_ins([result.dtype, out.dtype])
    if not np.can_cast(found, wanted, "same_kind"):
        raise DTypeError(f"an in-place {name} cannot put {result.dtype} into {out.dtype}")
    out.index = result.converted(out.dtype).index
    return out


def _apply(recording: Recording, ufunc: np.ufunc, operands: list[Any]) -> Any:
    name = ufunc.__name__
    dtypes = _loop(ufunc, operands)
    if name in _COMPARISONS and dtypes[0].kind in "iu":
        for side, each in enumerate(operands):
            if kind_of(each) is int:
                return _compare_with_int(recording, ufunc, operands, side)
    return RULES[name](*map(recording.lift, operands, dtypes))


def _loop(ufunc: np.ufunc, operands: list[Any]) -> list[NumPyType]:
    """The dtype that NumPy converts each operand to."""
    kinds = [kind_of(each) for each in operands]
    if ufunc.__name__.startswith("logical_"):
        return [BOOL] * ufunc.nin
    if ufunc.__name__ in _SPECIAL:
        dtype = promote(kinds)
        return [dtype if is_float(dtype) else promote([dtype, FLOAT32])]
    asked, back = stand_ins(kinds)
    try:
        loop = ufunc.resolve_dtypes((*asked, *[None] * ufunc.nout))[: ufunc.nin]
    except TypeError:
        names = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
        raise DTypeError(f"np.{ufunc.__name__} is not defined for {names}; use .astype") from None
    if len(set(loop)) > 1:
        return [promote(kinds)] * ufunc.nin
    return [back.get(dtype, dtype) for dtype in loop]


def _compare_with_int(recording: Recording, ufunc: np.ufunc, operands: list[Any], side: int) -> Any:
    """NumPy compares with a Python int by value, even one outside the array's range."""
    number, array = operands[side], operands[1 - side]
    array = array.converted(promote([array.dtype, int]))
    low, high = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
    name = ufunc.__name__

    def ordered(element: Any, other: Any) -> tuple[Any, Any]:
        return (element, other) if side else (other, element)

    def on_host(function: Any, dtype: NumPyType) -> Value:
        known = number.derive(function, number) if isinstance(number, Scalar) else function(number)
        return recording.lift(known, dtype)

    inside = RULES[name](*ordered(array, on_host(lambda n: min(max(n, low), high), array.dtype)))
    if not isinstance(number, Scalar) and low <= number <= high:
        return inside
    outside = on_host(lambda n: _COMPARISONS[name](*ordered(0, n)), BOOL)
    return on_host(lambda n: low <= n <= high, BOOL).then("select", inside, outside)
