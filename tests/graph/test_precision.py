"""`compile(precision="bfloat16")` rounds the factors of layers, and nothing else."""

import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import windows
from support.arrays import sample
from support.errors import refused
from support.targets import assert_near, pick

import registry
from registry import ops
from registry.backends.cpu.features import multiplies_bfloat16
from registry.graph import outline

needs_instructions = pytest.mark.skipif(
    not multiplies_bfloat16(), reason="this CPU has no AVX-512 bfloat16 instructions"
)


def rounded(x):
    return x.astype(bfloat16).astype(np.float64)


def plan_of(build, **inputs):
    g = registry.Graph()
    g.output("y", build(g, *(g.input(name, x.shape) for name, x in inputs.items())))
    return registry.compile(g, precision="bfloat16")


def paired_steps(plan):
    return [each.symbol for each in plan.steps if "_bf16" in each.symbol]


@needs_instructions
@pytest.mark.parametrize("seed", range(24))
def test_a_convolution_sums_its_rounded_factors_in_float32(seed, threads):
    rng = np.random.default_rng(seed)
    threads(1 + seed % 3)
    groups, window = pick(rng, [1, 1, 1, 3]), pick(rng, [(1, 1), (1, 1), (3, 3), (2, 5)])
    inputs, outputs = rng.choice([16, 18, 40, 58, 96, 530]), rng.choice([1, 16, 24, 70])
    stride, dilation = (pick(rng, [(1, 1), (1, 1), (2, 3)]) for _ in range(2))
    x = sample((pick(rng, [1, 2]), groups * inputs, *rng.integers(13, 30, 2)))
    weight, bias = sample((groups * outputs, inputs, *window), seed=1), sample(groups * outputs)
    margins = rng.integers(0, window[0], (2, 2))
    options = {"padding": margins.ravel(), "dilation": dilation, "groups": groups}
    plan = plan_of(
        lambda g, x: g.call(ops.conv2d, x, weight, bias, stride, **options, winograd=False), x=x
    )
    exact = windows.conv2d(rounded(x), rounded(weight), stride, margins, dilation, groups)
    assert_near(plan.run({"x": x})["y"], exact + bias[:, None, None])
    assert paired_steps(plan)


@needs_instructions
@pytest.mark.parametrize(
    ("inputs", "size", "stride", "dilation"),
    [(256, 7, 1, 1), (202, 10, 1, 1), (300, 8, 1, 2), (130, 31, 2, 1)],
)
def test_winograd_is_exact_on_small_integers_and_close_on_others(inputs, size, stride, dilation):
    x, weight = sample((2, inputs, size, size + 1)), sample((250, inputs, 3, 3), seed=1)
    options = {"margins": [(dilation, dilation)] * 2, "dilation": (dilation, dilation)}
    for own, given, bound in (weight.round().clip(-3, 3), x.round(), 1e-6), (weight, x, 2**-7):
        plan = plan_of(
            lambda g, x, own=own: g.call(ops.conv2d, x, own, None, stride, dilation, dilation), x=x
        )
        exact = windows.conv2d(given, own, (stride, stride), **options)
        error = plan.run({"x": given})["y"] - exact
        assert np.linalg.norm(error.ravel()) <= bound * np.linalg.norm(exact.ravel())
        assert "winograd2" in paired_steps(plan)[0]


@needs_instructions
def test_a_gate_and_a_clamp_come_before_the_rounding():
    x, gate, weight = sample((2, 40, 9, 9)), sample((2, 40, 1, 1), seed=2), sample((24, 40, 1, 1))

    def build(g, x, gate):
        return g.call(ops.conv2d, g.call(ops.relu, g.call(ops.multiply, x, gate)), weight)

    plan = plan_of(build, x=x, gate=gate)
    exact = windows.conv2d(rounded(np.maximum(x * gate, 0)), rounded(weight))
    assert_near(plan.run({"x": x, "gate": gate})["y"], exact)


@needs_instructions
def test_a_transposed_convolution():
    x, weight = sample((1, 32, 6, 7)), sample((32, 20, 3, 3), seed=1)
    plan = plan_of(lambda g, x: g.call(ops.conv2d_transpose, x, weight, stride=2), x=x)
    geometry = (2, 2), [(0, 0)] * 2, (0, 0), (1, 1), 1
    exact = windows.conv2d_transpose(rounded(x), rounded(weight), *geometry)
    assert_near(plan.run({"x": x})["y"], exact)


@needs_instructions
@pytest.mark.parametrize("seed", range(12))
def test_a_product_sums_its_rounded_factors_in_float32(seed, threads):
    rng = np.random.default_rng(seed)
    threads(1 + seed % 3)
    depth, columns = rng.choice([16, 50, 384, 1030]), rng.choice([9, 64, 100, 300])
    x = sample((*pick(rng, [(), (1,), (7,), (3, 70)]), depth))
    weight, bias = sample((depth, columns), seed=1), sample(columns, seed=2)
    plan = plan_of(lambda g, x: g.call(ops.matmul, x, weight, bias, activation="relu"), x=x)
    assert_near(plan.run({"x": x})["y"], np.maximum(rounded(x) @ rounded(weight) + bias, 0))
    assert paired_steps(plan)


@pytest.mark.parametrize("inputs", [3, 17])
def test_few_or_odd_channels_stay_exact(inputs):
    x, weight = sample((1, inputs, 9, 9)), sample((16, inputs, 3, 3), seed=1)
    plan = plan_of(lambda g, x: g.call(ops.conv2d, x, weight), x=x)
    assert_near(plan.run({"x": x})["y"], windows.conv2d(x, weight))


def test_positions_stay_exact():
    x = np.arange(1024, dtype="f4")[:, None]
    frequencies, sine = np.ones((1, 32), "f4"), registry.transform(lambda x: np.sin(x))
    plan = plan_of(lambda g, x: g.call(sine, g.call(ops.matmul, x, frequencies)), x=x)
    np.testing.assert_allclose(plan.run({"x": x})["y"][[257, 1001], 0], [-0.573, 0.920], atol=1e-3)


def test_a_mask_of_the_lowest_float_stays_finite():
    q, k = np.zeros((2, 1, 1, 4, 32), "f4")
    v = np.float32([1, 2, 4, 8])[:, None].repeat(32, 1)[None, None]
    mask = np.full((1, 1, 4, 4), np.finfo("f4").min)

    def build(g, q, k, v, mask):
        scores = g.call(ops.matmul, q, g.call(ops.transpose, k, (0, 1, 3, 2)))
        return g.call(ops.matmul, g.call(ops.softmax, g.call(ops.add, scores, mask), -1), v)

    feed = {"q": q, "k": k, "v": v, "mask": mask}
    assert (plan_of(build, **feed).run(feed)["y"] == 3.75).all()


def test_without_the_instructions_it_is_exact_and_says_so(monkeypatch):
    monkeypatch.setattr(outline, "multiplies_bfloat16", lambda: False)
    x, weight = sample((1, 32, 9, 9)), sample((16, 32, 1, 1), seed=1)
    plan = plan_of(lambda g, x: g.call(ops.conv2d, x, weight), x=x)
    assert_near(plan.run({"x": x})["y"], windows.conv2d(x, weight))
    assert "so it runs in float32" in plan.explain()


def test_a_pickled_plan_keeps_its_precision():
    x, weight = sample((1, 32, 9, 9)), sample((16, 32, 1, 1), seed=1)
    plan = plan_of(lambda g, x: g.call(ops.conv2d, x, weight), x=x)
    restored = pickle.loads(pickle.dumps(plan))
    assert (restored.run({"x": x})["y"] == plan.run({"x": x})["y"]).all()
    assert "Pass precision" in restored.explain()


def test_an_unknown_precision_is_refused():
    g = registry.Graph()
    g.output("y", g.call(ops.relu, g.input("x", [3])))
    refused(LookupError, "exact, bfloat16", registry.compile, g, precision="int8")
