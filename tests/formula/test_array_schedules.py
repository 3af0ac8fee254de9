"""The shortcuts that scheduling and tiling take for some shapes give the same answers."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.arrays import assert_close, assert_same, fenced, sample, widened

import registry

TABLE = sample((11, 5))


def check(formula, *args):
    got, exact = registry.transform(formula)(*args), formula(*map(widened, args))
    for own, expected in zip(*(k if type(k) is tuple else [k] for k in (got, exact)), strict=True):
        assert_close(own, expected, scale=4 * np.nanmax(np.abs(expected)))


def pooled(x):
    return x.reshape(len(x) // 2, 2, -1, 2).max((1, 3))


def test_short_windows_are_unrolled_and_share_the_gradient_of_a_tie():
    x, op = sample((6, 70)), registry.transform(pooled)
    x[0, 0], x[2:4, :2] = np.nan, [[5, 5], [5, 0]]
    check(pooled, x)
    assert_close(op.grad(x, np.ones((3, 35), "f4"))[2:4, :2], np.array([[1, 1], [1, 0]]) / 3)
    assert "combine_" not in registry.lookup(op).source
    check(lambda x: sliding_window_view(x, 5, 0).sum(-1), sample((9, 33), "i1"))


@pytest.mark.parametrize("shape", [(4, 16), (7, 37), (70, 130), (9, 40_000)])
def test_column_sums_and_products_with_few_columns(shape):
    x, v = fenced(sample(shape), True), sample(shape[0], seed=1)
    check(lambda x, v: (v @ x, x.max(0)), x, v)
    check(lambda x, m: x.T @ m, np.asfortranarray(x), sample((shape[0], 3), seed=2))


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_two_indices_are_both_checked(dtype):
    op, rng = registry.transform(lambda x, i, j: x[i, j]), np.random.default_rng(0)
    i, j = rng.integers(-11, 11, 300, dtype), rng.integers(-5, 5, 300, dtype)
    assert_same(op(TABLE, i, j), TABLE[i, j])
    for wrong in 5, -6, np.iinfo(dtype).min, np.iinfo(dtype).max:
        with pytest.raises(IndexError):
            op(TABLE, i, np.where(np.arange(300) == 170, j.dtype.type(wrong), j))
