"""NumPy functions that write to an argument or call back, written as a formula's own code is.

Each runs on tracers. It may return NotImplemented, to leave the call to the function's rule.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from registry.formula.tracer_state import is_tracer

COMPOSED: dict[Any, Callable[..., Any]] = {}


def _composes(function: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda own: COMPOSED.setdefault(function, own)


@_composes(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    own = np.result_type(dst, src) if isinstance(src, int | float) else np.asarray(src).dtype
    if not np.can_cast(own, dst.dtype, casting):
        raise TypeError(f"{own} cannot be cast to {dst.dtype} by the rule {casting!r}")
    dst[...] = src if where is True else np.where(where, np.asarray(src, dst.dtype), dst)


@_composes(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    mask, values = np.asarray(mask, bool), np.asarray(values, a.dtype)
    if values.ndim == 0:
        a[mask] = values
        return
    if values.shape != a.shape:
        values = np.take(values, np.arange(a.size) % values.size).reshape(a.shape)
    a[...] = np.where(mask.reshape(a.shape), values, a)


@_composes(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    mask, vals = np.asarray(mask, bool), np.asarray(vals, arr.dtype)
    if vals.ndim == 0 or is_tracer(vals.size):
        arr[mask] = vals
        return
    turns = (np.cumsum(mask).reshape(arr.shape) - 1) % vals.size
    arr[...] = np.where(mask.reshape(arr.shape), np.take(vals, turns), arr)


@_composes(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return np.asarray(arr)[np.asarray(condition, bool)]


@_composes(np.flatnonzero)
def _flatnonzero(a: Any) -> Any:
    return np.nonzero(np.ravel(a))[0]


@_composes(np.piecewise)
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


@_composes(np.nan_to_num)
def _nan_to_num(x: Any, copy: Any = True, *args: Any, **named: Any) -> Any:
    if copy and not args:
        return NotImplemented
    made = np.nan_to_num(x, **dict(zip(("nan", "posinf", "neginf"), args, strict=False)), **named)
    if copy or not isinstance(x, np.ndarray):
        return made
    x[...] = made
    return x


@_composes(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*[np.shape(each) for each in args])
    return tuple([np.broadcast_to(each, shape) for each in args])


@_composes(np.choose)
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


@_composes(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError("the array must be a matrix, or have axes of one size")
    if wrap:
        raise TypeError("np.fill_diagonal(..., wrap=True) cannot be traced")
    steps = np.arange(min(a.shape))
    a[(steps,) * a.ndim] = val if np.ndim(val) == 0 else np.take(val, steps % np.size(val))


@_composes(np.put)
def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    index, flat = np.ravel(ind), a.flatten()
    if mode != "raise":
        index = index % a.size if mode == "wrap" else np.clip(index, 0, a.size - 1)
    flat[index] = v if np.ndim(v) == 0 else np.take(v, np.arange(index.size) % np.size(v))
    a[...] = flat.reshape(a.shape)


@_composes(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = np.asarray(a1), np.asarray(a2)
    if a.shape != b.shape:
        return False
    return np.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b).item()


@_composes(np.allclose)
def _allclose(a: Any, b: Any, *args: Any, **named: Any) -> Any:
    return np.all(np.isclose(a, b, *args, **named))
