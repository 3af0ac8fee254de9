"""What a kernel may return, given its reference.

A result must lie near the range spanned by the reference in float64, in the precision that kernels
compute in, and on inputs moved by a few roundings. So a step or a cancellation that no float32 code
could resolve is no failure, and a needlessly narrow accumulator is one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from registry.core.dtypes import (
    Array,
    NumPyType,
    as_pairs,
    computed_as,
    is_complex,
    is_float,
    is_half,
    is_inexact,
    part_of,
)

#: In units of the computing type's epsilon, times the larger of a value and a typical one.
TOLERANCE = 64


def mapped(function: Callable[[Array], Any], value: Any) -> Any:
    """Arguments, with each array among them replaced."""
    if isinstance(value, dict):
        return {name: mapped(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, each) for each in value)
    return function(value) if isinstance(value, np.ndarray) else value


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def widened(x: Array) -> Array:
    """A copy, in double precision unless it holds integers."""
    return x.astype("c16" if is_complex(x.dtype) else "f8" if is_float(x.dtype) else x.dtype)


def epsilon(dtype: NumPyType) -> float:
    one = np.ones((), part_of(dtype))
    return float(np.nextafter(one, one + one)) - 1


def smallest(dtype: NumPyType) -> float:
    return float(np.nextafter(np.zeros((), dtype), np.ones((), dtype)))


def _moved(steps: int) -> Callable[[Array], Array]:
    def convert(x: Array) -> Array:
        wide = widened(x)
        if is_inexact(x.dtype):
            parts = as_pairs(wide) if is_complex(x.dtype) else wide  # inf * (1 + 0j) has a NaN
            parts *= 1 + steps * epsilon(computed_as(x.dtype))
        return wide

    return convert


def references(reference: Callable[..., Any], args: Any, kwargs: Any) -> list[list[Array]]:
    """Run the reference in several precisions. The first is exact, and only it may raise."""

    def run(convert: Callable[[Array], Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            results = reference(*mapped(convert, args), **mapped(convert, kwargs))
        return [np.asarray(each) for each in as_list(results)]

    versions = [run(_moved(0))]
    others: list[Callable[[Array], Array]] = [
        lambda x: x.astype(computed_as(x.dtype)),
        _moved(4),
        _moved(-4),
    ]
    if any(is_inexact(k.dtype) for k in versions[0]):  # NumPy takes exp of an int8 in float16
        others.append(
            lambda x: x.astype(np.float64 if x.dtype in ("i1", "u1") else computed_as(x.dtype))
        )
    for convert in others:
        try:
            versions.append(run(convert))
        except (TypeError, ValueError, ArithmeticError):
            continue
    return versions


def in_halves(reference: Callable[..., Any], args: Any, kwargs: Any) -> list[list[Array]]:
    """Further versions of a formula's results, for the branches that it takes in halves.

    They are NumPy's own results on the arguments as they are, which round at each step, and the
    range of those roundings about them.
    """
    half = max(epsilon(x.dtype) for x in args if isinstance(x, np.ndarray) and is_half(x.dtype))
    with np.errstate(all="ignore"):
        own, exact = (
            [np.asarray(each) for each in as_list(reference(*mapped(convert, args), **kwargs))]
            for convert in (np.copy, _moved(0))
        )

        def beside(x: Array, wide: Array, side: int) -> Array:
            if not is_float(x.dtype):
                return x
            x, jump = x.astype(np.float64), np.abs(x.astype(np.float64) - wide)
            return np.asarray(x + side * (jump + 2 * half * np.maximum(abs(x), typical(x))))

        return [own, *(list(map(partial(beside, side=side), own, exact)) for side in (-1, 1))]


def typical(exact: Array) -> float:
    sizes = np.abs(exact.astype("c16" if is_complex(exact.dtype) else "f8").ravel())
    sizes = sizes[np.isfinite(sizes)]
    return float(np.quantile(sizes, 0.9, method="lower")) if sizes.size else 0.0


def precision(arguments: Any, result: NumPyType) -> NumPyType:
    """The coarsest type that a step may compute in, however wide the result is."""
    dtypes = [result]
    mapped(lambda x: dtypes.append(x.dtype), arguments)
    narrow = any(
        each.itemsize < (8 if is_float(each) else 4) and each.kind != "b"
        for each in map(part_of, dtypes)
    )
    return np.dtype(np.float32 if narrow else np.float64)


def wrong(got: Array, versions: Sequence[Array], scale: Any, computing: NumPyType) -> Array:
    """Where `got` is unacceptable. NaN and infinity must be matched, not approached."""
    if is_complex(got.dtype):
        return _wrong_complex(got, versions, scale, computing)
    with np.errstate(all="ignore"):
        rounded = [np.broadcast_to(each, got.shape).astype(got.dtype) for each in versions]
        matched = np.any([(got == each) | ((got != got) & (each != each)) for each in rounded], 0)
        if not is_float(got.dtype):
            return np.asarray(~matched)
        exact = np.array([np.broadcast_to(each, got.shape) for each in versions], np.float64)
        exact[~np.isfinite(exact)] = np.nan
        low, high = np.fmin.reduce(exact), np.fmax.reduce(exact)
        size = np.abs(exact[0])
        slack = TOLERANCE * epsilon(computing) * np.maximum(size, scale)
        slack += smallest(got.dtype)
        slack += epsilon(got.dtype) * size
        value = got.astype(np.float64)
        return np.asarray(~(matched | ((low - slack <= value) & (value <= high + slack))))


def _wrong_complex(
    got: Array, versions: Sequence[Array], scale: Any, computing: NumPyType
) -> Array:
    """Each part's error counts against the size of the whole.

    As in C, all the numbers with a part that is not finite are alike.
    """
    with np.errstate(all="ignore"):
        scale = np.fmax(scale, np.where(np.isfinite(versions[0]), np.abs(versions[0]), 0))
        is_finite = np.all(
            [np.isfinite(np.broadcast_to(k, got.shape).astype(got.dtype)) for k in versions], 0
        )
    real, imaginary = (
        wrong(part(got), list(map(part, versions)), scale, computing) for part in (np.real, np.imag)
    )
    return np.asarray((real | imaginary) & (is_finite | np.isfinite(got)))
