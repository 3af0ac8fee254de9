"""Drops the nodes that no output depends on."""

from registry.graph.ir import Net


def run(net: Net) -> None:
    outputs, count = set(net.outputs.values()), 0
    for node in reversed(list(net)):
        if not any(value.readers or value in outputs for value in node.outputs):
            net.remove(node)
            count += 1
    if count:
        net.note(f"{count} unused nodes dropped")
