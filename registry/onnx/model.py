"""Reads an ONNX model, and checks at once that all of it can be run."""

import graphlib
import heapq
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from registry.core.dtypes import FLOAT32, is_half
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
from registry.graph.ir import Value, constant
from registry.graph.source import Graph, InputType, Source, Symbol, located
from registry.onnx import elementwise, layers, limits, shapes, tensors  # noqa: F401 - three fill the table
from registry.onnx.halves import Typed, Widener
from registry.onnx.operators import DTYPES, FIRST_OPSET, OPERATORS, Context, check_attribute_type

_DOMAINS = ("", "ai.onnx")
#: What onnx, protobuf and NumPy raise on contents that make no sense.
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError)


class _Node(NamedTuple):
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def _explained(error: RegistryError, where: str) -> RegistryError:
    """The error as one short, printable line, though it may quote a model's names and lists."""
    text = str(located(error, where))
    text = text if text.isprintable() else repr(text)[1:-1]
    return type(error)(text if len(text) <= 1000 else f"{text[:700]} ... {text[-200:]}")


def _attribute(attribute: onnx.AttributeProto) -> Any:
    if attribute.type == attribute.TENSOR:
        return tensors.as_array(attribute.t) if attribute.t.data_type in DTYPES else None
    if attribute.name != "value_ints":
        limits.check(len(attribute.ints), limits.LIST, f"the length of {attribute.name!r}")
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _node(proto: onnx.NodeProto) -> _Node:
    inputs, outputs = list(proto.input), list(proto.output)
    for names in (inputs, outputs):
        while names and not names[-1]:
            names.pop()
    kind = proto.op_type if proto.domain in _DOMAINS else f"{proto.domain}.{proto.op_type}"
    for each in proto.attribute if kind in OPERATORS else ():
        check_attribute_type(kind, each)
    attributes = {each.name: _attribute(each) for each in proto.attribute}
    return _Node(kind, proto.name or next(iter(outputs), ""), inputs, outputs, attributes)


def _check_names(graph: onnx.GraphProto, nodes: list[_Node]) -> None:
    """Refuse names that are not UTF-8, which protobuf hands over as bytes."""
    names = [each.name for each in (*graph.input, *graph.output)]
    names += [each.name for each in graph.initializer]
    names += [name for node in nodes for name in (node.name, *node.inputs, *node.outputs)]
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"the name {name!r:.80} is not UTF-8")


def _objections(graph: onnx.GraphProto, nodes: list[_Node]) -> Iterator[str]:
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
    if graph.sparse_initializer:
        yield "sparse initializers"


def _ordered(nodes: list[_Node], given: set[str], outputs: list[str]) -> list[_Node]:
    """The nodes in an order that they can run in, as near to the file's as may be."""
    producers: dict[str, int] = {}
    for k, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if producers.setdefault(name, k) != k or name in given:
                raise ModelError(f"the value {name!r} is defined twice")
    for name in [*outputs, *(name for node in nodes for name in node.inputs if name)]:
        if name not in producers and name not in given:
            raise ModelError(f"the value {name!r} is used, but nothing defines it")
    needs = {
        k: [producers[n] for n in node.inputs if n in producers] for k, node in enumerate(nodes)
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
        graph, newest = model.graph, onnx.defs.onnx_opset_version()
        limits.check_graph(graph)
        if not graph.output:
            raise ModelError("the model has no graph with outputs; it may be cut short")
        opsets = [each.version for each in model.opset_import if each.domain in _DOMAINS]
        if not opsets and any(node.domain in _DOMAINS for node in graph.node):
            raise ModelError("the model names no opset; it may be cut short")
        if folder:
            tensors.read_external_data(graph, folder)
        self.opset, nodes = max(opsets, default=newest), list(map(_node, graph.node))
        _check_names(graph, nodes)
        problems = list(dict.fromkeys(_objections(graph, nodes)))
        if not FIRST_OPSET <= self.opset <= newest:
            problems.insert(0, f"opset {self.opset} (only {FIRST_OPSET} to {newest} are)")
        if problems:
            raise UnsupportedError(f"the model uses what is not supported: {'; '.join(problems)}")
        stored = {each.name: each for each in graph.initializer}
        self.constants = {
            name: tensors.as_array(each)
            for name, each in stored.items()
            if each.data_type in DTYPES  # nothing uses the others
        }
        self.inputs = {
            each.name: _input_type(each) for each in graph.input if each.name not in stored
        }
        self.outputs = {each.name: Symbol(owner, each.name) for each in graph.output}
        self.nodes = _ordered(nodes, {*self.constants, *self.inputs}, list(self.outputs))
        places = [
            (holder, name)
            for holder in (self.constants, *(node.attributes for node in nodes))
            for name, each in holder.items()
            if isinstance(each, np.ndarray)
        ]
        arrays = weight_file.moved_to_file([holder[name] for holder, name in places])
        for (holder, name), array in zip(places, arrays, strict=True):
            holder[name] = array

    def given(self, assembler: Assembler) -> dict[str | int, Any]:
        values = {name: constant(array, name) for name, array in self.constants.items()}
        fixed, folded = set(values), 0
        budget = limits.FOLDED_BYTES + limits.FOLDED_FACTOR * sum(v.nbytes for v in values.values())
        for name, value in assembler.net.inputs.items():
            limits.check_shape(value.shape, f"input {name!r}")
        typed = {name: Typed(v, v.dtype) for name, v in (values | assembler.net.inputs).items()}
        widener = Widener(assembler)
        for node in self.nodes:
            where = f"{node.kind} {node.name!r}"
            try:
                results = self._convert(node, assembler, widener, typed)
                if node.kind == "Shape" or fixed.issuperset(filter(None, node.inputs)):
                    fixed.update(node.outputs)
                    folded += sum(each.value.nbytes for each in results)
                    limits.check(folded, budget, "the size in bytes of the computed constants")
            except RegistryError as error:
                raise _explained(error, where) from error
            except MemoryError as error:
                raise OutOfMemoryError(f"{where}: there is not enough memory for it") from error
            except (*_MALFORMED, AttributeError) as error:
                raise _explained(ModelError(f"it is malformed ({error})"), where) from error
            typed.update(zip(node.outputs, results, strict=True))
        return {name: widener.rounded(typed[name]) for name in self.outputs}

    def _convert(
        self, node: _Node, assembler: Assembler, widener: Widener, typed: dict[str, Typed]
    ) -> list[Typed]:
        assembler.name, operator = node.name, OPERATORS[node.kind]
        given = [typed[name] for name in node.inputs if name]
        inputs = [typed[name].value if name else None for name in node.inputs]
        if operator.computes or any(each.is_widened for each in given):
            inputs = [each and widener.widened(each) for each in inputs]
        context = Context(assembler, self.opset, len(node.outputs), [each.dtype for each in given])
        made = operator.convert(context, *inputs, **node.attributes)
        results: list[Value] = (made if isinstance(made, list) else [made])[: len(node.outputs)]
        for each in results:
            limits.check_shape(each.shape, "its result")
        limits.check(assembler.net.count, limits.CALLS, "the number of calls that the graph needs")
        # Every operator but Cast gives its floats the dtype of its first input.
        of_halves = node.kind != "Cast" and given and is_half(given[0].dtype)
        return [
            Typed(each, given[0].dtype if of_halves and each.dtype == FLOAT32 else each.dtype)
            for each in results
        ]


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
    except (OSError, RuntimeError, onnx.checker.ValidationError, *_MALFORMED) as error:
        raise _explained(ModelError(str(error)), f"{label} cannot be read") from error
