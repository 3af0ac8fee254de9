"""The index arithmetic of NumPy's views, for sizes that may be symbols.

NumPy itself checks each call's arguments, on an array of the present shape that takes no memory.
The comparisons here then guard that they stay valid.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from registry.core.dtypes import Array, Shape
from registry.formula.shapes.sizes import Size, exact_quotient, is_unit, literal, present, require


class Span(NamedTuple):
    """Evenly spaced positions along an axis. The step is a positive int."""

    start: int
    length: int
    step: int = 1

    @property
    def last(self) -> int:
        return self.start + self.step * (self.length - 1)


Region: TypeAlias = tuple[Span, ...]


class IndexMap(NamedTuple):
    """Position p of a result reads its source's axis k at `offsets[k] + steps[k] · p`."""

    shape: Shape
    offsets: Shape
    steps: tuple[Shape, ...]
    #: The source's axes that are read where an array of indices says instead.
    lookups: Shape = ()

    @property
    def is_slicing(self) -> bool:
        """Whether it only slices, permutes and broadcasts."""
        lines = (*self.steps, *zip(*self.steps, strict=True))
        return not self.lookups and all(sum(map(bool, line)) <= 1 for line in lines)

    @property
    def repeated_axes(self) -> Shape:
        """The result's axes along which a slicing reads the same element again."""
        longer = (k for k, size in enumerate(self.shape) if not is_unit(size))
        return tuple(k for k in longer if not any(row[k] for row in self.steps))


def along(axes: Sequence[int | None], shape: Shape) -> IndexMap:
    """The map that lays each axis of a source along an axis of `shape`, or reads it at 0."""
    steps = tuple(tuple(int(k == axis) for k in range(len(shape))) for axis in axes)
    return IndexMap(shape, (0,) * len(axes), steps)


def whole(shape: Shape) -> Region:
    return tuple(Span(0, size) for size in shape)


def lengths(region: Region) -> Shape:
    return tuple(each.length for each in region)


def region_map(region: Region) -> IndexMap:
    """The map that reads a region."""
    axes = range(len(region))
    steps = tuple(tuple(region[own].step * (k == own) for k in axes) for own in axes)
    return IndexMap(lengths(region), tuple(each.start for each in region), steps)


def _now(given: Any, value_of: Callable[[Any], int] = present) -> Any:
    """An argument with the present value of each size in it."""
    if type(given) is slice:
        return slice(*_now((given.start, given.stop, given.step), value_of))
    if type(given) is dict:
        return {name: _now(each, value_of) for name, each in given.items()}
    if type(given) in (tuple, list):
        return type(given)(_now(each, value_of) for each in given)
    return value_of(given) if type(given) is Size else given


def _check(function: Any, shape: Shape, /, *args: Any, **named: Any) -> None:
    """Have NumPy check a call. A formula may catch the error, so that pins the sizes."""
    try:
        function(phantom(shape), *_now(args), **_now(named))
    except Exception:
        _now((shape, args, named), int)
        raise


def phantom(shape: Any) -> Array:
    """An array of the present shape that takes no memory, on which NumPy can check arguments."""
    return np.broadcast_to(np.False_, _now(shape))


def as_shape(given: Any) -> Shape:
    """What a function such as `np.zeros` makes of its argument."""
    phantom(given)
    require(all(size >= 0 for size in _listed(given)))
    return tuple(_listed(given))


def _listed(given: Any) -> list[int]:
    return [k if isinstance(k, int) else int(k) for k in (given if np.iterable(given) else [given])]


def maps_of(function: Callable[[Array], Any], shape: Shape) -> Any:
    """The IndexMap of each view that a NumPy function makes of an array of just this shape.

    NumPy checks the arguments and does the arithmetic: on an array whose only stride is a byte
    along one axis, a view's offset and strides are that axis's row of the map.
    """
    shape = tuple(map(operator.index, shape))
    memory = np.empty(max(shape, default=0) + 1, np.uint8)  # never touched
    start, rank = memory.__array_interface__["data"][0], len(shape)
    units = [[int(k == axis) for k in range(rank)] for axis in range(rank or 1)]
    made = [function(np.ndarray(shape, np.uint8, memory, 0, strides)) for strides in units]

    def read(probes: Sequence[Array]) -> IndexMap:
        offsets = tuple(each.__array_interface__["data"][0] - start for each in probes[:rank])
        return IndexMap(probes[0].shape, offsets, tuple(each.strides for each in probes[:rank]))

    if isinstance(made[0], list | tuple):
        return type(made[0])(map(read, zip(*made, strict=True)))
    return read(made)


def _sliced(part: slice, size: int) -> tuple[int, int, int]:
    """The first position, the count and the step of a slice."""
    step = 1 if part.step is None else operator.index(part.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(given: Any, default: int) -> int:
        if given is None:
            return default
        at: int = given if isinstance(given, int) else operator.index(given)
        return max(at + size, low) if at < 0 else min(at, high)

    first, end = map(clamped, (part.start, part.stop), (low, high)[:: 1 if step > 0 else -1])
    distance = max(end - first if step > 0 else first - end, 0)
    return first, (distance + abs(step) - 1) // abs(step), step


def subscript_map(shape: Shape, items: Sequence[Any]) -> IndexMap:
    """The map of a subscript of integers, slices, None and `...`."""
    _check(operator.getitem, shape, tuple(items))
    spare = len(shape) - sum(each is not None and each is not ... for each in items)
    at = next((k for k, each in enumerate(items) if each is ...), len(items))
    sizes: list[int] = []
    offsets: list[int] = []
    moves: list[tuple[int, int]] = []
    for item in (*items[:at], *[slice(None)] * spare, *items[at + 1 :]):
        if item is None:
            sizes.append(1)
        elif type(item) is slice:
            first, count, step = _sliced(item, shape[len(offsets)])
            moves.append((len(sizes), step))
            offsets.append(first)
            sizes.append(count)
        else:
            size, index = shape[len(offsets)], item if isinstance(item, int) else int(item)
            offsets.append(index + size if index < 0 else index)
            moves.append((0, 0))
            require(0 <= offsets[-1] < size)
    steps = tuple(tuple(step * (k == to) for k in range(len(sizes))) for to, step in moves)
    return IndexMap(tuple(sizes), tuple(offsets), steps)


def axis_map(shape: Shape, axis: int, item: Any) -> IndexMap:
    """The map of a slice or an integer along one axis."""
    return subscript_map(shape, (*[slice(None)] * axis, item))


def broadcast_map(own: Shape, shape: Any, subok: bool = False) -> IndexMap:
    shape = as_shape(shape)
    np.broadcast_to(phantom(own), _now(shape))
    added = len(shape) - len(own)
    for size, wanted in zip(own, shape[added:], strict=True):
        require(
            size == wanted if present(size) == present(wanted) and not is_unit(size) else size == 1
        )
    return along([None if is_unit(size) else added + k for k, size in enumerate(own)], shape)


def reshaped_to(shape: Shape, given: Any) -> Shape:
    """The result's shape in a reshape, where one size may be -1.

    Sizes are matched from both ends. One that is split is guarded to be a multiple, which lets the
    scheduler follow indices through it.
    """
    phantom(shape).reshape(_now(given))
    wanted = _listed(given)
    unknown = next((k for k, size in enumerate(wanted) if size < 0), len(wanted))
    old, new = list(shape), [*wanted[:unknown], *wanted[unknown + 1 :]]
    old, new = ([size for size in each if not is_unit(size)] for each in (old, new))
    before = sum(not is_unit(size) for size in wanted[:unknown])
    left, right = _cancelled(old, new[:before]), _cancelled(old, new[before:][::-1], end=-1)
    rest, divisor = math.prod(old), math.prod(left + right)
    if unknown < len(wanted):
        require(math.prod(new))
        wanted[unknown] = rest // divisor
        divisor *= wanted[unknown]
    require(rest == divisor or not math.prod(shape) + math.prod(wanted))
    return tuple(wanted)


def _cancelled(old: list[int], new: list[int], end: int = 0) -> list[int]:
    """Divide the sizes at one end of `old` by those of `new`, and give what is left of those."""
    while old and new:
        a, b = old[end], new[0]
        if exact_quotient(a, b) is None and exact_quotient(b, a) is None:
            has_multiple = any(exact_quotient(each, b) is not None for each in old)
            if has_multiple or not _divides(a, b):
                break
        if (quotient := exact_quotient(a, b)) is not None:
            old[end], new[0] = quotient, 1
        elif (quotient := exact_quotient(b, a)) is not None:
            old[end], new[0] = 1, quotient
        else:
            break
        if is_unit(old[end]):
            del old[end]
        if is_unit(new[0]):
            del new[0]
    return new


def _divides(a: int, b: int) -> bool:
    """Whether a is a multiple of b in this call. If it is, that is guarded."""
    if not present(b) or present(a) % present(b):
        return False
    return a == b if literal(b) is None and present(a) == present(b) else a % b == 0


def _permuted(function: Any, shape: Shape, *args: Any, **named: Any) -> IndexMap:
    """For a function that only reorders, reverses, adds and drops axes."""
    made = maps_of(lambda x: function(x, *args, **named)[...], _twos(shape))
    sizes, offsets = list(made.shape), list(made.offsets)
    for axis, row in enumerate(made.steps):
        if not is_unit(shape[axis]):
            sizes[next(k for k, step in enumerate(row) if step and made.shape[k] > 1)] = shape[axis]
            offsets[axis] *= shape[axis] - 1
    return IndexMap(tuple(sizes), tuple(offsets), made.steps)


def _twos(shape: Shape) -> Shape:
    return tuple(1 if is_unit(size) else 2 for size in shape)


def _squeezed(shape: Shape, axis: Any = None) -> IndexMap:
    axes = range(len(shape)) if axis is None else normalize_axis_tuple(axis, len(shape))
    items = [0 if k in axes and size == 1 else slice(None) for k, size in enumerate(shape)]
    return subscript_map(shape, items)


def _split(shape: Shape, indices_or_sections: Any, axis: int = 0, *, even: bool) -> list[IndexMap]:
    size = shape[axis := normalize_axis_index(axis, len(shape))]
    if np.iterable(indices_or_sections):
        edges = [0, *indices_or_sections, size]
    else:
        count = int(indices_or_sections)
        require(not even or size % count == 0)
        edges = [0, *accumulate((size + count - 1 - k) // count for k in range(count - 1)), size]
    return [axis_map(shape, axis, slice(*pair)) for pair in pairwise(edges)]


def _unstacked(shape: Shape, *, axis: int = 0) -> tuple[IndexMap, ...]:
    axis = normalize_axis_index(axis, len(shape))
    return tuple(axis_map(shape, axis, k) for k in range(shape[axis]))


def _windows(shape: Shape, window_shape: Any, axis: Any = None, **_: Any) -> IndexMap:
    widths, rank = as_shape(window_shape), len(shape)
    axes = range(rank) if axis is None else normalize_axis_tuple(axis, rank, allow_duplicate=True)
    sizes = list(shape)
    for own, width in zip(axes, widths, strict=True):
        require(sizes[own] >= width)
        sizes[own] -= width - 1
    steps = tuple(tuple(int(k == own) for k in (*range(rank), *axes)) for own in range(rank))
    return IndexMap((*sizes, *widths), (0,) * rank, steps)


def _diagonal(shape: Shape, offset: int = 0, axis1: int = 0, axis2: int = 1) -> IndexMap:
    rows, columns = normalize_axis_tuple((axis1, axis2), len(shape))
    firsts = {rows: max(-offset, 0), columns: max(offset, 0)}
    others = [k for k in range(len(shape)) if k not in firsts]
    length = max(min(shape[k] - first for k, first in firsts.items()), 0)
    axes = [others.index(k) if k in others else len(others) for k in range(len(shape))]
    made = along(axes, (*(shape[k] for k in others), length))
    return made._replace(offsets=tuple(firsts.get(k, 0) for k in range(len(shape))))


_PERMUTING = (
    *(np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.expand_dims),
    *(np.flip, np.fliplr, np.flipud, np.rot90, np.atleast_1d, np.atleast_2d, np.atleast_3d),
)
#: For each function that makes views: from a shape and its other arguments to their maps.
VIEWS: dict[Any, Callable[..., Any]] = {
    **{each: partial(_permuted, each) for each in _PERMUTING},
    np.squeeze: _squeezed,
    np.broadcast_to: broadcast_map,
    np.diagonal: _diagonal,
    sliding_window_view: _windows,
    np.split: partial(_split, even=True),
    np.array_split: partial(_split, even=False),
    np.vsplit: partial(_split, even=True),
    np.hsplit: lambda own, indices_or_sections: _split(
        own, indices_or_sections, min(len(own) - 1, 1), even=True
    ),
    np.dsplit: partial(_split, axis=2, even=True),
    np.unstack: _unstacked,
}


def view_maps(function: Any, shape: Shape, /, *args: Any, **named: Any) -> Any:
    """The map of the view that one of VIEWS makes, or those of its several views."""
    _check(function, shape, *args, **named)
    return VIEWS[function](shape, *args, **named)
