"""The additions and sums of a gradient, in forms that take fewer passes over memory."""

import math
from typing import Any

from registry.core.dtypes import Shape
from registry.formula.recorder.primitives import broadcast, pasted, summed_to, view
from registry.formula.recorder.values import Value
from registry.formula.shapes.index_maps import Region, Span
from registry.formula.shapes.sizes import is_surely_positive, is_unit, literal

#: A sum of products. Each is a factor, or None for 1, and a value that varies along summed axes.
_Terms = list[tuple[Any, Value]]
_MOST_TERMS, _DEEPEST = 4, 12


def _operands(x: Value) -> list[Value]:
    return [x.recording.at(k) for k in x.node.args]


def summed(x: Value, shape: Shape, to: Shape) -> Value:
    """The sums of x, broadcast to `shape`, over the axes along which `to` broadcasts to that.

    A factor that is the same along those axes is taken out, if it needs another sum first. The
    two sums can then share a pass, as a norm's gradient does with its variance.
    """
    axes = [-k for k in range(1, len(shape) + 1) if k > len(to) or is_unit(to[-k])]
    terms = None if _constant_along(x, axes) else _terms(x, axes, _DEEPEST)
    if not terms or max(_sums_behind([own for _, own in terms])) >= _sums_behind([x])[0]:
        return summed_to(broadcast(x, shape), to)
    kept = (*[1] * (len(shape) - len(to)), *to)
    parts: list[Any] = [_times(k, summed_to(broadcast(own, shape), kept)) for k, own in terms]
    return summed_to(sum(parts[1:], parts[0]), to)


def _sums_behind(values: list[Value]) -> list[int]:
    """For each value, the most reductions that must be made one after another to compute it."""
    counts: list[int] = []
    for node in values[0].recording.nodes[: max(each.index for each in values) + 1]:
        counts.append(max((counts[k] for k in node.args), default=0) + (node.op == "reduce"))
    return [counts[each.index] for each in values]


def _constant_along(x: Value, axes: list[int], depth: int = 4) -> Any:
    """x with size 1 along some axes, counted from the last. None if it may vary along them."""
    rank, (op, _, _, how) = len(x.shape), x.node
    longer = {rank + k for k in axes if -k <= rank and not is_unit(x.shape[k])}
    if not longer:
        return x
    if op == "view" and how.is_slicing and longer <= set(how.repeated_axes):
        shape = tuple(1 if k in longer else size for k, size in enumerate(x.shape))
        return view(_operands(x)[0], how._replace(shape=shape))
    if op in ("negative", "multiply", "divide") and depth:
        parts = [_constant_along(each, axes, depth - 1) for each in _operands(x)]
        return parts[0].then(op, *parts[1:]) if all(k is not None for k in parts) else None
    return None


def _times(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a * b


def _terms(x: Value, axes: list[int], depth: int) -> _Terms:
    """x, which varies along the axes, as a sum of products."""
    op, whole = x.node.op, [(None, x)]
    is_linear = op in ("negative", "add", "subtract", "multiply", "divide")
    if not depth or not is_linear or x.index in x.recording.composites:
        return whole
    one, operands = x.recording.lift(1, x.dtype), _operands(x)
    fixed = [_constant_along(each, axes) for each in operands]
    parts = [
        _terms(each, axes, depth - 1) if own is None else []
        for each, own in zip(operands, fixed, strict=True)
    ]
    if op in ("negative", "subtract"):
        parts[-1] = [(-(one if factor is None else factor), own) for factor, own in parts[-1]]
    if op in ("negative", "add", "subtract"):
        return (
            _collected([k for each in parts for k in each], one) or whole if all(parts) else whole
        )
    if op == "divide":
        return [(_times(k, one / fixed[1]), own) for k, own in parts[0]] if not parts[1] else whole
    if not all(parts):
        factor = fixed[0] if parts[1] else fixed[1]
        return [(_times(k, factor), own) for k, own in parts[0] + parts[1]]
    (j, a), (k, b) = (
        own[0] if len(own) == 1 else (None, each) for own, each in zip(parts, operands, strict=True)
    )
    return [(_times(j, k), _times(a, b))]


def _collected(terms: _Terms, one: Any) -> _Terms:
    """One term for each value. There are none if that would be too many."""
    found: dict[int, tuple[Any, Value]] = {}
    for factor, own in terms:
        if own.index in found:
            earlier = found[own.index][0]
            factor = (one if earlier is None else earlier) + (one if factor is None else factor)
        found[own.index] = factor, own
    return list(found.values()) if len(found) <= _MOST_TERMS else []


def added(a: Any, b: Any) -> Any:
    """`a + b`. The gradients of an array's separate slices are laid side by side instead."""
    if a.recording.given is None or not (pieces := _pieces(b)):
        return a + b
    if a.node.op == "add" and _pieces((parts := _operands(a))[1]):
        return parts[0] + added(parts[1], b)
    earlier = _pieces(a)
    if not earlier or not all(_are_apart(j, k) for j, _ in earlier for k, _ in pieces):
        return a + b
    for region, piece in pieces:
        a = pasted(a, region, piece)
    return a


def _pieces(x: Value) -> list[tuple[Region, Value]]:
    """What has been pasted, in order, if x is otherwise zeros."""
    found: list[tuple[Region, Value]] = []
    while x.node.op == "paste":
        region, (x, piece) = x.node.value, _operands(x)
        found.insert(0, (region, piece))
    source = _operands(x)[0].node if x.node.op == "view" else x.node
    return found if source.op == "constant" and source.value == 0 else []


def _are_apart(a: Region, b: Region) -> bool:
    def apart(j: Span, k: Span) -> bool:
        is_beyond = is_surely_positive(j.start - k.last) or is_surely_positive(k.start - j.last)
        return is_beyond or bool(literal((j.start - k.start) % math.gcd(j.step, k.step)))

    return any(map(apart, a, b))
