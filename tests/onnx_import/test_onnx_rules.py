"""Rules of ONNX's operators that its own node cases leave out, and graphs that fusion can break."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from onnx.reference import ReferenceEvaluator
from support import windows
from support.arrays import assert_same, sample, widened
from support.errors import refused
from support.graphs import model
from support.targets import assert_near

import registry
import registry.onnx
from registry.onnx.operators import FIRST_OPSET, OPERATORS, _parameters

INF, NAN = np.inf, np.nan


def run(proto, place="cpu", **inputs):
    results = registry.compile(registry.onnx.load(proto), place).run(inputs)
    return [registry.asarray(each).numpy() for each in results.values()]


def apply(kind, x, *constants, opset=20, place="cpu", **attributes):
    named = {f"c{k}": each for k, each in enumerate(constants)}
    nodes = [node(kind, ["x", *named], ["y"], **attributes)]
    proto = model(nodes, {"x": x.shape}, constants=named, opset=opset)
    proto.graph.input[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    return run(proto, place, x=x)[0]


def test_attributes_default_as_in_the_schemas_of_every_opset():
    """A default of None is worked out from the opset, and the tests below hold it."""
    left = set()
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain or schema.name not in OPERATORS:
            continue
        oldest = onnx.defs.has(schema.name, FIRST_OPSET) and onnx.defs.get_schema(
            schema.name, FIRST_OPSET
        )
        if oldest and schema.since_version < oldest.since_version:
            continue
        ours = {each.name: each.default for each in _parameters(OPERATORS[schema.name].convert)}
        for name, each in schema.attributes.items():
            if not each.default_value.type or name not in ours:
                continue
            if ours[name] is None:
                left.add((schema.name, name))
            else:
                kind = each.default_value.type
                made = onnx.helper.make_attribute(name, ours[name], attr_type=kind)
                assert made == each.default_value, (schema.name, schema.since_version)
    softmaxes = {(kind, "axis") for kind in ("Softmax", "LogSoftmax", "Hardmax")}
    others = {("Clip", "min"), ("Clip", "max"), ("RNN", "activations"), ("GridSample", "mode")}
    assert left == softmaxes | others


@pytest.mark.parametrize(("opset", "given", "default"), [(11, 12, 12), (13, 3, 4)])
def test_softmax_took_in_the_later_axes_before_opset_13(opset, given, default, place):
    x = np.zeros((2, 3, 4), "f4")
    for attributes, count in ({"axis": 1}, given), ({}, default):
        y = apply("Softmax", x, opset=opset, place=place, **attributes)
        np.testing.assert_allclose(y, np.full(x.shape, 1 / count), rtol=1e-6)


def test_an_uneven_split_ends_with_its_smaller_part(place):
    proto = model([node("Split", ["x"], "abc", num_outputs=3)], {"x": [10]}, "abc", opset=18)
    parts = run(proto, place, x=np.arange(10, dtype="f4"))
    assert [each.tolist() for each in parts] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_prelus_slope_runs_along_the_last_axis(place):
    slope, x = np.float32([0.5, 1.5, 2.5]), -np.ones((1, 3, 2, 3), "f4")
    assert_same(apply("PRelu", x, slope, place=place), x * slope)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_missing_bound_of_clip_is_the_largest_number(dtype):
    x, largest = np.array([-INF, -1, INF, NAN], dtype), np.finfo(dtype).max
    assert_same(apply("Clip", x), np.array([-largest, -1, largest, NAN], dtype))
    assert_same(apply("Clip", x, x.dtype.type(0)), np.array([0, 0, largest, NAN], dtype))


def test_that_holds_in_old_opsets_and_beside_a_bound_that_varies():
    x, largest = np.float32([-INF, INF]), float(np.finfo("f4").max)
    assert apply("Clip", x.astype("f8"), opset=9).tolist() == [-largest, largest]
    for names, expected in (["x", "b"], [1, largest]), (["x", "", "b"], [-largest, 1]):
        proto = model([node("Clip", names, ["y"])], {"x": [2], "b": []})
        assert run(proto, x=x, b=np.float32(1))[0].tolist() == expected


def test_clip_is_min_of_max_so_a_nan_bound_gives_nan():
    x = np.float32([-1, 3])
    assert np.isnan(apply("Clip", x, np.float32(NAN), np.float32(2))).all()
    assert apply("Clip", x, np.float32(2), np.float32(0)).tolist() == [0, 0]


def test_squeeze_with_an_empty_input_of_axes_drops_none():
    x = sample((1, 2, 1))
    assert apply("Squeeze", x, np.int64([])).shape == (1, 2, 1)
    assert apply("Squeeze", x).shape == (2,)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(0.6, 0.4), (2.5, 1.5), (1.5, 0.6), (0.6, 1)], ids=str)
def test_resize_at_opset_10_agrees_with_onnx_runtime(mode, scales):
    onnxruntime = pytest.importorskip("onnxruntime")
    x, constants = sample((1, 2, 3, 7)), {"s": np.float32([1, 1, *scales])}
    nodes = [node("Resize", ["x", "s"], ["y"], mode=mode)]
    proto = model(nodes, {"x": x.shape}, constants=constants, opset=10)
    [expected] = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    assert_near(run(proto, x=x)[0], widened(expected))


def test_gemms_addend_cannot_enlarge_the_product():
    a, b = sample((1, 2)), sample((2, 2))
    refused(ValueError, r"does not broadcast to \(1, 2\)", apply, "Gemm", a, b, sample((3, 2)))


def test_lrn_of_a_zero_batch():
    assert apply("LRN", sample((0, 4, 2, 2)), size=3).shape == (0, 4, 2, 2)


def test_fusion_keeps_needed_values_shared_weights_and_inputs(place):
    x, other = (sample((1, 8, 6, 6), seed=k) for k in range(2))
    weight, norm = sample((8, 8, 3, 3)), {n: abs(sample(8, seed=k)) for k, n in enumerate("sbmv")}
    nodes = [
        *(node("Conv", ["x", "w"], [name], pads=[1] * 4) for name in "cdef"),
        node("Relu", ["c"], ["r"]),
        node("Add", ["r", "c"], ["twice"]),
        node("Relu", ["d"], ["beside"]),
        node("BatchNormalization", ["e", *norm], ["normed"], epsilon=0.5),
        node("Conv", ["other", "w"], ["second"], pads=[1] * 4),
        node("Add", ["f", "x"], ["residual"]),
    ]
    c, second = (windows.conv2d(each, weight, margins=[(1, 1)] * 2) for each in (x, other))
    scale, bias, mean, variance = (widened(each)[:, None, None] for each in norm.values())
    expected = {
        "twice": c.clip(0) + c,
        "beside": c.clip(0),
        "d": c,
        "normed": (c - mean) / np.sqrt(variance + 0.5) * scale + bias,
        "second": second,
        "residual": c + x,
    }
    proto = model(nodes, {"x": x.shape, "other": x.shape}, expected, {"w": weight, **norm})
    given = registry.asarray(x.copy(), place)
    for got, (name, exact) in zip(
        run(proto, place, x=given, other=other), expected.items(), strict=True
    ):
        assert_near(got, exact, name)
    assert_same(given.numpy(), x)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
@pytest.mark.parametrize("shape", [(3, 7), (4, 7)], ids=str)
def test_a_resize_that_keeps_its_aspect_samples_by_one_scale(policy, shape):
    x = sample((1, 1, *shape))
    options = {"axes": [2, 3], "mode": "linear", "keep_aspect_ratio_policy": policy}
    nodes = [node("Resize", ["x", "", "", "s"], ["y"], **options)]
    proto = model(nodes, {"x": x.shape}, constants={"s": [5, 5]})
    [expected] = ReferenceEvaluator(proto).run(None, {"x": x})
    assert_near(run(proto, x=x)[0], widened(expected))
