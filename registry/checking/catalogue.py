"""The cases of one key: how each is named, and the arguments that it stands for."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from registry.checking import scalars
from registry.core.dtypes import DType
from registry.core.errors import ArgumentError
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch.reference import SPANS, Draw, Reference

#: Below, at and above each vector width and its unrolled multiples; the last two use threads.
_LENGTHS = (
    0,
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    31,
    32,
    33,
    63,
    64,
    65,
    127,
    129,
    257,
    1031,
    8209,
)
_IMAGE_LENGTHS = (0, 1, 7, 8, 9, 16, 17, 35)
#: Each with how many of the ways it takes.
_GRADIENT_LENGTHS = {0: 2, 1: 2, 3: 2, 8: 2, 17: 2, 33: 5, 65: 2, 1031: 5, 8209: 2}
#: Whole vectors and a tail, on every ISA.
USUAL_LENGTH = 33
_SCALAR_SPANS = SPANS[0], SPANS[-1]
_WAYS = {
    "end": "each array ends at a guard page",
    "start": "each array starts at a guard page",
    "strided": "the arrays are transposed, reversed and have gaps",
    "overlap": "the output is an input",
    "special": "the inputs hold NaN, infinities and zeros",
}
_GRADIENT = "grad-"
_KINDS = {
    **_WAYS,
    "scalars": "float scalars leave their usual values, unless the op's `sample` sets them",
    **{_GRADIENT + way: text for way, text in _WAYS.items()},
}


class Case(NamedTuple):
    key: Key
    kind: str
    length: int
    turn: int

    def __str__(self) -> str:
        key = self.key
        parts = key.place, key.dtype, key.layout, key.isa or "", self.kind, self.length, self.turn
        return ":".join(map(str, parts))

    @classmethod
    def parse(cls, op: str, text: str) -> "Case":
        try:
            place, dtype, layout, isa, kind, length, turn = text.split(":")
            if kind in _KINDS and int(length) in (*_LENGTHS, *_IMAGE_LENGTHS) and int(turn) >= 0:
                key = Key(op, Place(place), DType(dtype), Layout(layout), Isa(isa) if isa else None)
                return cls(key, kind, int(length), int(turn))
        except (ValueError, AttributeError):
            pass
        raise ArgumentError(f"{text!r} is not a case; copy one from a failure's replay line")

    @property
    def is_gradient(self) -> bool:
        return self.kind.startswith(_GRADIENT)

    @property
    def way(self) -> str:
        """How the arrays are placed and filled."""
        return self.kind.removeprefix(_GRADIENT)

    @property
    def description(self) -> str:
        return _KINDS[self.kind]

    def choices(self, reference: Reference) -> Draw:
        rng = np.random.default_rng([list(_KINDS).index(self.kind), self.length, self.turn])
        special, image = self.way == "special", self.key.layout != Layout.plain
        d = Draw(rng, self.key.dtype, self.length, self.turn, special, image)
        if self.kind == "scalars":
            number, span = divmod(self.turn // reference.turns, len(_SCALAR_SPANS))
            d.scalars, d.span = scalars.of_round(reference.floats, number), _SCALAR_SPANS[span]
        elif self.is_gradient:
            d.span, d.broadcasts = d.pick(SPANS[0], *SPANS), True
            d.scalars = d.pick({}, *(scalars.moderate(reference.floats, k) for k in range(2)))
        return d


def of_values(key: Key, reference: Reference) -> Iterator[Case]:
    """The cases that run the op itself."""
    if key.layout != Layout.plain:
        yield from (Case(key, "end", length, step) for step, length in enumerate(_IMAGE_LENGTHS))
        return
    for step, length in enumerate(_LENGTHS):
        for way in _WAYS:
            yield from _each_turn(key, way, length, step, reference.turns)
    count = scalars.rounds(reference.floats) * len(_SCALAR_SPANS) * reference.turns
    yield from (Case(key, "scalars", USUAL_LENGTH, turn) for turn in range(count))


def of_gradient(key: Key, reference: Reference) -> Iterator[Case]:
    """The cases that run a formula's `.grad`."""
    if key.layout != Layout.plain:
        yield Case(key, f"{_GRADIENT}end", 17, 0)
        return
    ways = itertools.cycle(_WAYS)
    for step, (length, count) in enumerate(_GRADIENT_LENGTHS.items()):
        for way in itertools.islice(ways, count):
            yield from _each_turn(key, _GRADIENT + way, length, step, reference.turns)


def _each_turn(key: Key, kind: str, length: int, step: int, turns: int) -> Iterator[Case]:
    return (Case(key, kind, length, step * turns + turn) for turn in range(turns))
