"""Functions of NumPy and SciPy, written in terms of others as a formula's own code is.

Each runs on tracers. It may return NotImplemented, to leave the call to the function's rule.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from registry.formula.tracing.tracer_state import is_tracer, refuse, tracer_in

#: By the function or, if importing it would be slow, by its module and qualified name.
COMPOSED: dict[Any, Callable[..., Any]] = {}
#: Up to this many values, `np.isin` compares with each in turn.
_MOST_COMPARED = 32


def composes(function: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Have the decorated function stand for this one."""
    return lambda own: COMPOSED.setdefault(function, own)


@composes(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    own = np.result_type(dst, src) if isinstance(src, int | float) else np.asarray(src).dtype
    if not np.can_cast(own, dst.dtype, casting):
        raise TypeError(f"{own} cannot be cast to {dst.dtype} by the rule {casting!r}")
    dst[...] = src if where is True else np.where(where, np.asarray(src, dst.dtype), dst)


def _safely(values: Any, dtype: Any) -> Any:
    """Values to put into an array. If they are an array themselves, they may lose nothing."""
    if isinstance(values, np.ndarray) and not np.can_cast(values.dtype, dtype):
        raise TypeError(f"{values.dtype} cannot be cast to {dtype} by the rule 'safe'")
    return np.asarray(values, dtype)


@composes(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    mask, values = np.asarray(mask, bool), _safely(values, a.dtype)
    if values.ndim == 0:
        a[mask] = values
        return
    if values.shape != a.shape:
        values = np.take(values, np.arange(a.size) % values.size).reshape(a.shape)
    a[...] = np.where(mask.reshape(a.shape), values, a)


@composes(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    mask, vals = np.asarray(mask, bool), _safely(vals, arr.dtype)
    if vals.ndim == 0 or is_tracer(vals.size):
        arr[mask] = vals
        return
    turns = (np.cumsum(mask).reshape(arr.shape) - 1) % vals.size
    arr[...] = np.where(mask.reshape(arr.shape), np.take(vals, turns), arr)


@composes(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    condition, arr = np.asarray(condition, bool), np.asarray(arr)
    return arr[condition] if condition.shape == arr.shape else arr.ravel()[condition.ravel()]


@composes(np.flatnonzero)
def _flatnonzero(a: Any) -> Any:
    return np.nonzero(np.ravel(a))[0]


@composes(np.piecewise)
def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **named: Any) -> Any:
    x = np.asarray(x)
    is_one = not isinstance(condlist, list | tuple) and np.ndim(condlist) == x.ndim
    conditions = [np.asarray(each, bool) for each in ([condlist] if is_one else condlist)]
    if len(funclist) == len(conditions) + 1:
        otherwise = np.ones_like(x, bool)
        for each in conditions:
            otherwise = otherwise & ~each
        conditions.append(otherwise)
    elif len(funclist) != len(conditions):
        count = len(conditions)
        raise ValueError(f"with {count} conditions, give {count} or {count + 1} functions")
    y = np.zeros_like(x)
    for condition, function in zip(conditions, funclist, strict=True):
        y[condition] = function(x[condition], *args, **named) if callable(function) else function
    return y


@composes(np.nan_to_num)
def _nan_to_num(x: Any, copy: Any = True, *args: Any, **named: Any) -> Any:
    if copy and not args:
        return NotImplemented
    made = np.nan_to_num(x, **dict(zip(("nan", "posinf", "neginf"), args, strict=False)), **named)
    if copy or not isinstance(x, np.ndarray):
        return made
    x[...] = made
    return x


@composes(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*[np.shape(each) for each in args])
    return tuple([np.broadcast_to(each, shape) for each in args])


@composes(np.choose)
def _choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    index, count = np.asarray(a), len(choices)
    if mode != "raise":
        index = index.astype(int) % count if mode == "wrap" else np.clip(index, 0, count - 1)
    elif np.any((index < 0) | (index >= count)):
        raise ValueError("invalid entry in choice array")
    made = np.select([index == k for k in range(count)], list(choices), np.zeros((), bool)[()])
    if out is not None:
        out[...] = made
    return made if out is None else out


@composes(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError("the array must be a matrix, or have axes of one size")
    if wrap:
        raise TypeError("np.fill_diagonal(..., wrap=True) cannot be traced")
    steps = np.arange(min(a.shape))
    a[(steps,) * a.ndim] = val if np.ndim(val) == 0 else np.take(val, steps % np.size(val))


@composes(np.put)
def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    index, flat = np.ravel(ind), a.flatten()
    if mode != "raise":
        index = index % a.size if mode == "wrap" else np.clip(index, 0, a.size - 1)
    flat[index] = v if np.ndim(v) == 0 else np.take(v, np.arange(index.size) % np.size(v))
    a[...] = flat.reshape(a.shape)


@composes(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = np.asarray(a1), np.asarray(a2)
    if a.shape != b.shape:
        return False
    return np.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b).item()


@composes(np.allclose)
def _allclose(a: Any, b: Any, *args: Any, **named: Any) -> Any:
    return np.all(np.isclose(a, b, *args, **named))


@composes(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    if axis is None:
        return _extract(condition, a)
    if not is_tracer(keeps := np.asarray(condition, bool)):
        return np.take(a, np.flatnonzero(keeps), axis)
    return np.asarray(a)[keeps] if axis == 0 else NotImplemented


@composes(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    if isinstance(obj, int) or tracer_in(obj) is not None:
        return NotImplemented
    x, axis = (np.ravel(arr), 0) if axis is None else (np.asarray(arr), axis)
    return np.take(x, np.delete(np.arange(int(x.shape[axis])), obj), axis)


@composes(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    modes = [mode] * len(dims) if isinstance(mode, str) else mode
    flat, step = 0, 1 if order == "C" else -1
    for given, size, own in [*zip(multi_index, dims, modes, strict=True)][::step]:
        index = np.asarray(given).astype(np.int64, casting="same_kind")
        inside = {"wrap": index % size, "clip": np.clip(index, 0, size - 1), "raise": index}[own]
        if own == "raise" and np.any((index < 0) | (index >= size)):
            raise ValueError("an index is out of bounds for an array of this shape")
        flat = flat * size + inside
    return flat


@composes(np.isin)
def _isin(element: Any, test_elements: Any, *_: Any, invert: bool = False, **_named: Any) -> Any:
    x, values = np.asarray(element), np.ravel(test_elements)
    if is_tracer(values) or values.size > _MOST_COMPARED:
        found = np.any(x[..., None] == values, -1)
    else:
        found = np.zeros_like(x, bool)
        for each in values:
            found = found | (x == each)
    return ~found if invert else found


@composes(np.block)
def _block(arrays: Any) -> Any:
    def depth_of(part: Any) -> int:
        return 1 + depth_of(part[0]) if type(part) is list else 0

    def rank_of(part: Any) -> int:
        return max(map(rank_of, part)) if type(part) is list else np.ndim(part)

    def joined(part: Any, depth: int) -> Any:
        if (type(part) is list) != (depth > 0):
            raise ValueError("the lists of np.block must be nested to one depth")
        if depth:
            return np.concatenate([joined(each, depth - 1) for each in part], -depth)
        return np.array(part, ndmin=rank)

    rank = max(depth_of(arrays), rank_of(arrays))
    return joined(arrays, depth_of(arrays))


@composes(np.can_cast)
def _can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    return np.can_cast(from_.dtype, to, casting)


@composes(np.min_scalar_type)
def _min_scalar_type(a: Any) -> Any:
    return a.dtype if np.ndim(a) else NotImplemented


@composes(np.unravel_index)
def _unravel_index(indices: Any, shape: Any, order: str = "C") -> Any:
    rest, made, step = np.asarray(indices).astype(np.int64), [], -1 if order == "C" else 1
    for size in ([*shape] if np.iterable(shape) else [shape])[::step]:
        made.append(rest % size)
        rest = rest // size
    if np.any(rest):
        raise ValueError("an index is out of bounds for an array of this shape")
    return tuple(made[::step])


@composes(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    x = np.ravel(a)
    if isinstance(bins, str):
        refuse(tracer_in((a, weights)), f"np.histogram with bins={bins!r}", "give their number")
    x = x.astype(np.uint8) if x.dtype == bool else x
    if np.ndim(bins):
        edges = np.asarray(bins)
        if np.any(edges[:-1] > edges[1:]):
            raise ValueError("`bins` must increase monotonically, when an array")
        at = np.searchsorted(edges[1:-1], x, "right")
    else:
        edges, at = _even_bins(x, int(bins), *((x.min(), x.max()) if range is None else range))
    count, inside = len(edges) - 1, (x >= edges[0]) & (x <= edges[-1])
    terms = None if weights is None else np.ravel(weights)
    totals = np.bincount(np.where(inside, at, count), terms, count + 1)[:count]
    totals = totals if terms is None else totals.astype(terms.dtype)
    return totals / np.diff(edges).astype(float) / totals.sum() if density else totals, edges


def _even_bins(x: Any, count: int, low: Any, high: Any) -> tuple[Any, Any]:
    """The edges, and each element's bin. A guess by division is off by one at most."""
    if count < 1 or not np.isfinite(low) & np.isfinite(high) & (low <= high):
        raise ValueError("np.histogram needs a finite range, and at least one bin")
    dtype = np.result_type(low, high, x)
    dtype = dtype if dtype.kind == "f" else np.dtype(float)
    wider = np.where(low == high, 0.5, 0).astype(np.result_type(low, high, 0.5))
    low, high = low - wider, high + wider
    edges = np.append(np.arange(count, dtype=wider.dtype) * ((high - low) / count) + low, high)
    edges = edges.astype(dtype)
    guess = np.fmin(np.fmax((x - low) * (count / (high - low)), 0), count - 1).astype(np.int64)
    at = guess - (x < edges[guess]) + (x >= edges[guess + 1])
    return edges, np.minimum(at, count - 1)


@composes("scipy.linalg._misc.norm")
def _norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: Any = False, check_finite: Any = True
) -> Any:
    a = np.asarray_chkfinite(a) if check_finite else np.asarray(a)
    if a.dtype.char not in "fdFD" or a.ndim != 1 or ord not in (None, 2) or axis is not None:
        return np.linalg.norm(a, ord, axis, keepdims)
    if keepdims or not a.size:
        return np.linalg.norm(a, keepdims=keepdims)
    largest = abs(a).max().astype(float)  # BLAS scales, so that no square overflows
    scale = np.where((largest > 0) & (largest < np.inf), largest, 1)
    return float((np.linalg.norm(a / scale) * scale).astype(a.real.dtype))
