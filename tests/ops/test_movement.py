"""split, concat, transpose and pad."""

import numpy as np
import pytest
from support.arrays import assert_same, sample, scattered
from support.errors import refused
from support.targets import LAYOUTS, logical, pick

import registry
from registry import ops

DTYPES = ["float32", "float16", "int64", "uint8"]


def random_shape(rng):
    rank = pick(rng, [1, 2, 4, 4, 4, 4, 5])
    while np.prod(shape := rng.choice([1, 2, 3, 8, 9, 16, 27, 48, 130], rank)) > 60_000:
        continue
    return tuple(shape.tolist())


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_splits_and_concats(dtype, target, threads):
    threads(3)
    for rng in map(np.random.default_rng, range(80)):
        x = sample(random_shape(rng), dtype, special=True)
        axis = 1 if x.ndim == 4 and rng.random() < 0.6 else int(rng.integers(-x.ndim, x.ndim))
        cuts = np.sort(rng.integers(0, x.shape[axis] + 1, rng.integers(5)))
        cuts = cuts // 8 * 8 if rng.random() < 0.3 else cuts
        expected, layout = np.split(x, cuts, axis), pick(rng, LAYOUTS)
        sections = [part.shape[axis] for part in expected]
        sections[rng.integers(len(sections))] = -1
        outs = [target.junk(part.shape, dtype, pick(rng, LAYOUTS)) for part in expected]
        whole = target.put(x, layout)
        for out in (None, outs):
            parts = target("split", whole, sections, axis, out=out)
            assert type(parts) is list
            for k, (got, part) in enumerate(zip(parts, expected, strict=True)):
                assert got is out[k] if out else got.layout == whole.layout
                assert_same(logical(got), part)
        joined = target("concat", outs, axis)
        assert joined.layout == next(each for each in outs if each.nbytes).layout
        assert_same(logical(joined), x)
        assert_same(
            logical(target("concat", outs, axis, out=target.junk(x.shape, dtype, layout))), x
        )


def test_split_and_concat_of_numpy_arrays(find):
    x = sample((6, 4))
    assert [part.tolist() for part in find("split")(x, 3)] == [
        part.tolist() for part in np.split(x, 3)
    ]
    assert_same(
        find("concat", "f8")([x, x[:0], x.astype("i4"), [[1, 2, 3, 4]]]),
        np.concatenate([x, x.astype("i4"), [[1, 2, 3, 4]]]),
    )
    assert_same(find("concat")([x[:, :0]] * 2, axis=1), x[:, :0])
    assert_same(find("concat")([x[k % 6, None] for k in range(300)]), np.tile(x, (50, 1)))
    expected = np.roll(x, 2, axis=0)
    assert_same(find("concat")([x[4:], x[:4]], out=x), expected)
    assert not np.shares_memory(ops.split(x, 1)[0], x)


def test_a_concat_of_two_tensors_that_end_in_half_a_block(place):
    parts = [sample((2, 24, 3, 3), seed=k) for k in range(2)]
    joined = ops.concat([registry.asarray(each, place, "nChw16c") for each in parts], axis=1)
    assert joined.layout == "nChw16c"
    assert_same(logical(joined), np.concatenate(parts, axis=1))


def test_split_into_neighbouring_ranges_of_one_blocked_tensor(place):
    x = sample((1, 27, 2, 2))
    t = registry.asarray(x, place, "nChw8c")
    ops.split(t, [18, 9], axis=1, out=[t[:, 9:], t[:, :9]])
    assert_same(logical(t), np.roll(x, 9, axis=1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_transposes(dtype, target, threads):
    threads(3)
    for rng in map(np.random.default_rng, range(60)):
        x = sample(random_shape(rng), dtype, special=True)
        perm = rng.permutation(x.ndim) if rng.random() < 0.8 else None
        args = target.put(x, pick(rng, LAYOUTS)), perm
        assert_same(target.check("transpose", args, {}, x.transpose(perm), rng), x.transpose(perm))


def test_copies_between_any_strides(find):
    for rng in map(np.random.default_rng, range(100)):
        x = sample(random_shape(rng))
        out, buffer = scattered(x * 0, rng)
        assert_same(find("transpose")(scattered(x, rng)[0], range(x.ndim), out=out), x)
        out[...] = 77
        assert (buffer == 77).all()
    x = sample((70, 70))
    assert_same(find("transpose")(expected := x.copy(), out=expected), x.T)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_random_pads(mode, target):
    for rng in map(np.random.default_rng, range(60)):
        x = sample(rng.choice([1, 2, 3, 5, 11], pick(rng, [1, 2, 4, 4])), pick(rng, DTYPES))
        margins = rng.choice([0, 0, 0, 1, 2, 9, -1], (x.ndim, 2))
        margins = np.where(np.array(x.shape)[:, None] < 3, abs(margins), margins)
        kept = x[tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in margins)]
        filler = {"constant_values": 5} if mode == "constant" else {}
        expected = np.pad(kept, np.maximum(margins, 0), mode, **filler)
        pads = margins.T.ravel() if rng.random() < 0.5 else margins.tolist()
        args = target.put(x, pick(rng, LAYOUTS)), pads, mode, 5
        assert_same(target.check("pad", args, {}, expected, rng), expected)


def test_pad_of_some_axes_and_past_the_data():
    for pads in ([-4, 2], [2, -4]):
        assert ops.pad([1, 2, 3], pads, value=9).tolist() == [9]
    x = sample((2, 3, 4))
    assert_same(ops.pad(x, [1, 0, 2, 3], axes=[-1, 0]), np.pad(x, [(0, 3), (0, 0), (1, 2)]))
    assert_same(ops.pad(x, 1, value=np.nan), np.pad(x, 1, constant_values=np.nan))


X = np.ones((6, 10))
BLOCKED = registry.asarray(np.ones((1, 9, 1, 1)), layout="nChw8c")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ops.split(X, 4), ValueError, "size 6, which does not divide into 4"),
        (lambda: ops.split(X, 0), ValueError, "at least 1"),
        (lambda: ops.split(X, [2, 3]), ValueError, r"\[2, 3\] sum to 5, but axis 0 has size 6"),
        (lambda: ops.split(X, [7, -1]), ValueError, "sum to 7"),
        (lambda: ops.split(X, [-1, -1]), ValueError, "one may be -1"),
        (lambda: ops.split(X, [8, -2]), ValueError, "at least -1"),
        (lambda: ops.split(X, 2, axis=2), ValueError, r"axis 2 is out of range.*\(6, 10\)"),
        (lambda: ops.split(X, 2, out=[X[:3], X[2:5]]), ValueError, "overlaps another output"),
        (
            lambda: ops.split(BLOCKED, [4, 5], 1, out=[BLOCKED[:, 1:5], BLOCKED[:, 4:]]),
            ValueError,
            "overlaps",
        ),
        (lambda: ops.concat([]), ValueError, "at least one"),
        (lambda: ops.concat(X), TypeError, "list of arrays"),
        (lambda: ops.concat([X, X.T]), ValueError, r"xs\[1\] has shape \(10, 6\)"),
        (lambda: ops.concat([X, X[0]], 1), ValueError, r"xs\[1\] has shape \(10,\)"),
        (lambda: ops.transpose(X, [0, 0]), ValueError, "twice"),
        (lambda: ops.transpose(X, [0]), ValueError, "each of x's 2 axes"),
        (lambda: ops.pad(X, [1, 2, 3]), ValueError, "3 values, but 2 axes need 4"),
        (lambda: ops.pad(X, [[1, 2], [3]]), ValueError, "pads"),
        (lambda: ops.pad(X, [-4, 0, -3, 0]), ValueError, "axis 0 has size 6"),
        (lambda: ops.pad(X[:0], 1, "edge"), ValueError, "axis 0 has size 0"),
        (lambda: ops.pad(X, 1, "mirror"), ValueError, "constant, reflect, edge, wrap"),
        (lambda: ops.pad(X.astype("u1"), 1, value=-1), OverflowError, "-1"),
    ],
)
def test_what_is_refused(call, kind, message):
    refused(kind, message, call)


@pytest.mark.parametrize("channels", [32, 24])
def test_reorders_too_large_for_the_cache(channels):
    """Their stores bypass the cache, and fault unless they are aligned."""
    x = np.arange(channels * 800 * 801, dtype="f4").reshape(1, channels, 800, 801)
    t = registry.asarray(x, layout="nChw8c")
    for layout in ("nhwc", "nChw16c", "nChw8c"):
        t = registry.asarray(t, layout=layout)
    assert np.array_equal(t.numpy(), x)
