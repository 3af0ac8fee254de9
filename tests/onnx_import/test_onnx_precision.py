"""Halves between ONNX nodes, constants that cancel, and the float32 scales of Resize."""

import math

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from onnx.helper import np_dtype_to_tensor_dtype as code_of
from support.arrays import assert_same, sample
from support.errors import refused
from support.graphs import counts, model
from support.targets import assert_near

import registry
import registry.onnx
from registry import ops
from registry.core.dtypes import numpy_type
from registry.ops._resize import COORDINATES, ROUNDINGS

HALVES = ["float16", "bfloat16"]


def plan_of(nodes, x, place="cpu", passes=None, outputs=("y",), **constants):
    """The constants take x's dtype, unless they are arrays of another."""
    constants = {
        name: each if isinstance(each, np.ndarray) else np.array(each, x.dtype)
        for name, each in constants.items()
    }
    proto = model(nodes, {"x": x.shape}, outputs, constants, opset=17)
    proto.graph.input[0].type.tensor_type.elem_type = code_of(x.dtype)
    return registry.compile(registry.onnx.load(proto), place, passes)


def run(nodes, x, *args, **kwargs):
    return plan_of(nodes, x, *args, **kwargs).run({"x": x})["y"]


def chain(*lines):
    """Nodes from lines such as "y Add a b". Reductions are along the last axis."""
    return [
        node(kind, inputs, [output], **({"axes": [-1]} if kind.startswith("Reduce") else {}))
        for output, kind, *inputs in map(str.split, lines)
    ]


def batch_norm(mean, variance):
    return {"s": [1.0] * len(mean), "b": [0.25] * len(mean), "m": mean, "v": variance}


@pytest.mark.parametrize("dtype", [*HALVES, "float32"])
@pytest.mark.parametrize("after_conv", [False, True])
def test_a_batch_norm_at_its_mean_gives_its_bias(dtype, after_conv, place):
    x = np.full((1, 2, 3, 3), 300, numpy_type(dtype))
    nodes = chain(
        f"c {'Conv x w' if after_conv else 'Identity x'}", "y BatchNormalization c s b m v"
    )
    constants = batch_norm([300, 300], [0, 0]) | {"w": np.eye(2, dtype=x.dtype)[..., None, None]}
    assert_same(run(nodes, x, place, **constants), np.full_like(x, 0.25))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_ordinary_batch_norm_still_folds_into_its_convolution(dtype):
    x, weight = sample((1, 2, 3, 3), dtype), sample((2, 2, 1, 1), dtype)
    nodes = chain("c Conv x w", "y BatchNormalization c s b m v")
    plan = plan_of(nodes, x, w=weight, **batch_norm([3, -1], [4, 4]))
    sums = np.einsum("oi,nihw->nohw", weight[..., 0, 0].astype("f8"), x.astype("f8"))
    exact = (sums - np.reshape([3, -1], (2, 1, 1))) / math.sqrt(4 + 1e-5) + 0.25
    assert_near(plan.run({"x": x})["y"], exact)
    assert counts(plan).keys() <= {"conv2d", "cast", "copy"}


def test_a_scale_is_not_folded_into_weights_that_it_would_overflow():
    x, weight = np.full((1, 1, 2, 2), 2.0**-100, "f4"), np.full((1, 1, 1, 1), 2.0**100, "f4")
    got = run(chain("c Conv x w", "y Mul c s"), x, w=weight, s=2.0**100)
    assert_same(got, np.full_like(x, 2.0**100))


SPELLED_OUT = {
    "layer norm": (
        "m ReduceMean x; d Sub x m; p Pow d two; v ReduceMean p; e Add v eps; r Sqrt e; y Div d r",
        lambda x: (x - x.mean()) / x.std(),
    ),
    "RMS norm": (
        "p Mul x x; q Flatten p; v ReduceMean q; e Add v eps; r Sqrt e; y Div x r",
        lambda x: x / np.sqrt(np.mean(x * x)),
    ),
    "norm by a product": (
        "t Transpose x; v MatMul x t; r Sqrt v; y Div x r",
        lambda x: x / np.linalg.norm(x),
    ),
    "softmax": (
        "t Div x twenty; e Exp t; s ReduceMean e; y Div e s",
        lambda x: np.exp(x / 20) / np.exp(x / 20).mean(),
    ),
    "a power by products": ("p Mul x x; q Mul p x; r Sqrt q; y Sqrt r", lambda x: x**0.75),
}


@pytest.mark.parametrize("name", SPELLED_OUT)
@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_rounded_once_at_the_output(name, dtype):
    lines, formula = SPELLED_OUT[name]
    x = np.array([[400, 0, 1, 2]], numpy_type(dtype))
    got = run(chain(*lines.split(";")), x, passes=[], two=2, eps=1e-5, twenty=20)
    assert_same(got, formula(x.astype("f8")).astype(x.dtype))


def test_a_fused_layer_norm_of_halves(place):
    x, nodes = np.float16([[400, 0, 1, 2]]), chain(*SPELLED_OUT["layer norm"][0].split(";"))
    assert run(nodes, x, place, two=2, eps=1e-5)[0, 0] == np.float16(1.732)


@pytest.mark.parametrize("passes", [None, []])
@pytest.mark.parametrize("start", ["float16", "float32"])
def test_a_cast_to_a_half_still_rounds(start, passes):
    x = np.array([300, 47, 1], start)
    nodes = chain("p Mul x x")
    nodes += [node("Cast", ["p"], ["h"], to=code_of(np.dtype("f2")))]
    nodes += [node("Cast", ["h"], ["y"], to=onnx.TensorProto.FLOAT)]
    assert_same(run(nodes, x, passes=passes), np.float32([np.inf, 2208, 1]))


def test_a_half_is_rounded_before_it_is_cut_to_an_integer():
    nodes = [*chain("p Mul x tenth"), node("Cast", ["p"], ["y"], to=onnx.TensorProto.INT32)]
    assert run(nodes, np.float16([30]), tenth=0.1).tolist() == [3]


def test_widened_halves_keep_their_dtype_beside_others():
    x = np.float16([1, 2])
    nodes = [*chain("p Add x x"), node("Concat", ["x", "p"], ["y"], axis=0)]
    results = plan_of(nodes, x, outputs="yp").run({"x": x})
    assert_same(results["y"], np.float16([1, 2, 2, 4]))
    assert_same(results["p"], x + x)
    nodes = chain("p Add x x", "y Add p c")
    refused(TypeError, "float16 and float32", run, nodes, x, c=np.float32([1]))


def test_a_float32_scale_gives_the_size_that_it_stands_for():
    x = sample((1, 640))
    assert ops.resize(x, scales=np.float32([224 / 640])).shape == (1, 224)
    assert ops.resize(x, scales=[224 / 640]).shape == (1, 224)


def resizes(kind, opset, **attributes):
    """Our rows and ONNX Runtime's, of a ramp whose values are their own positions."""
    onnxruntime = pytest.importorskip("onnxruntime")
    inputs = ["x", "", "s"] if opset > 10 else ["x", "s"]
    proto = model(
        [node(kind, inputs, ["y"], **attributes)], {"x": [1, None], "s": [2]}, opset=opset
    )
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    plan, rng = registry.compile(registry.onnx.load(proto)), np.random.default_rng(0)
    ratios = [(640, 224 / 640), (41, 2 / 41), (100, 0.29), (10, 1.3), (25, 1.2), (72, 0.3)]
    ratios += [(old, new / old) for old, new in rng.integers(1, 700, (20, 2))]
    for old, scale in ratios:
        feed = {"x": np.arange(old, dtype="f4")[None], "s": np.float32([1, scale])}
        if kind == "Resize" or scale > 1:
            got, [expected] = plan.run(feed)["y"], session.run(None, feed)
            assert got.shape == expected.shape, (old, scale)
            yield got[0], expected[0]


@pytest.mark.parametrize("rule", COORDINATES)
@pytest.mark.parametrize("rounding", [*ROUNDINGS, None])
def test_resize_by_scales_agrees_with_onnx_runtime(rule, rounding):
    mode = {"nearest_mode": rounding} if rounding else {"mode": "linear"}
    for got, expected in resizes("Resize", 19, coordinate_transformation_mode=rule, **mode):
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize(("kind", "opset"), [("Resize", 10), ("Upsample", 9)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_resizes_agree_with_onnx_runtime(kind, opset, mode):
    for got, expected in resizes(kind, opset, mode=mode):
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-4)
