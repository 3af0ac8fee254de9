"""Checks on a call's arguments. Each runs before anything is written."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from registry.codegen.formula import is_option
from registry.core.dtypes import Array, NumPyType, is_float
from registry.core.errors import ArgumentError, OutputTypeError, SignatureError
from registry.core.keys import Place
from registry.tensor.intake import as_array, as_output

Shape = tuple[int, ...]


def match(name: str, signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise SignatureError(f"{name}: {error}; its parameters are {names}") from None
    bound.apply_defaults()
    return bound.arguments


def check_place(place: Place, stream: object) -> None:
    if place != Place.cpu:
        raise ArgumentError(
            f"this is a {place} kernel, but the arrays are on the CPU; look up place='cpu'"
        )
    if stream is not None:
        raise ArgumentError("stream= is for CUDA arrays, and these are on the CPU; leave it out")


def as_operand(value: Any, name: str) -> Any:
    """An array, or a Python number, which takes on the dtype of the arrays."""
    return value if type(value) in (int, float) else as_array(value, name)


def as_scalar(value: Any, parameter: inspect.Parameter) -> Any:
    """A Python number, or an option."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = float(value) if is_float(value.dtype) else value.item()
    if isinstance(parameter.default, bool) and type(value) is int and value in (0, 1):
        return bool(value)
    if is_option(value):
        return value
    for number in (int, float):
        if isinstance(value, number):
            return number(value)
    raise SignatureError(
        f"{parameter.name} must be one real number or an option, not {type(value).__name__}; "
        "an array goes in a positional parameter"
    )


def broadcast(named: Sequence[tuple[str, Shape]]) -> Shape:
    shapes = [shape for _, shape in named]
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    extents = [set(axis) - {1} or {1} for axis in zip(*padded, strict=True)]
    if any(len(axis) > 1 for axis in extents):
        given = ", ".join(f"{name} {shape}" for name, shape in named)
        raise ArgumentError(
            f"the shapes do not broadcast: {given}; from the right, sizes must agree or be 1"
        )
    return tuple(axis.pop() for axis in extents)


def outputs(out: Any, shapes: Sequence[Shape | None], dtypes: Sequence[NumPyType]) -> list[Any]:
    """An array for each output that `out` gives. A shape of None is the caller's to vouch for."""
    count = len(dtypes)
    given = list(out) if isinstance(out, tuple) else [None] * count if out is None else [out]
    if len(given) != count:
        raise OutputTypeError(f"out must be a tuple of {count} arrays, or None for any of them")
    for k, (value, shape, dtype) in enumerate(zip(given, shapes, dtypes, strict=True)):
        if value is None or (value is ... and None in shapes):
            continue
        name = "out" if count == 1 else f"out[{k}]"
        array = given[k] = as_output(value, name)
        if array.dtype != dtype:
            raise OutputTypeError(f"{name} has dtype {array.dtype}, but the result is {dtype}")
        if shape is not None and array.shape != shape:
            raise ArgumentError(f"{name} has shape {array.shape}, but the result has shape {shape}")
        if any(isinstance(other, np.ndarray) and overlap(array, other) for other in given[:k]):
            raise ArgumentError(f"{name} overlaps another output; give each its own memory")
    return given


def as_given(result: Any, out: Any) -> Any:
    """The result, with the caller's own objects in place of the views that were made of them."""
    if out is None:
        return result
    given = out if isinstance(out, tuple) else (out,)
    if not isinstance(result, tuple):
        return result if given[0] is None else given[0]
    return tuple(made if own is None else own for made, own in zip(result, given, strict=True))


def overlap(a: Array, b: Array) -> bool:
    return np.may_share_memory(a, b, max_work=1000)  # type: ignore[arg-type]


def same_elements(a: Array, out: Array) -> bool:
    """Whether each element of `out` lies exactly on the element of `a` that it is computed from."""
    steps = zip(np.broadcast_to(a, out.shape).strides, out.strides, out.shape, strict=True)
    same_start = a.ctypes.data == out.ctypes.data and a.itemsize == out.itemsize
    return same_start and all(own == other or extent == 1 for own, other, extent in steps)
