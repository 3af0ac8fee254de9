"""Operators at sizes and in ways that ONNX's own cases leave out, beside ONNX Runtime."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node as node
from support.arrays import assert_same, sample
from support.graphs import model
from support.onnx_nodes import Given, assert_agrees, one_node, onnx_runtimes, ours, typed_model
from support.processes import ROOT
from support.seed_models import formula_seed_models

import registry
import registry.onnx
from registry import RegistryError
from registry.backends.cuda.toolchain import TOOLCHAIN
from registry.codegen import fingerprint
from registry.codegen.spec import Spec
from registry.core.dtypes import DType
from registry.core.keys import Key, Layout, Place
from registry.onnx import recurrent
from registry.onnx.operators import OPERATORS
from registry.ops import _recurrence, _scatter, _top_k


def branch(*nodes):
    return helper.make_graph(nodes, "branch", [], [helper.make_empty_tensor_value_info("z")])


def test_the_branch_not_taken_need_not_fit_the_shapes(place):
    branches = {
        "then_branch": branch(node("Squeeze", ["x", "one"], ["z"])),
        "else_branch": branch(node("Identity", ["x"], ["z"])),
    }
    nodes = [
        node("Shape", ["x"], ["width"], start=1),
        node("Equal", ["width", "one"], ["is_one"]),
        node("If", ["is_one"], ["y"], **branches),
    ]
    proto = model(nodes, {"x": [2, None]}, constants={"one": [1]})
    plan = registry.compile(registry.onnx.load(proto), place)
    for given, wanted in [((2, 5), (2, 5)), ((2, 1), (2,)), ((2, 3), (2, 3))]:
        assert_same(plan.run({"x": sample(given)})["y"], sample(given).reshape(wanted))


def test_a_refusal_lists_what_is_missing_in_branches_too():
    inner = branch(node("NonZero", ["x"], ["z"]))
    nodes = [
        node("Loop", ["", "", "x"], ["a"], body=branch(node("Det", ["x"], ["z"]))),
        node("If", ["x"], ["b"], then_branch=inner, else_branch=inner),
        node("QuantizeLinear", ["x", "x"], ["c"]),
        node("NonMaxSuppression", ["x", "x"], ["d"]),
        node("DFT", ["x"], ["e"], inverse=1),
        node("Cast", ["x"], ["y"], to=onnx.TensorProto.STRING),
    ]
    with pytest.raises(ValueError, match="not supported") as caught:
        registry.onnx.load(model(nodes, {"x": [1]}))
    missing = ["Loop", "Det", "NonZero", "QuantizeLinear", "NonMaxSuppression", "inverse=1", "Cast"]
    assert [str(caught.value).count(each) for each in missing] == [1] * len(missing)


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_a_scatter_takes_repeated_indices_in_order(reduction, place):
    rng, x, updates = np.random.default_rng(0), sample((5, 7, 300)), sample((90, 300), seed=1)
    indices, expected = rng.integers([-5, -7], [5, 7], (90, 2)), x.copy()
    combine = {"none": lambda old, new: new, "add": np.add, "max": np.maximum}[reduction]
    for at, row in zip(map(tuple, indices), updates, strict=True):
        expected[at] = combine(expected[at], row)
    case = one_node("ScatterND", x, Given(indices), Given(updates), reduction=reduction)
    assert_same(ours(*case, place)[0], expected)


@pytest.mark.slow(but=["Gather"])
@pytest.mark.parametrize("kind", ["Gather", "GatherElements", "ScatterElements"])
def test_an_index_out_of_range_is_an_error_and_the_plan_goes_on(kind):
    updates = [sample((1, 2))] * (kind == "ScatterElements")
    proto, inputs = one_node(kind, sample((3, 4)), Given([[0, -4]]), *updates, axis=1)
    plan = registry.compile(registry.onnx.load(proto))
    for index in 4, -5, 2**62:
        with pytest.raises(IndexError):
            plan.run(inputs | {"c1": np.array([[0, index]])})
    assert_same(plan.run(inputs)["y0"], onnx_runtimes(proto, inputs)[0])


@pytest.mark.slow(but=["cpu"])
def test_top_k_breaks_ties_by_position_and_puts_nan_on_top(place):
    x = np.random.default_rng(0).integers(-9, 9, (600, 3)).astype("f4")
    x[[7, 300], 1] = np.nan
    for count, largest in (1, 1), (40, 0), (40, 1), (600 if place == "cpu" else 0, 0):
        case = one_node("TopK", x, [count], outputs=2, axis=0, largest=largest)
        keys = np.nan_to_num(x, nan=99) * (-1 if largest else 1)
        order = np.argsort(keys, 0, kind="stable")[:count]
        values, indices = ours(*case, place)
        assert_same(indices, order)
        assert_same(values, np.take_along_axis(x, order, 0))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_random_convolutions_over_three_axes(kind):
    rng = np.random.default_rng(1)
    for _ in range(5):
        groups, window, strides, dilations = rng.integers(1, 3), *rng.integers(1, 3, (3, 3))
        shape = (2 * groups, 3) if kind == "Conv" else (3 * groups, 2)
        options = {"strides": strides, "dilations": dilations, "pads": rng.integers(0, 2, 6)}
        options |= {} if kind == "Conv" else {"output_padding": strides - 1}
        operands = sample((2, 3 * groups, 5, 4, 6)), sample((*shape, *window)), sample(2 * groups)
        listed = {name: each.tolist() for name, each in options.items()}
        assert_agrees(*one_node(kind, *operands, group=int(groups), **listed))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "dtype", "opset", "rule"),
    [
        ("cubic", "f4", 19, "pytorch_half_pixel"),
        ("nearest", "u1", 19, "asymmetric"),
        ("nearest", "f4", 11, "tf_half_pixel_for_nn"),
    ],
)
def test_resizes_of_one_plan_at_several_sizes(mode, dtype, opset, rule):
    options = {"mode": mode, "coordinate_transformation_mode": rule}
    nodes = [node("Resize", ["x", "roi", "scales"], ["y"], **options)]
    constants = {"roi": np.float32([]), "scales": np.float32([1, 1, 1.5, 0.75])}
    rng, plan = np.random.default_rng(0), None
    for shape in (1, 2, 4, 8), (2, 3, 10, 12), (1, 1, 6, 20):
        inputs = {"x": rng.integers(0, 256, shape).astype(dtype)}
        proto = typed_model(nodes, inputs, constants=constants, opset=opset, is_open=True)
        plan = plan or registry.compile(registry.onnx.load(proto))
        np.testing.assert_allclose(plan.run(inputs)["y"], *onnx_runtimes(proto, inputs), atol=2e-3)


def with_functions(count, calls):
    """Function k calls function k - 1 so many times, and the first is a LeakyRelu."""
    leaky, opsets = node("LeakyRelu", ["v0"], ["v1"]), [helper.make_opsetid("", 20)]
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    opsets.append(helper.make_opsetid("own", 1))
    functions = [helper.make_function("own", "f0", ["v0"], ["v1"], [leaky], opsets, ["alpha"])]
    for k in range(1, count):
        steps = [([f"v{i}"], [f"v{i + 1}"]) for i in range(calls)]
        nodes = [node(f"f{k - 1}", *each, domain="own", alpha=0.5) for each in steps]
        functions.append(helper.make_function("own", f"f{k}", ["v0"], [f"v{calls}"], nodes, opsets))
    proto = model([node(f"f{count - 1}", ["x"], ["y"], domain="own")], {"x": [2]})
    proto.opset_import.append(opsets[1])
    proto.functions.extend(functions)
    return proto


def test_a_models_own_functions_are_inlined_within_the_limits():
    assert ours(with_functions(2, 2), {"x": [-8, 8]})[0].tolist() == [-2, 8]
    endless = with_functions(2, 1)
    endless.functions[1].node[0].op_type = "f1"
    for proto, message in [
        (with_functions(40, 2), "the number of nodes, with those of its functions"),
        (with_functions(100, 1), "the depth of its functions' calls"),
        (endless, "calls itself"),
    ]:
        with pytest.raises(RegistryError, match=message):
            registry.onnx.load(proto)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (node("Relu", ["parts"], ["y"]), "must not be a sequence"),
        (node("SequenceLength", ["x"], ["y"]), "must be a sequence"),
        (node("SequenceErase", ["parts"], ["y"]), "an output that is a sequence"),
        (node("SequenceAt", ["parts", "two"], ["y"]), "position 2 is out of range"),
    ],
)
def test_a_sequence_is_no_tensor(last, message):
    proto = model([node("SplitToSequence", ["x"], ["parts"]), last], {"x": [2]}, "y", {"two": 2})
    with pytest.raises(RegistryError, match=message):
        ours(proto, {"x": [1, 2]})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sequences", "sampling", "unpooling", "signals"])
def test_chains_of_rarer_operators(name):
    proto = formula_seed_models()[name]
    shape = [axis.dim_value for axis in proto.graph.input[0].type.tensor_type.shape.dim]
    assert_agrees(proto, {"x": sample(tuple(shape))})


@pytest.mark.slow
def test_nvrtc_compiles_the_templates_that_only_graphs_use(nvrtc, tmp_path):
    kind, sigmoid = (
        recurrent._Kind(recurrent._gru, 3, []),
        recurrent._Activation("sigmoid", 0, 0, None),
    )
    cell = _recurrence.Cell(kind.cell, (sigmoid, sigmoid, False), kind.phases(False), False)
    steps = _recurrence._variant(cell, 3, 1, np.dtype("f4"), Place.cuda)
    flags = [*TOOLCHAIN.flags(nvrtc, None), f"-I{fingerprint.INCLUDE}"]
    for variant in steps, _scatter._KERNEL, _top_k._KERNEL:
        key = Key(variant.recipe.template, Place.cuda, DType.float32, Layout.plain, None)
        assert nvrtc.compile(TOOLCHAIN.write(Spec(key, *variant), tmp_path), 90, flags)


def test_the_manual_lists_the_operators():
    text = (ROOT / "docs/graphs.md").read_text()
    [listed] = re.findall(r"<!-- operators -->\n(.*?)\n<!-- end -->", text, re.DOTALL)
    named = [word for row in listed.splitlines()[2:] for word in row.split("|")[2].split()]
    assert sorted(named) == sorted(OPERATORS), "run .ci/list_operators.py"
