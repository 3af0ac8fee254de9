"""The schedules that a pack holds for an array formula.

Each sample call is varied: it gets more leading axes, and each of its sizes is made short, odd and
long. Nearly all of those pass the guards of one schedule, and the rest run the same kernels.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from registry.backends.walk import walker_for
from registry.codegen.schedule import schedule
from registry.codegen.spec import Spec
from registry.codegen.stages import SymbolicSchedule
from registry.core.dtypes import DType
from registry.core.errors import RegistryError
from registry.core.keys import Isa, Place
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.lookup import served_dtypes
from registry.dispatch.op import Op, dispatcher_of
from registry.formula.formula import Kinds
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.shapes.polynomials import Validity
from registry.store import pack_format, schedule_format

_HIGHEST_RANK, _MOST_SCHEDULES = 5, 48
_SHORT = range(10)

#: By the origin and the calls that it holds for: a schedule, its argument types and its trace.
_Found = dict[tuple[str, Validity], tuple[SymbolicSchedule, Kinds, ArrayTrace]]


def packed(
    ops: Sequence[Op],
    wanted: Sequence[DType],
    targets: Sequence[tuple[Place, Isa | None]],
    specs: list[Spec],
) -> pack_format.Schedules:
    """The schedules of those ops that are array formulas. Their kernels are added to `specs`."""
    encoded: dict[str, list[Any]] = {}
    generalities = set()
    for definition in (dispatcher_of(each).current() for each in ops):
        if not isinstance(definition, FormulaDefinition):
            continue
        for dtype in served_dtypes(definition, wanted):
            for made, kinds, trace in _covered(definition, dtype).values():
                generalities.add(int(trace.generality))
                stored = {}
                for place, isa in targets:
                    key = definition.stage_key(kinds, place, isa)
                    kernels = walker_for(place).kernels(made, key)
                    specs += (each.spec for each in kernels)
                    stored[pack_format.schedules_name(key, trace.origin)] = kernels
                for name, kernels in stored.items():
                    own = schedule_format.encoded(trace, made, kernels)
                    encoded.setdefault(name, []).append(own)
    return pack_format.Schedules(encoded, generalities)


def _covered(definition: FormulaDefinition, dtype: DType) -> _Found:
    found: _Found = {}
    for sample in definition.origin.samples(dtype):
        for kinds, given in _with_other_numbers(sample.kinds, sample.given):
            for own in _with_leading_axes(given):
                with suppress(RegistryError):
                    _explore(definition, dtype, kinds, own, found)
    return found


def _with_other_numbers(kinds: Kinds, given: list[Any]) -> Iterator[tuple[Kinds, list[Any]]]:
    """The call, and the same with an int for one float or for all, since users write 2 for 2.0."""
    floats = tuple(k for k, kind in enumerate(kinds) if kind is float)
    for ints in dict.fromkeys([(), floats, *((k,) for k in floats)]):
        own = tuple(int if k in ints else kind for k, kind in enumerate(kinds))
        yield own, [2 if k in ints else each for k, each in enumerate(given)]


def _with_leading_axes(given: Sequence[Any]) -> Iterator[list[Any]]:
    """The call with more axes before the first array's, and before those that start alike."""
    yield list(given)
    first = next(each for each in given if type(each) is tuple)
    for count in range(1, _HIGHEST_RANK + 1 - len(first)):
        added = (11, 13, 17, 19, 23)[:count]
        for start in (first[: len(first) > 1], first):
            yield [
                (*added, *k)
                if k is first or (type(k) is tuple and start and k[: len(start)] == start)
                else k
                for k in given
            ]


def _explore(
    definition: FormulaDefinition, dtype: DType, kinds: Kinds, start: list[Any], found: _Found
) -> None:
    pending, most = [start], len(found) + _MOST_SCHEDULES
    first = definition.origin.formula.trace_symbolic(kinds, start)[0]
    for given in pending:  # it grows with each new schedule
        try:
            trace, shapes = definition.origin.formula.trace_symbolic(kinds, given)
            if trace.reads_sizes and trace.origin != first.origin:  # as for each `range(n)`
                continue
            results = list(zip(shapes, trace.dtypes, strict=True))
            if (call := definition.call_after(kinds, given, results, dtype)) is None:
                return
            own = definition.formula.trace_symbolic(*call)[0]
            made = schedule(own, call[1])[0]
        except RegistryError:
            continue
        if (key := (own.origin, made.validity)) not in found:
            found[key] = made, call[0], own
            pending += _resized(trace, given)
        if len(found) >= most:
            return


def _resized(trace: ArrayTrace, given: list[Any]) -> Iterator[list[Any]]:
    """Calls in which one size differs."""
    shapes = trace.shapes_in(given)
    for atom, (source, axis) in trace.symbols.free():
        size = shapes[source][axis]
        for value in (*_SHORT, size + 1, 2 * size, 1024) if source < len(given) else ():
            own = trace.symbols.resized(shapes, atom, value)[: len(given)]
            if value in _SHORT or not trace.reads_sizes or trace.takes_the_same_path(own):
                yield own
