"""Which nodes treat each index of the first axis by itself, as a CNN's layers treat images."""

from typing import Any

from registry.dispatch.op import Transform
from registry.graph.ir import REORDER, VIEW, Node, Value
from registry.ops._channels import PICK
from registry.ops._movement import margins_of
from registry.ops._resize import Proportional, stretches
from registry.ops._shapes import as_axes


def _follows(given: Any, result: Value) -> bool:
    """Whether an operand that is broadcast has the result's own images, or is the same for all."""
    if not isinstance(given, Value):
        return True
    if given.constant is None:
        return given.ndim == result.ndim
    return given.ndim < result.ndim or given.shape[0] == 1


def _is_fixed(given: Value | None) -> bool:
    return given is None or given.constant is not None


def _keeps_images_apart(node: Node) -> bool:
    args, [y, *_] = node.args, node.outputs
    if isinstance(node.op, Transform):
        return all(_follows(each, y) for each in args.values())
    if node.kind in ("conv2d", "conv2d_transpose", "matmul"):
        x, weight = (args["a"], args["b"]) if node.kind == "matmul" else (args["x"], args["weight"])
        is_layer = not _is_fixed(x) and _is_fixed(weight) and _is_fixed(args["bias"])
        operands = (args.get(name) for name in ("residual", "scale", "shift"))
        in_rows = node.kind != "matmul" or x.ndim >= 2 >= weight.ndim
        return is_layer and in_rows and all(_follows(each, y) for each in operands)
    if any(map(_is_fixed, node.inputs)):
        return False
    if node.op is PICK or node.kind in (REORDER, "max_pool2d", "avg_pool2d"):
        return True
    shape = node.inputs[0].shape
    if node.kind in ("concat", "split", "softmax", "sum", "mean", "max"):
        return args["axis"] is not None and 0 not in as_axes(shape, args["axis"], "axis")
    if node.kind == "transpose":
        return args["perm"] is not None and as_axes(shape, args["perm"], "perm")[0] == 0
    return node.kind == "pad" and margins_of(args["pads"], shape, args["axes"])[0] == (0, 0)


def _resized(args: dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(args["sizes"], Proportional):
        return None
    shape = args["x"].shape
    named = stretches(shape, args["sizes"], args["scales"], args["axes"])
    sizes = {axis: each.span for axis, each in named.items()}
    if sizes.get(0, shape[0]) != shape[0]:
        return None
    if args["sizes"] is None:
        return args
    return args | {"sizes": [*(sizes | {0: 1}).values()], "axes": [*(sizes | {0: 1})]}


def arguments_for_one(node: Node) -> dict[str, Any] | None:
    """Its arguments for a batch of one, or None if it may mix images.

    Its outputs, and the inputs that are not constants, all have the batch as their first axis.
    """
    if node.op == VIEW:
        return node.args | {"shape": (1, *node.args["shape"][1:])} if "shape" in node.args else None
    if node.kind == "resize" and not isinstance(node.op, Transform):
        return _resized(node.args)
    return node.args if _keeps_images_apart(node) else None
