"""Small graphs and ONNX models for tests."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper

import registry
from support.arrays import sample
from support.targets import assert_near


class Builder(registry.Graph):
    """A graph with the input `x`, whose convolutions get seeded weights."""

    def __init__(self, shape=(1, 8, 6, 6)):
        super().__init__()
        self.feed, self.x = {"x": sample(shape)}, self.input("x", shape)

    def conv(self, x, outputs=8, inputs=8, window=3, **options):
        seed = len(self._calls)
        weight = sample((outputs, inputs, window, window), seed=seed) / (6 * window * inputs**0.5)
        return self.call(
            "conv2d", x, weight, sample(outputs, seed=seed) / 9, padding="same", **options
        )

    def finish(self, *values, passes=None, place="cpu"):
        """The plan, after checking that it gives what a plan with no passes gives."""
        for k, value in enumerate(values):
            self.output(f"y{k}", value)
        plan, plain = registry.compile(self, place, passes), registry.compile(self, passes=[])
        got, expected = plan.run(self.feed), plain.run(self.feed)
        assert list(got) == list(expected)
        for name, exact in expected.items():
            assert_same_values(got[name], exact)
        return plan


def assert_same_values(got, exact):
    assert (np.isnan(got) == np.isnan(exact)).all()
    assert_near(np.nan_to_num(got), np.nan_to_num(exact).astype(np.float64))


def counts(plan):
    return Counter(step.op for step in plan.steps if step.op != "reorder")


def model(nodes, inputs, outputs=("y",), constants=None, opset=20):
    """`inputs` maps names to shapes of float32."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name, shape in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [
            onnx.numpy_helper.from_array(np.asarray(each), name)
            for name, each in (constants or {}).items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
