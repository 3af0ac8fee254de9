"""One run of a user's function: the NumPy calls that it makes, as they were written.

Each result gets its origin here, which is how a pack knows a kernel whatever the rules record.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from registry.core.dtypes import is_float, is_half
from registry.core.errors import TraceError
from registry.formula.functions import as_value, fixed
from registry.formula.operands import NeedsShapes, Operand, Recording, Value, origin_of
from registry.formula.tracers import Tracer, operand_of, tracer_for, transcript_of

#: Functions with float results that can jump when an operand moves by one rounding.
_STEPS = """
    floor ceil trunc rint fix round around sign heaviside copysign modf nan_to_num
    floor_divide remainder fmod divmod registry.ops.floor_divide
""".split()


class _Call(NamedTuple):
    name: str
    #: Takes the Recording, and then the arguments.
    rule: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value]

    @property
    def operands(self) -> list[Value]:
        return list(_values_in((self.args, self.kwargs)))

    @property
    def decides(self) -> bool:
        """Whether it compares, or takes a step."""
        if self.name == "where" and any(is_float(each.dtype) for each in _values_in(self.args[0])):
            return True
        steps = self.name.removesuffix(" in place") in _STEPS
        return steps or not all(is_float(each.dtype) for each in self.results)


def _mapped(function: Callable[[Any], Any], given: Any) -> Any:
    """The function is tried on a list first, and on its items if it leaves the list alone."""
    if (made := function(given)) is not given:
        return made
    if type(given) is dict:
        return {name: _mapped(function, each) for name, each in given.items()}
    if type(given) is slice:
        return slice(*_mapped(function, (given.start, given.stop, given.step)))
    if type(given) in (tuple, list):
        items = [_mapped(function, each) for each in given]
        if any(new is not old for new, old in zip(items, given, strict=True)):
            return type(given)(items)
    return given


def _values_in(given: Any) -> Iterator[Value]:
    if type(given) in (tuple, list, dict):
        for each in given.values() if type(given) is dict else given:
            yield from _values_in(each)
    elif type(given) is Value:
        yield given


class Transcript:
    """`asks_types` says whether the function's code has any way to ask for a value's type."""

    def __init__(self, recording: Recording, asks_types: bool) -> None:
        self.recording, self._asks_types = recording, asks_types
        self._calls: list[_Call] = []
        self._refusal: TraceError | None = None

    def run(self, function: Callable[[list[Any]], Any], parameters: Sequence[Any]) -> Any:
        """What the function returns for these operands and options, as Values."""
        try:
            returned = function([self._traced(each) for each in parameters])
        except Exception as error:
            if isinstance(self._refusal, NeedsShapes) and error is not self._refusal:
                raise self._refusal from None  # a library has turned it into another error
            raise
        if self._refusal and self.recording.corrects("asking for an argument's type"):
            raise self._refusal  # the function caught it, and went another way than on arrays
        if returned is None:
            return None
        many = issubclass(type(returned), tuple | list)
        results = [
            self.call("result", as_value, each) for each in (returned if many else [returned])
        ]
        values = self._rounded_where_needed(parameters, list(map(operand_of, results)))
        return tuple(values) if many else values[0]

    def call(self, name: str, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Apply a rule to the operands behind some tracers, and give tracers for its results."""
        return _mapped(self._traced, self.record(name, rule, *args, **kwargs))

    def record(self, name: str, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `call`, but it gives the operands themselves."""
        recording, earlier = self.recording, len(self.recording.captures)
        args, kwargs = _mapped(self._untraced, (args, kwargs))
        try:
            made = rule(recording, *args, **kwargs)
        except TraceError as error:
            raise self.noted(error) from None
        if captures := {id(given): value for given, value in recording.captures[earlier:]}:
            args, kwargs = _mapped(lambda each: captures.get(id(each), each), (args, kwargs))
        # Values are copied, since a rule may return one of its operands.
        made = _mapped(lambda each: each.copy() if type(each) is Value else each, made)
        if results := list(_values_in(made)):
            recording.rules.add(name.removesuffix(" in place"))
            for position, each in enumerate(results if recording.given is None else ()):
                each.origin = origin_of(name, args, kwargs, position)
            self._calls.append(_Call(name, rule, args, kwargs, results))
        return made

    def known(self, given: Any) -> Any:
        """An argument with the present value of each run-time number in it."""
        return self.record("known", lambda _, own: fixed(own), given)

    def noted(self, refusal: TraceError) -> TraceError:
        self._refusal = self._refusal or refusal
        return refusal

    def note_question(self, operand: Operand) -> bool:
        """Note that the function asks what an operand is. False if the tracer is to own up."""
        if not self._asks_types:  # NumPy asks too, as it chooses who takes a call
            return True
        if isinstance(operand, Value):
            self.recording.questioned.add(operand.index)
        return self.recording.corrects("asking for an argument's type")

    def _traced(self, given: Any) -> Any:
        return tracer_for(self, given) if issubclass(type(given), Operand) else given

    def _untraced(self, given: Any) -> Any:
        if not issubclass(type(given), Tracer):
            return given
        if transcript_of(given) is not self:
            raise TraceError("the formula uses a value that was left over from another trace")
        return operand_of(given)

    def _rounded_where_needed(self, parameters: Sequence[Any], results: list[Value]) -> list[Value]:
        """Make the calls again, rounding the halves that lead to a comparison or a step.

        Elsewhere a half keeps its float32 precision. There, that could change the answer wholly.
        """
        rounded: dict[int, Value] = {}
        exact_calls = set()
        for position, call in reversed(list(enumerate(self._calls))):
            if call.decides or any(id(each) in rounded for each in call.results):
                rounded.update((id(each), each) for each in call.operands)
                exact_calls.add(position)
        if self.recording.released or not any(is_half(each.dtype) for each in rounded.values()):
            return results
        again: dict[int, Value] = {}

        def remember(old: Value, new: Value) -> None:
            again[id(old)] = (new.rounded() if id(old) in rounded else new).copy()
            again[id(old)].origin = old.origin

        for each in _values_in(list(parameters)):
            remember(each, each)
        for position, call in enumerate(self._calls):
            args, kwargs = _mapped(lambda each: again.get(id(each), each), (call.args, call.kwargs))
            with self.recording.rounding(position in exact_calls):
                made = call.rule(self.recording, *args, **kwargs)
            for old, new in zip(call.results, _values_in(made), strict=True):
                remember(old, new)
        return [again[id(each)] for each in results]
