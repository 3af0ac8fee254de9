"""Merges elementwise nodes into one transform, or into a convolution's epilogue."""

from registry.backends import loader
from registry.graph import fusion
from registry.graph.ir import Net, OpNode, typical_size

#: Well inside what one kernel can take.
_MOST_ARGUMENTS = 24


def _why_not(net: Net, earlier: OpNode, node: OpNode) -> str | None:
    [value], [result] = earlier.outputs, node.outputs
    if typical_size(value) < typical_size(result):
        return "the first would be computed again for each element that it is broadcast to"
    ops = earlier.traits.fused_ops + node.traits.fused_ops
    if len(earlier.args) + len(node.args) > _MOST_ARGUMENTS or ops > fusion.MOST_FUSED_OPS:
        return "the formula would be too large"
    if value.dtype.kind in "iu" and node.traits.checks_integers:
        return "an integer exponent is checked before the launch"
    return net.why_needed(value, node) or (
        None if loader.can_compile(net.place) else fusion.NO_COMPILER
    )


def merge_one(net: Net, node: OpNode) -> bool:
    for value in node.inputs:
        earlier = value.producer
        if earlier and earlier.is_elementwise and not _why_not(net, earlier, node):
            net.absorb(earlier, node, *fusion.joined([earlier, node]))
            return True
    return False


def run(net: Net) -> None:
    for node in net:
        while node.is_elementwise and merge_one(net, node):
            continue
    for node in net:
        fusion.fuse_activation(net, node)
        for earlier in (value.producer for value in node.inputs if node.is_elementwise):
            if earlier and earlier.is_elementwise and (why := _why_not(net, earlier, node)):
                net.refuse(f"{node} after {earlier}", why)
