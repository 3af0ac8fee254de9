"""Attributes, and calls of functions that are not traced step by step: run, recorded or refused."""

import dataclasses
import warnings
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from registry.core.dtypes import code_of
from registry.core.errors import TraceError
from registry.formula.outer import outer_values
from registry.formula.recorder.operands import NeedsShapes
from registry.formula.recorder.values import Value
from registry.formula.scalar import arithmetic, in_python, sequences
from registry.formula.scalar.arithmetic import to_dtype
from registry.formula.scalar.lanes import Lanes, Varying, family_of, is_number, is_weak
from registry.formula.scalar.library import FORMATTERS, METHODS, NEVER_PLAIN, RULES
from registry.formula.scalar.merging import distributed, is_constant, known_by_first_part
from registry.formula.scalar.objects import Generator, guarded, is_plain, sample_of
from registry.formula.scalar.opaque import Opaque
from registry.formula.scalar.sequences import List

if TYPE_CHECKING:
    from registry.formula.scalar.interpreter import Interpreter

#: The methods of outer containers that leave them as they are.
_READING = {"get", "items", "keys", "values", "index", "count", "tolist", "astype", "item", "sum"}
_READING |= {"min", "max", "mean", "copy", "reshape", "ravel"}
_EFFECTS: list[Any] = [print, input, open, exec, eval, setattr, delattr, next, iter, locals]
_EFFECTS += globals, warnings.warn


_SYMBOLS = {ufunc: symbol for symbol, (_, ufunc) in arithmetic.OPERATORS.items()}


@known_by_first_part
class _Method(NamedTuple):
    """A method of a number that varies."""

    name: str
    number: Any


def attribute(interpreter: "Interpreter", given: Any, name: str) -> Any:
    """`getattr(given, name)`, for a value of any kind."""
    lanes = interpreter.lanes
    if isinstance(given, Opaque):
        given.refuse()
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
    real = getattr(sample_of(given), name)
    if name in ("dtype", "shape", "ndim", "size", "itemsize"):
        return real
    if name in ("real", "imag") and family_of(given.kind) != "c":
        return given if name == "real" else real
    if name in ("real", "imag"):
        part = lanes.numpy(getattr(np, name), given.value)
        return lanes.varying(part, float if is_weak(given) else None)
    if name not in METHODS:
        lanes.refuse(f"the attribute .{name} of a number cannot be vectorized; use a function")
    return _Method(name, given)


def call(interpreter: "Interpreter", function: Any, args: Sequence[Any], named: Any) -> Any:
    """Call a function that is not traced step by step."""
    lanes, count = interpreter.lanes, len(args)
    if isinstance(function, _Method):
        return METHODS[function.name](interpreter, function.number, *args, **named)
    if isinstance(function, type) and issubclass(function, BaseException):
        return function(*(each if is_constant(each) else "..." for each in args))
    if isinstance(function, type) and issubclass(function, tuple) and function is not tuple:
        return function(*args, **named)

    def one_case(*given: Any) -> Any:
        own = dict(zip(named, given[count:], strict=True))
        return _call(interpreter, function, given[:count], own)

    return distributed(lanes, partial(guarded, lanes, one_case), *args, *named.values())


def _call(interpreter: "Interpreter", function: Any, args: Any, named: dict[str, Any]) -> Any:
    """Call a function on arguments of which none is a Choice."""
    lanes, name = interpreter.lanes, getattr(function, "__name__", type(function).__name__)
    are_plain = is_plain((*args, *named.values()))
    rule = RULES.get(function) if getattr(function, "__hash__", None) else None
    for each in (*args, *named.values()):
        if isinstance(each, Opaque) and not any(function is own for own in FORMATTERS):
            each.refuse()
    if rule and not (are_plain and function not in NEVER_PLAIN):
        return rule(interpreter, *args, **named)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, dict) and name == "get" and not are_plain:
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
    if is_class and not (are_plain or _only_holds(function)):
        lanes.refuse(f"a {name} cannot be made of values that vary; use a NamedTuple")
    if are_plain or is_class:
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
        made = lanes.numpy(function, *given[:count], **own) if is_plain(tuple(given)) else None
    except NeedsShapes:
        made = None
    results = made if isinstance(made, tuple) else (made,)
    if made is None or len(lanes.recording.captures) > captured:
        lanes.refuse(f"np.{name} of a sequence cannot be vectorized; write a loop over its items")
    found = [lanes.varying(each) if isinstance(each, Value) else each for each in results]
    return tuple(found) if isinstance(made, tuple) else found[0]
