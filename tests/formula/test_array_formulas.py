"""Formulas with reductions, movement, lookups and products give what NumPy gives."""

import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import logsumexp
from support import random_programs
from support.arrays import assert_close, assert_same, fenced, sample, scattered, widened
from support.stand_ins import wide_vectors

import registry
from registry import RegistryError, ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TABLE = sample((11, 5))


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check(formula, *args, op=None, **scalars):
    """NumPy's shapes and dtypes, and its float64 values. Later calls replay the first's plan."""
    op = op or registry.transform(formula)
    copies = [np.copy(each) if isinstance(each, np.ndarray) else each for each in args]
    wide = [widened(each).copy() if isinstance(each, np.ndarray) else each for each in args]
    usual, exact = (as_tuple(formula(*own, **scalars)) for own in (copies, wide))
    for _ in range(3):
        for got, own, expected in zip(as_tuple(op(*args, **scalars)), usual, exact, strict=True):
            assert got.dtype == np.asarray(own).dtype
            finite = np.abs(
                expected[np.isfinite(expected)] if np.ndim(expected) else 1.0 * expected
            )
            assert_close(got, np.asarray(expected), scale=4 * np.nanmax(finite, initial=1))


def f32(values):
    return np.array(values, "f4")


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def rms_norm(x, weight, eps=1e-6):
    return weight * x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def cross_entropy(logits, labels):
    valid = labels >= 0
    picked = scipy.special.log_softmax(logits, -1)[
        np.arange(len(labels)), np.where(valid, labels, 0)
    ]
    return np.where(valid, -picked, 0)


def smoothed(u):
    u = u.copy()
    u[1:-1] = (u[:-2] + u[2:]) / 2
    return u


def through_views(x):
    y = np.zeros(x.shape, x.dtype)
    top, first = y[:2], y.T[0]
    y[...] = x
    top *= 2
    first[1:] += top[0, :1]
    total = before = y.sum()
    total += 1
    return y, top, first, total - before


REDUCTIONS = [
    lambda x: (x.sum(), x.sum((0, 2), keepdims=True), np.mean(x, 1), np.ptp(x, -1)),
    lambda x: (x.max(0), np.amin(x, (1, 2)), x.any(1), (x > 0).all(), np.count_nonzero(x, 2)),
    lambda x: (x.argmax(), x.argmin(1, keepdims=True), np.maximum.reduce(x), x[:2, :2].prod(0)),
    lambda x: (x.var(-1), np.std(x, (0, 1), ddof=1), x.max(1, initial=3), x.sum(0, where=x > 1)),
]


@pytest.mark.slow(but=["f4", "u1"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i1", "i4", "i8"])
def test_reductions(dtype):
    x = sample((5, 7, 37), dtype)
    for formula in REDUCTIONS[::-1] if dtype == "f4" else REDUCTIONS[:3]:
        check(formula, x if x.dtype.kind == "f" or x.itemsize == 1 else x % 1000)


@pytest.mark.slow(but=["0", "2"])
@pytest.mark.parametrize("case", range(4), ids=str)
def test_reductions_of_nan_and_infinity(case):
    x = sample((40, 6), special=True)
    x[3], x[4, :5] = np.nan, np.nan
    formula = [
        lambda x: (x.max(1), x.min(0), x.argmax(1), x.argmin(1)),
        lambda x: (np.nansum(x, 1), np.nanmean(x, 1), np.nanmax(x, 1), np.nanprod(x, 1)),
        lambda x: (logsumexp(x, 1), scipy.special.softmax(x, 1), scipy.special.log_softmax(x, 1)),
        lambda x: (np.nanvar(x, 1, ddof=1), np.nanstd(x, 1), np.nanargmax(x[5:], 0)),
    ][case]
    check(formula, x)


FORMULAS = {
    "norms": lambda x, w: (np.linalg.norm(x, axis=1), np.linalg.norm(x, 1), np.linalg.norm(w, 3)),
    "average": lambda x, w: np.average(x, 1, abs(w), returned=True),
    "sizes": lambda x, w: x * x.shape[-1] ** -0.5 + np.arange(len(x), dtype="f4")[:, None] / x.size,
    "slices": lambda x, w: (x[::-2, 1::3], x[..., None, 2], x[3, 4], x[5:2], x.T[1:] * 2),
    "assignment": lambda x, w: through_views(x),
    "reshapes": lambda x, w: (x.reshape(4, -1) + 1, (x + w).T.reshape(4, -1), x.ravel("F")),
    "joins": lambda x, w: (
        np.vstack([x, w]),
        np.stack([x, -x], -1).reshape(6, -1),
        np.append(x, 1),
    ),
    "splits": lambda x, w: (*np.split(x * 2, [3, 4], 1), *x[:2], np.array([w.sum(), w[0]])),
    "copies": lambda x, w: (np.roll(x, (1, -2), (0, 1)), x.repeat(2, 0), np.tile(w, (2, 2))),
    "differences": lambda x, w: (np.diff(x, 2), np.diff(w, prepend=w[-1:]), np.triu(x, 1)),
    "windows": lambda x, w: (sliding_window_view(x, 3, 1).max(-1), x.diagonal(1), x.trace()),
    "padding": lambda x, w: (np.pad(x, 1, constant_values=2), np.pad(w, (3, 25), "symmetric")),
    "indices": lambda x, w: (x[[1, -1]], x[[[0], [2]], None, [1, 3]], x[:, w.argmax()]),
    "tables": lambda x, w: (
        TABLE[x.argmax(1)],
        np.eye(10)[x.argmin(1)],
        np.take(TABLE, w.argmax()),
    ),
    "nested": lambda x, w: (x[[3, 1, 1]][:, [0, 9]][[2, 0]], x[x.argmax(0)][x.argmin(0)]),
    "masks": lambda x, w: (x[:, TABLE[:10, 0] > 0], np.mean([x[0], w], 0), x[(0, 2), (1, 1)]),
    "takes": lambda x, w: (np.take_along_axis(x, x.argmax(0)[None], 0), x.take([70], mode="wrap")),
    "products": lambda x, w: (x @ w, x.dot(x.T), np.outer(w, w), np.einsum("ij,kj,j->ik", x, x, w)),
    "matmul": lambda x, w: np.tanh(np.tile(x, (9, 1)) / 9) @ np.subtract.outer(w, w) + w,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_functions(name):
    check(FORMULAS[name], sample((6, 10)), sample(10, seed=1))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_reduced_in_float32(dtype):
    x = np.ones(4096, sample(1, dtype).dtype)
    assert_same(registry.transform(lambda x: x.mean())(x), x[0])
    x, weight = sample((9, 300), dtype), sample(300, dtype, 1)
    assert_close(ops.rms_norm(x, weight), rms_norm(widened(x), widened(weight)), scale=1)


def test_spare_lanes_enter_no_later_pass(isa):
    norm = registry.lookup(registry.transform(layer_norm), isa=isa)
    total = registry.lookup(registry.transform(lambda x: logsumexp(x, -1)), isa=isa)
    for width in range(2, 66):
        for x in (sample(width) + 10, sample((3 if width % 2 else 70, width))):
            assert_close(norm(fenced(x, True)), layer_norm(widened(x)), scale=32)
            assert_close(total(fenced(x - 7, False)), logsumexp(widened(x - 7), -1), scale=1)


@pytest.mark.parametrize(
    "shape",
    [(5000, 3), (700, 64), (70, 1000), (3, 200_000), (1, 300_001), (20, 9000), (4, 5, 6, 7)],
)
def test_every_schedule_agrees_whatever_the_threads_and_strides(shape, threads):
    x, weight, dout = sample(shape), sample(shape[-1], seed=1), sample(shape, seed=2)
    y = rms_norm(widened(x), widened(weight))
    inverse = 1 / np.sqrt((widened(x) ** 2).mean(-1, keepdims=True) + 1e-6)
    dx = inverse * (dout * weight - x * inverse * (dout * y).mean(-1, keepdims=True))
    dweight = (dout * x * inverse).reshape(-1, shape[-1]).sum(0)
    for own in (x, np.asfortranarray(x), scattered(x, np.random.default_rng(0))[0]):
        runs = []
        for count in (1, 3):
            threads(count)
            runs.append([ops.rms_norm(own, weight), *ops.rms_norm.grad(own, weight, dout)])
        for got, again, exact in zip(*runs, (y, dx, dweight), strict=True):
            assert_same(got, again)
            assert_close(got, exact, scale=np.abs(exact).max())


def test_sums_keep_their_precision():
    assert registry.transform(lambda x: x.var())(f32([30000, 30002, 30004, 30006])) == 5
    total = registry.transform(lambda x, *, axis: x.sum(axis))
    for shape, axis in ((10**6, 2), 0), ((2, 10**6), 1), ((10**5, 40), 0):
        x = np.full(shape, 0.1, "f4")
        np.testing.assert_allclose(total(x, axis=axis), shape[axis] / 10, rtol=1e-5)


def test_repeated_indices_add_their_gradients():
    pick = registry.transform(lambda x, indices: x[indices])
    dx, none = pick.grad(np.zeros(4, "f4"), np.array([3, 0, -1, 3]), f32([1, 2, 4, 8]))
    assert (dx.tolist(), none) == ([2, 0, 0, 13], None)
    for _ in range(3):
        assert pick.grad(np.zeros(4, "f4"), np.zeros(10**5, int), np.ones(10**5, "f4"))[0][0] == 1e5


@pytest.mark.parametrize(("size", "index"), [(4, 4), (4, -5), (4, 2**62), (1, 1), (0, 0)])
def test_an_index_out_of_range_raises(size, index):
    pick, x = registry.transform(lambda x, indices: x[indices] * 2), fenced(sample(size), True)
    for call in (lambda *args: pick(*args), lambda *args: pick.grad(*args, f32([1]))):
        with pytest.raises(IndexError, match="out of bounds") as caught:
            call(x, np.array([index]))
        assert isinstance(caught.value, RegistryError)


def test_an_ignored_label_has_no_gradient():
    op, labels = registry.transform(cross_entropy), np.array([-100, 2, 0])
    check(cross_entropy, sample((3, 4)), labels, op=op)
    expected = f32([[0, 0, 0, 0], [0.5, 0.5, -1.5, 0.5], [-3, 1, 1, 1]])
    assert_close(op.grad(np.zeros((3, 4), "f4"), labels, f32([0, 2, 4]))[0], expected)


def test_padding_wider_than_the_data():
    check(lambda x: np.pad(x, (1, 6), "reflect"), f32([1, 2, 3]))
    check(lambda x: np.pad(np.exp(x), (2, 1)).sum(), np.zeros(50_000, "f4"))


@pytest.mark.slow
def test_a_stencil_with_more_taps_than_a_stage_takes():
    def blurred(x):
        padded = np.pad(x, 4, "reflect")
        return sum(padded[i : i + 20, j : j + 30] for i in range(9) for j in range(9)) / 81

    check(blurred, sample((20, 30)))


def test_interleaved_operands():
    def turned(x):
        pairs = np.stack([x[..., 1::2] * 2, x[..., ::2] + 1], -1).reshape(x.shape)
        return pairs, x[..., ::3] + x[..., 1::3] * x[..., 2::3]

    op = registry.transform(turned)
    for shape in [(6,), (9000,), (7, 6), (3, 5, 66), (2, 18_000)]:
        check(turned, sample(shape), op=op)


def test_padding_keeps_its_value_beside_an_input_of_halves():
    check(lambda x: np.pad(x.astype("f4"), 1, constant_values=1e30), sample(9, "f2"))


def test_a_local_constant_counts_as_it_was_when_it_was_used():
    def formula(x):
        weights, total = np.arange(len(x), dtype="f4"), 0
        for _ in range(3):
            total = total + x * weights / weights.sum()
            weights += 1
        return total

    check(formula, sample(9))


def test_each_batch_item_has_its_own_table():
    def rope(x, cos, sin):
        first, second = np.split(x, 2, -1)
        return x * cos + np.concatenate([-second, first], -1) * sin

    check(rope, sample((2, 2, 1, 4)), sample((2, 1, 1, 4), seed=1), sample((2, 1, 1, 4), seed=2))


def test_an_all_zero_row_has_a_finite_scale():
    def quantize(x):
        scale = np.maximum(abs(x).max(-1, keepdims=True), 1e-12) / 127
        return np.round(x / scale).astype(np.int8), scale

    check(quantize, f32([[0, 0, 0, 0], [1, -2, 3, 127]]))


def test_all_reads_come_before_any_write():
    op, u = registry.transform(smoothed), sample(1000)
    for _ in range(4):
        expected = smoothed(u)
        assert op(u, out=u) is u
        assert_same(u, expected)


def test_empty_and_unit_axes():
    op = registry.transform(lambda x, y: (x * y).sum(-1))
    for a, b in [((3, 8), 8), ((3, 8), 1), ((3, 1), 8), ((3, 0), 0), ((0, 8), 8), ((), 1)]:
        check(op.__wrapped__, sample(a), sample(b), op=op)
    with pytest.raises(ValueError, match="zero-size array"):
        registry.transform(lambda x: x.max(-1))(sample((3, 0)))
    with pytest.raises(ValueError, match=r"(?s)do not broadcast.*x \* y"):
        op(sample(3), sample(4))


def test_numbers_may_be_axes_and_counts_and_arrays_may_be_absent():
    def pooled(x, size=2, bias=None, *, axis=0):
        y = sum(np.roll(x, k, axis) for k in range(size))
        return y if bias is None else y + bias

    op, x = registry.transform(pooled), sample((4, 5))
    for args, scalars in [((), {}), ((3,), {}), ((2, x), {"axis": 1}), ((), {"axis": -1})]:
        check(pooled, x, *args, op=op, **scalars)


def shares_a_reshape(x):
    y = x * 2
    y.reshape(-1)[0] = 1
    return y


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x[x > 0], r"(?s)depends on the data.*lambda x: x\[x > 0\]"),
        (lambda x: np.where(x > 0), "depends on the data"),
        (lambda x: x[: x.argmax()], "depends on the data"),
        (lambda x: x if x.sum() > 0 else x[0], "depend on a test of its data"),
        (lambda x: np.argsort(x), "np.argsort"),
        (shares_a_reshape, "only in some layouts"),
    ],
)
def test_what_cannot_be_traced_is_refused(formula, message):
    with pytest.raises(TypeError, match=message) as caught:
        registry.transform(formula)(sample((3, 4)))
    assert isinstance(caught.value, RegistryError)


@pytest.mark.slow(but=["baseline-0", "baseline-1", "avx2-2", "avx512-3", "avx512-4", "neon-2"])
@pytest.mark.parametrize("seed", range(5))
def test_random_programs(isa, seed):
    random_programs.check(seed, lambda op, dtype: registry.lookup(op, dtype=dtype, isa=isa))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(10, 250, 20))
def test_more_random_programs(first):
    for seed in range(first, first + 20):
        random_programs.check(seed)


@pytest.mark.slow
def test_the_avx512_sources_on_portable_primitives():
    for seed in range(2):
        random_programs.check(seed, lambda op, dtype: wide_vectors(op))


@pytest.mark.parametrize("function", [scipy.special.softmax, scipy.special.log_softmax])
def test_scipys_softmax_of_an_empty_axis_raises_as_it_does_there(function):
    op = registry.transform(lambda x: function(x, -1))
    assert op(np.ones((0, 3), "f4")).shape == (0, 3)
    with pytest.raises(ValueError, match="zero-size array"):
        op(np.ones((3, 0), "f4"))
