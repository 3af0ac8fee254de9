"""Functions of scalars with branches and loops, beside `numba.vectorize` of the same function."""

import argparse
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import harness
import numba
import numpy as np

import registry

COUNT = 1 << 16
_CURVE = np.linspace(0, 1, 65) ** 2.2


def mandelbrot(a, b):
    x = y = 0.0
    for turn in range(100):
        x, y = x * x - y * y + a, 2 * x * y + b
        if x * x + y * y > 4:
            return turn
    return 100


def kepler(mean, eccentricity):
    angle = mean
    for _ in range(50):
        error = angle - eccentricity * math.sin(angle) - mean
        angle -= error / (1 - eccentricity * math.cos(angle))
        if abs(error) < 1e-5:
            break
    return angle


def tone_curve(x):
    if x <= 0:
        return 0.0
    if x <= 0.0031308:
        return 12.92 * x
    if x < 1:
        return 1.055 * x ** (1 / 2.4) - 0.055
    return 1 + math.log(x)


def cubic_spline(x):
    x = abs(x)
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    if x < 2:
        return ((-0.5 * x + 2.5) * x - 4) * x + 2
    return 0.0


def newton_root(a):
    x = a
    while abs(x * x * x - a) > 1e-5 * a:
        x = (2 * x + a / (x * x)) / 3
    return x


def black_scholes(spot, strike, years):
    if years <= 0.1:
        return max(spot - strike, 0.0)
    spread = 0.3 * math.sqrt(years)
    d = (math.log(spot / strike) + 0.065 * years) / spread
    high = 0.5 + 0.5 * math.erf(d / math.sqrt(2))
    low = 0.5 + 0.5 * math.erf((d - spread) / math.sqrt(2))
    return spot * high - strike * math.exp(-0.02 * years) * low


def bessel_series(x):
    term = total = 1.0
    k = 0
    while term > 1e-9 * total:
        k += 1
        term *= x * x / (4 * k * k)
        total += term
    return total


def interpolate(x):
    if not 0 < x < 1:
        return 0.0
    k = int(x * 64)
    return _CURVE[k] + (x * 64 - k) * (_CURVE[k + 1] - _CURVE[k])


def collatz(n):
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def gcd(a, b):
    while b:
        a, b = b, a % b
    return a


def digit_sum(n):
    total = 0
    while n > 0:
        total += n % 10
        n //= 10
    return total


def is_prime(n):
    if n < 2:
        return False
    k = 2
    while k * k <= n:
        if n % k == 0:
            return False
        k += 1
    return True


def cases() -> Iterator[tuple[Any, list[Any]]]:
    rng = np.random.default_rng(0)
    uniform = partial(rng.uniform, size=COUNT)
    grid = np.meshgrid(np.linspace(-2, 0.5, 256), np.linspace(-1.25, 1.25, COUNT // 256))
    on_floats = {
        mandelbrot: [each.ravel() for each in grid],
        kepler: [uniform(0, 2 * math.pi), uniform(0, 0.8)],
        tone_curve: [uniform(-0.1, 1.2)],
        cubic_spline: [uniform(-3, 3)],
        newton_root: [uniform(0.1, 100)],
        black_scholes: [uniform(50, 150), uniform(50, 150), uniform(0, 2)],
        bessel_series: [uniform(0, 10)],
        interpolate: [uniform(-0.1, 1.1)],
    }
    for function, arrays in on_floats.items():
        for dtype in "float64", "float32":
            yield function, [each.astype(dtype) for each in arrays]
    yield collatz, [np.arange(1, COUNT + 1)]
    yield gcd, list(rng.integers(1, 10**9, (2, COUNT)))
    yield digit_sum, [rng.integers(0, 10**12, COUNT)]
    yield is_prime, [rng.integers(0, 10**5, COUNT)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the functions to time; by default, all")
    names, results = parser.parse_args().names, []
    harness.use_threads(1)
    for function, arrays in cases():
        if names and function.__name__ not in names:
            continue
        contenders = {
            harness.OURS: partial(registry.vectorize(function), *arrays),
            "numba": partial(numba.vectorize(function), *arrays),
        }
        ours, theirs = (run() for run in contenders.values())
        # Numba widens float32 beside a Python float, which moves a few points across a boundary.
        assert np.isclose(ours, theirs, rtol=1e-4, atol=1e-4).mean() > 0.995, function.__name__
        plain = [function(*each) for each in zip(*(x[::61] for x in arrays), strict=True)]
        np.testing.assert_allclose(ours[::61], plain, rtol=1e-5, atol=1e-5)
        label = f"{function.__name__} {arrays[0].dtype}"
        results.append(harness.Result(label, harness.race(contenders, rounds=6)))
        print(results[-1], flush=True)
    harness.summarize(results, ["float64", "float32", "int64", ""])


if __name__ == "__main__":
    main()
