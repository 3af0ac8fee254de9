"""Folds a constant scale or shift of each channel, and so a batch norm, into weights and bias."""

from typing import Any

import numpy as np

from registry.core.dtypes import Array, computed_as, is_half
from registry.graph.fusion import producer_with_epilogue
from registry.graph.ir import Net, Node, Value, constant

_KINDS = ("add", "elementwise_add", "subtract", "multiply", "divide")
_LOSES = "the new weights or bias would lose range or precision"
#: Scaled weights round, by about an ULP of any bias that their sums cancel. This is that of 128.
_MOST_BIAS_ULP = 2**-16


def _by_channel(operand: Any, conv: Node) -> Array | None:
    """The operand as one number for each output channel, if it is that."""
    [y] = conv.outputs
    array = operand.constant if isinstance(operand, Value) else np.asarray(operand)
    if array is None or not y.ndim or (conv.kind == "matmul" and conv.args["b"].ndim < 2):
        return None
    axis, shape = (
        y.ndim - 1 if conv.kind == "matmul" else 1,
        (1,) * (y.ndim - array.ndim) + array.shape,
    )
    if array.size != shape[axis]:
        return None
    return np.broadcast_to(array.astype(np.float64).ravel(), y.shape[axis])


def _scaled(conv: Node, weight: Array, scale: Array) -> Array:
    factors = scale.astype(computed_as(weight.dtype))
    if conv.kind == "conv2d":
        factors = factors[:, None, None, None]
    elif conv.kind == "conv2d_transpose":
        groups = conv.args["groups"]
        factors = factors.reshape(groups, -1, 1, 1).repeat(len(weight) // groups, axis=0)
    scaled: Array = weight * factors
    return scaled


def _fold(net: Net, node: Node, conv: Node, numbers: Array, first: bool) -> str | None:
    name = "b" if conv.kind == "matmul" else "weight"
    weight, bias, dtype = conv.args[name], conv.args["bias"], conv.outputs[0].dtype
    with np.errstate(all="ignore"):
        scale, shift = {
            "multiply": (numbers, 0.0),
            "divide": (1 / numbers, 0.0),
            "subtract": (None, -numbers) if first else (-np.ones_like(numbers), numbers),
        }.get(node.kind, (None, numbers))
    if conv.args["activation"] or (scale is not None and conv.args["residual"]):
        return "it already has an activation or a residual"
    if (bias and bias.constant is None) or (scale is not None and weight.constant is None):
        return "its weights or bias are not constant"
    if scale is not None and (
        is_half(dtype) or weight.dtype != dtype or not np.isfinite(scale).all()
    ):
        return _LOSES
    args = dict(conv.args)
    total = np.zeros_like(numbers) if bias is None else bias.constant.astype(np.float64).ravel()
    try:
        with np.errstate(all="ignore", over="raise"):
            if scale is not None:
                total = total * scale
                if (abs(total) * np.finfo(dtype).eps > _MOST_BIAS_ULP).any():
                    return "the scaled bias is so large that it may have to cancel the sums"
                args[name] = constant(_scaled(conv, weight.constant, scale), weight.name)
            args["bias"] = constant((total + shift).astype(dtype), "bias")
    except FloatingPointError:
        return _LOSES
    net.absorb(conv, node, conv.op, args)
    return None


def run(net: Net) -> None:
    for node in net:
        if node.kind not in _KINDS or not node.is_elementwise:
            continue
        x, y = node.args.values()
        for value, operand in [(x, y), (y, x)][: 1 if node.kind == "divide" else 2]:
            conv, [result] = producer_with_epilogue(value), node.outputs
            if not conv or (value.shape, value.dtype) != (result.shape, result.dtype):
                continue
            if (numbers := _by_channel(operand, conv)) is not None:
                if why := net.why_needed(value, node) or _fold(
                    net, node, conv, numbers, value is x
                ):
                    net.refuse(f"{node} after {conv}", why)
                break
