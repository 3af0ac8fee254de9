"""An *origin* is the digest of the calls that a user wrote to compute a value.

It is how a stored kernel is known, whatever nodes today's rules record for those calls.
"""

import json
import uuid
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.core.dtypes import (
    code_of,
    is_float,
)
from registry.core.errors import TraceError
from registry.formula.expression import digest
from registry.formula.recorder.operands import (
    Operand,
)
from registry.formula.shapes.sizes import Size

if TYPE_CHECKING:
    from registry.formula.recorder.recording import Recording


def origin_of(call: str, *args: Any) -> str:
    """The digest of a call as the user wrote it. Packs store these, so it must never change."""
    return digest(json.dumps([call, *map(_spelled, args)]))


def origin_in(recording: "Recording", call: str, *args: Any) -> str:
    """The origin of a call, or in an array formula a unique one if it cannot be written down."""
    try:
        return origin_of(call, *args)
    except (TraceError, TypeError, ValueError):
        if recording.given is None:
            raise
        return uuid.uuid4().hex


def _spelled(given: Any) -> Any:
    if isinstance(given, Operand):
        return {"result": given.origin}
    if type(given) is Size:
        return {"size": given.polynomial}
    if type(given) is slice:
        return {"slice": _spelled((given.start, given.stop, given.step))}
    if given is ...:
        return {"ellipsis": None}
    if isinstance(given, np.generic) and code_of(given.dtype):
        return {given.dtype.name: _spelled(float(given) if is_float(given.dtype) else given.item())}
    if isinstance(given, float):
        return {"float": given.hex()}
    if isinstance(given, complex):
        return {"complex": [given.real.hex(), given.imag.hex()]}
    if given is None or isinstance(given, bool | int | str):
        return given
    if isinstance(given, np.dtype | type):
        return {"dtype": np.dtype(given).name}
    if isinstance(given, dict):
        return {"named": {name: _spelled(given[name]) for name in sorted(given)}}
    if isinstance(given, tuple | list):
        return [_spelled(each) for each in given]
    array = np.asarray(given)
    if not code_of(array.dtype):
        raise TraceError(f"the formula computes with {given!r:.60}, which is no number")
    if array.ndim == 0:
        return _spelled(array[()])
    return {"array": [array.dtype.name, array.shape, digest(array.tobytes())]}
