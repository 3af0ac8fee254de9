"""The base of the values that tracing rules compute with, and the helpers that all of them use.

An operand is a `Value` (values.py), which is an array, or a `Scalar` (numbers.py), which is a
number that the host computes for each call. NumPy's functions on either record into a `Recording`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from registry.core.dtypes import (
    NumPyType,
    code_of,
    numpy_type,
)
from registry.core.errors import DTypeError, RangeError, TraceError

if TYPE_CHECKING:
    from registry.formula.recorder.recording import Recording


#: The rule for each NumPy function, from `rules/`; and under `np.ufunc`, that for all ufuncs.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}


class NeedsShapes(TraceError):
    """The formula is not elementwise, so it must be traced again with a call's shapes."""


NOT_ELEMENTWISE = (
    "the formula uses shapes, reductions or indexing, and only elementwise ones fit here"
)


def fitted(number: Any, dtype: NumPyType) -> Any:
    """A number as a dtype holds it. One that does not fit is a RangeError."""
    try:
        with np.errstate(all="ignore"):
            return np.array(number, dtype).item()
    except (OverflowError, ValueError):
        raise RangeError(
            f"{number} does not fit in {dtype}; widen the array with .astype"
        ) from None


def traced_dtype(spelling: Any) -> NumPyType:
    """The dtype that a user has named, if kernels can compute in it."""
    if isinstance(spelling, type) and issubclass(spelling, np.dtype):  # as in `type(x.dtype)`
        spelling = spelling.type
    try:
        dtype = numpy_type(spelling)
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(f"{spelling!r} is not a dtype") from None
    if not (code_of(dtype) and dtype.isnative):
        raise DTypeError(f"a kernel cannot compute in {dtype}; use a type such as float32")
    return dtype


class Operand(NDArrayOperatorsMixin):
    """What arrays and run-time scalars have in common while tracing."""

    recording: "Recording"
    #: The digest of the calls that a user wrote to compute it. Empty inside a rule.
    origin = ""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[np.ufunc](ufunc, self.recording, *args, **kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return FUNCTIONS[function](self.recording, *args, **kwargs)
