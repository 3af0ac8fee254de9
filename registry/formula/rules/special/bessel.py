"""The Bessel functions of orders 0 and 1. Each is a series near zero, and a form of its tail."""

import math
from typing import Any

import numpy as np

from registry.formula.rules.special.parts import multiply_add, pick, polynomial, special


def _small_i(order: int, x: Any) -> Any:
    square = x * x
    return (
        x * polynomial("i1", square) if order else multiply_add(polynomial("i0", square), square, 1)
    )


def _large_i(order: int, x: Any) -> Any:
    """Over exp(|x|)."""
    size = polynomial(f"i{order} tail", 1 / abs(x)) / np.sqrt(abs(x))
    return np.copysign(size, x) if order else size


def _over_x(value: Any, x: Any) -> Any:
    """A function of order 1 over x, which is 1/2 at zero."""
    return np.where(abs(x) < pick(x, 2.0**-30, 2.0**-60), 0.5, value / x)


@special(lambda y, x: i1(x))
def i0(x: Any) -> Any:
    return np.where(abs(x) < 8, _small_i(0, x), _large_i(0, x) * np.exp(abs(x)))


@special(lambda y, x: i0(x) - _over_x(y, x))
def i1(x: Any) -> Any:
    return np.where(abs(x) < 8, _small_i(1, x), _large_i(1, x) * np.exp(abs(x)))


@special(lambda y, x: i1e(x) - np.sign(x) * y)
def i0e(x: Any) -> Any:
    return np.where(abs(x) < 8, _small_i(0, x) * np.exp(-abs(x)), _large_i(0, x))


@special(lambda y, x: i0e(x) - np.sign(x) * y - _over_x(y, x))
def i1e(x: Any) -> Any:
    return np.where(abs(x) < 8, _small_i(1, x) * np.exp(-abs(x)), _large_i(1, x))


def _small_k(order: int, x: Any) -> Any:
    own, growing = polynomial(f"k{order}", x * x), polynomial(f"i{order} below 1", x * x)
    if not order:
        return own - np.log(x) * growing
    return np.where(x == 0, math.inf, own / x + x * np.log(x) * growing)


def _large_k(order: int, x: Any) -> Any:
    """Times exp(x)."""
    return polynomial(f"k{order} tail", 1 / (x + 2)) / np.sqrt(x)


@special(lambda y, x: -k1(x))
def k0(x: Any) -> Any:
    return np.where(x < 1, _small_k(0, x), _large_k(0, x) * np.exp(-x))


@special(lambda y, x: -k0(x) - y / x)
def k1(x: Any) -> Any:
    return np.where(x < 1, _small_k(1, x), _large_k(1, x) * np.exp(-x))


@special(lambda y, x: y - k1e(x))
def k0e(x: Any) -> Any:
    return np.where(x < 1, _small_k(0, x) * np.exp(x), _large_k(0, x))


@special(lambda y, x: y - k0e(x) - y / x)
def k1e(x: Any) -> Any:
    return np.where(x < 1, _small_k(1, x) * np.exp(x), _large_k(1, x))


def _waves(order: int, x: Any) -> tuple[Any, Any]:
    """J and Y for x >= 4. The phase is shifted after sin and cos, so that x is never rounded."""
    inverse, sine, cosine = 1 / x, np.sin(x), np.cos(x)
    p = polynomial(f"wave {order} real", inverse * inverse)
    q = polynomial(f"wave {order} imaginary", inverse * inverse) * inverse
    real, imaginary = (sine - cosine, -(sine + cosine)) if order else (sine + cosine, sine - cosine)
    root = np.sqrt(x)
    return (p * real - q * imaginary) / root, (p * imaginary + q * real) / root


def _small_j(order: int, x: Any) -> Any:
    square = x * x
    return (
        x * polynomial("j1", square) if order else multiply_add(polynomial("j0", square), square, 1)
    )


@special(lambda y, x: -j1(x))
def j0(x: Any) -> Any:
    return np.where(abs(x) < 4, _small_j(0, x), _waves(0, abs(x))[0])


@special(lambda y, x: j0(x) - _over_x(y, x))
def j1(x: Any) -> Any:
    return np.where(abs(x) < 4, _small_j(1, x), _waves(1, abs(x))[0] * np.copysign(1, x))


@special(lambda y, x: -y1(x))
def y0(x: Any) -> Any:
    small = polynomial("y0", x * x) + (2 / math.pi) * np.log(x) * _small_j(0, x)
    return np.where(x < 4, small, _waves(0, x)[1])


@special(lambda y, x: y0(x) - y / x)
def y1(x: Any) -> Any:
    series = x * polynomial("y1", x * x) + (2 / math.pi) * np.log(x) * _small_j(1, x)
    small = np.where(x == 0, -math.inf, series - (2 / math.pi) / x)
    return np.where(x < 4, small, _waves(1, x)[1])
