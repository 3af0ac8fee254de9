"""Sums of many terms of one sign, which drift when they are added one after another."""

import numpy as np
import pytest
from support import windows
from support.arrays import assert_same
from support.targets import logical

import registry
from registry import ops
from registry.core.dtypes import numpy_type

#: Like terms all round the same way, so they drift far sooner than random ones.
FILLS = ["like", "random"]


def terms(shape, fill, dtype="f4", seed=0):
    if fill == "like":
        return np.full(shape, (0.1, 1.1)[seed], numpy_type(dtype))
    return (1 + np.random.default_rng(seed).random(shape, "f4")).astype(numpy_type(dtype))


def assert_each_near(got, exact, bound=1e-5):
    np.testing.assert_allclose(np.asarray(got, "f8"), exact, rtol=bound, strict=True)


def depth_for(target, depth):
    """The host emulation of CUDA is slow."""
    return min(depth, 6001) if target.place == "cuda" else depth


def test_the_product_of_two_long_vectors():
    a, b = (terms(10**7, "random", seed=k) for k in range(2))
    assert_each_near(ops.matmul(a, b), np.asarray(a.astype("f8") @ b))
    assert_each_near(ops.matmul(a[::2], b[::-2]), np.asarray(a[::2].astype("f8") @ b[::-2]))


@pytest.mark.slow
@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "order"),
    [
        (1, 2 * 10**6 + 3, 1, "C"),
        (2, 100_003, 19, "C"),
        (3, 500_003, 2, "F"),
        (7, 300_003, 9, "C"),
        (9, 600_001, 1, "C"),
        *((5, depth, 17, "C") for depth in (4096, 32 * 256 + 1, 33 * 256 + 1, 64 * 256 + 1)),
    ],
)
def test_matmul(rows, depth, columns, order, fill, target):
    depth = depth_for(target, depth)
    a, b = terms((rows, depth), fill), terms((depth, columns), fill, seed=1)
    placed = registry.asarray(np.asarray(b, order=order), target.place)
    got = target("matmul", target.put(a), placed, target.put(b[0]))
    assert_each_near(logical(got), a.astype("f8") @ b + b[0])


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(("dtype", "bound"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_matmul_of_halves_rounds_once(rows, dtype, bound):
    a = np.full((rows, 2 * 10**6), 0.011, numpy_type(dtype))
    exact = a.astype("f8") @ a[:2].T.astype("f8")
    assert_each_near(ops.matmul(a, a[:2].T.copy()), exact, bound)


@pytest.mark.parametrize("rows", [1, 4])
def test_an_infinity_survives_a_long_sum(rows, target):
    depth = depth_for(target, 20_000)
    a, b = np.ones((rows, depth), "f4"), np.ones((depth, 4), "f4")
    b[3, :3], b[-3, 2] = [np.inf, -np.inf, np.inf], -np.inf
    for order in "CF":
        placed = registry.asarray(np.asarray(b, order=order), target.place)
        got = logical(target("matmul", target.put(a), placed))
        assert_same(got, np.float32([[np.inf, -np.inf, np.nan, depth]] * rows))


@pytest.mark.slow
@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize(
    ("image", "weight", "groups"),
    [
        ((1, 20_000, 1, 25), (16, 20_000, 1, 1), 1),
        ((1, 2048, 10, 10), (32, 2048, 3, 3), 1),
        ((1, 5000, 3, 4), (3, 5000, 3, 3), 1),
        ((1, 1, 70, 72), (2, 1, 70, 70), 1),
        ((1, 3, 70, 72), (3, 1, 70, 70), 3),
        ((1, 16, 1500, 4), (16, 1, 1500, 3), 16),
        ((1, 16, 1, 2001), (16, 2, 1, 2000), 8),
    ],
    ids=str,
)
def test_conv2d(image, weight, groups, fill, target):
    if target.place == "cuda" and weight[1] > 600:
        image, weight = (1, 600, *image[2:]), (weight[0], 600, *weight[2:])
    x, weight = terms(image, fill), terms(weight, fill, seed=1)
    layout = "nChw16c" if target.name in ("avx512", "wide") else "nChw8c"
    got = target("conv2d", target.put(x, layout), target.put(weight), groups=groups)
    assert_each_near(logical(got), windows.conv2d(x, weight, groups=groups))


def test_conv2d_transpose(target):
    inputs = depth_for(target, 50_000)
    x, weight = terms((1, inputs, 2, 2), "like"), terms((inputs, 2, 2, 2), "like", seed=1)
    got = target("conv2d_transpose", target.put(x), target.put(weight), stride=2)
    exact = windows.conv2d_transpose(x, weight, (2, 2), [(0, 0)] * 2, (0, 0), (1, 1), 1)
    assert_each_near(logical(got), exact)


@pytest.mark.parametrize("window", [(1, 100_000), (100_000, 1), (190, 190), (300, 500)], ids=str)
def test_avg_pool2d(window, target):
    x = terms((1, 2, *window), "like")
    got = target("avg_pool2d", target.put(x, "nChw8c"), window)
    assert_each_near(logical(got), x.mean((2, 3), "f8", keepdims=True))


@pytest.mark.parametrize("shape", [(4 * 10**6,), (500_000, 3)], ids=str)
def test_softmax_sum_and_mean(shape, target):
    x = terms((depth_for(target, shape[0]), *shape[1:]), "like")
    x[0] = 1
    exact, placed = np.exp(x.astype("f8")), target.put(x)
    assert_each_near(logical(target("softmax", placed, 0)), exact / exact.sum(0))
    for op in "sum", "mean":
        assert_each_near(logical(target(op, placed, 0)), np.asarray(getattr(x, op)(0, "f8")))


@pytest.mark.parametrize("shape", [(10**6, 2), (2, 10**6)], ids=str)
def test_a_gradients_sum(shape):
    dout, axis = terms(shape, "like"), int(np.argmax(shape))
    exact = dout.sum(axis, "f8", keepdims=True)
    _, dy = ops.elementwise_add_grad(dout, np.zeros(exact.shape, "f4"), dout)
    assert_each_near(dy, exact)


@pytest.mark.parametrize(("channels", "dilation"), [(24, 9), (40, 5), (1200, 1)])
def test_where_a_sum_is_cut_does_not_depend_on_the_threads(channels, dilation, threads):
    x, weight = terms((1, channels, 3, 470), "random"), terms((9, channels, 3, 5), "random")
    results = []
    for count in 1, 2, 7, 64:
        threads(count)
        results.append(ops.conv2d(x, weight, dilation=(1, dilation)))
    for each in results[1:]:
        assert_same(each, results[0])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_a_gradients_sum_over_any_axes_counts_each_term_once(dtype, threads):
    """The terms are small whole numbers, so the sums are exact."""
    rng = np.random.default_rng(0)
    for width in (15, 16, 17, 33, 49, 256, 257, 529, 2051, 4099, 16384, 16387, 40_000):
        for kept in np.ndindex(2, 2, 2):
            shape = (*rng.integers(1, 3 + 300 // int(width**0.7), 2), width)
            x, dout = (rng.integers(-1, 2, shape).astype(dtype) for _ in range(2))
            y = np.full(np.where(kept, shape, 1), 2, dtype)
            summed = tuple(k for k in range(3) if not kept[k])
            expected = (x.astype("f8") * dout).sum(summed, keepdims=True).astype(dtype)
            threads(1 + width % 2)
            dx, dy = ops.multiply.grad(x, y, dout, out=(x, None))
            assert_same(dx, 2 * dout)
            np.testing.assert_array_equal(dy, expected, strict=True)
