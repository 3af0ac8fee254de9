"""The error of each function of scipy.special, against mpmath, in units in the last place (ULP).

Run `python tests/support/special_accuracy.py` for the table in docs/math.md.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
import scipy.special

import registry
from registry.backends.cpu.features import usable_isas

INF = np.inf


class Function(NamedTuple):
    exact: Callable
    #: For each argument: the everyday interval, and the whole one. Half the points are from each.
    spans: tuple
    bound: float
    #: Where the function passes through zero, the size that its error is relative to.
    size: Callable = lambda *args: 0


def _erfc(x):
    return mp.erfc(x) if abs(x) < 1e6 else _erfcx(abs(x)) * mp.exp(-x * x) if x > 0 else mp.mpf(2)


def _erfcx(x):
    if x > 1e6:
        return (1 - 1 / (2 * x * x)) / (x * mp.sqrt(mp.pi))
    return mp.erfc(x) * mp.exp(x * x)


def _erfcinv(y):
    if 0.01 < y < 1.99:
        return mp.erfinv(1 - y)
    tail = min(y, 2 - y)
    start = float(np.sqrt(-float(mp.log(tail))))
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / tail), start) * mp.sign(1 - y)


def _log_ndtr(x):
    tail = _erfc(abs(x) / mp.sqrt(2)) / 2
    return mp.log(tail) if x < 0 else mp.log1p(-tail)


def _wave(x):
    return min(0.5, abs(x) ** -0.5 * 0.8) if abs(x) > 0.5 else 0


def _beside_pole(x):
    return max(1, np.log(2 - x)) if x < 0 else 0


def _degrees(function):
    return lambda x: function(mp.mpf(np.fmod(float(x), 360)) / 180)


ANY, POSITIVE = ((-6, 6, -INF, INF),), ((0, 10, 0, INF),)
WIDE, TWO = ((-20, 20, -INF, INF),), POSITIVE * 2
BOX_COX = (0, 10, 1e-6, 1e6), (-2, 2, -2, 2)
INVERSE = (-1, 2, -1, 2), (-0.4, 0.8, -0.4, 0.8)
FUNCTIONS = {
    "erfc": Function(_erfc, ((-4, 27, -INF, INF),), 8),
    "erfcx": Function(_erfcx, ((-9, 9, -30, INF),), 8),
    "erfinv": Function(mp.erfinv, ((-1, 1, -1, 1),), 8),
    "erfcinv": Function(_erfcinv, ((0, 2, 0, 2),), 8),
    "ndtr": Function(lambda x: _erfc(-x / mp.sqrt(2)) / 2, ((-14, 6, -INF, INF),), 8),
    "log_ndtr": Function(_log_ndtr, ((-12, 12, -INF, INF),), 10),
    "ndtri": Function(lambda p: -mp.sqrt(2) * _erfcinv(2 * p), ((0, 1, 0, 1),), 8),
    "logit": Function(lambda p: mp.log(p / (1 - p)), ((0, 1, 0, 1),), 4),
    "log_expit": Function(lambda x: -mp.log1p(mp.exp(-x)), ((-20, 90, -1e9, 1e9),), 4),
    "gamma": Function(mp.gamma, ((-8, 36, -190, 190),), 12),
    "rgamma": Function(mp.rgamma, ((-8, 36, -190, 190),), 12),
    "gammaln": Function(lambda x: mp.loggamma(x).real, ((-4, 8, -1e6, INF),), 12, _beside_pole),
    "digamma": Function(mp.digamma, ((-4, 8, -1e6, INF),), 12, _beside_pole),
    "betaln": Function(
        lambda a, b: mp.log(mp.beta(a, b)), ((0, 20, 1e-9, 1e9),) * 2, 64, lambda a, b: 1
    ),
    "beta": Function(mp.beta, ((0, 20, 1e-9, 20),) * 2, 256),
    "xlogy": Function(lambda x, y: x * mp.log(y), ANY + POSITIVE, 4),
    "xlog1py": Function(lambda x, y: x * mp.log1p(y), (*ANY, (-1, 4, -1, INF)), 4),
    "entr": Function(lambda x: -x * mp.log(x), POSITIVE, 4),
    "rel_entr": Function(lambda x, y: x * mp.log(x / y), TWO, 4),
    "kl_div": Function(
        lambda x, y: x * mp.log(x / y) - x + y,
        ((0, 10, 1e-30, 1e30),) * 2,
        8,
        lambda x, y: abs(x - y),
    ),
    "huber": Function(
        lambda d, r: r * r / 2 if abs(r) <= d else d * (abs(r) - d / 2), POSITIVE + ANY, 4
    ),
    "pseudo_huber": Function(
        lambda d, r: d * r * r / (mp.hypot(d, r) + d),
        ((0, 10, 1e-15, 1e15), (-6, 6, -1e15, 1e15)),
        6,
    ),
    "boxcox": Function(lambda x, k: mp.expm1(k * mp.log(x)) / k, BOX_COX, 48),
    "boxcox1p": Function(lambda x, k: mp.expm1(k * mp.log1p(x)) / k, BOX_COX, 48),
    "inv_boxcox": Function(lambda y, k: mp.exp(mp.log1p(k * y) / k), INVERSE, 12),
    "inv_boxcox1p": Function(lambda y, k: mp.expm1(mp.log1p(k * y) / k), INVERSE, 12),
    "exprel": Function(lambda x: mp.expm1(x) / x, ((-6, 6, -1e9, 700),), 4),
    "exp10": Function(lambda x: 10**x, ((-40, 40, -400, 400),), 4),
    "cosm1": Function(lambda x: -2 * mp.sin(x / 2) ** 2, ANY, 6),
    "sindg": Function(_degrees(mp.sinpi), ((-720, 720, -1e14, 1e14),), 4),
    "cosdg": Function(_degrees(mp.cospi), ((-720, 720, -1e14, 1e14),), 4),
    "tandg": Function(_degrees(lambda x: mp.sinpi(x) / mp.cospi(x)), ((-720, 720, -1e3, 1e3),), 6),
    "cotdg": Function(_degrees(lambda x: mp.cospi(x) / mp.sinpi(x)), ((-720, 720, -1e3, 1e3),), 6),
}
for _order in 0, 1:

    def _bessel(function, scale=0, order=_order):
        return lambda x: function(order, x) * mp.exp(scale * abs(x))

    FUNCTIONS |= {
        f"i{_order}": Function(_bessel(mp.besseli), ((-20, 20, -88, 88),), 8),
        f"i{_order}e": Function(_bessel(mp.besseli, -1), WIDE, 8),
        f"k{_order}": Function(_bessel(mp.besselk), ((0, 4, 0, 800),), 8),
        f"k{_order}e": Function(_bessel(mp.besselk, 1), ((0, 4, 0, INF),), 8),
        f"j{_order}": Function(_bessel(mp.besselj), ((-12, 12, -1e20, 1e20),), 16, _wave),
        f"y{_order}": Function(_bessel(mp.bessely), ((0, 12, 0, 1e20),), 16, _wave),
    }


def arguments(name, dtype, count, seed=3):
    """The whole interval is sampled evenly in the exponent, from each of its ends and from zero."""
    rng, info, args = np.random.default_rng(seed), np.finfo(dtype), []
    for low, high, least, most in FUNCTIONS[name].spans:
        least, most = max(least, -float(info.max)), min(most, float(info.max))
        exponents = np.log2([float(info.smallest_subnormal), max(-least, most)])
        sizes = 2 ** rng.uniform(*exponents, 60 * count) * rng.choice([-1, 1], 60 * count)
        sizes[::3] = rng.choice([least, most, 1, 2], 20 * count) * (
            1 - 2 ** -rng.uniform(0, 40, 20 * count)
        )
        sizes = sizes.astype(dtype)
        inside = sizes[(least < sizes) & (sizes < most) & (sizes != 0)][: count // 2]
        args.append(rng.permutation(np.append(inside, rng.uniform(low, high, count - inside.size))))
    return [each.astype(dtype) for each in args]


def formula(*names):
    """An op that gives these functions, which must take as many arguments as each other."""
    functions = [getattr(scipy.special, name) for name in names]
    if functions[0].nin == 1:
        return registry.transform(lambda x: tuple(each(x) for each in functions))
    return registry.transform(lambda x, y: tuple(each(x, y) for each in functions))


def exact_values(name, args):
    """NaN at a pole."""

    def exact(point):
        try:
            return np.longdouble(mp.nstr(FUNCTIONS[name].exact(*map(mp.mpf, point)), 24))
        except (ValueError, ZeroDivisionError):
            return np.longdouble("nan")

    with mp.workprec(120), np.errstate(all="ignore"):
        return np.array([*map(exact, zip(*(each.tolist() for each in args), strict=True))])


def errors(name, args, got, exact):
    info, size = np.finfo(got.dtype), FUNCTIONS[name].size
    least = np.array([*map(size, *(each.tolist() for each in args))])
    with np.errstate(all="ignore"):
        top = np.longdouble(info.max)
        scale = np.maximum(abs(exact), least).clip(info.tiny, top)
        unit = np.ldexp(np.longdouble(1), np.frexp(scale)[1] - 1 - info.nmant)
        error = abs(got.astype(np.longdouble).clip(-top, top) - exact.clip(-top, top)) / unit
    return np.where(np.isnan(exact), 0, np.nan_to_num(error, nan=np.inf)).astype(float)


if __name__ == "__main__":
    isas, dtypes = usable_isas(), (np.float32, np.float64)
    titles = [f"{dtype.__name__} {isa}" for dtype in dtypes for isa in isas]
    print("| Function |", " | ".join(titles), "|\n|---" + "|--:" * len(titles) + "|")
    for name in sys.argv[1:] or FUNCTIONS:
        worst = []
        for dtype in dtypes:
            exact = exact_values(name, args := arguments(name, dtype, 4000))
            for isa in isas:
                (got,) = registry.lookup(formula(name), dtype=dtype, isa=isa)(*args)
                worst.append(errors(name, args, got, exact).max())
        print(f"| `{name}` |", " | ".join(f"{each:.1f}" for each in worst), "|", flush=True)
