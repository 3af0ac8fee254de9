"""Turns a reduction over a few elements, such as a pool's window, into arithmetic on its terms.

Those then fuse with their neighbours, and the lanes lie along an axis that is kept. Only a count
that the formula itself wrote is unrolled, so that another size never needs another kernel.
"""

import itertools
import math
from dataclasses import replace

from registry.codegen.fusion import CALLS
from registry.codegen.lowering import cost_of
from registry.formula.array_trace import ArrayTrace
from registry.formula.expression import Node
from registry.formula.index_maps import along
from registry.formula.sizes import is_unit, literal

#: The most terms, and the most vector instructions for all of them.
_MOST_TERMS, _MOST_COST = 27, 200


def unrolled(trace: ArrayTrace) -> ArrayTrace:
    """The trace with each short reduction as a tree of pairs."""
    if trace.reads_sizes or not trace.generality:
        return trace
    nodes: list[Node] = []
    shapes, costs, moved = [], list[int](), list[int]()

    def add(node: Node, shape: tuple[int, ...]) -> int:
        is_stored = node.op in ("reduce", "scatter", *CALLS)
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
        if not 1 < count <= _MOST_TERMS or count * costs[node.args[0]] > _MOST_COST:
            moved.append(add(node, shape))
            continue
        how, terms = along([None if is_unit(n) else k for k, n in enumerate(shape)], shape), []
        for position in itertools.product(*map(range, sizes)):
            at = dict(zip(axes, position, strict=True))
            offsets = tuple(at.get(axis, 0) for axis in range(len(shape)))
            terms.append(add(node._replace(op="view", value=how._replace(offsets=offsets)), shape))
        while len(terms) > 1:
            terms = [*terms[2:], add(Node(node.value.kind, node.type, tuple(terms[:2])), shape)]
        moved += terms
    results, flags = (tuple(moved[each] for each in own) for own in (trace.results, trace.flags))
    return replace(trace, nodes=tuple(nodes), shapes=tuple(shapes), results=results, flags=flags)
