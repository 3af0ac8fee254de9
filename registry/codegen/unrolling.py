"""Turns a reduction over a few elements, such as a pool's window, into arithmetic on its terms.

Those then fuse with their neighbours, and the lanes lie along an axis that is kept. Only a count
that the formula itself wrote is unrolled, so that another size never needs another kernel.
"""

import itertools
import math

from registry.codegen.fusion import ALWAYS_STORED
from registry.codegen.lowering import cost_of
from registry.core.dtypes import Shape
from registry.formula.expression import Node
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.shapes.index_maps import along, lengths
from registry.formula.shapes.sizes import is_unit, literal, same

#: The most terms, and the most vector instructions for all of them.
_MOST_TERMS, _MOST_COST = 27, 200


def unrolled(trace: ArrayTrace) -> ArrayTrace:
    """The trace with each short reduction as a tree of pairs."""
    if trace.reads_sizes or not trace.generality:
        return trace
    nodes: list[Node] = []
    shapes, costs, moved = [], list[int](), list[int]()

    def add(node: Node, shape: tuple[int, ...]) -> int:
        is_stored = node.op in ALWAYS_STORED
        own = cost_of(node) * (node.op not in ("view", "reshape"))
        costs.append(0 if is_stored else own + sum(costs[each] for each in set(node.args)))
        nodes.append(node)
        shapes.append(shape)
        return len(nodes) - 1

    for node, shape in zip(trace.nodes, trace.shapes, strict=True):
        node = node._replace(args=tuple(moved[each] for each in node.args))
        axes = node.value.axes if node.op == "reduce" else ()
        sizes = [literal(shapes[node.args[0]][axis]) or 0 for axis in axes]
        count = math.prod(sizes)
        is_short = 1 < count <= _MOST_TERMS
        terms = _stacked(nodes, shapes, node.args[0], shape, count) if is_short else []
        if not is_short or (not terms and count * costs[node.args[0]] > _MOST_COST):
            moved.append(add(node, shape))
            continue
        how = along([None if is_unit(n) else k for k, n in enumerate(shape)], shape)
        for position in () if terms else itertools.product(*map(range, sizes)):
            at = dict(zip(axes, position, strict=True))
            offsets = tuple(at.get(axis, 0) for axis in range(len(shape)))
            terms.append(add(node._replace(op="view", value=how._replace(offsets=offsets)), shape))
        while len(terms) > 1:
            terms = [*terms[2:], add(Node(node.value.kind, node.type, tuple(terms[:2])), shape)]
        moved += terms
    return trace.rewritten(nodes, shapes, moved)


def _stacked(
    nodes: list[Node], shapes: list[Shape], node: int, part: Shape, count: int
) -> list[int]:
    """The `count` arrays of shape `part` that a node stacks, or none if it is something else."""
    pieces: dict[Shape, int] = {}
    while nodes[node].op == "paste":
        region, (node, piece) = nodes[node].value, nodes[node].args
        starts = tuple(literal(span.start) for span in region)
        if None in starts or not same((lengths(region), shapes[piece]), (part, part)):
            return []
        pieces.setdefault(starts, piece)
    return [pieces[each] for each in sorted(pieces)] if len(pieces) == count else []
