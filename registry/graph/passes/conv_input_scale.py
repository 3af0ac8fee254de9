"""Lets a 1 x 1 convolution scale, shift and clamp its input's channels as it reads them.

That is a squeeze-and-excite gate, or a batch norm and relu that come before their convolution.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from registry.backends.interface import backend_for
from registry.core.dtypes import FLOAT32
from registry.core.keys import Isa
from registry.core.tape import same
from registry.dispatch.op import Op
from registry.dispatch.traits import Role
from registry.graph.ir import Net, OpNode, Value, alike, values_in
from registry.ops._convolution.activation import as_activation


def _by_channel(node: OpNode, role: Role, name: str) -> tuple[Value, dict[str, Any]] | None:
    """If a node applies one number to each channel: its input, and `{name: those numbers}`."""
    if node.traits.role is not role:
        return None
    [y] = node.outputs
    for x, operand in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
        is_by_channel = same(operand.shape[-3:], (y.shape[1], 1, 1))
        if is_by_channel and alike(x, y) and operand.dtype == y.dtype:
            return x, {name: operand}
    return None


def _clamp(node: OpNode) -> tuple[Value, dict[str, Any]] | None:
    """If a node clamps to fixed bounds: its input, and the bounds as keyword arguments."""
    x, *scalars = node.args.values()
    if not node.traits.clamp or values_in(scalars) or x.dtype != FLOAT32:
        return None
    op: Any = node.op
    found = as_activation(partial(op, **dict(list(node.args.items())[1:])), FLOAT32)
    return None if found.op else (x, {"low": found.low, "high": found.high})


#: What may come before a convolution, the nearest first.
_STAGES: list[Callable[[OpNode], tuple[Value, dict[str, Any]] | None]] = [
    _clamp,
    partial(_by_channel, role=Role.ADD, name="shift"),
    partial(_by_channel, role=Role.MULTIPLY, name="scale"),
]


def _fold(net: Net, conv: OpNode, with_prologue: Op) -> None:
    first = conv.traits.arrays[0]
    x, chain, args, why = conv.operand, [conv], dict[str, Any](), None
    for match in _STAGES:
        node = x.producer
        if node and node.is_elementwise and (found := match(node)):
            why = why or net.why_needed(x, chain[-1])
            x, args, chain = found[0], args | found[1], [*chain, node]
    if not args.keys() & {"scale", "shift"}:
        return
    if any(each is conv.operand for name, each in conv.args.items() if name != first):
        why = "the convolution also needs the value itself"
    if x.producer and x.producer.is_elementwise and not net.why_needed(x, chain[-1]):
        why = why or f"it can join {x.producer} at no cost"
    if why:
        net.refuse(f"{chain[1]} before {conv}", why)
        return
    net.change(conv, with_prologue, conv.args | args | {first: x})
    for node in chain[1:]:
        net.note(f"{node} into {conv}")
        net.remove(node)


def run(net: Net) -> None:
    if backend_for(net.place).choose_isa() in (Isa.avx2, Isa.avx512):
        for node in net:
            if (layer := node.traits.layer) and (op := layer.with_prologue(node)):
                _fold(net, node, op)
