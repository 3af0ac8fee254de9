"""Makes the sum of a convolution's result and another tensor part of that convolution's store."""

from registry.dispatch.traits import Role
from registry.graph.fusion import producer_with_epilogue
from registry.graph.ir import Net, alike


def run(net: Net) -> None:
    for node in net:
        if node.traits.role is not Role.ADD or len(node.inputs) != 2:
            continue
        [result] = node.outputs
        if not all(alike(each, result) for each in node.inputs):
            continue
        refusals = []
        for value, other in node.inputs, node.inputs[::-1]:
            if conv := producer_with_epilogue(value):
                taken = conv.args["residual"] or conv.args["activation"]
                why = "it already has an activation or a residual" if taken else None
                if not (why := why or net.why_needed(value, node)):
                    net.absorb(conv, node, conv.op, conv.args | {"residual": other})
                    break
                refusals.append((f"{node} after {conv}", why))
        else:
            for refusal in refusals:
                net.refuse(*refusal)
