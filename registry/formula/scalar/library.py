"""The rules for Python's built-ins, `math`, `cmath` and `bisect` on numbers that vary."""

import bisect
import cmath
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.formula.scalar import arithmetic, in_python, sequences
from registry.formula.scalar.arithmetic import to_dtype, to_float, to_int
from registry.formula.scalar.lanes import FLOAT64, Varying, family_of, is_weak
from registry.formula.scalar.masks import ALL
from registry.formula.scalar.merging import distributed
from registry.formula.scalar.objects import (
    Fold,
    Generator,
    binary,
    guarded,
    items,
    iterable,
    sample_of,
    truth,
)
from registry.formula.scalar.opaque import Message
from registry.formula.scalar.sequences import List, Range, Reversed, Zipped

if TYPE_CHECKING:
    from registry.formula.scalar.interpreter import Interpreter


#: The rule for each function, which takes the Interpreter and then the arguments.
RULES: dict[Any, Callable[..., Any]] = {}


def _rule(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def _on_lanes(function: Callable[..., Any], *first: Any, **more: Any) -> Callable[..., Any]:
    return lambda interpreter, *args: function(interpreter.lanes, *first, *args, **more)


def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda interpreter, *args, **named: interpreter.call(function, args, named)


def _math(function: Callable[..., Any], interpreter: "Interpreter", *args: Any) -> Any:
    """A function of `math`, which computes in float64 and gives a Python number."""
    lanes = interpreter.lanes
    if len(args) != (count := getattr(function, "nin", 1)):
        if function not in (np.log, np.hypot):
            raise TypeError(f"{function.__name__}() takes {count} arguments, not {len(args)}")
        return interpreter.call(getattr(in_python, function.__name__), args, {})
    made = lanes.numpy(function, *(lanes.cast(to_float(lanes, each), FLOAT64) for each in args))
    if isinstance(made, tuple):
        return tuple(lanes.varying(each, float) for each in made)
    return lanes.varying(made, float if made.dtype == FLOAT64 else bool)


def _special(name: str, interpreter: "Interpreter", x: Any) -> Any:
    """Record a function of `math` that NumPy lacks, by its name in SciPy."""
    from registry.formula.rules.special import (
        RULES as SPECIAL,  # late, to keep `import registry` quick
    )

    lanes = interpreter.lanes
    made = lanes.transcript.record(
        name, lambda _, own: SPECIAL[name](own), to_float(lanes, x).value
    )
    return lanes.varying(made, float)


def _folded(interpreter: "Interpreter", given: Any, fold: Fold) -> Any:
    """Fold the items of any iterable."""
    if not isinstance(given, Generator):
        given = interpreter.call(in_python.each_of, [given], {})
    return given.folded(interpreter.lanes, fold)


def _total(
    symbol: str, usual: int, interpreter: "Interpreter", given: Any, start: Any = None
) -> Any:
    """`sum` or `math.prod`, whose operator is `symbol` and whose default start is `usual`."""
    lanes = interpreter.lanes
    add = partial(distributed, lanes, partial(guarded, lanes, partial(binary, lanes, symbol)))
    return _folded(interpreter, given, Fold(usual if start is None else start, add))


def _any(sought: bool, interpreter: "Interpreter", given: Any) -> Any:
    """`any` seeks a true item, and `all` a false one."""
    lanes = interpreter.lanes

    def is_sought(total: Any) -> Any:
        return total if sought else lanes.as_bool(lanes.masks.without(ALL, lanes.truth(total)))

    fold = Fold(not sought, lambda _, item: lanes.as_bool(truth(lanes, item)), is_sought)
    return _folded(interpreter, given, fold)


def _extreme(
    better: Any, interpreter: "Interpreter", *args: Any, default: Any = ..., **named: Any
) -> Any:
    """`min` or `max`, where `better` keeps one of two items."""
    if named:
        interpreter.lanes.refuse("min or max with a key cannot be vectorized; write a loop")
    fold = Fold(None, lambda *pair: interpreter.call(better, pair, {}))
    best = _folded(interpreter, args[0] if len(args) == 1 else args, fold)
    return interpreter.call(in_python.found, (best, default), {})


def _sorted(interpreter: "Interpreter", given: tuple[Any, ...]) -> List:
    """An insertion sort with no branch. Python's order of NaN is its algorithm's, so NaN raises."""
    done = [interpreter.call(in_python.ordered, [each], {}) for each in given]
    for end in range(1, len(done)):
        for k in range(end, 0, -1):
            done[k - 1 : k + 1] = interpreter.call(in_python.in_order, done[k - 1 : k + 1], {})
    return List(done)


def _cmath(function: Any, interpreter: "Interpreter", z: Any) -> Any:
    lanes = interpreter.lanes
    made = lanes.numpy(function, lanes.cast(z, np.dtype(complex)))
    return lanes.varying(made, {"c": complex, "f": float, "b": bool}[made.dtype.kind])


@_rule(round)
def _round(interpreter: "Interpreter", number: Any, ndigits: Any = None) -> Any:
    lanes = interpreter.lanes
    if ndigits is None:
        return to_int(lanes, number, np.rint)
    if isinstance(ndigits, Varying) or (is_weak(number) and ndigits):
        lanes.refuse(
            "round() of a Python number to decimals, or to a varying number of them, cannot be "
            "vectorized; use np.round with a constant"
        )
    made = lanes.numpy(np.round, number.value, ndigits)
    return lanes.varying(made, number.kind)


@_rule(range)
def _range(interpreter: "Interpreter", *args: Any) -> Range:
    lanes = interpreter.lanes
    range(*[1] * len(args))  # checks their number
    given = [sequences.as_index(lanes, each) for each in args]
    start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    is_zero = lanes.truth(arithmetic.binary(lanes, "==", step, 0))
    low, high = step.bounds if isinstance(step, Varying) else (step, step)
    if low <= 0 <= high:
        lanes.fail(is_zero, ValueError, "range() arg 3 must not be zero")
    return Range(start, stop, step)


@_rule(zip)
def _zip(interpreter: "Interpreter", *args: Any, strict: bool = False) -> Zipped:
    lanes, parts = interpreter.lanes, tuple(iterable(interpreter, each) for each in args)
    for each in parts[1:] if strict else ():
        lengths = (sequences.length(lanes, own) for own in (parts[0], each))
        differ = lanes.truth(arithmetic.binary(lanes, "!=", *lengths))
        lanes.fail(differ, ValueError, "the arguments of zip() differ in length")
    return Zipped(parts)


@_rule(enumerate)
def _enumerate(interpreter: "Interpreter", given: Any, start: Any = 0) -> Zipped:
    counts = Range(sequences.as_index(interpreter.lanes, start), 2**62, 1)
    return Zipped((counts, iterable(interpreter, given)))


@_rule(complex)
def _complex(interpreter: "Interpreter", real: Any = 0, imag: Any = 0) -> Any:
    lanes, dtype = interpreter.lanes, np.dtype(complex)
    if not isinstance(imag, Varying) and imag == 0:
        return lanes.varying(lanes.cast(real, dtype), complex)
    parts = (lanes.cast(to_float(lanes, each), FLOAT64) for each in (real, imag))
    made = lanes.transcript.record("complex", lambda _, a, b: a.joined(b), *parts)
    return lanes.varying(made, complex)


@_rule(str, repr, ascii, format)
def _as_text(_: "Interpreter", given: Any, *spec: Any) -> Message:
    return given if isinstance(given, Message) else Message()


def _item(interpreter: "Interpreter", x: Any) -> Any:
    return RULES[{"b": bool, "i": int, "f": float, "c": complex}[family_of(x.kind)]](interpreter, x)


def _conjugate(interpreter: "Interpreter", x: Any) -> Any:
    lanes = interpreter.lanes
    return (
        lanes.varying(lanes.numpy(np.conjugate, x.value), x.kind) if family_of(x.kind) == "c" else x
    )


METHODS: dict[str, Callable[..., Any]] = {
    "astype": lambda own, x, dtype: to_dtype(own.lanes, x, np.dtype(dtype)),
    "item": _item,
    "conjugate": _conjugate,
    "conj": _conjugate,
    "bit_length": _as_python(in_python.bit_length),
    "bit_count": _as_python(in_python.bit_count),
    "is_integer": _as_python(in_python.is_integer),
}
RULES.update(
    {
        abs: _on_lanes(arithmetic.unary, "abs"),
        int: _on_lanes(to_int),
        float: _on_lanes(to_float),
        bool: lambda own, x: own.lanes.as_bool(truth(own.lanes, x)),
        len: lambda own, x: sequences.length(own.lanes, sequences.as_sequence(own.lanes, x)),
        tuple: items,
        list: lambda own, x: distributed(own.lanes, List, items(own, x)),
        reversed: lambda own, x: Reversed(iterable(own, x)),
        map: _as_python(in_python.mapped),
        type: lambda _, x: type(sample_of(x)),
        isinstance: lambda _, x, types: isinstance(sample_of(x), types),
        np.isscalar: lambda _, x: np.isscalar(sample_of(x)),
        sum: partial(_total, "+", 0),
        math.prod: partial(_total, "*", 1),
        any: partial(_any, True),
        all: partial(_any, False),
        max: partial(_extreme, in_python.larger),
        min: partial(_extreme, in_python.smaller),
        sorted: lambda own, x: distributed(own.lanes, partial(_sorted, own), items(own, x)),
        bisect.bisect_left: _as_python(in_python.bisect_left),
        bisect.bisect_right: _as_python(in_python.bisect_right),
        divmod: _as_python(in_python.divmod),
        pow: _as_python(in_python.pow),
        operator.index: _on_lanes(sequences.as_index),
        math.trunc: _on_lanes(to_int),
        math.floor: _on_lanes(to_int, rounding=np.floor),
        math.ceil: _on_lanes(to_int, rounding=np.ceil),
        math.erf: partial(_special, "erf"),
        math.erfc: partial(_special, "erfc"),
        math.gamma: partial(_special, "gamma"),
        math.lgamma: partial(_special, "gammaln"),
        math.pow: partial(_math, np.power),
        math.atan2: partial(_math, np.arctan2),
        str.format: lambda _, text, *args, **named: Message(text),
    }
)
for _name in """
    sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot fabs fmod modf
    copysign degrees radians isnan isinf isfinite
""".split():
    RULES[getattr(math, _name)] = partial(_math, getattr(np, _name))
for _name in "sin cos tan sinh cosh tanh".split():
    RULES[getattr(math, f"a{_name}")] = partial(_math, getattr(np, f"arc{_name}"))
for _name in "sqrt exp log10 sin cos tan sinh cosh tanh isnan isinf isfinite".split():
    RULES[getattr(cmath, _name)] = partial(_cmath, getattr(np, _name))
RULES[cmath.log], RULES[cmath.phase] = partial(_cmath, np.log), partial(_cmath, np.angle)
for _name in "gcd lcm isqrt factorial comb ldexp frexp isclose dist perm".split():
    RULES[getattr(math, _name)] = _as_python(getattr(in_python, _name))
for _symbol, (_function, _) in arithmetic.OPERATORS.items():
    RULES[_function] = _on_lanes(binary, _symbol)
#: The functions that may be given a Message, since they give another.
FORMATTERS = str, repr, ascii, format, str.format
#: Python's own results of these are iterators, which only one path could use.
NEVER_PLAIN = zip, enumerate, reversed, map
