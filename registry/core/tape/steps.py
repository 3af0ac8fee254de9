"""The tape itself: its registers, its steps, and what its branches have shown to be equal."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from registry.core.tape.numbers import (
    CannotTape,
    Taped,
    factors_of,
    present,
    simplest,
)

#: A function, its operands' registers and its result's. A branch has no function: it goes on only
#: if its two operands are equal.
_Step = tuple[Any, tuple[int, ...], int]


class Refusal(Exception):
    """Ends the play of a tape with the error, its one argument, that the planner would raise."""


class Tape:
    """The record of a planner's arithmetic, as steps on registers.

    There is a register for each input, and then one for each constant and each step's result.
    """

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
        """The register of a stand-in or a constant. Equal constants share one."""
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
        """The register of a stand-in, or a new one for any object, which need not be hashable."""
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
        """A number's value, which it must have again for the tape to be played to its end."""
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
                if is_atom and all(atom < own.register for atom in factors_of(other)[1]):
                    self._equal[own.register] = other
