"""Lets a concat's inputs be written, and a split's outputs be read, where they lie in the whole."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from registry.core.tape import same
from registry.dispatch.traits import Role
from registry.graph.ir import COPY, VIEW, Net, OpNode, Value
from registry.tensor.layout import BLOCKS, LaidOutArray


def _places(whole: Value, axis: int, parts: Sequence[Value]) -> Iterator[tuple[Value, slice]]:
    start = 0
    for part in parts:
        yield part, slice(start, start := start + part.shape[axis])


def _why_not(whole: Value, axis: int, part: Value, taken: slice) -> str | None:
    if (part.layout, part.dtype) != (whole.layout, whole.dtype):
        return "its layout or dtype differs"
    if (block := BLOCKS.get(whole.layout)) and axis == 1:
        aligned = taken.start % block == 0 and (
            taken.stop % block == 0 or taken.stop == whole.shape[1]
        )
        return None if aligned else f"channels {taken.start} to {taken.stop} cut through a block"
    return None if block or same(math.prod(whole.shape[:axis]), 1) else "it would not be contiguous"


def _put_inside(part: Value, whole: Value, axis: int, taken: slice) -> Value:
    part.parent, part.view = whole, partial(LaidOutArray.part, axis=axis, taken=taken)
    return part


def _concat(net: Net, node: OpNode) -> None:
    [whole], views, copies = node.outputs, [], []
    axis = node.args["axis"] % whole.ndim
    for part, taken in _places(whole, axis, node.operand):
        why = _why_not(whole, axis, part, taken)
        if not why and (part.parent or not part.producer):
            why = "it is an input, a constant or part of another tensor"
        if not why and part.producer and not part.producer.traits.writes_into_slices:
            why = f"{part.producer} cannot write into a slice"
        if why:
            net.refuse(f"{part.name!r} inside {node}", why)
            place = Value(part.name, part.shape, whole.dtype, layout=whole.layout)
            copies.append(
                OpNode(COPY, {"x": part}, [_put_inside(place, whole, axis, taken)], node.name)
            )
        else:
            views.append(_put_inside(part, whole, axis, taken))
    if views:
        net.note(f"{len(views)} inputs of {node} are written in place")
        net.change(node, VIEW, {"xs": views + [net.add(each).outputs[0] for each in copies]})


def _split(net: Net, node: OpNode) -> None:
    whole = node.operand
    axis = node.args["axis"] % whole.ndim
    places = list(_places(whole, axis, node.outputs))
    reasons = [_why_not(whole, axis, *place) for place in places]
    if whole.constant is not None or all(reasons):
        net.refuse(node, reasons[0] or "its input is a constant")
        return
    net.note(f"{reasons.count(None)} outputs of {node} are read in place")
    net.remove(node)
    for (part, taken), why in zip(places, reasons, strict=True):
        inside = Value(part.name, part.shape, part.dtype, layout=whole.layout) if why else part
        net.add(OpNode(VIEW, {"x": whole}, [_put_inside(inside, whole, axis, taken)], node.name))
        if why:
            net.refuse(f"{part.name!r} inside {node}", why)
            net.add(OpNode(COPY, {"x": inside}, [part], node.name))


def run(net: Net) -> None:
    for node in net:
        if node.traits.role is Role.JOIN:
            _concat(net, node)
        net.add(node)
        if node.traits.role is Role.SPLIT:
            _split(net, node)
