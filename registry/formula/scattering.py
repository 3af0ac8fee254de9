"""Assignment by arrays of indices."""

from typing import Any

from registry.core.errors import TraceError
from registry.formula.operands import Recording


def assigned(recording: Recording, x: Any, key: Any, given: Any) -> Any:
    """x after `x[key] = given`."""
    raise TraceError(
        "assignment to y[indices] cannot be traced; write y = np.where(mask, value, y)"
    )


def spread(piece: Any, mask: Any, after: int) -> Any:
    raise TraceError("assigning a whole array to y[mask] cannot be traced; assign value[mask]")
