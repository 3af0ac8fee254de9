"""Drops the copy that a transpose, slice or split makes, where its neighbours take any strides."""

from functools import partial

import numpy as np

from registry.core.dtypes import Shape
from registry.core.keys import Layout
from registry.core.tape import stays_equal
from registry.dispatch.traits import Role
from registry.graph.ir import COPY, VIEW, Net, OpNode, Value, made_by, values_in
from registry.graph.patterns import order_of, sole_reader, without_ones
from registry.tensor.layout import LaidOutArray


def _only_splits(before: Shape, after: Shape) -> bool:
    """Whether a reshape joins no axes, and so is a view whatever the strides are."""
    sizes, covered = without_ones(before), 1
    for size in after:
        covered *= size
        if sizes and stays_equal(covered, sizes[0]):
            sizes, covered = sizes[1:], 1
    return not sizes


def _is_free(net: Net, value: Value) -> bool:
    """Whether a value is plain and has no place yet, and all that read it take any strides."""
    return value.layout == Layout.plain and not value.parent and _may_be_strided(net, value)


def _may_be_strided(net: Net, value: Value) -> bool:
    pending = [value]
    while pending:
        if (own := pending.pop()) in net.outputs.values() or own.layout != Layout.plain:
            return False
        for node in own.readers:
            role, result = node.traits.role, node.outputs[0]
            if role is Role.RESHAPE and not _only_splits(own.shape, result.shape):
                return False
            if node.traits.is_view and "x" in node.args:
                pending.append(result)
            elif node.op is not COPY and role not in (Role.PERMUTE, Role.SPLIT):
                names = node.args.keys() - set(node.traits.reads_strides)
                if own in values_in([node.args[name] for name in names]):
                    return False
    return True


def _transposed(laid: LaidOutArray, order: tuple[int, ...]) -> LaidOutArray:
    return LaidOutArray(laid.array.transpose(order))


def _reshaped(laid: LaidOutArray, shape: Shape) -> LaidOutArray:
    return LaidOutArray(laid.array.reshape(shape))


def _write_in_place(net: Net, node: OpNode) -> bool:
    """Let a transpose's input be written where it lies in the result, even by way of a reshape."""
    x, [y] = node.operand, node.outputs
    reshape = made_by(x, Role.RESHAPE)
    first = reshape.operand if reshape else x
    if not (first.producer and first.producer.traits.writes_strides) or first.parent:
        return False
    if not (sole_reader(net, x) and sole_reader(net, first) and _only_splits(x.shape, first.shape)):
        return False
    x.parent, x.view = y, partial(_transposed, order=tuple(np.argsort(order_of(node)).tolist()))
    net.change(node, VIEW, {"xs": [x]})
    if reshape:
        first.parent, first.view = x, partial(_reshaped, shape=first.shape)
        net.change(reshape, VIEW, {"xs": [first]})
    return True


def _read_in_place(net: Net, node: OpNode) -> bool:
    x, role = node.operand, node.traits.role
    if not all(_is_free(net, each) and each.dtype == x.dtype for each in node.outputs):
        return False
    start = 0
    for y in node.outputs:
        y.parent = x
        if role is Role.SPLIT:
            axis = node.args["axis"] % x.ndim
            taken = slice(start, start := start + y.shape[axis])
            y.view = partial(LaidOutArray.part, axis=axis, taken=taken)
        else:
            y.view = partial(_transposed, order=order_of(node) if role else tuple(range(x.ndim)))
    net.change(node, VIEW, {"x": x})
    return True


def run(net: Net) -> None:
    for node in reversed(list(net)):
        role = node.traits.role
        if node.op is not COPY and role not in (Role.PERMUTE, Role.SPLIT):
            continue
        values, name = [node.operand, *node.outputs], repr(node)
        if any(each.layout != Layout.plain or each.constant is not None for each in values):
            continue
        if (role is Role.PERMUTE and _write_in_place(net, node)) or _read_in_place(net, node):
            net.note(f"{name} copies nothing")
