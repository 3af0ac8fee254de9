"""layer_norm, rms_norm and log_softmax, which are array formulas."""

from typing import Any

import numpy as np

from registry.dispatch.declare import array_formula_op
from registry.dispatch.traits import Role
from registry.formula.recorder.values import Value
from registry.formula.rules.reductions import Terms

_CALLS = [{"x": (10, 96), "weight": (96,), "bias": (96,)}]


@array_formula_op(3, _CALLS, Role.LAYER_NORM)
def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""
    centred = x - np.mean(x, -1, keepdims=True)
    variance = np.mean(centred * centred, -1, keepdims=True)
    return centred * (1 / np.sqrt(variance + eps)) * weight + bias


@array_formula_op(2, _CALLS)
def rms_norm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight, along the last axis."""
    return x * (1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)) * weight


def _largest(x: Any, axis: int) -> Any:
    """The maximum along an axis, which the gradient takes as a constant."""
    if isinstance(x, Value):
        return Terms(x, axis).fold("maximum", x, detached=True)
    return x.max(axis, keepdims=True, initial=-np.inf)


@array_formula_op(1, _CALLS)
def log_softmax(x: Any, axis: int = -1) -> Any:
    """The logarithm of softmax along one axis, without its underflow."""
    shifted = x - _largest(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))
