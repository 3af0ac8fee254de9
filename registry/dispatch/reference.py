"""What an op declares for `registry.check`: a NumPy function, and how to draw sample calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import (
    Array,
    DType,
    NumPyType,
    Shape,
    is_complex,
    is_float,
    numpy_type,
    part_of,
)

#: For a scalar that has no default.
NUMBERS_BY_TYPE: dict[Any, Any] = {bool: False, int: 2, float: 1.5, complex: 1.5 - 0.5j}
#: Where random floats lie. The later ranges are inside the domains of more functions.
SPANS = ("anywhere", "above 0", "between 0 and 1")


@dataclass
class Draw:
    """The random choices of one case of `registry.check`, from which an op makes a call."""

    rng: "np.random.Generator"  # quoted, since importing np.random takes milliseconds
    dtype: DType
    length: int  # of the axis under test
    turn: int  # counts the cases of that length, to take each axis or option in its turn
    special: bool  # with NaN, infinities, zeros and ones
    image: bool  # the first array should be 4-d
    scalars: dict[str, float] = field(default_factory=dict)  # to use instead of the usual values
    span: str = SPANS[0]
    broadcasts: bool = False  # any array may be narrower than the result, and most are

    def array(self, shape: Shape, dtype: Any = None) -> Array:
        """A random array. Its mean is not zero, so that a long sum shows a narrow accumulator."""
        kind, rng = numpy_type(dtype or self.dtype), self.rng
        if is_complex(kind):
            made = np.empty(shape, kind)
            made.real, made.imag = (self.array(shape, part_of(kind)) for _ in range(2))
            return made
        if not is_float(kind):
            low, high = {"b": (0, 2), "u": (0, 256)}.get(kind.kind, (-100, 101))
            return np.asarray(rng.integers(low, high, shape)).astype(kind)
        values = np.asarray(rng.standard_normal(shape) * 2 + 0.5)
        if self.span != "anywhere":
            values = np.abs(values) + 0.01
            values = np.asarray(values if self.span == "above 0" else values % 0.96 + 0.01)
        if self.special and values.size:  # few enough to leave some rows of a reduction clean
            rate = min(0.25, 0.5 / self.length) if self.turn % 2 and self.length else 0.25
            extremes = rng.choice([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1], shape)
            values = np.where(rng.random(shape) < rate, extremes, values)
            if rng.random() < 0.5:  # a loop's tail is short, and chance would seldom reach it
                values.flat[-1] = self.pick(np.nan, np.nan, np.inf, -np.inf)
        return values.astype(kind)

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def small(self) -> int:
        return int(self.rng.integers(1, 4 if self.length > 300 else 8))

    def shape(self, rank: int = 0) -> Shape:
        """A random shape, in which one axis has the length under test."""
        if self.image or rank == 4:
            sizes = [int(self.rng.integers(1, 3)), self.small(), self.small(), self.small()]
            sizes[self.pick(1, 3)] = self.length
            return tuple(sizes)
        return (*(self.small() for _ in range((rank or self.pick(1, 1, 2, 3)) - 1)), self.length)

    def image_shape(self, least: int) -> Shape:
        """An (N, C, H, W) with at least this height and width. Only the batch may be empty."""
        n, c, h, w = self.shape(4)
        return n if self.length else 0, max(c, 1), max(h, least), max(w, least)

    def axis(self, shape: Shape) -> int:
        """Any of a shape's axes, counted from either end."""
        return int(self.rng.integers(-len(shape), len(shape)))

    def along_axis(self) -> tuple[tuple[Array], dict[str, int]]:
        """The sample call of an op that takes one array and an `axis`."""
        return (self.array(shape := self.shape()),), {"axis": self.axis(shape)}


class Numerics(NamedTuple):
    """The steps of a computation that the checker must allow for."""

    makes_integers: bool = False
    has_steps: bool = False
    #: Whether it compares, steps or rounds a value. A small error before that can become a jump.
    jumps: bool = False
    #: The coarsest float type that it computes in, rounds to or returns.
    rounding: NumPyType = numpy_type("float64")


class Reference(NamedTuple):
    """A NumPy function that an op must agree with, and the calls to compare them on."""

    function: Callable[..., Any]
    #: Gives the positional and the keyword arguments of one call.
    draw: Callable[[Draw], tuple[tuple[Any, ...], dict[str, Any]]]
    #: How many cases of one length and kind it takes to reach every axis or variant.
    turns: int = 1
    #: The scalars that take any float. `draw` must pass on `Draw.scalars`.
    floats: Sequence[str] = ()
    #: From the arrays and the scalars of a call.
    numerics: Callable[[Sequence[Array], dict[str, Any]], Numerics] = lambda *call: Numerics()


def summed_to(terms: Array, shape: Shape) -> Any:
    """The sums over the axes that an array of this shape is broadcast along."""
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(k for k, size in enumerate(padded) if size == 1)).reshape(shape)
