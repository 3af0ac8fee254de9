"""A graph is planned once for all its sizes, and gives what it would if planned for each."""

import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node
from support.arrays import assert_same, sample
from support.errors import refused
from support.graphs import assert_same_values, model
from support.seed_models import seed_models
from support.targets import assert_near, pick

import registry
import registry.onnx
from registry import RegistryError
from registry.backends import loader
from registry.backends.cpu.features import usable_isas
from registry.graph import executable, explaining, outline, templates
from registry.graph.passes import image_by_image, row_bands
from registry.graph.plan import cache_of


@pytest.fixture
def work(monkeypatch):
    """Counts the times that the graph is assembled, and that a node is recorded or planned anew."""
    counts = Counter()

    def count(label, owner, name):
        function = getattr(owner, name)

        def counted(*args):
            result = function(*args)  # a recording starts again once its kernel is compiled
            counts[label] += 1
            return result

        monkeypatch.setattr(owner, name, counted)

    count("assembled", outline, "assembled")
    count("recorded", templates.Templates, "_record")
    count("planned", executable.Executable, "plan")
    return counts


def network(shape, seed=0):
    """Random layers of most kinds. The sizes of `shape` may be None."""
    g, rng = registry.Graph(), np.random.default_rng(seed)
    values = [g.input("x", shape)]

    def conv(x, outputs=16, inputs=16, window=3, **options):
        weight = sample((outputs, inputs, window, window), seed=len(values)) / (4 * inputs * window)
        return g.call("conv2d", x, weight, sample(outputs) / 9, padding="same", **options)

    for kind in rng.permutation(10)[:6]:
        x, earlier = values[-1], pick(rng, values)
        if kind == 0:
            y = g.call("add", earlier, conv(g.call("relu", conv(x, 24)), 16, 24, 1))
        elif kind == 1:
            y = g.call("concat", [conv(x, 8, window=1), g.call("split", earlier, 2, 1)[1]], 1)
        elif kind == 2:
            y = conv(conv(x, 16, 1, groups=16), 16, 4, 5, groups=4)
        elif kind == 3:
            y = conv(g.call("multiply", x, g.call("mean", earlier, (2, 3), True)), window=1)
        elif kind == 4:
            y = g.call("max_pool2d", g.call("resize", x, None, 2.0), 2)
        elif kind == 5:
            wide = g.call("conv2d_transpose", x, sample((16, 16, 2, 2)) / 30, None, 2)
            y = g.call("avg_pool2d", wide, 2)
        elif kind == 6:
            scores = g.call("matmul", x, g.call("transpose", earlier, (0, 1, 3, 2)))
            y = g.call("matmul", g.call("softmax", scores), earlier)
        elif kind == 7:
            y = g.call("max_pool2d", g.call("pad", x, [0, 0, 1, 0, 0, 0, 0, 2]), (2, 3), 1)
        else:
            y = g.call("subtract", x, g.call("max", earlier, pick(rng, [1, 2, 3]), True))
        values.append(y)
    g.output("y", values[-1])
    return g


def check_network(seed, place, shapes):
    plan = registry.compile(network((None, 16, None, None), seed), place)
    for shape in shapes:
        x = sample(shape, seed=seed) / 3
        alone = registry.compile(network(shape, seed), passes=[])
        assert_same_values(plan.run({"x": x})["y"], alone.run({"x": x})["y"])
    return plan


def random_shapes(seed, count, most=12):
    rng = np.random.default_rng(seed)
    return [(pick(rng, [1, 2, 3]), 16, *rng.integers(1, most, 2).tolist()) for _ in range(count)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2, 3))])
def test_a_random_network_at_any_size(seed, monkeypatch):
    monkeypatch.setattr(loader, "can_compile", lambda place: False)  # so that nothing is fused
    assert len(cache_of(check_network(seed, "cpu", random_shapes(seed, 8, 8))).outlines) == 1


@pytest.mark.slow
def test_a_random_network_on_cuda_is_planned_once(cuda, monkeypatch):
    monkeypatch.setattr(loader, "can_compile", lambda place: False)
    assert len(cache_of(check_network(0, "cuda", random_shapes(0, 2, 8))).outlines) == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_images_in_turn_and_bands_of_rows_at_any_size(seed, monkeypatch):
    monkeypatch.setattr(loader, "can_compile", lambda place: False)
    monkeypatch.setattr(image_by_image, "_best_count", lambda net, nodes, images: len(nodes) // 2)
    monkeypatch.setattr(row_bands, "_work", lambda node: 0)
    for name, size in {"LARGE_BYTES": 64, "LAUNCH_BYTES": 0, "BAND_BYTES": 2**13}.items():
        monkeypatch.setattr(row_bands, name, size)
    monkeypatch.setattr(row_bands, "_WEIGHT_COST", 0)
    shapes = [*random_shapes(seed, 8, 40), (2, 16, 33, 20)]
    net = cache_of(check_network(seed, "cpu", shapes)).latest.net
    assert (net.images, net.has_bands) == (2, True)


def test_a_new_size_plans_nothing_and_compiles_nothing(work):
    plan = registry.compile(network((1, 16, None, None)))
    plan.run({"x": sample((1, 16, 30, 40))})
    work.clear()
    kernels = set(loader._loaded)
    for size in range(31, 40):
        plan.run({"x": sample((1, 16, size, 70 - size))})
    assert (work, set(loader._loaded)) == ({}, kernels)


def test_a_shuffle_of_many_tensors_is_planned_once(work):
    g = registry.Graph()
    xs = [g.input(f"x{k}", (2, 6, None, 4)) for k in range(11)]
    grouped = g.reshape(g.call("concat", xs, 1), (2, 11, 6, -1, 4))
    g.output("y", g.reshape(g.call("transpose", grouped, (0, 2, 1, 3, 4)), (2, 66, -1, 4)))
    plan = registry.compile(g)
    for height in 5, 9:
        feed = {f"x{k}": sample((2, 6, height, 4), seed=k) for k in range(11)}
        assert_same(plan.run(feed)["y"], np.stack([*feed.values()], 2).reshape(2, 66, height, 4))
    assert sum(step.symbol.endswith("_channels") for step in plan.steps) == 2
    assert (work["assembled"], work["planned"]) == (1, 0)


def test_layers_that_are_alike_are_planned_once(work):
    g = registry.Graph()
    y, weights = g.input("x", (None, 24)), [sample((24, 24), seed=k) / 20 for k in range(9)]
    for each in weights:
        y = g.call("matmul", y, each)
    g.output("y", y)
    x = sample((5, 24))
    assert_near(registry.compile(g).run({"x": x})["y"], np.linalg.multi_dot([x, *weights]))
    assert work == {"assembled": 1, "recorded": 1}


@registry.transform
def _centred(x):
    return (x - x.sum(-1, keepdims=True) / x.shape[-1])[:, 1:] * x.shape[0] ** 0.5


@registry.transform
def _by_parity(x):
    return x[::-1] if x.shape[0] % 2 else x[: len(range(x.shape[0] // 2))]


@pytest.mark.parametrize(("op", "most"), [(_centred, 1), (_by_parity, 9)])
def test_a_users_formula_may_read_its_sizes(op, most, work):
    g = registry.Graph()
    g.output("y", g.call("abs", g.call(op, g.input("x", (None, None)))))
    plan = registry.compile(g)
    for shape in (4, 9), (5, 9), (7, 30), (6, 11), (4, 12):
        x = sample(shape)
        assert_near(plan.run({"x": x})["y"], abs(op.__wrapped__(x.astype(float))))
    assert work["assembled"] <= most


def test_a_users_template_is_planned_once(tmp_path, work):
    (path := tmp_path / "halve.c.j2").write_text(
        """KR_EXPORT int {{ symbol }}(const arguments *args, const kr_context *context) {
            for (kr_i64 k = 0; k < args->y_0; k++) args->y[k] = args->x[2 * k] + args->n;
            return KR_OK;
        }"""
    )
    half = {3: 1}  # a lookup by size needs the number itself

    @registry.template(
        cpu=path,
        inputs={"x": ("n",)},
        outputs={"y": (lambda n: half.get(n, n // 2),)},
        dtypes=["float32"],
    )
    def halve(x):
        return x[: len(x) // 2 * 2 : 2] + len(x)

    g = registry.Graph()
    g.output("y", g.call(halve, g.input("x", (None,))))
    plan = registry.compile(g)
    for size in 8, 3, 41:
        assert_same(plan.run({"x": (x := sample(size))})["y"], x[: size // 2 * 2 : 2] + size)
    assert work == {"assembled": 1, "recorded": 1}


def test_a_model_computes_with_its_shapes(work):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "one"], ["n"]),
        node("Div", ["n", "two"], ["half"]),
        node("Unsqueeze", ["half", "zeros"], ["end"]),
        node("Slice", ["x", "zeros", "end", "ones"], ["part"]),
        node("Cast", ["n"], ["real"], to=TensorProto.FLOAT),
        node("Sqrt", ["real"], ["root"]),
        node("Range", ["zero", "half", "one"], ["steps"]),
        node("Cast", ["steps"], ["ramp"], to=TensorProto.FLOAT),
        node("Mul", ["ramp", "root"], ["scaled"]),
        node("Add", ["part", "scaled"], ["y"]),
    ]
    constants = {"zero": 0, "one": 1, "two": 2, "zeros": [0], "ones": [1]}
    proto = model(nodes, {"x": ("b", "n")}, ["y", "shape"], constants)
    plan = registry.compile(registry.onnx.load(proto))
    for rows, size in (1, 9), (3, 40), (2, 4), (1, 131):
        got, half = plan.run({"x": (x := sample((rows, size)))}), size // 2
        assert_near(got["y"], x[:, :half] + np.arange(half) * np.sqrt(size))
        assert got["shape"].tolist() == [rows, size]
    assert work["assembled"] == 1


def with_input_shape(proto, shape):
    made = type(proto).FromString(proto.SerializeToString())
    for axis, size in zip(made.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        axis.Clear() if size is None else setattr(axis, "dim_value", size)
    return registry.onnx.load(made)


def outcome(run, x):
    try:
        return list(run({"x": x}).values())
    except RegistryError as error:
        return str(error)


def check_at_other_sizes(proto, rng, count):
    """An open model gives what the model with each fixed shape gives, or the same refusal."""
    own = [axis.dim_value for axis in proto.graph.input[0].type.tensor_type.shape.dim]
    plan = registry.compile(with_input_shape(proto, [None] * len(own)))
    for turn in range(count):
        shape = [pick(rng, [n, n, n, 2 * n, n + 1, 1, 3]) if turn else n for n in own]
        x = sample(shape, seed=turn)
        exact = outcome(
            lambda feed, s=shape: registry.compile(with_input_shape(proto, s)).run(feed), x
        )
        if isinstance(got := outcome(plan.run, x), str) or isinstance(exact, str):
            assert got == exact
            continue
        for one, other in zip(got, exact, strict=True):
            assert (one.shape, one.dtype) == (other.shape, other.dtype)
            np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_fuzzers_seeds_at_other_sizes(prebuilt, monkeypatch):
    monkeypatch.setenv("REGISTRY_NO_COMPILE", "1")
    for seed, proto in enumerate(seed_models()):
        check_at_other_sizes(proto, np.random.default_rng(seed), 6)


def test_a_shape_past_the_limit_is_refused_without_planning(work):
    nodes = [node("Relu", [f"v{k}" if k else "x"], [f"v{k + 1}"]) for k in range(20)]
    nodes += [node("Transpose", ["v20"], ["t"]), node("MatMul", ["v20", "t"], ["y"], "square")]
    plan = registry.compile(registry.onnx.load(model(nodes, {"x": ("n", 2)})), passes=[])
    work.clear()
    for rows, what in (2**18, "MatMul 'square': .* its result"), (2**40, "^the .* input 'x'"):
        x = np.broadcast_to(np.float32(1), (rows, 2))
        refused(ValueError, f"{what} is .* past the limit", plan.run, {"x": x})
    assert not work
    assert plan.run({"x": np.ones((3, 2), "f4")})["y"].tolist() == [[2] * 3] * 3


def test_two_runs_of_one_shape_are_under_way_at_once(monkeypatch):
    plan, xs = (
        registry.compile(network((1, 16, 9, 9))),
        [sample((1, 16, 9, 9), seed=k) for k in (0, 1)],
    )
    expected, got = [plan.run({"x": x})["y"] for x in xs], {}
    executor, both = type(cache_of(plan).executor), threading.Barrier(2, timeout=60)
    monkeypatch.setattr(executor, "run", lambda self, replay: (both.wait(), replay(), both.wait()))
    threads = [
        threading.Thread(target=lambda k=k: got.update({k: plan.run({"x": xs[k]})["y"]}))
        for k in (0, 1)
    ]
    [each.start() for each in threads], [each.join() for each in threads]
    assert_same(np.stack([got[0], got[1]]), np.stack(expected))


def test_a_profile_reads_the_inputs_and_not_what_took_their_place():
    g, table = registry.Graph(), sample((5, 16))
    y = g.call(registry.transform(lambda x, at: x[at]), table, g.input("at", (None,), "int64"))
    g.output("y", g.call("softmax", g.call("softmax", g.call("mean", y, 1))))
    plan, inputs = registry.compile(g), {"at": np.arange(64) % 5}
    plan.run(inputs)
    assert "all steps" in explaining.profile(cache_of(plan).latest, inputs)


def test_memory_does_not_grow_with_the_shapes_seen():
    plan = registry.compile(network((1, 16, None, None)))

    def serve(sizes):
        for height, width in sizes:
            plan.run({"x": np.zeros((1, 16, height, width), "f4")})
        return tracemalloc.get_traced_memory()[0]

    serve([(50, 50)])
    tracemalloc.start()
    sizes = [(height, width) for height in range(20, 40) for width in range(20, 40)]
    before, after = serve(sizes[::8]), serve(sizes)
    tracemalloc.stop()
    assert after < before + 2**16


def test_a_gate_joins_its_convolution_whatever_the_images_size():
    if usable_isas()[-1] not in ("avx2", "avx512"):
        pytest.skip("only AVX2 and AVX-512 scale a convolution's input")
    g, weight = registry.Graph(), sample((16, 16, 1, 1))
    x, gate = g.input("x", [1, 16, None, None]), g.input("gate", [1, 16, 1, 1])
    g.output("y", g.call("conv2d", g.call("multiply", x, gate), weight))
    plan = registry.compile(g)
    for size in (5, 9), (1, 1), (30, 2):
        feed = {"x": sample((1, 16, *size)), "gate": sample((1, 16, 1, 1), seed=1)}
        exact = np.einsum("nchw,oc->nohw", feed["x"] * feed["gate"], weight[..., 0, 0], dtype="f8")
        np.testing.assert_allclose(plan.run(feed)["y"], exact, 1e-4, 1e-3)
        assert size == (1, 1) or "multiply" not in [each.op for each in plan.steps]
