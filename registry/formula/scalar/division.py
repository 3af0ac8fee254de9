"""Division of 64-bit integers. No ISA has it for vectors, so numbers below 2**50 go by float64."""

from typing import Any

import numpy as np

from registry.formula.recorder.values import Value
from registry.formula.scalar.lanes import FLOAT64, Lanes, bounds_of, is_within

#: Below this, the rounded quotient has the right floor, and its product by the divisor is exact.
_EXACT = 2**50


def divided(lanes: Lanes, symbol: str, a: Any, b: Any, operands: list[Any], dtype: Any) -> Value:
    """`a // b` or `a % b`, for numbers that NumPy would get as `operands` of a 64-bit dtype."""
    x, y = (lanes.cast(each, dtype) for each in operands)
    top, bottom = (lanes.cast(each, FLOAT64) for each in (x, y))
    if isinstance(operands[1], Value) or operands[1] <= 0:
        quotient = lanes.numpy(lambda p, q: np.floor(p / q), top, bottom)
    else:  # half a step keeps the product clear of whole numbers, by more than its error
        quotient = lanes.numpy(lambda p: np.floor((p + 0.5) * (1 / int(operands[1]))), top)
    near = (
        quotient
        if symbol == "//"
        else lanes.numpy(lambda p, q, n: p - n * q, top, bottom, quotient)
    )
    quick = lanes.cast(near, dtype)
    if bounds_of(b)[0] <= 0 <= bounds_of(b)[1]:
        quick = lanes.numpy(lambda divisor, own: np.where(divisor == 0, 0, own), y, quick)
    sizes = [
        lanes.where(lanes.numpy(lambda n: abs(n) >= _EXACT, own))
        for number, own in ((a, top), (b, bottom))
        if not is_within(bounds_of(number), (-_EXACT, _EXACT))
    ]
    large = lanes.masks.both(lanes.path, lanes.masks.union(*sizes))
    exact = lanes.numpy(np.floor_divide if symbol == "//" else np.remainder, x, y)
    return lanes.select(large, exact, quick)
