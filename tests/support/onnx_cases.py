"""ONNX's own node cases, and our verdict on each: right, refused or wrong."""

import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import registry
import registry.onnx
from registry.graph.source import source_of
from registry.onnx import tensors
from registry.onnx.operators import DTYPES, OPERATORS

#: For one release of onnx: the cases that are refused, and some that need no compiler.
RECORD = Path(__file__).parents[1] / "data/onnx_cases.json"


def cases():
    """Those that use only supported operators, whatever their dtypes and attributes, by name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases(None)
    return {
        case.name.removeprefix("test_"): case
        for case in every
        if all(
            node.op_type in OPERATORS and not node.domain
            for graph in tensors.graphs_in(case.model.graph)
            for node in graph.node
        )
    }


def has_our_dtypes(case):
    graph = case.model.graph
    return all(each.type.tensor_type.elem_type in DTYPES for each in (*graph.input, *graph.output))


def _as_array(given):
    is_proto = isinstance(given, onnx.TensorProto)
    return onnx.numpy_helper.to_array(given) if is_proto else np.asarray(given)


def _fault(got, expected, case):
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"{got.dtype}{got.shape} for {expected.dtype}{expected.shape}"
    if got.dtype.kind in "iub":
        return None if np.array_equal(got, expected) else "other integers"
    rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner
    got, expected = (each.astype("c16") for each in (got, expected))
    if np.allclose(got, expected, rtol, case.atol, equal_nan=True):
        return None
    with np.errstate(invalid="ignore"):
        return f"by {abs(got - expected).max():.1e}"


def verdict(case, place="cpu"):
    """The word "right", or else "refused: " or "wrong: " and the reason."""
    for inputs, outputs in case.data_sets:
        try:
            graph = registry.onnx.load(case.model)
            named = dict(zip(source_of(graph).inputs, map(_as_array, inputs), strict=True))
            results = registry.compile(graph, place).run(named)
        except registry.RegistryError as error:
            return f"refused: {error}"
        for output, expected in zip(case.model.graph.output, outputs, strict=True):
            if fault := _fault(results[output.name], _as_array(expected), case):
                return f"wrong: {fault}"
    return "right"
