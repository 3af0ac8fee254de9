"""The runs of a user's function in one trace: the NumPy calls that it makes, as they were written.

Each result gets its origin here, which is how a pack knows a kernel whatever the rules record.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import BOOL, is_float, is_half, is_inexact
from registry.core.errors import RegistryError, TraceError
from registry.formula.expression import reachable
from registry.formula.recorder.host_calls import HostCall, is_on_host
from registry.formula.recorder.operands import NOT_ELEMENTWISE, NeedsShapes, Operand
from registry.formula.recorder.origins import origin_in
from registry.formula.recorder.primitives import reshaped
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.rules import indexing, masks
from registry.formula.rules.functions import as_value, fixed
from registry.formula.structures import LEAF, Structure, flattened, items_of, leaves_of, mapped
from registry.formula.tracing import interception, refusals, size_tracers
from registry.formula.tracing.aliases import Link
from registry.formula.tracing.branches import Outcome, Paths
from registry.formula.tracing.constants import MadeArrays
from registry.formula.tracing.tracer_state import (
    first_of,
    is_traced_array,
    is_tracer,
    operand_of,
    tracer_in,
    transcript_of,
)
from registry.formula.tracing.tracers import tracer_for

#: Functions with float results that can jump when an operand moves by one rounding.
_STEPS = """
    floor ceil trunc rint fix round around sign heaviside copysign modf nan_to_num
    nextafter spacing frexp gammasgn floor_divide remainder fmod divmod registry.ops.floor_divide
""".split()


class _Call(NamedTuple):
    """One recorded call of a rule, kept so that it can be made again with rounded halves."""

    name: str
    #: Takes the Recording, and then the arguments.
    rule: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value]
    #: The Recording's, when the call was made.
    path: Value | None

    @property
    def operands(self) -> list[Value]:
        return list(_values_in((self.args, self.kwargs)))

    @property
    def decides(self) -> bool:
        """Whether it compares, or takes a step."""
        if self.name == "where" and any(is_float(each.dtype) for each in _values_in(self.args[0])):
            return True
        steps = self.name.removesuffix(" in place") in _STEPS
        return steps or not all(is_inexact(each.dtype) for each in self.results)


def _values_in(given: Any) -> Iterator[Value]:
    return (each for each in leaves_of(given) if type(each) is Value)


class Transcript:
    """Runs a user's function on tracers, and turns each NumPy call into a rule's nodes.

    `asks_types` says whether the function's code has any way to ask for a value's type. `home` is
    the package that the function belongs to.
    """

    def __init__(self, recording: Recording, asks_types: bool, home: str) -> None:
        self.recording, self._asks_types, self._home = recording, asks_types, home
        self._calls: list[_Call] = []
        self._refusal: TraceError | None = None
        self._paths = Paths(recording, self.record)
        #: Calls a function as the formula's own code would.
        self.enter: Callable[..., Any] = partial(interception.enter, self)
        #: The functions of NumPy and SciPy whose own code is being traced.
        self.entered: list[Any] = []
        self.constants = MadeArrays()
        #: The frame that is calling the function.
        self._caller: Any = None
        #: Each error that a rule has left to the calls, or None if it has become a branch.
        self._errors: list[Exception | None] = []
        self._error_modes, self._filters = np.geterr(), warnings.filters

    def run(self, function: Callable[[list[Any]], Any], parameters: Sequence[Any]) -> Any:
        """Trace the function on these operands and options, and return its results as Values."""
        recording, failures = self.recording, len(self.recording.failures)
        try:
            results, structure = self._explored(partial(self._run_once, function, parameters))
        except Exception as error:
            is_unsure = recording.given is None and recording.keeps_shapes
            if is_unsure and not isinstance(error, RegistryError):  # it may be our assumption's
                raise NeedsShapes(NOT_ELEMENTWISE) from None
            raise
        if not results:
            return None
        recording.check_unchanged()
        self._check_unused_lookups(results)
        is_tuple = structure == Structure(tuple, (), (LEAF,) * len(results))
        recording.structure = None if structure is LEAF or is_tuple else structure
        if recording.keeps_shapes or (recording.structure and structure.kind is not list):
            whole = frozenset[int]().union(*(k.spans for k in _values_in([*parameters, *results])))
            recording.require_same_shapes(whole, *(each.spans for each in results))
        values = self._rounded_where_needed(parameters, results, failures)
        # Each run that passes a check has added it again.
        distinct = {(k[0].index, type(k[1]), str(k[1])): k for k in recording.failures}
        recording.failures[:] = distinct.values()
        return values[0] if structure is LEAF else tuple(values)

    def _check_unused_lookups(self, results: list[Value]) -> None:
        """NumPy checks an index even if nothing comes of the lookup, which no kernel would make."""
        nodes = self.recording.nodes
        made = [each for call in self._calls for each in call.results if each.node.op == "view"]
        if lookups := {each.index: each for each in made if each.node.value.lookups}:
            stored = *results, *(flag for flag, _ in self.recording.failures)
            used = reachable(nodes, (each.index for each in stored))
            for index in lookups.keys() - used:
                self.record("raise", indexing.check_bounds, lookups[index])

    def _explored(self, run: Callable[[], Outcome]) -> Outcome:
        """The outcome of all the runs, once each array that they write to is traced."""
        recording, calls = self.recording, len(self._calls)
        failures, origins = len(recording.failures), len(recording.failure_origins)
        while True:
            written = len(self.constants.written)
            try:
                outcome = self._paths.explore(run)
                if len(self.constants.written) == written:
                    return outcome
            except Exception:
                if len(self.constants.written) == written:
                    raise
            del recording.failures[failures:], recording.failure_origins[origins:]
            del self._calls[calls:], self._errors[:]

    def _run_once(self, function: Callable[[list[Any]], Any], parameters: Sequence[Any]) -> Outcome:
        self._refusal, self._caller = None, inspect.currentframe()
        try:
            returned = function([self.traced(each) for each in parameters])
        except Exception as error:
            # A library may have turned a refusal into another error.
            is_turned = isinstance(self._refusal, NeedsShapes) or not isinstance(error, TraceError)
            if self._refusal and is_turned and error is not self._refusal:
                raise self._refusal from None
            raise
        finally:
            self._caller = None
        if self._refusal and self.recording.corrects("asking for an argument's type"):
            raise self._refusal  # the function caught it, and went another way than on arrays
        leaves: list[Any] = []
        structure = flattened(returned, _is_result, leaves)
        if any(is_traced_array(each) and first_of(each).picked for each in leaves):
            raise TraceError(f"a result x[mask] {masks.DEPENDS_ON_THE_DATA}")
        return Outcome([self.record("result", as_value, each) for each in leaves], structure)

    def call(self, name: str, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Apply a rule to the operands behind some tracers, and give tracers for its results."""
        return mapped(self.traced, self.record(name, rule, *args, **kwargs))

    def call_as(self, function: Any, name: str, rule: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Apply `function`'s rule, and give tracers. The host can redo one that reads no array."""
        return mapped(self.traced, self.recorder(name, rule, function)(*args, **kwargs))

    def recorder(self, name: str, rule: Any, function: Any) -> Callable[..., Any]:
        """A function that records a rule, and keeps the call of `function` if it reads no array."""

        def record(*args: Any, **kwargs: Any) -> Any:
            made = self.record(name, rule, *args, **kwargs)
            given = self.untraced((args, kwargs))
            if type(made) is Value and is_on_host(given):
                made.host = HostCall(function, *given)
            return made

        return record

    def record(self, name: str, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Apply a rule to the operands behind some tracers, and give its Values an origin."""
        recording, earlier = self.recording, len(self.recording.captures)
        failures = len(recording.failures)
        args, kwargs = self.untraced((args, kwargs))
        has_picked = any(each.picked for each in _values_in((args, kwargs)))
        rule = partial(masks.applied, name, rule) if has_picked else partial(_applied, rule)
        try:
            made = rule(recording, args, kwargs)
            if len(recording.failures) == failures and self._may_catch_lookup(made, args):
                self.record("raise", indexing.check_bounds, made)  # which branches
                made = rule(recording, args, kwargs)
        except TraceError as error:
            raise self.noted(error) from None
        except Exception:
            recording.has_raised = True
            raise
        if captures := {id(given): value for given, value in recording.captures[earlier:]}:
            args, kwargs = mapped(partial(self._as_captured, captures), (args, kwargs))
        if results := list(_values_in(made)):
            recording.rules.add(name.removesuffix(" in place"))
            for position, each in enumerate(results):
                each.origin = origin_in(recording, name, args, kwargs, position)
                each.spans = each.spans.union(*(k.spans for k in _values_in((args, kwargs))))
            self._calls.append(_Call(name, rule, args, kwargs, results, recording.path))
        if added := recording.failures[failures:]:
            recording.failure_origins += [each.origin for each in results]
            self._note_failures(added)
        return made

    def _may_catch_lookup(self, made: Any, args: Any) -> bool:
        """Whether a rule has made a new lookup, whose IndexError the function may catch."""
        if type(made) is not Value or made.node.op != "view" or not made.node.value.lookups:
            return False
        is_new = not made.picked and all(each.index != made.index for each in _values_in(args))
        return bool(is_new and self._caller and refusals.may_be_caught(self._caller))

    def _note_failures(self, added: list[tuple[Value, Exception]]) -> None:
        """Errors that a rule leaves to each call. One that the function may catch is a branch."""
        caller, errors = self._caller, [error for _, error in added]
        if caller and not isinstance(errors[0], Warning) and refusals.may_be_caught(caller):
            del self.recording.failures[-len(added) :]
            self._errors += [None] * len(added)
            for flag, error in added:
                if self.decide(self.traced(flag)):
                    raise error
            return
        self._errors += errors
        for error in errors if caller else ():
            if not isinstance(error, Warning):
                error.args = (f"{error}{refusals.present_lines(caller)}",)

    def check_error_modes(self) -> None:
        """Refuse arithmetic whose overflow or NaN the function has asked NumPy to act on."""
        modes = np.geterr()
        acts = modes != self._error_modes and not {"raise", "call"}.isdisjoint(modes.values())
        if warnings.filters is not self._filters and "warn" in modes.values():  # `catch_warnings`
            added = [each for each in warnings.filters if each not in self._filters]
            acts |= any(k[0] == "error" and issubclass(RuntimeWarning, k[2]) for k in added)
        if acts:
            raise self.noted(
                TraceError(
                    "arithmetic under np.errstate(...='raise'), or with warnings as errors, cannot "
                    "be traced, since kernels report no floating-point errors; test the result "
                    "with np.isfinite"
                )
            )

    def _as_captured(self, captures: dict[int, Value], given: Any) -> Any:
        """The input that an argument has become, if it has."""
        if (made := captures.get(id(given))) is None:
            return given
        self.recording.given_arrays[made.node.value[0] - self.recording.parameters] = None
        return made

    def as_array(self, given: Any) -> Any:
        """A tracer for what `np.asarray` gives."""
        if is_traced_array(given) and not first_of(given).weak:
            return given
        self.recording.keeps_shapes = True
        return self.call_as(np.asarray, "asarray", as_value, given)

    def unmarked(self, picked: Value) -> Value:
        """A new Value with all the elements of one that may be picked."""
        made = picked.copy()
        made.origin = picked.origin
        copy = partial(_applied, as_value)
        self._calls.append(_Call("copy", copy, (picked,), {}, [made], self.recording.path))
        return made

    def known(self, given: Any, keeps_sizes: bool = False) -> Any:
        """An argument with the present value of each run-time number in it, or else its Size."""
        try:
            return fixed(self.untraced(given), keeps_sizes)
        except TraceError as error:
            raise self.noted(error) from None

    def is_on_host(self, given: Any) -> bool:
        """Whether the host can find the value of every tracer in some arguments."""
        return is_on_host(self.untraced(given))

    def untraced(self, given: Any) -> Any:
        """Some arguments, with its operand in the place of each tracer."""
        return mapped(self._untraced, given)

    def is_at_home(self, module: str | None) -> bool:
        return (module or "").partition(".")[0] == self._home

    def decide(self, tracer: Any) -> bool:
        """The way that this run goes where Python tests an array of one element."""
        condition = self.record("truth", lambda _, x: reshaped(x.converted(BOOL), ()), tracer)
        try:
            return self._paths.decide(condition, refusals.present_lines(self._caller))
        except TraceError as error:
            raise self.noted(error) from None

    def fail_if(self, condition: Any, error: Exception) -> None:
        """Have each call raise an error, or give a warning, if a condition holds anywhere."""
        if condition is not False:
            self.record("raise", lambda own, where: own.fail_if(where, error), condition)

    def noted(self, refusal: TraceError) -> TraceError:
        """Keep a refusal, which then ends the trace even if the function catches it."""
        self._refusal = self._refusal or refusal
        return refusal

    def reworded(self, refusal: TraceError) -> TraceError:
        """Note a refusal in the place of the one that caused it."""
        self._refusal = refusal
        return refusal

    def note_question(self, operand: Operand) -> bool:
        """Note that the function asks what an operand is. False if the tracer is to own up."""
        if not self._asks_types:  # NumPy asks too, as it chooses who takes a call
            return True
        if isinstance(operand, Value) and operand.spans:
            self.recording.questioned.add(operand.index)
        return self.recording.corrects("asking for an argument's type")

    def traced(self, given: Any, link: Link | None = None) -> Any:
        """A tracer for an operand. Anything else is returned as it is."""
        return tracer_for(self, given, link) if issubclass(type(given), Operand) else given

    def _untraced(self, given: Any) -> Any:
        if not is_tracer(given):
            return size_tracers.unwrapped(given)
        if transcript_of(given) is not self:
            raise TraceError("the formula uses a value that was left over from another trace")
        return operand_of(given)

    def _rounded_where_needed(
        self, parameters: Sequence[Any], results: list[Value], failures: int
    ) -> list[Value]:
        """Make the calls again, rounding the halves that lead to a comparison or a step.

        Elsewhere a half keeps its float32 precision. There, that could change the answer wholly.
        """
        recording, exact_calls = self.recording, set()
        rounded: dict[int, Value] = {}
        for position, call in reversed(list(enumerate(self._calls))):
            if call.decides or any(id(each) in rounded for each in call.results):
                rounded.update((id(each), each) for each in call.operands)
                exact_calls.add(position)
        if recording.released or not any(is_half(each.dtype) for each in rounded.values()):
            return results
        again: dict[int, Value] = {}

        def renewed(given: Any) -> Any:
            return again.get(id(given), given)

        def remember(old: Value, new: Value) -> None:
            again[id(old)] = made = (new.rounded() if id(old) in rounded else new).copy()
            made.origin, made.weak, made.host = old.origin, old.weak, old.host
            made.picked = renewed(old.picked)

        for each in _values_in(list(parameters)):
            remember(each, each)
        del recording.failures[failures:]
        before = recording.path
        for position, call in enumerate(self._calls):
            recording.path = renewed(call.path)
            with recording.rounding(position in exact_calls):
                made = call.rule(recording, *mapped(renewed, (call.args, call.kwargs)))
            for old, new in zip(call.results, _values_in(made), strict=True):
                remember(old, new)
        recording.path = before
        remade = zip(recording.failures[failures:], self._errors, strict=True)
        recording.failures[failures:] = [(flag, error) for (flag, _), error in remade if error]
        return [again[id(each)] for each in results]


def _applied(rule: Callable[..., Any], recording: Recording, args: Any, kwargs: Any) -> Any:
    """A rule's results. Values are copied, since it may return one of its operands."""
    made = rule(recording, *args, **kwargs)
    return mapped(lambda each: each.copy() if type(each) is Value else each, made)


def _is_result(given: Any) -> bool:
    """Whether a part of what a formula returns is an array or a number."""
    if is_tracer(given):
        return True
    if given is None or isinstance(given, str | np.dtype | type):
        return False
    if items_of(given) is None and tracer_in(getattr(given, "__dict__", None)) is not None:
        raise TraceError(
            f"the formula returns a {type(given).__name__}, which cannot be traced; "
            "return arrays, or tuples, lists, dicts or dataclasses of them"
        )
    return items_of(given) is None
