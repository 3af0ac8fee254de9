"""Runs a formula on one place and ISA.

A warm, well-formed call is served in C. Everything else comes through `emit`, which converts,
checks and explains, and then teaches the native table that combination of types. A call that turns
out to need shapes goes to an ArrayEngine.
"""

import operator
from collections.abc import Sequence
from functools import partial
from inspect import Parameter
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.backends import launcher, loader
from registry.backends.interface import Executor
from registry.backends.native import native
from registry.codegen.spec import Spec
from registry.core import forks
from registry.core.cached import cached_property
from registry.core.dtypes import FLOATS, USUAL, DType, Shape, listed, numpy_type, promote
from registry.core.errors import DTypeError
from registry.core.keys import Isa, Layout, Place
from registry.dispatch import arguments, blocked, in_place
from registry.dispatch.any_shape import AnyShape
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.launch_plans import LaunchPlans
from registry.dispatch.reported import report_address
from registry.dispatch.runner import Args, Inferred, Kwargs, Runner
from registry.formula.expression import needs_real_elements
from registry.formula.formula import Kinds, Option, is_option
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.recorder.operands import NOT_ELEMENTWISE, NeedsShapes, fitted
from registry.formula.recorder.reports import is_report, reporting_to
from registry.formula.recorder.trace import Trace
from registry.tensor import transfer
from registry.tensor.device_site import locate
from registry.tensor.site import Site, result_of

if TYPE_CHECKING:
    from registry.dispatch.array_engine import ArrayEngine


def native_table(
    parameters: Sequence[Parameter], arrays: int, special: Sequence[float] = ()
) -> Any:
    """The C object that matches a warm call's arguments, and finds its kernel by their types."""
    names = [*(each.name for each in parameters), "out", "stream"]
    return native().Table(
        {name: index for index, name in enumerate(names)},
        tuple(
            NotImplemented if each.default is each.empty else each.default for each in parameters
        ),
        {number: code for code, number in enumerate(special, 1)},
        arrays,
        sum(each.kind != each.KEYWORD_ONLY for each in parameters),
    )


class Engine(Runner):
    """The Runner of a formula: it traces a call, loads the kernel and binds the launch."""

    def __init__(
        self,
        definition: FormulaDefinition,
        place: Place,
        isa: Isa | None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(definition.name, place, isa, dtype)
        self.definition, formula = definition, definition.formula
        self.elementwise = definition
        self._table = native_table(formula.parameters, formula.arrays, definition.special)
        self._has_learned = False
        self.serve_by(self._table.call)
        #: Set by the first call that needs shapes.
        self._plans: LaunchPlans | None = None

    @cached_property
    def _array_engine(self) -> "ArrayEngine":
        names = list(self.definition.formula.signature.parameters)
        self._plans = LaunchPlans(names, self.definition.traits.arrays)
        self.any_shape = AnyShape(self.emit_alone) if self.definition.builtin else None
        return array_engine(self, self.definition)

    def note(self, executor: Executor, args: Args, kwargs: Kwargs) -> None:
        if self._plans and (not self._has_learned or self.needs_shapes(args, _own(kwargs))):
            self._plans.note(self.bind_at, executor, args, kwargs)
        if self._plans and self.layout in (None, Layout.plain):
            serve = self._serve_either if self._has_learned else self._plans.replay
            if serve != self._warm:
                self.serve_by(serve)

    def _serve_either(self, *call: Any) -> Any:
        """The warm path of a formula that is elementwise with only some of its options."""
        assert self._plans is not None
        result = self._table.call(*call)
        return self._plans.replay(*call) if result is NotImplemented else result

    def needs_shapes(self, args: Sequence[Any], kwargs: Kwargs) -> bool:
        try:
            self.trace_of(args, kwargs)
        except NeedsShapes:
            return True
        return False

    @property
    def has_structures(self) -> bool:
        return any(any(each) for each in self.definition.formula.structures.values())

    def restructured(self, result: Any, args: Args, kwargs: Kwargs) -> Any:
        if type(result) is not tuple:
            return result
        structures = self.definition.formula.structures.get(len(result), {None})
        structure = next(iter(structures))
        if len(structures) > 1:
            values = self._matched(args, _own(kwargs))
            try:
                structure = self._plan(values)[1].structure
            except NeedsShapes:
                structure = self._array_engine.trace(self._kinds(values), values)[0].structure
        return result if structure is None else structure.filled(iter(result))

    def shaped_trace_of(self, args: Sequence[Any], kwargs: Kwargs) -> ArrayTrace:
        values = self._matched(args, kwargs)
        return self._array_engine.trace_in_ints(self._kinds(values), values)

    def symbolic_trace_of(self, args: Sequence[Any], kwargs: Kwargs) -> ArrayTrace:
        values = self._matched(args, kwargs)
        return self._array_engine.trace(self._kinds(values), values)[0]

    def emit(self, site: Site, args: Args, kwargs: Kwargs, out: Any) -> Any:
        formula = self.definition.formula
        given = list(arguments.match(self.name, formula.signature, args, kwargs).values())
        if formula.mutation and out is not None:
            in_place.check_writable(site, formula.mutation, given)
        if formula.summed or not blocked.involved(given, out):
            return self._emit_arrays(site, given, out)
        names, rest = [each.name for each in formula.parameters], given[formula.arrays :]
        operands = dict(
            zip(names, map(site.laid_operand, given[: formula.arrays], names), strict=False)
        )
        physical = [getattr(each, "array", each) for each in operands.values()]
        try:
            trace = self._plan(self._read(site, physical + rest))[1]
        except NeedsShapes:
            return self._emit_arrays(site, given, out)
        dtypes = [port.dtype for port in trace.program.outputs]

        def on_arrays(inputs: list[Any], outs: Any) -> Any:
            return self._emit_arrays(site, inputs + rest, outs)

        unblocks = trace.captured or needs_real_elements(trace.program.nodes)
        results = None if unblocks else blocked.emit(site, operands, out, dtypes, on_arrays)
        if results is None:
            return on_arrays(list(operands.values()), out)
        return tuple(results) if trace.returns_tuple else results[0]

    def infer(self, args: Args, kwargs: Kwargs) -> Inferred:
        values = self._matched(args, kwargs)
        try:
            trace = self._plan(values)[1]
        except NeedsShapes:
            shaped, shapes = self._array_engine.trace(self._kinds(values), values)
            return Inferred(list(zip(shapes, shaped.dtypes, strict=True)), shaped.returns_tuple)
        shape = self._broadcast([*values, *trace.captured], trace)
        return Inferred(
            [(shape, port.dtype) for port in trace.program.outputs], trace.returns_tuple
        )

    def trace_of(self, args: Sequence[Any], kwargs: Kwargs) -> Trace:
        return self._plan(self._matched(args, kwargs))[1]

    def _matched(self, args: Sequence[Any], kwargs: Kwargs) -> list[Any]:
        given = arguments.match(self.name, self.definition.formula.signature, args, kwargs)
        return self._read(locate(args, kwargs), list(given.values()))

    def _broadcast(self, values: Sequence[Any], trace: Trace) -> Shape:
        names = [each.name for each in self.definition.formula.parameters]
        names += ["a captured array"] * len(trace.captured)
        return arguments.broadcast([(names[k], np.shape(values[k])) for k in trace.sources])

    def _emit_arrays(self, site: Site, given: list[Any], out: Any) -> Any:
        formula = self.definition.formula
        values = self._read(site, given)
        if formula.mutation:
            in_place.check_apart(formula.mutation, list(formula.signature.parameters), values)
        try:
            spec, trace = self._plan(values)
        except NeedsShapes:
            return self._array_engine.emit(site, self._kinds(values), values, out)
        if not self.definition.builtin and spec.key.dtype in FLOATS:
            numbers = [k for k in range(formula.arrays) if type(values[k]) in (int, float)]
            if numbers and not loader.is_available(spec):  # a pack has the kernel for arrays
                dtype = numpy_type(spec.key.dtype)
                for k in numbers:
                    values[k] = site.operand(np.array(fitted(values[k], dtype), dtype)[()], "")
                spec, trace = self._plan(values)
        if not self.definition.builtin:
            scalars = (np.generic, int, float)
            pairs = zip(given, values, strict=True)
            trace.check_answers([own if isinstance(own, scalars) else read for own, read in pairs])
            trace = loader.trace_for(spec)
        if formula.mutation:
            in_place.check_not_captured(formula.mutation, values, trace.captured)
        values += map(site.mirrored, trace.captured)

        shape = self._broadcast(values, trace)
        dtypes = [port.dtype for port in trace.program.outputs]
        shapes = [*[shape] * (len(dtypes) - 1), None if formula.summed else shape]
        outs = arguments.outputs(site, out, shapes, dtypes)

        # With no compiler, a built-in converts mixed inputs for its prebuilt kernel.
        is_prebuilt = self.definition.builtin and listed(dtypes[0]) in USUAL
        converts = is_prebuilt and not loader.is_available(spec)
        count = len(formula.parameters)
        check = partial(_check, trace) if trace.checks else None
        if check:
            site.steps.append(partial(launcher.as_in_numpy, check, values[:count]))
            if len(site.steps) == 1 and not site.plans:  # else the inputs may not be filled yet
                site.steps[-1]()
        staged = self._stage(site, values, outs, dtypes[0] if converts else None)
        if converts:
            spec, trace = self.definition.plan(self._kinds(staged[:count]), self.place, self.isa)
        make = partial(launcher.make_launcher, self.address(spec), self.symbol(spec))
        if site.device and any(map(is_report, trace.scalars)):  # a CPU kernel returns its error
            with report_address(site) as address:
                reporting = make(reporting_to(trace, address), count, staged[count:])
                site.launch(call := launcher.bind(reporting, staged[:count], outs, site.device))
            return result_of(call)
        make = partial(make, trace, count)
        call = launcher.bind(make(staged[count:]), staged[:count], outs, site.device)
        reads_in_place = all(map(operator.is_, staged, values))
        learns = reads_in_place and not converts and native().is_plan(call)
        if learns and not (trace.captured and site.device):
            warm_check = partial(_check_warm_call, trace) if trace.questioned else check
            warm = make(trace.captured, warm_check, mutates=formula.mutation is not None)
            self._table.learn(tuple(values[:count]), warm)
            self._has_learned = True

        if formula.summed and 0 in shape and isinstance(outs[-1], np.ndarray):
            site.copy(outs[-1], outs[-1].dtype.type(0))
        site.launch(call)
        return result_of(call)

    def _read(self, site: Site, given: list[Any]) -> list[Any]:
        """A call's arguments as arrays on the site, Python numbers and options."""
        formula = self.definition.formula
        named = list(zip(given, formula.parameters, strict=True))
        arrays, scalars = named[: formula.arrays], named[formula.arrays :]
        values = [
            value if formula.takes_as_option(value, own) else site.operand(value, own.name)
            for value, own in arrays
        ]
        if not any(isinstance(value, np.ndarray) for value in values):
            has_numbers = not all(map(is_option, values))
            values = [
                value if has_numbers and is_option(value) else site.array(value, parameter.name)
                for value, (_, parameter) in zip(values, arrays, strict=True)
            ]
        return values + [arguments.as_scalar(value, parameter) for value, parameter in scalars]

    def _kinds(self, values: Sequence[Any]) -> Kinds:
        kinds = list(kinds_of(values))
        if self.definition.special and type(values[-1]) in (int, float):
            dtype = _native_order(values[0])
            keeps_dtype = promote([dtype, type(values[-1])]) == dtype
            if keeps_dtype and values[-1] in self.definition.special_for(dtype):
                kinds[-1] = Option(values[-1])
        return tuple(kinds)

    def _plan(self, values: Sequence[Any]) -> tuple[Spec, Trace]:
        """The kernel and the trace for arguments that have been read. It may raise NeedsShapes."""
        kinds = self._kinds(values)
        try:
            if self.dtype:
                self.check_dtype(self.definition.key_dtype(kinds))
            spec, trace = self.definition.plan(kinds, self.place, self.isa)
        except DTypeError:
            if self.definition.takes_indices(kinds):
                raise NeedsShapes(NOT_ELEMENTWISE) from None
            raise
        if mutation := self.definition.formula.mutation:
            shapes = [np.shape(each) for each in (*values, *trace.captured)]
            if not mutation.fills(shapes):
                raise NeedsShapes("a mutated array is smaller than another array")
        return spec, trace

    def _stage(self, site: Site, values: list[Any], outs: list[Any], dtype: Any) -> list[Any]:
        """The inputs, with a copy for each that cannot be read in place."""
        written = [(out, out is outs[-1] and self.definition.formula.summed) for out in outs]

        def staged(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value.astype(dtype) if dtype and isinstance(value, np.generic) else value
            wanted = _native_order(value) if dtype is None else dtype
            if value.dtype != wanted or any(
                arguments.overlap(value, out)
                and (summed or not arguments.same_elements(value, out))
                for out, summed in written
                if isinstance(out, np.ndarray)
            ):
                return site.copy_of(value, wanted, like=value)
            return value

        return list(map(staged, values))


@forks.postponed()
def array_engine(
    runner: Runner, definition: FormulaDefinition, tags: tuple[str, ...] | None = None
) -> "ArrayEngine":
    """Make an ArrayEngine. The scheduler is imported late, to keep `import registry` quick."""
    from registry.dispatch.array_engine import ArrayEngine

    return ArrayEngine(runner, definition, tags)


def kinds_of(values: Sequence[Any]) -> Kinds:
    """What a trace depends on, for arguments that have been read."""
    return tuple(
        [
            _native_order(value)
            if isinstance(value, np.ndarray | np.generic)
            else Option(value)
            if is_option(value)
            else type(value)
            for value in values
        ]
    )


def _own(kwargs: Kwargs) -> Kwargs:
    return {name: each for name, each in kwargs.items() if name not in ("out", "stream")}


def _native_order(array: Any) -> Any:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder()


def _check_warm_call(trace: Trace, values: Sequence[Any]) -> None:
    """Run a trace's checks, and refuse a NumPy scalar, which C does not tell from an array."""
    trace.check_answers(values)
    _check(trace, values)


def _check(trace: Trace, values: Sequence[Any]) -> None:
    readable = transfer.readable(values)
    for check in trace.checks:
        check(readable)
