"""The derivative of each of an array formula's own operations. See recorder/primitives.py."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from registry.formula.recorder.primitives import (
    Scan,
    broadcast,
    filled,
    pasted,
    positions,
    preceding,
    product,
    reduced,
    reshaped,
    scanned,
    scattered,
    summed_to,
    view,
    written,
)
from registry.formula.recorder.values import Value
from registry.formula.shapes.index_maps import IndexMap, along, region_map
from registry.formula.shapes.sizes import is_unit, literal


def _view(g: Any, y: Value, x: Value, *indices: Any) -> Any:
    how: IndexMap = y.node.value
    zeros = filled(x.recording, x.shape, 0, g.dtype)
    if how.is_slicing:
        g = reduced(g, "add", how.repeated_axes)
        return written(zeros, how._replace(shape=g.shape), g)
    axes = _lines(how, x)
    if axes is None:
        return scattered(g, how, x.shape, *indices)
    # Each line of x is read once, so a comparison finds the place, and fuses with what follows.
    back = along(axes, x.shape)
    g = view(g, back)
    for axis, index in zip(how.lookups, indices, strict=True):
        numbers: Any = positions(x.recording, x.shape, [axis])
        wanted = _checked(view(broadcast(index, how.shape), back), numbers)
        g = np.where(numbers == wanted, g, 0)
    return broadcast(g, x.shape)


def _lines(how: IndexMap, x: Value) -> list[int | None] | None:
    """For a lookup of one element in each line of x: x's axis along each axis of the result."""
    if not how._replace(lookups=()).is_slicing or how.repeated_axes:
        return None
    axes = [
        next((k for k, row in enumerate(how.steps) if row[own] == 1), None)
        for own in range(len(how.shape))
    ]
    counts = {k: size for k, size in zip(axes, how.shape, strict=True) if not is_unit(size)}
    others = (k for k in range(len(x.shape)) if k not in how.lookups)
    is_whole = None not in counts and all(literal(each) == 0 for each in how.offsets)
    if is_whole and all(
        x.shape[k] == counts[k] if k in counts else is_unit(x.shape[k]) for k in others
    ):
        return axes
    return None


def _checked(index: Value, numbers: Value) -> Value:
    """The index counted from the start. Looking it up raises if it is out of range."""
    line = reshaped(numbers, (math.prod(numbers.shape),))
    return view(line, along([None], index.shape)._replace(lookups=(0,)), index)


def _paste(g: Any, y: Value, x: Value, piece: Value) -> Any:
    region = y.node.value
    return pasted(g, region, g.recording.lift(0, g.dtype)), view(g, region_map(region))


def _reduce(g: Any, y: Any, x: Any) -> Any:
    kind, axes, detached = y.node.value
    if kind == "add" or detached:
        return [None if detached else broadcast(g, x.shape)]
    if kind != "multiply":  # ties share it equally
        chosen = x == y
        return np.where(chosen, g / reduced(chosen.converted(x.dtype), "add", axes), 0)
    is_zero = x == 0
    others: Any = np.where(is_zero, 1, x)
    zeros: Any = reduced(is_zero.converted(x.dtype), "add", axes)
    part = g * reduced(others, kind, axes) / others
    # With one zero among the other factors, the gradient is 0 but changes with that one.
    vanishing: Any = np.where(is_zero, x, 0)
    lone = reduced(vanishing, "add", axes) - vanishing
    smooth: Any = np.where(zeros == is_zero, part, np.where(zeros - is_zero == 1, part * lone, 0))
    made: Any = np.where(zeros == is_zero, part, 0)
    return made.differentiated_as("identity", smooth)


def _scatter(g: Any, y: Value, x: Value, *indices: Value) -> Any:
    return view(g, y.node.value[0], *indices)


def _matmul(g: Any, y: Value, a: Any, b: Any) -> Any:
    by_a, by_b = product(g, np.matrix_transpose(b)), product(np.matrix_transpose(a), g)  # type: ignore[arg-type]
    return summed_to(by_a, a.shape), summed_to(by_b, b.shape)


def _scan(g: Any, y: Any, x: Any, factors: Any = None) -> Any:
    """The gradient of a scan: a linear recurrence the other way, which divides by no factor."""
    kind, axis, reverse, detached = y.node.value
    if kind == "add" or detached:
        return [None if detached else scanned(g, Scan(kind, axis, not reverse))]

    def backwards(terms: Any, own: Any) -> Any:
        following = preceding(own, axis, 0, not reverse)
        return scanned(terms, Scan("linear", axis, not reverse), following)

    if kind == "multiply":
        return backwards(g, x) * preceding(y, axis, 1, reverse)
    if kind == "linear":
        total = backwards(g, factors)
        return total, total * preceding(y, axis, 0, reverse)
    # Ties share it equally.
    chosen, stays = x == y, (y == preceding(y, axis, math.nan, reverse)).converted(x.dtype)
    ties = scanned(chosen.converted(x.dtype), Scan("linear", axis, reverse), stays)
    return np.where(chosen, backwards(np.where(y == y, g / ties, 0), stays), 0)


def _rank(g: Any, y: Any, x: Any, _ranks: Value) -> Any:
    chosen = x == y  # ties share it equally
    return np.where(chosen, g / reduced(chosen.converted(x.dtype), "add", [len(x.shape) - 1]), 0)


#: From the gradient g of a result y, which has y's shape, and the operands, to their gradients.
RULES: dict[str, Callable[..., Any]] = {
    "view": _view,
    "reshape": lambda g, y, x: reshaped(g, x.shape),
    "paste": _paste,
    "reduce": _reduce,
    "scatter": _scatter,
    "matmul": _matmul,
    "scan": _scan,
    "rank": _rank,
}
