"""Drops the transposes that exports from TensorFlow and JAX put around each convolution.

The nodes between them work on channels-last images. A *region* is a connected set of such nodes,
all of which can work on channels-first ones instead.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from registry.core.dtypes import Array
from registry.onnx import limits
from registry.onnx.conversion import Body, Node

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_ELEMENTWISE = {
    *"Abs Add Clip Div Erf Exp Identity Log Max Min Mul Neg Pow Reciprocal Sqrt Sub Sum".split(),
    *"Elu Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Relu Selu Sigmoid Softplus Tanh".split(),
}
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
#: The new arrays for some of a node's inputs, by position, and its new attributes.
_Change = tuple[dict[int, Array], dict[str, Any]]


def _transposes(node: Node, order: list[int]) -> bool:
    is_whole = len(node.inputs) == len(node.outputs) == 1
    return is_whole and node.kind == "Transpose" and node.attributes.get("perm") == order


def _moved(axes: Any) -> list[int] | None:
    """Where some axes of a channels-last image are in a channels-first one."""
    given = np.ravel(axes).tolist()
    is_valid = given and all(type(each) is int and -4 <= each < 4 for each in given)
    return [_TO_LAST[each] for each in given] if is_valid else None


def _change(node: Node, images: set[str], constants: dict[str, Array]) -> _Change | None:
    """What makes a node work on channels-first images, in the place of those named."""
    fixed = {k: constants[name] for k, name in enumerate(node.inputs) if name in constants}
    others = [name for name in node.inputs if name and name not in constants]
    if not others or not images.issuperset(others) or len(node.outputs) != 1:
        return None
    if any(each.ndim > 4 or each.size > limits.LIST for each in fixed.values()):
        return None  # each node gets a copy of its own
    if node.kind in _ELEMENTWISE:
        shaped = {k: each[(None,) * (4 - each.ndim)] for k, each in fixed.items() if each.ndim}
        return {k: each.transpose(_TO_FIRST) for k, each in shaped.items()}, {}
    if node.kind == "Concat" and not fixed and (axes := _moved(node.attributes.get("axis"))):
        return {}, {"axis": axes[0]}
    if others != node.inputs[:1]:
        return None
    if node.kind == "Pad" and len(node.inputs) <= 3 and np.shape(fixed.get(1, ())) == (8,):
        return {1: fixed[1].reshape(2, 4)[:, _TO_FIRST].ravel()}, {}
    is_reduction = node.kind in _REDUCTIONS and node.attributes.get("keepdims", 1)
    if is_reduction and (axes := _moved(fixed.get(1, node.attributes.get("axes")))):
        return ({1: np.array(axes)}, {}) if 1 in fixed else ({}, {"axes": axes})
    return None


def _regions(links: Iterable[tuple[str, str]], images: set[str]) -> list[set[str]]:
    """The images, in sets that the links connect."""
    neighbours, regions, left = defaultdict(list), [], set(images)
    for one, other in links:
        neighbours[one].append(other)
        neighbours[other].append(one)
    while left:
        regions.append({first := left.pop()})
        pending = [first]
        while pending:
            found = left.intersection(neighbours[pending.pop()])
            left -= found
            regions[-1] |= found
            pending += found
    return regions


def without_transposes(body: Body) -> Body:
    """The body with its regions turned channels-first, wherever that leaves fewer transposes."""
    images, changes, counts = set[str](), dict[str, _Change](), defaultdict[str, int](int)
    links, needed = list[tuple[str, str]](), set(body.outputs)
    for node in body.nodes:
        if _transposes(node, _TO_LAST):
            counts[node.outputs[0]] += 1
            images.add(node.outputs[0])
            needed.update(node.inputs)
        elif _transposes(node, _TO_FIRST) and node.inputs[0] in images:
            counts[node.inputs[0]] += 1
        elif change := _change(node, images, body.constants):
            links += [(name, node.outputs[0]) for name in node.inputs if name in images]
            changes[node.outputs[0]] = change
            images.add(node.outputs[0])
        else:
            needed.update(node.reads)
    regions = _regions(links, images)
    gains = (own for own in regions if sum(counts[name] for name in own) > len(own & needed))
    turned = {name for region in gains for name in region}
    return _turned(body, turned, changes, needed) if turned else body


def _turned(body: Body, images: set[str], changes: dict[str, _Change], needed: set[str]) -> Body:
    """Each image gets a channels-first twin. The image itself is made only if it is `needed`."""
    constants, nodes, twins = dict(body.constants), list[Node](), dict[str, str]()
    taken = {*constants, *body.outputs, *(k for n in body.nodes for k in (*n.reads, *n.outputs))}

    def fresh() -> str:
        name = f"channels first {len(taken)}"
        while name in taken:
            name += "'"
        taken.add(name)
        return name

    for node in body.nodes:
        image = next(iter(node.outputs), "")
        if image not in images:
            is_undone = _transposes(node, _TO_FIRST) and node.inputs[0] in twins
            same = [twins[node.inputs[0]]] if is_undone else []
            nodes.append(Node("Identity", node.name, same, node.outputs, {}) if same else node)
            continue
        if image in changes:
            (arrays, attributes), twins[image] = changes[image], fresh()
            inputs = [twins.get(name, name) for name in node.inputs]
            for k, array in arrays.items():
                inputs[k] = fresh()
                constants[inputs[k]] = array
            attributes = node.attributes | attributes
            nodes.append(Node(node.kind, node.name, inputs, [twins[image]], attributes))
        else:
            twins[image] = node.inputs[0]
        if image in needed:
            nodes.append(Node("Transpose", node.name, [twins[image]], [image], {"perm": _TO_LAST}))
    return Body(constants, nodes, body.outputs)
