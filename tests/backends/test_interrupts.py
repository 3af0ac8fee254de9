"""Signals during a long run. An output that is left unfinished shows that the run was stopped."""

import signal

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.processes import run
from support.signals import signalled

import registry
from registry import ops
from registry.graph.plan import cache_of

#: Item i takes x[i] steps. The kernel's last statement must never see an unfinished range.
SPIN = """\
static void spin(const arguments *args, kr_i64 begin, kr_i64 end) {
    for (kr_i64 i = begin; i < end; i++) {
        volatile kr_i64 steps = 0;
        while (steps < args->x[i]) steps++;
        args->y[i] = steps;
    }
}

KR_EXPORT int {{ symbol }}(const arguments *args, const kr_context *context) {
    parallel_for(context, spin, args, args->n, 1 << 20);
    args->y[0] = -args->y[0];
    return KR_OK;
}
"""


@pytest.fixture(scope="module")
def spin(tmp_path_factory):
    (path := tmp_path_factory.mktemp("spin") / "spin.c.j2").write_text(SPIN)

    @registry.template(cpu=path, inputs={"x": ("n",)}, outputs={"y": ("n",)}, dtypes=["float32"])
    def spin(x):
        return np.concatenate([-x[:1], x[1:]])

    spin(np.ones(2, "f4"))
    return spin


def assert_stops(call, out):
    out[...] = np.nan
    with pytest.raises(KeyboardInterrupt), signalled():
        call()
    assert np.isnan(out).any()
    x = sample(300_000)
    assert_same(ops.add(x, x), x + x)


@pytest.fixture(params=[1, 3], ids=["alone", "threaded"])
def pool(request, threads):
    threads(request.param)


def test_a_matmul_stops(pool):
    a, out = np.zeros((20_000, 3000), "f4"), np.empty((20_000, 3000), "f4")
    assert_stops(registry.lookup("matmul").bind(a, a[:3000], out=out), out)


def test_a_convolution_stops(pool):
    x, weight = np.zeros((1, 32, 530, 530), "f4"), np.zeros((32, 32, 31, 31), "f4")
    out = np.empty((1, 32, 500, 500), "f4")
    assert_stops(registry.lookup("conv2d").bind(x, weight, out=out), out)


def test_a_formula_stops(pool):
    @registry.transform
    def slow(x, y):
        for _ in range(12):
            x = np.sin(x**y) + 2
        return x

    x, out = np.full(5000, 2.0), np.empty((5000, 5000))
    slow(x, x, out=out[0])
    assert_stops(lambda: slow(x, x[:, None], out=out), out)


def test_a_gradients_endless_sum_stops(pool):
    op, one = registry.transform(lambda x, count: np.exp(x * count)), np.ones(1, "f4")
    counts, slopes = np.broadcast_to(np.int8(1), 2**44), np.broadcast_to(one, 2**44)
    op.grad(one, counts[:9], slopes[:9])
    with pytest.raises(KeyboardInterrupt), signalled():
        op.grad(one, counts, slopes)


def test_a_template_is_left_at_its_parallel_for(spin, pool):
    x, out = np.full(100_000, 1e6, "f4"), np.empty(100_000, "f4")
    assert_stops(lambda: spin(x, out=out), out)
    assert out[0] == 1e6


def test_a_plan_stops_between_launches_and_runs_again(spin):
    """Each launch is a single item, so there is nowhere to stop inside it."""
    graph = registry.Graph()
    value = graph.input("x", [1])
    for _ in range(1000):
        value = graph.call(ops.abs, graph.call(spin, value))
    graph.output("y", value)
    plan = registry.compile(graph, passes=[])
    last = cache_of(plan).latest._outputs["y"]
    for _ in range(2):
        assert_stops(lambda: plan.run({"x": np.float32([1e7])}), last)
        assert plan.run({"x": np.float32([5])})["y"] == 5


def test_a_handlers_own_exception_is_raised(spin, pool):
    def time_is_up(*_):
        raise ValueError("time is up")

    with pytest.raises(ValueError, match=r"^time is up$"), signalled(time_is_up):
        spin(np.full(100_000, 1e6, "f4"))


def test_a_handler_that_runs_kernels_spoils_nothing(pool):
    """They use the scratch memory of the thread that they interrupt."""
    x, weight = sample((1, 16, 330, 330)), sample((32, 16, 31, 31))
    call = registry.lookup("conv2d").bind(x, weight)
    out, small = call(), sample((200, 200))
    expected, product, seen = out.copy(), ops.matmul(small, small), []

    def handler(*_):
        seen.append((np.isnan(out).any(), np.array_equal(ops.matmul(small, small), product)))
        if seen[-1][0]:  # a repeating timer could interrupt this handler with itself
            signal.setitimer(signal.ITIMER_PROF, 0.02)

    out[...] = np.nan
    with signalled(handler):
        call()
    assert_same(out, expected)
    assert all(right for _, right in seen)
    assert any(midway for midway, _ in seen)


def test_a_child_that_a_handler_forks_finishes_the_call():
    code = """
        import os, signal
        x, weight = np.ones((1, 16, 330, 330), "f4"), np.ones((32, 16, 31, 31), "f4")
        call, children = registry.lookup("conv2d").bind(x, weight), []
        signal.signal(signal.SIGPROF, lambda *_: children.append(os.fork()))
        signal.setitimer(signal.ITIMER_PROF, 0.02)
        right = (call() == 16 * 31 * 31).all()
        if children == [0]:
            os._exit(int(not right))
        print("results", right, os.wait()[1])
    """
    assert "results True 0" in run(code, REGISTRY_NUM_THREADS=3)
