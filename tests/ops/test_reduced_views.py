"""Reductions and products read views where they lie, and never spell out a broadcast."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import windows
from support.arrays import assert_same, sample
from support.processes import without_compiler
from support.targets import assert_near, pick

import registry
from registry import ops
from registry.tensor.layout import as_laid


def within(limit, op, *args, **kwargs):
    """The op's result, after checking that a warm call allocates at most `limit` bytes."""
    op(*args, **kwargs)
    tracemalloc.start()
    try:
        result = op(*args, **kwargs)
        assert tracemalloc.get_traced_memory()[1] <= limit
    finally:
        tracemalloc.stop()
    return result


@pytest.mark.parametrize("dtype", ["f4", ">f4", "f8"])
def test_reductions_of_a_huge_broadcast(dtype):
    row = sample(2**14).astype(dtype) ** 2
    x, exact = np.broadcast_to(row.astype(dtype), (2**14, 2**14)), row.astype("f8")
    for op, axis, expected in [
        (ops.sum, None, exact.sum() * 2**14),
        (ops.sum, 0, exact * 2**14),
        (ops.sum, 1, np.full(2**14, exact.sum())),
        (ops.mean, None, exact.mean()),
        (ops.mean, 0, exact),
        (ops.max, 1, np.full(2**14, exact.max())),
    ]:
        assert_near(within(2**20, op, x, axis), np.asarray(expected))


def test_a_broadcast_sum_overflows_as_its_terms_would():
    x = np.broadcast_to(np.int32([2**30 + 1, 7]), (1001, 2))
    assert_same(ops.sum(x, 0), x.sum(0, "i4"))
    assert ops.sum(np.broadcast_to(np.float16(1), 2**28)) == np.inf


VIEWS = {
    "reversed": lambda x: x[::-1, ::-1],
    "transposed": lambda x: x.T[::-1],
    "cropped": lambda x: x[1:, 3:-3],
    "spaced": lambda x: x[::2, ::3],
    "sliding": lambda x: sliding_window_view(x[0], 500),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_strided_views_are_not_copied(name, axis):
    x = VIEWS[name](abs(sample((1000, 1000))))
    for op in "sum", "mean", "max":
        exact = np.asarray(getattr(np, op)(x.astype("f8"), axis))
        assert_near(within(2**16, getattr(ops, op), x, axis), exact)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_random_views_and_axes(dtype, target):
    for rng in map(np.random.default_rng, range(60)):
        shape = tuple(pick(rng, [1, 2, 3, 5, 18]) for _ in range(rng.integers(1, 5)))
        host = rng.integers(-9, 10, shape).astype(dtype)
        index = tuple(slice(rng.integers(n), None, pick(rng, [1, 1, -1, 2, -3])) for n in shape)
        order = rng.permutation(len(shape))
        whole = [4 if n == 1 and rng.random() < 0.7 else n for n in host[index].shape]
        x, on_target = (
            np.broadcast_to(each[index], whole, subok=True).transpose(order)
            for each in (host, target.put(host)._array)
        )
        axes, keeps = tuple(k for k in range(x.ndim) if rng.random() < 0.5), rng.random() < 0.5
        for op in "sum", "max":
            got = target(op, registry.Tensor(as_laid(on_target)), axes, keeps).numpy()
            assert_same(got, np.asarray(getattr(np, op)(x, axes, keepdims=keeps), dtype))


@pytest.mark.parametrize("dtype", ["f4", ">f4"])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_a_view_needs_only_its_result(dtype, axis):
    x = np.broadcast_to(sample(1001).astype(dtype)[::-1], (500, 1001))
    exact, out = np.exp(x.astype("f8")), np.empty(x.shape, "f4")
    within(2**17, ops.softmax, x, axis, out=out)
    assert_near(out, exact / exact.sum(axis, keepdims=True))


@pytest.mark.parametrize(
    ("a", "a_shape", "b", "b_shape"),
    [
        ((), (4096, 4096), (4096,), (4096,)),
        ((4096, 1), (4096, 4096), (4096, 2), (4096, 2)),
        ((4096,), (4096,), (), (4096, 4096)),
        ((7, 4096), (7, 4096), (4096, 1), (4096, 4096)),
        ((7, 4096), (7, 4096), (4096,), (4096, 4096)),
        ((), (2**23,), (), (2**23,)),
        ((200, 1, 256), (200, 1, 256), (256, 256), (200, 256, 256)),
        ((256, 256), (200, 256, 256), (256, 1), (256, 1)),
    ],
    ids=str,
)
def test_matmul_of_broadcasts(a, a_shape, b, b_shape):
    a, b = np.broadcast_to(abs(sample(a)), a_shape), np.broadcast_to(abs(sample(b)), b_shape)
    assert_near(within(2**21, ops.matmul, a, b), np.asarray(a.astype("f8") @ b.astype("f8")))


@pytest.mark.parametrize("stored", [(1, 32, 12, 12), (9, 1, 12, 12), (9, 32, 1, 1), ()], ids=str)
@pytest.mark.parametrize("dtype", ["f4", ">f4"])
def test_windows_slide_over_broadcasts(stored, dtype):
    x = np.broadcast_to(sample(stored).astype(dtype), (9, 32, 12, 12))
    for shape, groups in ((32, 32, 3, 3), 1), ((8, 32, 1, 1), 1), ((32, 1, 3, 3), 32):
        weight = abs(sample(shape))
        assert_near(ops.conv2d(x, weight, groups=groups), windows.conv2d(x, weight, groups=groups))
    assert_same(ops.max_pool2d(x, 2), x.reshape(9, 32, 6, 2, 6, 2).max((3, 5)))


def test_a_pool_of_a_broadcast_batch_copies_one_image():
    x = np.broadcast_to(sample((16, 64, 64)), (100, 16, 64, 64))
    assert_near(within(2**20, ops.avg_pool2d, x, 64), x.mean((2, 3), "f8", keepdims=True))


def test_prebuilt_kernels_serve_any_rank_axes_and_layout(prebuilt, tmp_path):
    code = """
from registry import ops
for shape in [(), (1,), (5,), (3, 1), (40, 70), (2, 0, 3), (2, 19, 3, 4), (2, 3, 1, 2, 3, 2, 17)]:
    x = np.asarray(np.random.default_rng(0).integers(-3, 4, shape), "f4")
    blocked = [registry.asarray(x, layout="nChw8c")] if len(shape) == 4 else []
    for own in x, np.asfortranarray(x).reshape(shape), *blocked:
        for axis in None, (), tuple(range(0, x.ndim, 2)), *range(x.ndim):
            assert np.array_equal(ops.sum(own, axis), x.sum(axis))
            assert np.array_equal(ops.max(own, axis), x.max(axis, initial=-np.inf))
            assert not x.size or np.allclose(ops.mean(own, axis), x.mean(axis))
            if type(axis) is int:
                exact = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
                assert np.allclose(ops.softmax(own, axis), exact)
"""
    without_compiler(code, tmp_path)
