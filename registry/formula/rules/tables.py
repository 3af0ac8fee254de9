"""The rules of the functions that search a sorted table: searchsorted, digitize and interp.

A short table of constants becomes comparisons, so the formula stays elementwise. Any other is
searched by a kernel of its own.
"""

import math
from typing import Any

import numpy as np

from registry.core.dtypes import NumPyType, is_complex, is_float, promote
from registry.core.errors import DTypeError, TraceError
from registry.formula.recorder.operands import Operand
from registry.formula.recorder.primitives import reshaped, searched, sliced
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.rules.functions import as_value, fixed, traces
from registry.formula.rules.indexing import take
from registry.formula.structures import leaves_of

_INT32, _INT64, _FLOAT64 = np.dtype("int32"), np.dtype("int64"), np.dtype("float64")
#: Up to these lengths, comparing with every entry is faster than a search.
_MOST_COUNTED, _MOST_KNOTS = 96, 32
_COMPLEX = "a search cannot be traced for complex numbers; take .real or np.abs"


def _constants(table: Any, longest: float = math.inf) -> Any:
    """A table as a real array, if it is short enough and no part of it is traced. Else None."""
    if any(isinstance(each, Operand) for each in leaves_of(table)):
        return None
    if np.ndim(table) != 1:
        raise ValueError("a table must have one axis")
    return np.asarray(table) if len(table) <= longest else None


def _line(recording: Recording, table: Any, dtype: NumPyType | None = None) -> Any:
    line = as_value(recording, table)
    if len(line.shape) != 1:
        raise ValueError("a table must have one axis")
    return line if dtype is None else line.converted(dtype)


def _is_before(entry: Any, x: Any, side: str) -> Any:
    """Whether x goes after an entry, in NumPy's order, where NaN is last."""
    if is_complex(x.dtype):
        raise DTypeError(_COMPLEX)
    before = ~(x <= entry) if side == "left" else ~(x < entry)
    if not is_float(x.dtype) or (not isinstance(entry, Value) and entry == entry):
        return before
    return before & (entry == entry) if side == "left" else before & ((entry == entry) | (x != x))


def _searched(table: Any, x: Any, side: str) -> Any:
    """How many entries of a traced table are before x."""
    if is_complex(x.dtype):
        raise DTypeError(_COMPLEX)
    if is_float(x.dtype):
        return searched(table.rounded(), x.rounded(), side == "right")
    lowest = -(2**63) * (x.dtype == np.uint64)  # flipping the top bit keeps the order
    table, x = (k.converted(_INT64) ^ lowest if lowest else k.converted(_INT64) for k in (table, x))
    return searched(table, x, side == "right")


@traces(np.searchsorted)
def _searchsorted(
    recording: Recording, a: Any, v: Any, side: str = "left", sorter: Any = None
) -> Any:
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    x = as_value(recording, v)
    if sorter is not None or (entries := _constants(a, _MOST_COUNTED)) is None:
        table = _line(recording, a) if sorter is None else take(recording, a, sorter)
        dtype = promote([table.dtype, x.dtype])
        return _searched(table.converted(dtype), x.converted(dtype), side)
    x = x.converted(promote([entries.dtype, x.dtype]))
    count: Any = np.zeros_like(x, _INT64 if x.dtype.itemsize == 8 else _INT32)
    for entry in entries.astype(x.dtype):
        count = count + _is_before(entry, x, side)
    return count.converted(_INT64)


@traces(np.digitize)
def _digitize(recording: Recording, x: Any, bins: Any, right: Any = False) -> Any:
    side = "left" if fixed(right) else "right"
    if (edges := _constants(bins, _MOST_COUNTED)) is not None:
        np.digitize(0, edges)  # it checks their order
        if len(edges) and edges[0] > edges[-1]:
            return len(edges) - _searchsorted(recording, edges[::-1], x, side)
        return _searchsorted(recording, edges, x, side)
    edges = _line(recording, bins)
    if (length := edges.shape[0]) < 2:
        return _searchsorted(recording, edges, x, side)
    earlier: Any = sliced(edges, 0, slice(-1))
    later: Any = sliced(edges, 0, slice(1, None))
    falls = np.any(earlier > later)
    error = ValueError("bins must be monotonically increasing or decreasing")
    recording.fail_if(falls & np.any(earlier < later), error)
    count = _searchsorted(recording, np.where(falls, np.flip(edges), edges), x, side)
    return np.where(falls, length - count, count)


@traces(np.interp)
def _interp(
    recording: Recording,
    x: Any,
    xp: Any,
    fp: Any,
    left: Any = None,
    right: Any = None,
    period: Any = None,
) -> Any:
    x = as_value(recording, x).converted(_FLOAT64)
    if is_complex(fp.dtype) if isinstance(fp, Value) else np.iscomplexobj(_constants(fp)):
        parts = (
            [k if k is None else part(k) for k in (fp, left, right)] for part in (np.real, np.imag)
        )
        return Value.joined(*(_interp(recording, x, xp, *own, period) for own in parts))
    if period is not None:
        (x, xp, fp), left, right = _over_one_period(x, xp, fp, abs(fixed(period))), None, None
    first: Any
    last: Any
    knots, values = _constants(xp, _MOST_KNOTS), _constants(fp, _MOST_KNOTS)
    if knots is None or values is None or not np.isfinite(values).all():
        xp, fp = _line(recording, xp, _FLOAT64), _line(recording, fp, _FLOAT64)
        if xp.shape != fp.shape or not xp.shape[0]:
            raise ValueError("xp and fp must have the same length, which is not 0")
        first, last = ([reshaped(sliced(k, 0, end), ()) for k in (xp, fp)] for end in _ENDS)
        inside = _by_search(x, xp, fp) if xp.shape[0] > 1 else first[1]
    else:
        np.interp(0, knots, values)  # it checks their lengths
        knots, values = knots.astype(_FLOAT64), values.astype(_FLOAT64)
        first, last = (knots[0], values[0]), (knots[-1], values[-1])
        inside = _by_comparison(x, knots, values) if len(knots) > 1 else first[1]
    below: Any
    above: Any
    below, above = (
        recording.lift(recording.operand(own if given is None else given), _FLOAT64)
        for own, given in ((first[1], left), (last[1], right))
    )
    inside = np.where(x == last[0], last[1], inside)
    return np.where(x > last[0], above, np.where(x < first[0], below, inside))


_ENDS = slice(1), slice(-1, None)


def _over_one_period(x: Any, xp: Any, fp: Any, period: float) -> tuple[Any, Any, Any]:
    """x within a period, and a table that covers it."""
    if not period:
        raise ValueError("period must be a non-zero value")
    if (knots := _constants(xp)) is None:
        raise TraceError("np.interp with a period cannot be traced unless xp is a constant")
    order = np.argsort(knots := knots % period)
    order = np.concatenate([order[-1:], order, order[:1]])
    knots = knots[order] + period * np.array([-1.0, *[0] * len(knots), 1])
    values = _constants(fp)
    return x % period, knots, take(x.recording, fp, order) if values is None else values[order]


def _by_comparison(x: Any, knots: Any, values: Any) -> Any:
    if (np.diff(knots) < 0).any():
        raise ValueError("np.interp needs an xp that increases")
    with np.errstate(all="ignore"):
        slopes = np.where(np.diff(knots) == 0, 0, np.diff(values) / np.diff(knots))
    chosen = [each[0] for each in (knots, values, slopes)]
    for own in zip(knots[1:], values[1:], slopes[1:], strict=False):
        chosen = [np.where(x >= own[0], new, old) for new, old in zip(own, chosen, strict=True)]
    knot, value, slope = chosen
    return slope * (x - knot) + value


def _by_search(x: Any, xp: Any, fp: Any) -> Any:
    recording = x.recording
    starts, ends = ([sliced(k, 0, own) for k in (xp, fp)] for own in (slice(-1), slice(1, None)))
    widths: Any = ends[0] - starts[0]
    slopes = (ends[1] - starts[1]) / np.where(widths == 0, 1, widths)
    at = _searched(sliced(xp, 0, slice(1, -1)), x, "right")
    knot, value, slope, following = (take(recording, k, at) for k in (*starts, slopes, ends[1]))
    usual: Any = slope * (x - knot) + value
    # An infinite value makes NaN of that. NumPy then goes from the other end.
    other = np.where(np.isfinite(following), value, np.where(value == following, value, usual))
    other = np.where((x == knot) | (slope == slope), value, other)
    return np.where((usual != usual) & (x == x), other, usual)
