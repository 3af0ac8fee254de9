"""Each way that the CPU's matmul cuts up its work, against float64."""

from functools import partial

import numpy as np
import pytest
from support.arrays import assert_same, sample, scattered
from support.targets import assert_near

import registry
from registry import ops
from registry.backends.cpu.features import usable_isas
from registry.backends.native import native

#: The batch, rows, depth and columns.
SHAPES = {
    "tiles": ((), 53, 70, 131),
    "several bands, groups and chunks": ((), 400, 390, 270),
    "stray columns": ((2,), 50, 50, 50),
    "few rows": ((), 5, 200, 333),
    "one row": ((), 1, 601, 4203),
    "few columns": ((), 301, 90, 3),
    "one column": ((), 70, 2100, 1),
    "a dot product": ((3,), 1, 70_001, 1),
    "slices of a long depth": ((), 3, 9_003, 20),
    "one long dot product": ((), 1, 140_001, 1),
    "an outer product": ((), 40, 1, 99),
    "tiny matrices": ((3, 37), 4, 4, 4),
    "tiny matrices and vectors": ((41,), 3, 3, 1),
    "a batch of five axes": ((2, 3, 1, 2, 2), 3, 5, 16),
    "no depth": ((), 9, 0, 20),
}


def layouts(array, rng):
    return array, array.mT.copy().mT, scattered(array, rng)[0]


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("isa", usable_isas())
def test_any_strides_with_an_epilogue(name, isa):
    matmul = registry.lookup("matmul", dtype="f4", isa=isa)
    (batch, m, k, n), rng = SHAPES[name], np.random.default_rng(0)
    a, b = sample((*batch, m, k)), sample((*batch, k, n), seed=1) / 16
    bias, residual = sample(n, seed=2), sample((*batch, m, n), seed=3)
    exact = a.astype("f8") @ b + bias + residual
    for left in layouts(a, rng):
        for right in layouts(b, rng):
            assert_near(matmul(left, right, bias, residual), exact)
    leaky = partial(ops.leaky_relu, slope=0.25)
    for activation, expected in ("relu6", exact.clip(0, 6)), (leaky, np.maximum(exact, exact / 4)):
        for other in layouts(residual, rng):
            assert_near(matmul(a, b, bias, other, activation), expected)


@pytest.mark.parametrize("name", SHAPES)
def test_the_residual_may_be_the_result(name):
    (batch, m, k, n), rng = SHAPES[name], np.random.default_rng(1)
    a, b = sample((*batch, m, k)), sample((k, n), seed=1)
    for y in layouts(sample((*batch, m, n), seed=2), rng):
        exact = a.astype("f8") @ b + y
        assert ops.matmul(a, b, residual=y, out=y) is y
        assert_near(y, exact)


@pytest.mark.parametrize("name", SHAPES)
def test_any_thread_count_gives_the_same_bits(name, threads):
    batch, m, k, n = SHAPES[name]
    a, b = sample((*batch, m, k)), sample((k, n), seed=1)
    g = registry.Graph()
    g.output("y", g.call(ops.matmul, g.input("a", a.shape), b))
    plan, results = registry.compile(g), []
    for count in 1, 2, 3, 7:
        threads(count)
        results.append((ops.matmul(a, b), ops.matmul(a, b.T.copy().T), plan.run({"a": a})["y"]))
        for got, first in zip(results[-1], results[0], strict=True):
            assert_same(got, first)
    assert_near(results[0][2], a.astype("f8") @ b)


@pytest.fixture
def layer(monkeypatch):
    """A graph's product with constant weights, which are paired wherever the kernel can run."""
    monkeypatch.setattr(native(), "has_idle_adders", lambda: True)

    def run(x, weights, **epilogue):
        g = registry.Graph()
        g.output("y", g.call(ops.matmul, g.input("x", (None, len(weights))), weights, **epilogue))
        return registry.compile(g).run({"x": x})["y"]

    return run


def assert_each_within(got, x, weights, bound):
    """Of the sum of its terms' magnitudes."""
    x, weights = x.astype("f8"), weights.astype("f8")
    assert (abs(got - x @ weights) <= bound * (abs(x) @ abs(weights))).all()


@pytest.mark.parametrize(("depth", "columns"), [(64, 64), (100, 77), (385, 130), (1001, 600)])
def test_constant_weights_on_rows_of_any_size(depth, columns, layer):
    x, weights = sample((43, depth)), sample((depth, columns), seed=1) / 99
    x[:20] = np.maximum(x[:20], 0)
    x[5:9, 7] *= 1000
    x *= np.float32(10) ** np.linspace(-25, 25, 43, dtype="f4")[:, None]
    got = layer(x, weights)
    assert_each_within(got[9:], x[9:], weights, 1e-6)
    for row, own in zip(got, x, strict=True):
        assert_near(row, own.astype("f8") @ weights)
    assert_same(layer(x[11:13], weights), got[11:13])  # a row does not depend on the others
    x, bias = sample(x.shape), sample(columns, seed=2)
    exact = x.astype("f8") @ weights + bias + 1
    assert_near(
        layer(x, weights, bias=bias, residual=np.float32(1), activation="tanh"), np.tanh(exact)
    )


def test_constant_weights_keep_zeros_and_infinities(layer):
    x, weights = sample((12, 96)), sample((96, 64), seed=1)
    x[2], x[4, 5], x[9, 95] = 0, np.inf, np.nan
    got = layer(x, weights)
    assert_same(got[[2, 4, 9]], np.float32([np.zeros(64), np.inf * weights[5], [np.nan] * 64]))
    assert np.isfinite(np.delete(got, [4, 9], 0)).all()


def test_sparse_and_uneven_weights_round_term_by_term(layer):
    x, dense = sample((9, 96)), sample((96, 96), seed=1)
    order = np.random.default_rng(0).permutation(96)
    assert_same(layer(x, np.eye(96, dtype="f4")[:, order]), x[:, order])
    scales = np.float32(10) ** np.linspace(-6, 6, 96, dtype="f4")
    for left, weights in (
        (x * scales, dense / scales[:, None]),
        (x, dense * scales),
        (x, np.triu(dense)),
    ):
        assert_each_within(layer(left, weights), left, weights, 1e-6)
