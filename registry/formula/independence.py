"""Finds the axes along which an array formula treats each position by itself, as a batch."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from registry.formula.expression import digest, reachable
from registry.formula.recorder.array_trace import ArrayTrace

#: A node and one of its axes.
_Axis = tuple[int, int]
_MOVES = ("view", "reshape", "paste")


class Batch(NamedTuple):
    """An axis that arrays can be cut along, with the results of the pieces joined."""

    #: Its position in each parameter that has it, and in each result.
    inputs: dict[int, int]
    results: list[int]


def batch_along(trace: ArrayTrace, parameter: int, axis: int, parameters: int) -> Batch | None:
    """The batch that an input's axis belongs to. None if some step mixes its positions."""
    nodes, shapes = trace.nodes, trace.shapes
    links: dict[_Axis, list[_Axis]] = {}
    for node in reachable(nodes, [*trace.results, *_tested(trace)]):
        for a, b in _links(trace, node):
            links.setdefault(a, []).append(b)
            links.setdefault(b, []).append(a)
    inputs = {k: each.value[0] for k, each in enumerate(nodes) if each.op == "input"}
    pending = [(k, axis) for k, source in inputs.items() if source == parameter]
    found: dict[int, int] = {}
    while pending:
        node, own = pending.pop()
        if node < 0 or found.get(node, own) != own or inputs.get(node, 0) >= parameters:
            return None
        if node not in found:
            found[node] = own
            pending += links.get((node, own), [])
    if not found.keys() >= set(trace.results) or any(shapes[k][found[k]] == 1 for k in found):
        return None
    carried = {inputs[k]: own for k, own in found.items() if k in inputs}
    return Batch(carried, [found[k] for k in trace.results])


def _tested(trace: ArrayTrace) -> set[int]:
    """The nodes that a trace's flags test. A flag of the whole is set if that of any piece is."""
    raising: set[tuple[int, bool]] = set()

    @cache
    def behind(node: int, is_any: bool) -> set[tuple[int, bool]]:
        """The conditions of which a node says that any holds, or else that not all hold."""
        op, _, args, value = trace.nodes[node]
        if op == "reshape" or op == "not" or (op == "convert" and _is_truth(trace, node)):
            return behind(args[0], is_any != (op == "not"))
        if op == "reduce" and value.kind == ("maximum" if is_any else "minimum"):
            return behind(args[0], is_any) if _is_truth(trace, node) else {(node, is_any)}
        if op == ("or" if is_any else "and"):
            return behind(args[0], is_any) | behind(args[1], is_any)
        if op in ("and", "or"):  # one side may add nothing, or that an earlier check has passed
            for own, other in args, args[::-1]:
                kept = behind(own, is_any)
                if kept == behind(other, is_any) or behind(other, not is_any) <= raising:
                    return kept
        return {(node, is_any)}

    found: set[int] = set()
    for flag, failure in zip(trace.flags, trace.failures, strict=True):
        behind.cache_clear()
        found |= {node for node, _ in behind(flag, True)}
        raising |= set() if isinstance(failure, Warning) else behind(flag, True)
    return found


def _is_truth(trace: ArrayTrace, node: int) -> bool:
    """Whether a conversion or a reduction has only bools behind it."""
    op, _, args, value = trace.nodes[node]
    if op not in ("convert", "reshape", "reduce") or getattr(value, "kind", "") == "add":
        return False
    return trace.nodes[args[0]].type == "bool" or _is_truth(trace, args[0])


def _links(trace: ArrayTrace, node: int) -> Iterator[tuple[_Axis, _Axis]]:
    """The axes that run together at a node. One that it mixes is linked to the node -1."""
    (op, _, args, value), shape, mixed = trace.nodes[node], trace.shapes[node], (-1, 0)
    for position, arg in enumerate(args):
        own = trace.shapes[arg]
        for axis in (k for k, size in enumerate(own) if size != 1):
            to: int | None = axis + len(shape) - len(own)
            if op == "view" and not position:
                steps = value.steps[axis]
                is_plain = sorted(steps)[-1:] == [1] == [sum(map(abs, steps))]
                to = steps.index(1) if is_plain and not value.offsets[axis] else None
            elif op == "reshape":
                sizes = [(math.prod(shape[:k]), size) for k, size in enumerate(shape)]
                wanted = math.prod(own[:axis]), own[axis]
                to = sizes.index(wanted) if wanted in sizes else None
            elif op == "scatter" or (op == "matmul" and axis == len(own) - 1 - position):
                to = None
            to = None if op == "search" and not position else to
            yield (arg, axis), mixed if to is None or shape[to] != own[axis] else (node, to)
    for axis, size in enumerate(shape):
        is_cut = op == "paste" and value[axis].length != size
        steps = {row[axis] for row in value.steps} if op == "view" else set()
        is_cut |= op == "scan" and axis == value.axis
        if op in ("iota", "scatter") or is_cut or steps - {0, 1}:
            yield (node, axis), mixed
    for axis, row in enumerate(value.steps if op == "view" else ()):
        for k in (k for k, step in enumerate(row) if step):
            yield (node, k), (args[0], axis)


def arithmetic_of(trace: ArrayTrace) -> list[Any]:
    """A summary of a trace, equal for two shapes unless the sizes have entered its numbers."""
    steps = [(node.op, repr(node.value)) for node in trace.nodes if node.op not in _MOVES]
    views = (node.value.offsets for node in trace.nodes if node.op == "view")
    pastes = ([k.start for k in node.value] for node in trace.nodes if node.op == "paste")
    starts = [start for each in (*views, *pastes) for start in each if start]
    numbers = [each.origin for each in trace.scalars]
    return [steps, starts, numbers, [digest(each.tobytes()) for each in trace.captured]]
