"""What a formula's `.grad` must give.

On arrays that are broadcast beforehand, it must agree with differences of the plain function. On
the arrays as they are given, it must give the sums of those terms.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.checking import expectation
from registry.checking.differences import Slope
from registry.core.dtypes import Array, NumPyType, is_float, is_half
from registry.core.errors import CheckError
from registry.dispatch.reference import summed_to

#: An element that looks wrong is tried again at random values, within each of these distances.
_DISTANCES = np.linspace(0.4, 0.1, 12)


def checked_terms(
    gradient: Callable[[Sequence[Array]], list[Any]],
    differences: Callable[[Sequence[Array]], list[Slope | None]],
    arguments: dict[str, Array],
) -> list[Any]:
    """The gradients of arguments that all have one shape. It raises CheckError if one is wrong.

    A right gradient can be far from the differences at a few values: where two kinks cancel, or
    its terms do. A wrong rule is wrong nearby too, and a wrong loop is wrong at the same element.
    """
    names, given = list(arguments), list(arguments.values())
    terms, expected = gradient(given), differences(given)

    def rejected(got: list[Any], wanted: list[Slope | None]) -> Array:
        return np.array([own.rejects(x) for own, x in zip(wanted, got, strict=True) if own])

    wrong, rng = rejected(terms, expected), np.random.default_rng(0)
    for distance in _DISTANCES:
        if not wrong.any():
            return terms
        nearby = [_nudged(each, distance, rng) for each in given]
        wrong &= rejected(gradient(nearby), differences(nearby))
    floats = [(name, x, own) for name, x, own in zip(names, terms, expected, strict=False) if own]
    for (name, got, own), where in zip(floats, wrong, strict=True):
        if where.any():
            at = tuple(map(int, np.argwhere(where)[0]))
            point = ", ".join(f"{each} = {x[at]}" for each, x in arguments.items())
            raise CheckError(
                f"the gradient of {name} is {got[at]} at {list(at)}, where {point}, but "
                f"differences of the function give {own.value[at]:.7g}; "
                f"{where.sum()} of {where.size} elements are wrong"
            )
    return terms


def _nudged(x: Array, distance: float, rng: np.random.Generator) -> Array:
    if not is_float(x.dtype):
        return x
    offsets = rng.uniform(-distance, distance, x.shape)
    return np.asarray(x.astype(np.float64) + offsets).astype(x.dtype)


def wrong_sums(got: Array, terms: Array, computing: NumPyType) -> tuple[Array, Array]:
    """The sums that `got` should hold, and where it does not."""
    with np.errstate(all="ignore"):
        wide = terms.astype(np.float64)
        exact, sizes = summed_to(wide, got.shape), summed_to(np.abs(wide), got.shape)
        slack = np.zeros(got.shape)
        if is_half(got.dtype) and got.size != terms.size:  # the sum is of terms not yet rounded
            slack = expectation.epsilon(got.dtype) / 2 * sizes
            slack += expectation.smallest(got.dtype) * terms.size
        scale = np.maximum(sizes, expectation.typical(wide))
        wrong = expectation.wrong(got, [exact, exact - slack, exact + slack], scale, computing)
    return exact, wrong & np.isfinite(slack)
