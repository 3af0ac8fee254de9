"""The rarer arguments of the functions that array formulas trace mean what they do in NumPy."""

import numpy as np
import pytest
import scipy.special
from support.arrays import sample
from support.errors import refused
from support.idioms import agrees
from support.interpreter import interpreted

import registry

X = sample((4, 6))
CALLS = {
    "out by position": lambda x: (
        np.max(x, 1, np.empty_like(x[:, :1]), True),
        np.concatenate([x, x], 0, np.empty((8, 6), "f4")),
        x.argmax(0, np.empty(6, int)),
    ),
    "a wider out": lambda x: np.einsum("ij,kj", x > 0, x < 1, out=np.empty((4, 4))),
    "casting": lambda x: (
        np.vstack([x, x], dtype="i4", casting="unsafe"),
        np.einsum("ij->j", x, dtype="f8", order="C", casting="safe"),
    ),
    "weak numbers": lambda x: (np.concatenate([x, 1.0], axis=None), np.append(x, 1.0)),
    "pad by the data": lambda x: (
        np.pad(x[0], 2, constant_values=(x[0, 0], x.max())),
        np.pad(x, 1, constant_values=x[:2, :2]),
    ),
    "pad by statistics": lambda x: [np.pad(x, (1, 2), k) for k in ("mean", "maximum", "median")],
    "pad by slopes": lambda x: (
        np.pad(x, 2, "linear_ramp", end_values=3),
        np.pad(x, 5, "reflect", reflect_type="odd"),
    ),
    "roll by the data": lambda x: (np.roll(x, -x[0].argmax(), 1), np.roll(x, x.argmin())),
    "positions in lists": lambda x: (
        np.delete(x, [0, -2], 1),
        np.delete(x, np.s_[::5]),
        np.compress([True, False, True], x, 1),
        np.take(x, [], 1),
    ),
    "flat positions": lambda x: (
        np.ravel_multi_index((np.arange(4), x.argmax(1)), x.shape),
        np.ravel_multi_index((x.argmin(1), x.argmax(1) - 9), (3, 5), ("clip", "wrap"), "F"),
    ),
    "vecdot": lambda x: np.vecdot(x, x, axis=0, keepdims=True),
    "norms of nothing": lambda x: (
        np.linalg.norm(x[:, :0], np.inf, 1),
        np.linalg.norm(x[:, :0], 1),
    ),
    "softmax of integers": lambda x: scipy.special.softmax((4 * x).astype("i2"), 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_answer_is_numpys(name):
    with interpreted():
        agrees(CALLS[name], X)


def test_a_cast_that_numpy_forbids_is_refused():
    op = registry.transform(lambda x: np.concatenate([x, x], dtype="i4"))
    refused(TypeError, "same_kind", op, X)


def test_a_median_of_pieces_that_are_empty():
    agrees(lambda x: np.median(np.stack([x, np.roll(x, 1, 0), -x]), axis=0), X[:, :0])
