"""Makes one node of a layer norm or RMS norm that is spelled out, or is between transposes."""

from typing import Any, NamedTuple

import numpy as np

from registry.backends import loader
from registry.core.dtypes import FLOAT32
from registry.core.keys import Place
from registry.core.tape import Taped, simplest, stays_equal
from registry.dispatch.traits import Role
from registry.graph.fusion import NO_COMPILER
from registry.graph.ir import Net, OpNode, Value, alike, constant, made_by
from registry.graph.passes import dead_code
from registry.graph.patterns import Rewriter, number_in, order_of, primitive_of, sole_reader
from registry.ops._channel_norm import channel_norm
from registry.ops._norms import layer_norm, rms_norm


class _Norm(NamedTuple):
    x: Value
    axis: int
    eps: float
    is_centred: bool
    weight: Value | None = None
    bias: Value | None = None


def _either_way(name: str, value: Any) -> list[tuple[Any, ...]]:
    """The operands in both orders, if this operation of two makes the value."""
    own, operands = primitive_of(value)
    return [operands, operands[::-1]] if own == name else []


def _averaged(value: Any) -> tuple[Value, int] | None:
    """What a value is the mean of, and along which one axis."""
    node = made_by(value, Role.MEAN) if isinstance(value, Value) else None
    if not (node and node.args["keepdims"] and np.size(axes := node.args["axis"]) == 1):
        return None
    return None if axes is None else (node.operand, int(np.ravel(axes)[0]) % value.ndim)


def _quotients(value: Value) -> list[tuple[Any, ...]]:
    """The dividend and the divisor, of a division or a product with a reciprocal."""
    name, operands = primitive_of(value)
    found = [operands] if name == "divide" else []
    for x, factor in _either_way("multiply", value):
        name, operands = primitive_of(factor)
        found += [(x, operands[1])] if name == "divide" and number_in(operands[0]) == 1 else []
    return found


def _is_square(square: Value, x: Any) -> bool:
    name, operands = primitive_of(square)
    if name == "power":
        return operands[0] is x and number_in(operands[1]) == 2
    return (name, operands) == ("multiply", (x, x))


def _normalized(value: Value) -> _Norm | None:
    """The norm that a value is, before any weight or bias."""
    for x, root in _quotients(value):
        name, inside = primitive_of(root)
        for variance, eps in _either_way("add", inside[0]) if name == "sqrt" else ():
            squares, number = _averaged(variance), number_in(eps)
            if not (squares and number is not None and _is_square(squares[0], x)):
                continue
            name, parts = primitive_of(x)
            is_centred = name == "subtract" and _averaged(parts[1]) == (parts[0], squares[1])
            if alike(x, value) and x.dtype in (np.float32, np.float64):
                return _Norm(parts[0] if is_centred else x, squares[1], number, is_centred)
    return None


def _lies_along(operand: Any, x: Value, axis: int) -> bool:
    """Whether an operand has one value for each position along an axis of x."""
    if not (isinstance(operand, Value) and x.ndim - axis <= operand.ndim <= x.ndim):
        return False
    shape = [x.shape[k] if k == axis else 1 for k in range(x.ndim - operand.ndim, x.ndim)]
    return operand.dtype == x.dtype and stays_equal(list(operand.shape), shape)


def _takes_channels(net: Net, x: Value) -> bool:
    is_image = x.ndim == 4 and type(simplest(x.shape[1])) is not Taped
    return is_image and x.dtype == FLOAT32 and net.place == Place.cpu


def _spelled_out(net: Net, node: OpNode) -> tuple[OpNode, _Norm] | None:
    """The norm whose division this node is, and its last node."""
    if not (norm := _normalized(node.outputs[0])):
        return None
    if norm.axis != norm.x.ndim - 1 and not (
        norm.axis == 1 and norm.is_centred and _takes_channels(net, norm.x)
    ):
        return None
    for name, part in [("multiply", "weight"), ("add", "bias")][: 1 + norm.is_centred]:
        reader = sole_reader(net, node.outputs[0])
        for x, operand in _either_way(name, reader.outputs[0]) if reader else ():
            if reader and x is node.outputs[0] and _lies_along(operand, norm.x, norm.axis):
                node, norm = reader, norm._replace(**{part: operand})
                break
    return node, norm


def _between_transposes(net: Net, node: OpNode) -> tuple[OpNode, _Norm] | None:
    """A layer norm that is given an image with its channels last, and whose result goes back."""
    if node.traits.role is not Role.LAYER_NORM or not isinstance(eps := node.args["eps"], float):
        return None
    x, weight, bias = (node.args[name] for name in node.traits.arrays)
    if not (_lies_along(weight, x, 3) and _lies_along(bias, x, 3)):
        return None
    before, after = made_by(x, Role.PERMUTE), sole_reader(net, node.outputs[0])
    if not (before and after and after.traits.role is Role.PERMUTE):
        return None
    is_there_and_back = (order_of(before), order_of(after)) == ((0, 2, 3, 1), (0, 3, 1, 2))
    if is_there_and_back and _takes_channels(net, before.operand):
        return after, _Norm(before.operand, 1, eps, True, weight, bias)
    return None


def _rewrite(net: Net, last: OpNode, norm: _Norm) -> None:
    made, (x, axis, eps, is_centred, *given) = Rewriter(net, last), norm
    is_last = axis == x.ndim - 1
    weight, bias = (
        made.reshape(own, (x.shape[axis],))
        if own
        else constant(np.full(() if is_last else x.shape[axis], otherwise, x.dtype))
        for own, otherwise in zip(given, (1, -0.0), strict=True)
    )
    op = channel_norm if not is_last else layer_norm if is_centred else rms_norm
    net.note(f"the nodes up to {last} are a {op.name}")
    made.finish(made.call(op, x, weight, *[bias] * is_centred, eps))


def run(net: Net) -> None:
    found = (_spelled_out(net, node) or _between_transposes(net, node) for node in net)
    if not (norms := dict(filter(None, found))):
        return
    if not loader.can_compile(net.place):
        return net.refuse(f"{len(norms)} norms", NO_COMPILER)
    for node in net:
        net.add(node)
        if node in norms:
            _rewrite(net, node, norms[node])
    dead_code.run(net)
