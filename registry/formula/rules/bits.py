"""The ufuncs that work on a number's bits: its exponent, its neighbours and its divisors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from registry.core.dtypes import NumPyType, computed_as, finite_limit, is_half
from registry.formula.recorder.values import Value
from registry.formula.rules import slopes


def _as_bits(x: Value) -> Any:
    return x.then("reinterpret", dtype=np.dtype(f"i{computed_as(x.dtype).itemsize}"))


def _from_bits(bits: Any, dtype: NumPyType) -> Any:
    return bits.then("reinterpret", dtype=dtype)


def _split(x: Any) -> tuple[Any, Any]:
    """`frexp`, with the exponent in an integer as wide as x."""
    info = np.finfo(computed_as(x.dtype))
    digits, bias = int(info.nmant), int(info.maxexp) - 1
    is_tiny, is_own = abs(x) < float(info.tiny), (x == 0) | ~np.isfinite(x)
    bits = _as_bits(np.where(is_tiny, x * 2.0**digits, x))
    field = bits & (2 * bias + 1) << digits
    fraction = _from_bits(bits ^ field | (bias - 1) << digits, x.dtype)
    exponent = (field >> digits) - (bias - 1)
    exponent = np.where(is_tiny, exponent - digits, exponent)
    return np.where(is_own, x, fraction), np.where(is_own, 0, exponent)


def frexp(x: Any) -> Any:
    fraction, exponent = _split(x)
    return fraction.differentiated_as("frexp", x), exponent.astype("int32")


def ldexp(x: Any, n: Any) -> Any:
    """`x * 2**n`, by two powers that are each a normal number. Only the second product rounds."""
    info, (fraction, exponent) = np.finfo(computed_as(x.dtype)), _split(x)
    bias = int(info.maxexp) - 1
    total = np.clip(n, -4 * bias, 4 * bias).astype(exponent.dtype) + exponent
    total = np.clip(total, 6 - 2 * bias, 2 * bias)
    for half in total >> 1, total - (total >> 1):
        fraction = fraction * _from_bits((half + bias) << int(info.nmant), x.dtype)
    return fraction.differentiated_as("ldexp", x, n)


def nextafter(x: Any, toward: Any) -> Any:
    x, toward = x.rounded(), toward.rounded()
    zero, one = np.zeros((), x.dtype), np.ones((), x.dtype)
    least = float(np.nextafter(zero, one))
    if is_half(x.dtype):  # a step of between a half and one and a half places rounds to one
        step = np.maximum(abs(x) * (0.625 * (float(np.nextafter(one, one + one)) - 1)), least)
        largest = np.copysign(finite_limit(x.dtype), x)
        moved = np.copysign(np.where(x < toward, x + step, x - step), x).astype(x.dtype)
        moved = np.where(np.isinf(x), largest, moved)
    else:
        bits = _as_bits(x)
        moved = _from_bits(np.where((x < toward) == (x > 0), bits + 1, bits - 1), x.dtype)
    moved = np.where(x == 0, np.copysign(least, toward), moved)
    same = x if x.dtype == np.float16 else toward  # NumPy's choice between zeros of two signs
    result: Any = np.where(
        (x < toward) | (x > toward), moved, np.where(x == toward, same, math.nan)
    )
    return result.differentiated_as("identity", x)


def spacing(x: Any) -> Any:
    """The gap to the next float. NumPy steps away from zero, but in float16 always up."""
    x = x.rounded()
    end = np.full_like(x, math.inf)
    end = end if x.dtype == np.float16 else np.where(x < 0, -end, end)
    result: Any = np.where(np.isinf(x), math.nan, nextafter(x, end) - x)
    return result.differentiated_as("sign", x)


def _magnitude(x: Any) -> Any:
    """`abs(x)` as an unsigned integer, so that the lowest integer has one too."""
    return abs(x).astype(f"u{x.dtype.itemsize}").astype(f"u{max(x.dtype.itemsize, 4)}")


def gcd(a: Any, b: Any) -> Any:
    return _magnitude(a).then("gcd", _magnitude(b)).astype(a.dtype)


def lcm(a: Any, b: Any) -> Any:
    x, y = _magnitude(a), _magnitude(b)
    return (x // x.then("gcd", y) * y).astype(a.dtype)


def bitwise_count(x: Any) -> Any:
    """Counts the bits of each pair, of each four and of each byte, and then adds the bytes."""
    bits = _magnitude(x)
    ones = 256**bits.dtype.itemsize - 1
    bits = bits - (bits >> 1 & ones // 3)
    bits = (bits & ones // 5) + (bits >> 2 & ones // 5)
    bits = (bits + (bits >> 4)) & ones // 17
    for shift in (8, 16, 32)[: x.dtype.itemsize.bit_length() - 1]:
        bits = bits + (bits >> shift)
    return bits.astype("uint8")


RULES: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (frexp, ldexp, nextafter, spacing, gcd, lcm, bitwise_count)
}
slopes.RULES.update(
    frexp=lambda g, y, x: ldexp(g, -_split(x)[1]),
    ldexp=lambda g, y, x, n: (ldexp(g, n), None),
)
