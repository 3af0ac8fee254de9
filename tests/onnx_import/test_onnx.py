"""ONNX models: whole networks beside ONNX Runtime, opset rules, bad files, and the commands."""

import pickle
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from support.arrays import assert_same, sample
from support.graphs import counts, model
from support.targets import assert_near

import registry
import registry.onnx
from registry import RegistryError
from registry._commands.cli import main
from registry.graph.source import source_of
from registry.onnx import operators

LIGHT = sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))


def run(proto, **inputs):
    return list(registry.compile(registry.onnx.load(proto)).run(inputs).values())


def seeded(path):
    """The model with random weights for its constant ones, and its scores as a second output."""
    proto, rng = onnx.load(path), np.random.default_rng(0)
    graph = proto.graph
    shapes = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    positive = {
        each.input[k] for each in graph.node if each.op_type == "BatchNormalization" for k in (1, 4)
    }
    for each in [each for each in graph.node if each.op_type == "ConstantOfShape"]:
        shape = shapes[each.input[0]]
        values = rng.random(shape, "f4") - np.float32(0.5)
        values *= np.float32((12 / shape[1:].prod()) ** 0.5 if len(shape) > 1 else 0.5)
        values += each.output[0] in positive
        graph.initializer.append(onnx.numpy_helper.from_array(values, each.output[0]))
        graph.node.remove(each)
    if graph.node[-1].op_type == "Softmax":
        graph.output.append(onnx.helper.make_tensor_value_info(graph.node[-1].input[0], 1, None))
    proto.ir_version = 7
    return proto


@pytest.mark.slow(but=["light_squeezenet", "light_shufflenet", "light_resnet50"])
@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_onnxs_own_networks_agree_with_onnx_runtime_with_no_compiler(path, prebuilt, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setenv("REGISTRY_NO_COMPILE", "1")
    proto, options = seeded(path), onnxruntime.SessionOptions()
    options.log_severity_level = 3
    graph = registry.onnx.load(proto)
    inputs = {name: sample(kind.shape) for name, kind in source_of(graph).inputs.items()}
    expected = onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)
    for got, exact in zip(registry.compile(graph).run(inputs).values(), expected, strict=True):
        assert np.linalg.norm((got - exact).ravel()) <= 1e-4 * np.linalg.norm(exact.ravel())
    assert np.unique(expected[-1]).size > 100


def test_inputs_that_were_attributes_at_opset_9():
    row = np.arange(10, dtype="f4")
    old = [
        node("Slice", ["x"], ["a"], starts=[1], ends=[-5]),
        node("Pad", ["a"], ["b"], pads=[1, 0], value=9.0),
        node("Clip", ["b"], ["c"], min=2.0),
        node("Unsqueeze", ["c"], ["y"], axes=[0]),
    ]
    assert run(model(old, {"x": [10]}, opset=9), x=row)[0].tolist() == [[9, 2, 2, 3, 4]]


def test_shape_arithmetic_follows_each_new_shape_and_leaves_no_steps():
    nodes = [  # out of order, as some exporters leave them
        node("Reshape", ["x", "sizes"], ["y"]),
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "last"], ["width"]),
        node("Div", ["width", "two"], ["half"]),
        node("Concat", ["last", "half"], ["sizes"], axis=0),
    ]
    plan = registry.compile(
        registry.onnx.load(model(nodes, {"x": ["n", "w"]}, constants={"last": [-1], "two": [2]}))
    )
    for shape in (3, 4), (1, 10):
        assert_same(plan.run({"x": sample(shape)})["y"], sample(shape).reshape(-1, shape[1] // 2))
        assert plan.steps == []


def conv_model(name="y"):
    constants = {name: abs(sample(4, seed=k)) for k, name in enumerate("sbmv")} | {
        "w": sample((4, 3, 3, 3))
    }
    nodes = [
        node("Conv", ["x", "w"], ["c"], name, auto_pad="SAME_LOWER"),
        node("BatchNormalization", ["c", *"sbmv"], ["n"]),
        node("Relu", ["n"], [name]),
    ]
    return model(nodes, {"x": ["n", 3, 8, 8]}, [name], constants)


def test_external_data_in_a_folder_with_spaces(tmp_path):
    path, x = tmp_path / "my models" / "a b.onnx", sample((1, 3, 8, 8))
    path.parent.mkdir()
    onnx.save(
        conv_model(), path, save_as_external_data=True, location="the weights", size_threshold=0
    )
    plan = registry.compile(registry.onnx.load(path))
    assert_same(plan.run({"x": x})["y"], run(conv_model().SerializeToString(), x=x)[0])
    assert counts(plan) == {"conv2d": 1}
    one_line(ValueError, "load the model by its path", registry.onnx.load, path.read_bytes())
    (path.parent / "the weights").unlink()
    one_line(ValueError, "the weights", registry.onnx.load, path)


def one_line(kind, message, call, *args, **kwargs):
    with pytest.raises(kind, match=message) as caught:
        call(*args, **kwargs)
    assert isinstance(caught.value, RegistryError)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("has_room", [True, False])
def test_large_weights_leave_memory_and_outlive_their_file(has_room, tmp_path, monkeypatch):
    if not has_room:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    first, second, x = (
        sample((1100, 700, 1, 1)),
        sample((1100, 600), seed=1),
        sample((2, 700, 1, 1)),
    )
    nodes = [
        onnx.helper.make_node(
            "Constant", [], ["second"], value=onnx.numpy_helper.from_array(second)
        ),
        onnx.helper.make_node("Conv", ["x", "first"], ["wide"]),
        onnx.helper.make_node("Flatten", ["wide"], ["flat"]),
        onnx.helper.make_node("MatMul", ["flat", "second"], ["y"]),
    ]
    path = tmp_path / "large.onnx"
    onnx.save(model(nodes, {"x": [None, 700, 1, 1]}, constants={"first": first}), path)
    tracemalloc.start()
    graph = registry.onnx.load(path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (held < first.nbytes / 4) == has_room
    path.write_bytes(b"something else")
    plan = registry.compile(graph)
    exact = x[..., 0, 0].astype("f8") @ first[..., 0, 0].T @ second
    sent = registry.compile(pickle.loads(pickle.dumps(graph)))
    for each, images in (plan, 2), (plan, 1), (sent, 2):
        assert_near(each.run({"x": x[:images]})["y"], exact[:images])


def test_attributes_have_the_types_of_onnxs_schemas():
    compared = 0
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.name in operators.OPERATORS and not schema.domain and schema.since_version > 1:
            own = operators._attribute_types(schema.name)
            for name in own.keys() & schema.attributes.keys():
                assert own[name] == int(schema.attributes[name].type), (schema.name, name)
                compared += 1
    assert compared > 200


def test_one_error_lists_all_that_is_unsupported():
    nodes = [
        node("NonZero", ["x"], ["a"]),
        node("Resize", ["a", "", "x"], ["b"], mode="area"),
        node("Relu", ["b"], ["c"], leak=1),
        node("Abs", ["c"], ["d", "where"]),
        node("Relu", ["d"], ["y"], domain="other"),
    ]
    listed = (
        "'NonZero'; Resize with mode='area'; Relu with attribute 'leak'; "
        "Abs with 2 outputs; operator 'other.Relu'"
    )
    one_line(ValueError, listed, registry.onnx.load, model(nodes, {"x": [1]}))
    one_line(ValueError, "opset 6", registry.onnx.load, model(nodes[2:3], {"b": [1]}, "c", opset=6))


def test_bad_models_get_one_line(tmp_path):
    whole, path = conv_model().SerializeToString(), tmp_path / "model.onnx"
    one_line(FileNotFoundError, "no file", registry.onnx.load, path)
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        one_line(ValueError, "cut short", registry.onnx.load, path)
    cycle = [node("Add", ["x", "y"], ["a"]), node("Relu", ["a"], ["y"])]
    one_line(ValueError, "a cycle through", registry.onnx.load, model(cycle, {"x": [1]}))
    one_line(
        ValueError,
        "'a' is used, but nothing defines",
        registry.onnx.load,
        model(cycle[1:], {"x": [1]}),
    )
    for broken, message in [
        (node("Gather", ["x", "i"], ["y"], "pick"), "Gather 'pick': an index is out of range"),
        (node("Reshape", ["x", "i"], ["y"]), r"\(2,\) cannot be reshaped to \(5,\)"),
        (node("Split", ["x"], ["y"], num_outputs=2**20), "another number of parts"),
        (node("Concat", ["x"], ["y"]), "malformed.*axis"),
        (node("Conv", ["x", ""], ["y"]), "malformed"),
    ]:
        one_line(
            ValueError, message, run, model([broken], {"x": [2]}, constants={"i": [5]}), x=sample(2)
        )


def test_the_backend_runs_a_node():
    backend, x = registry.onnx.Backend, sample((2, 3))
    assert_same(backend.run_node(node("Neg", ["x"], ["y"]), [x])[0], -x)
    assert_same(
        backend.run_model(conv_model(), [sample((1, 3, 8, 8))])["y"],
        run(conv_model(), x=sample((1, 3, 8, 8)))[0],
    )
    assert not backend.is_compatible(model([node("NonZero", ["x"], ["y"])], {"x": [1]}))


def test_the_commands(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, x = 'a "b" */ {{c}}\n../\\', sample((2, 3, 8, 8))
    onnx.save(conv_model(name), "a model.onnx")
    np.save("x.npy", x), np.savez("x.npz", x=x)
    [expected] = run(conv_model(), x=x)
    for given in ("x.npy", "x=x.npy", "x.npz"):
        assert main(["run", "a model.onnx", given, "-o", "y.npy"]) == 0
        assert_same(np.load("y.npy"), expected)
    assert main(["run", "a model.onnx", "x.npy", "--output", "y.npz", "--profile"]) == 0
    assert_same(np.load("y.npz")[name], expected)
    assert "%  conv2d +relu" in capsys.readouterr().out

    assert main(["explain", "a model.onnx", "--shape", "x=1,3,8,8", "--dot", "graph.dot"]) == 0
    assert "made: relu" in capsys.readouterr().out
    drawing = Path("graph.dot").read_text()
    assert drawing.count("cluster") == 2
    assert all(
        line.replace("\\\\", "").replace('\\"', "").count('"') in (0, 2)
        for line in drawing.splitlines()
    )
    for words, message in [
        (["run"], "give .npy"),
        (["explain"], "--shape"),
        (["run", "no.npy"], "no.npy"),
    ]:
        assert main([words[0], "a model.onnx", *words[1:]]) == 1
        assert message in capsys.readouterr().err
