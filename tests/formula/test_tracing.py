"""A formula is its own reference: traced and compiled, it gives what NumPy gives."""

import functools
import math

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import assert_close, assert_same, sample, widened
from support.cuda import on_device
from support.ufuncs import EXACT, TYPES, defined, every_exact_ufunc

import registry
from registry import RegistryError, ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(formula, *args, run=None, **scalars):
    expected = formula(*args, **scalars)
    got = (run or (lambda op: op))(registry.transform(formula))(*args, **scalars)
    pairs = zip(got, expected, strict=True) if isinstance(expected, tuple) else [(got, expected)]
    for one, other in pairs:
        assert_same(one, other)


@pytest.mark.slow(but=["best-f4", "best-i1", "baseline-i8", "cuda-f4"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u1", "i4", "i8", "?"])
@pytest.mark.parametrize(
    "target", ["baseline", "best", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_exact_ufuncs(dtype, target, request):
    x, y = sample(2000, dtype, 1, special=True), sample(2000, dtype, 2, special=True)
    ufuncs = [ufunc for name in EXACT if defined(ufunc := getattr(np, name), x)]
    if target == "cuda":
        request.getfixturevalue("cuda")
    run = {
        "baseline": lambda op: registry.lookup(op, dtype=dtype, isa="baseline"),
        "cuda": on_device,
    }.get(target)
    for start in range(0, len(ufuncs), 16):
        check(every_exact_ufunc(ufuncs[start : start + 16]), x, y, run=run)


@pytest.mark.parametrize("middle", TYPES)
def test_astype_through_every_type(middle):
    def formula(whole, real):
        signed = [whole.astype(middle).astype(to) for to in TYPES if "f" not in middle or "f" in to]
        return (*signed, *(real.astype(middle).astype(to) for to in TYPES))

    check(formula, sample(500, "i8", special=True), abs(sample(500, "f8")) * 9)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: np.where(x > y, 1.0, 0),
        lambda x, y: np.where(x, y > 0, y < 1),
        lambda x, y: np.select([x < 0, x < 2], [y, 2], default=-1),
        lambda x, y: (np.clip(x, y, 2), x.clip(max=1), np.clip(x, min=-1)),
        lambda x, y: (np.round(x), x.round(1), np.around(y, -1), np.fix(x)),
        lambda x, y: (np.nan_to_num(x), np.nan_to_num(y, nan=1, posinf=2, neginf=3)),
        lambda x, y: (np.isposinf(x), np.isneginf(x), np.isclose(x, y, atol=1)),
        lambda x, y: (np.zeros_like(x), np.ones_like(x, dtype=int), np.full_like(y, 2.5), x),
        lambda x, y: (x * np.float64(2), x * np.array(3, "f4"), x * x.dtype.type(0.1)),
        lambda x, y: (x**2, x**0.5, x**-1, x**1, np.add(x, y, dtype="f8")),
        lambda x, y: np.polyval([2.0, -1.0, 0.5], x),
        lambda x, y: (x * -0.0, x * 0.0, x + 1e300, np.maximum(x, np.nan), x * 1e-42),
    ],
)
def test_functions(formula):
    check(formula, sample(300, special=True), sample(300, seed=1, special=True))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: np.logaddexp(x, y),
        lambda x, y: np.logaddexp2(x, y),
        lambda x, y: np.sinc(x),
        lambda x, y: np.rad2deg(x) + np.radians(y) * 0,
        lambda x, y: x**3 / y**4 * x**-2,
        lambda x, y: np.float_power(abs(x), y),
        lambda x, y: scipy.special.erf(x) * scipy.special.expit(y),
    ],
)
def test_inexact_functions(formula):
    x, y = sample(300, special=True), sample(300, seed=1, special=True)
    got = registry.transform(formula)(x, y)
    assert got.dtype == formula(x, y).dtype
    assert_close(got, formula(widened(x), widened(y)), scale=1)


def test_augmented_assignment_acts_on_aliases_but_never_on_the_callers_array():
    def formula(x):
        y = alias = x * 2
        y += np.float64(1)
        x *= 3
        return alias - x

    x = np.arange(9, dtype="f4")
    assert_same(registry.transform(formula)(x), formula(x.copy()))
    assert x.tolist() == list(range(9))


def test_integer_hash():
    def mix(x):
        h = x.astype(np.uint32)
        h = (h ^ (h >> 16)) * 0x85EBCA6B
        return (h % 1000).astype(np.int32), h.astype("f4"), h // 7 > 2**28

    check(mix, sample(999, "int32", special=True))


@pytest.mark.parametrize("number", [-1, 0, 255, 256, 2**70])
def test_comparison_with_an_int_outside_the_dtype(number):
    x = sample(99, "uint8", special=True)
    check(lambda x, *, k: (x < k, k <= x, x == k, x != 300, x > -1), x, k=number)


def test_scalars_are_given_at_run_time():
    @registry.transform
    def blend(x, y, *, weight=0.5, gain=2):
        return np.where(weight > 0.6, x, (1 - weight) * x + weight**2 * y * np.sqrt(gain))

    x, y, symbols = sample(50), sample(50, seed=1), set()
    for scalars in ({}, {"weight": 0.25}, {"weight": 0.75, "gain": 9}, {"weight": 0.1, "gain": 3}):
        assert_same(blend(x, y, **scalars), blend.__wrapped__(x, y, **scalars))
        symbols.add(registry.lookup(blend).bind(x, y, **scalars).symbol)
    assert len(symbols) == 1
    assert_same(blend(x, y, weight=np.float32(0.25)), blend(y=y, x=x, weight=np.array(0.25)))


def test_python_numbers_keep_numpys_weak_types():
    x = sample(50, "int8")
    for k in (3, 2.5):
        check(lambda x, k: x * (k + 1) - k, x, k)
    op = registry.transform(lambda x, *, k=1: x + k)
    op(x)
    with pytest.raises(OverflowError, match="300") as caught:
        op(x, k=300)
    assert isinstance(caught.value, RegistryError)


def test_options_choose_a_branch():
    def formula(x, *, flip=False, how="double"):
        y = x * 2 if how == "double" else x / 2
        return -y if flip else y

    op, x = registry.transform(formula), sample(20)
    for options in [{}, {"flip": True}, {"how": "half"}, {"flip": True, "how": "half"}] * 2:
        assert_same(op(x, **options), formula(x, **options))


def test_transforms_nest():
    inner = registry.transform(lambda x, *, k=1.0: ops.leaky_relu(x, slope=k) + 1)
    outer = registry.transform(
        lambda x, *, k=1.0: ops.cast(inner(ops.clip(x, max=2), k=k / 2), "f8")
    )
    x = sample(40)
    assert_same(outer(x, k=0.5), (np.where(x > 0, np.minimum(x, 2), x / 4) + 1).astype("f8"))


def test_an_array_in_the_closure_is_read_at_each_call():
    mean = np.float32([1, 2, 3])
    op, x = registry.transform(lambda x: (x - mean) * [1, 2, 4]), sample((10, 3), "uint8")
    for _ in range(2):
        assert_same(op(x), (x - mean) * [1, 2, 4])
        mean += 1


def test_partial_functions_and_unused_inputs():
    op = registry.transform(functools.partial(lambda x, y, *, k: x * k, k=3))
    assert_same(op(np.ones(2), np.ones((3, 1))), np.full((3, 2), 3.0))


def branching(x):
    return x if x > 0 else -x


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (branching, r"(?s)`if`.*np\.where.*return x if x > 0"),
        (lambda x: x[x < 0], r"np\.where\(mask"),
        (lambda x: max(x, 0), "np.maximum"),
        (lambda x: math.exp(x), "np.exp, not math.exp"),
        (lambda x: x / np.unique(x), "np.unique"),
        (lambda x: np.hypot.accumulate(x), "np.hypot.accumulate"),
        (lambda x: scipy.special.airy(x), "airy"),
        (lambda x: x.astype(complex), "complex128"),
        (lambda x: x & 1, "bitwise_and is not defined for float32"),
        (lambda x: ops.prelu(x, 0.1), "outside the formula"),
        (lambda x: None, "returns nothing"),
        (lambda x: functools.reduce(lambda y, k: y + k, range(10**6), x), "more than 5000"),
    ],
)
def test_untraceable_formulas_say_what_to_write(formula, message):
    x, out = sample(5), np.full(5, 7, "f4")
    with pytest.raises(TypeError, match=message) as caught:
        registry.transform(formula)(x, out=out)
    assert isinstance(caught.value, RegistryError)
    assert (out == 7).all()


_leaves = st.sampled_from([lambda v: v[0], lambda v: v[1], lambda v: v[2]])


def _grow(children):
    binary = [
        np.add,
        np.multiply,
        np.maximum,
        np.less,
        np.not_equal,
        np.floor_divide,
        np.logical_xor,
    ]
    return st.one_of(
        st.builds(
            lambda f, a, b: lambda v: f(a(v), b(v)), st.sampled_from(binary), children, children
        ),
        st.builds(lambda a, k: lambda v: abs(a(v) * k), children, st.sampled_from([3, 0.5, True])),
        st.builds(
            lambda a, b, c: lambda v: np.where(a(v), b(v), c(v)), children, children, children
        ),
    )


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(st.recursive(_leaves, _grow, max_leaves=10), min_size=1, max_size=3),
    st.tuples(*[st.sampled_from(["f4", "f8", "i1", "u1", "i4", "i8", "?"])] * 3),
)
def test_random_formulas(trees, dtypes):
    args = [sample(257, dtype, seed, special=True) for seed, dtype in enumerate(dtypes)]
    check(lambda a, b, c: tuple(tree((a, b, c)) for tree in trees), *args)


@pytest.mark.parametrize("shaped", [False, True])
def test_a_scalar_exponent_of_a_half_is_a_square_root(shaped):
    def formula(x, y, *, by=1.0):
        return (x[::-1] if shaped else x) ** y * (by + 1)

    op, x = registry.transform(formula), np.float32([-np.inf, -0.0, 4])
    for y in [np.float32(0.5), np.full(3, 0.5, "f4"), np.array(0.5, "f4"), np.float32(3)] * 3:
        got, expected = op(x, y), formula(x, y)
        assert_same(got, expected)
        assert_same(np.signbit(got) & (got == 0), np.signbit(expected) & (expected == 0))
