"""Pools, reductions, softmax and resize against float64, in every layout, between guard pages."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.special
from support import windows
from support.arrays import assert_close, assert_same, sample, scattered, widened
from support.errors import refused
from support.targets import LAYOUTS, assert_near, pick

from registry import ops
from registry.core.dtypes import FLOATS, is_float
from registry.dispatch.op import definition_of

SIZES = [1, 2, 3, 5, 8, 9, 17, 33, 70]


def seeds(dtype, count):
    return map(np.random.default_rng, range(count if dtype == "float32" else count // 4))


def random_array(rng, dtype, special=False):
    rank = pick(rng, [1, 2, 3, 4, 4, 4, 6])
    while np.prod(shape := rng.choice([*SIZES, 600], rank), dtype=float) > 30_000:
        continue
    return sample(shape, dtype, int(shape.sum()), special)


def pooled(x, window, stride, margins, dilation, ceil, counts_padding):
    """The maximum and the mean. For ceil_mode, pad further, and drop windows that start past x."""
    more = [(a, b + (s - 1) * ceil) for (a, b), s in zip(margins, stride, strict=True)]
    ends = [
        -(-(size + a) // s) if ceil else None
        for size, (a, _), s in zip(x.shape[2:], margins, stride, strict=True)
    ]

    def stacked(values, around, fill):
        seen = [each for _, _, each in windows.taps(values, window, stride, around, dilation, fill)]
        return np.stack(seen)[..., : ends[0], : ends[1]]

    counted = np.pad(np.ones(x.shape), [(0, 0), (0, 0), *margins], constant_values=counts_padding)
    counts = stacked(counted, np.subtract(more, margins), 0).sum(0)
    return stacked(x, more, -np.inf).max(0), stacked(x, more, 0).sum(0) / counts


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_pools(dtype, target, threads):
    threads(3)
    for rng in seeds(dtype, 100):
        window, stride = tuple(rng.integers(1, 5, 2)), tuple(rng.integers(1, 4, 2))
        dilation = tuple(rng.choice([1, 1, 1, 2], 2))
        margins, flags = rng.integers(0, window, (2, 2)).T, rng.integers(0, 2, 2).tolist()
        shape = (pick(rng, [1, 2]), pick(rng, SIZES), *rng.choice([7, 8, 13, 24], 2))
        x, layout = sample(shape, dtype, special=True), pick(rng, LAYOUTS)
        geometry = window, stride, margins.ravel(), dilation, flags[0]
        exact = pooled(x, window, stride, margins, dilation, *flags)[0]
        got = target.check("max_pool2d", (target.put(x, layout), *geometry), {}, exact, rng)
        assert_same(got, exact.astype(x.dtype))
        x = sample(shape, dtype)
        exact = pooled(x, window, stride, margins, dilation, *flags)[1]
        got = target.check(
            "avg_pool2d", (target.put(x, layout), *geometry, flags[1]), {}, exact, rng
        )
        assert_close(got, exact, scale=9)


def test_windows_with_nan_and_odd_geometry(find):
    pool = find("max_pool2d")
    rows = np.float32([[0, np.nan], [np.nan, 0], [-np.inf, -np.inf]])[None, None]
    assert_same(pool(rows, (1, 2)).ravel(), np.float32([np.nan, np.nan, -np.inf]))
    assert pool(sample((1, 1, 6, 7)), 1, 2, ceil_mode=True).shape == (1, 1, 3, 4)
    assert pool(sample((1, 1, 6, 7)), 3, 1, "same", 2).shape == (1, 1, 6, 7)
    assert pool(sample((0, 3, 4, 4)), 2).shape == (0, 3, 2, 2)
    assert find("avg_pool2d", "f2")(np.ones((1, 1, 64, 64), "f2"), 64).tolist() == [[[[1]]]]
    refused(
        ValueError, "spans 9 along the width, but x has 7", ops.max_pool2d, sample((1, 1, 9, 7)), 9
    )


def size_of_terms(op, x, axes):
    """The root of the sum of the terms' squares, by which a sum's rounding errors grow."""
    count = max(1, x.size // max(1, np.sum(x, axes).size))
    return {"sum": 3 * count**0.5, "mean": 3 / count**0.5, "max": 0}[op]


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(op, d) for op in ("sum", "mean", "max") for d in definition_of(getattr(ops, op)).dtypes],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_reductions(op, dtype, target, threads):
    threads(3)
    for rng in seeds(dtype, 100):
        x = random_array(rng, dtype, special=op == "max" and rng.random() < 0.5)
        axes = (
            tuple(np.flatnonzero(rng.random(x.ndim) < 0.5).tolist()) if rng.random() < 0.8 else None
        )
        keeps = bool(rng.integers(2))
        exact = np.asarray(getattr(np, op)(widened(x), axes, keepdims=keeps))
        got = target.check(op, (target.put(x, pick(rng, LAYOUTS)), axes, keeps), {}, exact, rng)
        assert_close(
            got,
            exact if is_float(x.dtype) else exact.astype(x.dtype),
            scale=size_of_terms(op, x, axes),
        )


def test_long_strided_and_empty_reductions(find, threads):
    x, rng = sample((300_001, 3)) + 0.1, np.random.default_rng(0)
    for op in ("sum", "mean", "max"):
        for axis in (None, 0):
            results = []
            for count in (1, 3):
                threads(count)
                results.append(find(op)(x, axis))
            assert_same(*results)
            assert_close(results[0], getattr(np, op)(widened(x), axis))
    cube = sample((3, 2, 3, 2, 3, 2, 3))
    for axes in [(0, 2, 4, 6), (1, 3, 5), -1, ()]:
        assert_close(find("sum")(scattered(cube, rng)[0], axes), widened(cube).sum(axes), 30)
    assert find("mean", "f2")(np.ones(4096, "f2")) == 1
    empties = [find(op)(x[:0], 0)[0] for op in ("sum", "mean", "max")]
    assert_same(np.array(empties), np.float32([0, np.nan, -np.inf]))
    assert find("sum")(x[:0], 1).shape == (0,)
    refused(ValueError, "twice", ops.sum, x, (0, -2))


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_softmaxes(dtype, target, threads):
    threads(3)
    for rng in seeds(dtype, 100):
        x = random_array(rng, dtype)
        axis = int(rng.integers(-x.ndim, x.ndim))
        exact = scipy.special.softmax(widened(x), axis)
        got = target.check("softmax", (target.put(x, pick(rng, LAYOUTS)), axis), {}, exact, rng)
        assert_near(got, exact)


def test_softmax_far_from_zero_and_in_place(find):
    softmax = find("softmax")
    for length in [*range(2, 40), 100_003]:
        x = np.tile(np.float32([[-1e30], [1e4], [0], [0]]), length)
        x[2, -1], x[3, length // 2] = -np.inf, np.nan
        expected = np.full(x.shape, 1 / length)
        expected[2], expected[2, -1], expected[3] = 1 / (length - 1), 0, np.nan
        assert_close(softmax(x.T.copy(), 0).T, expected)
        assert_close(softmax(x, out=x), expected)


def positions(rule, old, new):
    """ONNX's formulas, for whole sizes."""
    i, scale = np.arange(new), new / old
    if rule == "align_corners":
        return i * (old - 1) / max(new - 1, 1)
    if rule == "asymmetric":
        return i / scale
    return np.zeros(1) if rule == "pytorch_half_pixel" and new == 1 else (i + 0.5) / scale - 0.5


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_linear_resizes(dtype, target, threads):
    threads(3)
    for rng in seeds(dtype, 60):
        x = sample(rng.choice(SIZES[:7], pick(rng, [1, 2, 4, 4, 4])), dtype)
        free = 0.2 if dtype == "float32" else 0  # a half is rounded once for each pair of axes
        sizes = [
            pick(rng, SIZES[:8]) if k >= x.ndim - 2 or rng.random() < free else size
            for k, size in enumerate(x.shape)
        ]
        rule = pick(rng, ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
        grid = np.meshgrid(
            *(positions(rule, *pair) for pair in zip(x.shape, sizes, strict=True)), indexing="ij"
        )
        exact = scipy.ndimage.map_coordinates(widened(x), grid, order=1, mode="nearest")
        args = target.put(x, pick(rng, LAYOUTS)), sizes, None, "linear", rule
        assert_close(target.check("resize", args, {}, exact, rng), exact, scale=40)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"scales": 2}, [0, 0, 1, 1, 2, 2, 3, 3]),
        ({"scales": 0.6}, [0, 2]),
        ({"sizes": 2}, [0, 2]),
        ({"sizes": 2, "nearest_mode": "round_prefer_ceil"}, [1, 3]),
        ({"sizes": 8, "nearest_mode": "ceil"}, [0, 1, 1, 2, 2, 3, 3, 3]),
        (
            {"sizes": 6, "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"},
            [0, 0, 1, 2, 2, 3],
        ),
        ({"scales": 0.6, "mode": "linear"}, [1 / 3, 2]),
        (
            {"scales": 0.6, "mode": "linear", "coordinate_transformation_mode": "align_corners"},
            [0, 3],
        ),
        (
            {
                "scales": 0.6,
                "mode": "linear",
                "coordinate_transformation_mode": "half_pixel_symmetric",
            },
            [2 / 3, 7 / 3],
        ),
    ],
)
def test_resize_rules(options, expected, find):
    assert_close(find("resize")(np.arange(4, dtype="f4"), **options), np.array(expected, float))


def test_nearest_resize_copies_every_value(target):
    x = sample((2, 11, 5, 6), special=True)
    expected = x.repeat(2, axis=2).repeat(3, axis=3)
    for layout, rng in zip(LAYOUTS, map(np.random.default_rng, range(4)), strict=True):
        got = target.check("resize", (target.put(x, layout),), {"scales": (2, 3)}, expected, rng)
        assert_same(got, expected)
    refused(ValueError, "either sizes or scales", ops.resize, x)
    refused(ValueError, "positive", ops.resize, x, scales=(0, 1))
    refused(ValueError, "5 sizes or scales for 4 axes", ops.resize, x, (1, 2, 3, 4, 5))
    refused(ValueError, "nearest, linear", ops.resize, x, 3, mode="cubic")
