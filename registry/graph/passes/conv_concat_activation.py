"""Rewrites act(concat(conv, conv, ...)) so that each convolution applies the activation."""

from typing import Any

from registry.dispatch.traits import Role
from registry.graph import fusion
from registry.graph.ir import Net, OpNode, Value, made_by
from registry.graph.passes.elementwise_chains import merge_one


def _epilogues(net: Net, concat: OpNode, node: OpNode) -> dict[OpNode, Any] | str:
    """Each convolution's new activation, or why the graph must stay as it is."""
    [joined] = concat.outputs
    if why := net.why_needed(joined, node) or fusion.why_no_activation(node):
        return why
    found = {}
    for value in concat.inputs:
        conv = fusion.producer_with_epilogue(value)
        if conv is None or value.dtype != joined.dtype:
            return f"{value.name!r} is not a convolution's result in {joined.dtype}"
        found[conv] = net.why_needed(value, concat) or fusion.epilogue(net, conv, node)
        if isinstance(found[conv], str):
            return str(found[conv])
    return found


def _source(value: Value) -> Value:
    """The input of the elementwise function of one array that makes a value, or else the value."""
    node = value.producer
    return node.inputs[0] if node and node.is_elementwise and len(node.inputs) == 1 else value


def _join_spelled_out(net: Net, node: OpNode) -> None:
    """Merge an activation that an exporter has spelled out, as in x * sigmoid(x), into one node."""
    sources = set(map(_source, node.inputs))
    concat = made_by(joined := sources.pop(), Role.JOIN)
    if sources or not concat or len(joined.readers) < 2:
        return
    if all(each.is_elementwise for each in joined.readers):
        while any(each is not joined for each in node.inputs) and merge_one(net, node):
            continue


def run(net: Net) -> None:
    for node in net:
        if node.is_elementwise:
            _join_spelled_out(net, node)
    for node in net:
        concat = made_by(node.inputs[0], Role.JOIN) if node.is_elementwise else None
        if not concat:
            continue
        outcome = _epilogues(net, concat, node)
        if isinstance(outcome, str):
            net.refuse(f"{node} after {concat}", outcome)
            continue
        for conv, activation in outcome.items():
            conv.args["activation"] = activation
        net.note(f"{node} into the {len(outcome)} convolutions before {concat}")
        net.change(node, concat.op, concat.args)
        node.name = concat.name
        net.remove(concat)
