"""Polynomials in the sizes of a call's arrays, and the guards on them that a call must pass."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from registry.core.dtypes import Shape

#: A sum of terms in order. Each is a product of atoms, which are given by number, and a factor.
Polynomial: TypeAlias = tuple[tuple[Shape, int], ...]


class Given(NamedTuple):
    """An atom: the size of an axis of a parameter, or of a captured array after the last one."""

    source: int
    axis: int


class Quotient(NamedTuple):
    """An atom: `dividend // divisor`, or 0 if the divisor is. Both are made of earlier atoms."""

    dividend: Polynomial
    divisor: Polynomial


class Guard(NamedTuple):
    """How a polynomial compares with 0. The relation is `==`, `!=` or `>=`."""

    polynomial: Polynomial
    relation: str


_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


def evaluated(polynomial: Polynomial, values: Sequence[int]) -> int:
    total = 0
    for atoms, term in polynomial:
        for atom in atoms:
            term *= values[atom]
        total += term
    return total


@lru_cache(4096)
def sum_of(*parts: Polynomial) -> Polynomial:
    factors: dict[Shape, int] = {}
    for part in parts:
        for atoms, factor in part:
            factors[atoms] = factors.get(atoms, 0) + factor
    return tuple(sorted(each for each in factors.items() if each[1]))


@lru_cache(4096)
def product_of(a: Polynomial, b: Polynomial) -> Polynomial:
    return sum_of(tuple((tuple(sorted(x + y)), m * n) for x, m in a for y, n in b))


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


@lru_cache(4096)
def negated(polynomial: Polynomial) -> Polynomial:
    return tuple((atoms, -factor) for atoms, factor in polynomial)


@lru_cache(1024)
def long_division(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Divide, and return the quotient and a remainder with no multiple of the leading term."""

    def degree(term: tuple[Shape, int]) -> Any:
        return len(term[0]), term[0][::-1]

    leading, scale = max(divisor, key=degree)
    quotient, remainder = [], []
    while dividend:
        atoms, factor = term = max(dividend, key=degree)
        if factor % scale or any(atoms.count(k) < leading.count(k) for k in leading):
            remainder.append(term)
            dividend = sum_of(dividend, ((atoms, -factor),))
            continue
        rest = list(atoms)
        for atom in leading:
            rest.remove(atom)
        quotient.append(part := (tuple(rest), factor // scale))
        dividend = sum_of(dividend, negated(product_of((part,), divisor)))
    return sum_of(tuple(quotient)), sum_of(tuple(remainder))


class Validity(NamedTuple):
    """The atoms and guards of some work on Sizes, which say what calls it holds for."""

    atoms: tuple[Given | Quotient, ...]
    guards: tuple[Guard, ...]

    def values_at(self, shapes: Sequence[Any]) -> list[int] | None:
        """The atoms' values, for the shape of each source. None if a guard fails."""
        values = values_of(self.atoms, shapes)
        for polynomial, relation in self.guards:
            if not _RELATIONS[relation](evaluated(polynomial, values), 0):
                return None
        return values


def values_of(atoms: Sequence[Given | Quotient], shapes: Sequence[Any]) -> list[int]:
    """The value of each atom, given the shape of each array."""
    values: list[int] = []
    for atom in atoms:
        if type(atom) is Given:
            values.append(shapes[atom.source][atom.axis])
        else:
            dividend, divisor = (evaluated(each, values) for each in atom)  # type: ignore[arg-type]
            values.append(divisor and dividend // divisor)
    return values
