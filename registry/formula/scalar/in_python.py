"""The built-in and `math` functions that are traced as Python, since they branch or loop."""

import math
from operator import index
from typing import Any


def larger(best: Any, item: Any) -> Any:
    """Take one more item into `max`. `best` is None at the start."""
    return item if best is None or item > best else best


def smaller(best: Any, item: Any) -> Any:
    """Take one more item into `min`. `best` is None at the start."""
    return item if best is None or item < best else best


def found(best: Any, default: Any) -> Any:
    """The result of `min` or `max`, once they have taken every item."""
    if best is None and default is ...:
        raise ValueError("the sequence is empty")
    return default if best is None else best


def ordered(item: Any) -> Any:
    """The item, if `sorted` can place it."""
    if item != item:
        raise ValueError("NaN has no place in a sorted list")
    return item


def in_order(a: Any, b: Any) -> Any:
    return (b, a) if b < a else (a, b)


def bisect_left(a: Any, x: Any, lo: Any = 0, hi: Any = None) -> Any:
    if lo < 0:
        raise ValueError("lo must be non-negative")
    hi = len(a) if hi is None else hi
    while lo < hi:
        middle = (lo + hi) // 2
        lo, hi = (middle + 1, hi) if a[middle] < x else (lo, middle)
    return lo


def bisect_right(a: Any, x: Any, lo: Any = 0, hi: Any = None) -> Any:
    if lo < 0:
        raise ValueError("lo must be non-negative")
    hi = len(a) if hi is None else hi
    while lo < hi:
        middle = (lo + hi) // 2
        lo, hi = (lo, middle) if x < a[middle] else (middle + 1, hi)
    return lo


def get(mapping: Any, key: Any, default: Any = None) -> Any:
    return mapping[key] if key in mapping else default  # noqa: SIM401


def each_of(items: Any) -> Any:
    for each in items:  # noqa: UP028  (`yield from` is not traced)
        yield each


def mapped(function: Any, *sequences: Any) -> Any:
    for items in zip(*sequences):  # noqa: B905
        yield function(*items)


def divmod(a: Any, b: Any) -> Any:
    return a // b, a % b


def pow(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return base**exp
    base, exp, mod = index(base), index(exp), index(mod)
    if mod == 0 or exp < 0:
        raise ValueError("pow() needs a modulus other than 0, and here no negative exponent")
    result, base = 1 % mod, base % mod
    while exp:
        if exp & 1:
            result = result * base % mod
        base, exp = base * base % mod, exp >> 1
    return result


def gcd(a: Any = 0, b: Any = 0, *others: Any) -> Any:
    a, b = index(a), index(b)
    while b:
        a, b = b, a % b
    return gcd(a, *others) if others else abs(a)


def lcm(a: Any = 1, b: Any = 1, *others: Any) -> Any:
    a = abs(index(a) // gcd(a, b) * index(b)) if a and b else 0
    return lcm(a, *others) if others else a


def isqrt(n: Any) -> Any:
    n = index(n)
    if n < 0:
        raise ValueError("isqrt() argument must be nonnegative")
    root = min(int(math.sqrt(n)), 3037000499)
    return root - 1 if root * root > n else root


_FACTORIALS = tuple(map(math.factorial, range(21)))


def factorial(n: Any) -> Any:
    if n < 0:
        raise ValueError("factorial() not defined for negative values")
    if n >= len(_FACTORIALS):
        raise OverflowError("the factorial has outgrown 64 bits; use math.gamma(n + 1)")
    return _FACTORIALS[n]


def comb(n: Any, k: Any) -> Any:
    n, k, result = index(n), index(k), 1
    if n < 0 or k < 0:
        raise ValueError("n and k must be non-negative integers")
    for i in range(min(k, n - k)):
        shared = gcd(result, i + 1)
        result = (result // shared) * ((n - i) // ((i + 1) // shared))
    return result if k <= n else 0


def perm(n: Any, k: Any = None) -> Any:
    n, k, result = index(n), index(n if k is None else k), 1
    if n < 0 or k < 0:
        raise ValueError("n and k must be non-negative integers")
    for i in range(k if k <= n else 0):
        result *= n - i
    return result if k <= n else 0


def dist(p: Any, q: Any) -> Any:
    return hypot(*[float(a) - float(b) for a, b in zip(p, q, strict=True)])


def log(x: Any, base: Any) -> Any:
    return math.log(x) / math.log(base)


def hypot(x: Any = 0.0, y: Any = 0.0, z: Any = None, *others: Any) -> Any:
    return math.hypot(x, y) if z is None else hypot(math.hypot(x, y), z, *others)


def ldexp(x: Any, i: Any) -> Any:
    i = max(min(index(i), 2200), -2200)
    third = i // 3
    return float(x) * math.exp2(third) * math.exp2(third) * math.exp2(i - 2 * third)


def frexp(x: Any) -> Any:
    x = float(x)
    if x == 0 or not math.isfinite(x):
        return x, 0
    exponent = math.floor(math.log2(abs(x))) + 1  # it may be off by one
    mantissa = ldexp(x, -exponent)
    if abs(mantissa) < 0.5:
        return mantissa * 2, exponent - 1
    return (mantissa / 2, exponent + 1) if abs(mantissa) >= 1 else (mantissa, exponent)


def isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b = float(a), float(b)
    is_near = abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol)
    return a == b or (is_near and math.isfinite(a) and math.isfinite(b))


def bit_length(n: Any) -> Any:
    n, count = abs(n), 0
    while n:
        n, count = n >> 1, count + 1
    return count


def bit_count(n: Any) -> Any:
    n, count = abs(int(n)), 0
    while n:
        n, count = n & (n - 1), count + 1
    return count


def is_integer(x: Any) -> Any:
    return bool(x % 1 == 0)
