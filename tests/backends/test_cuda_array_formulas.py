"""Array formulas on CUDA give NumPy's values and gradients."""

import numpy as np
import pytest
import scipy.special
from support import random_programs
from support.arrays import assert_close, assert_same, sample, scattered, widened
from support.cuda import launches, on_device, put
from support.errors import refused

import registry
from registry import ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(op, *args):
    """NumPy's dtypes and its float64 values, also from the calls that replay a plan."""
    wide = [widened(each) for each in args]
    usual, exact = (op.__wrapped__(*own) for own in (args, wide))
    for _ in range(3):
        for got, own, expected in zip(on_device(op)(*args), usual, exact, strict=True):
            assert got.dtype == own.dtype
            assert_close(got, np.asarray(expected), scale=4 * np.abs(expected * 1.0).max(initial=1))


@registry.transform
def normed(x, weight):
    centered = x - x.mean(-1, keepdims=True)
    y = weight * centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)
    return y, y.sum(0), x.max()


@registry.transform
def counted(x):
    return x.sum(1), x.min(0), x.argmax(1), (x > 3).any(0), np.count_nonzero(x), x[:, :3].prod(1)


@registry.transform
def looked_up(table, rows, columns):
    return table[rows], table[np.arange(len(columns)), columns], table[:, columns]


@pytest.mark.parametrize(
    "shape",
    [(1, 1), (5, 3), (3, 65), (2, 1000), (1100, 17), (1, 40001), (9001, 8), (2, 3, 12)],
    ids=str,
)
def test_rows_of_any_length_and_strides(cuda, shape):
    x, weight = sample(shape), sample(shape[-1:], seed=1)
    check(normed, x, weight)
    check(normed, scattered(x, np.random.default_rng(len(x)))[0], weight[::-1])


@pytest.mark.slow(but=["u1"])
@pytest.mark.parametrize("dtype", ["u1", "i1", "i8", "f8"])
def test_other_dtypes(cuda, dtype):
    check(counted, np.random.default_rng(0).integers(-100, 100, (37, 301)).astype(dtype))


def test_halves_and_empty_axes(cuda):
    x = sample((4, 3000)).astype("f2")
    assert_close(on_device(ops.log_softmax)(x), scipy.special.log_softmax(widened(x), -1), scale=8)
    sums = on_device(registry.transform(lambda x: (x.sum(0), x.sum(1))))(np.ones((0, 3), "f4"))
    assert [each.tolist() for each in sums] == [[0, 0, 0], []]


@pytest.mark.parametrize("index", ["i8", "i1", "u1"])
def test_lookups(cuda, index):
    rows, columns = (np.array(each) % (7 if index == "u1" else -7) for each in ([3, 6, 0], [5] * 4))
    check(looked_up, sample((7, 21)), rows.astype(index), columns.astype(index))


@pytest.mark.parametrize(("size", "index"), [(4, 4), (4, -5), (4, 2**62), (1, 1)])
def test_an_index_out_of_range_raises(cuda, size, index):
    op, x = registry.transform(lambda x, at: x[at]), np.ones(size, "f4")
    refused(IndexError, "out of bounds", on_device(op), x, np.array([0, index]))
    refused(IndexError, "out of bounds", on_device(op.grad), x, np.array([index]), x[:1])
    assert_same(on_device(op)(x, np.array([-1])), x[:1])


def test_gradients_of_repeated_and_overlapping_reads_are_added(cuda):
    x, picked = np.ones(4, "f4"), registry.transform(lambda x: x[[3, 0, -1, 3]])
    assert on_device(picked.grad)(x, np.float32([1, 2, 4, 8])).tolist() == [2, 0, 0, 13]
    windows = registry.transform(lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, -1) * 2)
    dx = on_device(windows.grad)(np.ones((2, 5), "f4"), np.ones((2, 3, 3), "f4"))
    assert dx.tolist() == [[2, 4, 6, 4, 2]] * 2


@pytest.mark.parametrize(
    ("table", "indices"), [((50, 300), (4, 90)), ((700,), (3000,)), ((3, 2, 5), (40,))], ids=str
)
def test_an_embeddings_gradient_is_added_in_order_by_many_blocks(cuda, table, indices, monkeypatch):
    at = np.random.default_rng(0).integers(-table[0], table[0], indices)
    dout, expected = sample(indices + table[1:]), np.zeros(table, "f4")
    np.add.at(expected, at, dout)
    op = registry.transform(lambda table, at: table[at])
    with launches(monkeypatch) as made:
        assert_same(on_device(op.grad)(expected, at, dout)[0], expected)
    assert made[-1]["general"] >= at.size // 8


def test_lookups_that_overlap_a_slice_are_not_added_side_by_side(cuda):
    windows = np.lib.stride_tricks.sliding_window_view
    op, at = registry.transform(lambda x, at: windows(x, 40)[at]), np.arange(60) * 7 % 25
    dout, expected = sample((60, 40)), np.zeros(64)
    np.add.at(expected, at[:, None] + np.arange(40), dout)
    assert_close(on_device(op.grad)(np.ones(64, "f4"), at, dout)[0], expected, scale=64)


@pytest.mark.slow(but=["1000"])
@pytest.mark.parametrize("first", range(1000, 1024, 4), ids=str)
def test_random_programs(cuda, first):
    for seed in range(first, first + 4):
        random_programs.check(seed, lambda op, dtype: on_device(op))


@pytest.mark.parametrize("axes", [(), -1], ids=["elementwise", "reduced"])
def test_a_warm_call_and_its_gradient_follow_an_outer_array(cuda, axes):
    weights, x = np.ones(3, "f4"), put(np.ones((2, 3), "f4"))
    op = registry.transform(lambda x: (x * weights).sum(axes) if axes else x * weights)
    dout = put(np.ones((2,) if axes else (2, 3), "f4"))
    for value in 1, 1, 1, 1, 5:
        weights[:] = value
        assert_same(op(x).numpy(), op.__wrapped__(x.numpy()))
        assert op.grad(x, dout).numpy().tolist() == [[value] * 3] * 2
