"""Runs an array formula on one place and ISA: one with reductions, movement or lookups.

A formula is traced and scheduled with its sizes as symbols. A new shape only evaluates those, and
plans the launches for its strides. From the third such call on, C replays the launches without
running Python.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby, islice
from typing import Any, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from registry.backends import loader
from registry.backends.device_views import restrided, start_of
from registry.backends.launcher import as_in_numpy
from registry.backends.playback import Tapes
from registry.backends.symbolic_array import SymbolicArray
from registry.backends.walk import Kernels, LoadedKernel, Walk, Walker, walker_for, word_of
from registry.codegen.overwriting import buffers_of, overwrite
from registry.codegen.stages import Access, Buffer, Call, Schedule, SymbolicSchedule, Visit
from registry.codegen.sweeps import StridesOf, Sweep, dense_strides, groups
from registry.core.dtypes import BOOL, NAMES, Array, Shape, code_of, numpy_type
from registry.core.keys import Key, Layout
from registry.core.tape import CannotTape, one_step, present
from registry.dispatch import arguments, in_place
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.reported import report_flags
from registry.dispatch.runner import BUILT_INS, Runner
from registry.dispatch.schedules import Scheduled, Schedules
from registry.formula.formula import Kinds
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.recorder.numbers import Host, Scalar
from registry.formula.recorder.primitives import identity
from registry.tensor import transfer
from registry.tensor.call_numbers import CallNumbers
from registry.tensor.site import Site

T = TypeVar("T")
#: Of an array that is not contiguous: its shape and strides.
_Strided: TypeAlias = dict[Buffer, tuple[Shape, Shape]]
#: Inputs, each with the output that is the very same array.
_InPlace: TypeAlias = tuple[tuple[Buffer, Buffer], ...]
_Word: TypeAlias = Callable[[Scalar, str], int]


class _Fill(NamedTuple):
    """A step that fills a buffer with one value, which is what reducing no elements gives."""

    buffer: Buffer
    value: Any


_Step: TypeAlias = Walk | Call | _Fill


class _Plan(NamedTuple):
    """The launches for one trace on arrays of given shapes and strides."""

    steps: list[_Step]
    #: The inputs and outputs that must be replaced by contiguous copies.
    dense: frozenset[Buffer]
    temporaries: list[tuple[Buffer, Shape]]
    #: The inputs that an output would write over too soon.
    overwritten: list[Buffer]


class _NotDense(Exception):
    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer


def shapes_of(values: Sequence[Any]) -> list[Any]:
    """A call's arguments as tracing takes them, with each array's shape in its place."""
    return [each.shape if isinstance(each, np.ndarray | np.generic) else each for each in values]


def _is_taped(values: Sequence[Any]) -> bool:
    return SymbolicArray in map(type, values)


def _now(values: Sequence[Any], read: list[Any]) -> list[Any]:
    """The present value of each size, since a trace and a schedule are looked up by ints."""
    return present(read) if _is_taped(values) else read


def _held(found: T | None) -> T:
    if found is None:
        raise CannotTape("a guard of the formula does not hold for stand-ins")
    return found


def _with_captured(scheduled: Scheduled, read: list[Any]) -> list[Any]:
    return [*read, *(each.shape for each in scheduled.schedule.captured)]


def _results_on_tape(trace: ArrayTrace, read: list[Any]) -> tuple[Shape, ...]:
    if trace.guards and not _takes_the_same_path(trace, tuple(read)):
        raise CannotTape("the formula takes another path each time")
    return _held(trace.shapes_of_results(read))


_takes_the_same_path = one_step(ArrayTrace.takes_the_same_path)


@one_step
def _scalar_word(host: Host, given: tuple[Any, ...], code: str) -> int:
    return word_of(as_in_numpy(host, given), code)


def _word(numbers: CallNumbers | None, given: tuple[Any, ...], scalar: Scalar, code: str) -> int:
    """A scalar as a word of a struct, or a placeholder if the plan is for any `numbers`."""
    if numbers and scalar.size is None:
        return numbers.word(scalar.host, numpy_type(NAMES[code]))
    return _scalar_word(scalar.host, given, code)


class ArrayEngine:
    """The part of a Runner that serves an array formula."""

    def __init__(
        self, runner: Runner, definition: FormulaDefinition, tags: tuple[str, ...] | None
    ) -> None:
        self._runner, self._definition = runner, definition
        self._schedules = Schedules(definition.formula, tags)
        self._plans: WeakKeyDictionary[SymbolicSchedule, dict[object, Tapes[_Plan]]] = (
            WeakKeyDictionary()
        )
        self._kernels: WeakKeyDictionary[SymbolicSchedule, Kernels] = WeakKeyDictionary()
        self._helper: int | None = None
        self._built_in = cache(lambda name: BUILT_INS[name](runner.place, runner.isa))

    def trace(self, kinds: Kinds, values: Sequence[Any]) -> tuple[ArrayTrace, tuple[Shape, ...]]:
        """The trace that serves a call, and the shapes of that call's results."""
        self._runner.check_dtype(self._definition.array_dtype(kinds))
        read = shapes_of(values)
        trace, shapes = self._definition.formula.trace_symbolic(kinds, _now(values, read))
        return trace, _results_on_tape(trace, read) if _is_taped(values) else shapes

    def trace_in_ints(self, kinds: Kinds, values: Sequence[Any]) -> ArrayTrace:
        self._runner.check_dtype(self._definition.array_dtype(kinds))
        return self._definition.formula.trace_shaped(kinds, shapes_of(values))

    def emit(
        self, site: Site, kinds: Kinds, values: list[Any], out: Any, omitted: range = range(0)
    ) -> Any:
        """Add a call's launches to the site, and return its results. `values` are read already."""
        runner, dtype, read = self._runner, self._definition.array_dtype(kinds), shapes_of(values)
        trace, shapes = self.trace(kinds, values)
        key = Key(runner.name, runner.place, dtype, Layout.plain, runner.isa)
        scheduled, sizes = self._schedules.for_call(key, kinds, trace, _now(values, read))
        if _is_taped(values):
            sizes = _held(scheduled.schedule.validity.values_at(_with_captured(scheduled, read)))
        numbers = site.numbers if site.numbers and site.numbers.parameters is None else None
        if numbers:
            values = numbers.follow(site, self._definition.formula.parameters, omitted, values)
            numbers.require([*trace.guards, *scheduled.assumed])
        given = arguments.outputs(site, out, shapes, trace.dtypes)
        for check in trace.checks:
            site.steps.append(partial(as_in_numpy, check, transfer.readable(values)))
        if out is not None and (mutation := self._definition.formula.mutation):
            in_place.check_not_captured(mutation, values, scheduled.schedule.captured)
        arrays = [*values, *map(site.mirrored, scheduled.schedule.captured)]
        # A call that may yet raise, or be made again to warn, must leave the caller's arrays alone.
        may_raise = bool(trace.failures)
        direct = [None] * len(given) if may_raise else given
        inputs = {
            each: _readable(site, arrays[each.number], direct) for each in scheduled.schedule.inputs
        }
        results = [
            site.empty(shape, dtype, _model(shape, inputs)) if own is None else own
            for own, shape, dtype in zip(direct, shapes, trace.dtypes, strict=True)
        ]
        flags = site.empty((len(trace.flags),), BOOL) if trace.flags else None
        stored = [*results, *(flags[k, ...] for k in range(len(trace.flags)))]  # type: ignore[index]
        outputs = {Buffer("output", k, code_of(y.dtype)): y for k, y in enumerate(stored)}
        word = partial(_word, numbers, tuple(read if _is_taped(values) else values))
        self._launch(site, scheduled, sizes, word, inputs | outputs)
        if flags is not None:
            report_flags(site, flags, trace.failures)
        for k, own in enumerate(given if may_raise else ()):
            if own is not None:
                site.copy(own, results[k])
                results[k] = own
        return tuple(results) if trace.returns_tuple else results[0]

    def _launch(
        self,
        site: Site,
        scheduled: Scheduled,
        sizes: list[int],
        word: _Word,
        given: dict[Buffer, Array],
    ) -> None:
        plan = self._plan_for(scheduled, sizes, given)
        if plan.overwritten:
            given = given | {k: site.copy_of(given[k], like=given[k]) for k in plan.overwritten}
            plan = self._plan_for(scheduled, sizes, given)
        arrays = dict(given)
        for each in plan.dense:
            own = given[each]
            arrays[each] = (
                site.copy_of(own) if each.kind == "input" else site.empty(own.shape, own.dtype)
            )
        for each, shape in plan.temporaries:
            arrays[each] = site.empty(shape, numpy_type(NAMES[each.type]))
        for step in plan.steps:
            if isinstance(step, Call):
                *operands, result = (_viewed(arrays, *each) for each in step.arrays)
                self._built_in(step.op).emit(site, tuple(operands), dict(step.options), result)
            elif isinstance(step, _Fill):
                site.copy(arrays[step.buffer], step.value)
            else:
                self._walk(site, step, word, arrays)
        for each in plan.dense:
            if each.kind == "output":
                site.copy(given[each], arrays[each])

    def _loaded(self, scheduled: Scheduled) -> Kernels:
        if (known := self._kernels.get(scheduled.schedule)) is not None:
            return known
        runner, specs = self._runner, [each.spec for each in scheduled.kernels]
        helpers = [own for each in specs[:1] for own in walker_for(runner.place).helpers(each.key)]
        loader.load_together([*helpers, *specs])
        self._helper = next(map(runner.address, helpers), self._helper)
        self._kernels[scheduled.schedule] = kernels = {
            stage: LoadedKernel(runner.address(spec), runner.symbol(spec), stages, facts)
            for spec, stages, facts in scheduled.kernels
            for stage in stages
        }
        return kernels

    def _plan_for(
        self, scheduled: Scheduled, sizes: list[int], given: dict[Buffer, Array]
    ) -> _Plan:
        strided = _strided(given)
        unaligned = [
            own for own, x in given.items() if own.kind == "output" and not x.flags.aligned
        ]
        same = _in_place(given)
        numbers = [*sizes, *[n for shape, strides in strided.values() for n in shape + strides]]

        def plan(taped: list[int]) -> _Plan:
            rest = iter(taped[len(sizes) :])
            own = {
                k: tuple(tuple(islice(rest, len(n))) for n in pair) for k, pair in strided.items()
            }
            return self._plan(scheduled, taped[: len(sizes)], own, set(unaligned), same)  # type: ignore[arg-type]

        known = self._plans.setdefault(scheduled.schedule, {})
        if (tapes := known.get(layout := (*strided, None, *unaligned, same))) is None:
            tapes = known[layout] = Tapes()
        return tapes.result(plan, numbers)

    def _plan(
        self,
        scheduled: Scheduled,
        sizes: list[int],
        strided: _Strided,
        dense: set[Buffer],
        same: _InPlace,
    ) -> _Plan:
        walker, steps = walker_for(self._runner.place), scheduled.schedule.at(sizes)
        has_work = any(type(each) is Visit and 0 not in each.domain for each in steps.steps)
        kernels = self._loaded(scheduled) if has_work else {}
        while True:
            try:
                runs = _runs(steps, partial(_strides, strided, dense))
                break
            except _NotDense as needed:
                dense.add(needed.buffer)
        overwritten = [x for x, y in same if dense.isdisjoint((x, y)) and not overwrite(runs, x, y)]
        made = list(_launches(walker, runs, kernels))
        used = {own for each in made for own in _buffers_in(each)}
        return _Plan(
            made,
            frozenset(dense),
            [each for each in steps.temporaries if each[0] in used],
            overwritten,
        )

    def _walk(self, site: Site, walk: Walk, word: _Word, arrays: dict[Buffer, Array]) -> None:
        words = walk.words.copy()
        own = site.empty((walk.own_bytes // 8,), np.dtype("i8")) if walk.own_bytes else None
        pointers: Any = {at: arrays[buffer] if buffer else own for at, buffer in walk.pointers}
        for at, scalar, code in walk.scalars:
            words[at] = word(scalar, code)
        entry = walk.address or self._helper
        assert entry is not None
        site.launch(site.bind_words(entry, walk.symbol, words, pointers, (own, arrays)))


def _readable(site: Site, array: Any, outputs: Sequence[Any]) -> Array:
    """The array, or a copy if a kernel cannot read it in place or it overlaps another output."""
    array = site.constant(np.asarray(array)) if isinstance(array, np.generic) else array
    others = [each for each in outputs if each is not None and not _is_same(array, each)]
    if array.dtype.isnative and not arguments.overlaps_any(array, others):
        return array  # type: ignore[no-any-return]
    return site.copy_of(array, like=array)


def _is_same(a: Array, b: Array) -> bool:
    is_alike = start_of(a) == start_of(b) and a.shape == b.shape and a.strides == b.strides
    return is_alike and a.dtype == b.dtype and a.size > 0


def _in_place(arrays: dict[Buffer, Array]) -> _InPlace:
    inputs, outputs = ([k for k in arrays if k.kind == kind] for kind in ("input", "output"))
    return tuple((x, y) for x in inputs for y in outputs if _is_same(arrays[x], arrays[y]))


def _model(shape: Shape, inputs: dict[Buffer, Array]) -> Array | None:
    """The input whose order of axes in memory a new result takes."""
    return next((x for x in inputs.values() if x.shape == shape and all(x.strides)), None)


def _strided(arrays: dict[Buffer, Array]) -> _Strided:
    return {own: (x.shape, x.strides) for own, x in arrays.items() if not x.flags.c_contiguous}


def _strides(strided: _Strided, dense: set[Buffer], buffer: Buffer, shape: Shape) -> Shape:
    if buffer in dense or buffer not in strided:
        return dense_strides(shape, buffer.type)
    own = [(size, stride) for size, stride in zip(*strided[buffer], strict=True) if size != 1]
    if [size for size, _ in own] != [size for size in shape if size != 1]:
        raise _NotDense(buffer)
    return tuple(0 if size == 1 else own.pop(0)[1] for size in shape)


def _runs(steps: Schedule, strides_of: StridesOf) -> list[list[Any]]:
    """A schedule's steps in lists: each is a group of sweeps, or one step of another kind."""
    runs: list[list[Any]] = []
    for is_sweep, own in groupby(_parts(steps, strides_of), lambda each: type(each) is Sweep):
        alike = list(own)
        runs += groups(alike) if is_sweep else ([each] for each in alike)
    return runs


def _launches(walker: Walker, runs: list[list[Any]], kernels: Kernels) -> Iterator[_Step]:
    users = Counter(own for run in runs for own in {k for each in run for k in _buffers_in(each)})
    for run in runs:
        if type(run[0]) is not Sweep:
            yield run[0]
            continue
        written = Counter(each.operands[k].buffer for each in run for k in each.outputs)
        private = {k for k, n in written.items() if k.kind == "temporary" and n == users[k] == 1}
        yield from walker.walks(run, private, kernels)


def _parts(steps: Schedule, strides_of: StridesOf) -> Iterator[Any]:
    """The sweeps, calls and fills of a schedule, in order."""
    for step in steps.steps:
        if isinstance(step, Call):
            for _, access in step.arrays:  # it may need a dense copy
                assert access.buffer is not None
                strides_of(access.buffer, access.shape)
            yield step
        elif 0 in step.domain:
            for buffer, kind in zip(step.buffers, step.stage.folds, strict=True):
                if kind:
                    dtype = numpy_type(NAMES[buffer.type])
                    yield _Fill(buffer, dtype.type(identity(kind, dtype)))
        else:
            yield from (Sweep.of(step, k, strides_of) for k in step.boxes if 0 not in k.shape)


def _buffers_in(step: Sweep | _Step) -> list[Buffer | None]:
    return [buffer for _, buffer in step.pointers] if isinstance(step, Walk) else buffers_of(step)


def _viewed(arrays: dict[Buffer, Array], shape: Shape, access: Access) -> Array:
    """The NumPy view that an access with no lookups amounts to."""
    assert access.buffer is not None
    array = arrays[access.buffer]
    pairs = list(
        zip(
            access.positions,
            _strides(_strided(arrays), set(), access.buffer, access.shape),
            strict=True,
        )
    )
    offset = sum(at.offset * stride for at, stride in pairs)
    strides = [sum(at.steps[k] * stride for at, stride in pairs) for k in range(len(shape))]
    view: Array = restrided(array, shape, tuple(strides), offset)
    return view
