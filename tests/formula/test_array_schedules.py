"""The shortcuts that scheduling and tiling take for some shapes give the same answers."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.arrays import assert_close, assert_same, fenced, sample, widened
from support.stand_ins import wide_vectors

import registry

TABLE = sample((11, 5))


def check(formula, *args):
    got, exact = registry.transform(formula)(*args), formula(*map(widened, args))
    for own, expected in zip(*(k if type(k) is tuple else [k] for k in (got, exact)), strict=True):
        assert_close(own, expected, scale=4 * float(np.nanmax(np.abs(expected))))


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


def awkward_rows(width):
    """Rows with ties, signed zeros, NaN and infinities at seeded places."""
    rng = np.random.default_rng(width)
    x = rng.integers(-3, 4, (24, width)).astype("f4")
    x[:4], x[4:6], x[6:8], x[8:10] = sample((4, width)), -np.inf, -1, 1
    fills = [(-np.inf,), (-3e38,), (-0.0, 0), (0, -0.0), (0, -0.0), (-0.0, 0), (np.nan, -np.nan)]
    fills += [(np.inf, np.nan), (np.inf, -np.inf, np.inf), (3e38, 3e38, -3e38, -3e38), (9,), (-9,)]
    for row, values in zip(x[4:], fills, strict=False):
        row[np.sort(rng.integers(0, width, len(values)))] = values
    x[-1, -1], x[-2, 0] = 9, 9
    return x


def positions(x):
    return x.argmax(-1), x.argmin(0), x.argmin(), (x.argmin(-1) + x.max(-1))


def test_the_first_extreme_or_nan_is_found_in_one_pass(find):
    every, lone = (
        find(registry.transform(positions)),
        find(registry.transform(lambda x: x.argmax(1))),
    )
    for width in 2, 9, 37, 300, 1000, 4500:
        x = awkward_rows(width)
        for own in fenced(x, True), np.asfortranarray(x), x[:, ::-1], x[:4], x[4:5], x[16:]:
            assert_same(lone(own), own.argmax(1))
            for got, exact in zip(every(own), positions(own), strict=True):
                np.testing.assert_array_equal(got, exact)


@pytest.mark.slow
def test_the_same_in_the_avx512_sources_on_portable_primitives():
    op, x = wide_vectors(registry.transform(lambda x: x.argmax(1))), awkward_rows(1000)
    for own in x, np.asfortranarray(x), x[:, :37]:
        assert_same(op(own), own.argmax(1))


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "f2", "f8"])
def test_positions_in_other_dtypes(dtype):
    x = sample((5, 700), dtype)
    check(lambda x: (x.argmax(-1), x.argmin(0), x.reshape(5, -1, 4).argmin(-1)), x)


@pytest.mark.parametrize("count", [2, 3, 4, 16, 70])
def test_results_for_a_few_centres_are_written_together(count, threads):
    def formula(points, centres):
        squares = ((points[:, None] - centres) ** 2).sum(-1)
        return np.sqrt(squares), points @ centres.T

    for rows, used in (5, 1), (301, 1), (9001, 3):
        threads(used)
        check(formula, sample((rows, 3)), sample((count, 3), seed=1))


@pytest.mark.parametrize("dtype", ["f4", "u1", "f8"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_pixels_become_planes_and_planes_pixels(channels, dtype):
    image = fenced(sample((2, 23, 29, channels), dtype), True)
    check(lambda x: np.maximum(x, 1).transpose(0, 3, 1, 2).copy(), image)
    check(lambda x: np.maximum(x, 1).transpose(0, 2, 3, 1).copy(), np.moveaxis(image, 3, 1).copy())
    check(lambda x: x.max((1, 2), keepdims=True) - x, image.astype("f4"))


def test_a_lookup_runs_with_the_stage_that_makes_its_indices(find):
    def formula(x, table):
        rows, columns = (abs(x) * 3).astype(np.int32) % 11, np.where(x > 0, -1, 2)
        return table[rows, columns] * x + table[::-1][rows, 0], table[rows[:, 0]].sum(-1)

    kernel = find(registry.transform(formula))
    for shape in (3, 5), (40, 333):
        x = sample(shape)
        for got, exact in zip(kernel(x, TABLE), formula(x, widened(TABLE)), strict=True):
            assert_close(got, exact, scale=32)


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_two_indices_are_both_checked(dtype):
    op, rng = registry.transform(lambda x, i, j: x[i, j]), np.random.default_rng(0)
    i, j = rng.integers(-11, 11, 300, dtype), rng.integers(-5, 5, 300, dtype)
    assert_same(op(TABLE, i, j), TABLE[i, j])
    for wrong in 5, -6, np.iinfo(dtype).min, np.iinfo(dtype).max:
        with pytest.raises(IndexError):
            op(TABLE, i, np.where(np.arange(300) == 170, j.dtype.type(wrong), j))


def test_a_region_that_is_added_to_is_computed_once():
    def heat(u):
        v = u.copy()
        v[1:-1, 1:-1] += np.tanh(u[:-2, 1:-1] - u[1:-1, 2:])
        return v

    check(heat, sample((9, 70)))
    assert registry.lookup(registry.transform(heat)).source.count("kr_tanh_f32(") == 1


def test_channels_that_are_all_assigned_are_joined_in_registers():
    def swapped(image):
        made = image.copy()
        made[..., 0], made[..., 1:3] = image[..., 2] + 1, image[..., :2] * 2
        return made

    op = registry.transform(swapped)
    for channels in 3, 4, 3, 9:
        image = sample((5, 40, channels))
        assert_same(op(image), swapped(image))
    with pytest.raises(IndexError):
        op(sample((5, 40, 2)))


def test_a_reduction_of_a_stack_reads_its_arrays_where_they_lie():
    def dilated(u):
        p = np.pad(u, 1, "edge")
        around = np.stack([p[:-2, 1:-1], p[2:, 1:-1], p[1:-1, :-2], p[1:-1, 2:], u])
        return around.max(0), around.mean(0), around[1:].min(0)

    check(dilated, sample((9, 70)))
    op = registry.transform(lambda u: np.stack([u, u, u, -u, -u], 1).max(1))
    assert_close(op.grad(np.array([2, -1, 0], "f4"), np.ones(3, "f4")), np.array([1, -1, 0.2]))


def test_a_window_as_long_as_its_axis_has_a_gradient():
    op = registry.transform(lambda x: sliding_window_view(x, 3, 1).sum(-1))
    for rows in 1, 2:
        assert_same(op.grad(sample((rows, 3)), np.ones((rows, 1), "f4")), np.ones((rows, 3), "f4"))
