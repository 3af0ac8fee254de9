"""Fit the special functions' polynomials and write registry/formula/rules/special/polynomials.json.

Each is the shortest Chebyshev series that is within a quarter of a rounding of its target, and is
written in powers of its variable. Needs mpmath.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mpmath as mp

mp.mp.dps = 50
Real = mp.mpf
NODES = 48
HALF = Real(0.5)
TABLE = Path(__file__).parents[4] / "registry/formula/rules/special/polynomials.json"


class Fit(NamedTuple):
    target: Callable[[Real], Real]
    low: float
    high: float
    #: The powers are those of the variable less this. By default it is the interval's middle.
    centre: float | None = None
    #: The size that the error is relative to. By default it is the target's least.
    scale: float | None = None


def mapped(target: Callable[[Real], Real], width: float) -> Fit:
    """A function of all x >= 0, in the variable width / (width + x)."""
    return Fit(lambda t: target(width / t - width), 0, 1)


def of_root(target: Callable[[Real], Real]) -> Callable[[Real], Real]:
    """An even function, in the variable x^2."""
    return lambda square: target(mp.sqrt(square))


def beyond(target: Callable[[Real], Real], start: float, **details: float) -> Fit:
    """A function of x >= start that is even in 1 / x, in the variable 1 / x^2."""
    return Fit(lambda v: target(1 / mp.sqrt(v)), 0, 1 / start**2, **details)


def erfinv_ratio(w: Real) -> Real:
    """erfinv(x) / x, where w = -log(1 - x^2)."""
    return mp.erfinv(x := mp.sqrt(-mp.expm1(-w))) / x


def erfcinv_ratio(v: Real) -> Real:
    """erfcinv(y) / sqrt(w), where w = -log(y) = v^-4."""
    return mp.findroot(lambda x: mp.log(mp.erfc(x)) + v**-4, 0.9 / v**2) * v**2


def stirling(x: Real) -> Real:
    return x * (mp.loggamma(x) - (x - HALF) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def scaled_i(order: int, v: Real) -> Real:
    return mp.besseli(order, 1 / v) * mp.exp(-1 / v) / mp.sqrt(v)


def scaled_k(order: int, v: Real) -> Real:
    return mp.besselk(order, 1 / v) * mp.exp(1 / v) / mp.sqrt(v)


def wave(order: int, part: int, x: Real) -> Real:
    """P or x Q, where J + iY = (P + iQ) exp(i (x - pi/4 - order pi/2)) / sqrt(x / 2)."""
    turned = mp.hankel1(order, x) * mp.expj(mp.pi * (2 * order + 1) / 4 - x) * mp.sqrt(x / 2)
    return x * turned.imag if part else turned.real


def fits() -> dict[str, Fit]:
    zero = mp.findroot(mp.digamma, 1.46)
    j, y, i, k = mp.besselj, mp.bessely, mp.besseli, mp.besselk
    found = {
        "erfcx": mapped(lambda x: (x + HALF) * mp.exp(x * x) * mp.erfc(x), 3),
        "erfinv": Fit(erfinv_ratio, 0, 5),
        "erfinv tail": Fit(erfcinv_ratio, 746**-0.25, 5.6**-0.25),
        "sinpi": Fit(of_root(lambda x: mp.sinpi(x) / x), 0, 0.25, centre=0),
        "gammaln": Fit(lambda z: mp.loggamma(2 + z) / z, -0.5, 0.5),
        "stirling": beyond(stirling, 3.5, scale=2),
        "digamma": Fit(lambda t: (x := 1 / t - 2) * mp.digamma(x) / (x - zero), 1 / 6, 1 / 2),
        "digamma tail": beyond(
            lambda x: (mp.log(x) - HALF / x - mp.digamma(x)) * x * x, 4, scale=9
        ),
        "trigamma": mapped(lambda x: (x + 1) * mp.psi(1, x + 1), 2),
        "i0": Fit(of_root(lambda x: (i(0, x) - 1) / x**2), 0, 64, centre=0),
        "i1": Fit(of_root(lambda x: i(1, x) / x), 0, 64, centre=0),
        "j0": Fit(of_root(lambda x: (j(0, x) - 1) / x**2), 0, 16, centre=0, scale=0.03),
        "j1": Fit(of_root(lambda x: j(1, x) / x), 0, 16, centre=0, scale=0.1),
        "y0": Fit(of_root(lambda x: y(0, x) - 2 / mp.pi * mp.log(x) * j(0, x)), 0, 16, scale=0.4),
        "y1": Fit(
            of_root(lambda x: (y(1, x) - 2 / mp.pi * (mp.log(x) * j(1, x) - 1 / x)) / x),
            0,
            16,
            scale=0.1,
        ),
        "k0": Fit(of_root(lambda x: k(0, x) + mp.log(x) * i(0, x)), 0, 1, centre=0),
        "k1": Fit(of_root(lambda x: x * (k(1, x) - mp.log(x) * i(1, x))), 0, 1, centre=0),
        "i0 below 1": Fit(of_root(partial(i, 0)), 0, 1, centre=0),
        "i1 below 1": Fit(of_root(lambda x: i(1, x) / x), 0, 1, centre=0),
    }
    for order in 0, 1:
        found[f"i{order} tail"] = Fit(partial(scaled_i, order), 0, 1 / 8)
        found[f"k{order} tail"] = Fit(
            lambda t, order=order: scaled_k(order, t / (1 - 2 * t)), 0, 1 / 3
        )
        found[f"wave {order} real"] = beyond(partial(wave, order, 0), 4)
        found[f"wave {order} imaginary"] = beyond(partial(wave, order, 1), 4, scale=2)
    return found


def solve(fit: Fit) -> dict[str, object]:
    middle, radius = (Real(fit.low) + fit.high) / 2, (Real(fit.high) - fit.low) / 2
    centre = round(float(middle) * 256) / 256 if fit.centre is None else fit.centre
    angles = [mp.pi * (k + HALF) / NODES for k in range(NODES)]
    values = [fit.target(middle + radius * mp.cos(each)) for each in angles]
    series = [mp.fdot(values, [mp.cos(k * a) for a in angles]) * 2 / NODES for k in range(NODES)]
    series[0] /= 2

    # Each Chebyshev polynomial of (v - middle) / radius, in powers of v - centre.
    shift, zeros = (centre - middle) / radius, [Real(0)] * NODES
    basis = [[Real(1), *zeros[1:]], [shift, 1 / radius, *zeros[2:]]]
    while len(basis) < NODES:
        before, last = basis[-2:]
        terms = zip(last, [0, *last], before, strict=False)
        basis.append([2 * (shift * a + b / radius) - c for a, b, c in terms])

    entry: dict[str, object] = {"centre": centre}
    for name, digits in ("float32", 24), ("float64", 53):
        allowed = (fit.scale or min(map(abs, values))) * Real(2) ** -(digits + 1)
        count = next(k for k in range(2, NODES - 4) if sum(map(abs, series[k:])) < allowed)
        powers = zip(*basis[:count], strict=True)
        entry[name] = [float(mp.fdot(series[:count], each)) for each in powers][:count]
    return entry


def main() -> None:
    lines = [f"{json.dumps(name)}: {json.dumps(solve(fit))}" for name, fit in fits().items()]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
