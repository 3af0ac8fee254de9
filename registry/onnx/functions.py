"""Replaces the calls of a model's own functions with their nodes."""

import graphlib
from collections.abc import Iterable, Iterator

import onnx
from onnx import inliner

from registry.core.errors import ModelError, UnsupportedError
from registry.onnx import limits

_Name = tuple[str, str, str]


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for each in node.attribute:
            for graph in (each.g, *each.graphs):
                yield from _all_nodes(graph.node)


def _callee(node: onnx.NodeProto) -> _Name:
    return node.domain, node.op_type, node.overload


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with no functions. What they grow to is checked first, since calls multiply."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    if len(functions) < len(model.functions):
        raise ModelError("a function is defined twice")
    bodies = {name: list(_all_nodes(each.node)) for name, each in functions.items()}
    top = list(_all_nodes(model.graph.node))
    calls = [node for body in (top, *bodies.values()) for node in body if _callee(node) in bodies]
    passed = [each for node in calls for each in node.attribute]
    passed += [each for function in model.functions for each in function.attribute_proto]
    if any(each.HasField("g") or each.graphs for each in passed):
        raise UnsupportedError("a function that takes a graph is not supported")
    largest = max((each.ByteSize() for each in passed), default=0)
    #: The nodes and the bytes that a call of each function becomes.
    grown: dict[_Name, tuple[int, int]] = {}

    def total(nodes: list[onnx.NodeProto], stored: int) -> tuple[int, int]:
        inner = [grown.get(_callee(node), (0, 0)) for node in nodes]
        references = sum(bool(each.ref_attr_name) for node in nodes for each in node.attribute)
        count, size = len(nodes) + sum(k for k, _ in inner), sum(k for _, k in inner)
        limits.check(count, limits.NODES, "the number of nodes, with those of its functions,")
        limits.check(
            size := size + stored + references * largest,
            limits.INLINED_BYTES,
            "the size in bytes of its functions",
        )
        return count, size

    needs = {name: bodies.keys() & set(map(_callee, body)) for name, body in bodies.items()}
    depths: dict[_Name, int] = {}
    try:
        for name in graphlib.TopologicalSorter(needs).static_order():
            grown[name] = total(bodies[name], functions[name].ByteSize())
            depths[name] = 1 + max((depths[each] for each in needs[name]), default=0)
            limits.check(depths[name], limits.NESTING, "the depth of its functions' calls")
    except graphlib.CycleError:
        raise ModelError("a function calls itself") from None
    total(top, 0)
    return inliner.inline_local_functions(model)
