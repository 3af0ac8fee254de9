"""The values that float scalars are given, and whether an op is defined at them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from registry.checking.expectation import as_list, epsilon, mapped, precision, widened
from registry.core.dtypes import Array, computed_as

#: Fractions of both signs that no float32 holds, the two that code treats specially, and extremes.
_VALUES = (0.37, 2.6, -0.7, -3.2, 0.0, 1.0, 0.013, 37.3, 1234.7, 70001.3)
#: Rounds in which every scalar changes at once, as one whose default is 0 can hide another.
_TOGETHER = 2
ERROR = "an error"


def rounds(names: Sequence[str]) -> int:
    return (len(_VALUES) * len(names) + _TOGETHER) if names else 0


def of_round(names: Sequence[str], number: int) -> dict[str, float]:
    """The scalars that a round changes: first each alone through all the values, then all."""
    position, turn = divmod(number, len(_VALUES))
    if position < len(names):
        return {names[position]: _VALUES[turn]}
    return moderate(names, turn)


def moderate(names: Sequence[str], turn: int) -> dict[str, float]:
    """A different positive value for each. They rise on even turns, as a pair of bounds must."""
    count = len(names)
    if turn % 2:
        return {name: round(1.2 + 1.4 * (count - k) / count, 3) for k, name in enumerate(names)}
    return {name: round(0.2 + 0.67 * (k + 1) / count, 3) for k, name in enumerate(names)}


def magnification(values: Mapping[str, float]) -> float:
    """How much larger than the result a term may be, when these scale or divide it."""
    return min(1024, math.prod(max(abs(each), 1 / abs(each)) for each in values.values() if each))


def moved(
    reference: Callable[..., Any], args: Any, kwargs: Any, names: Collection[str]
) -> list[list[Array]]:
    """Versions of the results with these scalars moved by a few roundings either way."""
    step, versions = 4 * epsilon(precision(args, np.dtype(np.float64))), []
    for factor in (1 - step, 1 + step) if names else ():
        near = kwargs | {name: kwargs[name] * factor for name in names}
        with np.errstate(all="ignore"), suppress(Exception):
            versions.append(
                list(map(np.asarray, as_list(reference(*mapped(widened, args), **near))))
            )
    return versions


def trouble(reference: Callable[..., Any], args: Any, kwargs: Any) -> set[object]:
    """What goes wrong in the reference, in float64 or in the type that kernels compute in.

    That is an ERROR, or NumPy's floating-point warnings, the places of results not finite, and the
    results that are complex, as Python's root of a negative number is.
    """
    found: set[object] = set()
    for convert in widened, lambda x: x.astype(computed_as(x.dtype)):
        try:
            with np.errstate(all="call", under="ignore", call=lambda what, _: found.add(what)):
                results = as_list(reference(*mapped(convert, args), **kwargs))
        except Exception:
            return {ERROR}
        for k, each in enumerate(results):
            found.update([(k, "complex")] * np.iscomplexobj(each))
            found.update((k, at) for at in np.flatnonzero(~np.isfinite(each)).tolist())
    return found
