"""Repeats a planner's arithmetic for other sizes, without running the planner.

The planner is run on stand-ins for the ints that vary. A *tape* records each operation on them, and
the outcome of each branch. For other ints that take the same branches, playing the tape gives just
what the planner would. So code that is written for ints stays right on a tape. To be general as
well, it must not ask what it need not know: `same`, `present`, `greatest` and `one_step` take no
branch, while `int(n)` and `range(n)` hold the tape to that one value.
"""

import contextlib
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

T = TypeVar("T")
P = ParamSpec("P")

_NUMBERS = (int, float, bool)
_HOLDS_FOR_EQUALS = {"eq": True, "le": True, "ge": True, "ne": False, "lt": False, "gt": False}

#: A function, its operands' registers and its result's. A branch has no function: it goes on only
#: if its two operands are equal.
_Step = tuple[Any, tuple[int, ...], int]


class CannotTape(Exception):
    """The planner did something that a tape cannot repeat. It must be run on ints instead."""


class Refusal(Exception):
    """Ends the play of a tape with the error, its one argument, that the planner would raise."""


class Tape:
    """A register for each input, and then one for each constant and each operation's result."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self.registers: list[Any] = list(inputs)
        self.steps: list[_Step] = []
        self.inputs = [Taped(self, k) for k in range(len(inputs))]
        self.is_open = True
        #: A lookup that misses takes no branch, so stand-ins may be keys only where that is fine.
        self.allows_keys = False
        self._known: dict[object, Any] = {}
        #: For the registers that branches have shown to equal a number or an earlier stand-in.
        self._equal: dict[int, Any] = {}
        self._equations: dict[int, tuple[Any, Any, bool]] = {}

    @contextlib.contextmanager
    def continued(self, registers: list[Any]) -> Iterator[None]:
        """Record a sequel of a finished tape, from a play of it. It is unchanged afterwards."""
        before = dict(vars(self))
        vars(self).update({k: v.copy() for k, v in before.items() if isinstance(v, list | dict)})
        self.registers, self.is_open = list(registers), True
        try:
            yield
        finally:
            vars(self).update(before)

    def register_of(self, operand: Any) -> int:
        if type(operand) is Taped:
            return operand.register
        kind = type(operand)
        key = (
            kind,
            operand,
            kind is not int and isinstance(operand, float | tuple) and repr(operand),
        )
        if (register := self._known.get(key)) is None:
            register = self._known[key] = self.hold(operand)
        return register

    def hold(self, given: Any) -> int:
        """As `register_of`, for something that may not be hashable."""
        if type(given) is Taped:
            return given.register
        self.registers.append(given)
        return len(self.registers) - 1

    def apply(self, function: Callable[..., Any], *operands: Any) -> "Taped":
        key = function, tuple(map(self.register_of, operands))
        if (made := self._known.get(key)) is None:
            made = self._known[key] = self._step(*key)
        return made

    def _step(self, function: Callable[..., Any], operands: tuple[int, ...]) -> "Taped":
        if not self.is_open:
            raise CannotTape("a size has outlived its tape")
        registers = self.registers
        registers.append(function(*[registers[k] for k in operands]))
        self.steps.append((function, operands, len(registers) - 1))
        return Taped(self, len(registers) - 1)

    def product(self, factor: int, atoms: tuple[int, ...]) -> Any:
        """A factor times some registers. Equal products are one stand-in, however they came."""
        if not (atoms and factor):
            return factor
        if factor == 1 == len(atoms):
            return Taped(self, atoms[0])
        if (made := self._known.get((factor, atoms))) is None:
            if factor == 1:
                a, b = self.product(1, atoms[:-1]).register, atoms[-1]
            else:
                a, b = self.product(1, atoms).register, self.register_of(factor)
            made = self._known[factor, atoms] = self._step(operator.mul, (a, b))
            made.factor, made.atoms = factor, atoms
        return made

    def shifted(self, number: "Taped", by: int) -> Any:
        """An int plus a constant. Shifts add up, so that `n - 1 + 1` is the same as `n`."""
        origin, already = self.unshifted(number)
        if not already + by:
            return self.simplest(origin)
        made = self.apply(operator.add, origin, already + by)
        self._known["shift", made.register] = origin, already + by
        return self.simplest(made)

    def unshifted(self, number: "Taped") -> tuple[Any, int]:
        """What the number is a shift of, and by how much."""
        return self._known.get(("shift", number.register), (number, 0))  # type: ignore[no-any-return]

    def compared(self, name: str, a: Any, b: Any) -> Any:
        if name in ("eq", "ne") and type(a) is type(b) and a.register < b.register:
            a, b = b, a
        made = self.apply(getattr(operator, name), a, b)
        if name in ("eq", "ne"):
            self._equations[made.register] = a, b, name == "eq"
        return self._equal.get(made.register, made)

    def simplest(self, number: "Taped") -> Any:
        """The number in terms of what the branches so far have shown. It may be a constant."""
        equal = self._equal
        if equal.keys().isdisjoint(number.atoms):
            return number
        parts = [simplest(equal[k]) if k in equal else Taped(self, k) for k in number.atoms]
        return math.prod(parts, start=number.factor) if number.is_product else parts[0]

    def branch_on(self, number: "Taped") -> Any:
        """Its value, which it must have again for the tape to be played to its end."""
        if type(number := self.simplest(number)) is not Taped:
            return number
        if not self.is_open:
            raise CannotTape("a size has outlived its tape")
        for atom in dict.fromkeys(number.atoms):
            value = self._equal[atom] = self.registers[atom]
            self.steps.append((None, (atom, self.register_of(value)), 0))
            if atom in self._equations and self._equations[atom][2] == value:
                self._equate(*map(simplest, self._equations[atom][:2]))
        return number.value

    def _equate(self, a: Any, b: Any) -> None:
        """Have the later of two ints stand for the other from now on, unless it is a product."""
        if type(present(a)) is type(present(b)) is int:
            for own, other in (a, b), (b, a):
                is_atom = type(own) is Taped and not own.is_product
                if is_atom and all(atom < own.register for atom in _factors(other)[1]):
                    self._equal[own.register] = other


class Taped:
    """Stands for a number that follows from a tape's inputs. It is `factor` times its `atoms`."""

    __slots__ = ("atoms", "factor", "register", "tape")

    def __init__(self, tape: Tape, register: int) -> None:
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


def _factors(number: Any) -> tuple[int, tuple[int, ...]]:
    return (number.factor, number.atoms) if type(number) is Taped else (number, ())


def _exact_quotient(tape: Tape, a: Any, b: Any) -> Any:
    """`a / b`, if b's factors are among a's. Otherwise None."""
    (m, above), (n, below) = _factors(a), _factors(b)
    if not n or m % n or any(below.count(k) > above.count(k) for k in below) or not b:
        return None
    rest = list(above)
    for atom in below:
        rest.remove(atom)
    return tape.product(m // n, tuple(rest))


def _of_ints(tape: Tape, name: str, a: Any, b: Any) -> Any:
    """An operation's result where the laws of ints give one that says more. Otherwise None."""
    if name == "mul":
        (m, first), (n, second) = _factors(a), _factors(b)
        return tape.product(m * n, tuple(sorted(first + second)))
    if name in ("add", "sub"):
        (m, first), (n, second) = _factors(a), _factors(b)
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
    elif name in _HOLDS_FOR_EQUALS and _factors(a) == _factors(b):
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
        elif type(other) not in _NUMBERS:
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


def same(a: Any, b: Any) -> bool:
    """Whether two numbers, or tuples of them, are known to be equal. It takes no branch."""
    if isinstance(a, tuple):
        return isinstance(b, tuple) and len(a) == len(b) and all(map(same, a, b))
    if type(a) is not Taped and type(b) is not Taped:
        return bool(a == b)
    return _factors(simplest(a)) == _factors(simplest(b))


def stays_equal(a: Any, b: Any) -> bool:
    """As `a == b`, where False is always safe: it takes a branch only if they are equal now."""
    return bool(present(a) == present(b) and a == b)


def greatest(*numbers: Any) -> Any:
    """As `max`, but it takes no branch."""
    plain, taped = [], {}
    for each in map(simplest, numbers):
        if type(each) is Taped:
            taped[each.register] = each
        else:
            plain.append(each)
    first, *rest = [taped[k] for k in sorted(taped)] + ([max(plain)] if plain else [])
    for each in rest:
        first = first.tape.apply(max, first, each)
    return first


def least(*numbers: Any) -> Any:
    """As `min`, but it takes no branch."""
    return -greatest(*(-each for each in numbers))


def total(numbers: Iterable[Any]) -> Any:
    """As `sum` of ints, in as few steps as there are unlike terms."""
    terms: dict[tuple[int, ...], Any] = {}
    factors: Counter[tuple[int, ...]] = Counter()
    for each in map(simplest, numbers):
        factor, atoms = _factors(each)
        terms[atoms] = each
        factors[atoms] += factor
    return sum(terms[k].tape.product(factors[k], k) if k else factors[k] for k in sorted(terms))


def hold_magnitude(number: Any, small: int, bits: int = 1) -> None:
    """Hold the tape to numbers of about this one's size, or to any that are no more than `small`.

    A choice that was made from `present` sizes is then made again when those have changed much.
    """
    pinned(_magnitude(number, small, bits))


def refuse_if(condition: Any, error: Callable[..., Exception], *args: Any) -> None:
    """Have a play of the tape raise `error(*args)` if a condition, which is false now, holds."""
    assert not present(condition)
    if type(condition := simplest(condition)) is Taped:
        call_on_tape(_refuse_if, condition, error, *args)
        condition.tape.branch_on(condition)


def _refuse_if(condition: bool, error: Callable[..., Exception], *args: Any) -> None:
    if condition:
        raise Refusal(error(*args))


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
    if type(result) is not Taped or type(value := result.value) in _NUMBERS:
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


@one_step
def _magnitude(number: int, small: int, bits: int) -> int:
    return -(-(max(number - 1, 0) // max(small, 1)).bit_length() // bits)
