"""NumPy's idioms give NumPy's answers. Most traces are interpreted, and a few run as kernels."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import scipy.interpolate
import scipy.ndimage
import scipy.special
import scipy.stats
from numpy.lib.stride_tricks import as_strided
from support import idiom_helpers as helpers
from support import random_idioms
from support.arrays import sample
from support.idioms import agrees, assert_agree
from support.interpreter import interpreted

import registry

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
IDIOMS = {}
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Record:
    value: object
    unit: str


def idiom(function):
    IDIOMS[function.__name__] = function
    return function


@idiom
def conversions(x):
    made = np.asarray(x), np.asanyarray(x, float), np.atleast_1d(x), np.array(x, ndmin=3)
    return *made, np.array([x, 2 * x]), np.float32(x), np.ascontiguousarray(x[0, 0])


@idiom
def asarray_shares_and_array_copies(x):
    x = x + 1
    same, copied, other = np.asarray(x), np.array(x), np.asarray(x, "f2")
    same *= 2
    copied -= 1
    return x, copied, other


@idiom
def views_see_each_write(x):
    x = x.copy()
    row, columns, flat = x[1], x.T[::2], x.flat[:3]
    row += 1
    np.negative(columns, out=columns)
    helpers.clip_in_place(x[2:])
    x.flat[::5] = 7
    return x, row, columns, flat


@idiom
def masks(x):
    y = np.empty_like(x)
    low = x < 0
    y[low] = np.exp(x[low])
    y[~low] = np.sqrt(x[~low])
    y[np.isnan(y)] = -1
    y[y > 1] *= 2
    y[np.where(x > 3)] = 9
    return y


@idiom
def masks_of_rows_columns_and_masks(x):
    y, rows = x.copy(), x[:, 0] > 0
    y[rows] = x[rows] - x[rows].max(-1, keepdims=True)
    y[:, x[0] < 0] = 0
    part = y[y < 0]
    part[part < -1] = -1
    y[y < 0] = part
    return y


@idiom
def reductions_of_a_selection(x):
    kept = x[np.isfinite(x)]
    return kept.sum(), kept.mean(), kept.std(), kept.max(), kept.size, np.median(kept)


@idiom
def a_whole_array_assigned_by_a_mask(x):
    y, mask = np.zeros_like(x), np.arange(x.size).reshape(x.shape) % 2 + 0 * np.isnan(x) > 0
    y[mask] = x.ravel()[: x.size // 2]
    np.place(y, x > 1, [1, 2, 3])
    return y


@idiom
def out_and_where(x):
    y = np.divide(1, x, out=np.zeros(x.shape), where=x != 0)
    np.add(y, x, y)
    total = np.sum(x, 0, out=np.empty(x.shape[1], x.dtype))
    np.copyto(y, 5, where=x > 2)
    np.putmask(y, x < -2, x)
    whole = np.multiply(np.isnan(x), 2.5, out=np.ones(x.shape, "i2"), casting="unsafe")
    return y, total, whole, np.where(x > 0, np.sqrt(x, where=x > 0, out=None), 0)


@idiom
def piecewise(x):
    return np.piecewise(x, [x < -1, x > 1, x > 2], [np.negative, lambda t: t * t, 7, -1])


@idiom
def constructors(x):
    made = np.full_like(x, 2.5, dtype=int), np.ones_like(x, shape=(2,)), np.full(x.shape, x[0, 0])
    return *made, np.zeros(len(x), x.dtype), np.linspace(0, np.nanmax(x[0]), 4), np.r_[0, x[0]]


@idiom
def a_constant_that_is_written_to(x):
    weights = np.array([1.0, 2.0, 3.0])
    before = x[0, :3] * weights
    weights *= 2
    weights[1:][0] = x[0, 0]
    return before, weights


@idiom
def a_constant_that_changes_between_its_uses(x):
    weights = np.array([1.0] * 6)
    before = x * weights
    weights *= 2
    return before + x * weights


@idiom
def assignment_by_indices(x):
    y, order = x.copy(), np.argmin(np.nan_to_num(x), 1)
    y[np.arange(len(y)), order] = np.arange(len(y))
    y[:, [2, 0, 2]] = x[:, :3]
    y[order % 2] = 0.5
    counts = np.zeros(6, "i8")
    np.add.at(counts, order, -(2**50) - 1)
    return y, counts, np.bincount(order, minlength=6), np.bincount(order, order / 3, 7)


@idiom
def channels(x):
    mix = np.array([[0.5, 0, 1], [2, 1, 0], [0, 0.25, 1]])
    rgb = np.stack([x, x * x, x[::-1]], -1) @ mix
    rgb[..., 1] += 16
    rgb = np.sqrt(abs(rgb) / [1, 2, 4])
    flat, planes = rgb.reshape(-1, 3), np.moveaxis(rgb, -1, 0)
    mixed = (mix @ rgb[..., None])[..., 0], np.einsum("ij,j...->i...", mix[:2], planes)
    return *mixed, flat[:, ::-2] + 1, flat.max(), rgb.sum((0, 2)), rgb.ravel(), planes[2] - 1


@idiom
def in_helpers(x):
    return helpers.safe_log(x), helpers.Curve(x, 4.0)(1), list(map(helpers.safe_log, [x, -x]))


@idiom
def checks_of_types_and_shapes(x):
    if not isinstance(x, np.ndarray) or x.ndim != 2 or x.shape[-1] != 6:
        raise ValueError
    if not np.issubdtype(x.dtype, np.floating):
        x = x.astype(np.float64)
    return x / np.finfo(x.dtype).eps if x.flags.writeable and not np.isscalar(x) else None


@idiom
def branches_on_the_data(x):
    if np.isnan(x).any():
        x = np.nan_to_num(x, posinf=9, neginf=-9)
    x, top = x * 1.0, float(abs(x).max())
    if top > 100:
        return x / top
    return x - min(top, 3.0) if all(x[0] > -50) else -x


@idiom
def errors_that_the_function_catches(x):
    try:
        x = helpers.checked(x)
    except ValueError:
        x = abs(x)
    try:
        root = math.sqrt(np.nanmin(x) - 0.5)
    except ValueError:
        root = -1.0
    try:
        with np.errstate(all="ignore"):
            root += helpers.TABLE[(2 * x[0]).astype(int)].sum()
    except IndexError:
        root += helpers.TABLE[(x[0] > 1) * 2].sum()
    try:
        return x * float(x)
    except TypeError:
        return x * root


@idiom
def containers(x):
    return {"a": x + 1, "b": Pair(x.min(0), [x * 2, None]), "c": Record(-x, "m")}


@idiom
def builtins_over_an_axis(x):
    return sum(x), max(x[0]), min(x[:, 1]), any(x[0] > 9), np.round(x, 1), divmod(x, 2)[0]


@idiom
def functions_written_in_numpy(x):
    x = np.nan_to_num(x, posinf=9, neginf=-9)
    a, b = x[0], x[1]
    return (
        *(np.gradient(a), np.unwrap(a), np.trapezoid(a, b), np.cross(a[:3], b[:3]), np.ediff1d(a)),
        *(np.kron(a, b), *np.meshgrid(a, b), np.diag(a), np.block([[x, x]]), np.isin(a, [0, 1])),
        *(np.insert(a, 1, 5), np.delete(a, 2), np.einsum(x, [0, 1], a, [1]), np.cov(x)),
        *(np.polynomial.Polynomial([1, 2, 3])(x), np.unravel_index(x.argmax(), x.shape)),
        *(np.logaddexp.reduce(x * 1.0), np.apply_along_axis(np.sum, 0, x)),
    )


@idiom
def histograms(x):
    x = np.nan_to_num(x, posinf=9, neginf=-9)
    even = np.histogram(x, 5), np.histogram(x, 4, (-2, 2), density=True)
    return *even, np.histogram(x, [-1, 0, 3], weights=x), np.histogram(0 * x, 3)


@idiom
def order_statistics(x):
    finite = np.where(np.isinf(x), 0, x)
    medians = np.median(x, 1), np.nanmedian(finite), np.median(x[:3], (0,), keepdims=True)
    points = np.percentile(finite, [0, 30, 100], 1), np.nanquantile(finite, 0.8, 0)
    return *medians, *points, np.sort(x), np.sort(x[:, 1:], 0), np.sort(x[:2], None)


@idiom
def correlations(x):
    a, modes = np.nan_to_num(x[0], posinf=9, neginf=-9), ("full", "same", "valid")
    pairs = (a, [1, 2]), (a, a[:3]), (a[:4], a), (a[:2], np.arange(5.0))
    return [f(*pair, mode) for f in (np.convolve, np.correlate) for pair in pairs for mode in modes]


@idiom
def filters(x):
    x, image = np.nan_to_num(x * 1.0, posinf=9, neginf=-9), scipy.ndimage
    modes = "reflect", "constant", "nearest", "mirror", "wrap"
    return (
        *(image.convolve(x, [[1, 0], [2, 3], [0, -1]], mode=k, cval=2) for k in modes),
        *(image.gaussian_filter(x, 1.5), image.sobel(x), image.uniform_filter(x, (2, 3))),
        *(image.maximum_filter(x, 3, origin=1), image.grey_erosion(x, footprint=np.eye(2))),
        *(image.laplace((x > 0).astype("u1")), image.correlate1d(x, x[0, :4], origin=-1)),
    )


@idiom
def strides(x):
    x = x.copy()
    windows = as_strided(x, (2, 2, 3), (2 * x.strides[0], x.itemsize, 2 * x.itemsize))
    return windows.sum(0), np.may_share_memory(x, x[1:]), np.may_share_memory(x, x + 1), x.nbytes


@idiom
def splines(x):
    knots, make = np.linspace(-3, 3, 20), scipy.interpolate
    x, values = np.where(np.isinf(x), 0, x) / 4, np.sin(knots)
    return (
        make.CubicSpline(knots, values)(x, 1),
        make.PchipInterpolator(knots[8:13], values[8:13], extrapolate=False)(x),
        make.splev(x, make.splrep(knots, values), ext=3),
        make.make_interp_spline(knots, values, 2)(x),
    )


@idiom
def scipys_python_code(x):
    x = np.nan_to_num(x * 1.0, posinf=9, neginf=-9)
    return scipy.stats.zscore(x), scipy.stats.norm.cdf(x, 1, 2)


def data(dtype, special):
    x = sample((4, 6), "f8", 3, special and dtype != "i4")
    x[0] = [1, -2, 0.5, 3, 0, -1]
    return x.astype(dtype)


@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.parametrize(
    ("dtype", "special"),
    [("f8", True), *(pytest.param(k, False, marks=pytest.mark.slow) for k in ("f4", "i4"))],
)
def test_an_idiom(name, dtype, special):
    function, x = IDIOMS[name], data(dtype, special)
    expected = function(x.copy())
    with interpreted():
        assert_agree(registry.transform(function)(x), expected)


@pytest.mark.slow(but=["masks-cpu", "cpu-masks"])
@pytest.mark.parametrize("name", ["masks", "assignment_by_indices"])
def test_an_idiom_in_kernels(name, place):
    agrees(IDIOMS[name], data("f8", True), place=place)


@pytest.mark.slow
def test_channels_in_kernels():
    agrees(lambda x: IDIOMS["channels"](x)[::2], data("f8", True))


def test_random_functions_that_alias_and_write():
    assert sum(map(random_idioms.check, range(100))) >= 90


def _one_channel_of_a_stack(x):
    return np.stack([x[:, 0], -x[:, 1], 2 * x[:, 2]], -1)[:, 1:2] * x


def _empty_assignment(x):
    total = x.sum().reshape(1)
    total[1:] = np.sin(total[1:])
    return np.where(x > 0, total, -x)


@pytest.mark.parametrize("function", [_one_channel_of_a_stack, _empty_assignment])
def test_a_lone_channel_is_broadcast(function):
    x = np.random.default_rng(0).standard_normal((5, 3))
    with interpreted():
        np.testing.assert_allclose(registry.transform(function)(x), function(x))
