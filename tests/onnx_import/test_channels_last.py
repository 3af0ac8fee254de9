"""Models with channels-last images, and transposes around each convolution."""

import numpy as np
import pytest
from onnx.helper import make_node as node
from support.arrays import sample
from support.graphs import counts, model
from support.onnx_nodes import assert_agrees

import registry
import registry.onnx

SHAPE = (2, 4, 4, 4)  # no wrong order of the axes shows in a shape


def conv(x, y):
    return [
        node("Transpose", [x], [f"{y} in"], perm=[0, 3, 1, 2]),
        node("Conv", [f"{y} in", "w"], [f"{y} out"], pads=[1] * 4),
        node("Transpose", [f"{y} out"], [y], perm=[0, 2, 3, 1]),
    ]


@pytest.mark.parametrize(
    ("outputs", "transposes"), [(["y"], 2), (["y", "scaled"], 3), (["y", "a", "b", "gated"], 5)]
)
def test_only_those_at_the_ends_remain(outputs, transposes):
    nodes = [
        *conv("x", "a"),
        node("Mul", ["by_column", "a"], ["scaled"]),
        node("Clip", ["scaled", "low"], ["clipped"]),
        *conv("clipped", "b"),
        node("ReduceMean", ["b", "pixels"], ["means"]),
        node("Mul", ["means", "a"], ["gated"]),
        node("Add", ["gated", "by_channel"], ["shifted"]),
        node("Concat", ["shifted", "b"], ["joined"], axis=-2),
        node("Pad", ["joined", "pads"], ["padded"]),
        *conv("padded", "y"),
    ]
    constants = {"w": sample((4, 4, 3, 3)), "low": np.float32(-1), "pixels": [1, -2]}
    constants |= {"by_column": sample((4, 1)), "by_channel": sample(4, seed=1)}
    proto = model(nodes, {"x": SHAPE}, outputs, constants | {"pads": [0, 1, 0, 0, 0, 0, 2, 0]})
    assert_agrees(proto, {"x": sample(SHAPE)})
    plan = registry.compile(registry.onnx.load(proto), passes=[])
    assert counts(plan)["transpose"] == transposes
