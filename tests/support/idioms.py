"""Compares a function under `registry.transform` with the function itself."""

import copy

import numpy as np

import registry
from registry.formula.structures import flattened
from support import cuda


def _leaves(result):
    leaves = []
    structure = flattened(result, lambda each: np.isscalar(each) or hasattr(each, "shape"), leaves)
    return structure, [np.asarray(each) for each in leaves]


def assert_agree(got, expected):
    """The same containers, dtypes and shapes, and values that differ only by roundings."""
    (structure, arrays), (wanted, references) = _leaves(got), _leaves(expected)
    assert structure == wanted
    for own, reference in zip(arrays, references, strict=True):
        assert (own.dtype, own.shape) == (reference.dtype, reference.shape)
        if reference.dtype.kind in "fc":
            error = 64 * np.finfo(reference.dtype).eps
            np.testing.assert_allclose(own, reference, rtol=error, atol=error)
        else:
            np.testing.assert_array_equal(own, reference)


def agrees(function, *args, place="cpu", **named):
    """Check three calls, of which the last is warm, and give the result. An op has no reference."""
    is_op = hasattr(function, "name")
    op = function if is_op else registry.transform(function)
    before = copy.deepcopy(args)
    for _ in range(3):
        got = (cuda.on_device(op) if place == "cuda" else op)(*args, **named)
        if not is_op:
            assert_agree(got, function(*copy.deepcopy(args), **named))
    np.testing.assert_equal(args, before)
    return got


def assert_gradient(function, *arrays, step=1e-6):
    """Compare the gradient for each float64 array with central differences of the function."""
    dout = np.random.default_rng(0).standard_normal(np.shape(function(*arrays)))
    found = registry.transform(function).grad(*arrays, dout)
    for k, (x, gradient) in enumerate(zip(arrays, found if arrays[1:] else [found], strict=True)):
        expected = np.zeros_like(x)
        for at in np.ndindex(x.shape):
            for sign in -1, 1:
                moved = [each.copy() for each in arrays]
                moved[k][at] += sign * step
                expected[at] += sign * np.sum(function(*moved) * dout) / (2 * step)
        np.testing.assert_allclose(gradient, expected, rtol=1e-6, atol=1e-6)
