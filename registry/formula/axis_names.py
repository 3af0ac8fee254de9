"""Carries the names of an array formula's input axes through its trace, to those of its results."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from registry.formula.expression import reachable
from registry.formula.recorder.array_trace import ArrayTrace


class Named(NamedTuple):
    """An axis that runs along a named one."""

    name: Hashable
    #: Each way that it is read gives one: a position here, less the position there.
    shifts: frozenset[int]


class Mixed(Exception):
    """Two axes with these names are paired element by element."""


def result_axes(
    trace: ArrayTrace, names: Mapping[int, Sequence[Hashable]]
) -> list[dict[int, Named]]:
    """The named axes of each result. `names` has those of some parameters. The trace is in ints."""
    found: dict[int, dict[int, Named]] = {}
    for node in sorted(reachable(trace.nodes, trace.results)):
        op, _, _, value = trace.nodes[node]
        given = names.get(value[0], ()) if op == "input" else ()
        own = found[node] = {k: Named(name, frozenset([0])) for k, name in enumerate(given)}
        for arg, axis, to, shift in _carried(trace, node):
            if (named := found[arg].get(axis)) is None:
                continue
            earlier = own.get(to, Named(named.name, frozenset()))
            if earlier.name == named.name:
                moved = () if shift is None else (each + shift for each in named.shifts)
                own[to] = Named(named.name, earlier.shifts.union(moved))
            elif trace.shapes[node][to] != 1:
                raise Mixed(earlier.name, named.name)
    return [found[each] for each in trace.results]


def _carried(trace: ArrayTrace, node: int) -> Iterator[tuple[int, int, int, int | None]]:
    """An operand, one of its axes, the node's axis along that, and the shift if there is one."""
    (op, _, args, value), shape = trace.nodes[node], trace.shapes[node]
    for position, arg in enumerate(() if op == "scatter" else args):
        own = trace.shapes[arg]
        for axis, size in enumerate(own):
            to = axis + len(shape) - len(own)
            if op == "view" and not position:
                steps = [(k, step) for k, step in enumerate(value.steps[axis]) if step]
                for k, step in steps[:1]:
                    if sum(bool(row[k]) for row in value.steps) == 1:  # else it is a diagonal
                        yield arg, axis, k, -value.offsets[axis] if step == 1 else None
            elif op == "reshape":
                places = [(math.prod(shape[:k]), each) for k, each in enumerate(shape)]
                if size != 1 and (wanted := (math.prod(own[:axis]), size)) in places:
                    yield arg, axis, places.index(wanted), 0
            elif op == "paste" and position:
                if size == value[to].length != 1:
                    yield arg, axis, to, value[to].start if value[to].step == 1 else None
            elif op == "reduce" and axis in value.axes:
                yield arg, axis, axis, None
            elif op == "matmul" and axis == len(own) - 1 - position:
                continue
            elif (op != "search" or position) and size == shape[to]:
                yield arg, axis, to, 0
