"""The stand-in for a number while a tape records, with the laws of ints that keep tapes short."""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from registry.core.tape.steps import Tape


NUMBERS = (int, float, bool)
_HOLDS_FOR_EQUALS = {"eq": True, "le": True, "ge": True, "ne": False, "lt": False, "gt": False}


class CannotTape(Exception):
    """The planner did something that a tape cannot repeat. It must be run on ints instead."""


class Taped:
    """Stands for a number that follows from a tape's inputs. It is `factor` times its `atoms`."""

    __slots__ = ("atoms", "factor", "register", "tape")

    def __init__(self, tape: "Tape", register: int) -> None:
        self.tape, self.register, self.factor = tape, register, 1
        self.atoms: tuple[int, ...] = (register,)

    @property
    def value(self) -> Any:
        return self.tape.registers[self.register]

    @property
    def is_product(self) -> bool:
        return self.atoms[0] != self.register

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __hash__(self) -> int:
        if not self.tape.allows_keys:
            raise CannotTape("a size is used as a key")
        return hash(self.value)

    def __bool__(self) -> bool:
        if type(self.value) is bool:
            return bool(self.tape.branch_on(self))
        return bool(self != 0)  # type: ignore[comparison-overlap]

    def __index__(self) -> int:
        return operator.index(self.tape.branch_on(self))

    def __int__(self) -> int:
        return int(self.tape.branch_on(self))

    def __float__(self) -> float:
        return float(self.tape.branch_on(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.tape.branch_on(self), dtype)

    def __repr__(self) -> str:
        return repr(self.tape.branch_on(self))

    def __format__(self, spec: str) -> str:
        return format(self.tape.branch_on(self), spec)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.value, name)
        self.tape.branch_on(self)
        return method

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __abs__(self) -> Any:
        return self.tape.apply(abs, self)

    def __ceil__(self) -> Any:
        return self.tape.apply(math.ceil, self)

    def __floor__(self) -> Any:
        return self.tape.apply(math.floor, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other


def factors_of(number: Any) -> tuple[int, tuple[int, ...]]:
    """A number's constant factor, and the registers that this multiplies."""
    return (number.factor, number.atoms) if type(number) is Taped else (number, ())


def _exact_quotient(tape: "Tape", a: Any, b: Any) -> Any:
    """`a / b`, if b's factors are among a's. Otherwise None."""
    (m, above), (n, below) = factors_of(a), factors_of(b)
    if not n or m % n or any(below.count(k) > above.count(k) for k in below) or not b:
        return None
    rest = list(above)
    for atom in below:
        rest.remove(atom)
    return tape.product(m // n, tuple(rest))


def _of_ints(tape: "Tape", name: str, a: Any, b: Any) -> Any:
    """An operation's result where the laws of ints give one that says more. Otherwise None."""
    if name == "mul":
        (m, first), (n, second) = factors_of(a), factors_of(b)
        return tape.product(m * n, tuple(sorted(first + second)))
    if name in ("add", "sub"):
        (m, first), (n, second) = factors_of(a), factors_of(b)
        n = n if name == "add" else -n
        if first == second:
            return tape.product(m + n, first)
        if not second:
            return tape.shifted(a, n) if n else a
        if not first and name == "add":
            return tape.shifted(b, m) if m else b
        if first:
            (x, by), (y, other) = tape.unshifted(a), tape.unshifted(b)
            if by or other:
                return x + y + (by + other) if name == "add" else x - y + (by - other)
    elif name in ("floordiv", "mod"):
        if (quotient := _exact_quotient(tape, a, b)) is not None:
            return quotient if name == "floordiv" else 0
    elif name in _HOLDS_FOR_EQUALS and factors_of(a) == factors_of(b):
        return _HOLDS_FOR_EQUALS[name]
    return None


def _operator(name: str, is_reflected: bool) -> Callable[[Taped, Any], Any]:
    function, compares = getattr(operator, f"__{name}__"), name in _HOLDS_FOR_EQUALS

    def method(self: Taped, other: Any) -> Any:
        tape = self.tape
        if type(other) is Taped:
            if other.tape is not tape:
                raise CannotTape("two sizes are from different tapes")
            other = tape.simplest(other)
        elif type(other) not in NUMBERS:
            if not isinstance(other, np.integer):
                return NotImplemented
            other = int(other)
        a, b = (other, tape.simplest(self)) if is_reflected else (tape.simplest(self), other)
        if type(a) is not Taped and type(b) is not Taped:
            return function(a, b)
        if a.__class__ is b.__class__ is int and (made := _of_ints(tape, name, a, b)) is not None:
            return made
        return tape.compared(name, a, b) if compares else tape.apply(function, a, b)

    return method


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or lt le gt ge eq ne".split():
    setattr(Taped, f"__{_name}__", _operator(_name, False))
    if hasattr(int, f"__r{_name}__"):
        setattr(Taped, f"__r{_name}__", _operator(_name, True))


def simplest(number: Any) -> Any:
    """A stand-in in its simplest terms, which may be a plain number. Anything else is kept."""
    return number.tape.simplest(number) if type(number) is Taped else number


def with_taped(function: Callable[[Any], Any], given: Any, kind: type = Taped) -> Any:
    """Nested arguments, with a function applied to each stand-in, or each item of another kind."""
    own = type(given)
    if own is kind:
        return function(given)
    if issubclass(own, tuple | list):
        items = [with_taped(function, each, kind) for each in given]
        return tuple.__new__(own, items) if issubclass(own, tuple) else items
    if own is dict:
        return {name: with_taped(function, each, kind) for name, each in given.items()}
    if own is slice:
        return slice(*with_taped(function, (given.start, given.stop, given.step), kind))
    return given


def varying(given: Any) -> list[Taped]:
    """The stand-ins in some nested arguments, but for those that are known to be constant."""
    found: list[Taped] = []
    with_taped(found.append, given)
    return [each for each in map(simplest, found) if type(each) is Taped]


def present(given: Any) -> Any:
    """Nested numbers as they are now, with no branch. Only a choice that is safe may use them."""
    if type(given) is Taped:
        return given.value
    return given if type(given) is int else with_taped(present, given)


def pinned(given: Any) -> Any:
    """Nested numbers as they are now, which the tape is then held to."""
    return with_taped(lambda each: each.tape.branch_on(each), given)
