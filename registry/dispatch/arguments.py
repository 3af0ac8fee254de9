"""Checks on a call's arguments. Each runs before anything is written."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from registry.backends.device_views import start_of
from registry.core import meaning
from registry.core.dtypes import Array, NumPyType, Shape, is_float
from registry.core.errors import ArgumentError, OutputTypeError, SignatureError
from registry.core.tape import same
from registry.formula.formula import is_option
from registry.tensor.layout import LaidOutArray, as_laid, pieces
from registry.tensor.site import Site


def match(name: str, signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    """Each parameter's argument or default, by name. A misfit is a SignatureError."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise SignatureError(f"{name}: {error}; its parameters are {names}") from None
    bound.apply_defaults()
    return bound.arguments


def matcher(name: str, signature: inspect.Signature) -> Callable[[Any, Any], dict[str, Any]]:
    """A function that binds arguments to one signature, several times faster than `match`."""
    parameters = signature.parameters.values()
    defaults = {each.name: each.default for each in parameters}
    positional = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    required = {each.name for each in parameters if each.default is each.empty}
    named = {each.name for each in parameters if each.kind != each.POSITIONAL_ONLY}

    def quickly(args: Any, kwargs: Any) -> dict[str, Any]:
        given = dict(zip(positional, args, strict=False), **kwargs)
        is_whole = len(given) == len(args) + len(kwargs) and given.keys() >= required
        if is_whole and kwargs.keys() <= named:
            return defaults | given
        return match(name, signature, args, kwargs)

    return quickly


def as_scalar(value: Any, parameter: inspect.Parameter) -> Any:
    """Convert a scalar argument to a Python number, unless it is an option."""
    meaning.check_numbers(value, parameter.name)
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = float(value) if is_float(value.dtype) else value.item()
    if isinstance(parameter.default, bool) and type(value) is int and value in (0, 1):
        return bool(value)
    if is_option(value):
        return value
    number: Any
    for number in (int, float, complex):
        if isinstance(value, number):
            return number(value)
    raise SignatureError(
        f"{parameter.name} must be one number or an option, not {type(value).__name__}; "
        "an array goes in a positional parameter"
    )


def broadcast(named: Sequence[tuple[str, Shape]]) -> Shape:
    """The shape that some named shapes broadcast to. The error for a misfit names them."""
    shapes = [shape for _, shape in named]
    if all(same(shapes[0], each) for each in shapes[1:]):
        return shapes[0]
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    made = []
    for common, *others in zip(*padded, strict=True):
        for size in others:  # in this order, so that sizes on a tape take few branches
            if same(common, 1):
                common = size
            elif not (same(size, 1) or size == common or size == 1):
                if common != 1:
                    given = ", ".join(f"{name} {shape}" for name, shape in named)
                    raise ArgumentError(
                        f"the shapes do not broadcast: {given}; "
                        "from the right, sizes must agree or be 1"
                    )
                common = size
        made.append(common)
    return tuple(made)


def _checked_outputs(
    take: Callable[[Any, str], Any],
    out: Any,
    shapes: Sequence[Shape | None],
    dtypes: Sequence[NumPyType],
) -> list[Any]:
    count = len(dtypes)
    given = list(out) if isinstance(out, tuple) else [None] * count if out is None else [out]
    if len(given) != count:
        raise OutputTypeError(f"out must be a tuple of {count} arrays, or None for any of them")
    earlier: list[Array] = []
    for k, (value, shape, dtype) in enumerate(zip(given, shapes, dtypes, strict=True)):
        if value is None or (value is ... and None in shapes):
            continue
        name = "out" if count == 1 else f"out[{k}]"
        own = given[k] = take(value, name)
        if own.dtype != dtype:
            raise OutputTypeError(f"{name} has dtype {own.dtype}, but the result is {dtype}")
        if shape is not None and own.shape != shape:
            raise ArgumentError(f"{name} has shape {own.shape}, but the result has shape {shape}")
        laid = as_laid(own)
        parts = [laid.array] if laid.is_whole else [each for each, _ in pieces(laid, laid)]
        if any(overlaps_any(part, earlier) for part in parts):
            raise ArgumentError(f"{name} overlaps another output; give each its own memory")
        earlier += parts
    return given


def outputs(
    site: Site, out: Any, shapes: Sequence[Shape | None], dtypes: Sequence[NumPyType]
) -> list[Any]:
    """Check `out`, and return its arrays, with None for each to allocate. A None shape is any."""
    return _checked_outputs(site.output, out, shapes, dtypes)


def laid_outputs(
    site: Site, out: Any, shapes: Sequence[Shape], dtypes: Sequence[NumPyType]
) -> list[LaidOutArray | None]:
    return _checked_outputs(partial(site.laid, writes=True), out, shapes, dtypes)


def overlap(a: Array, b: Array) -> bool:
    return np.may_share_memory(a, b, max_work=1000)  # type: ignore[arg-type]


def overlaps_any(array: Any, others: Iterable[Any]) -> bool:
    """Whether an array may share memory with any of the others. Non-arrays never do."""
    arrays = [each for each in others if isinstance(each, np.ndarray)]
    return isinstance(array, np.ndarray) and any(overlap(array, each) for each in arrays)


def apart_from(site: Site, inputs: Iterable[Any], outputs: Sequence[Any]) -> list[Any]:
    """The inputs, with a copy of each that an early launch could overwrite for a later one."""
    return [site.copy_of(each) if overlaps_any(each, outputs) else each for each in inputs]


def same_elements(a: Array, out: Array) -> bool:
    """Whether each element of `out` lies exactly on the element of `a` that it is computed from."""
    steps = zip(
        np.broadcast_to(a, out.shape, subok=True).strides, out.strides, out.shape, strict=True
    )
    same_start = start_of(a) == start_of(out) and a.itemsize == out.itemsize
    return same_start and all(own == other or extent == 1 for own, other, extent in steps)
