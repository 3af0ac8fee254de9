"""np.convolve, np.correlate and the filters of scipy.ndimage, as stencils.

SciPy's own Python code checks and expands the arguments. These stand for its compiled routines.
"""

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from registry.core.errors import TraceError
from registry.formula.tracing.composed import composes
from registry.formula.tracing.tracer_state import is_tracer, refuse, tracer_in, transcript_of

_NDIMAGE = "scipy.ndimage._nd_image"
#: By SciPy's number for a border's mode.
_MODES = ("edge", "wrap", "symmetric", "reflect", "constant", "wrap", "constant")
#: A filter with more taps than this is a reduction over windows.
_MOST_UNROLLED = 49


def _constant(given: Any) -> Any:
    """Weights as a real array, if the host can find them."""
    if (tracer := tracer_in(given)) is None:
        return np.asarray(given)
    transcript = transcript_of(tracer)
    is_known = transcript.is_on_host(given)
    return np.asarray(transcript.known(given)) if is_known else transcript.as_array(given)


def _shifts(padded: Any, taps: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each position at which an array of bools holds, and the slice that a tap there reads."""
    for at in map(tuple, np.argwhere(taps).tolist()):
        pairs = zip(at, taps.shape, strict=True)
        yield at, padded[tuple(slice(k, k + 1 - size or None) for k, size in pairs)]


def _weighted(padded: Any, weights: Any, skips_zeros: bool = False) -> Any:
    """The weighted sum of each window that lies inside the array."""
    if is_tracer(weights) or weights.size > _MOST_UNROLLED:
        terms = sliding_window_view(padded, weights.shape) * weights
        terms = np.where(weights == 0, 0, terms) if skips_zeros else terms
        return terms.sum(tuple(range(padded.ndim, 2 * padded.ndim)), terms.dtype)
    taps = abs(weights) > np.finfo(float).eps if skips_zeros else np.ones(weights.shape, bool)
    terms = [own if weights[at] == 1 else own * weights[at] for at, own in _shifts(padded, taps)]
    return reduce(add, terms).copy() if terms else 0


def _correlated(a: Any, v: Any, mode: str, leans_left: bool) -> Any:
    """The correlation of `a` with a `v` that is no longer. A "same" border may be uneven."""
    if a.ndim != 1 or v.ndim != 1 or not v.size:
        raise ValueError("both arrays must have one axis, which is not empty")
    more, less = len(v) // 2, (len(v) - 1) // 2
    same = (more, less) if leans_left else (less, more)
    widths = {"full": (len(v) - 1,) * 2, "same": same, "valid": (0, 0)}
    if mode not in widths:
        raise ValueError(f"mode must be one of 'valid', 'same' or 'full', not {mode!r}")
    dtype = np.result_type(a, v)
    if is_tracer(v) or not np.isfinite(v).all():  # it would make NaN of the padding
        error = TraceError("a correlation cannot be traced where a weight is NaN or infinite")
        transcript_of(tracer_in((a, v))).fail_if(mode != "valid" and ~np.isfinite(v), error)
    return _weighted(np.pad(a.astype(dtype), tuple(map(int, widths[mode]))), v.astype(dtype))


@composes(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _constant(a), _constant(v)
    if len(a) >= len(v):
        return _correlated(a, np.conj(v), mode, True)
    return _correlated(np.conj(v)[::-1], a[::-1], mode, False)


@composes(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = np.atleast_1d(_constant(a)), np.atleast_1d(_constant(v))
    a, v = (a, v) if len(a) >= len(v) else (v, a)
    return _correlated(a, v[::-1], mode, True)


def _padded(x: Any, sizes: Any, origins: Any, mode: int, cval: Any) -> Any:
    """An image with the borders that a filter of these sizes reads."""
    pairs = [(int(size), int(origin)) for size, origin in zip(sizes, origins, strict=True)]
    widths = [(size // 2 + origin, (size - 1) // 2 - origin) for size, origin in pairs]
    fill = {"constant_values": cval} if _MODES[mode] == "constant" else {}
    return np.pad(x, widths, _MODES[mode], **fill)  # type: ignore[call-overload]


def _along(x: Any, axis: Any, own: Any, others: int) -> list[Any]:
    return [own if k == int(axis) % x.ndim else others for k in range(x.ndim)]


def _store(output: Any, exact: Any, is_whole: bool) -> None:
    """Write a filter's result. SciPy truncates to integers, so only exact sums are traced."""
    if output.dtype.kind != "f" and not is_whole:
        refuse(tracer_in((output, exact)), "this filter of integers", "convert the image to floats")
    output[...] = exact if output.dtype.kind == "f" else np.asarray(exact).astype(np.int64)


def _refuse_where(condition: Any, what: str) -> None:
    error = TraceError(f"{what} cannot be traced, since SciPy's answer depends on its algorithm")
    transcript_of(condition).fail_if(condition, error)


def _filter(
    x: Any, weights: Any, output: Any, mode: int, cval: Any, origins: Any, skips_zeros: bool
) -> None:
    padded = _padded(np.asarray(x, float), weights.shape, origins, mode, cval)
    is_whole = x.dtype.kind != "f" and not is_tracer(weights) and not np.any(weights % 1)
    _store(output, _weighted(padded, weights, skips_zeros), is_whole)


@composes(f"{_NDIMAGE}.correlate")
def _correlate_image(x: Any, weights: Any, output: Any, mode: int, cval: Any, origins: Any) -> None:
    _filter(x, _constant(weights), output, mode, cval, origins, True)


@composes(f"{_NDIMAGE}.correlate1d")
def _correlate_lines(
    x: Any, weights: Any, axis: Any, output: Any, mode: int, cval: Any, origin: Any
) -> None:
    weights = _constant(weights).reshape(_along(x, axis, -1, 1))
    _filter(x, weights, output, mode, cval, _along(x, axis, origin, 0), False)


@composes(f"{_NDIMAGE}.uniform_filter1d")
def _average_lines(
    x: Any, size: Any, axis: Any, output: Any, mode: int, cval: Any, origin: Any
) -> None:
    _refuse_where(~np.isfinite(x), "a uniform filter of NaN or infinity")
    ones = np.ones(int(size)).reshape(_along(x, axis, -1, 1))
    padded = _padded(np.asarray(x, float), ones.shape, _along(x, axis, origin, 0), mode, cval)
    _store(output, _weighted(padded, _constant(ones)) / size, False)


@composes(f"{_NDIMAGE}.min_or_max_filter")
def _extremes(
    x: Any,
    footprint: Any,
    structure: Any,
    output: Any,
    mode: int,
    cval: Any,
    origins: Any,
    minimum: Any,
) -> None:
    taps = _constant(footprint)
    if is_tracer(taps) or structure is not None:
        refuse(tracer_in((x, taps)), "a footprint from the data, or a `structure`,")
    if x.dtype.kind == "f":
        _refuse_where(x != x, "a minimum or maximum filter of NaN")
    x = np.asarray(x, float) if _MODES[mode] == "constant" and cval != 0 else x
    shifted = [own for _, own in _shifts(_padded(x, taps.shape, origins, mode, cval), taps)]
    output[...] = reduce(np.minimum if minimum else np.maximum, shifted)


@composes(f"{_NDIMAGE}.min_or_max_filter1d")
def _extremes_of_lines(
    x: Any, size: Any, axis: Any, output: Any, mode: int, cval: Any, origin: Any, minimum: Any
) -> None:
    taps = np.ones(_along(x, axis, int(size), 1), bool)
    _extremes(x, taps, None, output, mode, cval, _along(x, axis, origin, 0), minimum)
