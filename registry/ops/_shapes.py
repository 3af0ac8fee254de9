"""What the shape rules share."""

from collections.abc import Collection
from operator import index
from typing import Any, TypeVar, cast

import numpy as np

from registry.core.dtypes import Array, Shape
from registry.core.errors import ArgumentError, SignatureError
from registry.core.tape import Taped, present
from registry.dispatch.traits import Call

Choice = TypeVar("Choice", bound=str)
#: Far above any real size.
MAX_EXTENT = 2**40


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


def as_int(value: Any, name: str, least: int | None = 0) -> int:
    try:
        number: int = value if type(value) is Taped and value.__class__ is int else index(value)
    except TypeError:
        raise SignatureError(f"{name} must hold ints, not {value!r:.40}") from None
    if least is not None and number < least:
        raise ArgumentError(f"{name} must be at least {least}, not {number}")
    if abs(number) > MAX_EXTENT:
        raise ArgumentError(f"{name} is {number}, which is past the limit of {MAX_EXTENT}")
    return number


def rank_of(value: Any, name: str) -> int:
    try:
        return 0 if isinstance(value, (int, type)) else int(np.ndim(present(value)))
    except ValueError:
        raise ArgumentError(f"{name} has rows of different lengths: {value!r:.60}") from None


def as_ints(value: Any, name: str, least: int | None = 0) -> tuple[int, ...]:
    """Check one int or a sequence of them, and return a tuple."""
    if isinstance(value, (list, tuple, range)) or rank_of(value, name) > 0:
        return tuple([as_int(each, name, least) for each in value])
    return (as_int(value, name, least),)


def as_axis_of(shape: Shape, axis: Any) -> int:
    if not -len(shape) <= (number := as_axis(axis)) < len(shape):
        raise ArgumentError(f"axis {axis} is out of range for x of shape {shape}")
    return number % len(shape)


def as_axes(shape: Shape, axes: Any, name: str) -> tuple[int, ...]:
    chosen = tuple(as_axis_of(shape, axis) for axis in as_ints(axes, name, None))
    if len(set(chosen)) < len(chosen):
        raise ArgumentError(f"{name} is {axes}, which names an axis twice")
    return chosen


def spares_axis(call: Call, axis: int) -> bool:
    """Whether a call that works along its parameter `axis` leaves this axis alone."""
    along = call.args["axis"]
    return along is not None and axis not in as_axes(call.inputs[0].shape, along, "axis")


def as_choice(value: Any, name: str, choices: Collection[Choice]) -> Choice:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r:.40}")
    return cast(Choice, str(value))


def viewed_as(array: Array, shape: Shape) -> Array | None:
    """A view of the array in this shape, or None if that would need a copy."""
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return None
