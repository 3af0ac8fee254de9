"""Calls of an array formula stay warm when its numbers change, and when it checks its data."""

import warnings
from unittest import mock

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.calls import warmed
from support.cuda import on_device
from support.errors import refused

import registry
from registry import ops
from registry.dispatch.array_engine import ArrayEngine

X = sample((3, 20))
STEPS = [0.5 + k / 8 for k in range(12)]


def planned_among(calls):
    """How many of some calls Python has planned. Recording a plan counts too."""
    with mock.patch.object(ArrayEngine, "emit", autospec=True, side_effect=ArrayEngine.emit) as spy:
        calls()
    return spy.call_count


def check_warm(call, expected, values=STEPS, cold=2):
    def run(own):
        for each in own:
            np.testing.assert_allclose(call(each), expected(each), 1e-5, 1e-6)

    run(values[:cold])
    assert planned_among(lambda: run(values[cold:])) == 0


@registry.transform
def scaled(x, by=1.0, *, shift=0.0, axis=-1):
    if shift < 0:
        return x.sum(axis) - 1 / shift
    return (x * by).sum(axis) + shift / (by + 1)


@pytest.mark.parametrize("kind", [float, np.float32, np.float64, lambda k: int(8 * k)])
def test_a_number_by_position_or_by_name(place, kind):
    op, plain = on_device(scaled) if place == "cuda" else scaled, scaled.__wrapped__
    if kind is np.float64:  # by position it is an array, and widens the formula
        check_warm(lambda k: op(X, shift=kind(k)), lambda k: plain(X, shift=k))
        return
    check_warm(lambda k: op(X, kind(k)), lambda k: plain(X, kind(k)))
    check_warm(lambda k: op(X, shift=k, by=kind(-k - 2)), lambda k: plain(X, kind(-k - 2), shift=k))


def test_each_way_through_the_function_has_its_plan():
    op, plain = registry.transform(scaled.__wrapped__), scaled.__wrapped__
    ways = [{"shift": k / 4 * (-1) ** (k % 3), "axis": k % 5 % 2} for k in range(1, 90)]
    check_warm(lambda how: op(X, **how), lambda how: plain(X, **how), ways, cold=70)
    refused(ValueError, "division by zero", op, X, -1.0, shift=0.5, axis=0)


def test_gradients_with_a_default_left_out_and_a_number_that_has_one():
    dout, rows = sample((3,)), np.ones((1, 20), "f4")
    check_warm(lambda k: scaled.grad(X, dout, shift=k), lambda k: dout[:, None] * rows)
    check_warm(lambda k: scaled.grad(X, k, dout)[0], lambda k: k * dout[:, None] * rows)
    check_warm(
        lambda k: scaled.grad(X, k, dout, shift=2 * k)[1],
        lambda k: dout @ (X.sum(1) - 2 * k / (k + 1) ** 2),
    )


def test_a_built_in():
    def expected(eps):
        return X / np.sqrt((X * X).mean(-1, keepdims=True) + eps) * X[0]

    check_warm(lambda eps: ops.rms_norm(X, X[0], eps), expected)


def test_a_number_that_does_not_fit_or_is_a_flag():
    op = registry.transform(lambda x, n, *, flag=False: (x + n).max() * (2 if flag is True else 1))
    x = np.uint8([1, 2])
    for n in range(6):
        assert op(x, n, flag=5 - n) == (2 + n) * (2 if n == 4 else 1)
    refused(OverflowError, "does not fit", op, x, 256, flag=5)


def test_a_check_of_the_data_runs_no_python_until_it_fails():
    @registry.transform(mutates=("total",))
    def added(total, x):
        if np.isnan(x).any():
            raise ValueError("there is a NaN")
        if x.max() > 100:
            warnings.warn("that is a lot", stacklevel=1)
        total += x.sum(0)

    total, x = np.zeros(4), np.ones((2, 4))
    warmed(added, total, x)
    assert_same(total, np.full(4, 6.0))
    with pytest.warns(UserWarning, match="a lot"):
        added(total, 1000 * x)
    refused(ValueError, "there is a NaN", added, total, np.nan * x)
    assert_same(total, np.full(4, 2006.0))
