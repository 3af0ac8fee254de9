"""The kernels of scans, selections and searches, for each way that they walk their lines."""

import numpy as np
import pytest
from support.arrays import assert_same, sample

import registry
from registry.dispatch.op import dispatcher_of
from registry.ops._lines.rank import rank
from registry.ops._lines.scan import scan
from registry.ops._lines.search import search

UFUNCS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
#: Short and long lines, by themselves and side by side. A GPU cuts the long ones into parts.
SHAPES = [(1, 1, 1), (5, 3, 1), (6, 37, 1), (1, 2500, 1), (2, 70, 3), (2, 40, 35), (1, 3, 1100)]


def called(op, target, *arrays, **how):
    isa = None if target.place == "cuda" else registry.Isa(target.name)
    runner = dispatcher_of(op).make_runner(registry.Place(target.place), isa)
    return np.asarray(runner.call(tuple(map(target.put, arrays)), how).to("cpu"))


@pytest.fixture
def target(target):
    if target.name == "wide":
        pytest.skip("this CPU cannot run avx512")
    return target


def flipped(x, reverse):
    return x[:, ::-1] if reverse else x


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_each_kind_in_each_direction(target, dtype):
    rng, kinds = np.random.default_rng(0), UFUNCS | (BITWISE if dtype[0] == "i" else {})
    for count, shape in enumerate(SHAPES):
        for turn, (kind, ufunc) in enumerate(kinds.items()):
            x = rng.choice([-1, 1] if kind == "multiply" else 200, shape).astype(dtype)
            reverse = bool((count + turn) % 2)
            expected = flipped(ufunc.accumulate(flipped(x, reverse), 1, dtype), reverse)
            assert_same(called(scan, target, x, kind=kind, axis=1, reverse=reverse), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_linear_recurrence_ignores_its_first_factor(target, dtype):
    rng = np.random.default_rng(1)
    for count, shape in enumerate(SHAPES):
        x, factors = rng.integers(-1, 2, (2, *shape)).astype(dtype)
        reverse, expected = bool(count % 2), x.copy()
        y, a = flipped(expected, reverse), flipped(factors, reverse)
        a[:, 0] = np.nan
        for k in range(1, shape[1]):
            y[:, k] += a[:, k] * y[:, k - 1]
        got = called(scan, target, x, factors, kind="linear", axis=1, reverse=reverse)
        np.testing.assert_array_equal(got, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["float32"])
def test_special_values_reach_only_what_follows_them(target, dtype):
    x = np.ones((4, 20, 20), dtype)
    x[:, *np.diag_indices(20)] = np.array([np.nan, np.inf, -np.inf, 0])[:, None]
    for kind, ufunc in UFUNCS.items():
        got = called(scan, target, x, kind=kind, axis=2, reverse=False)
        np.testing.assert_array_equal(got, ufunc.accumulate(x, 2))
    growing = np.array([0, *[1e30] * 2500], dtype)  # no later factors may overflow by themselves
    assert not called(scan, target, growing, kind="multiply", axis=0, reverse=False).any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_rank_among_ties_nan_and_infinities(target, dtype):
    for lines, length in (3, 1), (40, 7), (9, 37), (3, 4500):
        x = sample((lines, length), dtype, length, special=True)
        x[0], x[1] = np.sort(x[0]), 2
        ranks = np.linspace(0, length - 1, lines).astype("int64")[:, None]
        assert_same(called(rank, target, x, ranks), np.take_along_axis(np.sort(x), ranks, -1))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_a_search_for_scattered_and_ordered_elements(target, dtype):
    special = sample(300, dtype, 1, special=True)
    x = np.concatenate([np.sort(sample(512, dtype)), sample(256, dtype, 2), special, special[:3]])
    for length in 0, 1, 2, 77:
        table = np.sort(special[:length])
        for side in "left", "right":
            got = called(search, target, table, x, right=side == "right")
            assert_same(got, np.searchsorted(table, x, side))
