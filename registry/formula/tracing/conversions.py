"""What a tracer is to Python: the type that it stands for, and its value as a number."""

import math
from typing import Any

import numpy as np

from registry.core.errors import TraceError
from registry.formula.recorder.numbers import Scalar
from registry.formula.tracing.tracer_state import (
    Traced,
    first_of,
    has_shapes,
    need_shapes,
    refuse,
    transcript_of,
    variable_of,
)

#: Each of these is what cannot be traced, and what to write instead.
AS_NUMBER = (
    "float(), int(), round() or a `math` function of an array",
    "use NumPy's function (np.exp, not math.exp) or .astype(dtype), or registry.vectorize",
)
AS_TRUTH = (
    "Python's `if`, `while`, `and`, `or`, `not`, `min` or `max` on an array",
    "write np.where(condition, a, b), the operators & | ~, or np.minimum and np.maximum; "
    "for a function of one element at a time, use registry.vectorize",
)
AS_ARRAY = (
    "handing an array to compiled code other than NumPy's functions",
    "call that code outside the formula, and pass the result in",
)
AN_ARRAY = np.zeros((1, 1))


def sample_of(tracer: Traced) -> Any:
    """A real array or number of the type that the tracer stands for."""
    operand = first_of(tracer)
    if isinstance(operand, Scalar):
        return operand.sample()
    if operand.weak:
        return operand.dtype.type(1).item()
    return operand.dtype.type(1) if is_numpy_scalar(tracer) else AN_ARRAY


def is_numpy_scalar(tracer: Traced) -> bool:
    """Whether NumPy would have a scalar here, as its ufuncs and reductions give at rank 0."""
    variable, recording = variable_of(tracer), transcript_of(tracer).recording
    if variable.is_array or variable.is_view or variable.first.picked or recording.released:
        return False
    if recording.given is None:
        return not variable.first.spans
    return not recording.shapes[variable.first.index]


def value_on_host(tracer: Traced, what: str, instead: str, as_numpy_does: bool = False) -> Any:
    """The real value of a tracer that depends on no array. Any other is refused.

    A formula may catch the refusal only if NumPy would have raised too.
    """
    transcript = transcript_of(tracer)
    if transcript.is_on_host(tracer):
        return transcript.known(tracer)
    if as_numpy_does and not (has_shapes(tracer) and math.prod(first_of(tracer).shape) == 1):
        raise TraceError(f"{what} cannot be traced; {instead}")
    refuse(tracer, what, instead)


def check_is_one(tracer: Any, what: str, instead: str) -> None:
    """Refuse an array that may have other than one element."""
    need_shapes(tracer)
    if first_of(tracer).picked or math.prod(first_of(tracer).shape) != 1:
        refuse(tracer, what, instead)


def as_number(tracer: Any, kind: type) -> Any:
    """`float(x)` or the like for an array of one element. The number stays in the kernel."""
    transcript = transcript_of(tracer)
    if not has_shapes(tracer) or math.prod(first_of(tracer).shape) == 1:
        check_is_one(tracer, *AS_NUMBER)
    else:  # NumPy raises too, and the formula may catch it
        raise TraceError("{} cannot be traced; {}".format(*AS_NUMBER))
    if kind is int and first_of(tracer).dtype.kind == "f":
        error = ValueError("NaN or infinity cannot be converted to an integer")
        transcript.fail_if(~np.isfinite(tracer), error)
    made = transcript.record("number", lambda _, x: np.reshape(x, ()).astype(kind), tracer)
    made.weak = True
    return transcript.traced(made)
