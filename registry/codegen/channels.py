"""Computes each channel of a short axis by itself, where a formula has joined or assigned them.

Arithmetic on `np.stack([r, g, b], -1)` would otherwise compute all three at each element, and
choose one. Here it moves inside the stack, and a view of one channel reads just that one.
"""

import math
from typing import Any, NamedTuple

from registry.codegen.fusion import CALLS, MOVES
from registry.core.dtypes import Shape
from registry.formula.expression import Node
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.shapes.index_maps import Span, along, whole
from registry.formula.shapes.sizes import MOST_CHANNELS, is_unit, literal, same


class _Channels(NamedTuple):
    """For each position along an axis, counted from the end: a node of size 1 there."""

    axis: int
    nodes: list[int]


def by_channels(trace: ArrayTrace) -> tuple[ArrayTrace, set[int]]:
    """The trace so rewritten, and the joined nodes that had better be stored."""
    if all(each.op != "paste" for each in trace.nodes):
        return trace, set()
    made, moved = _Rewriter(), list[int]()
    for node, shape in zip(trace.nodes, trace.shapes, strict=True):
        moved.append(made.rewritten(node._replace(args=tuple(moved[k] for k in node.args)), shape))
    rewritten = trace.rewritten(made.nodes, made.shapes, moved)
    live, read = {*rewritten.results, *rewritten.flags}, set[int]()
    for index in reversed(range(len(made.nodes))):
        read.update(made.nodes[index].args if index in live or index in read else ())
    return rewritten, read & made.computed


class _Rewriter:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.shapes: list[Shape] = []
        #: The nodes that join channels into which arithmetic has moved.
        self.computed: set[int] = set()
        self._split: dict[int, _Channels] = {}
        self._views: dict[tuple[int, int, int], int] = {}

    def rewritten(self, node: Node, shape: Shape) -> int:
        """Add what computes a node, whose operands have been added."""
        if node.op == "paste":
            return self._paste(node, shape)
        split = next((self._split[k] for k in node.args if k in self._split), None)
        if split and node.op in ("view", "reshape") and len(node.args) == 1:
            found = (self._view if node.op == "view" else self._reshape)(node, shape, split)
            if found is not None:
                return found
        elif split and node.op == "reduce" and len(shape) + split.axis in node.value.axes:
            total, *others = split.nodes
            for each in others:
                total = self._add(
                    Node(node.value.kind, node.type, (total, each)), self.shapes[each]
                )
            node = node._replace(args=(total,))
        elif split and node.value is None and node.op not in (*MOVES, *CALLS):
            part = _with(shape, split.axis, 1)
            channels = [
                self._add(node._replace(args=self._of_all(node.args, split.axis, k)), part)
                for k in range(len(split.nodes))
            ]
            self.computed.add(made := self._joined(_Channels(split.axis, channels), shape))
            return made
        return self._add(node, shape)

    def _add(self, node: Node, shape: Shape) -> int:
        self.nodes.append(node)
        self.shapes.append(shape)
        return len(self.nodes) - 1

    def _view(self, node: Node, shape: Shape, split: _Channels) -> int | None:
        """A view of one channel, or one that lays some channels along an axis of its own."""
        how, first = node.value, literal(node.value.offsets[split.axis])
        moving = [(k - len(shape), step) for k, step in enumerate(how.steps[split.axis]) if step]
        steps = _with(how.steps, split.axis, (0,) * len(shape))
        how = how._replace(offsets=_with(how.offsets, split.axis, 0), steps=steps)
        if first is None or not 0 <= first < len(split.nodes) or moving[1:]:
            return None
        if not moving:
            return self._add(node._replace(args=(split.nodes[first],), value=how), shape)
        [(axis, step)] = moving
        if not (count := literal(shape[axis])) or any(row[axis] for row in steps):
            return None
        if not 0 <= first + (count - 1) * step < len(split.nodes):  # the rest is never read
            return None
        how = how._replace(shape=_with(shape, axis, 1))
        sources = [split.nodes[first + k * step] for k in range(count)]
        return self._moved(node._replace(value=how), sources, axis, shape)

    def _reshape(self, node: Node, shape: Shape, split: _Channels) -> int | None:
        """A reshape that leaves the channels an axis to themselves."""
        wanted = len(split.nodes), math.prod(self.shapes[node.args[0]][split.axis :])
        for axis in range(-len(shape), 0):
            if same((shape[axis], math.prod(shape[axis:])), wanted):
                node = node._replace(value=_with(shape, axis, 1))
                return self._moved(node, split.nodes, axis, shape)
        return None

    def _moved(self, node: Node, sources: list[int], axis: int, shape: Shape) -> int:
        channels = [self._add(node._replace(args=(k,)), _with(shape, axis, 1)) for k in sources]
        made = self._joined(_Channels(axis, channels), shape)
        if node.args[0] in self.computed:
            self.computed.add(made)
        return made

    def _paste(self, node: Node, shape: Shape) -> int:
        region, (before, piece) = node.value, node.args
        cut = [k - len(shape) for k, own in enumerate(whole(shape)) if not same(own, region[k])]
        axis = cut[0] if len(cut) == 1 else 0
        count, start, length = map(literal, (shape[axis], *region[axis][:2]))
        if not axis or None in (count, start, length) or not 1 < count <= MOST_CHANNELS:
            return self._add(node, shape)
        channels, part = (
            [self._channel(before, axis, k) for k in range(count)],
            _with(shape, axis, 1),
        )
        for k in range(length):
            own = self._channel(piece, axis, k)
            channels[start + k * region[axis].step] = self._broadcast(own, part)
        made = self._joined(_Channels(axis, channels), shape)
        if not self.computed.isdisjoint(node.args):
            self.computed.add(made)
        return made

    def _joined(self, channels: _Channels, shape: Shape) -> int:
        if len(channels.nodes) == 1:  # an axis of 1 may be broadcast, so it is no list of channels
            return channels.nodes[0]
        code = self.nodes[channels.nodes[0]].type
        made = self._broadcast(self._add(Node("constant", code, (), 0), ()), shape)
        for k, each in enumerate(channels.nodes):
            region = _with(whole(shape), channels.axis, Span(k, 1))
            made = self._add(Node("paste", code, (made, each), region), shape)
        self._split[made] = channels
        return made

    def _of_all(self, nodes: tuple[int, ...], axis: int, k: int) -> tuple[int, ...]:
        return tuple(self._channel(each, axis, k) for each in nodes)

    def _channel(self, node: int, axis: int, k: int) -> int:
        """What a node, as it broadcasts, holds at a position along an axis."""
        shape = self.shapes[node]
        if len(shape) < -axis or is_unit(shape[axis]):
            return node
        if (split := self._split.get(node)) and split.axis == axis:
            return split.nodes[k]
        if (node, axis, k) not in self._views:
            part = _with(shape, axis, 1)
            how = along([None if is_unit(size) else at for at, size in enumerate(part)], part)
            how = how._replace(offsets=_with(how.offsets, axis, k))
            view = Node("view", self.nodes[node].type, (node,), how)
            self._views[node, axis, k] = self._add(view, part)
        return self._views[node, axis, k]

    def _broadcast(self, node: int, shape: Shape) -> int:
        if same(own := self.shapes[node], shape):
            return node
        added = len(shape) - len(own)
        how = along([None if is_unit(size) else added + k for k, size in enumerate(own)], shape)
        return self._add(Node("view", self.nodes[node].type, (node,), how), shape)


def _with(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    """For an axis that is counted from the end."""
    return *items[:axis], item, *items[len(items) + axis + 1 :]
