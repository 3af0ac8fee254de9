"""Any strides and any broadcasting give the result of clean copies, and touch nothing else."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, sample, scattered, summed_to, widened
from support.cuda import on_device
from support.stand_ins import wide_vectors

import registry
from registry import ops

EXTENTS = [1, 2, 3, 5, 8, 17, 49, 64, 130, 1031, 5000, 20011]


@registry.transform
def mixed(a, b, c):
    return a * b - c, (a > c) & (b != 0)


@registry.transform
def costly(a, b, c):
    return a / (b * b + 1.0) + np.sqrt(abs(c)) / 3, a / (c * c + 2)


@registry.transform
def in_bytes(a, b, c):
    return np.maximum(a, b) + c, a < c


def random_shape(rng, limit):
    while True:
        shape = tuple(rng.choice(EXTENTS, rng.integers(5)).tolist())
        if np.prod(shape, dtype=float) <= limit:
            return shape


def broadcastable(shape, rng):
    if rng.random() < 0.4:
        return shape
    ones = tuple(1 if rng.random() < 0.4 else extent for extent in shape)
    return ones[rng.integers(len(shape) + 1) :] if rng.random() < 0.3 else ones


def disguised(array, rng):
    return scattered(array, rng)[0] if rng.random() < 0.5 else array


@pytest.fixture(params=["native", "64-byte vectors", pytest.param("cuda", marks=pytest.mark.cuda)])
def runner(request, threads):
    """How to run an op, how many cases to try, and how large."""
    threads(3)
    if request.param == "cuda":
        request.getfixturevalue("cuda")
        return on_device, 100, 150_000
    return (wide_vectors, 100, 150_000) if "64" in request.param else (lambda op: op, 250, 150_000)


@pytest.mark.parametrize(
    ("op", "dtypes"),
    [
        (mixed, "f4 f4 f4"),
        (mixed, "u1 f8 f2"),
        (costly, "f4 f4 f4"),
        (in_bytes, "u1 u1 u1"),
    ],
)
def test_transforms(op, dtypes, runner):
    prepare, cases, limit = runner
    run = prepare(op)
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        shape = random_shape(rng, limit)
        args = [sample(broadcastable(shape, rng), each, seed) for each in dtypes.split()]
        expected = [np.asarray(each) for each in op.__wrapped__(*np.broadcast_arrays(*args))]
        out, buffer = scattered(np.zeros_like(expected[0]), rng)
        given = out if seed % 2 else None
        got = run(*(disguised(arg, rng) for arg in args), out=(given, None))
        for one, other in zip(got, expected, strict=True):
            assert_same(one, other)
        out[...] = 77
        assert (buffer == 77).all(), seed


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_sums(dtype, runner):
    prepare, cases, limit = runner
    run = prepare(ops.elementwise_add_grad)
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        shape = random_shape(rng, limit)
        x, y = (np.empty(broadcastable(shape, rng), dtype) for _ in range(2))
        # Small whole numbers have exact sums, so one lost or doubled term shows.
        dout = np.asarray(rng.integers(-9, 10, np.broadcast_shapes(x.shape, y.shape))).astype(dtype)
        out = tuple(scattered(each, rng)[0] for each in (x, y)) if seed % 2 else None
        for got, like in zip(run(x, y, disguised(dout, rng), out=out), (x, y), strict=True):
            assert_same(got, summed_to(dout, like.shape).astype(dtype))


def test_in_place_at_every_length_and_offset(find):
    kernel = find("add")
    for count in [*range(1, 100), 1000, 1025, 4099, 40_001, 65_536, 70_001, 70_004]:
        x = sample(count + 16)[count % 16 :][:count]
        expected = x + 1
        assert_same(kernel(x, np.ones_like(x), out=x), expected)


def test_sums_do_not_depend_on_the_thread_count(threads):
    x, dout = sample((40, 3, 70, 90)), sample((40, 3, 70, 90), seed=1)
    for mode, alpha, axis in [("all", 1, 1), ("channel", 3, 1), ("channel", 90, -1)]:
        results = []
        for count in (1, 2, 5):
            threads(count)
            results.append(ops.prelu_grad(x, sample(alpha), dout, mode, axis)[1].tobytes())
        assert len(set(results)) == 1


@pytest.mark.parametrize("small", [(), (3,), (2_000_000, 1)])
def test_long_sums_stay_accurate(small, find):
    dout = np.full((2_000_000, 3), 0.1, np.float32)
    _, got = find("elementwise_add_grad")(dout, np.empty(small, np.float32), dout)
    assert_close(got, summed_to(widened(dout), small))


def test_outputs_follow_the_inputs_memory_order():
    x = sample((5, 6, 7)).transpose(2, 0, 1)
    assert ops.exp(x).strides == np.exp(x).strides
    assert ops.add(x, x.copy()).flags.c_contiguous


@pytest.mark.parametrize("shape", [(2**24 + 5,), (2**16, 256), (2**14 + 1, 1027), (2**23, 3)])
@pytest.mark.parametrize("start", [0, 4, 1])
def test_outputs_too_large_for_the_cache(shape, start, isa):
    """Their stores bypass the cache, and fault unless they are aligned."""
    size = 4 * np.prod(shape)
    memory = np.zeros(size + 128, np.uint8)
    out = memory[-memory.ctypes.data % 64 + start :][:size].view("f4").reshape(shape)
    x = np.arange(out.size, dtype="f4").reshape(shape)
    y = np.arange(shape[-1], dtype="f4")
    assert np.array_equal(registry.lookup("subtract", isa=isa)(x, y, out=out), x - y)
