"""What each ufunc records. A rule's operands already have the dtype of NumPy's loop.

Primitives are implemented in templates/include. The other rules are formulas themselves, so they
serve every place.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.core.dtypes import BOOL, is_float
from registry.formula.recorder.values import Value
from registry.formula.rules import bits

RULES: dict[str, Callable[..., Any]] = {**bits.RULES}


def _rule(function: Callable[..., Any]) -> Callable[..., Any]:
    RULES[function.__name__.removeprefix("_")] = function
    return function


def _primitive(op: str, on_bool: str = "") -> Callable[..., Any]:
    return lambda x, *rest: x.then(on_bool if on_bool and x.dtype == BOOL else op, *rest)


def _comparison(op: str, swap: bool = False) -> Callable[..., Any]:
    def compare(a: Value, b: Value) -> Value:
        if a.dtype == BOOL:
            a, b = a.astype("uint8"), b.astype("uint8")
        return b.then(op, a, dtype=BOOL) if swap else a.then(op, b, dtype=BOOL)

    return compare


def _rounding(op: str) -> Callable[..., Any]:
    return lambda x: x.then(op) if is_float(x.dtype) else x.copy()


def _extreme(op: str, bounded: str, on_bool: str) -> Callable[..., Any]:
    def choose(a: Value, b: Value) -> Value:
        if not is_float(a.dtype):
            return a.then(on_bool if a.dtype == BOOL else op, b)
        if b.node.op in ("constant", "scalar"):  # the first operand is the one tested for NaN
            a, b = b, a
        return a.then(
            bounded if a.node.op == "constant" and not math.isnan(a.node.value) else op, b
        )

    return choose


for _name in """
    subtract negative divide left_shift right_shift sqrt cbrt copysign hypot
    exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2
    sinh cosh tanh arcsinh arccosh arctanh
""".split():
    RULES[_name] = _primitive(_name)
for _name in ("and", "or", "xor"):
    RULES[f"bitwise_{_name}"] = RULES[f"logical_{_name}"] = _primitive(_name)
RULES.update(
    {name: _rounding(name) for name in ("floor", "ceil", "trunc", "rint")},
    add=_primitive("add", on_bool="or"),
    multiply=_primitive("multiply", on_bool="and"),
    invert=_primitive("not"),
    logical_not=_primitive("not"),
    less=_comparison("less"),
    less_equal=_comparison("less_equal"),
    greater=_comparison("less", swap=True),
    greater_equal=_comparison("less_equal", swap=True),
    equal=_comparison("equal"),
    not_equal=_comparison("not_equal"),
    minimum=_extreme("minimum", "at_most", "and"),
    maximum=_extreme("maximum", "at_least", "or"),
    positive=Value.copy,
    conjugate=Value.copy,
    fabs=abs,
    square=lambda x: x * x,
    float_power=lambda x, y: x**y,
    signbit=lambda x: x.then("signbit", dtype=BOOL),
    isnan=lambda x: x != x,
    isinf=lambda x: abs(x) == math.inf if is_float(x.dtype) else x != x,
    isfinite=lambda x: abs(x) < math.inf if is_float(x.dtype) else x == x,
    fmin=lambda a, b: np.where((a < b) | (b != b), a, b),
    fmax=lambda a, b: np.where((a > b) | (b != b), a, b),
    heaviside=lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    floor_divide=lambda a, b: _divmod(a, b)[0],
    remainder=lambda a, b: _divmod(a, b)[1],
)
RULES["deg2rad"] = RULES["radians"] = lambda x: x * (math.pi / 180)
RULES["rad2deg"] = RULES["degrees"] = lambda x: x * (180 / math.pi)


@_rule
def _absolute(x: Any) -> Any:
    if is_float(x.dtype):
        return x.then("abs")
    return np.maximum(x, -x) if x.dtype.kind == "i" else x.copy()


@_rule
def _sign(x: Any) -> Any:
    if is_float(x.dtype):
        sign: Any = np.where(x > 0, 1, np.where(x < 0, -1, x + 0))
        return sign.differentiated_as("sign", x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@_rule
def _reciprocal(x: Any) -> Any:
    return 1 / x if is_float(x.dtype) else np.where(abs(x) == 1, x, 0)


@_rule
def _modf(x: Any) -> Any:
    whole = np.trunc(x)
    fraction = np.copysign(np.where(np.isinf(x), 0, x - whole), x)
    return fraction.differentiated_as("modf", x), whole


@_rule
def _logaddexp(a: Any, b: Any) -> Any:
    result = np.maximum(a, b) + np.log1p(np.exp(-np.where(a == b, 0, abs(a - b))))
    return result.differentiated_as("logaddexp", a, b)


@_rule
def _logaddexp2(a: Any, b: Any) -> Any:
    result = np.maximum(a, b) + np.log1p(np.exp2(-np.where(a == b, 0, abs(a - b)))) / math.log(2)
    return result.differentiated_as("logaddexp2", a, b)


#: Constant exponents that a few exact steps serve within the error bound.
_POWERS: dict[float, Callable[[Any], Any]] = {
    1: Value.copy,
    2: np.square,
    3: lambda x: x * x * x,
    4: lambda x: np.square(x * x),
    -1: np.reciprocal,
    -2: lambda x: np.square(1 / x),
    0.5: np.sqrt,  # as NumPy: -0 and -inf follow sqrt, not C's pow
    -0.5: lambda x: np.where(x == -math.inf, 0, 1 / np.sqrt(x + 0)),
}
#: More of them, for floats. The packs in format 1 have `power` for these.
_LATER_POWERS: dict[float, Callable[[Any], Any]] = {
    5: lambda x: np.square(x * x) * x,
    -3: lambda x: np.square(1 / x) / x,
    0.25: lambda x: np.sqrt(_root(x)),
    1.5: lambda x: abs(x) * _root(x),
    2.5: lambda x: x * x * _root(x),
    -1.5: lambda x: 1 / _root(x) / abs(x),
}
_NEGATIVE_POWER = "integers to negative integer powers are not allowed; convert the base to a float"


def _root(x: Any) -> Any:
    """The square root, with C's `pow` at -0 and -inf."""
    return np.sqrt(np.where(x == -math.inf, math.inf, x + 0))


@_rule
def _power(x: Any, y: Any, by_number: bool = False) -> Any:
    """The rule of `x ** y`. `by_number` says that y is the same for all elements."""
    constant = y.node.value if y.node.op == "constant" else None
    if x.dtype.kind == "i":
        _refuse_negative(y)
    if constant is not None and constant in _POWERS:
        return _POWERS[constant](x)
    if is_float(x.dtype) and constant in _LATER_POWERS and not x.recording.released:
        return _LATER_POWERS[constant](x).differentiated_as("power", x, y)
    if is_float(x.dtype) and by_number and not x.recording.released:
        return x.then("number_power", y).differentiated_as("power", x, y)
    power = x.then("power", y)
    # An exponent computed in the kernel cannot be refused, so its result is truncated.
    return np.where((y < 0) & (abs(x) != 1), 0, power) if x.dtype.kind == "i" else power


def _refuse_negative(exponent: Value) -> None:
    recording, node = exponent.recording, exponent.node
    if node.op == "convert":
        node = recording.nodes[node.args[0]]

    def given(parameters: Sequence[Any]) -> Any:
        if node.op == "input":
            return (*parameters, *recording.captured)[node.value[0]]
        return recording.scalars[node.value].host(parameters) if node.op == "scalar" else node.value

    def check(parameters: Sequence[Any]) -> None:
        if np.min(given(parameters), initial=0) < 0:
            raise ValueError(_NEGATIVE_POWER)

    if node.op in ("input", "scalar") or (node.op == "constant" and node.value < 0):
        recording.checks.append(check)


def _quotient_of_magnitudes(a: Any, b: Any, constant: int) -> Any:
    """a // b by an unsigned division, which is a multiplication where b is the same throughout."""
    own = np.dtype(f"u{a.dtype.itemsize}")
    x, y = (abs(each).astype(own) for each in (a, b))
    y = a.recording.lift(abs(constant), own) if constant else np.maximum(y, 1)
    if a.dtype.kind == "u":
        return x.then("quotient", y).astype(a.dtype)
    # Below zero, the floor is the complement of the quotient of one less than the magnitude.
    is_negative = a < 0 if constant > 0 else np.where(b < 0, a > 0, a < 0)
    ones = -is_negative.astype(own)
    return ((x + ones).then("quotient", y) ^ ones).astype(a.dtype)


def _floor_quotient(a: Any, b: Any) -> Any:
    """a // b for integers, where b is not 0."""
    signed = a.dtype.kind == "i"
    constant = b.node.value if b.node.op == "constant" else 0
    if (a.dtype.itemsize != 4 or constant > 0) and not a.recording.released:
        return _quotient_of_magnitudes(a, b, constant)
    if a.dtype.itemsize < 8:
        # No ISA divides integer vectors. Half a step keeps a float quotient clear of whole numbers
        # by more than its error, and a reciprocal can be hoisted when the divisor is uniform.
        x, y = (each.astype("float64" if a.dtype.itemsize == 4 else "float32") for each in (a, b))
        near = (x + (np.copysign(0.5, y) if signed else 0.5)) * (1 / y)
        quotient = (np.floor(near) if signed else near).astype(a.dtype)
    else:
        divisor = np.where((b == 0) | (b == -1), 1, b)  # those two can trap
        quotient = a.then("quotient", divisor)
        left = a - quotient * divisor
        quotient = quotient - ((left != 0) & ((left ^ b) < 0)) if signed else quotient
    return np.where(b == -1, -a, quotient) if signed and a.dtype.itemsize >= 4 else quotient


@_rule
def _fmod(a: Any, b: Any) -> Any:
    if is_float(a.dtype):
        return a.then("fmod", b)
    left = a % b
    return np.where((left != 0) & ((a < 0) != (b < 0)), left - b, left)


@_rule
def _divmod(a: Any, b: Any) -> Any:
    if is_float(a.dtype):
        left = np.fmod(a, b)
        left = np.where(
            left == 0, np.copysign(left, b), np.where((b < 0) != (left < 0), left + b, left)
        )
        return a.then("floor_divide", b), left.differentiated_as("remainder", a, b)
    quotient = _floor_quotient(a, b)
    return np.where(b == 0, 0, quotient), np.where(b == 0, 0, a - quotient * b)
