"""Folds a constant scale or shift of each channel, and so a batch norm, into weights and bias."""

from collections.abc import Callable
from typing import Any

import numpy as np

from registry.core.dtypes import Array, computed_as, is_half
from registry.core.tape import varying
from registry.dispatch.traits import Role
from registry.graph.fusion import producer_with_epilogue
from registry.graph.ir import Net, OpNode, Value, alike, constant

#: From the other operand, and whether the layer's result is the left one. None is no scale.
_SCALE_AND_SHIFT: dict[Role | None, Callable[[Array, bool], tuple[Array | None, Any]]] = {
    Role.ADD: lambda other, first: (None, other),
    Role.SUBTRACT: lambda other, first: (None, -other) if first else (-np.ones_like(other), other),
    Role.MULTIPLY: lambda other, first: (other, 0.0),
    Role.DIVIDE: lambda other, first: (1 / other, 0.0),
}
_LOSES = "the new weights or bias would lose range or precision"
#: Scaled weights round, by about an ULP of any bias that their sums cancel. This is that of 128.
_MOST_BIAS_ULP = 2**-16


def _by_channel(operand: Any, conv: OpNode) -> Array | None:
    """The operand as one number for each output channel, if it is that."""
    [y] = conv.outputs
    array = operand.constant if isinstance(operand, Value) else np.asarray(operand)
    axis = conv.traits.layer and conv.traits.layer.channel_axis(conv)
    if array is None or axis is None or varying(y.shape[axis]):
        return None
    shape = (1,) * (y.ndim - array.ndim) + array.shape
    if array.size != shape[axis]:
        return None
    return np.broadcast_to(array.astype(np.float64).ravel(), y.shape[axis])


def _fold(net: Net, node: OpNode, conv: OpNode, numbers: Array, first: bool) -> str | None:
    """Fold the node into the layer, or say why not. `first` is whether that is its left operand."""
    layer = conv.traits.layer
    assert layer
    name = layer.weight
    weight, bias, dtype = conv.args[name], conv.args["bias"], conv.outputs[0].dtype
    with np.errstate(all="ignore"):
        scale, shift = _SCALE_AND_SHIFT[node.traits.role](numbers, first)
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
                factors = layer.against_weight(conv, scale.astype(computed_as(dtype)))
                args[name] = constant(weight.constant * factors, weight.name)
            args["bias"] = constant((total + shift).astype(dtype), "bias")
    except FloatingPointError:
        return _LOSES
    net.absorb(conv, node, conv.op, args)
    return None


def run(net: Net) -> None:
    for node in net:
        if node.traits.role not in _SCALE_AND_SHIFT:
            continue
        x, y = node.args.values()
        for value, operand in [(x, y), (y, x)][: 1 if node.traits.role is Role.DIVIDE else 2]:
            conv, [result] = producer_with_epilogue(value), node.outputs
            if not conv or not alike(value, result):
                continue
            if (numbers := _by_channel(operand, conv)) is not None:
                if why := net.why_needed(value, node) or _fold(
                    net, node, conv, numbers, value is x
                ):
                    net.refuse(f"{node} after {conv}", why)
                break
