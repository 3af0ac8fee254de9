"""Activation functions. Each reaches its limit at both infinities, and gives NaN only for NaN."""

import math
from typing import Any

import numpy as np

from registry.core.dtypes import FLOATS, REALS
from registry.core.errors import ArgumentError
from registry.dispatch.declare import formula_op
from registry.ops import _special
from registry.ops._special import at_least, at_most


def _finite_left(x: Any) -> Any:
    """x limited to -1000, from where every gate here is 0, since -inf times 0 would be NaN."""
    return at_least(x, -1000)


@formula_op(REALS, clamp=lambda: (0, None))
def relu(x: Any) -> Any:
    """max(x, 0)."""
    return at_least(x, 0)


@formula_op(REALS, clamp=lambda: (0, 6))
def relu6(x: Any) -> Any:
    """x limited to [0, 6]."""
    return at_most(at_least(x, 0), 6)


@formula_op(FLOATS)
def leaky_relu(x: Any, slope: float = 0.01) -> Any:
    """x where x > 0, else slope * x."""
    return np.where(x > 0, x, slope * x)


@formula_op(FLOATS)
def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return np.tanh(x)


@formula_op(FLOATS)
def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return _special.expit(x)


@formula_op(FLOATS)
def hard_sigmoid(x: Any, slope: float = 1 / 6, offset: float = 0.5) -> Any:
    """slope * x + offset, limited to [0, 1]."""
    return at_most(at_least(slope * x + offset, 0), 1)


@formula_op(FLOATS)
def hard_swish(x: Any) -> Any:
    """x * hard_sigmoid(x)."""
    x = at_least(x, -3)
    return x * at_most((x + 3) * (1 / 6), 1)


@formula_op(FLOATS)
def swish(x: Any) -> Any:
    """x * sigmoid(x)."""
    return _finite_left(x) * _special.expit(x)


@formula_op(FLOATS)
def mish(x: Any) -> Any:
    """x * tanh(softplus(x))."""
    e = np.exp(at_most(x, 20))  # from 20 up, the gate rounds to 1
    n = e * (e + 2)
    return _finite_left(x) * (n / (n + 2))


@formula_op(FLOATS, variants=[{"approximate": False}, {"approximate": True}])
def gelu(x: Any, approximate: bool = False) -> Any:
    """x times the normal CDF of x, or with `approximate`, the tanh form."""
    if not isinstance(approximate, bool):
        raise ArgumentError("gelu's approximate must be True (the tanh form) or False")
    if not approximate:
        return _finite_left(x) * _special.ndtr(x)
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return _finite_left(x) * _special.expit(x * (scale + scale * 0.044715 * (x * x)))
