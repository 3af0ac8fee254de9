"""Running totals and searches of tables in formulas, with their gradients."""

import numpy as np
import pytest
from support.arrays import sample
from support.idioms import agrees, assert_gradient
from support.interpreter import interpreted

import registry

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@interpreted()
def test_numpys_arguments():
    def totals(x):
        return (
            x.cumsum(),
            np.cumprod(x, -1),
            np.nancumsum(np.where(x > 2, np.nan, x), axis=0),
            np.cumulative_sum(x.T[::-1], axis=1, include_initial=True),
            np.maximum.accumulate(x, 1),
        )

    for shape in (3, 5, 20), (2, 0, 4):
        agrees(totals, sample(shape, "f8"))
    agrees(lambda z: np.nancumsum(z), np.array([1, np.nan, 2 + 1j, complex(0, np.nan), 3j]))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "uint64"])
@interpreted()
def test_integers_widen_and_wrap_as_numpys_do(dtype):
    ufuncs = np.add, np.multiply, np.maximum, np.minimum, np.bitwise_xor, np.logical_and

    def totals(x):
        return *(each.accumulate(x, 1) for each in ufuncs), x.cumsum(0, x.dtype)

    agrees(totals, sample((5, 21), dtype, special=True))


@interpreted()
def test_ufuncs_that_are_made_of_other_scans():
    ufuncs = np.fmax, np.fmin, np.logaddexp, np.logaddexp2, np.subtract
    x = sample((40, 9), "f8", special=True) * 300
    agrees(lambda x: tuple(each.accumulate(x, 1) for each in ufuncs), x)
    with pytest.raises(registry.RegistryError, match=r"hypot.accumulate cannot be traced"):
        registry.transform(lambda x: np.hypot.accumulate(x))(x)


def test_a_long_float32_sum_does_not_drift_and_float64_has_numpys_bits(threads):
    op, x = registry.transform(lambda x: np.cumsum(x, 0)), np.full((10**6, 2), 0.1, "f4")
    assert np.array_equal(op(x), x.cumsum(0, "f8").astype("f4"))
    x = sample((300, 701), "f8")
    for count in 1, 3:
        threads(count)
        assert np.array_equal(op(x), x.cumsum(0))
        assert np.array_equal(op(x.T), x.T.cumsum(0))


@pytest.mark.slow(but=["cpu"])
def test_the_gradient_of_a_product_with_zeros(place):
    x = np.array([[2.0, 3, 4, 5], [2, 0, 4, 5], [0, 3, 0, 5]])
    got = agrees(registry.transform(lambda x: x.cumprod(1)).grad, x, x * 0 + 1, place=place)
    assert got.tolist() == [[76, 50, 36, 24], [1, 50, 0, 0], [4, 0, 0, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("ufunc", [np.add, np.minimum, np.logaddexp], ids=lambda k: k.__name__)
def test_gradients(ufunc):
    assert_gradient(lambda x: ufunc.accumulate(x, 1), sample((2, 11), "f8"))


@pytest.mark.slow
def test_ties_share_the_gradient_of_a_running_maximum():
    op = registry.transform(lambda x: np.maximum.accumulate(x))
    assert op.grad(np.array([1.0, 0, 1, 2]), np.ones(4)).tolist() == [2.5, 0, 0.5, 1]


KNOTS = np.array([-2.0, -1, -1, 0.5, 3])
POINTS = np.array([*KNOTS, *np.linspace(-4, 4, 40), np.nan, np.inf, -np.inf])


def searches(x, knots=KNOTS):
    return (
        np.interp(x, knots, knots**2, left=7),
        np.searchsorted(knots, x),
        np.searchsorted(knots, x, "right"),
        np.digitize(x, knots[::-1], right=True),
    )


@interpreted()
def test_searches_of_a_constant_table_and_of_an_argument():
    agrees(lambda x: searches(x), POINTS)
    agrees(searches, POINTS, KNOTS)
    agrees(lambda x: np.interp(x, [10, 200, 350], [1, 2, 4], period=360), POINTS * 200)


@pytest.mark.slow
def test_a_search_and_a_median_in_kernels(place):
    agrees(
        lambda x, knots: np.searchsorted(knots, x) + np.median(knots), POINTS, KNOTS, place=place
    )


@pytest.mark.slow
def test_the_gradient_of_interp_for_the_points_and_the_table():
    knots, x = np.unique(KNOTS), np.linspace(-3.1, 3.9, 12)
    assert_gradient(lambda x, xp, fp: np.interp(x, xp, fp), x, knots, np.sin(knots))
    assert_gradient(lambda x: np.interp(x, knots, knots**2), x)


@pytest.mark.slow
def test_the_gradient_of_a_quantile():
    assert_gradient(lambda x: np.quantile(x, 0.4, 0), sample((8, 2), "f8"))
