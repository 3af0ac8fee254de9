"""The error of each math function in units in the last place (ULP).

float32 is measured against float64, and float64 against the C library's long double or mpmath.
Run `python tests/support/accuracy.py` for the table in docs/math.md.
"""

import mpmath
import numpy as np
import scipy.special

import registry
from registry.backends.cpu.features import usable_isas

BOUND = 4
UNARY = """
    sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan
    sinh cosh tanh arcsinh arccosh arctanh
""".split()
FUNCTIONS = {
    **{name: getattr(np, name) for name in [*UNARY, "power", "arctan2", "hypot", "fmod"]},
    "erf": scipy.special.erf,
    "expit": scipy.special.expit,
}


def ulps(got, exact):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(got.dtype)
        exponent = np.where(exact == 0, info.minexp, np.frexp(exact)[1] - 1)
        unit = np.ldexp(
            exact.dtype.type(1), exponent.clip(info.minexp, info.maxexp - 1) - info.nmant
        )
        overflow = np.ldexp(exact.dtype.type(1), info.maxexp)
        error = abs(
            got.astype(exact.dtype).clip(-overflow, overflow) - exact.clip(-overflow, overflow)
        )
        error = error / unit
    error[np.isnan(got) != np.isnan(exact)] = np.inf
    error[np.isnan(got) & np.isnan(exact)] = 0
    error[(np.isinf(exact) | (exact == 0)) & (got != rounded)] = np.inf
    error[(exact == 0) & (np.signbit(got) != np.signbit(exact))] = np.inf
    return error.astype(np.float64)


def landmarks(dtype):
    info = np.finfo(dtype)
    sizes = [0, 0.5, 1, 2, 3, 10, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    sizes += [np.nextafter(dtype(1), dtype(0)), np.nextafter(dtype(1), dtype(2))]
    return np.array([*sizes, *(-size for size in map(dtype, sizes))], dtype)


def points(dtype, count, rng):
    """Every binade, the everyday range, and the places where each reduction is hardest."""
    info = np.finfo(dtype)
    anywhere = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    edges = np.log(np.array([info.max, info.tiny, info.smallest_subnormal], np.float64))
    parts = [
        rng.uniform(-1, 1, count),
        rng.uniform(-8, 8, count),
        rng.uniform(-1, 1, count) * info.maxexp * 1.2,
        rng.standard_normal(count) * 2.0 ** rng.uniform(-30, 50, count),
        rng.choice([-1, 1], count)
        + rng.standard_normal(count) * 2.0 ** rng.uniform(-50, -2, count),
        np.floor(2.0 ** rng.uniform(0, 46, count)) * (np.pi / 2),
        rng.choice(edges, count) + rng.uniform(-1, 1, count),
    ]
    with np.errstate(invalid="ignore"):
        return np.concatenate([anywhere + 0, *parts], dtype=dtype, casting="unsafe")


def arguments(name, dtype, count):
    rng = np.random.default_rng(7)
    x, marks = points(dtype, count, rng), landmarks(dtype)
    if FUNCTIONS[name].nin == 1:
        return [np.concatenate([marks, x])]
    y = rng.permutation(points(dtype, count, rng))
    with np.errstate(all="ignore"):
        if name == "power":  # half of the results spread from underflow to overflow
            y[::2] = (rng.uniform(-1.2, 1.02, x.size) * np.finfo(dtype).maxexp / np.log2(abs(x)))[
                ::2
            ]
            y[::6] = np.rint(y[::6])
        else:
            y[::2] = (x * rng.standard_normal(x.size) * 2.0 ** rng.integers(-20, 3, x.size))[::2]
    pairs = [grid.ravel() for grid in np.meshgrid(marks, marks)]
    return [np.concatenate(both) for both in zip(pairs, (x, y), strict=True)]


def _precise_erf(x):
    with mpmath.workprec(80):
        exact = mpmath.erf(min(abs(x), 30))
        return np.copysign(np.longdouble(mpmath.nstr(exact, 24)), x) if x == x else x


def reference(name, args):
    wide = np.float64 if args[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        if name == "erf" and wide is np.longdouble:
            return np.array([_precise_erf(x) for x in args[0].tolist()], wide)
        return FUNCTIONS[name](*(arg.astype(wide) for arg in args))


def formula(name):
    function = FUNCTIONS[name]
    plain = (lambda x: function(x)) if function.nin == 1 else (lambda x, y: function(x, y))
    return registry.transform(plain, name=f"measured.{name}")


def worst(name, dtype, isas, count):
    """For each ISA, the largest error and the arguments that give it."""
    args = arguments(name, dtype, count // 20 if (name, dtype) == ("erf", np.float64) else count)
    exact, op = reference(name, args), formula(name)
    for isa in isas:
        errors = ulps(registry.lookup(op, dtype=dtype, isa=isa)(*args), exact)
        yield errors.max(), [arg[errors.argmax()] for arg in args]


if __name__ == "__main__":
    isas, dtypes = usable_isas(), (np.float32, np.float64)
    titles = [f"{dtype.__name__} {isa}" for dtype in dtypes for isa in isas]
    print("| Function |", " | ".join(titles), "|\n|---" + "|--:" * len(titles) + "|")
    for name in FUNCTIONS:
        found = [error for dtype in dtypes for error, _ in worst(name, dtype, isas, 500_000)]
        print(f"| `{name}` |", " | ".join(f"{error:.2f}" for error in found), "|", flush=True)
