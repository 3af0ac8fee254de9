"""Traces a loop whose number of turns is not known, into a `loop` node.

The body is traced on placeholders for the values that it carries from turn to turn. Which those
are, and their kinds, is found by tracing it again until one turn gives what the next expects.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import BOOL
from registry.formula.recorder.loops import OpenLoop
from registry.formula.recorder.values import Value
from registry.formula.scalar.lanes import (
    INT32,
    Bounds,
    Lanes,
    Varying,
    family_of,
    hull,
    range_of,
)
from registry.formula.scalar.masks import ALL, NONE, Mask
from registry.formula.scalar.merging import (
    Choice,
    Kind,
    cases_of,
    has_parts,
    is_constant,
    is_same,
    merge,
    merge_numbers,
    rebuilt,
    sorter,
)

#: Some elements, and what their variables hold.
Edge = tuple[Mask, Sequence[Any]]
#: Traces one turn, on the present path. It gives the edge back to the start, and those that leave.
Turn = Callable[[Sequence[Any]], tuple[Edge | None, dict[int, Edge]]]

_MOST_ATTEMPTS = 12
#: A Python int that moves by at most _SMALL_STEP a turn would need years to get far past _COUNTS.
_COUNTS, _SMALL_STEP = 2**48, 256


class _Fixed(NamedTuple):
    """A value that is the same in each turn."""

    value: Any


class _Number(NamedTuple):
    """A number that is carried as one value, with the bounds that it keeps in every turn."""

    kind: Kind
    bounds: Bounds | None


class _Parts(NamedTuple):
    """A tuple that is carried item by item."""

    like: tuple[Any, ...]
    layouts: list["_Layout"]


class _Layout:
    """How a variable is carried, given the values that it has had at the start of a turn."""

    def __init__(self, entering: list[Any], later: list[Any]) -> None:
        entering, later = (
            [own for each in values for own in _alternatives(each)] for values in (entering, later)
        )
        self._key = sorter(entering + later)
        self.cases: dict[Hashable, _Fixed | _Number | _Parts] = {}
        for key in dict.fromkeys(map(self._key, entering + later)):
            first, others = ([k for k in own if self._key(k) == key] for own in (entering, later))
            values = first + others
            if all(is_same(each, values[0]) for each in values) and (
                first or is_constant(values[0])
            ):
                self.cases[key] = _Fixed(values[0])
            elif isinstance(key, Kind):
                self.cases[key] = _Number(key, _widened(values) if key.kind is int else None)
            else:
                layouts = [
                    _Layout([each[k] for each in first], [each[k] for each in others])
                    for k in range(len(values[0]))
                ]
                self.cases[key] = _Parts(values[0], layouts)

    @property
    def summary(self) -> list[Any]:
        """A value that is equal for two layouts if they carry the variable in the same way."""
        return [
            (key, [each.summary for each in case.layouts])
            if isinstance(case, _Parts)
            else (key, case if isinstance(case, _Number) else None)
            for key, case in self.cases.items()
        ]

    def placed(self, lanes: Lanes, loop: OpenLoop) -> Any:
        """The variable at the start of a turn."""
        cases, left = [], ALL
        for k, case in enumerate(self.cases.values()):
            mask = left
            if k < len(self.cases) - 1:
                mask = lanes.masks.both(left, lanes.where(loop.carry(BOOL)))
            left = lanes.masks.without(left, mask)
            if isinstance(case, _Number):
                kind = case.kind.kind
                cases.append((mask, lanes.varying(loop.carry(np.dtype(kind)), kind, case.bounds)))
            elif isinstance(case, _Parts):
                parts = [each.placed(lanes, loop) for each in case.layouts]
                cases.append((mask, rebuilt(case.like, parts)))
            else:
                cases.append((mask, case.value))
        return cases[0][1] if len(cases) == 1 else Choice(cases)

    def filled(self, lanes: Lanes, given: list[tuple[Mask, Any]]) -> Iterator[Value]:
        """What each placeholder must hold, for the variable to have these values."""
        masks = lanes.masks
        flat = [each for mask, value in given for each in cases_of(lanes, value, mask)]
        everywhere = masks.union(*(mask for mask, _ in flat))
        for k, (key, case) in enumerate(self.cases.items()):
            own = [(mask, value) for mask, value in flat if self._key(value) == key]
            if k < len(self.cases) - 1:
                here = masks.union(*(mask for mask, _ in own))
                yield lanes.recorded(masks.simplified(here, everywhere))
            if isinstance(case, _Number):
                kind = case.kind.kind
                yield lanes.cast(merge_numbers(lanes, own, kind) if own else 0, np.dtype(kind))
            elif isinstance(case, _Parts):
                for at, layout in enumerate(case.layouts):
                    yield from layout.filled(lanes, [(mask, value[at]) for mask, value in own])


def _alternatives(given: Any) -> list[Any]:
    return [value for _, value in given.cases] if type(given) is Choice else [given]


def _widened(numbers: list[Any]) -> Bounds:
    """Bounds for a carried Python int, loose enough for another turn to stay within them."""
    (low, high), (least, most) = hull(numbers), range_of(int)
    return (
        0 if low >= 0 else -_COUNTS if low >= -_COUNTS - _SMALL_STEP else least,
        _COUNTS if high <= _COUNTS + _SMALL_STEP else most,
    )


def traced_loop(lanes: Lanes, values: Sequence[Any], turn: Turn, depth: int) -> dict[int, Edge]:
    """The edges that leave a loop, which the elements on the path enter with these values."""
    entering, failed = lanes.path, lanes.failed
    values = [_on_path(lanes, each) for each in values]
    later: list[Sequence[Any]] = []

    def laid_out() -> list[_Layout]:
        return [_Layout([own], [each[k] for each in later]) for k, own in enumerate(values)]

    layouts = laid_out()
    try:
        for _ in range(_MOST_ATTEMPTS):
            loop = OpenLoop(lanes.recording, depth)
            lanes.path, lanes.failed = lanes.where(loop.carry(BOOL)), []
            back, leaving = turn([each.placed(lanes, loop) for each in layouts])
            later += [[_on_path(lanes, each, back[0]) for each in back[1]]] if back else []
            earlier, layouts = layouts, laid_out()
            if [each.summary for each in earlier] == [each.summary for each in layouts]:
                break
            loop.discard()
        else:
            lanes.refuse(
                "a variable changes its form in each turn of this loop, as a growing tuple does; "
                "keep a fixed set of numbers"
            )
    finally:
        raised, lanes.failed = lanes.failed, failed

    starts, nexts = [lanes.recorded(entering)], [lanes.recorded(back[0] if back else NONE)]
    for k, layout in enumerate(layouts):
        starts += layout.filled(lanes, [(entering, values[k])])
        nexts += layout.filled(lanes, [(back[0], back[1][k])] if back else [])
    exits: dict[int | None, Edge] = {target: leaving[target] for target in sorted(leaving)}
    if raised:
        mask = lanes.masks.union(*(mask for mask, _ in raised))
        exits = {None: (mask, [merge_numbers(lanes, raised, INT32)]), **exits}
    if not leaving and not raised:
        lanes.refuse("this loop never ends; give it a condition or a `break`")
    found = _Exits(lanes, loop, starts, nexts).closed(exits, entering)
    if edge := found.pop(None, None):
        lanes.failed.append((edge[0], edge[1][0]))
    return {target: edge for target, edge in found.items() if target is not None}


def _on_path(lanes: Lanes, given: Any, path: Mask | None = None) -> Any:
    """A value without the cases that cannot occur on a path."""
    if type(given) is not Choice:
        return given
    cases = list(cases_of(lanes, given, lanes.path if path is None else path))
    return cases[0][1] if len(cases) == 1 else Choice(cases)


class _Exits:
    """Keeps what each element held when it left a loop, in further carried values."""

    def __init__(self, lanes: Lanes, loop: OpenLoop, starts: list[Value], nexts: list[Value]):
        self._lanes, self._loop, self._starts, self._nexts = lanes, loop, starts, nexts
        self._results: Sequence[Value] = ()

    def closed(self, exits: dict[int | None, Edge], entering: Mask) -> dict[int | None, Edge]:
        """Close the loop, and give the edges as they are after it."""
        lanes, masks = self._lanes, self._lanes.masks
        taken = [self._kept(lanes.cast(True, BOOL), mask, True) for mask, _ in exits.values()]
        kept = [[self._keep(each, mask) for each in values] for mask, values in exits.values()]
        self._results = self._loop.close(self._starts, self._nexts)
        found: dict[int | None, Edge] = {}
        for k, target in enumerate(exits):
            is_last = k == len(exits) - 1
            mask = entering if is_last else masks.both(entering, lanes.where(taken[k]()))
            entering = masks.without(entering, mask)
            found[target] = mask, [each() for each in kept[k]]
        return found

    def _kept(self, value: Value, mask: Mask, always: bool = False) -> Callable[[], Value]:
        """A function for after the loop, which gives the value from the turn when `mask` held."""
        lanes, position = self._lanes, len(self._starts)
        if not (always or self._loop.changes(value)):
            return lambda: value
        held, now = self._loop.carry(value.dtype), lanes.recorded(mask)
        self._starts.append(lanes.cast(0, value.dtype))
        if value.dtype == BOOL:
            now = now if always else lanes.numpy(np.logical_and, now, value)
            self._nexts.append(lanes.numpy(np.logical_or, held, now))
        else:
            self._nexts.append(lanes.numpy(np.where, now, value, held))
        return lambda: self._results[position]

    def _keep(self, given: Any, mask: Mask) -> Callable[[], Any]:
        """A function for after the loop, which gives a variable as it was when `mask` held."""
        lanes, masks = self._lanes, self._lanes.masks
        if _holds_varying(given) and is_dataclass(given):
            held = {name: self._keep(each, mask) for name, each in _fields_of(given).items()}
            return lambda: _with_fields(given, {name: each() for name, each in held.items()})
        if not _holds_varying(given):
            return lambda: given
        if has_parts(given):
            parts = [self._keep(each, mask) for each in given]
            return lambda: _like(given, [each() for each in parts])
        if type(given) is Varying:
            if given.scalar is not None or not self._loop.changes(given.value):
                return lambda: given
            value = self._kept(given.value, mask)
            bounds = given.bounds if family_of(given.kind) == "i" else None
            return lambda: lanes.varying(value(), given.kind, bounds)
        cases = [
            (self._kept(lanes.recorded(masks.simplified(own, mask)), mask), self._keep(each, own))
            for own, each in cases_of(lanes, given, mask)
        ]

        def chosen() -> Any:
            made, left = [], ALL
            for k, (test, value) in enumerate(cases):
                own = left if k == len(cases) - 1 else masks.both(left, lanes.where(test()))
                left = masks.without(left, own)
                made.append((own, value()))
            return merge(lanes, made)

        return chosen


def _fields_of(given: Any) -> dict[str, Any]:
    return {each.name: getattr(given, each.name, None) for each in fields(given)}


def _holds_varying(given: Any, outer: tuple[int, ...] = ()) -> bool:
    """Whether it has a number that varies, at any depth. An inner function is a dataclass too."""
    if is_dataclass(given) and not isinstance(given, type) and id(given) not in outer:
        return _holds_varying(tuple(_fields_of(given).values()), (*outer, id(given)))
    if isinstance(given, tuple):
        return any(_holds_varying(each, outer) for each in given)
    return not is_constant(given)


def _with_fields(given: Any, changed: dict[str, Any]) -> Any:
    """A copy of a dataclass with other values, or itself if they are the same."""
    if all(is_same(getattr(given, name, None), each) for name, each in changed.items()):
        return given
    made = copy.copy(given)
    for name, each in changed.items():
        object.__setattr__(made, name, each)
    return made


def _like(given: tuple[Any, ...], parts: list[Any]) -> Any:
    """The tuple itself if no part has changed, since a Cursor is known by its sequence."""
    return given if all(map(is_same, given, parts)) else rebuilt(given, parts)
