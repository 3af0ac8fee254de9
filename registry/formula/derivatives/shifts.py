"""Finds the maxima that only keep `exp` from overflowing, as in a softmax or a cross-entropy.

Such a formula's results stay the same if any number c is added to the maximum. So no gradient
flows through it, and a gradient's kernels need not find where it was.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from registry.core.dtypes import Shape
from registry.formula.recorder.recording import Recording
from registry.formula.shapes.sizes import is_unit, literal, same


class _Change(NamedTuple):
    """A node moves by `rate * c`, or if `scales`, it is multiplied by the exponential of that."""

    scales: bool
    rate: float
    #: The numbers that multiply or divide the rate too, each as that op and its node.
    factors: tuple[tuple[str, int], ...]
    #: Each position of the maximum has its own c. These are its axes, counted from the node's last.
    axes: Shape


class _Unknown(Exception):
    """A node depends on c in some other way."""


def cancelling(recording: Recording, results: Sequence[int]) -> Iterator[int]:
    """The maximum and minimum nodes whose values make no difference to these results."""
    for index, node in enumerate(recording.nodes):
        is_extreme = node.op == "reduce" and node.value.kind in ("maximum", "minimum")
        if is_extreme and node.type[0] == "f" and _changed_by(recording, index).isdisjoint(results):
            yield index


def _changed_by(recording: Recording, extreme: int) -> set[int]:
    changes = {extreme: _Change(False, 1, (), _longer_axes(recording.shapes[extreme]))}
    unknown: set[int] = set()
    for index, node in enumerate(recording.nodes[extreme + 1 :], extreme + 1):
        if not unknown.isdisjoint(node.args):
            unknown.add(index)
        elif any(own := [changes.get(arg) for arg in node.args]):
            try:
                if (change := _change(recording, index, own)).rate:
                    changes[index] = change
            except _Unknown:
                unknown.add(index)
    return unknown | changes.keys()


def _longer_axes(shape: Shape) -> Shape:
    return tuple(k - len(shape) for k, size in enumerate(shape) if not is_unit(size))


def _change(recording: Recording, index: int, operands: list[_Change | None]) -> _Change:
    """How a node changes, given how its operands do."""
    op, code, args, _ = recording.nodes[index]
    first = next(each for each in operands if each)
    if code[0] != "f" or any(k and k._replace(rate=first.rate) != first for k in operands):
        raise _Unknown
    rates = [each.rate if each else 0 for each in operands]
    if op in (("multiply", "divide") if first.scales else ("add", "subtract")):
        return first._replace(rate=rates[0] + rates[1] * (1 if op in ("add", "multiply") else -1))
    if op in ("add", "subtract") and rates[0] == rates[1]:
        return first
    if op in ("multiply", "divide") and not rates[1] and not recording.shapes[args[1]]:
        return first._replace(factors=(*first.factors, (op, args[1])))
    if op == "multiply" and not rates[0] and not recording.shapes[args[0]]:
        return first._replace(factors=(*first.factors, (op, args[0])))
    if op == ("log" if first.scales else "exp"):
        return first._replace(scales=not first.scales)
    if op == "negative":
        return first if first.scales else first._replace(rate=-first.rate)
    if op == "select":
        fixed = (0,) if first.scales else (math.inf, -math.inf)
        sides = [
            recording.nodes[arg] for arg, own in zip(args, rates, strict=True) if own != first.rate
        ]
        if all(each.op == "constant" and each.value in fixed for each in sides[1:]):
            return first
    if op in ("convert", "as_f16", "as_bf16"):
        return first
    return first._replace(axes=_axes_after(recording, index, first))


def _axes_after(recording: Recording, index: int, change: _Change) -> Shape:
    """The maximum's axes in a movement or a reduction, which must keep their positions apart."""
    op, _, (source, *_), value = recording.nodes[index]
    before, after = recording.shapes[source], recording.shapes[index]
    if op == "reduce" and all(k + len(before) not in value.axes for k in change.axes):
        is_extreme = value.kind in ("maximum", "minimum")
        if is_extreme or (value.kind == "add" and change.scales):
            return change.axes
    if op == "reshape":
        old, new = _longer_axes(before), _longer_axes(after)
        is_alike = same(tuple(before[k] for k in old), tuple(after[k] for k in new))
        if is_alike and set(change.axes) <= set(old):
            return tuple(new[old.index(k)] for k in change.axes)
    if op == "view" and all(literal(value.offsets[k]) == 0 for k in change.axes):
        rows = [value.steps[k] for k in change.axes]
        if all(1 in row and sum(map(abs, row)) == 1 for row in rows):
            return tuple(row.index(1) - len(after) for row in rows)
    raise _Unknown
