"""Reads an ONNX model, and checks at once that all of it can be run."""

import graphlib
import heapq
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from registry.core.errors import (
    MissingFileError,
    ModelError,
    OutOfMemoryError,
    RegistryError,
    SignatureError,
    UnsupportedError,
)
from registry.graph import weight_file
from registry.graph.assembly import Assembler
from registry.graph.source import Graph, InputType, Source, Symbol
from registry.onnx import functions, limits, tensors
from registry.onnx.channels_last import without_transposes
from registry.onnx.conversion import MALFORMED, Body, Conversion, Node, explained
from registry.onnx.operators import DTYPES, FIRST_OPSET, OPERATORS, check_attribute_type

_DOMAINS = ("", "ai.onnx")


#: The name that stored pickles have for it.
_Node = Node


def _attribute(attribute: onnx.AttributeProto) -> Any:
    if attribute.type == attribute.TENSOR:
        return tensors.as_array(attribute.t) if attribute.t.data_type in DTYPES else None
    if attribute.name != "value_ints":
        limits.check(len(attribute.ints), limits.LIST, f"the length of {attribute.name!r}")
    if attribute.type == attribute.STRINGS:
        return [each.decode(errors="replace") for each in attribute.strings]
    if attribute.type == attribute.GRAPH:
        return None  # it is read once the whole model is known to be supported
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _node(proto: onnx.NodeProto) -> Node:
    inputs, outputs = list(proto.input), list(proto.output)
    for names in (inputs, outputs):
        while names and not names[-1]:
            names.pop()
    kind = proto.op_type if proto.domain in _DOMAINS else f"{proto.domain}.{proto.op_type}"
    for each in proto.attribute if kind in OPERATORS else ():
        check_attribute_type(kind, each)
    attributes = {each.name: _attribute(each) for each in proto.attribute}
    return Node(kind, proto.name or next(iter(outputs), ""), inputs, outputs, attributes)


def _check_names(graph: onnx.GraphProto, nodes: list[Node]) -> None:
    """Refuse names that are not UTF-8, which protobuf hands over as bytes."""
    names = [each.name for each in (*graph.input, *graph.output)]
    names += [each.name for each in graph.initializer]
    names += [name for node in nodes for name in (node.name, *node.inputs, *node.outputs)]
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"the name {name!r:.80} is not UTF-8")


def _objections(graph: onnx.GraphProto, nodes: list[Node], outputs: Any) -> Iterator[str]:
    """What is not supported in a graph or a subgraph. `outputs` are the whole model's."""
    for node in nodes:
        if operator := OPERATORS.get(node.kind):
            found = operator.objections(node.attributes, len(node.inputs), len(node.outputs))
            yield from (f"{node.kind} with {each}" for each in found)
        else:
            yield f"operator {node.kind!r}"
    used = {name for node in nodes for name in node.inputs} | {each.name for each in graph.output}
    codes = [each.type.tensor_type.elem_type for each in graph.input]
    codes += [each.data_type for each in graph.initializer if each.name in used]
    codes += [each.data_type for each in tensors.in_attributes(graph)]
    for code in dict.fromkeys(codes):
        if code not in DTYPES:
            yield (
                f"dtype {onnx.TensorProto.DataType.Name(code).lower()}"
                if code
                else "an input that is no tensor"
            )
    if any(each.type.WhichOneof("value") not in (None, "tensor_type") for each in outputs):
        yield "an output that is no tensor"
    if graph.sparse_initializer:
        yield "sparse initializers"


def _ordered(nodes: list[Node], given: set[str], outer: set[str], outputs: list[str]) -> list[Node]:
    """The nodes in an order that they can run in, as near to the file's as may be."""
    producers: dict[str, int] = {}
    for k, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if producers.setdefault(name, k) != k or name in given:
                raise ModelError(f"the value {name!r} is defined twice")
    for name in [*outputs, *(name for node in nodes for name in node.reads)]:
        if name not in producers and name not in given and name not in outer:
            raise ModelError(f"the value {name!r} is used, but nothing defines it")
    needs = {
        k: [producers[n] for n in node.reads if n in producers] for k, node in enumerate(nodes)
    }
    sorter, ready, order = graphlib.TopologicalSorter(needs), list[int](), []
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise ModelError(
            f"the graph has a cycle through {nodes[error.args[1][0]].name!r}"
        ) from None
    while sorter.is_active():
        for k in sorter.get_ready():
            heapq.heappush(ready, k)
        sorter.done(k := heapq.heappop(ready))
        order.append(nodes[k])
    return order


def _body(graph: onnx.GraphProto, read: Iterator[list[Node]], outer: set[str]) -> Body:
    """Read a graph that sees the `outer` names. `read` gives its nodes, and then its subgraphs'."""
    nodes, stored = next(read), {each.name: each for each in graph.initializer}
    constants = {  # nothing uses the other dtypes
        name: tensors.as_array(each) for name, each in stored.items() if each.data_type in DTYPES
    }
    given = {*constants, *(each.name for each in graph.input if each.name not in stored)}
    visible = outer | given | {name for node in nodes for name in node.outputs}
    for node, proto in zip(nodes, graph.node, strict=True):
        for each in proto.attribute:
            if each.type == each.GRAPH:
                if each.g.input:
                    raise ModelError(f"the branch {each.name!r} of {node.name!r} takes inputs")
                node.attributes[each.name] = _body(each.g, read, visible)
    outputs = [each.name for each in graph.output]
    return Body(constants, _ordered(nodes, given, outer, outputs), outputs)


def _holders(body: Body) -> Iterator[dict[str, Any]]:
    """The dicts that may hold arrays of the model's."""
    yield body.constants
    for node in body.nodes:
        yield node.attributes
        for branch in node.branches:
            yield from _holders(branch)


def _input_type(value: onnx.ValueInfoProto) -> InputType:
    kind = value.type.tensor_type
    known = [axis.dim_value if axis.HasField("dim_value") else -1 for axis in kind.shape.dim]
    shape = tuple(None if size < 0 else size for size in known)
    limits.check_shape(shape, f"input {value.name!r}")
    return InputType(shape if kind.HasField("shape") else None, DTYPES[kind.elem_type])


class _ModelSource(Source):
    """A model's nodes, which become calls once the shapes of its inputs are known."""

    stored = (*Source.stored, "opset", "constants", "nodes")

    def __init__(self, owner: Graph, model: onnx.ModelProto, folder: Path | None) -> None:
        super().__init__()
        model = functions.inlined(model) if model.functions else model
        graph, newest = model.graph, onnx.defs.onnx_opset_version()
        graphs = list(tensors.graphs_in(graph))
        limits.check_graphs(graphs)
        if not graph.output:
            raise ModelError("the model has no graph with outputs; it may be cut short")
        opsets = [each.version for each in model.opset_import if each.domain in _DOMAINS]
        if not opsets and any(node.domain in _DOMAINS for node in graph.node):
            raise ModelError("the model names no opset; it may be cut short")
        if folder:
            tensors.read_external_data(graphs, folder)
        self.opset = max(opsets, default=newest)
        nodes, found = [list(map(_node, each.node)) for each in graphs], list[str]()
        for pair in zip(graphs, nodes, strict=True):
            _check_names(*pair)
            found += _objections(*pair, graph.output)
        problems = list(dict.fromkeys(found))
        if not FIRST_OPSET <= self.opset <= newest:
            problems.insert(0, f"opset {self.opset} (only {FIRST_OPSET} to {newest} are)")
        if problems:
            raise UnsupportedError(f"the model uses what is not supported: {'; '.join(problems)}")
        stored = {each.name for each in graph.initializer}
        self.inputs = {
            each.name: _input_type(each) for each in graph.input if each.name not in stored
        }
        self.outputs = {each.name: Symbol(owner, each.name) for each in graph.output}
        body = without_transposes(_body(graph, iter(nodes), set()))
        self.constants, self.nodes, _ = body
        places = [
            (holder, name)
            for holder in _holders(body)
            for name, each in holder.items()
            if isinstance(each, np.ndarray)
        ]
        arrays = weight_file.moved_to_file([holder[name] for holder, name in places])
        for (holder, name), array in zip(places, arrays, strict=True):
            holder[name] = array

    def given(self, assembler: Assembler) -> dict[str | int, Any]:
        body = Body(self.constants, self.nodes, list(self.outputs))
        return dict(Conversion(assembler, self.opset).outputs_of(body).items())


class _Model(Graph):
    _source_type = _ModelSource

    def __init__(self, model: onnx.ModelProto, folder: Path | None = None) -> None:
        self._source = _ModelSource(self, model, folder)


def load(model: str | os.PathLike[str] | bytes | onnx.ModelProto) -> Graph:
    """A model, its bytes or its file, as a graph for `registry.compile`.

    One error lists everything in it that is not supported.
    """
    if not isinstance(model, str | os.PathLike | bytes | onnx.ModelProto):
        raise SignatureError(f"expected a path, bytes or a ModelProto, not {type(model).__name__}")
    label = repr(os.fspath(model)) if isinstance(model, str | os.PathLike) else "the model"
    try:
        if isinstance(model, str | os.PathLike):
            path = Path(os.fsdecode(model)).absolute()
            return _Model(onnx.load_from_string(path.read_bytes()), path.parent)
        return _Model(onnx.load_from_string(model) if isinstance(model, bytes) else model)
    except RegistryError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"there is no file {label}") from error
    except DecodeError as error:
        raise ModelError(f"{label} is not a whole ONNX model; it may be cut short") from error
    except MemoryError as error:
        raise OutOfMemoryError(f"there is not enough memory to read {label}") from error
    except (OSError, RuntimeError, onnx.checker.ValidationError, *MALFORMED) as error:
        raise explained(ModelError(str(error)), f"{label} cannot be read") from error
