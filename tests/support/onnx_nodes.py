"""Models of one ONNX node, and their results here and in ONNX Runtime."""

import numpy as np
import onnx.reference
import pytest
from onnx import helper

import registry
import registry.onnx
from support.arrays import assert_same
from support.graphs import model


def typed_model(nodes, inputs, outputs=("y",), constants=None, opset=20, is_open=False):
    """`inputs` maps names to arrays, whose dtypes the model takes, and their shapes unless open."""
    proto = model(nodes, {}, outputs, constants, opset)
    for name, each in inputs.items():
        code, shape = helper.np_dtype_to_tensor_dtype(each.dtype), each.shape
        shape = [None] * len(shape) if is_open else shape
        proto.graph.input.append(helper.make_tensor_value_info(name, code, shape))
    return proto


class Given:
    """Marks an operand as an input of the model. Any other is a constant."""

    def __init__(self, array):
        self.array = np.asarray(array)


def one_node(kind, x, *operands, outputs=1, opset=20, **attributes):
    """The model and its inputs. An operand of None is left out."""
    named = {f"c{k}": each for k, each in enumerate([Given(x), *operands])}
    inputs = {name: each.array for name, each in named.items() if isinstance(each, Given)}
    constants = {k: each for k, each in named.items() if each is not None and k not in inputs}
    names = ["" if each is None else name for name, each in named.items()]
    results = [f"y{k}" for k in range(outputs)]
    nodes = [helper.make_node(kind, names, results, **attributes)]
    return typed_model(nodes, inputs, results, constants, opset), inputs


def ours(proto, inputs, place="cpu"):
    return list(registry.compile(registry.onnx.load(proto), place).run(inputs).values())


def onnx_runtimes(proto, inputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def assert_agrees(proto, inputs, place="cpu", reference=onnx_runtimes):
    """Floats must be within 1e-5 of the reference's largest, and all else the same."""
    for got, expected in zip(ours(proto, inputs, place), reference(proto, inputs), strict=True):
        if got.dtype.kind != "f":
            assert_same(got, expected)
            continue
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        largest = abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * largest)


def onnxs_own(proto, inputs):
    return onnx.reference.ReferenceEvaluator(proto).run(None, inputs)
