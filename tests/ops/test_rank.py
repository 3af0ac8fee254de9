"""The kernels that select an element by its rank."""

import numpy as np
import pytest
from support.arrays import sample
from support.idioms import assert_gradient

import registry
from registry.dispatch.op import dispatcher_of
from registry.ops._lines.rank import rank


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_rank_among_ties_nan_and_infinities(target, dtype):
    if target.name == "wide":
        pytest.skip("this CPU cannot run avx512")
    isa = None if target.place == "cuda" else registry.Isa(target.name)
    runner = dispatcher_of(rank).make_runner(registry.Place(target.place), isa)
    for lines, length in (3, 1), (40, 7), (9, 37), (5, 5000):
        x = sample((lines, length), dtype, length, special=True)
        x[0], x[1] = np.sort(x[0]), 2
        ranks = np.linspace(0, length - 1, lines).astype("int64")[:, None]
        got = runner.call((target.put(x), target.put(ranks)), {}).to("cpu")
        np.testing.assert_array_equal(got, np.take_along_axis(np.sort(x), ranks, -1))


@pytest.mark.slow
def test_the_gradient_of_a_quantile():
    assert_gradient(lambda x: np.quantile(x, 0.4, 0), sample((8, 2), "f8"))
