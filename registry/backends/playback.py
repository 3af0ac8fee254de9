"""Plays finished tapes (core/tape/), in the native runtime."""

import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from registry.backends.native import native
from registry.core.nested import filler
from registry.core.tape import Refusal, Tape, Taped

T = TypeVar("T")

_MOST_TAPES = 16
#: What native/playback.c does itself, in its order. None is a branch. It calls any other function.
_OPERATORS = [
    *(operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge),
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(operator.getitem, max, None),
]
_CODES: dict[Any, int] = {function: code for code, function in enumerate(_OPERATORS)}


class Playback:
    """A tape that has ended."""

    def __init__(self, tape: Tape) -> None:
        code = array("i")
        for function, operands, result in tape.steps:
            if (number := _CODES.get(function)) is None or len(operands) != 2:
                number, operands = len(_OPERATORS), (tape.register_of(function), *operands)
            code.extend((number, result, len(operands), *operands))
        tape.is_open = False
        self._code, self._constants = code.tobytes(), list(tape.registers)
        for function, _, result in tape.steps:
            if function:
                self._constants[result] = None

    def played(self, inputs: Sequence[int]) -> list[Any] | None:
        """The registers for other inputs. None if those take another branch, or a step fails."""
        registers = self._constants.copy()
        registers[: len(inputs)] = inputs
        try:
            return registers if native().play(self._code, registers) else None
        except Refusal as refusal:
            raise refusal.args[0] from None
        except (ArithmeticError, TypeError, ValueError):  # the planner will explain it
            return None


class Tapes(Generic[T]):
    """The results of one function from some ints to nested tuples and lists.

    The function may use the ints in keys, so a lookup that misses must not make it wrong.
    """

    def __init__(self) -> None:
        #: The inputs that have had only one value, by position, and tapes that take them as given.
        self._state: tuple[dict[int, int] | None, list[Any]] = None, []

    def result(self, function: Callable[[list[Any]], T], inputs: Sequence[Any]) -> T:
        for each in inputs:
            if type(each) is Taped:  # the caller is itself being recorded
                each.tape.allows_keys = True
                try:
                    return function(list(inputs))
                finally:
                    each.tape.allows_keys = False
        fixed, tapes = self._state
        if fixed is None or any(inputs[k] != value for k, value in fixed.items()):
            known = enumerate(inputs) if fixed is None else fixed.items()
            fixed, tapes = {k: value for k, value in known if inputs[k] == value}, []
        for playback, fill in tapes:
            if (registers := playback.played(inputs)) is not None:
                return fill(registers)  # type: ignore[no-any-return]
        tape = Tape(inputs)
        tape.allows_keys = True
        made = function([fixed.get(k, each) for k, each in enumerate(tape.inputs)])
        fill = filler(made, Taped, operator.attrgetter("register"))
        self._state = fixed, [(Playback(tape), fill), *tapes[: _MOST_TAPES - 1]]
        return fill(tape.registers)  # type: ignore[no-any-return]
