"""Small graphs and ONNX models for tests."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper

import registry
from registry.graph.source import source_of
from support.arrays import sample
from support.targets import assert_near, pick


class Builder(registry.Graph):
    """A graph with the input `x`, whose convolutions get seeded weights."""

    def __init__(self, shape=(1, 8, 6, 6)):
        super().__init__()
        self.feed, self.x = {"x": sample(shape)}, self.input("x", shape)

    def conv(self, x, outputs=8, inputs=8, window=3, **options):
        seed = len(source_of(self).calls)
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


def random_graph(rng, batches=(1, 2)):
    """Values are (symbol, channels), all of one height and width."""
    g = Builder((pick(rng, batches), 8, 5, 6))
    values = [(g.x, 8)]
    for _ in range(rng.integers(3, 14)):
        (x, channels), kind = (
            values[-1] if rng.random() < 0.6 else pick(rng, values),
            rng.integers(9),
        )
        twin, _ = pick(rng, [each for each in values if each[1] == channels])
        if kind <= 2:
            outputs = pick(rng, [3, 8, 12, 16])
            values.append((g.conv(x, outputs, channels, pick(rng, [1, 3])), outputs))
        elif kind == 3:
            parts = [(x, channels), *(pick(rng, values) for _ in range(rng.integers(3)))]
            values.append(
                (g.call("concat", [each for each, _ in parts], 1), sum(n for _, n in parts))
            )
        elif kind == 4 and channels > 1:
            cut = 8 if channels > 8 else 1
            parts = g.call("split", x, [cut, -1], 1)
            values += [(parts[0], cut), (parts[1], channels - cut)]
        else:
            numbers = sample((channels, 1, 1), seed=channels) / 3
            choices = [
                ("relu", x),
                ("add", x, twin),
                ("multiply", x, numbers),
                ("subtract", numbers, x),
                ("max_pool2d", x, 3, 1, 1),
                ("softmax", x, pick(rng, [1, 2])),
                ("subtract", x, g.call("mean", twin, (2, 3), True)),
                ("transpose", g.reshape(x, (-1, channels, 6, 5)), (0, 1, 3, 2)),
            ]
            values.append((g.call(*pick(rng, choices)), channels))
    return g, [values[-1][0], *(pick(rng, values)[0] for _ in range(rng.integers(3)))]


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
