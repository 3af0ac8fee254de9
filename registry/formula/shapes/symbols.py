"""The unknowns behind the Sizes of one trace or schedule, and what has been learned about them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from registry.core.dtypes import Shape
from registry.formula.shapes.polynomials import (
    Given,
    Guard,
    Polynomial,
    Quotient,
    Validity,
    constant,
    evaluated,
    long_division,
    negated,
    product_of,
    sum_of,
    values_of,
)
from registry.formula.shapes.sizes import (
    Size,
)

#: What every array's size counts as where a choice must not depend on it.
_TYPICAL = 2**16


class Symbols:
    """The atoms of one trace or schedule, their values in the present call, and the guards so far.

    Once two Sizes are found equal, an atom is replaced so that they are the `same` from then on.
    """

    def __init__(self) -> None:
        self.atoms: list[Given | Quotient] = []
        self.values: list[int] = []
        self.replaced: dict[int, Polynomial] = {}
        #: Whether any Size has been turned into an int.
        self.has_pinned = False
        self._guards: dict[Guard, None] = {}
        self._signs: dict[Polynomial, bool] = {}
        self._typical: list[int] = []
        self._replaces = True

    @property
    def validity(self) -> Validity:
        kept: dict[object, Guard] = {}
        for guard in sorted(self._guards, key=lambda each: dict(each.polynomial).get((), 0)):
            varying = tuple(term for term in guard.polynomial if term[0])
            kept.setdefault(varying if guard.relation == ">=" else guard, guard)  # the strongest
        return Validity(tuple(self.atoms), tuple(kept.values()))

    def at(self, shapes: Sequence[Any]) -> "Symbols":
        """A copy for further work on a call that passes the guards. It replaces no more atoms."""
        made = Symbols()
        made.atoms, made.values = list(self.atoms), values_of(self.atoms, shapes)
        made.replaced, made._guards, made._replaces = self.replaced, dict(self._guards), False
        return made

    def shape_of(self, source: int, shape: Shape) -> Shape:
        return tuple(self.size(self._atom(Given(source, k), n)) for k, n in enumerate(shape))

    def size(self, polynomial: Polynomial) -> Any:
        """A Size, or an int if the polynomial is constant."""
        polynomial = self.simplified(polynomial)
        if polynomial and polynomial[-1][0]:
            return Size(self, polynomial)
        return evaluated(polynomial, ())

    def _atom(self, atom: Given | Quotient, value: int) -> Polynomial:
        if atom not in self.atoms:
            self.atoms.append(atom)
            self.values.append(value)
        return (((self.atoms.index(atom),), 1),)

    def simplified(self, polynomial: Polynomial) -> Polynomial:
        """The polynomial without the atoms that have been replaced."""
        while self.replaced and any(k in self.replaced for atoms, _ in polynomial for k in atoms):
            terms = []
            for atoms, factor in polynomial:
                term = constant(factor)
                for atom in atoms:
                    term = product_of(term, self.replaced.get(atom, (((atom,), 1),)))
                terms.append(term)
            polynomial = sum_of(*terms)
        return polynomial

    def floor_divided(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        quotient, rest = long_division(dividend, divisor)
        if not divisor[-1][0]:  # the constant term can be divided now
            whole = constant(dict(rest).get((), 0) // divisor[0][1])
            quotient, rest = (
                sum_of(quotient, whole),
                sum_of(rest, negated(product_of(whole, divisor))),
            )
            if not (rest and rest[-1][0]):
                return quotient
        if not rest:
            return quotient
        below = evaluated(divisor, self.values)
        value = below and evaluated(rest, self.values) // below
        return sum_of(quotient, self._atom(Quotient(rest, divisor), value))

    def cannot_be_negative(self, polynomial: Polynomial) -> bool:
        quotients = (self.atoms[k] for atoms, _ in polynomial for k in atoms)
        return all(factor > 0 for _, factor in polynomial) and all(
            all(map(self.cannot_be_negative, each)) for each in quotients if type(each) is Quotient
        )

    def is_negative(self, polynomial: Polynomial) -> bool:
        """Whether a polynomial is below 0 in this call. The answer becomes a guard."""
        if (answer := self._signs.get(polynomial)) is not None:
            return answer
        self._signs[polynomial] = is_negative = evaluated(polynomial, self.values) < 0
        known = sum_of(negated(polynomial), constant(-1)) if is_negative else polynomial
        if not self.cannot_be_negative(known):
            self._guards[Guard(known, ">=")] = None
        return is_negative

    def is_zero(self, polynomial: Polynomial) -> bool:
        """Whether a polynomial is 0 in this call. The answer becomes a guard."""
        is_zero = not evaluated(polynomial, self.values)
        if polynomial and polynomial[-1][0]:
            self._guards[Guard(polynomial, "==" if is_zero else "!=")] = None
            if is_zero and self._replaces:
                self._solve(polynomial)
        return is_zero

    def _solve(self, zero: Polynomial) -> None:
        """Replace an atom by what the equation says it is: if possible, a later array's size."""
        common = math.gcd(*(factor for _, factor in zero))
        zero = tuple((atoms, factor // common) for atoms, factor in zero)
        every = [atom for atoms, _ in zero for atom in atoms]
        lone = {k[0]: n for k, n in zero if len(k) == abs(n) == every.count(k[0] if k else -1) == 1}
        if lone:
            atom = max(lone, key=lambda k: (type(self.atoms[k]) is Given, k))
            others = tuple(term for term in zero if term[0] != (atom,))
            self.replaced[atom] = negated(others) if lone[atom] > 0 else others

    def pin(self, polynomial: Polynomial) -> None:
        """Guard that each of a polynomial's atoms keeps its present value."""
        for atom in {atom for atoms, _ in polynomial for atom in atoms}:
            self.is_zero(self.simplified(sum_of((((atom,), 1),), constant(-self.values[atom]))))

    def pin_all(self) -> None:
        self.has_pinned = True
        self.pin(((tuple(range(len(self.atoms))), 1),))

    def pin_shapes(self, given: Sequence[Any]) -> None:
        """Guard that each of a call's arrays keeps its shape."""
        for source, shape in enumerate(given):
            if type(shape) is tuple:
                self.shape_of(source, shape)
        self.pin_all()

    def typical(self, polynomial: Polynomial) -> int:
        """A polynomial's value if every array's size were a typical, large one."""
        values = self._typical
        for atom in self.atoms[len(values) :]:
            parts = [evaluated(each, values) for each in atom if isinstance(each, tuple)]
            values.append(max(parts[0] // (parts[1] or 1), 2) if parts else _TYPICAL)
        return evaluated(polynomial, values)

    def resized(self, shapes: Sequence[Any], atom: int, value: int) -> list[Any]:
        """The shapes with another value for one size, and for those that are known to follow it."""
        made = [list(each) if type(each) is tuple else each for each in shapes]
        source, axis = chosen = self.atoms[atom]
        made[source][axis] = value  # type: ignore[index]
        for _ in range(3):  # a quotient of one size may give another
            values = values_of(self.atoms, made)
            for k, own in enumerate(self.atoms):
                if type(own) is Given and own != chosen and k in self.replaced:
                    size = evaluated(self.simplified(self.replaced[k]), values)
                    made[own.source][own.axis] = max(size, 0)
        return [tuple(new) if type(old) is tuple else old for new, old in zip(made, shapes)]  # noqa: B905

    def free(self) -> Iterator[tuple[int, Given]]:
        """The sizes that follow from no other, with their numbers."""
        for number, atom in enumerate(self.atoms):
            others = {k for atoms, _ in self.simplified((((number,), 1),)) for k in atoms}
            if type(atom) is Given and any(number in self._behind(k) for k in others):
                yield number, atom

    def _behind(self, atom: int) -> set[int]:
        parts = [each for each in self.atoms[atom] if isinstance(each, tuple)]
        return {atom}.union(*(self._behind(k) for part in parts for own, _ in part for k in own))
