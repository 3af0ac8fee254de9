"""What the built-ins, `math` and NumPy's functions do with numbers that vary."""

import bisect
import builtins
import cmath
import dataclasses
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from registry.core.dtypes import code_of
from registry.core.errors import RegistryError, TraceError
from registry.formula import outer_values
from registry.formula.operands import NeedsShapes
from registry.formula.scalar import arithmetic, in_python, sequences
from registry.formula.scalar.arithmetic import to_dtype, to_float, to_int
from registry.formula.scalar.lanes import FLOAT64, Lanes, Varying, family_of, is_number, is_weak
from registry.formula.scalar.masks import ALL, Mask
from registry.formula.scalar.merging import distributed, is_constant, known_by_first_part
from registry.formula.scalar.sequences import List, Range, Reversed, Zipped
from registry.formula.values import Value

if TYPE_CHECKING:
    from registry.formula.scalar.interpreter import Interpreter

BUILT_INS = vars(builtins)
#: Python raises these for some values. Any other error is a fault in the function, and a refusal.
_OF_VALUES = ArithmeticError, LookupError, ValueError
#: The methods of outer containers that leave them as they are.
_READING = {"get", "items", "keys", "values", "index", "count", "tolist", "astype", "item", "sum"}
_READING |= {"min", "max", "mean", "copy", "reshape", "ravel"}
_EFFECTS: list[Any] = [print, input, open, exec, eval, setattr, delattr, next, iter, locals]
_EFFECTS += globals, warnings.warn

#: The rule for each function, which takes the Interpreter and then the arguments.
_RULES: dict[Any, Callable[..., Any]] = {}


class Fold(NamedTuple):
    """How a generator's items are taken in: the total at the start, and after one more."""

    start: Any
    add: Callable[[Any, Any], Any]
    is_done: Callable[[Any], Any] = lambda total: False


class Generator:
    """A call of a generator function. It is traced when something takes its items."""

    def __init__(self, run: Callable[[Fold], Any]) -> None:
        self._run: Callable[[Fold], Any] | None = run

    def folded(self, lanes: Lanes, fold: Fold) -> Any:
        run, self._run = self._run, None
        if run is None:
            lanes.refuse("a generator is used twice; make a tuple of it")
        return run(fold)


@known_by_first_part
class _Method(NamedTuple):
    """A method of a number that varies."""

    name: str
    number: Any


def guarded(lanes: Lanes, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function, and turn what Python raises into an error of the elements on the path."""
    try:
        return function(*args)
    except RegistryError:
        raise
    except _OF_VALUES as error:
        lanes.throw(type(error), str(error))
    except (TypeError, AttributeError) as error:
        if any(each is None for each in args):
            lanes.throw(type(error), "None is used as a number")
        lanes.refuse(f"the function raises {type(error).__name__}: {error}")


def truth(lanes: Lanes, given: Any) -> Mask:
    def as_bool(value: Any) -> Any:
        if isinstance(value, sequences.LAZY):
            return lanes.as_bool(sequences.has_item(lanes, value, 0))
        return lanes.as_bool(lanes.truth(value))

    return lanes.truth(distributed(lanes, partial(guarded, lanes, as_bool), given))


def binary(lanes: Lanes, symbol: str, a: Any, b: Any) -> Any:
    """An operator on values of any kind."""
    if symbol == "[]":
        return sequences.subscript(lanes, a, b)
    if symbol == "in":
        return sequences.contains(lanes, b, a)
    if symbol == "is":
        return _is(lanes, a, b)
    if symbol not in arithmetic.OPERATORS:
        lanes.refuse(f"the operator {symbol} cannot be vectorized; write a loop")
    if is_number(a) and is_number(b):
        return arithmetic.binary(lanes, symbol, a, b)
    if any(isinstance(each, np.ndarray) for each in (a, b)) and not is_constant((a, b)):
        lanes.refuse("an element meets a whole array; index that, or pass it as an argument")
    if any(map(dataclasses.is_dataclass, (a, b))) and a is not None is not b:
        lanes.refuse(f"{symbol} of a dataclass cannot be vectorized; apply it to the fields")
    if symbol in ("==", "!=") and not any(isinstance(each, np.ndarray) for each in (a, b)):
        same = sequences.equals(lanes, a, b)
        return lanes.as_bool(same if symbol == "==" else lanes.masks.without(ALL, same))
    if symbol == "%" and isinstance(a, str) and not is_constant(b):
        return a
    if not (is_constant((a, b)) or (symbol in "+*" and Varying not in (type(a), type(b)))):
        raise TypeError(f"{symbol} is applied to something that is not a number")
    made = arithmetic.OPERATORS[symbol][0](a, b)
    return List(made) if List in (type(a), type(b)) and type(made) is tuple else made


def _is(lanes: Lanes, a: Any, b: Any) -> Any:
    for number, other in (a, b), (b, a):
        if isinstance(number, Varying) and number.kind is bool and type(other) is bool:
            return arithmetic.binary(lanes, "==", number, other)
        if isinstance(number, Varying) and is_number(other) and type(other) is not bool:
            lanes.refuse("`is` between numbers cannot be vectorized; compare them with ==")
    return a is b


def iterable(interpreter: "Interpreter", given: Any) -> Any:
    """A sequence with the same items."""
    lanes = interpreter.lanes
    if not isinstance(given, Generator):
        return sequences.as_sequence(lanes, given)
    return given.folded(
        lanes, Fold((), lambda own, item: distributed(lanes, lambda k: (*k, item), own))
    )


def items(interpreter: "Interpreter", given: Any) -> Any:
    lanes = interpreter.lanes
    return distributed(lanes, partial(sequences.items, lanes), iterable(interpreter, given))


def attribute(interpreter: "Interpreter", given: Any, name: str) -> Any:
    lanes = interpreter.lanes
    if isinstance(given, List) and not hasattr(tuple, name):
        lanes.refuse(f"a list's .{name} cannot be vectorized; write a comprehension, or a sum")
    if isinstance(given, str) and name == "format":
        return partial(str.format, given)
    if isinstance(given, sequences.Table) and name in ("shape", "dtype", "ndim", "size"):
        return getattr(given.array[(0,) * given.depth], name)
    if isinstance(given, (*sequences.LAZY, Generator)):
        lanes.refuse(f"the attribute .{name} of this sequence cannot be vectorized")
    if not isinstance(given, Varying):
        getter = getattr(getattr(type(given), name, None), "fget", None)
        return interpreter.call(getter, [given], {}) if getter else getattr(given, name)
    real = getattr(_sample(given), name)
    if name in ("dtype", "shape", "ndim", "size", "itemsize"):
        return real
    if name in ("real", "imag") and family_of(given.kind) != "c":
        return given if name == "real" else real
    if name in ("real", "imag"):
        part = lanes.numpy(getattr(np, name), given.value)
        return lanes.varying(part, float if is_weak(given) else None)
    if name not in _METHODS:
        lanes.refuse(f"the attribute .{name} of a number cannot be vectorized; use a function")
    return _Method(name, given)


def _sample(given: Any) -> Any:
    """A value of the same type."""
    if isinstance(given, Varying):
        return given.kind(1) if is_weak(given) else given.kind.type(1)
    return list(given) if type(given) is List else given


def call(interpreter: "Interpreter", function: Any, args: Sequence[Any], named: Any) -> Any:
    """Call a function that is not traced step by step."""
    lanes, count = interpreter.lanes, len(args)
    if isinstance(function, _Method):
        return _METHODS[function.name](interpreter, function.number, *args, **named)
    if isinstance(function, type) and issubclass(function, BaseException):
        return function(*(each if is_constant(each) else "..." for each in args))
    if isinstance(function, type) and issubclass(function, tuple) and function is not tuple:
        return function(*args, **named)

    def one_case(*given: Any) -> Any:
        own = dict(zip(named, given[count:], strict=True))
        return _call(interpreter, function, given[:count], own)

    return distributed(lanes, partial(guarded, lanes, one_case), *args, *named.values())


def _is_plain(given: Any) -> bool:
    """Whether Python's own functions can take it."""
    if isinstance(given, tuple):
        return not isinstance(given, sequences.LAZY) and all(map(_is_plain, given))
    return is_constant(given) and type(given).__module__.rpartition(".")[0] != __package__


def _call(interpreter: "Interpreter", function: Any, args: Any, named: dict[str, Any]) -> Any:
    lanes, name = interpreter.lanes, getattr(function, "__name__", type(function).__name__)
    is_plain = _is_plain((*args, *named.values()))
    rule = _RULES.get(function) if getattr(function, "__hash__", None) else None
    if rule and not (is_plain and function not in _NEVER_PLAIN):
        return rule(interpreter, *args, **named)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, dict) and name == "get" and not is_plain:
        return interpreter.call(in_python.get, (owner, *args), named)
    reads = name in _READING and isinstance(owner, dict | list | tuple | np.ndarray)
    is_class = isinstance(function, type) and not outer_values.is_library_module(
        function.__module__
    )
    is_logging = (
        type(owner).__module__ == "logging" or outer_values.package_of(function) == "logging"
    )
    has_effect = is_logging or any(function is each for each in _EFFECTS)
    if has_effect or not (outer_values.is_constant(function) or reads or is_class):
        refuse_if_decorated(function)
        lanes.refuse(
            f"{name}() may have an effect, or another result each time, and a kernel cannot call "
            "it; call it outside, and pass in what it gives"
        )
    if is_class and not (is_plain or _only_holds(function)):
        lanes.refuse(f"a {name} cannot be made of values that vary; use a NamedTuple")
    if is_plain or is_class:
        given = [list(each) if type(each) is List else each for each in args]
        return List(made) if type(made := function(*given, **named)) is list else made
    if (
        isinstance(function, type)
        and issubclass(function, np.generic)
        and code_of(np.dtype(function))
    ):
        return to_dtype(lanes, *args, dtype=np.dtype(function))  # type: ignore[misc]
    if isinstance(function, np.ufunc) or outer_values.package_of(function) in ("numpy", "registry"):
        return _numpy(lanes, function, args, named)
    lanes.refuse(f"{name}() of a value that varies cannot be vectorized; write it in Python")


def refuse_if_decorated(function: Any) -> None:
    """Refuse another compiler's or vectorizer's function, whose rules for types are its own."""
    package = outer_values.package_of(type(function))
    if package == "numba" or isinstance(function, np.vectorize):
        name = function.__name__
        raise TraceError(
            f"{name} has a decorator of {package}'s, whose rules for types are not Python's; "
            f"remove it, or use {name}.{'__wrapped__' if package == 'numba' else 'pyfunc'}"
        )


def _only_holds(cls: type) -> bool:
    """Whether making an instance runs none of the user's code."""
    is_generated = dataclasses.is_dataclass(cls) and cls.__init__.__code__.co_filename[0] == "<"
    return is_generated and not hasattr(cls, "__post_init__")


def _numpy(lanes: Lanes, function: Any, args: Sequence[Any], named: dict[str, Any]) -> Any:
    """Call one of NumPy's elementwise functions, or a built-in op."""
    name = function.__name__
    is_operator = function in _SYMBOLS and len(args) == 2 and not named
    if is_operator and all(map(is_number, args)) and not all(map(is_weak, args)):
        return arithmetic.binary(lanes, _SYMBOLS[function], *args)
    given = [*args, *named.values()]
    tests = [lanes.cast(given[0], np.dtype(bool))] if function is np.where else []
    numbers = [k for k in range(len(tests), len(given)) if is_number(given[k])]
    operands = arithmetic.as_operands(lanes, [given[k] for k in numbers]) if numbers else []
    for k, each in enumerate([*tests, *given[len(tests) :]]):
        given[k] = operands[numbers.index(k)] if k in numbers else each
    captured, count = len(lanes.recording.captures), len(args)
    try:
        own = dict(zip(named, given[count:], strict=True))
        made = lanes.numpy(function, *given[:count], **own) if _is_plain(tuple(given)) else None
    except NeedsShapes:
        made = None
    results = made if isinstance(made, tuple) else (made,)
    if made is None or len(lanes.recording.captures) > captured:
        lanes.refuse(f"np.{name} of a sequence cannot be vectorized; write a loop over its items")
    found = [lanes.varying(each) if isinstance(each, Value) else each for each in results]
    return tuple(found) if isinstance(made, tuple) else found[0]


_SYMBOLS = {ufunc: symbol for symbol, (_, ufunc) in arithmetic.OPERATORS.items()}


def _rule(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(functions, rule))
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
    """One that NumPy lacks, by its name in SciPy."""
    from registry.formula.special import RULES  # only now, so that `import registry` stays quick

    lanes = interpreter.lanes
    made = lanes.transcript.record(name, lambda _, own: RULES[name](own), to_float(lanes, x).value)
    return lanes.varying(made, float)


def _folded(interpreter: "Interpreter", given: Any, fold: Fold) -> Any:
    if not isinstance(given, Generator):
        given = interpreter.call(in_python.each_of, [given], {})
    return given.folded(interpreter.lanes, fold)


def _total(
    symbol: str, usual: int, interpreter: "Interpreter", given: Any, start: Any = None
) -> Any:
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
    return lanes.varying(lanes.numpy(lambda a, b: a + b * 1j, *parts), complex)


def _item(interpreter: "Interpreter", x: Any) -> Any:
    return _RULES[{"b": bool, "i": int, "f": float, "c": complex}[family_of(x.kind)]](
        interpreter, x
    )


def _conjugate(interpreter: "Interpreter", x: Any) -> Any:
    lanes = interpreter.lanes
    return (
        lanes.varying(lanes.numpy(np.conjugate, x.value), x.kind) if family_of(x.kind) == "c" else x
    )


_METHODS: dict[str, Callable[..., Any]] = {
    "astype": lambda own, x, dtype: to_dtype(own.lanes, x, np.dtype(dtype)),
    "item": _item,
    "conjugate": _conjugate,
    "conj": _conjugate,
    "bit_length": _as_python(in_python.bit_length),
    "bit_count": _as_python(in_python.bit_count),
    "is_integer": _as_python(in_python.is_integer),
}
_RULES.update(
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
        type: lambda _, x: type(_sample(x)),
        isinstance: lambda _, x, types: isinstance(_sample(x), types),
        np.isscalar: lambda _, x: np.isscalar(_sample(x)),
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
        str.format: lambda _, text, *args, **named: text,
        str: lambda *_: "...",
    }
)
for _name in """
    sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot fabs fmod modf
    copysign degrees radians isnan isinf isfinite
""".split():
    _RULES[getattr(math, _name)] = partial(_math, getattr(np, _name))
for _name in "sin cos tan sinh cosh tanh".split():
    _RULES[getattr(math, f"a{_name}")] = partial(_math, getattr(np, f"arc{_name}"))
for _name in "sqrt exp log10 sin cos tan sinh cosh tanh isnan isinf isfinite".split():
    _RULES[getattr(cmath, _name)] = partial(_cmath, getattr(np, _name))
_RULES[cmath.log], _RULES[cmath.phase] = partial(_cmath, np.log), partial(_cmath, np.angle)
for _name in "gcd lcm isqrt factorial comb ldexp frexp isclose dist perm".split():
    _RULES[getattr(math, _name)] = _as_python(getattr(in_python, _name))
for _symbol, (_function, _) in arithmetic.OPERATORS.items():
    _RULES[_function] = _on_lanes(binary, _symbol)
#: Python's own results of these are iterators, which only one path could use.
_NEVER_PLAIN = zip, enumerate, reversed, map
