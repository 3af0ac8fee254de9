"""The ufuncs that work on bits, and the powers that have short ways."""

import numpy as np
import pytest
from support import accuracy
from support.arrays import assert_same, sample

import registry

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@registry.transform
def of_floats(x, y, n):
    return *np.frexp(x), np.ldexp(x, n.astype("i4")), np.nextafter(x, y), np.spacing(x)


@registry.transform
def of_integers(a, b):
    return np.gcd(a, b), np.lcm(a, b), np.bitwise_count(a)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_exponents_and_neighbours(find, dtype):
    rng, marks = np.random.default_rng(0), accuracy.landmarks(np.dtype(dtype).type)
    x, y = (
        np.append(grid, np.frombuffer(rng.bytes(24000), dtype) + 0)
        for grid in np.meshgrid(marks, marks)
    )
    n = (rng.uniform(-2.2, 2.2, x.size) * np.finfo(dtype).maxexp).astype(np.int16)
    n = n.astype(np.int8) if dtype == "float16" else n
    for got, own in zip(
        find(of_floats, dtype)(x, y, n), of_floats.__wrapped__(x, y, n), strict=True
    ):
        assert_same(got, own)
        assert (np.signbit(got) == np.signbit(own))[own == own].all()


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64"])
def test_divisors_and_bit_counts(find, dtype):
    a, b = (sample(3000, dtype, seed, special=True) for seed in (0, 1))
    a[::2], b[::2] = a[::2] // 12 * 12, b[::2] // 18 * 18
    for got, own in zip(find(of_integers, dtype)(a, b), of_integers.__wrapped__(a, b), strict=True):
        assert_same(got, own)


def test_the_gradients_of_frexp_and_ldexp():
    x, n = np.array([0.3, -40.0]), np.array([3, -2])
    op = registry.transform(lambda x, n: np.frexp(x)[0] + np.ldexp(x, n.astype("i4")))
    assert op.grad(x, n, np.ones(2))[0].tolist() == [2 + 8, 1 / 64 + 1 / 4]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_powers(dtype):
    exponents = 5, -3, 0.25, 1.5, 2.5, -1.5
    x = accuracy.arguments("sqrt", dtype, 3000)[0]
    results = registry.transform(lambda x: tuple(x**each for each in exponents))(x)
    for got, exponent in zip(results, exponents, strict=True):
        assert accuracy.ulps(got, x.astype(np.longdouble) ** exponent).max() <= accuracy.BOUND


def test_a_run_time_exponent_takes_numpys_short_ways(find):
    kernel = find(registry.transform(lambda x, *, exponent: x**exponent))
    x = sample(200, special=True)
    for exponent in 0.5, 2.0, -1.0, 1.0:
        assert_same(kernel(x, exponent=exponent), x**exponent)
    for exponent in 3.0, 0.0, 2.2:
        assert (
            accuracy.ulps(
                kernel(x, exponent=exponent), x.astype("f8") ** float(np.float32(exponent))
            ).max()
            <= 4
        )


def test_squares_and_roundings_of_bools_have_numpys_dtypes():
    def formula(x, *, p=2):
        return x**2, np.power(x, 2), np.round(x), x**p

    op, x = registry.transform(formula), np.array([True, False])
    for p in 2, 3:
        for got, expected in zip(op(x, p=p), formula(x, p=p), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
