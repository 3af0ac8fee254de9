"""Keeps a copy of a broadcast view as small as the memory behind that view."""

from collections.abc import Callable

import numpy as np

from registry.core.dtypes import Array
from registry.tensor.layout import LaidOutArray


def stored(array: Array, axes: int | None = None) -> Array:
    """The view with each broadcast axis, or each among the first `axes`, cut to one element."""
    if 0 not in array.strides[:axes]:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides[:axes])]


def on_stored(laid: LaidOutArray, copy: Callable[[LaidOutArray], LaidOutArray]) -> LaidOutArray:
    """A copy in another dtype or layout, made of the stored elements and broadcast again."""
    if laid.block or laid.array.flags.forc or (own := stored(laid.array)).shape == laid.shape:
        return copy(laid)
    made = copy(laid.holding(own))
    sizes = zip(laid.shape, own.shape, made.array.shape, strict=False)
    shape = [copied if whole == cut else whole for whole, cut, copied in sizes]
    lanes = made.array.shape[len(shape) :]
    return made.holding(np.broadcast_to(made.array, (*shape, *lanes), subok=True))
