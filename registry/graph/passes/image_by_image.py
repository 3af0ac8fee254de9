"""Runs a batch's first layers on one image at a time, so that their tensors stay in the cache.

Later layers, whose weights outweigh their tensors, keep the whole batch and fetch those once.
"""

from dataclasses import replace
from typing import Any

from registry.backends.interface import backend_for
from registry.core.tape import greatest, hold_magnitude, present, same, total
from registry.graph.ir import STACK, Net, OpNode, Value, mapped, typical_size
from registry.tensor.layout import LaidOutArray

#: A node that moves less than this for the whole batch is served by the cache anyway.
CACHE_BYTES = 4 * 2**20
#: A launch takes about as long as fetching this much from memory.
LAUNCH_BYTES = 64 * 2**10


def _separable(net: Net, images: int) -> dict[OpNode, dict[str, Any]]:
    """The nodes that depend on one image of the inputs alone, with their arguments for it."""
    batched = {each for each in net.inputs.values() if same(each.shape[:1], (images,))}
    nodes = {}
    for node in net:
        moving = [each for each in node.inputs if each.constant is None]
        keeps = all(same(each.shape[:1], (images,)) for each in node.outputs)
        if moving and keeps and batched.issuperset(moving) and node.traits.separates_images(node):
            nodes[node] = node.args | node.traits.for_one_image(node)
            batched.update(node.outputs)
    return nodes


def _bytes_now(value: Value) -> int:
    return int(present(value.nbytes))


def _best_count(net: Net, nodes: list[OpNode], images: int) -> int:
    """How many of the nodes to take, for the least traffic to memory. What is left is copied."""
    unread: dict[Value, int] = {}
    outputs, saved, best = set(net.outputs.values()), 0, (0, 0)
    for count, node in enumerate(nodes, 1):
        values = [*node.inputs, *node.outputs]
        moving = [each for each in values if each.constant is None]
        moved = sum(map(_bytes_now, moving))
        fetched = sum(map(_bytes_now, values)) - moved + LAUNCH_BYTES
        saved += moved * (moved > CACHE_BYTES) - (images - 1) * fetched
        for value in moving:
            if value not in unread:
                unread[value] = len(value.readers) + (value in outputs)
                saved -= 2 * _bytes_now(value)
            unread[value] -= node in value.readers
            saved += 2 * _bytes_now(value) * (not unread[value])
        best = max(best, (saved, count))
    return best[1]


def _for_one(value: Value, source: Value | None) -> Value:
    one = replace(value, shape=(1, *value.shape[1:]), readers={}, producer=None)
    if value.parent:
        one.parent, one.view = source, lambda laid: LaidOutArray(laid.array.reshape(one.shape))
    return one


def run(net: Net) -> None:
    largest = max(
        net.inputs.values(), key=lambda k: typical_size(k) * k.dtype.itemsize, default=None
    )
    if not backend_for(net.place).works_in_cache or not largest or not largest.ndim:
        return
    if same(images := largest.shape[0], 1):
        return
    moved = (total(k.nbytes for k in (*n.inputs, *n.outputs) if k.constant is None) for n in net)
    busiest, head = greatest(0, *moved) * (images > 1), []
    hold_magnitude(busiest, CACHE_BYTES)
    if present(busiest) > CACHE_BYTES:
        hold_magnitude(images, 2, bits=2)
    if present(images) > 1:
        separable = _separable(net, images)
        head = list(separable)[: _best_count(net, list(separable), present(images))]
    if not head:
        if present(images) > 1:
            net.note("a batch of ", images, ": no layers would gain", made=False)
        return
    ones: dict[Value, Value] = {}
    for node in head:
        for value in node.inputs:
            if value.constant is None and value not in ones:
                ones[value] = _for_one(value, None)
        args = separable[node]
        args = {name: mapped(lambda v: ones.get(v, v), each) for name, each in args.items()}
        ones.update({value: _for_one(value, args[node.traits.arrays[0]]) for value in node.outputs})
        node.outputs = [ones[value] for value in node.outputs]
        net.change(node, node.op, args)
    taken, outputs = set(head), set(net.outputs.values())
    tail = [node for node in net if node not in taken]
    # The loop ends at its last stack, so it has one even if nothing reads these layers.
    left = [whole for whole in ones if whole.readers or whole in outputs] or list(ones)[-1:]
    for whole in left:
        whole.parent = whole.view = None
    stacks = [OpNode(STACK, {"x": ones[whole]}, [whole], whole.name) for whole in left]
    for node in *head, *stacks, *tail:
        net.add(node)
    net.images, net.by_image = images, {name for name, each in net.inputs.items() if each in ones}
    net.inputs = {name: ones.get(each, each) for name, each in net.inputs.items()}
    net.note(f"the {len(head)} nodes up to {head[-1]} run on each of ", images, " images in turn")
