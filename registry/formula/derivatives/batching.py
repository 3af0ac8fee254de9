"""Repeats an array formula's work along a new first axis, so that a batch of calls is one call.

The formula is traced on one item of the batch, so it may count its axes from either end. Each node
that depends on an item is then recorded again, with the new axis.
"""

from collections.abc import Callable
from typing import Any

from registry.core.dtypes import Shape, is_complex
from registry.core.errors import TraceError
from registry.formula.recorder.primitives import (
    broadcast,
    pasted,
    product,
    ranked,
    reduced,
    reshaped,
    scanned,
    scattered,
    searched,
    view,
)
from registry.formula.recorder.values import Value
from registry.formula.shapes.index_maps import IndexMap, Span, along


class NotBatchable(TraceError):
    """The formula has an operation that cannot take another axis. Call it on each item."""


def item_of(batch: Value) -> Value:
    """Stands for any one position along an array's first axis. No kernel can compute it."""
    made = batch.recording.value("item", batch.dtype, batch, shape=batch.shape[1:])
    made.origin = batch.origin
    return made


class _Batch:
    """The nodes that have been recorded again, by those that they repeat."""

    def __init__(self, items: list[Value]) -> None:
        self.recording = items[0].recording
        self.at = self.recording.at
        items = [part for x in items for part in x.parts()[: 1 + is_complex(x.dtype)]]
        self.made = {each.index: self.at(each.node.args[0]) for each in items}
        self.size = self.made[items[0].index].shape[0]

    def operand(self, index: int, rank: int) -> Value:
        """A node as it broadcasts against a batch of items of this rank."""
        if index not in self.made:
            return self.at(index)
        shape = self.at(index).shape
        gap = rank - len(shape)
        axes = [0, *range(1 + gap, 1 + rank)]
        return view(self.made[index], along(axes, (self.size, *[1] * gap, *shape)))

    def whole(self, index: int) -> Value:
        """A node with the new axis, even if it is the same for all items."""
        return self.made.get(index) or broadcast(self.at(index), self.shape(index))

    def shape(self, index: int) -> Shape:
        return self.size, *self.at(index).shape

    def map_of(self, how: IndexMap, moves: bool) -> IndexMap:
        """The map for each item. With `moves`, each item has a source of its own."""
        shape, steps = (self.size, *how.shape), tuple((0, *row) for row in how.steps)
        if not moves:
            return IndexMap(shape, how.offsets, steps, how.lookups)
        first = (1, *[0] * len(how.shape))
        return IndexMap(
            shape, (0, *how.offsets), (first, *steps), tuple(k + 1 for k in how.lookups)
        )


def _view(batch: _Batch, y: Value, x: int, *indices: int) -> Value:
    how = batch.map_of(y.node.value, x in batch.made)
    source = batch.made.get(x) or batch.at(x)
    return view(source, how, *(batch.operand(each, len(y.shape)) for each in indices))


def _scatter(batch: _Batch, y: Value, x: int, *indices: int) -> Value:
    how = y.node.value[0]
    own = [batch.operand(each, len(how.shape)) for each in indices]
    return scattered(batch.whole(x), batch.map_of(how, True), batch.shape(y.index), *own)


def _paste(batch: _Batch, y: Value, x: int, piece: int) -> Value:
    region = Span(0, batch.size), *y.node.value
    return pasted(batch.whole(x), region, batch.operand(piece, len(y.shape)))


def _reduce(batch: _Batch, y: Value, x: int) -> Value:
    kind, axes, detached = y.node.value
    return reduced(batch.made[x], kind, [k + 1 for k in axes], detached)


def _matmul(batch: _Batch, y: Value, *operands: int) -> Value:
    return product(
        *(batch.made.get(k) or reshaped(batch.at(k), (1, *batch.at(k).shape)) for k in operands)
    )


def _scan(batch: _Batch, y: Value, x: int, *factors: int) -> Value:
    how = y.node.value._replace(axis=y.node.value.axis + 1)
    return scanned(batch.whole(x), how, *map(batch.whole, factors))


def _search(batch: _Batch, y: Value, table: int, x: int) -> Value:
    if table in batch.made:
        raise NotBatchable("a search has no rule for a batch of tables")
    return searched(batch.at(table), batch.made[x], y.node.value.right)


def _elementwise(batch: _Batch, y: Value, *operands: int) -> Value:
    if y.node.value is not None and y.node.op not in ("select", "loop", "table"):
        raise NotBatchable(f"{y.node.op} has no rule for a batch")
    own = [batch.operand(each, len(y.shape)) for each in operands]
    return y.recording.value(y.node.op, y.dtype, *own, value=y.node.value)


#: From a node and its operands' positions to the node for the whole batch.
RULES: dict[str, Callable[..., Value]] = {
    "view": _view,
    "reshape": lambda batch, y, x: reshaped(batch.made[x], batch.shape(y.index)),
    "paste": _paste,
    "reduce": _reduce,
    "scatter": _scatter,
    "matmul": _matmul,
    "scan": _scan,
    "search": _search,
    "rank": lambda batch, y, *operands: ranked(*map(batch.whole, operands)),
}


def batched(items: list[Value], results: list[Value]) -> list[Any]:
    """The results for every item, along a first axis."""
    batch = _Batch(items)
    nodes, composites = batch.recording.nodes, batch.recording.composites
    needed = {each.index for each in results}
    for index in reversed(range(len(nodes))):
        if index in needed and index not in batch.made:
            needed.update(nodes[index].args, composites.get(index, ("", ()))[1])
    for index in sorted(needed - batch.made.keys()):
        y, (name, operands) = batch.at(index), composites.get(index, ("", ()))
        if not batch.made.keys().isdisjoint(y.node.args):
            own = [batch.operand(each, len(y.shape)) for each in operands]
            batch.made[index] = RULES.get(y.node.op, _elementwise)(batch, y, *y.node.args)
            if name:
                batch.made[index].differentiated_as(name, *own)
    return [Value(batch.recording, batch.whole(each.index).index, each.dtype) for each in results]
