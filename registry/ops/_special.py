"""Functions of the math library that NumPy lacks. On arrays they compute a float64 reference."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from registry.codegen.operands import Value


def _special(name: str, reference: Callable[[float], float]) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        if isinstance(x, Value):
            return x.then(name)
        return np.vectorize(reference, otypes=[np.float64])(x).astype(x.dtype)

    return function


erf = _special("erf", math.erf)
expit = _special("expit", lambda x: math.exp(min(x, 0)) / (1 + math.exp(-abs(x))))
ndtr = _special("ndtr", lambda x: math.erfc(-x / math.sqrt(2)) / 2)
