"""A function of scalars as a formula, which is what `registry.vectorize` makes an op of."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.core.dtypes import NumPyType, is_float, promote
from registry.core.errors import SignatureError
from registry.formula.expression import needs_real_elements
from registry.formula.recorder.numbers import Scalar
from registry.formula.recorder.numbers import kind_of as kind_of_operand
from registry.formula.recorder.origins import origin_of
from registry.formula.recorder.primitives import broadcast
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.reports import reporting
from registry.formula.recorder.values import Value
from registry.formula.scalar.arithmetic import common_dtype
from registry.formula.scalar.calls import refuse_if_decorated
from registry.formula.scalar.interpreter import Interpreter
from registry.formula.scalar.lanes import (
    INT32,
    DeadEnd,
    Lanes,
    Location,
    Varying,
    bounds_of,
    family_of,
    is_number,
    is_within,
    kind_of,
    range_of,
)
from registry.formula.scalar.masks import ALL
from registry.formula.scalar.merging import Cases, cases_of, merge_numbers
from registry.formula.tracing.tracer_state import is_tracer, operand_of, transcript_of


class ScalarFunction:
    """Calls a function on each element of its broadcast arguments. On tracers it records that."""

    #: Its integer arrays count turns and index tables, so beside floats they are not in the key.
    takes_counts = True

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise SignatureError(f"vectorize takes a Python function, not {function!r}")
        refuse_if_decorated(function)
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return ScalarFunction, (self.function,)

    def __traced__(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        return self.function, ScalarFunction

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        tracers = [each for each in (*args, *named.values()) if is_tracer(each)]
        if not tracers:
            return self._in_python(args, named)
        transcript, origins = transcript_of(tracers[0]), list[str]()

        def rule(recording: Recording, args: Any, named: Any) -> Any:
            with recording.rounding(True), np.errstate(all="ignore"):
                made = _recorded(recording, self.function, args, named)
            origins[:] = [each.origin for each in _listed(made)]
            return made

        made = transcript.call("vectorize", rule, args, named)
        for each, origin in zip(_listed(made), origins, strict=True):
            operand_of(each).origin = origin_of("vectorize", origin)
        return made

    def _in_python(self, args: Sequence[Any], named: dict[str, Any]) -> Any:
        """The reference. Where `math` or a Python number would raise, this raises too."""
        arrays = {k: np.asarray(each) for k, each in enumerate(args) if not _is_python(each)}
        shape = np.broadcast_shapes(*(each.shape for each in arrays.values()))
        spread = {k: np.broadcast_to(each, shape) for k, each in arrays.items()}
        results = [
            self.function(
                *(spread[k][at] if k in spread else x for k, x in enumerate(args)), **named
            )
            for at in np.ndindex(shape)
        ]
        kinds = [each.dtype for each in arrays.values()]

        def stacked(numbers: Sequence[Any]) -> Any:
            return np.array(numbers, _result_dtype(numbers, kinds)).reshape(shape)

        if results and isinstance(results[0], tuple | list):
            return tuple(map(stacked, zip(*results, strict=True)))
        return stacked(results)


def _is_option(given: Any) -> bool:
    return given is None or issubclass(type(given), bool | str | type | np.dtype)


def _is_python(given: Any) -> bool:
    return _is_option(given) or type(given) in (int, float, complex)


def _listed(made: Any) -> tuple[Any, ...]:
    return made if type(made) is tuple else (made,)


def unwrapped(function: Any) -> Any:
    """The user's function inside an op."""
    while hasattr(type(function), "__traced__") and (traced := function.__traced__()):
        function = traced[0]
    return function


def _recorded(recording: Recording, function: Any, args: Sequence[Any], named: Any) -> Any:
    lanes = Lanes(recording)
    if code := getattr(inspect.unwrap(function), "__code__", None):
        lanes.location = Location(code.co_name, code.co_filename, code.co_firstlineno)
    arrays = [
        each if _is_option(each) else lanes.transcript.record("argument", Recording.operand, each)
        for each in args
    ]

    def as_number(given: Any) -> Any:
        if isinstance(given, Scalar):
            return lanes.from_host(given)
        if isinstance(given, Value):
            return lanes.varying(
                lanes.transcript.record("element", lambda _, x: x.rounded(), given)
            )
        return given

    named = {name: as_number(each) for name, each in named.items()}
    try:
        returned = Interpreter(lanes, unwrapped).call(function, list(map(as_number, arrays)), named)
        lanes.fail(
            _none_in(lanes, returned), TypeError, "the function ends without returning a value"
        )
    except DeadEnd:
        lanes.refuse("the function returns no value on any path; return a number or a tuple")
    cases = list(cases_of(lanes, returned, lanes.path))
    many = isinstance(cases[0][1], tuple)
    if len({len(value) if isinstance(value, tuple) else None for _, value in cases}) > 1:
        lanes.refuse("the number of results differs between paths; return as many on each")
    columns = [
        [own for mask, value in cases for own in cases_of(lanes, value[k] if many else value, mask)]
        for k in range(len(cases[0][1]) if many else 1)
    ]
    kinds = [kind_of_operand(each) for each in arrays if not _is_option(each)]
    results = _checked(lanes, [_result(lanes, each, kinds) for each in columns])
    if recording.given is not None:
        if needs_real_elements(recording.needed_for([each.index for each in results])[0]):
            lanes.refuse("a function that loops or raises cannot be used in an array formula")
        shape = np.broadcast_shapes(*(each.shape for each in arrays if isinstance(each, Value)))
        results = [broadcast(each, shape) for each in results]
    return tuple(results) if many else results[0]


def _none_in(lanes: Lanes, returned: Any) -> Any:
    cases = cases_of(lanes, returned, lanes.path)
    return lanes.masks.union(*(mask for mask, value in cases if value is None))


def _result_dtype(numbers: Sequence[Any], arguments: Sequence[Any]) -> NumPyType:
    """The dtype that holds some results. Python's floats alone take on the arguments' precision."""
    kinds = list({repr(kind_of(each)): kind_of(each) for each in numbers}.values())
    dtype: NumPyType = common_dtype(kinds or arguments)
    inexact = [each for each in kinds if family_of(each) in "fc"]
    if inexact and all(isinstance(each, type) for each in inexact):
        given = promote(arguments)
        return common_dtype([*kinds, given]) if is_float(given) or given.kind == "c" else dtype
    if family_of(dtype) == "i":
        ints = [bounds_of(each) for each in numbers if kind_of(each) is int]
        if not all(is_within(each, range_of(dtype)) for each in ints):
            return dtype if dtype == np.uint64 else np.dtype(int)
    return dtype


def _result(lanes: Lanes, cases: Cases, arguments: Sequence[Any]) -> Value:
    for _, value in cases:
        if not is_number(value):
            what = "a sequence" if isinstance(value, tuple | np.ndarray) else repr(value)
            lanes.refuse(f"the function returns {what}; return a number, or a flat tuple of them")
    dtype = _result_dtype([value for _, value in cases], arguments)
    holds = range_of(dtype) if family_of(dtype) == "i" else (-(2**53), 2**53)
    for mask, value in cases:
        if family_of(kind_of(value)) == "i" and not is_within(bounds_of(value), holds):
            message = f"an integer result does not fit in {dtype}, which the other results need"
            if not isinstance(value, Varying):
                if family_of(dtype) == "i" or float(value) != value:
                    lanes.refuse(f"{message}; return one type on every path")
                continue
            outside = lanes.numpy(lambda n: (n < holds[0]) | (n > holds[1]), value.value)
            lanes.fail(lanes.masks.both(mask, lanes.where(outside)), OverflowError, message)
    return lanes.cast(merge_numbers(lanes, cases, dtype), dtype)


def _reporting(recording: Recording, result: Value, code: Value) -> Value:
    if family_of(result.dtype) != "c":
        return reporting(recording, result, code)
    real, imaginary = result.parts()
    return reporting(recording, real, code).joined(imaginary)


def _checked(lanes: Lanes, results: list[Value]) -> list[Value]:
    """The results, each of which now makes the kernel report any error when it is computed."""
    if not lanes.failed:
        return results
    failed = lanes.masks.without(ALL, lanes.path)
    code = lanes.cast(merge_numbers(lanes, lanes.failed, INT32), INT32)
    code = lanes.select(failed, code, lanes.cast(0, INT32))
    return [lanes.transcript.record("checked", _reporting, each, code) for each in results]
