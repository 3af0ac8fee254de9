"""Arithmetic on shapes."""

from itertools import zip_longest

from registry.core.dtypes import Shape
from registry.core.errors import ArgumentError


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that arrays of these shapes broadcast to."""
    made = []
    for sizes in zip_longest(*(each[::-1] for each in shapes), fillvalue=1):
        longer = {size for size in sizes if size != 1} or {1}
        if len(longer) > 1 or min(longer) < 0:
            raise ArgumentError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        made.append(longer.pop())
    return tuple(made[::-1])
