"""The rules of NumPy's reductions, with their arguments and dtypes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from registry.core.dtypes import (
    BOOL,
    NumPyType,
    Shape,
    is_complex,
    is_float,
    is_inexact,
    limits,
    part_of,
)
from registry.formula.recorder.operands import traced_dtype
from registry.formula.recorder.primitives import (
    broadcast,
    identity,
    positions,
    reduced,
    reshaped,
    run_time_size,
)
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.rules.functions import as_value, fixed, traces

_INT32, _INT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("int32", "int64", "float32", "float64"))


class Terms:
    """An array, the axes to reduce, and which elements take part. Each result keeps those axes."""

    def __init__(self, x: Any, axis: Any, where: Any = True) -> None:
        self.x, self.recording, rank = x, x.recording, len(x.shape)
        axis = None if not rank and fixed(axis) in (0, -1) else fixed(axis)
        self.axes: Shape = (*range(rank),) if axis is None else normalize_axis_tuple(axis, rank)
        self.length = math.prod(x.shape[k] for k in self.axes)
        self.mask: Any = None
        if isinstance(where, Value) and where.shape and where.dtype != BOOL:
            raise TypeError(f"`where` must hold bools, not {where.dtype}")
        if where is not True:
            self.mask = broadcast(self.recording.lift(self.recording.operand(where), BOOL), x.shape)
        if (rows := self.recording.rows) is not None and 0 in self.axes:
            rows = broadcast(reshaped(rows, rows.shape + (1,) * (rank - 1)), x.shape)
            self.mask = rows if self.mask is None else rows & self.mask

    def without_nan(self) -> "Terms":
        if is_inexact(self.x.dtype):
            self.mask = self.x == self.x if self.mask is None else self.mask & (self.x == self.x)
        return self

    def fold(self, kind: str, x: Any, detached: bool = False) -> Any:
        """Reduce an array of the terms' shape, in its own dtype."""
        dtype = x.dtype
        if self.mask is not None:
            x = np.where(self.mask, x, self.recording.lift(identity(kind, dtype), dtype))
        if dtype.kind in "biu" and dtype.itemsize < 4:
            x = x.converted(_INT32)
        return reduced(x, kind, self.axes, detached).converted(dtype)

    def extreme(self, kind: str, x: Any, detached: bool = False) -> Any:
        error = ValueError(f"zero-size array to reduction operation {kind} which has no identity")
        if not self.length:
            raise error
        if (rows := self.recording.rows) is not None and 0 in self.axes:
            self.recording.fail_if(~np.any(rows), error)
        return self.fold(kind, x, detached)

    def count(self, dtype: NumPyType, less: Any = 0) -> Any:
        """How many elements take part, less a number, and at least 0."""
        if self.mask is None:
            label = tuple(k - len(self.x.shape) for k in self.axes), less
            return run_time_size(self.recording, max(self.length - less, 0), dtype, label)
        count = reduced(self.mask.converted(self.counter(1)), "add", self.axes).converted(dtype)
        return np.maximum(count - less, 0) if less else count

    def counter(self, largest: int) -> NumPyType:
        """The narrowest type for an exact sum of integers of this size. It has the most lanes."""
        return _INT32 if largest * self.length < 2**31 else _INT64

    def total(self, dtype: NumPyType) -> Any:
        x = self.x
        if x.dtype.kind in "biu" and x.dtype.itemsize == 1 and dtype.itemsize == 8:
            return self.fold("add", x.converted(self.counter(255))).converted(dtype)
        return self.fold("add", x.converted(dtype))

    def mean(self, dtype: NumPyType) -> Any:
        if is_complex(dtype):
            count = self.count(part_of(dtype))
            return Value.joined(*(each / count for each in self.total(dtype).parts()))
        if not is_float(dtype):
            return (self.total(dtype) / self.count(_FLOAT64)).converted(dtype)
        return self.total(dtype) / self.count(dtype)

    def ended(self, result: Value, keepdims: Any) -> Value:
        """A result that has kept the reduced axes, without them unless `keepdims`."""
        kept = tuple(size for k, size in enumerate(self.x.shape) if k not in self.axes)
        return result if fixed(keepdims) else reshaped(result, kept)


def _terms(recording: Recording, a: Any, axis: Any, where: Any, skips_nan: bool) -> Terms:
    terms = Terms(as_value(recording, a), axis, where)
    return terms.without_nan() if skips_nan else terms


def float_type_of(dtype: NumPyType) -> NumPyType:
    """The dtype of a mean: that of floats and complex numbers, and else float64."""
    return dtype if is_inexact(dtype) else _FLOAT64


def _squared_size(x: Any) -> Any:
    if not is_complex(x.dtype):
        return x * x
    real, imaginary = x.parts()
    return real * real + imaginary * imaginary


def _with_nan_form(usual: Any, skipping: Any, **named: Any) -> Callable[[Any], Any]:
    """Register a rule whose first parameter says whether NaN is skipped."""

    def register(rule: Any) -> Any:
        traces(usual)(partial(rule, False, **named))
        traces(skipping)(partial(rule, True, **named))
        return rule

    return register


@_with_nan_form(np.sum, np.nansum, kind="add")
@_with_nan_form(np.prod, np.nanprod, kind="multiply")
def _accumulated(
    skips_nan: bool,
    recording: Recording,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
    *,
    kind: str,
) -> Value:
    terms = _terms(recording, a, axis, where, skips_nan)
    own = terms.x.dtype
    widened = own if is_inexact(own) else np.dtype("uint64" if own.kind == "u" else "int64")
    dtype = widened if dtype is None else traced_dtype(dtype)
    result = terms.total(dtype) if kind == "add" else terms.fold(kind, terms.x.converted(dtype))
    if initial is not None:
        result = getattr(np, kind)(result, recording.lift(recording.operand(initial), dtype))
    return terms.ended(result, keepdims)


@_with_nan_form(np.amax, np.nanmax, kind="maximum")
@_with_nan_form(np.max, np.nanmax, kind="maximum")
@_with_nan_form(np.amin, np.nanmin, kind="minimum")
@_with_nan_form(np.min, np.nanmin, kind="minimum")
def _extreme(
    skips_nan: bool,
    recording: Recording,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
    *,
    kind: str,
) -> Value:
    if where is not True and initial is None:
        raise ValueError(f"{kind} has no identity, so to use a where mask, give `initial`")
    terms = _terms(recording, a, axis, where, skips_nan)
    if initial is None:
        result = terms.extreme(kind, terms.x)
        if skips_nan and is_float(terms.x.dtype):
            result = np.where(terms.fold("maximum", terms.mask), result, math.nan)
        return terms.ended(result, keepdims)
    start = recording.lift(recording.operand(initial), terms.x.dtype)
    result = terms.fold(kind, terms.x)
    result = getattr(np, kind)(result, start) if terms.length else broadcast(start, result.shape)
    return terms.ended(result, keepdims)


def _truth(
    kind: str,
    recording: Recording,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Value:
    terms = _terms(recording, a, axis, where, False)
    kind = kind if terms.length else {"maximum": "add", "minimum": "multiply"}[kind]
    return terms.ended(terms.fold(kind, terms.x.converted(BOOL)), keepdims)


traces(np.any)(partial(_truth, "maximum"))
traces(np.all)(partial(_truth, "minimum"))


@traces(np.count_nonzero)
def _count_nonzero(recording: Recording, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(as_value(recording, a).converted(BOOL), axis, keepdims=keepdims)


@traces(np.ptp)
def _ptp(_: Recording, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return np.max(a, axis, out, keepdims) - np.min(a, axis, out, keepdims)


@_with_nan_form(np.mean, np.nanmean)
def _mean(
    skips_nan: bool,
    recording: Recording,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Value:
    terms = _terms(recording, a, axis, where, skips_nan)
    dtype = float_type_of(terms.x.dtype) if dtype is None else traced_dtype(dtype)
    return terms.ended(terms.mean(dtype), keepdims)


@_with_nan_form(np.var, np.nanvar, root=False)
@_with_nan_form(np.std, np.nanstd, root=True)
def _spread(
    skips_nan: bool,
    recording: Recording,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
    root: bool,
) -> Value:
    """The variance or its root, in two passes, since the mean of the squares would cancel."""
    terms = _terms(recording, a, axis, where, skips_nan)
    dtype = float_type_of(terms.x.dtype) if dtype is None else traced_dtype(dtype)
    if not is_inexact(dtype):
        raise TypeError(f"a variance in {dtype} cannot be traced; use a float dtype")
    ddof = fixed(ddof if correction is None else correction)
    deviations = terms.x - (terms.mean(dtype) if mean is None else mean)
    count = terms.count(part_of(dtype), ddof)
    result = terms.fold("add", _squared_size(deviations).converted(part_of(dtype))) / count
    if skips_nan and ddof and is_inexact(terms.x.dtype):
        result = np.where(count > 0, result, math.nan)
    return terms.ended(np.sqrt(result) if root else result, keepdims)


def _position(
    kind: str,
    recording: Recording,
    a: Any,
    axis: Any = None,
    out: Any = None,
    *,
    keepdims: Any = False,
    skips_nan: bool = False,
) -> Value:
    """The first position that holds the extreme value, or that holds NaN."""
    x = as_value(recording, a)
    if axis is not None and x.shape:
        axis = normalize_axis_index(fixed(axis), len(x.shape))
    terms = _terms(recording, x, axis, True, False)
    is_real, known = is_float(x.dtype), x == x
    if skips_nan and is_real:
        x = np.where(known, x, -math.inf if kind == "maximum" else math.inf)
    numbers: Any = positions(recording, x.shape, sorted(terms.axes))
    if np.can_cast(x.dtype, _FLOAT32) and numbers.dtype == _INT32 and terms.length:  # in one pass
        x = x.rounded().converted(_FLOAT32)
        candidates = numbers.then("candidate", x if kind == "maximum" else -x, dtype=_INT64)
        result = ~terms.extreme("maximum", candidates) & 0xFFFFFFFF
    else:
        found = x == terms.extreme(kind, x)
        found = found | (x != x) if is_real and not skips_nan else found
        result = terms.fold("minimum", np.where(found, numbers, limits(numbers.dtype)[1]))
    if skips_nan and is_real:
        recording.fail_if(~terms.fold("maximum", known), ValueError("All-NaN slice encountered"))
    return terms.ended(result.converted(_INT64), keepdims)


traces(np.argmax)(partial(_position, "maximum"))
traces(np.argmin)(partial(_position, "minimum"))
traces(np.nanargmax)(partial(_position, "maximum", skips_nan=True))
traces(np.nanargmin)(partial(_position, "minimum", skips_nan=True))


@traces(np.average)
def _average(
    recording: Recording,
    a: Any,
    axis: Any = None,
    weights: Any = None,
    returned: Any = False,
    *,
    keepdims: Any = False,
) -> Any:
    terms = Terms(x := as_value(recording, a), axis)
    if weights is None:
        scale, result = terms.count(float_type_of(x.dtype)), terms.mean(float_type_of(x.dtype))
    else:
        w = as_value(recording, weights)
        if w.shape != x.shape:
            if axis is None or w.shape != tuple(x.shape[k] for k in terms.axes):
                raise ValueError("the weights must have the array's shape, or that of its `axis`")
            shape = tuple(size if k in terms.axes else 1 for k, size in enumerate(x.shape))
            w = reshaped(np.transpose(w, np.argsort(terms.axes).tolist()), shape)  # type: ignore[arg-type]
        w = w.converted(np.result_type(float_type_of(x.dtype), w))
        scale = reduced(w, "add", terms.axes) if terms.mask is None else terms.fold("add", w)
        recording.fail_if(scale == 0, ZeroDivisionError("Weights sum to zero, can't be normalized"))
        result = terms.fold("add", x * w) / scale
    both = [terms.ended(each, keepdims) for each in (result, broadcast(scale, result.shape))]
    return tuple(both) if fixed(returned) else both[0]


@traces(np.linalg.vector_norm)
def _vector_norm(
    recording: Recording, x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2
) -> Value:
    x, ord = as_value(recording, x), fixed(ord)
    terms = Terms(x := x.converted(float_type_of(x.dtype)), axis)
    if ord == math.inf:
        result = terms.fold("maximum" if terms.length else "add", abs(x))
    elif ord == -math.inf:
        result = terms.extreme("minimum", abs(x))
    elif ord in (0, 1):
        result = terms.fold("add", abs(x) if ord else (x != 0).converted(part_of(x.dtype)))
    else:
        total = terms.fold("add", _squared_size(x) if ord == 2 else abs(x) ** ord)
        result = total ** (1 / ord)
        if ord > 0:  # so that the gradient at 0 is 0
            result = np.where(total == 0, 0, result)
    return terms.ended(result, keepdims)


@traces(np.linalg.norm)
def _norm(
    recording: Recording, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False
) -> Value:
    terms, ord = Terms(x := as_value(recording, x), axis), fixed(ord)
    if (ord is None and axis is None) or (ord in (None, "fro", "f") and len(terms.axes) == 2):
        return _vector_norm(recording, x, axis=axis, keepdims=keepdims)  # type: ignore[no-any-return]
    if len(terms.axes) == 1 and not isinstance(ord, str):
        ord = 2 if ord is None else ord
        return _vector_norm(recording, x, axis=axis, keepdims=keepdims, ord=ord)  # type: ignore[no-any-return]
    if len(terms.axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(f"a norm of order {ord!r} over {len(terms.axes)} axes cannot be traced")
    summed, compared = terms.axes if abs(ord) == 1 else terms.axes[::-1]
    sums = np.sum(abs(x.converted(float_type_of(x.dtype))), summed, keepdims=True)
    extreme: Any = np.min if ord < 0 else np.max if x.shape[compared] else np.sum
    return terms.ended(extreme(sums, compared, keepdims=True), keepdims)


#: For a ufunc's name, the function that its `reduce` amounts to.
OF_UFUNCS: dict[str, Any] = {
    "add": np.sum,
    "multiply": np.prod,
    "maximum": np.max,
    "minimum": np.min,
    "fmax": np.nanmax,
    "fmin": np.nanmin,
    "logical_and": np.all,
    "logical_or": np.any,
}
