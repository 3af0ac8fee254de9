"""Keeps images in the CPU's blocked layout from the first convolution for as long as ops allow.

A value is reordered at most once, however many nodes need it in the other layout. CUDA's kernels
address any layout, so there everything stays plain.
"""

from collections.abc import Collection

from registry.backends.interface import backend_for
from registry.core.keys import VECTOR_BYTES, Layout
from registry.dispatch.traits import PLAIN
from registry.graph.ir import REORDER, Net, OpNode, Value, mapped, typical_size, values_in


def _wanted(node: OpNode, blocked: Layout) -> tuple[Layout, Collection[str], list[Value]]:
    """The layout of the node's outputs, and the parameters and inputs that should share it."""
    is_image = all(each.ndim == 4 for each in node.outputs)
    in_blocks, names = node.traits.blocking(node) if is_image else PLAIN
    names = node.args.keys() if names is None else names
    images = [each for each in node.inputs if each.ndim == 4]
    if is_image and node.traits.elementwise:  # the op itself deals with one that is broadcast
        images = [each for each in images if each.shape[1] == node.outputs[0].shape[1]]
    if in_blocks is None:
        moving = [each for each in images if each.constant is None]
        lead = sum(typical_size(each) * (1 if each.layout == blocked else -1) for each in moving)
        in_blocks = bool(moving) and lead >= 0
    given = set(values_in([node.args[name] for name in names]))
    return blocked if in_blocks else Layout.plain, names, [each for each in images if each in given]


def run(net: Net) -> None:
    if not (isa := backend_for(net.place).choose_isa()):
        return
    blocked = Layout.nChw16c if VECTOR_BYTES[isa] == 64 else Layout.nChw8c
    copies: dict[Value, Value] = {}

    def in_layout(value: Value, layout: Layout) -> Value:
        if value.layout == layout:
            return value
        if value not in copies:
            copies[value] = Value(
                value.name, value.shape, value.dtype, value.constant, layout=layout
            )
            if value.constant is None:
                net.add(OpNode(REORDER, {"x": value}, [copies[value]], value.name))
                net.note(f"{value.name!r} is reordered from {value.layout} to {layout}")
        return copies[value]

    for node in net:
        layout, names, inputs = _wanted(node, blocked)
        moved = {value: in_layout(value, layout) for value in inputs}
        args = {
            name: mapped(lambda v, to=moved: to.get(v, v), node.args[name])  # type: ignore[misc]
            for name in names
        }
        net.change(node, node.op, node.args | args)
        net.add(node)
        for value in node.outputs:
            value.layout = layout
            value.parent = value.parent and node.operand
    net.outputs = {name: in_layout(value, Layout.plain) for name, value in net.outputs.items()}
