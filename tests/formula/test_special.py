"""The functions of scipy.special: their error, their edges, their dtypes and their gradients."""

from functools import cache

import mpmath as mp
import numpy as np
import pytest
import scipy.special
from support import special_accuracy as accuracy
from support.arrays import assert_close, sample

import registry
from registry import RegistryError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMMON = ("erfc", "ndtri", "logit", "gammaln", "digamma", "i0e")
_OTHERS = [name for name in accuracy.FUNCTIONS if name not in COMMON]
_UNARY = [name for name in _OTHERS if getattr(scipy.special, name).nin == 1]
GROUPS = {
    "common": COMMON,
    **{f"unary {k}": tuple(_UNARY[k::3]) for k in range(3)},
    "binary": tuple(name for name in _OTHERS if name not in _UNARY),
}
EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 7, -2.5, np.inf, -np.inf, np.nan]
#: SciPy gives these no limit at infinity, or an arbitrary one.
FINITE_ONLY = "beta betaln pseudo_huber kl_div sindg cosdg tandg cotdg inv_boxcox1p".split()
op_of = cache(accuracy.formula)


@cache
def measured(name, dtype):
    args = accuracy.arguments(name, dtype, 24 if name[:2] in ("k0", "k1") else 60)
    return args, accuracy.exact_values(name, args)


@pytest.mark.slow(but=[f"{isa}-common-float64" for isa in ("avx2", "avx512")])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("group", GROUPS)
def test_error_bounds_and_edges(find, group, dtype):
    kernel = find(op_of(*GROUPS[group]), dtype)
    for k, name in enumerate(GROUPS[group]):
        args, exact = measured(name, dtype)
        worst = accuracy.errors(name, args, kernel(*args)[k], exact).max()
        assert worst <= accuracy.FUNCTIONS[name].bound, name

        edges = np.array(EDGES[:-3] if name in FINITE_ONLY else EDGES, dtype)
        args = [grid.ravel() for grid in np.meshgrid(*[edges] * len(args))]
        got, expected = kernel(*args)[k], getattr(scipy.special, name)(*args)
        if name == "beta":  # the sign of SciPy's infinities depends on the order of the arguments
            expected[np.isinf(expected)] = np.inf
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(got, expected, rtol=64 * np.finfo(dtype).eps, err_msg=name)


@pytest.mark.slow(but=["common"])
@pytest.mark.parametrize("group", GROUPS)
def test_gradients(group):
    names = GROUPS[group]
    for k, name in enumerate(names):
        own, rng = accuracy.FUNCTIONS[name], np.random.default_rng(k)
        args = [rng.uniform(low, high, 6) for low, high, *_ in own.spans]
        # The others' slopes may be NaN here, but count for nothing beside a dout of 0.
        douts = [np.full(6, 2.0 * (each == name)) for each in names]
        if name not in ("exp10", "cosm1", "ndtr"):
            got = op_of(*names).grad(*args, *douts)
        else:
            got = op_of(name).grad(*args, douts[k])
        for axis, slopes in enumerate(got if args[1:] else [got]):
            orders = [int(each == axis) for each in range(len(args))]
            with mp.workdps(30):
                step, points = mp.mpf(2) ** -30, zip(*map(np.ndarray.tolist, args), strict=True)
                exact = [2 * float(mp.diff(own.exact, each, orders, h=step)) for each in points]
            np.testing.assert_allclose(slopes, exact, rtol=1e-11, atol=1e-30, err_msg=name)


@pytest.mark.slow
def test_whole_results_come_out_whole():
    n = np.arange(1.0, 17)
    factorial, logarithm = op_of("gamma", "gammaln")(n)
    np.testing.assert_array_equal(factorial, np.cumprod([1, *n[:-1]]))
    assert logarithm[:2].tolist() == [0, 0]


@pytest.mark.slow
def test_dtypes_are_scipys_and_halves_keep_theirs():
    op = registry.transform(lambda x, k: (scipy.special.xlogy(k, x), scipy.special.erfc(k)))
    x, counts = abs(sample(40)), np.arange(40, dtype=np.int16) % 5
    for got, expected in zip(op(x, counts), op.__wrapped__(x, counts), strict=True):
        assert got.dtype == expected.dtype
        assert_close(got, expected)
    half = x.astype(np.float16)
    assert op(half, half)[1].dtype == np.float16
    assert_close(op(half, half)[1], scipy.special.erfc(half.astype("f8")))
    assert_close(registry.transform(lambda x: np.i0(x))(x), np.i0(x.astype("f8")))


def test_a_function_with_no_rule_is_refused_with_the_list():
    with pytest.raises(RegistryError, match=r"airy cannot be traced.* gammaln"):
        registry.transform(lambda x: scipy.special.airy(x))(sample(3))
