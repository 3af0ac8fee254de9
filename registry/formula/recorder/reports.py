"""How a kernel reports that an element has raised: it writes the error's code to an address.

The address is a run-time scalar, which whoever launches the kernel fills in.
"""

from dataclasses import replace

import numpy as np

from registry.formula.recorder.numbers import Scalar
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.trace import Trace
from registry.formula.recorder.values import Value

#: The scalar's label and its origin.
REPORT = "report"


def reporting(recording: Recording, result: Value, code: Value) -> Value:
    """A result whose computing also reports each `code` that is not 0."""
    address = recording.numbers.get(REPORT) or Scalar(recording, lambda _: 0, int, REPORT, REPORT)
    return result.then("checked", code, recording.lift(address, np.dtype("int64")))


def is_report(scalar: object) -> bool:
    return isinstance(scalar, Scalar) and scalar.origin == REPORT


def reporting_to(trace: Trace, address: int) -> Trace:
    """A trace whose kernel writes to a zeroed int32. At 0, a CPU kernel returns the code."""
    own = Scalar(Recording(0, 0), lambda _: address, int, REPORT, REPORT)
    return replace(trace, scalars=tuple(own if is_report(k) else k for k in trace.scalars))
