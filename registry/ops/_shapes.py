"""What the shape rules share."""

from operator import index
from typing import Any

import numpy as np

from registry.core.dtypes import Shape
from registry.core.errors import ArgumentError, SignatureError


def as_axis(axis: Any) -> int:
    try:
        return index(axis)
    except TypeError:
        raise SignatureError(f"axis must be an int, not {axis!r}") from None


def check_dout(dout: Shape, shape: Shape) -> None:
    if dout != shape:
        raise ArgumentError(f"dout has shape {dout}, but the op's output has shape {shape}")


def as_flag(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.integer | np.bool) or value not in (0, 1):
        raise SignatureError(f"{name} must be True or False, not {value!r:.40}")
    return bool(value)
