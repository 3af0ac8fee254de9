"""Writing where arrays of indices say: `y[indices] = value`, `np.add.at` and `np.bincount`.

Each is made of the transpose of a lookup, which adds floats into zeros in a fixed order.
"""

import math
from typing import Any

import numpy as np

from registry.core.dtypes import BOOL, Shape, is_float
from registry.core.errors import TraceError
from registry.formula.recorder.primitives import broadcast, filled, positions, reshaped
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.rules import adjoints, indexing
from registry.formula.rules.functions import as_value, sized, traces
from registry.formula.shapes.sizes import literal

_INT64, _FLOAT64 = np.dtype("int64"), np.dtype("float64")
#: Up to this many constant indices are assigned to one by one, as slices.
_MOST_UNROLLED = 16
#: Integers are added in parts of this many bits, whose sums a float64 holds exactly.
_PART_BITS = 22


class _Selection:
    """The elements that a subscript picks from an array of some shape."""

    def __init__(self, recording: Recording, shape: Shape, key: Any) -> None:
        self._whole = filled(recording, shape, 0, _FLOAT64)
        self._picked = indexing.subscripted(recording, self._whole, key)
        self.shape = self._picked.shape

    def fitted(self, given: Any, dtype: Any) -> Any:
        """What is being assigned, in the selection's shape."""
        return indexing.as_assigned(self._whole.recording, given, dtype, self.shape)

    def sums(self, terms: Any) -> Any:
        """For each element of the whole: the sum of the floats that go to it."""
        recording, at, terms = self._whole.recording, self._picked, broadcast(terms, self.shape)
        while at.index != self._whole.index:
            operands = [recording.at(each) for each in at.node.args]
            terms, at = adjoints.RULES[at.node.op](terms, at, *operands), operands[0]
        return terms

    def counts(self) -> Any:
        return self.sums(self._whole.recording.lift(1, _FLOAT64))


def assigned(recording: Recording, x: Any, key: Any, given: Any) -> Any:
    """x after `x[key] = given`."""
    selection = _Selection(recording, x.shape, key)
    values = selection.fitted(given, x.dtype)
    if 0 in map(literal, selection.shape):
        return x
    if (made := _one_by_one(x, indexing.items_of(key), values)) is not None:
        return made
    counts, piece = selection.counts(), recording.lift(recording.operand(given), x.dtype)
    if all(literal(size) == 1 for size in piece.shape):
        return np.where(counts > 0, reshaped(piece, ()), x)  # type: ignore[call-overload]
    error = TraceError(
        "assigning an array to y[indices] cannot be traced where an index repeats; "
        "remove the repeats, or add with np.add.at"
    )
    recording.fail_if(counts > 1, error)
    numbers = positions(recording, selection.shape, range(len(selection.shape)))
    sources = np.where(counts == 1, selection.sums(numbers.converted(_FLOAT64)), 0)
    return np.where(counts > 0, indexing.take(recording, values, sources.astype(_INT64)), x)


def _one_by_one(x: Value, items: tuple[Any, ...], values: Value) -> Value | None:
    """The assignment as slices, if the subscript has one short list of constant integers."""
    places = [k for k, each in enumerate(items) if type(each) is not slice and each is not ...]
    if len(places) != 1 or isinstance(listed := items[at := places[0]], Value):
        return None
    if np.ndim(listed) != 1 or len(listed) > _MOST_UNROLLED or np.asarray(listed).dtype == BOOL:
        return None
    before, after = items[:at], items[at + 1 :]
    whole = [each if each is ... else slice(None) for each in items]
    for k, index in enumerate(np.asarray(listed).tolist()):
        piece = indexing.subscripted(x.recording, values, (*whole[:at], k, *whole[at + 1 :]))
        how: Any = indexing.basic_map(x.shape, (*before, index, *after))
        x = indexing.assigned(x.recording, x, how, piece)
    return x


def spread(piece: Any, mask: Any, after: int) -> Any:
    """For `y[mask] = piece`: the piece's rows in turn, at the places where the mask holds."""
    recording, rows = piece.recording, piece.shape[len(piece.shape) - after - 1 :]
    if math.prod(rows) != math.prod(piece.shape):
        raise ValueError(f"an array of shape {piece.shape} has too many axes for this mask")
    error = ValueError("the assigned array must have a row for each place where the mask holds")
    recording.fail_if(np.count_nonzero(mask) != rows[0], error)
    if not rows[0]:
        return recording.lift(0, piece.dtype)
    turns = np.clip(np.reshape(np.cumsum(mask), mask.shape) - 1, 0, rows[0] - 1)
    return indexing.take(recording, reshaped(piece, rows), turns, 0)


@traces("ufunc.at")
def _at(ufunc: np.ufunc, recording: Recording, x: Any, key: Any, b: Any = None) -> Any:
    if ufunc not in (np.add, np.subtract) or x.dtype == BOOL:
        raise TraceError(f"np.{ufunc.__name__}.at of {x.dtype} cannot be traced; use np.add.at")
    selection, operand = _Selection(recording, x.shape, key), as_value(recording, b)
    if x.dtype.kind in "iu" and operand.dtype.kind not in "biu":
        raise TraceError(f"np.add.at of {operand.dtype} to {x.dtype} cannot be traced; convert it")
    terms = selection.fitted(operand, x.dtype)
    if x.dtype.kind not in "iu":
        return ufunc(x, selection.sums(terms))
    total: Any = 0
    for shift in range(0, 8 * x.dtype.itemsize, _PART_BITS):
        part = (terms.converted(_INT64) >> shift) & (2**_PART_BITS - 1)
        total = total + (selection.sums(part.converted(_FLOAT64)).converted(_INT64) << shift)
    return ufunc(x, total.converted(x.dtype))


@traces(np.bincount)
def _bincount(recording: Recording, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    x, length = as_value(recording, x), sized(minlength)
    if len(x.shape) != 1 or is_float(x.dtype):
        raise TypeError("np.bincount takes integers along one axis")
    refusal = TraceError(
        "np.bincount cannot be traced where its length depends on the data; "
        "give a minlength that is above every value"
    )
    if not length:
        raise refusal
    x = x.converted(_INT64)
    recording.fail_if(x < 0, ValueError("np.bincount takes no negative numbers"))
    recording.fail_if(x >= length, refusal)
    selection = _Selection(recording, (length,), np.clip(x, 0, length - 1))
    if weights is None:
        return selection.counts().converted(_INT64)
    if (weights := as_value(recording, weights)).shape != x.shape:
        raise ValueError("the weights must have the length of the array")
    return selection.sums(weights.converted(_FLOAT64))
