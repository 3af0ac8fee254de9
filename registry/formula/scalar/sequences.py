"""Tuples, ranges and constant tables: their lengths and items, at positions that may vary."""

from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import Array, code_of
from registry.core.errors import DTypeError
from registry.formula.expression import Constants
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.scalar.arithmetic import binary, common_dtype, to_int, unary
from registry.formula.scalar.lanes import (
    INT32,
    INT64,
    Lanes,
    Varying,
    bounds_of,
    family_of,
    is_number,
    is_weak,
    kind_of,
    range_of,
)
from registry.formula.scalar.masks import ALL, NONE, Mask
from registry.formula.scalar.merging import (
    MOST_ITEMS,
    distributed,
    is_constant,
    known_by_first_part,
    merge,
)

_MOST_ENTRIES = 1 << 16
#: A loop over a range or an array is unrolled up to this length.
_MOST_UNROLLED = 8


class List(tuple[Any, ...]):
    """A list that the function has made, and may not change."""


class Range(NamedTuple):
    start: Any
    stop: Any
    step: Any


@known_by_first_part
class Table(NamedTuple):
    """A constant array, of which the first `depth` axes have been indexed, at the flat `row`."""

    array: Array
    is_weak: bool
    depth: int
    row: Any


@known_by_first_part
class Zipped(NamedTuple):
    sequences: tuple[Any, ...]


@known_by_first_part
class Reversed(NamedTuple):
    sequence: Any


@known_by_first_part
class Cursor(NamedTuple):
    """The iterator of a `for` loop."""

    sequence: Any
    position: Any


#: The sequences that only tracing has.
LAZY = Range, Table, Zipped, Reversed


def as_sequence(lanes: Lanes, given: Any) -> Any:
    """Something that a `for` can go over, in a form that has items by position."""
    if isinstance(given, range):
        return Range(given.start, given.stop, given.step)
    if isinstance(given, tuple | np.ndarray):
        return given
    if isinstance(given, Varying):
        lanes.refuse("a number is used as a sequence; each argument here is one element")
    return tuple(given)


def as_index(lanes: Lanes, given: Any) -> Any:
    if not is_number(given) or family_of(kind_of(given)) not in "bi":
        lanes.refuse("an index or a count must be an integer; convert it with int()", DTypeError)
    return to_int(lanes, given)


def length(lanes: Lanes, sequence: Any) -> Any:
    match sequence:
        case Table(array, _, depth, _):
            return int(array.shape[depth])
        case Reversed(inner):
            return length(lanes, inner)
        case Zipped(parts):
            lengths = [length(lanes, each) for each in parts]
            if not is_constant(tuple(lengths)):
                lanes.refuse("the length of this zip() varies; loop over it with `for`")
            return min(lengths, default=0)
        case Range(start, stop, step) if is_constant(sequence):
            return len(range(start, stop, step))
        case Range(start, stop, step):
            count = unary(lanes, "-", binary(lanes, "//", binary(lanes, "-", start, stop), step))
            value = lanes.numpy(np.maximum, count.value, 0)
            return lanes.varying(value, int, (0, max(count.bounds[1], 0)))
    return len(sequence)


def items(lanes: Lanes, given: Any) -> tuple[Any, ...]:
    """All the items of a sequence whose length is known."""
    count = length(lanes, sequence := as_sequence(lanes, given))
    if isinstance(count, Varying):
        lanes.refuse("the length of this sequence varies; loop over it with `for`")
    return tuple(item(lanes, sequence, k) for k in range(count))


def is_unrolled(lanes: Lanes, sequence: Any) -> bool:
    """Whether a loop over a sequence is traced once for each item."""
    if isinstance(sequence, Zipped):
        return any(is_unrolled(lanes, each) for each in sequence.sequences)
    if isinstance(sequence, Reversed):
        return is_unrolled(lanes, sequence.sequence)
    if isinstance(sequence, Range) and not is_constant(sequence):
        return False
    if isinstance(sequence, (*LAZY, np.ndarray)):
        return bool(length(lanes, sequence) <= _MOST_UNROLLED)
    return len(sequence) <= MOST_ITEMS or _as_table(sequence) is None


def has_item(lanes: Lanes, sequence: Any, position: Any) -> Mask:
    masks = lanes.masks
    if isinstance(sequence, Zipped):
        found = ALL if sequence.sequences else NONE
        for each in sequence.sequences:
            found = masks.both(found, has_item(lanes, each, position))
        return found
    if not isinstance(sequence, Range):
        return lanes.truth(binary(lanes, "<", position, length(lanes, sequence)))
    value, rises = _counted(lanes, sequence, position), binary(lanes, ">", sequence.step, 0)
    below, above = (lanes.truth(binary(lanes, each, value, sequence.stop)) for each in "<>")
    return masks.choose(lanes.truth(rises), below, above)


def _counted(lanes: Lanes, counted: Range, position: Any) -> Any:
    """A range's item, which lies between its ends and so needs no check for overflow."""
    start, stop, step = counted
    if is_constant((start, step, position)):
        return start + position * step
    value = lanes.cast(position, INT64)
    if isinstance(step, Varying) or step != 1:
        value = lanes.numpy(np.multiply, value, lanes.cast(step, INT64))
    if isinstance(start, Varying) or start:
        value = lanes.numpy(np.add, value, lanes.cast(start, INT64))
    (start_low, start_high), (stop_low, stop_high) = bounds_of(start), bounds_of(stop)
    ends = [(start_low, stop_high - 1)] if bounds_of(step)[1] > 0 else []
    ends += [(stop_low + 1, start_high)] if bounds_of(step)[0] < 0 else []
    low, high = min(low for low, _ in ends), max(high for _, high in ends)
    if is_constant((start, step)):
        reached = [start + step * each for each in bounds_of(position)]
        low, high = max(low, min(reached)), min(high, max(reached))
    return lanes.varying(value, int, (min(low, high), high))


def item(lanes: Lanes, sequence: Any, position: Any) -> Any:
    """The item at a position that is known to be in range, and not negative."""
    match sequence:
        case Range():
            return _counted(lanes, sequence, position)
        case Zipped(parts):
            return tuple(item(lanes, each, position) for each in parts)
        case Reversed(inner):
            last = binary(lanes, "-", length(lanes, inner), 1)
            return item(lanes, inner, binary(lanes, "-", last, _at_most(position, last)))
        case Table():
            return _entry(lanes, sequence, position)
    if not isinstance(position, Varying):
        return sequence[position]
    if (len(sequence) > 2 or isinstance(sequence, np.ndarray)) and (table := _as_table(sequence)):
        return _entry(lanes, table, position)
    cases, left = [], lanes.path
    for k in range(len(sequence) - 1):
        here = lanes.masks.both(left, lanes.truth(binary(lanes, "==", position, k)))
        cases.append((here, sequence[k]))
        left = lanes.masks.without(left, here)
    return merge(lanes, [*cases, (left, sequence[-1])])


def _at_most(position: Any, last: Any) -> Any:
    """A position, now that it is known to be from 0 to `last`."""
    if not isinstance(position, Varying):
        return position
    return Varying(int, position.to, (0, max(0, min(position.bounds[1], bounds_of(last)[1]))))


def _as_table(sequence: Any) -> Table | None:
    """An array, or nested sequences of constants that are alike. Otherwise None."""
    if isinstance(sequence, np.ndarray):
        array = np.asarray(sequence)
        return Table(array, False, 0, 0) if code_of(array.dtype) else None
    leaves, shape = [sequence], list[int]()
    while all(isinstance(each, tuple | list) and not isinstance(each, LAZY) for each in leaves):
        if len(sizes := set(map(len, leaves))) != 1 or hasattr(leaves[0], "_fields"):
            return None
        leaves, shape = [each for row in leaves for each in row], [*shape, sizes.pop()]
    if not all(is_number(each) and is_constant(each) for each in leaves):
        return None
    kinds = list({repr(kind_of(each)): kind_of(each) for each in leaves}.values())
    if len(kinds) > 1 and not (len(shape) == 1 and all(k is int or k is float for k in kinds)):
        return None
    if kinds == [int] and not all(-(2**63) <= each < 2**63 for each in leaves):
        return None
    return Table(np.array(leaves, common_dtype(kinds)).reshape(shape), is_weak(leaves[0]), 0, 0)


def _entry(lanes: Lanes, table: Table, position: Any) -> Any:
    array, weak, depth, row = table
    position = _at_most(position, int(array.shape[depth]) - 1)
    if depth:
        row = _at_most(row, int(np.prod(array.shape[:depth])) - 1)
        position = binary(lanes, "+", binary(lanes, "*", row, int(array.shape[depth])), position)
    if depth + 1 < array.ndim:
        return Table(array, weak, depth + 1, position)
    if array.size > _MOST_ENTRIES:
        lanes.refuse(
            f"a table in a kernel has at most {_MOST_ENTRIES} entries, and this has {array.size}; "
            "index it in a transform, and pass the result in"
        )
    kind = type(array.flat[0].item()) if weak else array.dtype.newbyteorder("=")
    bounds = (int(array.min()), int(array.max())) if family_of(kind) == "i" else range_of(kind)

    def entries(dtype: Any) -> Value:
        with np.errstate(all="ignore"):
            converted = array.ravel().astype(dtype)
        index = lanes.cast(position, INT32)
        made: Value = lanes.transcript.record("table", _looked_up, converted, index)
        return made

    made = Varying(kind, entries, bounds)
    made.is_choice = True
    return made


def _looked_up(recording: Recording, entries: Array, index: Any) -> Any:
    if entries.dtype.kind == "c":
        real, imaginary = (_looked_up(recording, k, index) for k in (entries.real, entries.imag))
        return (real + 1j * imaginary).astype(entries.dtype)
    inside = np.minimum(index.astype("uint32"), len(entries) - 1).astype("int32")  # on any path
    if entries.dtype.kind == "b":
        return _looked_up(recording, entries.astype("int32"), index).astype(bool)
    numbers = entries.astype("float64") if family_of(entries.dtype) == "f" else entries
    return recording.value("table", entries.dtype, inside, value=Constants(numbers.tolist()))


def subscript(lanes: Lanes, container: Any, key: Any) -> Any:
    """`container[key]`."""
    if isinstance(container, Varying):
        lanes.refuse("a number is indexed; each argument here is one element of its array")
    if is_constant(key) and not isinstance(container, LAZY):
        made = container[key]
        return List(made) if type(container) is List and type(key) is slice else made
    if type(key) is slice:
        return items(lanes, container)[key]
    if type(key) is tuple and isinstance(container, np.ndarray | Table):
        for each in key:
            container = distributed(lanes, lambda *pair: subscript(lanes, *pair), container, each)
        return container
    if isinstance(container, dict):
        return _value_for(lanes, container, key)
    position, count = (
        as_index(lanes, key),
        length(lanes, container := as_sequence(lanes, container)),
    )
    if isinstance(count, Varying):
        lanes.refuse("a range whose length varies cannot be indexed; compute the item")
    lanes.fail_outside(position, (-count, count - 1), IndexError, "index out of range")
    if not count:
        lanes.throw(IndexError, "index out of range")
    if not isinstance(position, Varying):
        return item(lanes, container, position % count)
    if position.bounds[0] < 0:
        wrapped = lanes.numpy(lambda k: np.where(k < 0, k + count, k), position.value)
        position = lanes.varying(wrapped, int, (0, count - 1))
    return item(lanes, container, position)


def _value_for(lanes: Lanes, mapping: dict[Any, Any], key: Any) -> Any:
    cases, left = [], lanes.path
    for own, value in mapping.items():
        here = lanes.masks.both(left, equals(lanes, key, own))
        cases.append((here, value))
        left = lanes.masks.without(left, here)
    lanes.fail(left, KeyError, "the key is not in the dict")
    return merge(lanes, cases)


def equals(lanes: Lanes, a: Any, b: Any) -> Mask:
    """The elements for which `a == b`, for values of any kind."""

    def compared(a: Any, b: Any) -> Any:
        if is_number(a) and is_number(b):
            return binary(lanes, "==", a, b)
        if not (isinstance(a, tuple) and isinstance(b, tuple)):
            return is_constant((a, b)) and a == b
        found = ALL if len(a) == len(b) and (type(a) is List) == (type(b) is List) else NONE
        for pair in zip(a, b, strict=False):
            found = lanes.masks.both(found, equals(lanes, *pair))
        return lanes.as_bool(found)

    return lanes.truth(distributed(lanes, lambda *pair: _as_bool(lanes, compared(*pair)), a, b))


def _as_bool(lanes: Lanes, given: Any) -> Any:
    return lanes.as_bool(lanes.truth(given))


def contains(lanes: Lanes, container: Any, sought: Any) -> Any:
    """`sought in container`."""
    if is_constant((container, sought)) and not isinstance(container, LAZY):
        return sought in container
    if isinstance(container, set | frozenset):
        container = sorted(container, key=repr)
    container = as_sequence(lanes, container)
    if isinstance(container, Range) and is_constant(container.step) and container.step == 1:
        start, stop, _ = container
        found = lanes.truth(binary(lanes, "==", binary(lanes, "%", sought, 1), 0))
        for symbol, end in (">=", start), ("<", stop):
            found = lanes.masks.both(found, lanes.truth(binary(lanes, symbol, sought, end)))
        return lanes.as_bool(found)
    return lanes.as_bool(
        lanes.masks.union(*(equals(lanes, sought, k) for k in items(lanes, container)))
    )
