"""Each way that the CPU's matmul cuts up its work, against float64."""

from functools import partial

import numpy as np
import pytest
from support.arrays import assert_same, sample, scattered
from support.targets import assert_near

import registry
from registry import ops
from registry.backends.cpu.features import usable_isas

#: The batch, rows, depth and columns.
SHAPES = {
    "tiles": ((), 53, 70, 131),
    "several bands, groups and chunks": ((), 400, 390, 270),
    "stray columns": ((2,), 50, 50, 50),
    "few rows": ((), 5, 200, 333),
    "one row": ((), 1, 300, 4200),
    "few columns": ((), 301, 90, 3),
    "one column": ((), 70, 2100, 1),
    "a dot product": ((3,), 1, 70_001, 1),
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
