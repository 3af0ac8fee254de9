"""Where a value's type decides the answer, a formula gives NumPy's or refuses."""

import collections.abc
import copy
import numbers
import operator

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from support.arrays import assert_same
from support.errors import refused

import registry
from registry import ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def check(run, formula, *args, **scalars):
    got, expected = run(registry.transform(formula))(*args, **scalars), formula(*args, **scalars)
    for one, other in zip(got, expected, strict=True):
        assert_same(one, other)


def every_finite(dtype):
    with np.errstate(invalid="ignore"):
        values = np.arange(2**16, dtype="u2").view(dtype)
        return values[np.isfinite(values)]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_half_is_compared_with_a_number_that_is_a_half_too(dtype, find):
    def formula(x, y, *, k):
        sides = [(x, 0.1), (2049, x), (x, k), (x, 1 - k), (x, y)]
        return tuple(compare(a, b) for a, b in sides for compare in COMPARISONS[::2])

    x = every_finite(dtype)
    for number in 0.1, 257, 1e5, 1 + 2**-11 + 2**-30:  # float32 would round the last to a tie
        check(lambda op: find(op, dtype), formula, x, number, k=number)


def test_a_step_sees_halves_as_numpy_rounds_them(find):
    def formula(x, y):
        t = x * 3 + y
        u = x.copy()
        u *= 0.7
        return (
            *(t > 0.4, x - 0.1 == 0, np.maximum(x, 0.1) == 0.1, x * x == y, np.isinf(x * x)),
            *(np.floor(x / 0.1), x % 0.1, x // 0.3, np.sign(t - 1), np.round(x, 1), np.rint(u)),
            *((np.clip(t, -99, 99) * 10).astype("i4"), np.where(x - 0.1, x, y), np.isclose(x, 0.1)),
            *(np.where(t > 0.1, t - 0.1, 0) >= 0, ops.add(x, y) > 1, (x * y).astype("f4") > 0.3),
        )

    x = every_finite(np.float16)
    check(lambda op: find(op, "f2"), formula, x, np.random.default_rng(0).permutation(x))


def test_elsewhere_a_half_keeps_the_range_of_float32():
    op = registry.transform(lambda x: np.where(x > 0, x * x * 1e5 / 1e5 / x, 0))
    assert op(np.float16([400])) == 400


@pytest.mark.parametrize("signed", ["i1", "i4", "i8"])
def test_uint64_is_compared_with_signed_integers_exactly(signed, find):
    def formula(a, b):
        a, b = a.astype("u8"), b.astype(signed)
        pairs = [(a, b), (b, a), (b, np.uint64(2**53 + 1)), (a, np.int64(-1))]
        return tuple(compare(*pair) for pair in pairs for compare in COMPARISONS)

    values = np.array([0, 1, -1, 2**53, 2**53 + 1, 2**63 - 1, 2**63 - 2, -(2**63)], "i8")
    check(lambda op: find(op, "i8"), formula, *np.meshgrid(values, values))


def test_dtypes_that_a_ufunc_chooses():
    def formula(x, y):
        return scipy.special.expit(x) > 0.9999999999, np.equal(x, y, dtype=bool)

    check(lambda op: op, formula, np.int8([20, 30, 1]), np.int8([20, 3, 2]))


def attempt(function, value):
    try:
        function(value)
    except TypeError:
        return False
    return True


def matches_float(value):
    match value:
        case float():
            return True
    return False


QUESTIONS = [
    *(lambda v, k=k: isinstance(v, k) for k in (np.ndarray, float, int, np.generic, list)),
    *(lambda v, k=k: isinstance(v, k) for k in (numbers.Number, collections.abc.Iterable)),
    *(lambda v, k=k: hasattr(v, k) for k in "shape dtype astype sum real is_integer".split()),
    *(lambda v, k=k: hasattr(v, k) for k in "__len__ __array__ __iter__ index node mask".split()),
    np.isscalar,
    matches_float,
    lambda v: type(v) is np.ndarray,
    lambda v: type(v) in (int, float),
    lambda v: isinstance(v.__class__, type) and type(v).__name__ == "float64",
    lambda v: getattr(v, "units", None) is None,
]


def test_questions_about_types_get_numpys_answers():
    def formula(x, y, *, k):
        values = [x, x * k, y, k, 1 - k, np.sqrt(k)]
        answers = [sum(int(ask(v)) << n for n, ask in enumerate(QUESTIONS)) for v in values]
        return tuple(np.full_like(x, each, "i8") for each in answers)

    x = np.ones(2, "f4")
    for y, k in (x, 2.0), (3, 2), (1.5, 0.5):
        check(lambda op: op, formula, x, y, k=k)


@pytest.mark.parametrize(
    "question",
    [
        np.iterable,
        np.ndim,
        lambda v: attempt(len, v),
        lambda v: attempt(np.sum, v),
        lambda v: getattr(v, "ndim", 0) == 1,
        lambda v: getattr(v, "shape", ()),
        lambda v: isinstance(v.shape, tuple),
    ],
)
def test_a_question_about_shapes_gets_numpys_answer(question):
    check(lambda op: op, lambda x: x + 1 if question(x) else x, np.ones(2))


@pytest.mark.parametrize("function", [np.unique, ops.prelu])
def test_a_refusal_that_the_formula_catches_still_stands(function):
    op = registry.transform(lambda x: x + 1 if attempt(function, x) else x)
    refused(TypeError, "cannot be traced|not a transform", op, np.ones(2))


def test_what_numpy_refuses_too_may_be_caught():
    def formula(x, *, k):
        return (x + attempt(float, x) + attempt(len, k),)

    check(lambda op: op, formula, np.ones(2), k=2.0)
    check(lambda op: op, lambda x, k: x + attempt(float, k), np.ones(2), 2.0)


def test_a_numpy_scalar_is_never_taken_for_an_array():
    op, x = registry.transform(lambda x, y: x + y * np.isscalar(y)), np.ones(2, "f4")
    for _ in "cold", "warm":
        assert_same(op(x, x), x)
        assert_same(op(x, x[0, ...]), x)
        assert_same(op(x, 2.0), 3 * x)
        for call in (op, x, x[0]), (op, 1.0, 2.0), (op.grad, x, x[0], x):
            refused(TypeError, "in this call it is a scalar", *call)
    derived = registry.transform(lambda x: x * np.isscalar(x + 1))
    refused(TypeError, "in this call it is a scalar", derived, x[0, ...])


def test_views_and_copies_inside_a_formula():
    def formula(x):
        y = x + 1
        others = np.real(y), y.astype(y.dtype, copy=False), y.astype(y.dtype), copy.copy(y)
        y *= 2
        return others

    check(lambda op: op, formula, np.ones(2, "f4"))


def test_a_built_ins_plain_function_can_be_traced():
    x = np.float32([-1, 0, 2])
    assert_same(registry.transform(ops.swish)(x), ops.swish(x))
