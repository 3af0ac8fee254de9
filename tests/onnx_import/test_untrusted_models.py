"""A model file may hold anything. It gives a result or a RegistryError, and no more."""

import os
import random
import re

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from support.arrays import assert_same, sample
from support.fuzzing import fuzz
from support.graphs import model
from support.mutations import NAMES, mutated
from support.processes import run
from support.seed_models import formula_seed_models, seed_models

import registry
import registry.onnx
from registry import RegistryError
from registry.backends.interface import HOST
from registry.graph import explaining
from registry.graph.outline import assembled
from registry.graph.passes import constant_folding
from registry.graph.plan import cache_of
from registry.graph.source import source_of
from registry.onnx import limits
from registry.onnx.operators import OPERATORS


def compiled(proto):
    return registry.compile(registry.onnx.load(proto))


def test_the_fuzzers_seeds_use_every_operator():
    seeds = [*seed_models(), *formula_seed_models().values()]
    assert {each.op_type for seed in seeds for each in seed.graph.node} == OPERATORS.keys()
    assert all(map(registry.onnx.Backend.is_compatible, seeds))


def test_the_fuzzers_first_seeds_run_with_no_compiler(prebuilt, monkeypatch):
    monkeypatch.setenv("REGISTRY_NO_COMPILE", "1")
    for graph in map(registry.onnx.load, seed_models()):
        [y] = (
            registry.compile(graph).run({"x": sample(source_of(graph).inputs["x"].shape)}).values()
        )
        assert np.isfinite(y).all()


@pytest.mark.slow
def test_mutated_models_give_a_result_or_an_error(prebuilt):
    counts, failures = fuzz(0, 600, REGISTRY_NO_COMPILE="1")
    assert not failures
    assert counts.total() == 600
    assert min(counts["ran"], counts["refused"]) > 120


def imports(data):
    """Whether a model becomes a graph of calls, which compiles none of its formulas."""
    try:
        source = source_of(registry.onnx.load(data))
        shapes = source.fixed_shapes() or {}
        return shapes.keys() == source.inputs.keys() and bool(assembled(source, HOST, shapes, {}))
    except RegistryError as error:
        assert str(error).isprintable()  # noqa: PT017 - most give no error
        return False


@pytest.mark.slow
def test_mutated_models_of_formulas_are_imported_or_refused():
    seeds = list(formula_seed_models().values())
    assert all(map(imports, seeds))
    outcomes = [imports(mutated(seeds[k % len(seeds)], random.Random(k))) for k in range(130)]
    assert 20 < sum(outcomes) < 110


def test_names_reach_no_source_symbol_or_path(tmp_path):
    names = [f"{each}zqz" for each in NAMES]
    x, w, a, b, y = names[:5]
    nodes = [
        node("Conv", [x, w], [a], names[5]),
        node("Tanh", [a], [b], names[6]),
        node("Mul", [b, b], [y], names[7]),
    ]
    proto = model(nodes, {x: (1, 8, 4, 4)}, [y], {w: sample((8, 8, 1, 1))})
    onnx.save(proto, tmp_path / "model.onnx")
    code = "import registry.onnx; registry.compile(registry.onnx.load('model.onnx'))"
    run(code, tmp_path, REGISTRY_CACHE_DIR=tmp_path / "a/b/cache")
    files = [each for each in tmp_path.rglob("*") if each.is_file() and each.suffix != ".onnx"]
    assert any(each.suffix == ".c" for each in files)
    assert all(each.is_relative_to(tmp_path / "a/b/cache") for each in files)
    assert not any(b"zqz" in bytes(each) + each.read_bytes() for each in files)

    plan = registry.compile(registry.onnx.load(proto), passes=[])
    assert plan.explain().replace("\n", "").isprintable()
    drawing = explaining.drawing({"graph": cache_of(plan).latest.net})
    assert drawing.count("zqz") == 5
    assert "zqz" not in re.sub(r'"([^"\\\n]|\\.)*"', "", drawing)


def with_external_data(tmp_path, copies=1, **fields):
    folder = tmp_path / "model"
    (folder / "parts").mkdir(parents=True)
    for path in tmp_path / "other", folder / "parts/data":
        path.write_bytes(np.float32([1, 2, 3]).tobytes())
    (folder / "link").symlink_to(tmp_path / "other")
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    constants = {f"w{k}": np.zeros(2, "f4") for k in range(copies)}
    proto = model([node("Add", ["x", "w0"], ["y"])], {"x": [2]}, constants=constants)
    for tensor in proto.graph.initializer:
        tensor.ClearField("raw_data")
        tensor.data_location = tensor.EXTERNAL
        for key, value in fields.items():
            tensor.external_data.add(key=key, value=str(value).format(tmp_path))
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def test_external_data_may_be_part_of_a_file_in_a_subfolder(tmp_path):
    plan = compiled(with_external_data(tmp_path, location="parts/data", offset=4))
    assert plan.run({"x": [0, 0]})["y"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(
            ({"location": each}, "outside the model's folder")
            for each in ("../other", "parts/../../other", "{}/other", "link", "up/other")
        ),
        *(({"location": each}, "no such file") for each in ("", "parts", "pipe", "a\nb")),
        ({"location": "parts/data", "offset": -4, "length": 8}, "bytes -4 to 4, but it has 12"),
        ({"location": "parts/data", "length": 2**62}, "but it has 12"),
        ({"location": "parts/data", "length": "all"}, "cannot be read"),
    ],
    ids=str,
)
def test_external_data_cannot_leave_its_folder_or_its_file(tmp_path, fields, message):
    with pytest.raises(RegistryError, match=message):
        registry.onnx.load(with_external_data(tmp_path, **fields))


def test_one_file_cannot_be_read_over_and_over(tmp_path):
    path = with_external_data(tmp_path, copies=5000, location="parts/data")
    os.truncate(path.parent / "parts/data", 2**20)
    with pytest.raises(RegistryError, match="the external data in bytes is 5,242,880,000"):
        registry.onnx.load(path)


def one(kind, *constants, shape=(1, 2, 3, 3), **attributes):
    named = {f"c{k}": each for k, each in enumerate(constants)}
    return model([node(kind, ["x", *named], ["y"], **attributes)], {"x": shape}, constants=named)


def repeated(count, inputs=1):
    proto = model([], {"x": [1]})
    proto.graph.node.extend([node("Sum", ["x"] * inputs, ["y"])] * count)
    return proto


def from_constants(*nodes, **constants):
    return model(nodes, {}, constants=constants)


def with_dims(dims):
    proto = one("Add", np.ones(3, "f4"))
    proto.graph.initializer[0].dims[:] = dims
    return proto


FILTER = np.ones((2, 2, 1, 1), "f4")
REFUSED = {
    "the number of nodes is 50,001": lambda: repeated(limits.NODES + 1),
    "one node's inputs or outputs is 4,097": lambda: repeated(1, limits.LIST + 1),
    "inputs, outputs and attributes is 400,102": lambda: repeated(100, 4000),
    "the number of outputs": lambda: model([], {"x": [1]}, ["x"] * 5000),
    "the rank of input 'x' is 33": lambda: one("Relu", shape=[1] * 33),
    "Unsqueeze 'y': the rank of its result is 34": lambda: one("Unsqueeze", range(30)),
    "Gather 'y': .* cannot be reshaped": lambda: one("Gather", np.zeros([1] * 30, int)),
    "elements in input 'x'": lambda: one("Relu", shape=[0, 2**31, 2**31]),
    "elements in 'c0' is 4,611,686,018,427,387,904": lambda: with_dims([2**31, 2**31]),
    "'c0' has a negative size": lambda: with_dims([-1]),
    "Pad 'y': the number of elements in its result": lambda: one("Pad", [2**31] * 8),
    "pads is 9223372036854775807": lambda: one("Pad", [2**63 - 1] * 8),
    "Resize 'y': the number of elements": lambda: one("Resize", [0.0], [1, 1, 1e9, 1e9]),
    "the length of 'perm'": lambda: one("Transpose", perm=range(5000)),
    "elements in 'c0' is 5,000": lambda: one("Reshape", [2**62] * 5000),
    "the length of its transform is 5,000": lambda: one("DFT", 5000, shape=[1, 2, 1]),
    "the number of taps along an axis": lambda: one("Resize", [0.0], [1, 1, 1, 1e7], mode="cubic"),
    "the length of its sequence is 5,000": lambda: one("SplitToSequence", shape=[5000]),
    "OneHot 'y': the number of elements": lambda: one("OneHot", 2**40, [0.0, 1.0]),
    "Where 'y': the number of elements in its result": lambda: from_constants(
        node("Where", ["a", "b", "c"], ["y"]),
        a=np.ones((4096, 1, 1), bool),
        b=np.ones((4096, 1)),
        c=np.ones(4096),
    ),
    "an index is out of range": lambda: one("Gather", [-(2**63)]),
    "must hold integers, not float64": lambda: one("Gather", [0.5]),
    "'axes' has type floats, not ints": lambda: one("Unsqueeze", axes=[0.5]),
    "Conv 'y': a span, stride": lambda: one("Conv", FILTER, pads=[2**39] * 4, strides=[2**39] * 2),
    "MaxPool 'y': a span, stride": lambda: one(
        "MaxPool", kernel_shape=[2**20] * 2, dilations=[2**20] * 2, auto_pad="SAME_UPPER"
    ),
    "is not UTF-8": lambda: one("Relu", name="@@").SerializeToString().replace(b"@@", b"\xff@"),
    "ConstantOfShape 'y': the size in bytes of the computed constants": lambda: from_constants(
        node("ConstantOfShape", ["s"], ["y"]), s=[2**30]
    ),
    "Add 'y': the size in bytes of the computed constants": lambda: from_constants(
        node("Add", ["a", "b"], ["y"]), a=np.ones((2**15, 1)), b=np.ones(2**15)
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_past_a_limit_is_refused_by_name(message):
    with pytest.raises(RegistryError, match=message):
        compiled(REFUSED[message]())


def test_the_calls_that_nodes_become_are_limited(monkeypatch):
    monkeypatch.setenv("REGISTRY_NO_COMPILE", "1")  # Gather then copies each run of indices
    with pytest.raises(RegistryError, match="runs of consecutive indices"):
        compiled(one("Gather", np.zeros(2**15, int)))
    monkeypatch.setattr(limits, "CALLS", 100)
    with pytest.raises(RegistryError, match="the number of calls that the graph needs is 202"):
        compiled(one("Gather", [[0] * 100]))


def test_folding_stops_at_its_budget(monkeypatch):
    monkeypatch.setattr(constant_folding, "MAX_TOTAL_GROWTH_BYTES", 100_000)
    nodes = [node("Add", ["a", "b"], [name]) for name in "yz"]
    plan = compiled(model(nodes, {}, "yz", {"a": np.ones((100, 1)), "b": np.ones(100)}))
    assert [step.name for step in plan.steps] == ["z"]
    assert all((each == 2).all() for each in plan.run({}).values())


@pytest.mark.parametrize(
    "link",
    [
        lambda k, x, y: node("Reshape", [x, "ab"[k % 2]], [y]),
        lambda k, x, y: node("Concat", [x], [y], axis=1),
        lambda k, x, y: node("Abs", [x], [y]),
    ],
    ids=["views of views", "concats in concats", "epilogues"],
)
def test_chains_longer_than_pythons_stack(link):
    count, x = 1200, abs(sample((1, 1, 2, 2)))
    nodes = [link(k, f"v{k}", f"v{k + 1}") for k in range(count)]
    constants = {"a": [4], "b": x.shape, "w": np.ones((1, 1, 1, 1), "f4")}
    proto = model(
        [node("Conv", ["x", "w"], ["v0"]), *nodes], {"x": x.shape}, [f"v{count}"], constants
    )
    assert_same(compiled(proto).run({"x": x})[f"v{count}"], x)
