"""Operators, truth and iteration on whatever a variable holds: numbers, sequences, generators."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from registry.core.errors import RegistryError
from registry.formula.scalar import arithmetic, sequences
from registry.formula.scalar.lanes import Lanes, Varying, is_number, is_weak
from registry.formula.scalar.masks import ALL, Mask
from registry.formula.scalar.merging import distributed, is_constant
from registry.formula.scalar.opaque import Message, VaryingSet
from registry.formula.scalar.sequences import List

if TYPE_CHECKING:
    from registry.formula.scalar.interpreter import Interpreter

#: Python raises these for some values. Any other error is a fault in the function, and a refusal.
_OF_VALUES = ArithmeticError, LookupError, ValueError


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
    """The elements for which a value of any kind is true."""

    def as_bool(value: Any) -> Any:
        if isinstance(value, sequences.LAZY):
            return lanes.as_bool(sequences.has_item(lanes, value, 0))
        return lanes.as_bool(lanes.truth(value))

    return lanes.truth(distributed(lanes, partial(guarded, lanes, as_bool), given))


def binary(lanes: Lanes, symbol: str, a: Any, b: Any) -> Any:
    """Apply a binary operator, `in`, `is` or `[]` to values of any kind."""
    if symbol == "[]":
        return sequences.subscript(lanes, a, b)
    if symbol == "in":
        return sequences.contains(lanes, b.members if isinstance(b, VaryingSet) else b, a)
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
    if symbol == "%" and isinstance(a, str) and not is_plain(b):
        return Message(a)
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
    """A sequence with the items of a generator or any other iterable."""
    lanes = interpreter.lanes
    if not isinstance(given, Generator):
        return sequences.as_sequence(lanes, given)
    return given.folded(
        lanes, Fold((), lambda own, item: distributed(lanes, lambda k: (*k, item), own))
    )


def items(interpreter: "Interpreter", given: Any) -> Any:
    """A tuple of an iterable's items. Their number must be known while tracing."""
    lanes = interpreter.lanes
    return distributed(lanes, partial(sequences.items, lanes), iterable(interpreter, given))


def sample_of(given: Any) -> Any:
    """A plain value of the type that Python would see here."""
    if isinstance(given, Varying):
        return given.kind(1) if is_weak(given) else given.kind.type(1)
    return list(given) if type(given) is List else given


def is_plain(given: Any) -> bool:
    """Whether it holds nothing of tracing's own, so that Python's functions can take it."""
    if isinstance(given, tuple):
        return not isinstance(given, sequences.LAZY) and all(map(is_plain, given))
    return is_constant(given) and type(given).__module__.rpartition(".")[0] != __package__
