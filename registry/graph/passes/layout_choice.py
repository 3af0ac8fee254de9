"""Keeps images in the CPU's blocked layout from the first convolution for as long as ops allow.

A value is reordered at most once, however many nodes need it in the other layout. CUDA's kernels
address any layout, so there everything stays plain.
"""

from dataclasses import replace

import numpy as np

from registry.backends.interface import backend_for
from registry.core.keys import VECTOR_BYTES, Layout
from registry.dispatch.op import Transform
from registry.graph.ir import REORDER, Net, Node, Value, mapped
from registry.ops._channels import PICK

_PREFER_BLOCKS = ("conv2d", "conv2d_transpose", "max_pool2d", "avg_pool2d")


def _can_follow(node: Node) -> bool:
    """Whether the node works on blocked inputs as they are."""
    if any(each.ndim != 4 for each in node.outputs):
        return False
    if isinstance(node.op, Transform) or node.kind in ("concat", "split"):
        return True
    x, [y, *_] = node.args.get("x"), node.outputs
    if node.kind == "softmax":
        return bool(node.args["axis"] % 4 != 1)
    if node.kind in ("sum", "mean", "max"):
        return node.args["axis"] is not None and 1 not in np.asarray(node.args["axis"], int) % 4
    return node.kind in ("resize", "pad") and x is not None and x.shape[1] == y.shape[1]


def _wanted(node: Node, blocked: Layout) -> tuple[Layout, list[Value]]:
    """The layout of the node's outputs, and the inputs that should share it."""
    if node.op is PICK:
        return blocked, node.inputs
    if node.kind in _PREFER_BLOCKS:
        x, residual = node.args["x"], node.args.get("residual")
        stem = node.kind == "conv2d" and x.shape[1] < 8 and node.args["groups"] == 1
        if node.kind == "conv2d_transpose" and node.outputs[0].shape[1] <= 4 and not residual:
            return Layout.plain, []  # a mask or a colour image, which a block would mostly pad
        if "pool" in node.kind and x.shape[1] == 1 and x.layout == Layout.plain:
            return Layout.plain, []
        whole = residual and residual.shape == node.outputs[0].shape
        return blocked, [x] * (not stem) + [residual] * bool(whole)
    images = [each for each in node.inputs if each.ndim == 4]
    if not _can_follow(node):
        return Layout.plain, images
    if isinstance(node.op, Transform):  # the op itself deals with one that is broadcast
        images = [each for each in images if each.shape[1] == node.outputs[0].shape[1]]
    moving = [each for each in images if each.constant is None]
    in_blocks = sum(each.size * (1 if each.layout == blocked else -1) for each in moving)
    layout = blocked if moving and in_blocks >= 0 else Layout.plain
    return layout, [] if node.kind == "concat" else images


def run(net: Net) -> None:
    if not (isa := backend_for(net.place).choose_isa()):
        return
    blocked = Layout.nChw16c if VECTOR_BYTES[isa] == 64 else Layout.nChw8c
    copies: dict[Value, Value] = {}

    def in_layout(value: Value, layout: Layout) -> Value:
        if value.layout == layout:
            return value
        if value not in copies:
            copies[value] = replace(value, layout=layout, readers={}, parent=None, view=None)
            if value.constant is None:
                net.add(Node(REORDER, {"x": value}, [copies[value]], value.name))
                net.note(f"{value.name!r} is reordered from {value.layout} to {layout}")
        return copies[value]

    for node in net:
        layout, inputs = _wanted(node, blocked)
        moved = {value: in_layout(value, layout) for value in inputs}
        args = {
            name: each
            if name in ("weight", "bias")
            else mapped(lambda v, to=moved: to.get(v, v), each)  # type: ignore[misc]
            for name, each in node.args.items()
        }
        net.change(node, node.op, args)
        net.add(node)
        for value in node.outputs:
            value.layout = layout
            value.parent = value.parent and node.args["x"]
    net.outputs = {name: in_layout(value, Layout.plain) for name, value in net.outputs.items()}
