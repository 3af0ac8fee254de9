"""Medians and quantiles, which select elements by rank, and sorting along a short axis."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from registry.core.dtypes import computed_as, is_float
from registry.core.errors import TraceError
from registry.formula.recorder.primitives import broadcast, ranked, reshaped
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.rules.advice import advice_for
from registry.formula.rules.functions import as_value, fixed, traces
from registry.formula.rules.reductions import Terms
from registry.formula.tracing import subscripts
from registry.formula.tracing.composed import composes
from registry.formula.tracing.tracer_state import first_of, refuse, tracer_in, transcript_of

_INT64, _FLOAT64 = np.dtype("int64"), np.dtype("float64")
#: The longest axis that is sorted by comparing its elements in a fixed order.
_LONGEST_SORTED = 16


def _in_order(items: list[Any]) -> list[Any]:
    """Sorts arrays element by element with Batcher's merge exchange. NaN goes last."""
    count, merged = len(items), 1
    while merged < count:
        for gap in (merged >> k for k in range(merged.bit_length())):
            for start in range(gap % merged, count - gap, 2 * gap):
                for k in range(start, min(start + gap, count - gap)):
                    if k // (2 * merged) == (k + gap) // (2 * merged):
                        a, b = items[k], items[k + gap]
                        items[k], items[k + gap] = np.fmin(a, b), np.maximum(a, b)
        merged *= 2
    return items


@traces(np.sort)
def _sort(recording: Recording, a: Any, axis: Any = -1, kind: Any = None, **_: Any) -> Any:
    x = as_value(recording, a)
    x, axis = (np.ravel(x), 0) if axis is None else (x, fixed(axis))
    if x.shape[axis := normalize_axis_index(axis, len(x.shape))] > _LONGEST_SORTED:
        what = f"np.sort of more than {_LONGEST_SORTED} elements"
        raise TraceError(f"{what} cannot be traced; {advice_for('sort')}")
    return np.stack(_in_order(list(np.unstack(x, axis=axis))), axis) if x.shape[axis] else x


class _Lines:
    """The elements that take part in each result, along a last axis. The others are NaN."""

    def __init__(self, x: Any, axis: Any, where: Any, skips_nan: bool) -> None:
        self.whole = whole = Terms(x, axis, where)
        x = x.converted(computed_as(x.dtype) if is_float(x.dtype) else _FLOAT64)
        order = [k for k in range(len(x.shape)) if k not in whole.axes]
        shape = *(x.shape[k] for k in order), whole.length

        def as_lines(array: Any) -> Any:
            return reshaped(np.transpose(array, (*order, *whole.axes)), shape)  # type: ignore[arg-type]

        if not whole.length:
            raise TraceError("a median or a quantile of no elements cannot be traced")
        self.x = as_lines(x if whole.mask is None else np.where(whole.mask, x, math.nan))
        counted = Terms(self.x, -1, True if whole.mask is None else as_lines(whole.mask))
        self.count = (counted.without_nan() if skips_nan else counted).count(_INT64)
        self._is_spoiled = not skips_nan and counted.fold("maximum", self.x != self.x)

    def around(self, position: Any) -> tuple[Any, Any]:
        """The sorted elements on either side of a position, which need not be whole."""
        x, low = self.x, np.floor(position).converted(_INT64)
        first: Any = ranked(x, broadcast(low, (*x.shape[:-1], 1)))
        is_last = (np.count_nonzero(x <= first, -1, keepdims=True) > low + 1) | (
            low + 1 >= self.count
        )
        following = np.min(np.where(x > first, x, math.inf), -1, keepdims=True)
        first = np.where(self._is_spoiled, math.nan, first)
        return first, np.where(is_last, first, following)

    def ended(self, result: Any, dtype: Any, keepdims: Any) -> Value:
        axes, shape = self.whole.axes, self.whole.x.shape
        kept = tuple(1 if k in axes else size for k, size in enumerate(shape))
        return self.whole.ended(reshaped(result.converted(dtype), kept), keepdims)


def _median(
    skips_nan: bool, recording: Recording, a: Any, where: Any, axis: Any, keepdims: Any
) -> Value:
    lines = _Lines(x := as_value(recording, a), axis, where, skips_nan)
    low, high = lines.around((lines.count - 1) / 2)
    middle = np.where(lines.count % 2, low, (low + high) / 2)
    return lines.ended(middle, x.dtype if is_float(x.dtype) else _FLOAT64, keepdims)


def _quantile(
    skips_nan: bool,
    recording: Recording,
    a: Any,
    where: Any,
    axis: Any,
    keepdims: Any,
    fraction: Any,
    dtype: Any,
) -> Value:
    """The rule of one quantile, which lies between two neighbours by NumPy's arithmetic."""
    lines = _Lines(as_value(recording, a), axis, where, skips_nan)
    position = (lines.count - 1) * as_value(recording, fraction).converted(_FLOAT64)
    (low, high), part = lines.around(position), position - np.floor(position)
    gap = high - low
    made = np.where(part >= 0.5, high - gap * (1 - part), low + gap * part)
    return lines.ended(made, dtype, keepdims)


def _of_selection(name: str, rule: Any, a: Any, axis: Any, *rest: Any) -> Any:
    """Call a rule on an array, or on all the elements and the mask of `x[mask]`."""
    transcript = transcript_of(tracer_in((a, axis, rest)))
    x, where = transcript.as_array(a), True
    if x.dtype.kind == "c":
        refuse(x, f"np.{name} of complex numbers")
    if (mask := first_of(x).picked) is not None:
        x, where = subscripts.whole_of(x), transcript.traced(mask)
        if x.ndim > where.ndim or axis not in (None, 0, -1) or rest[0]:
            refuse(
                x, f"this np.{name} of x[mask]", f"use np.nan{name} of np.where(mask, x, np.nan)"
            )
        axis = None
    return transcript.call(name, partial(rule, name.startswith("nan")), x, where, axis, *rest)


def _any_median(
    name: str,
    a: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: Any = False,
    keepdims: Any = False,
) -> Any:
    return _into(out, _of_selection(name, _median, a, axis, keepdims))


def _any_quantile(
    name: str,
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: Any = False,
    method: str = "linear",
    keepdims: Any = False,
    *,
    weights: Any = None,
) -> Any:
    tracer = tracer_in((a, q, axis))
    transcript = transcript_of(tracer)
    fractions = transcript.as_array(q)
    if method != "linear" or weights is not None or fractions.size > _LONGEST_SORTED**2:
        refuse(tracer, f"np.{name} with weights, another method than linear or so many points")
    is_number = isinstance(q, int | float) and not isinstance(q, np.generic)
    sample = 0.5 if is_number else np.zeros(fractions.shape, fractions.dtype)
    dtype = getattr(np, name)(np.ones(1, transcript.as_array(a).dtype), sample).dtype
    fractions = fractions / 100 if "percentile" in name else fractions
    if not np.all((fractions >= 0) & (fractions <= 1)):
        raise ValueError(f"the points of np.{name} are out of range")
    made = [
        _of_selection(name, _quantile, a, axis, keepdims, each, dtype) for each in fractions.ravel()
    ]
    if not fractions.ndim:
        return _into(out, made[0])
    return _into(out, np.stack(made).reshape(fractions.shape + made[0].shape))


def _into(out: Any, result: Any) -> Any:
    if out is not None:
        out[...] = result
    return result if out is None else out


for _name in ("median", "nanmedian", "percentile", "nanpercentile", "quantile", "nanquantile"):
    _own = _any_median if "median" in _name else _any_quantile
    composes(getattr(np, _name))(partial(_own, _name))
