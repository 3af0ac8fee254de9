"""Building graphs from Python, and what a Plan promises."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import windows
from support.arrays import assert_same, sample, scattered
from support.cuda import driver_calls, put
from support.errors import refused
from support.graphs import Builder, counts
from support.processes import run
from support.targets import assert_near

import registry
from registry.backends import loader
from registry.graph.binding import MAX_BINDINGS
from registry.graph.plan import cache_of

WEIGHT = sample((16, 3, 3, 3)) / 9


def dynamic():
    g = registry.Graph()
    y = g.call("conv2d", g.input("x", (None, 3, None, None)), WEIGHT)
    g.output("y", g.call("leaky_relu", y, 0.5))
    return registry.compile(g)


def expected(x):
    sums = windows.conv2d(x, WEIGHT)
    return np.where(sums > 0, sums, sums / 2)


def test_new_shapes_compile_nothing_and_their_cache_is_bounded():
    plan = dynamic()
    assert (plan.steps, "Run the plan" in plan.explain()) == ([], True)
    plan.run({"x": sample((1, 3, 5, 5))})
    loaded = set(loader._loaded)
    for size in range(19, 2, -1):
        x = sample((size % 3, 3, size, 2 * size))
        assert_near(plan.run({"x": x})["y"], expected(x))
    assert set(loader._loaded) == loaded
    assert [len(each.bindings) for each in cache_of(plan).idle] == [MAX_BINDINGS]


@pytest.mark.parametrize("dtype", ["u1", "i8"])
def test_sizes_and_settings_may_be_numpy_integers(dtype):
    g, x, one = registry.Graph(), sample((1, 3, 40, 50)), np.ones(2, dtype)
    y = g.call("conv2d", g.input("x", np.array(x.shape, dtype)), WEIGHT, stride=one, groups=one[0])
    g.output("y", g.reshape(g.call("leaky_relu", y, 0.5), np.array([16, 38, 48], dtype)))
    assert_near(registry.compile(g).run({"x": x})["y"], expected(x)[0])


def test_a_warm_run_allocates_only_outputs_that_later_runs_leave_alone():
    plan, x = dynamic(), sample((1, 3, 100, 100))
    first = plan.run({"x": x})["y"]
    other = -x
    tracemalloc.start()
    second = plan.run({"x": other})["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < second.nbytes + 4096
    assert_near(first, expected(x))
    assert type(cache_of(plan).latest._replay).__name__ == "BoundCall"  # it is replayed in C


def test_shapes_share_their_packed_weights():
    g, weight = registry.Graph(), sample((512, 512, 1, 1))
    g.output("y", g.call("multiply", g.call("conv2d", g.input("x", (1, 512, 1, None)), weight), 2))
    plan = registry.compile(g)
    plan.run({"x": sample((1, 512, 1, 1))})
    tracemalloc.start()
    for width in range(2, 8):
        x = sample((1, 512, 1, width))
        assert_near(plan.run({"x": x})["y"], 2 * windows.conv2d(x, weight))
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < weight.nbytes


def test_threads_may_share_a_plan():
    plan, xs = dynamic(), [sample((1, 3, 20 + k % 3, 30), seed=k) for k in range(60)]
    with ThreadPoolExecutor(6) as pool:
        for x, results in zip(xs, pool.map(lambda x: plan.run({"x": x}), xs), strict=True):
            assert_near(results["y"], expected(x))


def test_inputs_as_users_bring_them():
    plan, x = dynamic(), sample((1, 3, 4, 4))
    y = plan.run({"x": x})["y"]
    for given in (x.tolist(), x.astype(">f4"), scattered(x, np.random.default_rng(1))[0]):
        assert_same(plan.run({"x": given})["y"], y)
    assert_same(plan.run({"x": registry.asarray(x, layout="nChw8c")})["y"].numpy(), y)
    refused(ValueError, r"inputs are \['z'\], but the graph takes \['x'\]", plan.run, {"z": x})
    refused(
        ValueError, r"'x' has shape \(3, 4, 4\).*\(None, 3, None, None\)", plan.run, {"x": x[0]}
    )
    refused(TypeError, "'x' has dtype float64, but .* float32", plan.run, {"x": x.astype("f8")})
    refused(ValueError, "conv2d_0: the window spans 3", plan.run, {"x": x[:, :, :2]})
    refused(TypeError, "as a dict", plan.run, x)


def test_users_transforms_weights_that_vary_and_outputs_of_every_kind(place):
    g, pair = registry.Graph(), registry.transform(lambda x, y, *, k=1: (x * k + y, x > y))
    x, weight = g.input("x", (1, 3, 4, 4)), g.input("w", (16, 3, 3, 3))
    both, y = g.call(pair, x, 0.5, k=2), g.call("conv2d", x, weight)
    for name, value in {
        "a": both[0],
        "b": both[1],
        "x": x,
        "y": y,
        "again": y,
        "c": g.call("abs", [-1]),
    }.items():
        g.output(name, value)
    plan = registry.compile(g, place)
    for seed in (0, 1):
        feed = {"x": sample((1, 3, 4, 4), seed=seed), "w": WEIGHT + seed}
        got = plan.run(feed)
        assert_same(got["a"], feed["x"] * 2 + 0.5)
        assert_same(got["b"], feed["x"] > 0.5)
        assert_same(got["x"], feed["x"])
        assert_near(got["y"], windows.conv2d(*feed.values()))
        assert (got["c"].tolist(), np.shares_memory(got["y"], got["again"])) == ([1], False)


def test_a_conv_concat_graph_on_cuda(cuda):
    g = Builder()
    joined = g.call("concat", [g.conv(g.x, 5), g.conv(g.x, 16, window=1)], 1)
    y = g.call("max_pool2d", g.call("sigmoid", joined), 2)
    y = g.call("softmax", g.call("matmul", g.reshape(y, (1, -1)), sample((21 * 9, 4)) / 30))
    plan = g.finish(y, place="cuda")
    assert counts(plan) == {"conv2d": 2, "max_pool2d": 1, "matmul": 1, "softmax": 1}
    assert all("__cuda_" in step.symbol for step in plan.steps)
    on_device = plan.run({"x": put(g.feed["x"], stream=registry.Stream())})["y0"]
    assert_same(on_device.numpy(), plan.run(g.feed)["y0"])
    with driver_calls() as calls:
        plan.run(g.feed)
    upload = "cuEventSynchronize", "cuMemcpyHtoDAsync_v2", "cuEventRecord"
    launches = ["cuLaunchKernel"] * len(plan.steps)
    assert calls == [*upload, *launches, "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"]


def test_graphs_need_no_onnx():
    code = """
    import sys
    g = registry.Graph()
    g.output("y", g.call(ops.relu, g.input("x", [2])))
    print(registry.compile(g).run({"x": [-1, 2]})["y"], "onnx" in sys.modules)
    """
    assert run(code) == "[0. 2.] False\n"


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda g: g.input("x", [1]), ValueError, "not taken"),
        (lambda g: g.input("z", [-1]), ValueError, "sizes or None"),
        (lambda g: g.call("relu", Builder().x), ValueError, "another graph"),
        (lambda g: g.call("rellu", g.x), LookupError, "did you mean relu"),
        (lambda g: registry.compile(g), ValueError, "no outputs"),
        (lambda g: registry.compile("model.onnx"), TypeError, "registry.onnx.load"),
        (lambda g: g.finish(g.x, passes=["fuse"]), LookupError, "the passes are dead_code"),
        (lambda g: g.finish(g.call("split", g.x, 2, 1)), ValueError, "has 2 results"),
        (lambda g: g.finish(g.reshape(g.x, (5, -1))), ValueError, "cannot be reshaped"),
        (lambda g: g.finish(g.call("relu", g.x, out=g.x)), ValueError, "leave out="),
        (lambda g: [*g.call("split", g.x, 2)], TypeError, "by index"),
    ],
)
def test_what_is_refused(build, kind, message):
    refused(kind, message, build, Builder())


def test_a_fused_convolution_keeps_its_kernel_at_every_size():
    g, symbols = registry.Graph(), set()
    y = g.call("conv2d", g.input("x", (1, 64, None, None)), sample((64, 64, 3, 3)), padding=1)
    g.output("y", g.call("leaky_relu", y))
    plan = registry.compile(g)
    for size in (1, 2, 7, 40):
        plan.run({"x": sample((1, 64, size, size))})
        symbols |= {step.symbol for step in plan.steps if step.op == "conv2d"}
    assert len(symbols) == 1
