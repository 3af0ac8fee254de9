"""Sizes as symbols, so that one trace and one schedule serve arrays of many shapes.

A `Size` is a polynomial in the sizes of a call's arrays, and acts as the int that it is in the
present call. Whatever is learned from that value is recorded as a *guard*, which a later call must
pass to reuse the work. So code that is written for ints stays right on Sizes. To be general as
well, it must not ask what it need not know: `same`, `is_unit` and `weight` record nothing.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.core.dtypes import Shape
from registry.core.errors import ArgumentError
from registry.core.nested import filler
from registry.formula.shapes.polynomials import (
    Polynomial,
    constant,
    evaluated,
    long_division,
    negated,
    product_of,
    sum_of,
)

if TYPE_CHECKING:
    from registry.formula.shapes.symbols import Symbols

#: An axis of up to this size may be a pixel's channels, which are worth computing one by one.
MOST_CHANNELS = 4


class Size:
    """An int that follows from the sizes of a call's arrays."""

    __slots__ = ("_age", "_polynomial", "symbols")

    def __init__(self, symbols: "Symbols", polynomial: Polynomial) -> None:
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
        return self.symbols.size(negated(self.polynomial))

    def __abs__(self) -> Any:
        return -self if self < 0 else self  # type: ignore[operator]


def polynomial_of(number: Any) -> Polynomial:
    return number.polynomial if type(number) is Size else constant(int(number))


def _difference(a: Any, b: Any) -> Polynomial:
    return sum_of(polynomial_of(a), negated(polynomial_of(b)))


def _floor_divided(symbols: "Symbols", a: Any, b: Any) -> Any:
    if not polynomial_of(b):
        raise ZeroDivisionError("integer division or modulo by zero")
    return symbols.size(symbols.floor_divided(polynomial_of(a), polynomial_of(b)))


def _equal(symbols: "Symbols", a: Any, b: Any) -> bool:
    is_equal = symbols.is_zero(_difference(a, b))
    if is_equal and (is_unit(a) or is_unit(b)):  # it may be broadcast, so `is_unit` must know
        symbols.pin(_difference(a, b))
    return is_equal


#: Each takes the Symbols and two ints or Sizes. Any other operator needs the present value.
_OPERATORS: dict[str, Callable[["Symbols", Any, Any], Any] | None] = {
    "add": lambda own, a, b: own.size(sum_of(polynomial_of(a), polynomial_of(b))),
    "sub": lambda own, a, b: own.size(_difference(a, b)),
    "mul": lambda own, a, b: own.size(product_of(polynomial_of(a), polynomial_of(b))),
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
    """Raise unless a comparison of sizes holds. It is made for the guard that it leaves."""
    if not condition:
        raise ValueError("the sizes do not fit together")


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that some broadcast to. Sizes that are equal are taken to stay so, even at 1."""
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
    quotient, rest = long_division(polynomial_of(a), polynomial_of(b))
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
