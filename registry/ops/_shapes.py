"""What the shape rules share."""

from operator import index
from typing import Any

from registry.core.errors import ArgumentError, SignatureError
from registry.dispatch.arguments import Shape


def as_axis(axis: Any) -> int:
    try:
        return index(axis)
    except TypeError:
        raise SignatureError(f"axis must be an int, not {axis!r}") from None


def check_dout(dout: Shape, shape: Shape) -> None:
    if dout != shape:
        raise ArgumentError(f"dout has shape {dout}, but the op's output has shape {shape}")
