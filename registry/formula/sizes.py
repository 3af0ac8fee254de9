"""Sizes as symbols, so that one trace and one schedule serve arrays of many shapes.

A `Size` is a polynomial in the sizes of a call's arrays, and acts as the int that it is in the
present call. Whatever is learned from that value is recorded as a *guard*, which a later call must
pass to reuse the work. So code that is written for ints stays right on Sizes. To be general as
well, it must not ask what it need not know: `same`, `is_unit` and `weight` record nothing.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from registry.core.dtypes import Shape
from registry.core.errors import ArgumentError
from registry.core.nested import filler

#: A sum of terms in order. Each is a product of atoms, which are given by number, and a factor.
Polynomial: TypeAlias = tuple[tuple[Shape, int], ...]

#: What every array's size counts as where a choice must not depend on it.
_TYPICAL = 2**16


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
def _sum(*parts: Polynomial) -> Polynomial:
    factors: dict[Shape, int] = {}
    for part in parts:
        for atoms, factor in part:
            factors[atoms] = factors.get(atoms, 0) + factor
    return tuple(sorted(each for each in factors.items() if each[1]))


@lru_cache(4096)
def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    return _sum(tuple((tuple(sorted(x + y)), m * n) for x, m in a for y, n in b))


def _constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


@lru_cache(4096)
def _negated(polynomial: Polynomial) -> Polynomial:
    return tuple((atoms, -factor) for atoms, factor in polynomial)


@lru_cache(1024)
def _long_division(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient and a remainder that has no multiple of the divisor's leading term."""

    def degree(term: tuple[Shape, int]) -> Any:
        return len(term[0]), term[0][::-1]

    leading, scale = max(divisor, key=degree)
    quotient, remainder = [], []
    while dividend:
        atoms, factor = term = max(dividend, key=degree)
        if factor % scale or any(atoms.count(k) < leading.count(k) for k in leading):
            remainder.append(term)
            dividend = _sum(dividend, ((atoms, -factor),))
            continue
        rest = list(atoms)
        for atom in leading:
            rest.remove(atom)
        quotient.append(part := (tuple(rest), factor // scale))
        dividend = _sum(dividend, _negated(_product((part,), divisor)))
    return _sum(tuple(quotient)), _sum(tuple(remainder))


class Validity(NamedTuple):
    """The calls that some work on Sizes holds for."""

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
    values: list[int] = []
    for atom in atoms:
        if type(atom) is Given:
            values.append(shapes[atom.source][atom.axis])
        else:
            dividend, divisor = (evaluated(each, values) for each in atom)  # type: ignore[arg-type]
            values.append(divisor and dividend // divisor)
    return values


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
                term = _constant(factor)
                for atom in atoms:
                    term = _product(term, self.replaced.get(atom, (((atom,), 1),)))
                terms.append(term)
            polynomial = _sum(*terms)
        return polynomial

    def floor_divided(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        quotient, rest = _long_division(dividend, divisor)
        if not divisor[-1][0]:  # the constant term can be divided now
            whole = _constant(dict(rest).get((), 0) // divisor[0][1])
            quotient, rest = _sum(quotient, whole), _sum(rest, _negated(_product(whole, divisor)))
            if not (rest and rest[-1][0]):
                return quotient
        if not rest:
            return quotient
        below = evaluated(divisor, self.values)
        value = below and evaluated(rest, self.values) // below
        return _sum(quotient, self._atom(Quotient(rest, divisor), value))

    def cannot_be_negative(self, polynomial: Polynomial) -> bool:
        quotients = (self.atoms[k] for atoms, _ in polynomial for k in atoms)
        return all(factor > 0 for _, factor in polynomial) and all(
            all(map(self.cannot_be_negative, each)) for each in quotients if type(each) is Quotient
        )

    def is_negative(self, polynomial: Polynomial) -> bool:
        if (answer := self._signs.get(polynomial)) is not None:
            return answer
        self._signs[polynomial] = is_negative = evaluated(polynomial, self.values) < 0
        known = _sum(_negated(polynomial), _constant(-1)) if is_negative else polynomial
        if not self.cannot_be_negative(known):
            self._guards[Guard(known, ">=")] = None
        return is_negative

    def is_zero(self, polynomial: Polynomial) -> bool:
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
            self.replaced[atom] = _negated(others) if lone[atom] > 0 else others

    def pin(self, polynomial: Polynomial) -> None:
        """Guard that each of its atoms keeps its value."""
        for atom in {atom for atoms, _ in polynomial for atom in atoms}:
            self.is_zero(self.simplified(_sum((((atom,), 1),), _constant(-self.values[atom]))))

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


class Size:
    """An int that follows from the sizes of a call's arrays."""

    __slots__ = ("_age", "_polynomial", "symbols")

    def __init__(self, symbols: Symbols, polynomial: Polynomial) -> None:
        self.symbols, self._polynomial, self._age = symbols, polynomial, len(symbols.replaced)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    @property
    def polynomial(self) -> Polynomial:
        if self._age != len(self.symbols.replaced):
            self._polynomial = self.symbols.simplified(self._polynomial)
            self._age = len(self.symbols.replaced)
        return self._polynomial

    def __repr__(self) -> str:
        return f"Size{self.polynomial}"

    def __hash__(self) -> int:
        return hash(present(self))

    def __index__(self) -> int:
        """The present value, which is then the only one that the work holds for."""
        self.symbols.has_pinned |= literal(self) is None
        self.symbols.is_zero(_difference(self, value := present(self)))
        return int(value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def __bool__(self) -> bool:
        return not self.symbols.is_zero(self.polynomial)

    def __neg__(self) -> Any:
        return self.symbols.size(_negated(self.polynomial))

    def __abs__(self) -> Any:
        return -self if self < 0 else self  # type: ignore[operator]


def polynomial_of(number: Any) -> Polynomial:
    return number.polynomial if type(number) is Size else _constant(int(number))


def _difference(a: Any, b: Any) -> Polynomial:
    return _sum(polynomial_of(a), _negated(polynomial_of(b)))


def _floor_divided(symbols: Symbols, a: Any, b: Any) -> Any:
    if not polynomial_of(b):
        raise ZeroDivisionError("integer division or modulo by zero")
    return symbols.size(symbols.floor_divided(polynomial_of(a), polynomial_of(b)))


def _equal(symbols: Symbols, a: Any, b: Any) -> bool:
    is_equal = symbols.is_zero(_difference(a, b))
    if is_equal and (is_unit(a) or is_unit(b)):  # it may be broadcast, so `is_unit` must know
        symbols.pin(_difference(a, b))
    return is_equal


#: Each takes the Symbols and two ints or Sizes. Any other operator needs the present value.
_OPERATORS: dict[str, Callable[[Symbols, Any, Any], Any] | None] = {
    "add": lambda own, a, b: own.size(_sum(polynomial_of(a), polynomial_of(b))),
    "sub": lambda own, a, b: own.size(_difference(a, b)),
    "mul": lambda own, a, b: own.size(_product(polynomial_of(a), polynomial_of(b))),
    "floordiv": _floor_divided,
    "mod": lambda own, a, b: a - b * (a // b),
    "eq": _equal,
    "ne": lambda own, a, b: not _equal(own, a, b),
    "lt": lambda own, a, b: own.is_negative(_difference(a, b)),
    "gt": lambda own, a, b: own.is_negative(_difference(b, a)),
    "le": lambda own, a, b: not own.is_negative(_difference(b, a)),
    "ge": lambda own, a, b: not own.is_negative(_difference(a, b)),
    **dict.fromkeys(["truediv", "pow", "lshift", "rshift", "and", "or", "xor"]),
}


def _settled(number: Any) -> Any:
    return int(number) if type(number) is Size else number


def _method(name: str, order: int) -> Callable[[Size, Any], Any]:
    symbolic, usual = _OPERATORS[name], getattr(operator, f"__{name}__")

    def method(self: Size, other: Any) -> Any:
        if symbolic and isinstance(other, int | np.integer):
            return symbolic(self.symbols, *(self, other)[::order])
        if isinstance(other, int | float | np.generic):
            return usual(*(int(self), _settled(other))[::order])
        return NotImplemented

    return method


for _name in _OPERATORS:
    setattr(Size, f"__{_name}__", _method(_name, 1))
    if hasattr(int, f"__r{_name}__"):
        setattr(Size, f"__r{_name}__", _method(_name, -1))


def present(size: Any) -> Any:
    """A size's value in this call, with no guard. Nothing that lasts may depend on it."""
    return evaluated(size.polynomial, size.symbols.values) if type(size) is Size else size


def literal(size: Any) -> Any:
    """A size's value if it is the same in every call, and otherwise None."""
    if type(size) is not Size:
        return size
    return None if any(atoms for atoms, _ in size.polynomial) else present(size)


def is_unit(size: Any) -> bool:
    """Whether a size is 1 in every call. An axis is broadcast only from such a size."""
    return bool((size if type(size) is int else literal(size)) == 1)


def is_surely_positive(size: Any) -> bool:
    """Whether a size is above 0 in every call."""
    if type(size) is not Size:
        return bool(size > 0)
    return size.symbols.cannot_be_negative(_difference(size, 1))


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or tuples that hold some, are equal in every call."""
    if isinstance(a, tuple):
        return isinstance(b, tuple) and len(a) == len(b) and all(map(same, a, b))
    if Size in (type(a), type(b)):
        return isinstance(a, int) and isinstance(b, int) and not _difference(a, b)
    return bool(a == b)


def require(condition: Any) -> None:
    """Take a comparison that holds in this call, and was made for the guard that it leaves."""
    if not condition:
        raise ValueError("the sizes do not fit together")


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As NumPy's. Sizes that are equal are taken to stay so, even if they are 1."""
    if len(distinct := {id(each): each for each in shapes if each}) < 2:
        return next(iter(distinct.values()), ())
    made = []
    for sizes in zip_longest(*(each[::-1] for each in shapes), fillvalue=1):
        longer = [size for size in sizes if not is_unit(size)] or [1]
        common = max(longer, key=lambda size: present(size) != 1)
        for size in longer:
            if not (size == common if present(size) == present(common) else size == 1):
                listed = " and ".join(sorted({str(with_sizes(present, k)) for k in shapes if k}))
                raise ArgumentError(f"the shapes {listed} do not broadcast")
        made.append(common)
    return tuple(made[::-1])


def exact_quotient(a: Any, b: Any) -> Any:
    """`a / b` if that is whole in every call, and otherwise None."""
    if Size not in (type(a), type(b)):
        return None if not b or a % b else a // b
    if not polynomial_of(b):
        return None
    quotient, rest = _long_division(polynomial_of(a), polynomial_of(b))
    return None if rest else (a if type(a) is Size else b).symbols.size(quotient)


def weight(*sizes: Any) -> int:
    """The product of some sizes in a typical call, for choices that must be the same in all."""
    return math.prod(k.symbols.typical(k.polynomial) if type(k) is Size else k for k in sizes)


def with_sizes(function: Callable[[Size], Any], given: Any) -> Any:
    """Nested tuples, with a function applied to each Size in them."""
    if type(given) is Size:
        return function(given)
    if isinstance(given, tuple):
        return tuple.__new__(type(given), [with_sizes(function, each) for each in given])
    return given


def evaluator(given: Any) -> Callable[[Sequence[int]], Any]:
    """A function from the atoms' values to these nested tuples, with an int for each Size."""
    polynomials: dict[Polynomial, int] = {}
    make = filler(given, Size, lambda k: polynomials.setdefault(k.polynomial, len(polynomials)))
    return lambda values: make([evaluated(each, values) for each in polynomials])
