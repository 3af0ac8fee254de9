"""Every traceable function's derivative, against mpmath and at the points where it has none."""

import inspect
import itertools
import math
from functools import cache

import mpmath
import numpy as np
import pytest
import scipy.special
from support.cuda import on_device

import registry
from registry import ops
from registry.formula.recorder.operands import FUNCTIONS
from registry.formula.rules import functions, ufuncs
from registry.formula.rules.ufunc_rules import RULES

mp = mpmath.mp.clone()
mp.prec = 1400  # the slope of tanh at 300 is 2**-864 of its value


def trunc(x):
    return mp.sign(x) * mp.floor(abs(x))


def nearest(x):
    return mp.floor(x + 0.5)


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def clamp(x, low, high):
    return min(max(x, low), high)


def tanh_gelu(x):
    return x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


def power(x, y):
    return x**y if x > 0 else mp.nan


#: By name: the function in mpmath, and for what is no ufunc of NumPy's, as a formula.
UNARY = {
    **{name: [getattr(mp, name)] for name in "sqrt exp expm1 log log10 log1p floor ceil".split()},
    **{name: [getattr(mp, name)] for name in "sin cos tan sinh cosh tanh sign".split()},
    **{f"arc{name}": [getattr(mp, f"a{name}")] for name in "sin cos tan sinh cosh tanh".split()},
    **{name: [lambda x: x] for name in "positive conjugate copy real nan_to_num".split()},
    **{name: [mp.radians] for name in ("deg2rad", "radians")},
    **{name: [mp.degrees] for name in ("rad2deg", "degrees")},
    **{name: [abs] for name in ("absolute", "fabs")},
    **{name: [trunc] for name in ("trunc", "fix")},
    **{name: [nearest] for name in ("rint", "round", "around")},
    "negative": [lambda x: -x],
    "square": [lambda x: x * x],
    "reciprocal": [lambda x: 1 / x],
    "cbrt": [lambda x: mp.sign(x) * mp.cbrt(abs(x))],
    "exp2": [lambda x: 2**x],
    "log2": [lambda x: mp.log(x, 2)],
    "sinc": [lambda x: mp.sincpi(x) if abs(x) < 20 else mp.nan],  # beyond, pi * x is too rough
    "modf": [lambda x: x - trunc(x), lambda x: np.modf(x)[0]],
    "ldexp": [lambda x: x / 8, lambda x: np.ldexp(x, -3)],
    "nextafter": [lambda x: x, lambda x: np.nextafter(x, np.inf)],
    "i0": [lambda x: mp.besseli(0, x) if abs(x) < 100 else mp.nan],
    "erf": [mp.erf, scipy.special.erf],
    "expit": [sigmoid, scipy.special.expit],
    "clip": [lambda x: clamp(x, -2, 1), lambda x: np.clip(x, -2, 1)],
    "polyval": [lambda x: 2 * x * x + 3 * x + 1, lambda x: np.polyval(np.int8([2, 3, 1]), x)],
    "where": [lambda x: mp.sqrt(x) if x > 0 else x, lambda x: np.where(x > 0, np.sqrt(x), x)],
    "select": [lambda x: mp.log(x) if x > 1 else 0, lambda x: np.select([x > 1], [np.log(x)])],
    "astype": [lambda x: x, lambda x: x.astype("f8").astype(x.dtype)],
    **{f"x ** {k}": [lambda x, k=k: x**k] * 2 for k in (0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5)},
    "2 ** x": [lambda x: 2**x] * 2,
    "logaddexp with 0": [lambda x: mp.log1p(mp.exp(x)), lambda x: np.logaddexp(x, 0)],
    "ops.swish": [lambda x: x * sigmoid(x), ops.swish],
    "ops.gelu": [lambda x: x * mp.ncdf(x), ops.gelu],
    "ops.gelu's tanh form": [tanh_gelu, lambda x: ops.gelu(x, approximate=True)],
    "ops.hard_swish": [lambda x: x * clamp(x / 6 + 0.5, 0, 1), ops.hard_swish],
}
BINARY = {
    "add": [lambda a, b: a + b],
    "subtract": [lambda a, b: a - b],
    "multiply": [lambda a, b: a * b],
    "divide": [lambda a, b: a / b],
    "power": [power],
    "float_power": [power, lambda a, b: np.float_power(a, b).astype(a.dtype)],
    "hypot": [mp.hypot],
    "arctan2": [mp.atan2],
    "copysign": [lambda a, b: abs(a) * (-1 if b < 0 else 1)],
    **{name: [min] for name in ("minimum", "fmin")},
    **{name: [max] for name in ("maximum", "fmax")},
    "logaddexp": [lambda a, b: max(a, b) + mp.log1p(mp.exp(-abs(a - b)))],
    "logaddexp2": [lambda a, b: max(a, b) + mp.log1p(2 ** -abs(a - b)) / mp.ln2],
    "fmod": [lambda a, b: a - b * trunc(a / b)],
    "remainder": [lambda a, b: a - b * mp.floor(a / b)],
    "divmod": [lambda a, b: a + (1 - b) * mp.floor(a / b), lambda a, b: np.add(*divmod(a, b))],
    "floor_divide": [lambda a, b: mp.floor(a / b)],
    "heaviside": [lambda a, b: b if a == 0 else int(a > 0)],
}
SIZES = {"f4": (1e-40, 1e-30, 80, 1e30), "f8": (1e-310, 1e-100, 300, 1e100)}


def points(dtype, arity):
    subnormal, tiny, large, huge = SIZES[dtype]
    sizes = [subnormal, tiny, 0.625, 2, huge]
    sizes += [1e-10, 1e-4, 0.01, 0.3, 0.5, 0.999, 1, 1.001, 3, 9, 20, large, 1e10] * (arity == 1)
    values = np.array([0, *sizes, *np.negative(sizes)], dtype).tolist()
    return list(itertools.product(values, repeat=arity))


@cache
def exact_slopes(name, point, dtype):
    """None where the result is not a finite number, or the slopes on the two sides differ."""
    function, largest = (UNARY | BINARY)[name][0], float(np.finfo(dtype).max)

    def at(args):
        try:
            value = function(*args)
        except (ZeroDivisionError, OverflowError):
            return mp.nan
        return mp.nan if isinstance(value, mp.mpc) or not abs(value) < largest else mp.mpf(value)

    args, slopes = list(map(mp.mpf, point)), []
    if max(map(abs, point)) > 1000 and name in ("ops.gelu", "ops.gelu's tanh form"):
        return [float(point[0] > 0)]  # mpmath cannot go so far
    with mp.workprec(4000 if len(point) > 1 or 0 < abs(point[0]) < 1e-50 else mp.prec):
        here = at(args)
        for k, x in enumerate(args):
            sizes = [abs(each) for each in (*args, 1) if each]
            step = min(sizes) ** 2 / max(sizes) / 2**100
            # Steps of two lengths disagree at a jump, too.
            above, below = (
                (at([*args[:k], x + h, *args[k + 1 :]]) - here) / h for h in (step, -2 * step)
            )
            is_flat = x == 0 and abs(above) + abs(below) < 1e3 * step
            is_smooth = abs(above - below) <= 1e-18 * abs(above) and abs(above) < largest
            slopes.append(0.0 if is_flat else float(above) if is_smooth else None)
    return slopes


def side_by_side(functions, arity):
    """One op for several functions, each with arrays of its own."""

    def formula(*arrays):
        return tuple(f(*arrays[k * arity :][:arity]) for k, f in enumerate(functions))

    names = [f"x{k}" for k in range(len(functions) * arity)]
    kind = inspect.Parameter.POSITIONAL_ONLY
    formula.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return registry.transform(formula)


GROUPS = [
    (arity, names[start : start + size])
    for arity, names, size in ((1, list(UNARY), 10), (2, list(BINARY), 5))
    for start in range(0, len(names), size)
]


@pytest.mark.slow(but=["cpu-add-f4", "cpu-sqrt-f8"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("arity", "names"), GROUPS, ids=[names[0] for _, names in GROUPS])
def test_derivatives_agree_with_mpmath(arity, names, dtype, place):
    table, where = UNARY | BINARY, points(dtype, arity)
    formulas = [table[name][1] if table[name][1:] else getattr(np, name) for name in names]
    gradient, arrays = side_by_side(formulas, arity).grad, list(np.array(where, dtype).T)
    douts = [np.ones(len(where), dtype)] * len(names)
    got = (on_device(gradient) if place == "cuda" else gradient)(*arrays * len(names), *douts)
    info, wrong, compared = np.finfo(dtype), [], 0
    for (j, name), (i, point) in itertools.product(enumerate(names), enumerate(where)):
        for k, exact in enumerate(exact_slopes(name, point, dtype)):
            if exact is not None:
                # One rounding of x moves exp(x) by x roundings, and exp(-x * x) by twice x * x.
                ulps = 16 + 2 * min(abs(point[0]), 20) ** 2
                allowed = ulps * float(info.eps) * abs(exact) + 100 * float(info.tiny)
                own, compared = float(got[j * arity + k][i]), compared + 1
                wrong += [(name, point, k, own, exact)] * (not abs(own - exact) <= allowed)
    assert not wrong, "\n".join(map(str, wrong))
    assert compared > 0.5 * len(names) * len(where)


def _home(rule):
    return getattr(rule, "func", rule).__module__


def test_the_sweep_leaves_out_no_function_of_floats():
    swept = {*UNARY, *BINARY}
    for name in RULES.keys() - swept - {"spacing"}:  # which is a step function
        assert not any(each.endswith("d") for each in getattr(np, name).types), name
    constant = "ufunc isclose isposinf isneginf zeros_like ones_like full_like result_type".split()
    constant += "empty_like ndim shape size imag angle isreal iscomplex".split()
    modules = functions.__name__, ufuncs.__name__  # the other modules' rules need shapes
    elementwise = {each.__name__ for each, rule in FUNCTIONS.items() if _home(rule) in modules}
    assert elementwise - swept == set(constant)


def by_keyword(x, *, eps=1e-3):
    return np.maximum(np.sqrt(x), eps)


INF = math.inf
#: A formula of x, a point, and the slope there. At a kink it is that of torch and JAX.
AT_A_POINT = [
    (lambda x: np.logaddexp(x, 0), 0, 0.5),
    (lambda x: np.logaddexp2(3, x), 3, 0.5),
    (lambda x: np.logaddexp(x, -INF), 1, 1),
    (lambda x: np.logaddexp(x, 0), -INF, 0),
    (lambda x: np.maximum(x, 0), 0, 0.5),
    (lambda x: np.minimum(2, x), 2, 0.5),
    (lambda x: np.maximum(x, 0) + np.minimum(x, 0), 0, 1),
    (lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))), 0, 0.5),
    (lambda x: np.maximum(x, x), 1, 1),
    (lambda x: np.clip(x, 0, 1), 0, 1),
    (lambda x: x.clip(0, 1), 1, 1),
    (ops.relu, 0, 0),
    (ops.relu6, 6, 0),
    (ops.hard_swish, -3, 0),
    (abs, 0, 0),
    (np.sign, 0, 0),
    (np.sinc, 0, 0),
    (lambda x: np.heaviside(x, 0.5), 0, 0),
    (lambda x: np.modf(x)[0], 3, 1),
    (lambda x: x % 1, 0, 1),
    (lambda x: np.hypot(x, 0), 0, 0),
    (lambda x: np.arctan2(x, 0), 0, 0),
    (lambda x: 0**x, 2, 0),
    # An operand that is not chosen plays no part, however steep it is.
    (by_keyword, 0, 0),
    (lambda x: np.maximum(np.sqrt(x), 1e-3), 0, 0),
    (lambda x: np.minimum(-np.log(x), x + 5), 0, 1),
    (lambda x: np.fmax(np.sqrt(x), 1), 0, 0),
    (lambda x: np.clip(np.log(x), x - 1, x + 1), 0, 1),
    (lambda x: np.sign(np.sqrt(x)) + np.floor(np.sqrt(x)), 0, 0),
    # A step of the formula overflows, and the result does not.
    (lambda x: 1 / (1 + x * x * np.exp(-x)), -100, 0),
    (lambda x: 1 / (1 + np.exp(x) / x), 100, 0),
    (lambda x: 1 / (1 + x / np.exp(-x)), 110, 0),
    (lambda x: 1 / np.cosh(x) ** 2, 100, 0),
    (lambda x: np.exp(-x * np.exp(x)), 100, 0),
    (lambda x: np.tanh(x * x**4), 1e20, 0),
    (lambda x: 1 / np.hypot(np.exp(x), x), 100, 0),
    (lambda x: np.arctan2(np.exp(x), x), 100, 0),
    (lambda x: x * np.tanh(np.log1p(np.exp(x))), 100, 1),
    # The result overflows too. The true slope is 1, so 0 would be a wrong answer.
    (lambda x: np.log1p(np.exp(x)), 100, math.nan),
]


@pytest.mark.parametrize("start", range(0, len(AT_A_POINT), 10))
def test_kinks_unchosen_operands_and_overflows(start, place):
    formulas, where, slopes = zip(*AT_A_POINT[start : start + 10], strict=True)
    gradient = side_by_side(formulas, 1).grad
    arrays = np.float32([[*where, *[1] * len(where)]]).T
    got = (on_device(gradient) if place == "cuda" else gradient)(*arrays)
    np.testing.assert_array_equal(np.concatenate(got), slopes)


def test_a_remainder_a_keyword_bound_and_a_logistic_curve(find):
    def slopes(formula, *point):
        gradient = find(registry.transform(formula).grad)
        return np.ravel(gradient(*np.float32([[*point, 1]]).T)).tolist()

    assert slopes(lambda a, b: a % b, 4, 2) == [1, -2]
    assert slopes(by_keyword, 0) == [0]
    assert slopes(lambda x, a: 1 / (1 + a * np.exp(-x)), -100, 2) == [0, 0]


def test_kinks_are_torchs():
    torch = pytest.importorskip("torch")
    x, y = np.float32([[0, 0, 1, 1, 4, -4, 2], [0, 1, 0, 1, 2, 2, 2]])
    names = "maximum minimum logaddexp remainder fmod".split()
    formulas = [getattr(np, name) for name in names] + [lambda a, b: np.clip(a, b, 3)]
    theirs = [getattr(torch, name) for name in names] + [lambda a, b: a.clamp(b, b * 0 + 3)]
    got = side_by_side(formulas, 2).grad(*[x, y] * 6, *[np.ones_like(x)] * 6)
    for k, function in enumerate(theirs):
        leaves = [torch.tensor(each, requires_grad=True) for each in (x, y)]
        defined = np.isfinite((result := function(*leaves)).detach().numpy())
        exact = torch.autograd.grad(result.sum(), leaves)
        for own, wanted in zip(got[2 * k :], exact, strict=False):
            np.testing.assert_allclose(own[defined], wanted.numpy()[defined], rtol=1e-6)
