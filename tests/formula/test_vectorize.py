"""`registry.vectorize` against calling the function on each element."""

import math
import os
import signal
import threading

import numpy as np
import pytest
from support.scalar_functions import (
    COUNTS,
    EXAMPLES,
    OTHER_REALS,
    REALS,
    collatz_steps,
    curve,
    kepler,
    reference,
)

import registry


def assert_same(got, function, *arrays, rtol=1e-12, **named):
    got = got if isinstance(got, tuple) else (got,)
    for own, exact in zip(got, reference(function, *arrays, **named), strict=True):
        if exact.dtype.kind in "fc":
            np.testing.assert_allclose(own, exact, rtol=rtol, atol=rtol)
        else:
            np.testing.assert_array_equal(own, exact, strict=True)


def run(function, *arrays, **named):
    """The op's results, after comparing them with the function's."""
    got = registry.vectorize(function)(*arrays, **named)
    assert_same(got, function, *arrays, **named)
    return got


@pytest.mark.slow(but=["collatz_steps", "mandelbrot", "curve", "loops_with_exits", "tables"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_kind_of_control_flow(name):
    function, arrays = EXAMPLES[name]
    run(function, *arrays)


@pytest.mark.slow
def test_each_place_and_isa(find):
    def together(x, y, n):
        looped = EXAMPLES["loops_with_exits"][0](n, n // 2 + 1)
        return curve(x, y), kepler(x, abs(y) / 4), *looped, *EXAMPLES["tables"][0](x, n)

    kernel = find(registry.vectorize(together), "f8")
    for count in 1, 5, 101:
        arrays = REALS[:count], OTHER_REALS[:count], COUNTS[:count]
        assert_same(kernel(*arrays), together, *arrays)
    with pytest.raises(IndexError, match=r"scalar_functions.py.*\n.*WEIGHTS\[int\(x\)\]"):
        kernel(np.where(np.arange(101) == 77, 4.5, REALS), OTHER_REALS, COUNTS)


def test_range_and_or_and_max_are_pythons(find):
    table = (5, 0, 7)

    def hard(start, stop, step, far, a, b):
        i = -1
        for i in range(start, stop, step):  # noqa: B007
            pass
        return i, stop and 3, far < 3 and table[far], max(a, b), min(a, b)

    ends = np.array([[0, 7, 2], [9, 2, -3], [4, 4, 1]]).T
    got = find(registry.vectorize(hard), "f8")(
        *ends, np.array([10**9, 2, -1]), np.array([np.nan, 3, 1]), np.array([3, np.nan, 2])
    )
    expected = [6, 3, -1], [3, 3, 3], [0, 7, 7], [np.nan, 3, 2], [np.nan, 3, 1]
    np.testing.assert_array_equal(got, expected)


def test_types_that_meet_after_a_branch():
    def large(x):
        v = 0
        if x > 5:
            v = x
        return v

    def or_float(x):
        return x if x > 5 else 0.5

    def wraps_on_one_path(x):
        v = x if x > 5 else 0
        return v - 10

    x = np.array([2**53 + 1, 3], np.uint64)
    assert registry.vectorize(large)(x).tolist() == [2**53 + 1, 0]
    with pytest.raises(OverflowError, match="does not fit in float64"):
        registry.vectorize(or_float)(x)
    assert registry.vectorize(wraps_on_one_path)(np.uint8([7, 3])).tolist() == [253, -10]


def test_spare_lanes_neither_loop_nor_raise():
    def steps_to_one(n):
        assert n > 0
        steps = 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return steps

    op = registry.vectorize(steps_to_one)
    for count in range(34):
        for n in COUNTS[:count], COUNTS[: 2 * count : 2]:
            assert op(n).tolist() == list(map(collatz_steps, n))
    image = COUNTS[:30].reshape(1, 5, 2, 3)
    blocked = op(registry.asarray(image, layout="nChw16c"))
    assert_same(np.asarray(registry.asarray(blocked, layout="plain")), collatz_steps, image)


class Overheated(Exception):
    def __init__(self, degrees):
        super().__init__(f"{degrees} is too hot")


def faulty(x, kind):
    if kind == 1:
        raise ValueError(f"x must be small, not {x}")
    assert kind != 2, "not two"
    if kind != 3:
        y = x
    while kind == 4:
        x += 1
        if x > 10:
            raise Overheated(x)
    if kind == 5:
        return None
    factorial = 1
    for k in range(1, 30 if kind == 6 else 20):
        factorial *= k
    return (
        y
        + (1.0, 2.0, 3.0)[kind - 10 if kind == 7 else 0] * 0
        + (factorial > 0)
        + (1, 2, 3)[4 * (kind == 8)]
        + int(x)
    )


@pytest.mark.slow(but=["cpu"])
def test_errors_are_raised_with_their_line(place):
    op = registry.vectorize(faulty)

    def call(x, kind):
        kinds = np.where(np.arange(50) == 41, kind, 0)
        return op(*(registry.asarray(each, place=place) for each in (np.full(50, x), kinds)))

    for kind, error, message in (
        (1, ValueError, r"x must be small, not \.\.\.\n.*test_vectorize.py\", line \d+\n +raise"),
        (2, AssertionError, "not two"),
        (3, UnboundLocalError, "'y'"),
        (4, Overheated, "too hot"),
        (5, TypeError, "without returning a value"),
        (6, OverflowError, r"64 bits.*\n.*\n +factorial \*= k"),
        (8, IndexError, "out of range"),
    ):
        with pytest.raises(error, match=message) as caught:
            call(1.5, kind)
        assert isinstance(caught.value, registry.RegistryError)
    with pytest.raises(ValueError, match="cannot convert NaN"):
        call(math.nan, 0)
    assert np.asarray(call(1.5, 7).to("cpu")).tolist() == [4.5] * 50


def test_gradients_go_through_branches_and_loops():
    mean, eccentricity = REALS, abs(OTHER_REALS) / 4
    op = registry.vectorize(kepler)
    angle = op(mean, eccentricity)
    slope = 1 / (1 - eccentricity * np.cos(angle))
    found = op.grad(mean, eccentricity, OTHER_REALS)
    np.testing.assert_allclose(found, OTHER_REALS * [slope, slope * np.sin(angle)], rtol=1e-9)


def test_ctrl_c_ends_an_endless_loop():
    @registry.vectorize
    def endless(x):
        while x > 0:
            x = x * 0.5 + 1
        return x

    bound = registry.lookup(endless, dtype="f8").bind(x := np.zeros(3))
    for _ in range(3):
        bound()
    x[1] = 1
    for call in bound, lambda: endless(x), lambda: endless(np.r_[np.zeros(10**5), 1]):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call()
