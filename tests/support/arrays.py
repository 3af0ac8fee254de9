"""Sample data, comparison, and buffers that fault on a stray access."""

import numpy as np

from registry.checking.memory import fenced as fenced
from registry.core.dtypes import is_float, is_half, numpy_type


def sample(shape, dtype="float32", seed=0, special=False):
    """Values of both signs; with `special`, also zeros, NaN, infinities and integer limits."""
    if numpy_type(dtype).kind == "c":
        parts = [sample(shape, np.finfo(dtype).dtype, seed + k, special) for k in (0, 1)]
        return np.stack(parts, -1).view(dtype)[..., 0]
    rng, dtype = np.random.default_rng(seed), numpy_type(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if is_float(dtype):
        values = np.asarray(rng.standard_normal(shape) * 3)
        extremes = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]
    else:
        info = np.iinfo(dtype)
        values = np.asarray(rng.integers(info.min, info.max, shape, dtype))
        values >>= rng.integers(0, info.bits, shape, dtype)
        extremes = np.array([0, 1, info.min, info.max, max(info.min, -1)], dtype)
    if special:
        values = np.where(rng.random(shape) < 0.3, rng.choice(extremes, shape), values)
    return values.astype(dtype)


def widened(array):
    return array.astype(np.float64) if is_float(array.dtype) else array


def assert_same(got, expected):
    """The same dtype, shape and values, with NaN in the same places."""
    expected = np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(widened(got), widened(expected))


def assert_close(got, exact, scale=0.0):
    """`got` is `exact` to a few roundings of the larger of it and `scale`; a half, to one."""
    assert got.shape == np.shape(exact)
    if not is_float(got.dtype):
        np.testing.assert_array_equal(got, exact)
        return
    one = np.ones((), got.dtype)
    step = float(np.nextafter(one, one + one)) - 1
    tiny = float(np.nextafter(one - one, one))
    rtol = 0.51 * step if is_half(got.dtype) else 8 * step
    with np.errstate(all="ignore"):
        rounded = widened(np.asarray(exact).astype(got.dtype))
    exact = np.where(np.isinf(rounded), rounded, exact)
    atol = tiny + 8 * min(step, 2**-23) * scale
    np.testing.assert_allclose(widened(got), exact, rtol=rtol, atol=atol)


def scattered(array, rng):
    """The same values under permuted, stepped and reversed strides, and the buffer around them."""
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
    steps = rng.choice([1, 1, 1, -1, 2, 3, -2], array.ndim)
    sizes = [array.shape[axis] * abs(steps[axis]) + rng.integers(2) for axis in order]
    buffer = np.full(sizes, 77, array.dtype)
    view = buffer.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*map(slice, array.shape), ...)]
    view[...] = array
    return view, buffer


def summed_to(terms, shape):
    padded = (1,) * (terms.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
    return widened(terms).sum(axes, keepdims=True).reshape(shape)
