"""Scratch arrays and `rsqrt` in users' templates."""

import pickle

import numpy as np
import pytest
from support.arrays import sample, widened
from support.errors import refused
from support.example import declare
from support.targets import assert_near

import registry
from registry import DType, Key, Layout, Place
from registry.backends.cpu.features import usable_isas
from registry.checking import worker

CPU = """
static void parts(const arguments *args, kr_i64 begin, kr_i64 end) {
    for (kr_i64 part = begin; part < end; part++) {
        real *sums = args->sums + part * args->n, total;
        for (kr_i64 row = part; row < args->batch; row += args->sums_0) {
            for (kr_i64 i = total = 0; i < args->n; i++) {
                const real x = load_one(args->x + row * args->n + i);
                sums[i] = total += x * x;
            }
            for (kr_i64 i = 0; i < args->n; i++) {
                const vector scale = REAL(rsqrt)(REAL(splat)(sums[args->n - 1 - i] + 1));
                store_one(args->y + row * args->n + i, scale[0]);
            }
        }
    }
}

KR_EXPORT int {{ symbol }}(const arguments *args, const kr_context *context) {
    return parallel_for(context, parts, args, args->sums_0, args->batch * args->n);
}
"""
CUDA = """
static __global__ void {{ symbol }}_parts(const arguments args) {
    KR_EACH_ITEM(part, args.sums_0) {
        real *sums = args.sums + part * args.n;
        for (kr_i64 row = part; row < args.batch; row += args.sums_0) {
            real total = 0;
            for (kr_i64 i = 0; i < args.n; i++) {
                const real x = load_one(args.x + row * args.n + i);
                sums[i] = total += x * x;
            }
            for (kr_i64 i = 0; i < args.n; i++)
                store_one(args.y + row * args.n + i, REAL(rsqrt)(sums[args.n - 1 - i] + 1));
        }
    }
}

KR_EXPORT int {{ symbol }}(const arguments *args, const kr_context *context) {
    return kr_launch({{ symbol }}_parts, 1, *args, context);
}
"""


def fading(x):
    return 1 / np.sqrt(np.cumsum(x * x, -1)[..., ::-1] + 1)


def made(folder, shorter=0):
    (folder / "a.c.j2").write_text(CPU)
    (folder / "a.cu.j2").write_text(CUDA)
    return registry.template(
        cpu=folder / "a.c.j2",
        cuda=folder / "a.cu.j2",
        inputs={"x": (..., "n")},
        outputs={"y": (..., "n")},
        scratch={"sums": (lambda batch: min(batch, 4), lambda n: max(n - shorter, 0))},
    )(fading)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_scratch_holds_reals_on_each_place(place, dtype, tmp_path):
    op, x = made(tmp_path), sample((9, 300), dtype)
    for _ in range(3):  # the third call replays a recorded plan
        assert_near(op(registry.asarray(x, place)).numpy(), fading(widened(x)))
    bound = registry.lookup(op, place, dtype).bind(registry.asarray(x, place))
    assert_near(bound().numpy(), fading(widened(x)))


def test_scratch_in_a_graph_and_a_pickle(tmp_path):
    op, x = pickle.loads(pickle.dumps(made(tmp_path))), sample((9, 30))
    graph = registry.Graph()
    graph.output("y", graph.call(op, graph.call(op, graph.input("x", x.shape))))
    assert_near(registry.compile(graph).run({"x": x})["y"], fading(fading(widened(x))))


def problem(op, place):
    """What the checker first finds wrong with a float32 kernel, or an empty string."""
    isa, notes = usable_isas()[-1] if place == Place.cpu else None, []
    key = Key("", place, DType.float32, Layout.plain, isa)
    worker.run(op, [key], None, lambda **note: notes.append(note))
    return notes[-1].get("problem", "")


@pytest.mark.slow
def test_the_checker_guards_scratch(cuda, tmp_path):
    assert "beside a scratch array" in problem(made(tmp_path, shorter=1), Place.cuda)

    def copying(at, assign):
        body = f"""for (kr_i64 i = 0; i < args->n; i++)
            args->t[{at}] {assign} args->x[i], args->y[i] = args->t[{at}];"""
        declared = {"scratch": {"t": ("n",)}, "fixed_dtypes": {"t": "float64"}}
        return declare(tmp_path, body, lambda x: x, **declared)

    assert not problem(copying("i", "="), Place.cpu)
    assert "should be" in problem(copying("i", "+="), Place.cpu)
    with pytest.raises(AssertionError, match="SIGSEGV"):
        registry.check(copying("i + 1", "="))


def test_bad_scratch_is_refused(tmp_path):
    for scratch, message in (
        ({"y": ("n",)}, "names two"),
        ({"t": ("m",)}, "neither an axis"),
        (64, "must give each array's axes"),
    ):
        refused(TypeError, message, declare, tmp_path, "", lambda x: x, scratch=scratch)
