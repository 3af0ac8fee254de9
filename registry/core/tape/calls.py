"""Puts a call of a pure function on a tape as one step, so that its branches are not recorded."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from registry.core.tape.numbers import NUMBERS, Taped, simplest

T = TypeVar("T")
P = ParamSpec("P")


def call_on_tape(function: Callable[..., Any], *args: Any) -> Any:
    """A stand-in for a pure function's result. Its arguments are hashable, and may be in tuples."""
    operands = [
        call_on_tape(_tuple_of, type(each), *each) if _is_tuple_of_taped(each) else simplest(each)
        for each in args
    ]
    for each in operands:
        if type(each) is Taped:
            return each.tape.apply(function, *operands)
    return function(*operands)


def _tuple_of(kind: Any, *items: Any) -> Any:
    return tuple.__new__(kind, items)


def _is_tuple_of_taped(given: Any) -> bool:
    return issubclass(type(given), tuple) and any(
        type(each) is Taped or _is_tuple_of_taped(each) for each in given
    )


def _unpacked(result: Any) -> Any:
    """A stand-in for each number in a result. Its structure, and any other part, is branched on."""
    if type(result) is not Taped or type(value := result.value) in NUMBERS:
        return result
    tape = result.tape
    if not isinstance(value, tuple):
        return tape.branch_on(result)
    tape.branch_on(tape.apply(_outline, result))
    items = [_unpacked(tape.apply(operator.getitem, result, k)) for k in range(len(value))]
    return tuple.__new__(type(value), items)


def _outline(value: Any) -> int | None:
    return len(value) if isinstance(value, tuple) else None


def one_step(function: Callable[P, T]) -> Callable[P, T]:
    """Have tapes call a pure function, and not record its branches.

    It takes and gives numbers, or tuples of them. Its other arguments must be hashable.
    """

    @functools.wraps(function)
    def recorded(*args: Any) -> Any:
        for each in args:
            if type(each) is Taped or _is_tuple_of_taped(each):
                return _unpacked(call_on_tape(function, *args))
        return function(*args)  # type: ignore[call-arg]

    return recorded  # type: ignore[return-value]
