"""Lets a 1 x 1 convolution scale, shift and clamp its input's channels as it reads them.

That is a squeeze-and-excite gate, or a batch norm and relu that come before their convolution.
"""

from functools import partial
from typing import Any

import numpy as np

from registry.backends.interface import backend_for
from registry.core.dtypes import FLOAT32
from registry.core.keys import Isa
from registry.dispatch.op import Transform
from registry.graph.ir import Net, Node, Value
from registry.ops._convolution.activation import as_activation
from registry.ops._convolution.conv2d import WITH_PROLOGUE


def _is_pointwise(conv: Node) -> bool:
    x, [y] = conv.args["x"], conv.outputs
    simple = conv.args["weight"].shape[1:] == (x.shape[1], 1, 1) and conv.args["groups"] == 1
    same = x.shape[2:] == y.shape[2:] != (1, 1) and np.all(np.equal(conv.args["stride"], 1))
    return bool(simple and same and x.size and x.dtype == y.dtype == FLOAT32)


def _by_channel(node: Node, name: str) -> tuple[Value, dict[str, Any]] | None:
    [y] = node.outputs
    for x, operand in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
        alike = x.shape == y.shape and x.dtype == operand.dtype == y.dtype
        if alike and operand.shape[-3:] == (y.shape[1], 1, 1):
            return x, {name: operand}
    return None


def _clamp(node: Node) -> tuple[Value, dict[str, Any]] | None:
    x, *bounds = node.args.values()
    if any(isinstance(each, Value) for each in bounds) or x.dtype != FLOAT32:
        return None
    assert isinstance(node.op, Transform)
    options = dict(list(node.args.items())[1:])
    found = as_activation(partial(node.op, **options), FLOAT32)
    return None if found.op else (x, {"low": found.low, "high": found.high})


#: From the convolution back.
_STAGES: list[tuple[tuple[str, ...], Any]] = [
    (("relu", "relu6", "clip"), _clamp),
    (("add", "elementwise_add"), partial(_by_channel, name="shift")),
    (("multiply",), partial(_by_channel, name="scale")),
]


def _fold(net: Net, conv: Node) -> None:
    x, chain, args, why = conv.args["x"], [conv], dict[str, Any](), None
    for kinds, match in _STAGES:
        node = x.producer
        if node and node.is_elementwise and node.kind in kinds and (found := match(node)):
            why = why or net.why_needed(x, chain[-1])
            x, args, chain = found[0], args | found[1], [*chain, node]
    if not args.keys() & {"scale", "shift"}:
        return
    if any(each is conv.args["x"] for name, each in conv.args.items() if name != "x"):
        why = "the convolution also needs the value itself"
    if x.producer and x.producer.is_elementwise and not net.why_needed(x, chain[-1]):
        why = why or f"it can join {x.producer} at no cost"
    if why:
        net.refuse(f"{chain[1]} before {conv}", why)
        return
    net.change(conv, WITH_PROLOGUE, conv.args | args | {"x": x})
    for node in chain[1:]:
        net.note(f"{node} into {conv}")
        net.remove(node)


def run(net: Net) -> None:
    if backend_for(net.place).choose_isa() in (Isa.avx2, Isa.avx512):
        for node in net:
            if node.kind == "conv2d" and _is_pointwise(node):
                _fold(net, node)
