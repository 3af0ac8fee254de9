"""Fit the math library's polynomials and write polynomials.h beside this file. Needs mpmath."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from textwrap import wrap

import mpmath as mp
import numpy as np

mp.mp.dps = 60
Real = mp.mpf


@dataclass(frozen=True)
class Fit:
    """P(x) is to match `target` on an interval; `weight` turns its error into the result's."""

    name: str
    bits: int
    terms: int
    low: float
    high: float
    target: Callable[[Real], Real]
    weight: Callable[[Real], Real]


def series(term: Callable[[int], Real]) -> Callable[[Real], Real]:
    coefficients = [term(k) for k in reversed(range(40))]
    return lambda x: mp.polyval(coefficients, x)


def odd_part(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
    """P in function(x) = x + x^3 P(x^2)."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def normal_tail(centred: Real) -> Real:
    t = centred + 0.5
    x = 4 / t - 4
    return mp.ncdf(-x) * mp.exp(x * x / 2) / t


def fits(bits: int) -> list[Fit]:
    def fit(name: str, terms: tuple[int, int], *rest: object) -> Fit:
        return Fit(name, bits, terms[bits == 64], *rest)

    narrow = bits == 32
    quarter = 0.805**2 if narrow else 0.79**2  # pi/4, and the slack of rounding x * 2/pi
    atanh_end = 0.1716**2
    exp = series(lambda k: 1 / mp.factorial(k + 2))
    cos = series(lambda k: (-1) ** k / mp.factorial(2 * k + 4))
    if narrow:
        log = fit("LOG", (8, 0), -0.293, 0.4143, lambda r: (mp.log1p(r) - r) / r**2, abs)
    else:
        log = fit("LOG", (0, 7), 0, atanh_end, series(lambda k: Real(2) / (2 * k + 3)), abs)
    return [
        fit("EXP", (5, 10), -0.3467, 0.3467, exp, lambda r: r * r / abs(mp.expm1(r))),
        log,
        fit("POWER", (3, 7), 0, atanh_end, series(lambda k: Real(2) / (2 * k + 5)), lambda z: z**2),
        fit("SIN", (3, 6), 0, quarter, odd_part(mp.sin), abs),
        fit("COS", (3, 6), 0, quarter, cos, lambda z: z * z),
        fit("ARCTAN", (8, 20), 0, 1, odd_part(mp.atan), abs),
        fit("ARCSIN", (5, 12), 0, 0.25, odd_part(mp.asin), abs),
        fit("ERF", (7, 12), 0, 1, lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: 1),
        fit(
            "LOG_ERFC",
            (7, 17),
            0,
            3 if narrow else 5,
            lambda past: mp.log(mp.erfc(past + 1)),
            lambda past: mp.erfc(past + 1),
        ),
        fit(
            "NORMAL_TAIL",
            (10, 23),
            4 / (18.5 if narrow else 42.7) - 0.5,
            0.5,
            normal_tail,
            lambda centred: 1 / normal_tail(centred),
        ),
    ]


def minimax(xs: list[Real], ys: list[Real], weights: list[Real], powers: range) -> list[Real]:
    """Lawson's iteration: least squares, with the points of large error weighted ever more."""
    basis = [[x**k * w for x, w in zip(xs, weights, strict=True)] for k in powers]
    goal = [y * w for y, w in zip(ys, weights, strict=True)]
    emphasis = [Real(1)] * len(xs)
    for _ in range(12):
        scaled = [[e * b for e, b in zip(emphasis, row, strict=True)] for row in basis]
        gram = mp.matrix([[mp.fdot(a, b) for b in basis] for a in scaled])
        solution = list(mp.lu_solve(gram, [mp.fdot(row, goal) for row in scaled]))
        fitted = [mp.fdot(solution, column) for column in zip(*basis, strict=True)]
        emphasis = [e * abs(f - g) for e, f, g in zip(emphasis, fitted, goal, strict=True)]
        largest = max(emphasis)
        emphasis = [e / largest + 1e-12 for e in emphasis]
    return solution


def solve(fit: Fit) -> tuple[list[float], float]:
    """Round the first coefficients one at a time, so that the later ones make up for it."""
    count = 8 * fit.terms + 40
    nodes = [(1 - mp.cos(mp.pi * (i + 0.5) / count)) / 2 for i in range(count)]
    xs = [fit.low + (Real(fit.high) - fit.low) * node for node in nodes]
    left, weights = [fit.target(x) for x in xs], [fit.weight(x) for x in xs]
    stored = np.dtype(f"float{fit.bits}").type
    coefficients: list[float] = []
    for k in range(fit.terms):
        first = minimax(xs, left, weights, range(k, fit.terms))[0]
        coefficients.append(float(stored(float(first))))
        left = [y - coefficients[k] * x**k for x, y in zip(xs, left, strict=True)]
    return coefficients, float(max(abs(y * w) for y, w in zip(left, weights, strict=True)))


def macro(fit: Fit) -> str:
    coefficients, error = solve(fit)
    *first, last = (str(np.dtype(f"float{fit.bits}").type(c)) for c in coefficients)
    body = "".join(f"H(x,~{c}, " for c in first) + f"K({last})" + ")" * len(first)
    lines = " \\\n    ".join(wrap(body, 92, break_on_hyphens=False)).replace("~", " ")
    return f"#define KR_POLY_{fit.name}(x) /* error {error:.1e} */ \\\n    {lines}\n"


def main() -> None:
    text = "/* Minimax polynomials in Horner form. Written by fit.py; do not edit. */\n\n"
    text += "".join(f"#undef KR_POLY_{fit.name}\n" for fit in fits(32))
    text += "\n#if KR_BITS == 32\n" + "".join(map(macro, fits(32)))
    text += "#else\n" + "".join(map(macro, fits(64))) + "#endif\n"
    Path(__file__).with_name("polynomials.h").write_text(text)


if __name__ == "__main__":
    main()
