"""Gives a view that picks a few elements its own copy of the arithmetic behind them.

A cross-entropy picks one probability of each row. Computing that again costs nothing, and the
row's other probabilities then need not outlast their own passes.
"""

from registry.codegen.fusion import ALWAYS_STORED
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.shapes.sizes import weight

#: A view picks few if it has less than one in so many elements.
_FEW = 16
_MOST_COPIED = 24


def with_picks_apart(trace: ArrayTrace) -> ArrayTrace:
    """The trace so rewritten."""
    nodes, shapes, moved = [], [], list[int]()
    for index in range(len(trace.nodes)):
        own: dict[int, int] = {}
        for each in (*_behind(trace, index), index):
            node = trace.nodes[each]
            args = (own[k] if k in own else moved[k] for k in node.args)
            nodes.append(node._replace(args=tuple(args)))
            shapes.append(trace.shapes[each])
            own[each] = len(nodes) - 1
        moved.append(own[index])
    return trace.rewritten(nodes, shapes, moved)


def _behind(trace: ArrayTrace, view: int) -> list[int]:
    """The nodes, in order, that a view picks few of. There are none if they would be too many."""
    if trace.nodes[view].op != "view":
        return []
    least, found = _FEW * weight(*trace.shapes[view]), set[int]()
    pending = [trace.nodes[view].args[0]]
    while pending and len(found) <= _MOST_COPIED:
        node = trace.nodes[at := pending.pop()]
        is_computed = node.args and node.op not in ("paste", *ALWAYS_STORED)
        if is_computed and at not in found and weight(*trace.shapes[at]) > least:
            found.add(at)
            pending += node.args
    return [] if len(found) > _MOST_COPIED else sorted(found)
