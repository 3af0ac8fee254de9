"""Repeats a planner's arithmetic for other sizes, without running the planner.

The planner is run on stand-ins for the ints that have varied from call to call. A *tape* records
each operation on them, and the outcome of each branch. For other ints that take the same branches,
playing the tape gives just what the planner would. A stand-in must not be looked up in a dict or a
set where a miss would be wrong, since a miss takes no branch.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from registry.core.nested import filler

T = TypeVar("T")
P = ParamSpec("P")

_MOST_TAPES = 16


class _Tape:
    """A register for each input, and then one for each constant and each operation's result."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self.registers: list[Any] = list(inputs)
        #: A function, its two operands' registers and its result's. A branch has no function.
        self.steps: list[tuple[Any, int, int, int]] = []
        self._known: dict[object, Any] = {}

    def register_of(self, operand: Any) -> int:
        if type(operand) is _Taped:
            return operand.register
        if (key := (type(operand), operand)) not in self._known:
            self._known[key] = len(self.registers)
            self.registers.append(operand)
        return self._known[key]  # type: ignore[no-any-return]

    def apply(self, function: Callable[[Any, Any], Any], a: Any, b: Any) -> "_Taped":
        key = function, self.register_of(a), self.register_of(b)
        if (made := self._known.get(key)) is None:
            self.registers.append(function(self.registers[key[1]], self.registers[key[2]]))
            made = self._known[key] = _Taped(self, len(self.registers) - 1)
            self.steps.append((*key, made.register))
        return made  # type: ignore[no-any-return]

    def branch_on(self, number: "_Taped") -> Any:
        """Its value, which it must have again for the tape to be played to its end."""
        if (key := (None, number.register)) not in self._known:
            self._known[key] = True
            self.steps.append((None, number.register, self.register_of(number.value), 0))
        return number.value

    def played(self, inputs: Sequence[int]) -> list[Any] | None:
        """The registers for other inputs. None if those take another branch."""
        registers = self.registers.copy()
        registers[: len(inputs)] = inputs
        for function, a, b, result in self.steps:
            if function:
                registers[result] = function(registers[a], registers[b])
            elif registers[a] != registers[b]:
                return None
        return registers


class _Taped:
    """Stands for a number that follows from a tape's inputs."""

    __slots__ = ("register", "tape", "value")

    def __init__(self, tape: _Tape, register: int) -> None:
        self.tape, self.register, self.value = tape, register, tape.registers[register]

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        is_bool = type(self.value) is bool
        return bool(self.tape.branch_on(self if is_bool else self.tape.apply(operator.ne, self, 0)))

    def __index__(self) -> int:
        return int(self.tape.branch_on(self))

    def __float__(self) -> float:
        return float(self.tape.branch_on(self))

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.value, name)
        self.tape.branch_on(self)
        return method

    def __neg__(self) -> Any:
        return self.tape.apply(operator.sub, 0, self)

    def __abs__(self) -> Any:
        return self.tape.apply(_absolute, self, None)


def _absolute(number: Any, _: None) -> Any:
    return abs(number)


def _operator(name: str, order: int) -> Callable[[_Taped, Any], Any]:
    function, neutral = getattr(operator, f"__{name}__"), {"add": 0, "mul": 1}.get(name)

    def method(self: _Taped, other: Any) -> Any:
        if type(other) is int and type(self.value) is int:
            if other == neutral:
                return self
            if name == "mul" and not other:
                return 0
        elif type(other) not in (_Taped, int, float, bool):
            return NotImplemented
        return self.tape.apply(function, *(self, other)[::order])

    return method


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or lt le gt ge eq ne".split():
    setattr(_Taped, f"__{_name}__", _operator(_name, 1))
    if hasattr(int, f"__r{_name}__"):
        setattr(_Taped, f"__r{_name}__", _operator(_name, -1))


def one_step(function: Callable[P, T]) -> Callable[P, T]:
    """Have tapes call a function from numbers to a number, and not record its branches."""

    def call(args: tuple[Any, ...], _: None) -> T:
        return function(*args)  # type: ignore[call-arg]

    @functools.wraps(function)
    def recorded(*args: Any) -> Any:
        for each in args:
            if type(each) is _Taped:
                gather = functools.partial(each.tape.apply, _appended)
                return each.tape.apply(call, functools.reduce(gather, args, ()), None)
        return function(*args)  # type: ignore[call-arg]

    return recorded  # type: ignore[return-value]


def _appended(items: tuple[Any, ...], item: Any) -> tuple[Any, ...]:
    return (*items, item)


class Tapes(Generic[T]):
    """The results of one function from some ints to nested tuples and lists."""

    def __init__(self) -> None:
        #: The inputs that have had only one value, by position, and tapes that take them as given.
        self._state: tuple[dict[int, int] | None, list[Any]] = None, []

    def result(self, function: Callable[[list[Any]], T], inputs: Sequence[int]) -> T:
        fixed, tapes = self._state
        if fixed is None or any(inputs[k] != value for k, value in fixed.items()):
            known = enumerate(inputs) if fixed is None else fixed.items()
            fixed, tapes = {k: value for k, value in known if inputs[k] == value}, []
        for tape, fill in tapes:
            if (registers := tape.played(inputs)) is not None:
                return fill(registers)  # type: ignore[no-any-return]
        tape = _Tape(inputs)
        made = function([fixed[k] if k in fixed else _Taped(tape, k) for k in range(len(inputs))])
        fill = filler(made, _Taped, operator.attrgetter("register"))
        self._state = fixed, [(tape, fill), *tapes[: _MOST_TAPES - 1]]
        return fill(tape.registers)  # type: ignore[no-any-return]
