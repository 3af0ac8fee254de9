"""Functions that were not written for us: their options and containers, errors and refusals."""

import functools
import math
import threading
import warnings

import numpy as np
import pytest
import scipy.interpolate
import scipy.ndimage
import scipy.special
import scipy.stats
from support import idiom_helpers as helpers
from support.arrays import sample
from support.idioms import agrees, assert_agree
from support.interpreter import interpreted

import registry
from registry import RegistryError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def airmass(zenith, model="plane", degrees=True, dtype=None, *, limit=90):
    angle = np.radians(zenith) if degrees is True else zenith
    made = 1 / np.cos(angle) if model.lower() == "plane" else 1 / (np.cos(angle) + 0.025)
    made = np.where(zenith > limit, np.nan, made)
    return made if dtype is None else {"mass": made.astype(dtype)}


def test_options_by_position_keep_a_formula_elementwise():
    op, x = registry.transform(airmass), np.linspace(0, 100, 9)
    for options in [(), ("Rozenberg",), ("plane", False, np.float32)] * 2:
        assert_agree(op(x, *options), airmass(x, *options))
    assert "plain" in registry.lookup(op, dtype="f8").symbol


@pytest.mark.slow
def test_options_and_containers_reach_lazy_arrays():
    dask, xarray = pytest.importorskip("dask.array"), pytest.importorskip("xarray")
    op, x = registry.transform(airmass), np.linspace(0, 100, 9)
    for lazy in dask.from_array(x, 4), xarray.DataArray(x):
        assert_agree(np.asarray(op(lazy)), airmass(x))
        mass = op(lazy, "plane", False, np.float32)["mass"]
        assert type(mass) is type(lazy)
        assert_agree(np.asarray(mass), airmass(x, "plane", False, np.float32)["mass"])


@pytest.mark.slow
def test_the_gradient_passes_options_by():
    op, x = registry.transform(airmass), np.linspace(0, 1, 9)
    dx, *others = op.grad(x, "plane", False, np.ones(9))
    assert others == [None, None]
    assert_agree(dx, np.sin(x) / np.cos(x) ** 2)


def test_math_and_scipy_on_numbers_follow_each_call():
    def profile(r, n, *, tilt=0.3):
        scale = scipy.special.gammaincinv(2 * n, 0.5) * math.cos(tilt)
        return np.exp(-scale * r ** (1 / n)) if n > 1 else r * max(n, 0.75)

    op, r = registry.transform(profile), np.linspace(0, 3, 5)
    with interpreted():
        for n, tilt in (4.0, 0.3), (2.5, 1.0), (0.5, 0.0), (1.0, 2.0):
            assert_agree(op(r, n, tilt=tilt), profile(r, n, tilt=tilt))


def test_arrays_by_keyword_and_in_containers():
    def power(*, signal=None, module=None):
        return module["gain"] * signal + sum(module["terms"])

    x = sample(5)
    with interpreted():
        agrees(power, signal=x, module={"gain": 2.0, "terms": (x, 2 * x)})


def strict_root(x):
    if np.any([x.max() > 100, x.min() < -100]):
        warnings.warn("large input", UserWarning, stacklevel=2)
    return np.sqrt(helpers.checked(x))


@pytest.mark.slow(but=["cpu"])
def test_each_call_raises_or_warns_as_its_data_deserves(place):
    op, out = registry.transform(strict_root), registry.asarray(np.zeros(2), place=place)
    for _ in range(3):
        for values, outcome in ([4.0, 9], warnings.catch_warnings), ([1.0, 400], pytest.warns):
            with outcome():
                op(registry.asarray(np.array(values), place=place), out=out)
        with pytest.raises(ValueError, match=r"(?s)negative input.*idiom_helpers.py"):
            op(registry.asarray(np.array([4.0, -1]), place=place), out=out)
        assert np.asarray(out.to("cpu")).tolist() == [1, 20]


def unused_lookup(x):
    x[np.isnan(x) + len(x)]
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.nanargmax(x * np.nan),
        lambda x: np.average(x, weights=0 * x),
        lambda x: x[x > 99].max(),
        lambda x: x * int(x[0] * np.inf),
        lambda x: x * math.log(x.min()),
        lambda x: np.asarray_chkfinite(x / 0),
        lambda x: np.percentile(x, x[0] + 200),
        lambda x: np.choose(np.isnan(x) + 2, [x, x]),
        lambda x: np.digitize(x, x),
        unused_lookup,
    ],
)
def test_what_numpy_raises_for_some_data_is_raised(function):
    x = np.array([1.0, -2, 3])
    with pytest.raises(Exception, match=r"\w") as expected:
        function(x)
    kind = ValueError if expected.type is OverflowError else expected.type
    with interpreted(), pytest.raises(kind, match=r"test_existing_code\.py|index is out") as caught:
        registry.transform(function)(x)
    assert isinstance(caught.value, RegistryError)


def under_errstate(x):
    try:
        with np.errstate(divide="raise"):
            return 1 / x
    except FloatingPointError:
        return x


def under_a_filter(x):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        return np.log(x)


def hides_a_refusal(x):
    try:
        return np.unique(x)
    except Exception:
        return x


def repeats_an_index(x):
    x = x.copy()
    x[(x > 0).astype(int)] = x
    return x


def shuffles(x):
    order = np.zeros(len(x)) + np.arange(len(x))
    np.random.default_rng(0).shuffle(order)
    return x * order


def writes_outside(x):
    helpers.TABLE[0] = x.sum()
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (under_errstate, r"(?s)errstate.*np\.isfinite.*return 1 / x"),
        (under_a_filter, "warnings as errors"),
        (hides_a_refusal, r"(?s)np\.unique.*use a mask.*test_existing_code.py\", line"),
        (repeats_an_index, r"(?s)index repeats.*np\.add\.at.*astype\(int\)\] = x"),
        (writes_outside, r"(?s)from outside the formula.*helpers\.TABLE\[0\] ="),
        (lambda x: np.vectorize(abs)(x), "registry.vectorize"),
        (lambda x: np.sort(np.tile(x, 9)), "np.percentile"),
        (lambda x: np.bincount(np.isnan(x) + 5, minlength=3), "give a minlength"),
        (lambda x: x if x.sum() < 0 else x[0], r"(?s)depend on a test.*x\.sum\(\) < 0"),
    ],
)
def test_a_refusal_has_the_line_the_cause_and_what_to_write(function, message):
    with interpreted(), pytest.raises(TypeError, match=message) as caught:
        registry.transform(function)(np.array([1.0, -4, 2]))
    assert isinstance(caught.value, RegistryError)
    assert helpers.TABLE[0] == 10


def test_a_branch_that_cannot_be_traced_refuses_only_the_data_that_takes_it():
    def explains(x):
        if np.isnan(x).any():
            raise ValueError(np.unique(x))
        return x + 1

    op = registry.transform(explains)
    with interpreted():
        assert op(np.zeros(2)).tolist() == [1, 1]
        with pytest.raises(TypeError, match=r"np\.unique"):
            op(np.full(2, np.nan))


def test_tracing_changes_nothing_for_another_thread():
    before, seen = (dict(vars(np)), dict(vars(helpers)), helpers.safe_log.__code__), []

    def look():
        now = dict(vars(np)), dict(vars(helpers)), helpers.safe_log.__code__
        same = all(now[k][name] is own for k in (0, 1) for name, own in before[k].items())
        made = helpers.safe_log(np.zeros(2)), np.zeros(2), np.asarray([1.0])
        seen.append((same, now[2] is before[2], {type(each) for each in made}, np.geterr()))

    def formula(x, meanwhile):
        with np.errstate(all="ignore"):
            y = helpers.safe_log(x)
            meanwhile()
        return y

    def in_a_thread():
        (thread := threading.Thread(target=look)).start()
        thread.join()

    with interpreted():
        registry.transform(functools.partial(formula, meanwhile=in_a_thread))(np.ones(3))
    assert seen
    assert all(each == (True, True, {np.ndarray}, np.geterr()) for each in seen)
