"""A Python function as a formula: its parameters, and tracing it into an expression."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from registry.core import forks
from registry.core.dtypes import NAMES, Kind, NumPyType, Shape, code_of, computed_as, numpy_type
from registry.core.errors import (
    RegistryError,
    SignatureError,
    TraceError,
)
from registry.formula import signatures
from registry.formula.expression import MAX_OPERANDS, MAX_SCALARS, Port, Program, identifier
from registry.formula.mutation import Mutation
from registry.formula.outer.closure import Closure
from registry.formula.outer.outer_values import package_of
from registry.formula.recorder.array_trace import ArrayTrace, computes_a_table
from registry.formula.recorder.numbers import Scalar
from registry.formula.recorder.operands import NeedsShapes, Operand
from registry.formula.recorder.origins import origin_of
from registry.formula.recorder.recording import Generality, Recording
from registry.formula.recorder.trace import Trace
from registry.formula.recorder.values import Value
from registry.formula.rules.functions import as_value
from registry.formula.tracing import interception
from registry.formula.tracing.refusals import for_calls, located
from registry.formula.tracing.transcript import Transcript


class Option(NamedTuple):
    """A keyword's value that is fixed while tracing: a bool, None, a string or a dtype."""

    value: Any


#: What a trace depends on, for each parameter.
Kinds: TypeAlias = tuple[Kind | Option, ...]

#: Past this many traces for one set of types and ranks, or this many sets, the oldest is dropped.
_MOST_TRACES = 256


class _TooGeneral(Exception):
    """A trace that leaves less as symbols would be better."""


def is_option(value: object) -> bool:
    return value is None or isinstance(value, bool | str | type | np.dtype)


def _key_of(kinds: Kinds) -> object:
    """A dict key for some kinds, whose dtypes would compare equal to strings and types."""
    return tuple([k.type if isinstance(k, np.dtype) else repr(k) for k in kinds])


class Formula:
    """A NumPy function with its parameters, and the traces that have been made of it.

    The first `arrays` parameters are arrays; by default, all that can be given by position. A
    user's function has a `closure`, and is called on tracers. A built-in is called on Values.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: int | None = None,
        summed: bool = False,
        closure: Closure | None = None,
        mutation: Mutation | None = None,
    ) -> None:
        self.function, self.summed, self.closure = function, summed, closure
        self.mutation = mutation
        #: The function's own parameters, and those that kernels are made for.
        self.declared = signatures.declared_by(function)
        self.signature = signatures.served(self.declared)
        self.parameters = list(self.signature.parameters.values())
        self.positional = sum(each.kind != each.KEYWORD_ONLY for each in self.parameters)
        self.arrays = self.positional if arrays is None else arrays
        # An array that is passed for a keyword whose default is None goes to a flat op.
        least = int(all(each.default is not None for each in self.parameters))
        scalars = len(self.parameters) - self.arrays
        if not least <= self.arrays < MAX_OPERANDS or scalars > MAX_SCALARS:
            raise SignatureError(
                f"a formula takes 1 to {MAX_OPERANDS - 1} arrays by position "
                f"and at most {MAX_SCALARS} scalars by keyword"
            )
        #: For an array formula, in place of a trace: why its elementwise one was refused.
        self._traces: dict[object, Trace | str] = {}
        self._shaped: dict[object, list[ArrayTrace]] = {}
        #: The labelled arrays that the latest trace captured. Arguments must agree with them.
        self.labelled: dict[str, Any] = {}
        #: For each number of results: the containers that traces have returned that many in.
        self.structures: dict[int, set[Any]] = {}

    def call(self, values: Sequence[Any]) -> Any:
        """Record the function's work on a Value, Scalar, number or option for every parameter."""
        if (closure := self.closure) is None:
            return self.apply(self.function, values)
        closure.watch_contents(lambda seal: self._transcribe(_in_a_new_recording(values), seal))
        results = self._transcribe(values)
        closure.accept_additions()
        return results

    def apply(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Call a function that has this one's parameters."""
        named = [(each.name, value) for each, value in zip(self.parameters, values, strict=True)]
        function = interception.routed(function)
        return function(*values[: self.positional], **dict(named[self.positional :]))

    def as_pure(self, function: Callable[..., Any], as_views: bool = False) -> Callable[..., Any]:
        """Wrap a function to take a list of arguments, and to return any mutated arrays too."""
        run = partial(self.apply, function)
        return partial(self.mutation.run, run, as_views) if self.mutation else run

    def _transcribe(self, values: Sequence[Any], seal: Callable[[Any], Any] | None = None) -> Any:
        """Run the function on tracers. With `seal`, run a copy that has it around each array."""
        closure, function = self.closure, self.function
        assert closure is not None
        recording = next(each.recording for each in values if isinstance(each, Operand))
        transcript = Transcript(recording, closure.asks_types, package_of(function))
        recording.outer += closure.arrays
        function = closure.copied(seal) if seal else function
        if not recording.released:
            function = partial(transcript.enter, function)
        return transcript.run(self.as_pure(function, recording.given is not None), values)

    def takes_as_option(self, value: Any, parameter: inspect.Parameter) -> bool:
        """Whether an argument in the place of an array is fixed while tracing."""
        if self.closure is None:
            return value is None is parameter.default
        if type(value) is bool:  # it may be a mask
            is_flag = parameter.annotation in (bool, "bool")
            return is_flag or parameter.default is None or type(parameter.default) is bool
        return is_option(value)

    def usual_kinds(self, dtype: NumPyType, given: Mapping[str, Any]) -> Kinds:
        """Every array in `dtype` and the other parameters like their defaults, unless `given`."""
        arrays = [given.get(each.name, dtype) for each in self.parameters[: self.arrays]]
        kinds: list[Kind | Option] = []
        for each, own in zip(self.parameters, arrays, strict=False):
            if isinstance(each.default, bool | str) and self.closure is not None:
                own = given.get(each.name, each.default)
            is_fixed = own is None or type(own) is type(each.default) in (bool, str)
            kinds.append(Option(own) if is_fixed else numpy_type(own))
        for each in self.parameters[self.arrays :]:
            value = given.get(each.name, each.default)
            if value is each.empty:
                value = {int: 0, "int": 0, bool: False, "bool": False}.get(each.annotation, 0.0)
            number: Kind = int if isinstance(value, int | np.integer) else float
            number = complex if isinstance(value, complex | np.complexfloating) else number
            kinds.append(Option(value) if is_option(value) else number)
        return tuple(kinds)

    def trace(self, kinds: Kinds) -> Trace:
        """The trace of an elementwise formula. It raises NeedsShapes for an array formula."""
        found = self._elementwise(kinds)
        if isinstance(found, str):
            raise NeedsShapes(found)
        return found

    def needs_shapes(self, kinds: Kinds) -> bool:
        """Whether it is an array formula, for these argument types and options."""
        return isinstance(self._elementwise(kinds), str)

    def _elementwise(self, kinds: Kinds) -> Trace | str:
        key = _key_of(kinds)
        if key not in self._traces:
            try:
                self._traces[key] = self._record(kinds)
            except NeedsShapes as error:
                self._traces[key] = str(error)
        return self._traces[key]

    def trace_shaped(self, kinds: Kinds, given: Sequence[Any]) -> ArrayTrace:
        """Trace an array formula with int sizes. `given` has each array's shape and each number."""
        return self.trace_symbolic(kinds, given, Generality.NONE)[0]

    def trace_symbolic(
        self, kinds: Kinds, given: Sequence[Any], most: Generality = Generality.ALL
    ) -> tuple[ArrayTrace, tuple[Shape, ...]]:
        """The most general trace that serves a call, and the shapes of that call's results."""
        shapes = [each for each in given if type(each) is tuple]
        key = _key_of(kinds), most, *(map(len, shapes) if most else shapes)
        known = self._shaped.get(key, [])
        for trace in known:
            if (results := trace.results_for(given)) is not None:
                return trace, results
        trace = self._most_general(kinds, given, most)
        if most and not trace.generality:  # it has no guards on its shapes
            trace.symbols.pin_shapes(given)
        self._shaped[key] = [trace, *known[: _MOST_TRACES - 1]]
        if len(self._shaped) > _MOST_TRACES:
            self._shaped.pop(next(iter(self._shaped)), None)
        if (results := trace.results_for(given)) is None:
            raise TraceError("the formula computes other numbers each time that it is run")
        return trace, results

    def _most_general(self, kinds: Kinds, given: Sequence[Any], most: Generality) -> ArrayTrace:
        """The trace that leaves most sizes as symbols. Only a trace in ints reports an error."""
        in_ints = None
        for generality in map(Generality, range(most, Generality.NONE, -1)):
            with suppress(_TooGeneral):
                try:
                    return self._record_shaped(kinds, given, generality)
                except RegistryError:
                    in_ints = in_ints or self._record_shaped(kinds, given, Generality.NONE)
        return in_ints or self._record_shaped(kinds, given, Generality.NONE)

    @forks.postponed()
    def _record_shaped(self, kinds: Kinds, given: Sequence[Any], most: Generality) -> ArrayTrace:
        recording = Recording(self.arrays, len(kinds), given=given, generality=most)
        try:
            results, many = self._run(recording, kinds)
        finally:
            recording.is_finished = True
        if most and recording.has_raised:
            if most > Generality.RULES:  # the error that the formula caught may be a symbol's doing
                raise _TooGeneral
            recording.symbols.pin_all()
        if computes_a_table(recording):
            raise _TooGeneral
        typed = zip(kinds, given, strict=True)
        arrays = [(kind, len(shape)) for kind, shape in typed if isinstance(kind, np.dtype)]
        captured = [
            (recording.captured[k].dtype, recording.captured[k].ndim)
            for k in recording.given_arrays
        ]
        return ArrayTrace(
            tuple(recording.nodes),
            tuple(recording.shapes),
            tuple(map(_stored, results)),
            tuple(each.dtype for each in results),
            many,
            tuple(recording.captured),
            tuple(recording.scalars),
            tuple(recording.checks),
            tuple(recording.guards),
            recording.reads_sizes or recording.symbols.has_pinned,
            recording.symbols,
            most,
            origin_of("array formula", arrays, captured, results, *recording.failure_origins),
            frozenset(recording.rules | {node.op for node in recording.nodes} | {"scheduling"}),
            recording.numbers,
            recording.fixed_numbers,
            tuple(recording.given_arrays),
            self._structure(recording, results),
            tuple(flag.index for flag, _ in recording.failures),
            tuple(for_calls(failure) for _, failure in recording.failures),
        )

    @forks.postponed()
    def _record(self, kinds: Kinds, released: bool = False) -> Trace:
        recording = Recording(self.arrays, len(kinds), released)
        recording.likely = [
            each.default if type(each.default) is kind else kind(1) if type(kind) is type else None
            for each, kind in zip(self.parameters, kinds, strict=True)
        ]
        recording.keeps_shapes = any(type(each) is Option for each in kinds[: self.arrays])
        return self._finish(recording, kinds, *self._run(recording, kinds))

    def _run(self, recording: Recording, kinds: Kinds) -> tuple[list[Value], bool]:
        """The function's results, and whether it gives them in a sequence."""
        values: list[Any] = []
        for source, (each, kind) in enumerate(zip(self.parameters, kinds, strict=True)):
            if isinstance(kind, Option):
                values.append(kind.value)
            elif isinstance(kind, np.dtype):
                values.append(recording.input(source, kind))
            else:
                values.append(Scalar.parameter(recording, source, kind, each.name))
        try:
            returned = self.call(values)
            if returned is None or (isinstance(returned, tuple | list) and not returned):
                raise TraceError("the formula returns nothing; return an array or a tuple of them")
            many = isinstance(returned, tuple | list)
            results = [
                each if isinstance(each, Value) else as_value(recording, each)
                for each in (returned if many else [returned])
            ]
        except Exception as error:
            raise located(error, recording.given is not None, self.function) from error
        self.labelled = recording.labelled
        return results, many

    def _structure(self, recording: Recording, results: list[Value]) -> Any:
        """The containers of a user's results. A derivative has none, whatever its formula has."""
        structure = None if self.closure is None or self.mutation else recording.structure
        self.structures.setdefault(len(results), set()).add(structure)
        return structure

    def _finish(
        self, recording: Recording, kinds: Kinds, results: list[Value], many: bool
    ) -> Trace:
        nodes, indices = recording.needed_for(list(map(_stored, results)))
        names = [each.name for each in self.parameters] + ["captured"] * len(recording.captured)
        # An array that goes unused still shapes the result, so inputs are never dropped.
        read = sorted({node.value for node in recording.nodes if node.op == "input"})
        inputs = {
            (source, code): _port(f"in{k}_{identifier(names[source])}", numpy_type(NAMES[code]))
            for k, (source, code) in enumerate(read)
        }
        used = [(node.value, node.type) for node in nodes if node.op == "scalar"]
        scalars = {
            (index, code): Port(f"s{k}_{identifier(recording.scalars[index].label)}", code, code)
            for k, (index, code) in enumerate(used)
        }
        if len(inputs) + len(results) > MAX_OPERANDS or len(scalars) > MAX_SCALARS:
            raise TraceError(
                f"a kernel takes at most {MAX_OPERANDS} inputs and outputs and {MAX_SCALARS} "
                "scalars; split the formula into several transforms"
            )
        named = [
            node._replace(value=inputs[node.value].name)
            if node.op == "input"
            else node._replace(value=scalars[node.value, node.type].name)
            if node.op == "scalar"
            else node
            for node in nodes
        ]
        outputs = tuple(_port(f"out{k}", each.dtype) for k, each in enumerate(results))
        program = Program(
            (*inputs.values(),), (*scalars.values(),), outputs, (*named,), indices, self.summed
        )
        arrays = [kind for kind in kinds[: self.arrays] if isinstance(kind, np.dtype)]
        captured = [each.dtype for each in recording.captured]
        return Trace(
            program,
            tuple(source for source, _ in read),
            tuple(recording.captured),
            tuple(recording.scalars[index] for index, _ in used),
            tuple(recording.checks),
            many,
            questioned=tuple(recording.sources_asked_about()),
            origin=origin_of("formula", arrays, captured, results, self.summed),
            rules=frozenset(recording.rules | {node.op for node in nodes}),
            numbers=recording.numbers,
            as_released=cache(partial(self._record, kinds, released=True)),
            structure=self._structure(recording, results),
        )


def _stored(result: Value) -> int:
    """The node to store for a result. A store rounds to a half anyway."""
    rounds = result.node.op == f"as_{code_of(result.dtype)}"
    return result.node.args[0] if rounds else result.index


def _in_a_new_recording(values: Sequence[Any]) -> list[Any]:
    """Operands like these, for a run whose work is thrown away."""
    given = next(each.recording.given for each in values if isinstance(each, Operand))
    recording = Recording(0, len(values), given=given)
    recording.likely = next(k.recording.likely for k in values if isinstance(k, Operand))
    if given is not None:  # a gradient's numbers come after its douts
        recording.parameters = len(given)
    return [
        recording.input(source, each.dtype)
        if isinstance(each, Value)
        else Scalar(recording, each.host, each.kind, each.label, each.origin)
        if isinstance(each, Scalar)
        else each
        for source, each in enumerate(values)
    ]


def _port(name: str, dtype: NumPyType) -> Port:
    return Port(name, code_of(dtype), code_of(computed_as(dtype)))
