"""Reads a model's stored tensors, from the model itself or from files in its folder."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper

from registry.core.dtypes import Array
from registry.core.errors import ModelError
from registry.onnx import limits


def as_array(tensor: onnx.TensorProto) -> Array:
    if external_data_helper.uses_external_data(tensor):
        raise ModelError(
            f"the data of {tensor.name!r} is in another file; load the model by its path"
        )
    limits.check_shape(tensor.dims, repr(tensor.name))
    return onnx.numpy_helper.to_array(tensor)


def in_attributes(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    return (each.t for node in graph.node for each in node.attribute if each.type == each.TENSOR)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and then each of its subgraphs with those inside that one."""
    yield graph
    for each in (each for node in graph.node for each in node.attribute):
        if each.type == each.GRAPH:
            yield from graphs_in(each.g)


def read_external_data(graphs: list[onnx.GraphProto], folder: Path) -> None:
    """Load the tensors that are in other files, with checks that not every onnx release makes."""
    stored = [each for graph in graphs for each in (*graph.initializer, *in_attributes(graph))]
    tensors = list(filter(external_data_helper.uses_external_data, stored))
    sizes, wanted = {}, 0
    for tensor in tensors:
        fields = {each.key: each.value for each in tensor.external_data}
        location = fields.get("location", "")
        path = Path(os.path.realpath(folder / location))
        where = f"the data of {tensor.name!r} is in {location!r}"
        if os.path.isabs(location) or not path.is_relative_to(os.path.realpath(folder)):
            raise ModelError(f"{where}, which is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"{where}, and the model's folder has no such file")
        size = sizes[path] = path.stat().st_size
        offset = int(fields.get("offset", 0))
        length = int(fields.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ModelError(f"{where} at bytes {offset} to {offset + length}, but it has {size}")
        wanted += length
        del tensor.external_data[:]
        for key, value in ("location", location), ("offset", offset), ("length", length):
            tensor.external_data.add(key=key, value=str(value))
    limits.check(wanted, sum(sizes.values()) + limits.FOLDED_BYTES, "the external data in bytes")
    for tensor in tensors:
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        tensor.data_location = onnx.TensorProto.DEFAULT
