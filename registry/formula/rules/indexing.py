"""The rules for `x[...]`, for assignment to it, and for lookups by arrays of integers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from registry.core.dtypes import BOOL, NumPyType, Shape
from registry.core.errors import ArgumentError, TraceError
from registry.formula.recorder.numbers import Scalar
from registry.formula.recorder.primitives import broadcast, reshaped, view, written
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.rules.functions import as_value, fixed, sized, traces
from registry.formula.shapes.index_maps import IndexMap, along, subscript_map
from registry.formula.shapes.sizes import Size, broadcast_shapes, is_unit, same


def items_of(key: Any) -> tuple[Any, ...]:
    """A subscript as a tuple, with the present values of any run-time numbers in it."""
    items = key if type(key) is tuple else (key,)
    return tuple(sized(each) if isinstance(each, Scalar | slice) else each for each in items)


def is_basic(item: Any) -> bool:
    is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool)
    return is_integer or item is None or item is ... or isinstance(item, slice)


def basic_map(shape: Shape, items: Sequence[Any]) -> IndexMap | None:
    """The map of a subscript that has no arrays in it. None for any other."""
    return subscript_map(shape, items) if all(map(is_basic, items)) else None


def subscripted(recording: Recording, a: Any, key: Any) -> Value:
    """`a[key]`."""
    x, items = as_value(recording, a), items_of(key)
    if how := basic_map(x.shape, items):
        return view(x, how)
    items = tuple(part for each in items for part in _without_mask(each, x.shape, items))
    # Beside an array, an integer counts as one too.
    is_index = [not is_basic(each) or isinstance(each, int | np.integer) for each in items]
    slices = [slice(None) if own else each for each, own in zip(items, is_index, strict=True)]
    x = subscripted(recording, x, tuple(slices))
    spare = len(x.shape) - sum(each is not ... for each in items)
    ellipsis = next((k for k, each in enumerate(items) if each is ...), len(items))
    places = [k for k, own in enumerate(is_index) if own]
    indices = {k + (spare - 1) * (k > ellipsis): items[k] for k in places}
    together = places[-1] - places[0] < len(places)
    return _looked_up(x, indices, min(indices) if together else 0)


def _without_mask(item: Any, shape: Shape, items: Sequence[Any]) -> Sequence[Any]:
    """A subscript's item, with a constant mask replaced by the positions that it picks."""
    if isinstance(item, bool | np.bool_):
        raise TraceError("indexing by one bool cannot be traced; add an axis with None")
    item = list(item) if isinstance(item, tuple | range) else item
    if isinstance(item, Value) or is_basic(item) or not isinstance(item, list | np.ndarray):
        return [item]
    if (item if isinstance(item, np.ndarray) else np.asarray(item)).dtype != BOOL:
        return [np.zeros(0, int) if isinstance(item, list) and not item else item]
    np.broadcast_to(False, shape)[tuple(_phantom_index(each) for each in items)]  # checks lengths
    return np.nonzero(np.asarray(item))


def _phantom_index(item: Any) -> Any:
    if isinstance(item, Value):
        return np.broadcast_to(0, item.shape)
    return item if is_basic(item) else np.asarray(item)


def _as_index(recording: Recording, given: Any) -> Value:
    index: Value = as_value(recording, given)
    if index.dtype == BOOL:
        raise TraceError("a mask beside another array in one subscript cannot be traced")
    if index.dtype.kind not in "iu":
        raise IndexError("arrays used as indices must be of integer type")
    # What a mask or a branch has left out must not count as out of range.
    for live in filter(None, [recording.path, recording.rows]):
        padding = (1,) * (len(index.shape) - len(live.shape))
        index = np.where(reshaped(live, live.shape + padding), index, 0)  # type: ignore[call-overload]
    return index


def _counted_axis(recording: Recording, given: Any, size: int) -> int | None:
    """If an index is a local `np.arange` within the size: its axis, counted from the end."""
    if isinstance(given, Value):
        return _traced_axis(given, size)
    owner = given.base if isinstance(given, np.ndarray) and given.base is not None else given
    if not any(owner is each for each in recording.ranges) or given.dtype.kind not in "iu":
        return None
    if not given.ndim or given.size > size or given.size not in given.shape:
        return None
    is_count = np.array_equal(given.ravel(), np.arange(given.size))
    return given.shape.index(given.size) - given.ndim if is_count else None


def _traced_axis(index: Value, size: int) -> int | None:
    """If an index is an `np.arange` that the kernel computes: its axis, counted from the end."""
    nodes, node = index.recording.nodes, index.node
    while node.op in ("convert", "view", "reshape"):
        is_plain = node.op != "view" or (node.value.is_slicing and not any(node.value.offsets))
        steps = {step for row in node.value.steps for step in row} if node.op == "view" else {1}
        if node.type not in ("i32", "i64") or not is_plain or steps - {0} != {1}:
            return None
        node = nodes[node.args[0]]
    longer = [k for k, own in enumerate(index.shape) if not is_unit(own)]
    if node.op != "iota" or len(longer) != 1 or not same(index.shape[longer[0]], node.value):
        return None
    is_free = index.recording.path is None and index.recording.rows is None
    return longer[0] - len(index.shape) if is_free and node.value <= size else None


def _looked_up(x: Value, given: dict[int, Any], first: int) -> Value:
    """x with some axes indexed by arrays. Their common shape goes in at axis `first`."""
    recording = x.recording
    counted = {axis: _counted_axis(recording, each, x.shape[axis]) for axis, each in given.items()}
    indices = {k: _as_index(recording, each) for k, each in given.items() if counted[k] is None}
    shapes = [indices[k].shape if k in indices else each.shape for k, each in given.items()]
    try:
        common = broadcast_shapes(*shapes)
    except ArgumentError:
        raise IndexError(f"the indices' shapes {shapes} do not broadcast") from None
    others = [k for k in range(len(x.shape)) if k not in given]
    sizes = [x.shape[k] for k in others]
    shape, end = (*sizes[:first], *common, *sizes[first:]), first + len(common)
    axes: dict[int, int | None] = {
        k: at + len(common) * (at >= first) for at, k in enumerate(others)
    }
    for k, back in counted.items():
        axes[k] = None if back is None or is_unit(given[k].shape[back]) else end + back
    padding = (1,) * (len(shape) - end)
    padded = {k: reshaped(each, each.shape + padding) for k, each in indices.items()}
    return _gathered(x, along([axes[k] for k in range(len(x.shape))], shape), padded)


def _gathered(x: Value, how: IndexMap, indices: dict[int, Value]) -> Value:
    for axis in indices:
        if not x.shape[axis] and 0 not in how.shape:
            raise IndexError(f"an index is out of bounds for axis {axis} with size 0")
    return view(x, how._replace(lookups=tuple(indices)), *indices.values())


def check_bounds(recording: Recording, lookup: Value) -> Value:
    """Have each call test a lookup's indices, without making it."""
    source, *indices = (recording.at(each) for each in lookup.node.args)
    outside: Any = False
    for axis, own in zip(lookup.node.value.lookups, indices, strict=True):
        index: Any = own.converted(np.dtype("int64"))
        outside = outside | (index >= source.shape[axis]) | (index < -source.shape[axis])
    return recording.fail_if(outside, IndexError("an index is out of bounds"))


def _in_mode(index: Any, size: Any, mode: str) -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode == "raise":
        return index
    index.recording.reads_sizes |= type(size) is not Size
    index = index.converted(np.dtype("int64"))
    return index % size if mode == "wrap" else np.clip(index, 0, size - 1)


@traces(np.take)
def take(
    recording: Recording,
    a: Any,
    indices: Any,
    axis: Any = None,
    out: Any = None,
    mode: str = "raise",
) -> Value:
    x = as_value(recording, a)
    if axis is None:
        x, axis = np.ravel(x), 0
    indices = np.zeros(0, int) if type(indices) in (list, tuple) and not indices else indices
    axis, index = normalize_axis_index(fixed(axis), len(x.shape)), as_value(recording, indices)
    index = _as_index(recording, index.astype("uint8") if index.dtype == BOOL else index)
    return _looked_up(x, {axis: _in_mode(index, x.shape[axis], mode)}, axis)


@traces(np.take_along_axis)
def _take_along_axis(recording: Recording, arr: Any, indices: Any, axis: Any = -1) -> Value:
    x, index = as_value(recording, arr), _as_index(recording, indices)
    if axis is None:
        x, axis = np.ravel(x), 0
    axis = normalize_axis_index(fixed(axis), rank := len(x.shape))
    if len(index.shape) != rank:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    shape = broadcast_shapes((*x.shape[:axis], 1, *x.shape[axis + 1 :]), index.shape)
    return _gathered(
        x, along([None if k == axis else k for k in range(rank)], shape), {axis: index}
    )


def assigned(recording: Recording, x: Value, how: IndexMap, given: Any) -> Value:
    """x after `given` has been assigned to its view `how`."""
    if not how.is_slicing or (how.repeated_axes and 0 not in how.shape):
        raise ValueError("assignment destination is read-only")
    return written(x, how, as_assigned(recording, given, x.dtype, how.shape))


def as_assigned(recording: Recording, given: Any, dtype: NumPyType, shape: Shape) -> Value:
    """The right side of an assignment, converted and broadcast. It may have spare axes of 1."""
    piece = recording.lift(recording.operand(given), dtype)
    extra = max(len(piece.shape) - len(shape), 0)
    if all(size == 1 for size in piece.shape[:extra]):
        piece = reshaped(piece, piece.shape[extra:])
    return broadcast(piece, shape)
