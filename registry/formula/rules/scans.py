"""The rules of running totals: cumsum, cumprod and `ufunc.accumulate`."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from registry.core.dtypes import BOOL, NumPyType, is_float, is_inexact, limits
from registry.core.errors import TraceError
from registry.formula.recorder.operands import traced_dtype
from registry.formula.recorder.primitives import (
    Scan,
    filled,
    identity,
    joined,
    positions,
    preceding,
    reshaped,
    scanned,
    sliced,
)
from registry.formula.recorder.recording import Recording
from registry.formula.rules.functions import as_value, fixed, traces
from registry.formula.rules.reductions import OF_UFUNCS

_INT32, _INT64 = np.dtype("int32"), np.dtype("int64")
#: By a ufunc's name: the kind of scan that accumulates it.
_KINDS = {name: name for name in ("add", "multiply", "maximum", "minimum")}
_KINDS |= {f"{own}_{k}": k for own in ("bitwise", "logical") for k in ("and", "or", "xor")}


def _running(x: Any, kind: str, axis: int) -> Any:
    """A scan in any dtype. Kernels take only floats and signed integers of 32 bits or more."""
    dtype = x.dtype
    if dtype == BOOL:
        kind = {"add": "or", "multiply": "and"}.get(kind, kind)
    if dtype.kind not in "biu":
        return scanned(x, Scan(kind, axis))
    signed = _INT32 if dtype.itemsize < 8 else _INT64
    if dtype.kind == "u" and dtype.itemsize == signed.itemsize and kind in ("maximum", "minimum"):
        lowest = limits(signed)[0]  # flipping the top bit keeps the order
        made: Any = scanned(x.converted(signed) ^ lowest, Scan(kind, axis))
        return (made ^ lowest).converted(dtype)
    return scanned(x.converted(signed), Scan(kind, axis)).converted(dtype)


def _skipping_nan(x: Any, kind: str, axis: int) -> Any:
    """The running `fmax` or `fmin`, which is NaN until a number has come."""
    if not is_float(x.dtype):
        return _running(x, kind, axis)
    made = _running(np.where(x == x, x, identity(kind, x.dtype)), kind, axis)
    return np.where(_running(x == x, "or", axis), made, math.nan)


def _log_sums(x: Any, axis: int, power: Any, logarithm: Any) -> Any:
    """The running `logaddexp`. Each sum is scaled by its largest term, so that none overflows."""
    top: Any = scanned(x, Scan("maximum", axis, detached=True))
    scale: Any = np.where(np.isfinite(top), top, 0)
    earlier = preceding(top, axis, -math.inf)
    sums: Any = scanned(power(x - scale), Scan("linear", axis), power(earlier - scale))
    return np.where(np.isfinite(top), logarithm(sums) + scale, top)


def _differences(x: Any, axis: int) -> Any:
    is_first: Any = positions(x.recording, x.shape, [axis]) == 0
    return _running(np.where(is_first, x, -x), "add", axis)


_OTHERS: dict[str, Any] = {
    "fmax": lambda x, axis: _skipping_nan(x, "maximum", axis),
    "fmin": lambda x, axis: _skipping_nan(x, "minimum", axis),
    "logaddexp": partial(_log_sums, power=np.exp, logarithm=np.log),
    "logaddexp2": partial(_log_sums, power=np.exp2, logarithm=np.log2),
    "subtract": _differences,
}


def _total_type(ufunc: np.ufunc, dtype: NumPyType) -> NumPyType:
    if dtype.kind not in "biu":
        return BOOL if ufunc.__name__.startswith("logical") else dtype
    return ufunc.accumulate(np.zeros(1, dtype)).dtype


@traces("ufunc.accumulate")
def _accumulate(
    ufunc: np.ufunc, recording: Recording, array: Any, axis: Any = 0, dtype: Any = None
) -> Any:
    name, x = ufunc.__name__, as_value(recording, array)
    if name not in _KINDS and name not in _OTHERS:
        known = ", ".join(sorted([*_KINDS, *_OTHERS]))
        raise TraceError(f"np.{name}.accumulate cannot be traced; use that of {known}")
    if not x.shape:
        raise TypeError("cannot accumulate on a scalar")
    if name.startswith("bitwise") and x.dtype.kind not in "biu":
        raise TypeError(f"np.{name} is not defined for {x.dtype}")
    axis = normalize_axis_index(
        fixed(0 if axis is None and not x.shape[1:] else axis), len(x.shape)
    )
    x = x.converted(_total_type(ufunc, x.dtype) if dtype is None else traced_dtype(dtype))
    if not x.shape[axis]:
        return x
    return _running(x, _KINDS[name], axis) if name in _KINDS else _OTHERS[name](x, axis)


#: The ufuncs whose `reduce` no other function stands for.
BY_LAST_TOTAL = {*_KINDS, *_OTHERS} - OF_UFUNCS.keys()


def last_total(
    ufunc: np.ufunc,
    recording: Recording,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: Any = False,
) -> Any:
    """`ufunc.reduce`, along one axis or all."""
    x = as_value(recording, array)
    line, own = (np.ravel(x), 0) if axis is None else (x, fixed(axis))
    totals = _accumulate(ufunc, recording, line, own, dtype)
    if not totals.shape[own]:
        raise TraceError(f"np.{ufunc.__name__}.reduce of no elements cannot be traced")
    made: Any = sliced(totals, own % len(totals.shape), slice(-1, None))
    if fixed(keepdims):
        return reshaped(made, (1,) * len(x.shape)) if axis is None else made
    return np.squeeze(made, own)


def _cumulative(
    ufunc: np.ufunc,
    skips_nan: bool,
    recording: Recording,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    x = as_value(recording, a)
    if skips_nan and is_inexact(x.dtype):
        x = np.where(x == x, x, ufunc.identity)
    if axis is None or not x.shape:
        x, axis = np.ravel(x), axis or 0
    return _accumulate(ufunc, recording, x, axis, dtype)


def _standard(
    ufunc: np.ufunc,
    recording: Recording,
    x: Any,
    *,
    axis: Any = None,
    dtype: Any = None,
    include_initial: Any = False,
) -> Any:
    """`np.cumulative_sum` or `np.cumulative_prod`."""
    x = as_value(recording, x)
    if axis is None and len(x.shape) > 1:
        raise ValueError("for arrays which have more than one dimension, `axis` is required")
    made = _cumulative(ufunc, False, recording, x, axis, dtype)
    if not fixed(include_initial):
        return made
    axis = normalize_axis_index(fixed(axis) or 0, len(made.shape))
    edge = (*made.shape[:axis], 1, *made.shape[axis + 1 :])
    return joined([filled(recording, edge, ufunc.identity, made.dtype), made], axis)


for _ufunc, _usual, _skipping, _other in (
    (np.add, np.cumsum, np.nancumsum, np.cumulative_sum),
    (np.multiply, np.cumprod, np.nancumprod, np.cumulative_prod),
):
    traces(_usual)(partial(_cumulative, _ufunc, False))
    traces(_skipping)(partial(_cumulative, _ufunc, True))
    traces(_other)(partial(_standard, _ufunc))
