"""Runs an array formula on one place and ISA: one with reductions, movement or lookups.

A call is traced and scheduled for its shapes, and its launches are planned for its strides. Both
are kept. From the third such call on, C replays the launches without running Python.
"""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from registry.backends import loader
from registry.backends.launcher import as_in_numpy
from registry.backends.native import bounds_error, native
from registry.backends.walk import Kernels, LoadedKernel, Walk, Walker, walker_for, word_of
from registry.codegen.schedule import schedule
from registry.codegen.stages import Access, Buffer, Product, Schedule, Stage
from registry.codegen.sweeps import StridesOf, Sweep, dense_strides, groups
from registry.core.cached import cached_property
from registry.core.dtypes import NAMES, Array, Shape, numpy_type
from registry.core.keys import Key, Layout
from registry.dispatch import arguments
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.runner import BUILT_INS, Runner
from registry.formula.array_trace import ArrayTrace
from registry.formula.formula import Kinds
from registry.tensor import transfer
from registry.tensor.site import Site

_MOST_LAYOUTS = 16


class _Plan(NamedTuple):
    """The launches for one trace on arrays of given strides."""

    steps: list[Walk | Product]
    #: The inputs and outputs that must be replaced by contiguous copies.
    dense: frozenset[Buffer]
    temporaries: dict[Buffer, Shape]


class _NotDense(Exception):
    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer


def shapes_of(values: Sequence[Any]) -> list[Any]:
    """A call's arguments as tracing takes them, with each array's shape in its place."""
    return [each.shape if isinstance(each, np.ndarray | np.generic) else each for each in values]


class ArrayEngine:
    """The part of a Runner that serves an array formula."""

    def __init__(self, runner: Runner, definition: FormulaDefinition) -> None:
        self._runner, self._definition = runner, definition
        self._plans: WeakKeyDictionary[ArrayTrace, dict[object, _Plan]] = WeakKeyDictionary()
        self._helper: int | None = None

    @cached_property
    def _matmul(self) -> Runner:
        return BUILT_INS["matmul"](self._runner.place, self._runner.isa)

    def trace(self, kinds: Kinds, values: Sequence[Any]) -> ArrayTrace:
        self._runner.check_dtype(self._definition.array_dtype(kinds))
        return self._definition.formula.trace_shaped(kinds, shapes_of(values))

    def emit(self, site: Site, kinds: Kinds, values: list[Any], out: Any) -> Any:
        """As `Runner.emit`, for arguments that have been read."""
        trace = self.trace(kinds, values)
        shapes = [shape for shape, _ in trace.types]
        given = arguments.outputs(site, out, shapes, trace.dtypes)
        for check in trace.checks:
            site.steps.append(partial(as_in_numpy, check, transfer.readable(values)))
        arrays = [*values, *map(site.mirrored, trace.captured)]
        inputs = {
            Buffer("input", *node.value): _readable(site, arrays[node.value[0]], given)
            for node in trace.nodes
            if node.op == "input"
        }
        results = [
            site.empty(shape, dtype, _model(shape, inputs)) if own is None else own
            for own, (shape, dtype) in zip(given, trace.types, strict=True)
        ]
        outputs = dict(zip(schedule(trace).outputs, results, strict=True))
        self._launch(site, kinds, trace, values, inputs | outputs)
        return tuple(results) if trace.returns_tuple else results[0]

    def _launch(
        self,
        site: Site,
        kinds: Kinds,
        trace: ArrayTrace,
        values: list[Any],
        given: dict[Buffer, Array],
    ) -> None:
        known = self._plans.setdefault(trace, {})
        layout = tuple([(each.strides, each.flags.aligned) for each in given.values()])
        if (plan := known.get(layout)) is None:
            if len(known) >= _MOST_LAYOUTS:
                known.clear()
            runner, dtype = self._runner, self._definition.array_dtype(kinds)
            key = Key(runner.name, runner.place, dtype, Layout.plain, runner.isa)
            plan = known[layout] = self._plan(key, schedule(trace), given)
        arrays = dict(given)
        for each in plan.dense:
            own = given[each]
            arrays[each] = (
                site.copy_of(own) if each.kind == "input" else site.empty(own.shape, own.dtype)
            )
        for each, shape in plan.temporaries.items():
            arrays[each] = site.empty(shape, numpy_type(NAMES[each.type]))
        for step in plan.steps:
            if isinstance(step, Product):
                a, b, result = (_viewed(arrays, *each) for each in step)
                self._matmul.emit(site, (a, b), {}, result)
            else:
                self._walk(site, step, values, arrays)
        for each in plan.dense:
            if each.kind == "output":
                site.copy(given[each], arrays[each])

    def _plan(self, key: Key, steps: Schedule, given: dict[Buffer, Array]) -> _Plan:
        runner, walker = self._runner, walker_for(key.place)
        specs = walker.specs(steps.stages, key)
        loader.load_together([*walker.helpers(key), *specs.values()])
        self._helper = next(map(runner.address, walker.helpers(key)), None)
        kernels = {
            each: LoadedKernel(runner.address(own), runner.symbol(own), own)
            for each, own in specs.items()
        }
        dense = {own for own, x in given.items() if own.kind == "output" and not x.flags.aligned}
        while True:
            try:
                made = list(_launches(walker, steps, partial(_strides, given, dense), kernels))
                break
            except _NotDense as needed:
                dense.add(needed.buffer)
        used = {own for each in made for own in _buffers_in(each)}
        temporaries = {own: shape for own, shape in steps.temporaries.items() if own in used}
        return _Plan(made, frozenset(dense), temporaries)

    def _walk(self, site: Site, walk: Walk, values: list[Any], arrays: dict[Buffer, Array]) -> None:
        module, words, codes = native(), walk.words.copy(), ["q"] * len(walk.words)
        own = site.empty((walk.own_bytes // 8,), np.dtype("i8")) if walk.own_bytes else None
        for at, buffer in walk.pointers:
            words[at] += module.address(own if buffer is None else arrays[buffer])
            codes[at] = "P"
        for at, scalar, code in walk.scalars:
            words[at] = word_of(as_in_numpy(scalar.host, values), code)
        packed = struct.pack(f"{len(words)}q", *words), "".join(codes)
        entry, held = walk.address or self._helper, (own, arrays)
        if own is not None and walk.reports_bounds:
            site.steps.append(site.copier.call(own, np.int64(0)))
        site.launch(module.bind_packed(entry, walk.symbol, *packed, held, site.device))
        if own is not None and walk.reports_bounds:
            site.steps.append(partial(_check_bounds, site.executor, own, walk.symbol))


def _check_bounds(executor: Any, report: Array, symbol: str) -> None:
    """Wait for a launch on a device, and raise if it met an index that is out of bounds."""
    executor.download(found := np.empty(1, report.dtype), report)
    if found[0]:
        raise bounds_error(symbol)


def _readable(site: Site, array: Any, outputs: Sequence[Any]) -> Array:
    """The array, or a copy if a kernel cannot read it in place or may write over it."""
    array = site.constant(np.asarray(array)) if isinstance(array, np.generic) else array
    if array.dtype.isnative and not arguments.overlaps_any(array, outputs):
        return array  # type: ignore[no-any-return]
    return site.copy_of(array, like=array)


def _model(shape: Shape, inputs: dict[Buffer, Array]) -> Array | None:
    """The input whose order of axes in memory a new result takes."""
    return next((x for x in inputs.values() if x.shape == shape and all(x.strides)), None)


def _strides(given: dict[Buffer, Array], dense: set[Buffer], buffer: Buffer, shape: Shape) -> Shape:
    if buffer in dense or buffer not in given or given[buffer].flags.c_contiguous:
        return dense_strides(shape, buffer.type)
    array = given[buffer]
    own = [
        (size, stride) for size, stride in zip(array.shape, array.strides, strict=True) if size != 1
    ]
    if [size for size, _ in own] != [size for size in shape if size != 1]:
        raise _NotDense(buffer)
    return tuple(0 if size == 1 else own.pop(0)[1] for size in shape)


def _launches(
    walker: Walker, steps: Schedule, strides_of: StridesOf, kernels: Kernels
) -> Iterator[Walk | Product]:
    runs: list[list[Any]] = []
    for is_stage, neighbours in groupby(steps.steps, lambda each: isinstance(each, Stage)):
        own: list[Any] = list(neighbours)
        sweeps = (Sweep.of(each, box, strides_of) for each in own for box in each.boxes)
        runs += groups(sweeps) if is_stage else ([each] for each in own)
    users = Counter(own for run in runs for own in {k for each in run for k in _buffers_in(each)})
    for run in runs:
        if isinstance(run[0], Product):
            for _, access in run[0]:  # it may need a dense copy
                assert access.buffer is not None
                strides_of(access.buffer, access.shape)
            yield run[0]
            continue
        written = Counter(each.operands[k].buffer for each in run for k in each.outputs)
        private = {k for k, n in written.items() if k.kind == "temporary" and n == users[k] == 1}
        yield from walker.walks(run, private, kernels)


def _buffers_in(step: Sweep | Walk | Product) -> list[Buffer | None]:
    if isinstance(step, Sweep):
        return [each.buffer for each in step.operands]
    if isinstance(step, Product):
        return [access.buffer for _, access in step]
    return [buffer for _, buffer in step.pointers]


def _viewed(arrays: dict[Buffer, Array], shape: Shape, access: Access) -> Array:
    """The NumPy view that an access with no lookups amounts to."""
    assert access.buffer is not None
    array = arrays[access.buffer]
    pairs = list(
        zip(access.positions, _strides(arrays, set(), access.buffer, access.shape), strict=True)
    )
    address = native().address(array) + sum(at.offset * stride for at, stride in pairs)
    strides = [sum(at.steps[k] * stride for at, stride in pairs) for k in range(len(shape))]
    view: Array = native().view(type(array), array, address, shape, strides, array.dtype)
    return view
