"""Reads an ONNX model, and checks at once that all of it can be run."""

import graphlib
import heapq
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from registry.core.dtypes import Array
from registry.core.errors import (
    MissingFileError,
    ModelError,
    RegistryError,
    SignatureError,
    UnsupportedError,
)
from registry.graph.assembly import Assembler
from registry.graph.ir import Value, constant
from registry.graph.source import Declared, Graph, Symbol, located
from registry.onnx import elementwise, layers, shapes  # noqa: F401 - they fill the table
from registry.onnx.operators import DTYPES, OPERATORS, Context

FIRST_OPSET = 9
_DOMAINS = ("", "ai.onnx")
#: What onnx, protobuf and NumPy raise on contents that make no sense.
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError)


class _Node(NamedTuple):
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def _array(tensor: onnx.TensorProto) -> Array:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ModelError(
            f"the data of {tensor.name!r} is in another file; load the model by its path"
        )
    return onnx.numpy_helper.to_array(tensor)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return _array(value) if isinstance(value, onnx.TensorProto) else value


def _node(proto: onnx.NodeProto) -> _Node:
    inputs, outputs = list(proto.input), list(proto.output)
    for names in (inputs, outputs):
        while names and not names[-1]:
            names.pop()
    kind = proto.op_type if proto.domain in _DOMAINS else f"{proto.domain}.{proto.op_type}"
    attributes = {each.name: _attribute(each) for each in proto.attribute}
    return _Node(kind, proto.name or next(iter(outputs), ""), inputs, outputs, attributes)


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
    for code in codes:
        if code not in DTYPES:
            yield (
                f"dtype {onnx.TensorProto.DataType.Name(code).lower()}"
                if code
                else "an input that is no tensor"
            )
    if graph.sparse_initializer:
        yield "sparse initializers"


def _ordered(nodes: list[_Node], given: set[str], outputs: list[str]) -> list[_Node]:
    """In the file's order, as far as that is one to run in."""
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


def _declared(value: onnx.ValueInfoProto) -> Declared:
    kind = value.type.tensor_type
    known = [axis.dim_value if axis.HasField("dim_value") else -1 for axis in kind.shape.dim]
    shape = tuple(None if size < 0 else size for size in known)
    return Declared(shape if kind.HasField("shape") else None, DTYPES[kind.elem_type])


class _Model(Graph):
    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__()
        graph, newest = model.graph, onnx.defs.onnx_opset_version()
        if not graph.output:
            raise ModelError("the model has no graph with outputs; it may be cut short")
        opsets = [each.version for each in model.opset_import if each.domain in _DOMAINS]
        if not opsets and any(node.domain in _DOMAINS for node in graph.node):
            raise ModelError("the model names no opset; it may be cut short")
        self._opset, nodes = max(opsets, default=newest), list(map(_node, graph.node))
        problems = list(dict.fromkeys(_objections(graph, nodes)))
        if not FIRST_OPSET <= self._opset <= newest:
            problems.insert(0, f"opset {self._opset} (only {FIRST_OPSET} to {newest} are)")
        if problems:
            raise UnsupportedError(f"the model uses what is not supported: {'; '.join(problems)}")
        self._constants = {each.name: _array(each) for each in graph.initializer}
        self._inputs = {
            each.name: _declared(each) for each in graph.input if each.name not in self._constants
        }
        self._outputs = {each.name: Symbol(self, each.name) for each in graph.output}
        self._nodes = _ordered(nodes, {*self._constants, *self._inputs}, list(self._outputs))

    def _given(self, assembler: Assembler) -> dict[str | int, Any]:
        values = {name: constant(array, name) for name, array in self._constants.items()}
        values |= assembler.net.inputs
        for node in self._nodes:
            assembler.name = node.name
            inputs = [values[name] if name else None for name in node.inputs]
            context, where = (
                Context(assembler, self._opset, len(node.outputs)),
                f"{node.kind} {node.name!r}",
            )
            try:
                made = OPERATORS[node.kind].convert(context, *inputs, **node.attributes)
                results: list[Value] = made if isinstance(made, list) else [made]
                values.update(zip(node.outputs, results[: len(node.outputs)], strict=True))
            except RegistryError as error:
                raise located(error, where) from error
            except (*_MALFORMED, AttributeError) as error:
                raise located(ModelError(f"it is malformed ({error})"), where) from error
        return dict(values.items())


def load(model: str | os.PathLike[str] | bytes | onnx.ModelProto) -> Graph:
    """A model, its bytes or its file, as a graph for `registry.compile`.

    One error lists everything in it that is not supported.
    """
    if not isinstance(model, str | os.PathLike | bytes | onnx.ModelProto):
        raise SignatureError(f"expected a path, bytes or a ModelProto, not {type(model).__name__}")
    label = repr(os.fspath(model)) if isinstance(model, str | os.PathLike) else "the model"
    try:
        if isinstance(model, str | os.PathLike):
            model = onnx.load(os.fspath(model), format="protobuf")
        return _Model(onnx.load_from_string(model) if isinstance(model, bytes) else model)
    except RegistryError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"there is no file {error.filename!r}") from error
    except DecodeError as error:
        raise ModelError(f"{label} is not a whole ONNX model; it may be cut short") from error
    except (OSError, onnx.checker.ValidationError, *_MALFORMED) as error:
        raise located(ModelError(str(error)), f"{label} cannot be read") from error
