"""Python's operators and conversions, on NumPy scalars and Python numbers that vary."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from registry.core.dtypes import FLOAT32, promote
from registry.core.errors import RangeError
from registry.formula.recorder.numbers import Scalar
from registry.formula.recorder.values import Value
from registry.formula.scalar.division import divided
from registry.formula.scalar.lanes import (
    FLOAT64,
    INT64,
    PYTHON_TYPES,
    Bounds,
    Lanes,
    Varying,
    bounds_of,
    family_of,
    is_weak,
    is_within,
    kind_of,
    range_of,
)
from registry.formula.scalar.masks import ALL
from registry.formula.scalar.merging import each_case, merge

#: For each operator, Python's function and NumPy's.
OPERATORS: dict[str, tuple[Callable[..., Any], np.ufunc]] = {
    "+": (operator.add, np.add),
    "-": (operator.sub, np.subtract),
    "*": (operator.mul, np.multiply),
    "/": (operator.truediv, np.divide),
    "//": (operator.floordiv, np.floor_divide),
    "%": (operator.mod, np.remainder),
    "**": (operator.pow, np.power),
    "<<": (operator.lshift, np.left_shift),
    ">>": (operator.rshift, np.right_shift),
    "&": (operator.and_, np.bitwise_and),
    "|": (operator.or_, np.bitwise_or),
    "^": (operator.xor, np.bitwise_xor),
    "<": (operator.lt, np.less),
    "<=": (operator.le, np.less_equal),
    ">": (operator.gt, np.greater),
    ">=": (operator.ge, np.greater_equal),
    "==": (operator.eq, np.equal),
    "!=": (operator.ne, np.not_equal),
}
UNARY: dict[str, tuple[Callable[..., Any], np.ufunc]] = {
    "-": (operator.neg, np.negative),
    "+": (operator.pos, np.positive),
    "~": (operator.invert, np.invert),
    "abs": (abs, np.absolute),
}
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_TOO_LARGE = "a Python int has outgrown 64 bits; use a float, or np.uint64 if it should wrap"
_PYTHON_TYPE = dict(zip("bifc", PYTHON_TYPES, strict=True))


def common_dtype(kinds: Sequence[Any]) -> Any:
    """The dtype that NumPy gives to numbers of these kinds."""
    return promote([np.dtype(bool) if each is bool else each for each in kinds])


def as_operands(lanes: Lanes, numbers: Sequence[Any], by_value: bool = False) -> list[Any]:
    """Numbers as a NumPy function gets them: the Python ones take on the dtype of the others.

    With `by_value`, an int that does not fit that dtype is no error.
    """
    dtype = common_dtype(list(map(kind_of, numbers)))

    def operand(number: Any) -> Any:
        if not isinstance(number, Varying):
            return number
        if not is_weak(number):
            return number.value
        if number.kind is int and not is_within(number.bounds, range_of(dtype)):
            if by_value:
                return number.value
            message = f"a Python integer is out of bounds for {dtype}"
            lanes.fail_outside(number, range_of(dtype), OverflowError, message)
            return lanes.cast(number.value, dtype)
        return number.to(dtype)

    return list(map(operand, numbers))


def _as_number(lanes: Lanes, value: Value, weak: bool, bounds: Bounds | None = None) -> Varying:
    kind = _PYTHON_TYPE[family_of(value.dtype)] if weak else value.dtype
    fits = bounds and family_of(kind) == "i" and is_within(bounds, range_of(kind))
    return lanes.varying(value, kind, bounds if fits else None)


def _bounds(symbol: str, a: Bounds, b: Bounds) -> Bounds | None:
    """The bounds of an operator's exact result on integers, if they are known."""
    monotonic = symbol in ("+", "-", "*") or (symbol == "//" and b[0] > 0)
    if monotonic or (symbol in ("<<", ">>") and is_within(b, (0, 64))):
        corners = [OPERATORS[symbol][0](*pair) for pair in itertools.product(a, b)]
        return min(corners), max(corners)
    if symbol == "%" and b[0] >= 0:
        return 0, max(b[1] - 1, 0)
    if symbol == "&" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in (a, b) if low >= 0)
    if symbol in ("|", "^") and min(a[0], b[0]) >= 0:
        return 0, 2 ** max(a[1], b[1]).bit_length() - 1
    if symbol in ("//", ">>") and min(a[0], b[0]) >= 0:
        return 0, a[1]
    return None


def _on_host(lanes: Lanes, function: Callable[..., Any], *numbers: Any) -> Varying | None:
    """An operator that cannot raise, on run-time scalars: it then runs in Python, once a call."""
    given = [each.scalar if isinstance(each, Varying) else each for each in numbers]
    if not all(isinstance(each, Scalar) or type(each) in (int, float) for each in given):
        return None
    return lanes.from_host(lanes.numpy(function, *given))


def binary(lanes: Lanes, symbol: str, a: Any, b: Any) -> Any:
    """`a symbol b`, for two numbers."""
    function, ufunc = OPERATORS[symbol]
    if not (isinstance(a, Varying) or isinstance(b, Varying)):
        return function(a, b)
    weak = is_weak(a) and is_weak(b)
    if weak and symbol in ("+", "-", "*") and (made := _on_host(lanes, function, a, b)):
        return made
    if weak and symbol not in ("&", "|", "^"):
        a, b = (to_int(lanes, each) if kind_of(each) is bool else each for each in (a, b))
    dtype = common_dtype([kind_of(a), kind_of(b)])
    if symbol in _COMPARISONS:
        return _compare(lanes, symbol, a, b, weak)
    if family_of(dtype) != "i" or symbol == "/":
        return _as_number(lanes, lanes.numpy(ufunc, *as_operands(lanes, (a, b), True)), weak)
    if symbol == "**":
        return _power_of_ints(lanes, a, b) if weak else _power_of_integers(lanes, a, b)
    if weak and symbol in ("<<", ">>"):
        lanes.fail_outside(b, (0, np.inf), ValueError, "negative shift count")
    bounds, (x, y) = _bounds(symbol, bounds_of(a), bounds_of(b)), as_operands(lanes, (a, b))
    if symbol in ("//", "%") and type(y) is int and y > 0 and y.bit_count() == 1:
        ufunc, y = (
            (np.bitwise_and, y - 1) if symbol == "%" else (np.right_shift, y.bit_length() - 1)
        )
    if ufunc in (np.floor_divide, np.remainder) and dtype.itemsize == 8:
        result = divided(lanes, symbol, a, b, [x, y], dtype)
    else:
        result = lanes.numpy(ufunc, x, y)
    if weak and symbol in _OVERFLOWS and not (bounds and is_within(bounds, range_of(int))):
        x, y = lanes.cast(a, INT64), lanes.cast(b, INT64)
        lanes.fail_if(lanes.numpy(_OVERFLOWS[symbol], x, y, result), OverflowError, _TOO_LARGE)
        bounds = bounds and (max(bounds[0], -(2**63)), min(bounds[1], 2**63 - 1))
    return _as_number(lanes, result, weak, bounds)


def _is_huge(estimate: Any) -> Any:
    """Whether an integer is beyond 64 bits, or so near that its float cannot tell."""
    return abs(estimate) > 2.0**63 * (1 - 2.0**-50)


#: From two int64 and the result that wraps, to whether it has.
_OVERFLOWS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "+": lambda a, b, y: (a ^ y) & (b ^ y) < 0,
    "-": lambda a, b, y: (a ^ b) & (a ^ y) < 0,
    "*": lambda a, b, y: _is_huge(a.astype(FLOAT64) * b.astype(FLOAT64)),
    "<<": lambda a, b, y: y >> b != a,
}


def _compare(lanes: Lanes, symbol: str, a: Any, b: Any, weak: bool) -> Any:
    result = lanes.numpy(OPERATORS[symbol][1], *as_operands(lanes, (a, b), by_value=True))
    return lanes.as_bool(lanes.where(result), bool if weak else result.dtype)


def _power_of_integers(lanes: Lanes, base: Any, exponent: Any) -> Varying:
    """`base ** exponent` for NumPy's integers, which refuse a negative exponent."""
    message = "integers to negative integer powers are not allowed"
    lanes.fail_outside(exponent, (0, np.inf), ValueError, message)
    x, y = as_operands(lanes, (base, exponent))
    y = lanes.numpy(np.maximum, y, 0) if isinstance(y, Value) else y  # others are on another path
    return lanes.varying(lanes.numpy(np.power, x, y))


def _power_of_ints(lanes: Lanes, base: Any, exponent: Any) -> Any:
    """`base ** exponent` for Python's ints, which give a float for a negative exponent."""
    if not isinstance(exponent, Varying) and 0 <= exponent <= 4:
        return reduce(lambda y, _: binary(lanes, "*", y, base), range(exponent), 1)

    def power(is_negative: bool) -> Any:
        estimate = lanes.numpy(np.power, lanes.cast(base, FLOAT64), lanes.cast(exponent, FLOAT64))
        if is_negative:
            return lanes.varying(estimate, float)
        count = lanes.numpy(np.maximum, lanes.cast(exponent, INT64), 0)
        result = lanes.numpy(np.power, lanes.cast(base, INT64), count)
        if is_within(bounds_of(base), (-1, 1)):
            return lanes.varying(result, int, (-1, 1))
        lanes.fail_if(lanes.numpy(_is_huge, estimate), OverflowError, _TOO_LARGE)
        return lanes.varying(result, int)

    if bounds_of(exponent)[0] >= 0:
        return power(False)
    negative = lanes.truth(binary(lanes, "<", exponent, 0))
    cases = [(negative, True), (lanes.masks.without(ALL, negative), False)]
    return merge(lanes, each_case(lanes, cases, power))


def unary(lanes: Lanes, symbol: str, x: Any) -> Any:
    function, ufunc = UNARY[symbol]
    if not isinstance(x, Varying):
        return function(x)
    if made := _on_host(lanes, function, x):
        return made
    x = to_int(lanes, x) if x.kind is bool else x
    low, high = x.bounds
    if x.kind is int and symbol in ("-", "abs"):
        lanes.fail_outside(x, (1 - 2**63, np.inf), OverflowError, _TOO_LARGE)
        low = max(low, 1 - 2**63)
    bounds = {"-": (-high, -low), "abs": (0, max(-low, high))}.get(symbol)
    return _as_number(lanes, lanes.numpy(ufunc, x.value), is_weak(x), bounds)


def to_int(lanes: Lanes, x: Any, rounding: Any = np.trunc) -> Any:
    """`int(x)`, or with another `rounding`, `round`, `math.floor` or `math.ceil`."""
    if not isinstance(x, Varying):
        return int(x if family_of(kind_of(x)) in "bi" else rounding(x))
    if x.kind is int:
        return x
    if family_of(x.kind) in "bi":
        lanes.fail_outside(x, range_of(int), OverflowError, _TOO_LARGE)
        made = Varying(int, x.to, (x.bounds[0], min(x.bounds[1], 2**63 - 1)))
        made.is_choice = x.is_choice
        return made
    value = (
        lanes.cast(x, FLOAT32)
        if x.kind is not float and x.kind.itemsize < 8
        else to_float(lanes, x).value
    )
    whole = value if rounding is np.trunc else lanes.numpy(rounding, value)
    fits = lanes.where(lanes.numpy(lambda y: abs(y) < 2.0**63, whole))
    unfit = lanes.masks.without(ALL, fits)
    lanes.fail(
        unfit, RangeError, "cannot convert NaN, infinity or a float beyond 64 bits to an int"
    )
    return lanes.varying(lanes.cast(whole, INT64), int)


def to_float(lanes: Lanes, x: Any) -> Any:
    """`float(x)`."""
    if not isinstance(x, Varying) or x.kind is float:
        return x if isinstance(x, Varying) else float(x)
    if family_of(x.kind) == "c":
        lanes.refuse("a complex number is used as a real one; take its .real or its abs()")
    if family_of(x.kind) == "f":  # it is exact in float64, so it need not go by way of that
        return Varying(float, x.to)
    return lanes.varying(x.to(FLOAT64), float)


def to_dtype(lanes: Lanes, x: Any, dtype: Any) -> Any:
    """`dtype.type(x)`."""
    if not isinstance(x, Varying):
        return dtype.type(x)
    if is_weak(x) and family_of(dtype) == "i":
        x = to_int(lanes, x)
        return lanes.varying(as_operands(lanes, (x, dtype.type(0)))[0])
    keeps = family_of(x.kind) in "bi" and is_within(x.bounds, range_of(dtype))
    return lanes.varying(x.to(dtype), None, x.bounds if keeps and dtype.kind in "iu" else None)
