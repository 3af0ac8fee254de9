"""Functions of scalars with each kind of control flow, and arguments that take all their paths."""

import bisect
import cmath
import math
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

RNG = np.random.default_rng(0)
COUNT = 101
REALS, OTHER_REALS = RNG.uniform(-3, 3, (2, COUNT))
COUNTS, OTHER_COUNTS = RNG.integers(1, 60, (2, COUNT))
SQUARES, WEIGHTS = np.arange(40.0) ** 2, (0.5, -1.25, 2.0, 0.125)
GRID = ((1, 2, 3), (4, 5, 6))
#: Each function, with its arguments.
EXAMPLES = {}


def example(*args):
    return lambda function: EXAMPLES.setdefault(function.__name__, (function, args))[0]


@example(COUNTS)
def collatz_steps(n):
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


@example(REALS / 2, OTHER_REALS / 2)
def mandelbrot(a, b, limit=30):
    x = y = 0.0
    for turn in range(limit):
        x, y = x * x - y * y + a, 2 * x * y + b
        if x * x + y * y > 4:
            return turn
    return limit


@example(REALS, abs(OTHER_REALS) / 4)
def kepler(mean, eccentricity, *, tolerance=1e-12):
    angle = mean
    while True:
        step = (angle - eccentricity * math.sin(angle) - mean) / (
            1 - eccentricity * math.cos(angle)
        )
        angle -= step
        if abs(step) < tolerance:
            break
    return angle


@example(REALS, OTHER_REALS)
def curve(x, y):
    if x < -2 or not y > -2.5:
        return 0.0
    elif -1 < x <= 0 and y != 1:
        z = np.exp(x) * y
    elif x < 2:
        z = math.log1p(abs(x)) ** 2 if y > 0 else max(x, y, 0.25) - min(x, -y)
    else:
        z = float(round(x * y)) + math.floor(y) + int(y)
    return z


@example(COUNTS, OTHER_COUNTS)
def loops_with_exits(a, b):
    total = skipped = 0
    for i in range(a):
        if i % 3 == 1:
            skipped += 1
            continue
        j = 0
        while j < i:
            j += 1
            if j & 1:
                continue
            total += j
            if total > 5 * b:
                break
        else:
            total -= 1
            continue
        if skipped > 6:
            break
    else:
        total = -total
    quotient, left = divmod(total, b)
    return quotient, left, skipped, pow(a, 2) > total


def _horner(x, coefficients, scale=1):
    y = 0
    for each in reversed(coefficients):
        y = y * x + each
    return scale * y


class Pair(NamedTuple):
    low: float
    high: float


class Shift:
    by = 0.5

    def __call__(self, x):
        return x + self.by if x > 0 else x


SHIFT, DOUBLED = Shift(), partial(_horner, scale=2)


@example(REALS, COUNTS)
def helpers_and_closures(x, n):
    calls = 0

    def counted(value, by=0):
        nonlocal calls
        calls += 1
        return value

    def square(t):
        return t * t

    pair = Pair(min(x, 1), high=max(x, 1))
    chosen = square if x > 0 else (lambda t: counted(-t, by=n))
    y = (
        chosen(pair.high)
        + _horner(x, WEIGHTS if n > 30 else WEIGHTS[:2])
        + DOUBLED(*(x, SQUARES[:12] / 1e6))
    )
    return SHIFT(y), calls


@example(REALS, COUNTS)
def tables(x, n):
    total = SQUARES[n % 40] + WEIGHTS[int(x)] + GRID[n & 1][n % 3] + (x, 2 * x, 7)[n % 3]
    for k, (square, weight) in enumerate(zip(SQUARES, WEIGHTS, strict=False), 1):
        total += k * square * weight
    for k, square in enumerate(SQUARES):
        if k > n:
            break
        total -= square
    return total, n in (3, 5, 8), n not in range(10, 20)


@example(REALS, COUNTS)
def generators(x, n):
    series = sum(x**k / (k + 1) for k in range(n % 9) if k != 2)
    is_prime = n > 1 and all(n % k for k in range(2, n))
    powers = [x * weight for weight in WEIGHTS]
    return series + max(powers) + math.prod(powers[:2]), is_prime, any(p > 2 for p in powers)


@example(COUNTS, OTHER_COUNTS)
def integer_functions(a, b):
    return (
        math.gcd(a, b) + math.lcm(a, b) + math.isqrt(a) + math.factorial(a % 15),
        math.comb(a, b % 7) + pow(int(a), int(b), 1009) + (-1) ** int(b) + int(a).bit_length(),
    )


@example(REALS, COUNTS)
def optional(x, n):
    best = None
    for k in range(n % 5):
        if best is None or x * k > best:
            best = x * k
    return -1 if best is None else best


@example(REALS / 2, OTHER_REALS / 2 + 0.25j)
def complex_numbers(a, c):
    z = complex(a, 0.125)
    for turn in range(20):
        z = z**2 + c if z.real > -1 else z.conjugate() * (1j, -0.5, 2 - 1j)[turn % 3]
        if abs(z) > 2:
            break
    return turn, z, cmath.exp(z) if a > 0 else cmath.sqrt(z) + cmath.phase(c)


RATES = {1: 2.5, 3: -1.0}


@dataclass
class Point:
    x: float
    y: float


@cache
def _halved(x):
    return x / 2


@example(REALS, COUNTS)
def searching_and_sorting(x, n):
    point = Point(_halved(x), RATES.get(n % 4, 0.5))
    match n % 4:
        case 0:
            k = bisect.bisect_left(SQUARES, n)
        case 1 | 2:
            k = bisect.bisect((1, 9, 9, 30), n)
        case _:
            k = int(n).bit_count() + math.perm(n, n % 5)
    return k, *sorted((point.x, point.y, x * x)), math.dist((x, 1), (2, n))


@example(REALS)
def like_calls_on_one_line(x):
    y = math.sqrt(abs(3)) if x > 0 else abs(x)
    return y + (_horner(x, WEIGHTS, scale=2) if x > 1 else _horner(x, WEIGHTS, 2))


_OF_ANY_REAL = """
    atan asinh cbrt cos cosh degrees erf erfc exp exp2 expm1 fabs gamma lgamma radians sin sinh tan
    tanh
""".split()


@example(REALS, OTHER_REALS)
def math_of_reals(x, y):
    total = sum(getattr(math, name)(x) for name in _OF_ANY_REAL)
    total += math.asin(x / 3) + math.acos(x / 3) + math.atanh(x / 3) + math.acosh(x + 4)
    total += math.log(abs(x), 3) + math.log2(abs(x)) + math.log10(abs(x)) + math.pow(abs(x), y)
    total += math.atan2(x, y) + math.hypot(x, y, 1) + math.fmod(x, y) + math.copysign(x, y)
    mantissa, exponent = math.frexp(math.ldexp(round(x * 2) / 2, int(y * 340)))
    return total, mantissa, exponent, *math.modf(x), math.ceil(x), math.isclose(x, y, abs_tol=1)


def reference(function, *arrays, **named):
    """The function's results on each element, as a tuple of arrays."""
    with np.errstate(all="ignore"):
        results = [
            function(*each, **named) for each in np.broadcast(*arrays, 0) for each in [each[:-1]]
        ]
    columns = zip(*results, strict=True) if isinstance(results[0], tuple) else [results]
    return tuple(np.array(each).reshape(np.broadcast(*arrays, 0).shape) for each in columns)
