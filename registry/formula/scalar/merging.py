"""What a variable holds where paths meet.

Values of one kind become one that selects between them. Values of different kinds, such as an int32
and a Python int, stay apart in a Choice, and later work is recorded for each.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from registry.core.dtypes import NumPyType, promote
from registry.formula.recorder.operands import fitted
from registry.formula.recorder.values import Value
from registry.formula.scalar.lanes import (
    INT64,
    DeadEnd,
    Lanes,
    Varying,
    bounds_of,
    family_of,
    hull,
    is_number,
    is_within,
    kind_of,
)
from registry.formula.scalar.masks import NONE, Mask

Cases: TypeAlias = list[tuple[Mask, Any]]
#: Longer tuples are tables. They are chosen between whole, and not item by item.
MOST_ITEMS = 16


_KNOWN_BY_FIRST: set[type] = set()
_Tuple = TypeVar("_Tuple", bound=type)


def known_by_first_part(cls: _Tuple) -> _Tuple:
    """Have two tuples of a class become one only if their first parts are the very same."""
    _KNOWN_BY_FIRST.add(cls)
    return cls


class Choice:
    """A value whose kind depends on the path that an element took. No case is a Choice."""

    def __init__(self, cases: Cases) -> None:
        self.cases = cases


def cases_of(lanes: Lanes, given: Any, within: Mask) -> Iterator[tuple[Mask, Any]]:
    """Each of a value's cases that can occur within a mask, with its part of that."""
    for mask, value in given.cases if type(given) is Choice else [(within, given)]:
        if (own := lanes.masks.both(mask, within)) != NONE:
            yield own, value


def each_case(lanes: Lanes, cases: Cases, function: Callable[[Any], Any]) -> Cases:
    """Apply a function to each case, on its part of the path. Those that raise drop out."""
    start, made = lanes.path, []
    for mask, value in cases:
        lanes.path = lanes.masks.both(start, mask)
        with suppress(DeadEnd):
            if lanes.path != NONE:
                result = function(value)
                made.append((lanes.path, result))
    lanes.path = lanes.masks.union(*(mask for mask, _ in made))
    if not made:
        raise DeadEnd
    return made


def distributed(lanes: Lanes, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for each combination of the arguments' cases."""
    for k, each in enumerate(args):
        if type(each) is Choice:
            own = partial(_with_case, lanes, function, args, k)
            return merge(lanes, each_case(lanes, each.cases, own))
    return function(*args)


def _with_case(lanes: Lanes, function: Any, args: tuple[Any, ...], k: int, value: Any) -> Any:
    return distributed(lanes, function, *args[:k], value, *args[k + 1 :])


def is_same(a: Any, b: Any) -> bool:
    is_plain = isinstance(a, int | float | complex | str | np.generic | range)
    return a is b or (is_plain and type(a) is type(b) and repr(a) == repr(b))


def has_parts(given: Any) -> bool:
    """Whether a value is a tuple that is merged item by item."""
    return isinstance(given, tuple) and (len(given) <= MOST_ITEMS or not is_constant(given))


def is_constant(given: Any) -> bool:
    """Whether a value is the same for all elements."""
    if isinstance(given, tuple):
        return all(map(is_constant, given))
    return not isinstance(given, Varying | Choice)


def rebuilt(like: tuple[Any, ...], parts: Any) -> Any:
    return tuple.__new__(type(like), parts)


def _is_exact(number: Any, kind: Any) -> bool:
    """Whether a Python int keeps its value in a float type."""
    if not isinstance(number, Varying):
        return bool(abs(number) < 2**1000 and fitted(number, np.dtype(kind)) == number)
    size = np.dtype(kind).itemsize // (1 + (family_of(kind) == "c"))
    limit = 2 ** {8: 53, 4: 24}.get(size, 4)
    return is_within(bounds_of(number), (-limit, limit))


def sorter(values: Sequence[Any]) -> Callable[[Any], Hashable]:
    """A function from each of some values that meet to a key. Those with one key are merged.

    A number's key is a Kind. Floats go together, with the Python ints that they can
    hold, and so do int64 and Python ints. Other kinds would wrap or divide differently.
    """
    kinds = [kind_of(each) for each in values if is_number(each)]

    def common(family: str, python_type: type) -> Any:
        found = [each for each in kinds if family_of(each) == family]
        dtypes = [each for each in found if each is not python_type]
        return promote(dtypes) if dtypes else python_type if found else None

    real, whole = common("f", float), common("c", complex)
    has_int64 = any(each is not int and each == INT64 for each in kinds)

    def key(value: Any) -> Any:
        if has_parts(value):
            return type(value), id(value[0]) if type(value) in _KNOWN_BY_FIRST else len(value)
        if not is_number(value):
            return value if isinstance(value, str | range) else id(value)
        kind, inexact = kind_of(value), real if whole is None else whole
        if kind is float or (kind is int and inexact is not None and _is_exact(value, inexact)):
            kind = inexact
        elif family_of(kind) in "fc":
            kind = real if family_of(kind) == "f" else whole
        elif kind is int and has_int64 and is_within(bounds_of(value), (-(2**63), 2**63 - 1)):
            kind = INT64
        return Kind(kind)

    return key


class Kind:
    """A kind of number as a key. A dtype itself would equal Python's types."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def __hash__(self) -> int:
        return hash(repr(self.kind))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kind) and repr(self.kind) == repr(other.kind)


def merge(lanes: Lanes, cases: Cases) -> Any:
    """One value that is each of these for the elements of its mask. The masks are disjoint."""
    if all(is_same(value, cases[0][1]) for _, value in cases):
        return cases[0][1]
    flat = [each for mask, value in cases for each in cases_of(lanes, value, mask)]
    key = sorter([value for _, value in flat])
    groups: dict[Hashable, Cases] = {}
    for mask, value in flat:
        groups.setdefault(key(value), []).append((mask, value))
    made = [
        (lanes.masks.union(*(mask for mask, _ in own)), _merge_alike(lanes, own, shared))
        for shared, own in groups.items()
    ]
    return made[0][1] if len(made) == 1 else Choice(made)


def _merge_alike(lanes: Lanes, cases: Cases, key: Hashable) -> Any:
    first = cases[0][1]
    if all(is_same(value, first) for _, value in cases):
        return first
    if isinstance(key, Kind):
        return merge_numbers(lanes, cases, key.kind)
    parts = [[(mask, value[k]) for mask, value in cases] for k in range(len(first))]
    return rebuilt(first, [merge(lanes, each) for each in parts])


def merge_numbers(lanes: Lanes, cases: Cases, kind: Any) -> Any:
    """One number of a kind, which is each of these numbers for the elements of its mask."""
    masks, distinct = lanes.masks, list[list[Any]]()
    for mask, number in cases:
        if same := next((each for each in distinct if is_same(each[1], number)), None):
            same[0] = masks.union(same[0], mask)
        else:
            distinct.append([mask, number])
    everywhere = masks.union(*(mask for mask, _ in cases))
    if family_of(kind) == "b":
        true = masks.union(*(masks.both(mask, lanes.truth(each)) for mask, each in cases))
        return lanes.as_bool(masks.simplified(true, everywhere), kind)

    def selected(dtype: NumPyType) -> Value:
        (covered, last), *earlier = reversed(distinct)
        result = lanes.cast(last, dtype)
        for mask, number in earlier:
            covered = masks.union(covered, mask)
            result = lanes.select(
                masks.simplified(mask, covered), lanes.cast(number, dtype), result
            )
        return result

    numbers = [number for _, number in distinct]
    bounds = hull(numbers) if family_of(kind) == "i" else None
    if isinstance(kind, np.dtype) or not all(getattr(k, "is_choice", True) for k in numbers):
        return lanes.varying(selected(np.dtype(kind)), kind, bounds)
    made = Varying(kind, selected, bounds)
    made.is_choice = True
    return made
