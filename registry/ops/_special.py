"""Functions that the built-ins need and NumPy lacks. On arrays they compute a reference."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from registry.formula.recorder.values import Value
from registry.formula.tracing.tracer_state import transcript_of
from registry.formula.tracing.tracers import Tracer


def _special(name: str, reference: Callable[[float], float]) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        if isinstance(x, Tracer):  # a user's formula calls a built-in's plain function
            return transcript_of(x).call(name, lambda _, value: value.then(name), x)
        if isinstance(x, Value):
            return x.then(name)
        return np.vectorize(reference, otypes=[np.float64])(x).astype(x.dtype)

    return function


def _flat_at_bound(ufunc: np.ufunc) -> Callable[[Any, float], Any]:
    """`maximum` or `minimum` with a constant, whose slope at the bound is 0, as relu's is."""

    def function(x: Any, bound: float) -> Any:
        result = ufunc(x, bound)
        if isinstance(result, Value):
            limit = result.recording.lift(bound, result.dtype)
            result.differentiated_as(f"flat {ufunc.__name__}", limit, x)
        return result

    return function


at_least, at_most = _flat_at_bound(np.maximum), _flat_at_bound(np.minimum)
erf = _special("erf", math.erf)
expit = _special("expit", lambda x: math.exp(min(x, 0)) / (1 + math.exp(-abs(x))))
ndtr = _special("ndtr", lambda x: math.erfc(-x / math.sqrt(2)) / 2)
