import contextlib

import numpy as np
import pytest
from support.allocations import counted_array_buffers
from support.arrays import assert_same, fenced, scattered
from support.cuda import driver_calls, is_emulated, put

import registry
from registry import RegistryError, Stream, TensorList, ops
from registry.core.dtypes import FLOATS, computed_as, numpy_type


def boxes(shape, dtype="float32", seed=0):
    """Some stray outside the image, since nothing is clamped."""
    return np.random.default_rng(seed).uniform(-0.5, 1.5, shape).astype(numpy_type(dtype))


def reference(sample, ltrb=False, horizontal=1, vertical=0):
    a, b, c, d = sample.reshape(-1, 4).astype(computed_as(sample.dtype)).T
    if horizontal:
        a, c = (1 - c, 1 - a) if ltrb else (1 - (a + c), c)
    if vertical:
        b, d = (1 - d, 1 - b) if ltrb else (1 - (b + d), d)
    return np.stack([a, b, c, d], -1).reshape(sample.shape).astype(sample.dtype)


def check(got, samples, ltrb, horizontal, vertical):
    flags = (np.broadcast_to(each, len(samples)) for each in (horizontal, vertical))
    for one, sample, h, v in zip(got.to("cpu"), samples, *flags, strict=True):
        assert_same(one.numpy(), reference(sample, ltrb, h, v))


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_batches(dtype, find, threads):
    threads(3)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        counts = rng.choice([0, 0, 1, 2, 3, 4, 5, 9, 33, 9001], rng.integers(1, 12))
        samples = [boxes((n, 4) if seed % 3 else 4 * n, dtype, n) for n in counts]
        horizontal, vertical = (
            rng.integers(0, 2, len(counts) if rng.random() < 0.7 else None) for _ in range(2)
        )
        batch, ltrb = TensorList(samples), bool(seed % 2)
        out = batch if seed % 4 > 1 else None
        got = find("bb_flip", dtype)(batch, ltrb, horizontal, vertical, out=out)
        check(got, samples, ltrb, horizontal, vertical)


def test_one_array_of_any_length_strides_and_overlap(find):
    flip, rng = find("bb_flip"), np.random.default_rng(0)
    for count in range(20):
        x = boxes((count, 4))
        x.flat[::7] = np.resize([np.nan, np.inf, -np.inf], x.flat[::7].size)
        with np.errstate(invalid="ignore"):
            expected = reference(x, vertical=1)
        assert_same(flip(fenced(x, True), vertical=1, out=fenced(x, True)), expected)
        assert_same(flip(scattered(x, rng)[0], vertical=[1], out=scattered(x, rng)[0]), expected)
        shifted = np.concatenate([x.ravel(), np.zeros(3, "f4")])
        assert_same(flip(shifted[:-3], vertical=1, out=shifted[3:]), expected.ravel())
    assert_same(flip(boxes((2, 3, 4))), reference(boxes((2, 3, 4))))


def test_lists_and_swapped_bytes():
    assert ops.bb_flip([0.0, 0.5, 0.25, 0.25]).tolist() == [0.75, 0.5, 0.25, 0.25]
    assert_same(ops.bb_flip(boxes(8).astype(">f4")), reference(boxes(8)))
    assert ops.bb_flip([]).shape == (0,)
    assert len(ops.bb_flip(TensorList([]), horizontal=[])) == 0


@pytest.mark.parametrize(
    "flags",
    [
        [True, False, True],
        (256, 0, -1),
        np.array([2**40, 0, 1]),
        np.float32([0.5, -0.0, np.nan]),
        np.float16([[1], [0], [6e-8]]),
        np.array([1, 9, 0, 9, 256], "u2")[::2],
        np.array([1, -0.0, 1], ">f8"),
        registry.asarray([1, 0, 1]),
        TensorList([[1], [0], [1]]),
    ],
)
def test_per_sample_values_of_any_kind(flags, find):
    samples = [boxes((k, 4)) for k in (3, 2, 5)]
    batch = TensorList(samples)
    if isinstance(flags, np.ndarray) and not flags.dtype.isnative:
        flags = memoryview(flags)  # it has no device form, so it must not be mirrored
    check(find("bb_flip")(batch, horizontal=flags), samples, False, [1, 0, 1], 0)


@pytest.fixture
def where(place):
    return {"place": place, "stream": Stream() if place == "cuda" else None}


def test_a_bound_batch_reads_its_flags_afresh(where):
    samples, flags = [boxes((k, 4)) for k in (3, 0, 5)], np.zeros(6, bool)[::2]
    batch = TensorList(samples).to(**where)
    kernel = registry.lookup("bb_flip", where["place"])
    call = kernel.bind(batch, True, 0, flags, stream=where["stream"])
    for values in ([1, 0, 0], [0, 1, 1]):
        flags[:] = values
        check(call(), samples, True, 0, values)


def test_a_thousand_warm_calls_allocate_and_free_no_buffer(where):
    samples = [boxes((k % 3, 4), seed=k) for k in range(64)]
    batch, out = (TensorList(samples).to(**where) for _ in range(2))
    flags = np.random.default_rng(0).integers(0, 2, (1001, 2, 64), "i4")

    def flip(k):
        ops.bb_flip(batch, False, *flags[k], out=out, stream=where["stream"])

    flip(0)
    is_logged = where["stream"] and is_emulated()
    logged = driver_calls() if is_logged else contextlib.nullcontext()
    with logged as calls, counted_array_buffers() as buffers:
        for k in range(1, 1001):
            flip(k)
        assert buffers() == 0
        np.empty(64)
        assert buffers() == 2
    if is_logged:
        upload = ["cuEventSynchronize", "cuMemcpyHtoDAsync_v2", "cuEventRecord"]
        assert calls == [*upload, *upload, "cuLaunchKernel"] * 1000
    check(out, samples, False, *flags[-1])


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"boxes": np.ones((3, 5))}, ValueError, r"boxes has shape \(3, 5\); .* last axis of 4"),
        ({"boxes": np.ones(6)}, ValueError, "divisible by 4"),
        ({"boxes": np.ones((4, 2))}, ValueError, r"shape \(4, 2\)"),
        ({"boxes": 1.0}, ValueError, r"shape \(\)"),
        ({"boxes": TensorList([np.ones(4), np.ones(7)])}, ValueError, "sample 1 of boxes"),
        ({"boxes": np.ones(4, "i4")}, TypeError, "no int32 kernel"),
        ({"horizontal": [1, 0, 1]}, ValueError, r"horizontal has shape \(3,\).* samples is 2"),
        ({"vertical": [1]}, ValueError, r"vertical has shape \(1,\)"),
        ({"vertical": [[1, 0]]}, ValueError, r"vertical has shape \(1, 2\)"),
        ({"vertical": TensorList([[1, 0], [1]])}, ValueError, "a sample of 2 values"),
        ({"vertical": "yes"}, TypeError, "real number"),
        ({"vertical": None}, TypeError, "real number"),
        ({"ltrb": "xywh"}, TypeError, "True or False"),
        ({"out": np.ones(12)}, TypeError, "must be a TensorList"),
        ({"out": TensorList([np.ones(4)])}, ValueError, "out has 1 samples"),
        ({"out": TensorList([np.ones(8), np.ones(4)])}, ValueError, "sample 0 of out"),
        ({"out": TensorList([np.ones(4, "f4"), np.ones(8, "f4")])}, TypeError, "dtype float32"),
    ],
)
def test_what_is_refused(arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        ops.bb_flip(**{"boxes": TensorList([np.ones(4), np.ones(8)]), **arguments})
    assert isinstance(caught.value, RegistryError)


def test_mixed_places_are_refused(cuda):
    batch = TensorList([np.ones(4)])
    with pytest.raises(ValueError, match="mixed places: out is on the CPU"):
        ops.bb_flip(batch.to("cuda"), out=batch)
    with pytest.raises(ValueError, match="mixed places: boxes is on the CPU"):
        ops.bb_flip(batch, horizontal=put([1]))
