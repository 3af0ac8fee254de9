"""What a formula calls in the place of the functions that NumPy would not hand to a tracer.

Each takes the Transcript, the real function and its arguments. It may return NotImplemented, to
have the real function called after all.
"""

import enum
import math
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy._core._multiarray_umath import _array_converter  # type: ignore[import-not-found]

from registry.core.dtypes import code_of
from registry.formula.recorder.host_calls import called_on_host
from registry.formula.recorder.primitives import broadcast, positions
from registry.formula.recorder.recording import Generality, Recording
from registry.formula.rules import softmax
from registry.formula.rules.functions import as_value, sized
from registry.formula.shapes.index_maps import as_shape
from registry.formula.tracing import (
    filters,  # noqa: F401 (importing these registers their rules)
    numpy_calls,
    ordering,  # noqa: F401
    splines,  # noqa: F401
    subscripts,
)
from registry.formula.tracing.attributes import Unasked
from registry.formula.tracing.composed import COMPOSED
from registry.formula.tracing.conversions import as_number
from registry.formula.tracing.size_tracers import is_whole_size, plain
from registry.formula.tracing.tracer_state import (
    first_of,
    has_shapes,
    is_traced_array,
    is_tracer,
    need_shapes,
    refuse,
    tracer_in,
    transcript_of,
    variable_of,
)

if TYPE_CHECKING:
    from registry.formula.tracing.transcript import Transcript

StandIn = Callable[..., Any]
#: By the `id` of the real function: for calls with a tracer among the arguments, and for any call.
_GIVEN_TRACERS: dict[int, StandIn] = {}
_ALWAYS: dict[int, StandIn] = {}
#: The functions of `math` whose ufunc has another name.
_UFUNCS = {f"a{k}": f"arc{k}" for k in "sin cos tan tan2 sinh cosh tanh".split()} | {"pow": "power"}


def find(function: Any, has_tracer: bool) -> StandIn | None:
    """The stand-in for a function, or None to call the function itself."""
    if (found := _ALWAYS.get(id(function))) or not has_tracer:
        return found
    if found := _GIVEN_TRACERS.get(id(function)):
        return found
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
    if composed := COMPOSED.get(name) or (
        type(function) is FunctionType and COMPOSED.get(function)
    ):
        return lambda transcript, _, *args, **named: transcript.enter(composed, *args, **named)
    if isinstance(function, type):
        return _converted if issubclass(function, np.number | np.bool_) else None
    name = getattr(function, "__name__", "")
    if getattr(function, "__self__", None) is math:
        return _of_math
    is_special = function is getattr(sys.modules.get("scipy.special"), name, None)
    return _of_scipy if is_special and name in softmax.SCIPY else None


def _stands_for(*functions: Any, always: bool = False) -> Callable[[StandIn], StandIn]:
    def register(own: StandIn) -> StandIn:
        (_ALWAYS if always else _GIVEN_TRACERS).update(dict.fromkeys(map(id, functions), own))
        return own

    return register


def _of_scipy(transcript: "Transcript", function: Any, *args: Any, **named: Any) -> Any:
    return transcript.call(function.__name__, softmax.SCIPY[function.__name__], *args, **named)


@_stands_for(np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray, np.array)
def _array(
    transcript: "Transcript",
    function: Any,
    *args: Any,
    copy: Any = NotImplemented,
    ndmin: int = 0,
    **named: Any,
) -> Any:
    given: Any = args[0] if args else named.get("a", named.get("object"))
    dtype = args[1] if args[1:] else named.get("dtype")
    if tracer_in(given) is None:  # as in `np.asarray(table, like=x)`
        return function(given, dtype)
    made, transcript.recording.keeps_shapes = transcript.as_array(given), True
    copy = copy.value == 1 if isinstance(copy, enum.Enum) else copy  # NumPy's own modes
    copies = function is np.array if copy is NotImplemented else bool(copy)
    if dtype is not None and np.dtype(dtype) != made.dtype:
        made = made.astype(dtype)
    elif copies and made is given:
        made = made.copy()
    variable_of(made).is_array = True
    if function in (np.ascontiguousarray, np.asfortranarray):
        return np.atleast_1d(made)
    return made[(None,) * (ndmin - made.ndim) + (...,)] if ndmin else made


def _converted(transcript: "Transcript", kind: Any, given: Any) -> Any:
    """`np.float32(x)` and the like."""
    made = transcript.as_array(given)
    if made.dtype != kind or made is not given:
        return made.astype(kind)
    return made


@_stands_for(np.zeros, np.empty, np.ones, np.full, always=True)
def _constructed(transcript: "Transcript", function: Any, *args: Any, **named: Any) -> Any:
    """An array that the formula may fill with traced values."""
    names = ["shape", *["fill_value"] * (function is np.full), "dtype"]
    given = dict(zip(names, args, strict=False)) | named
    shape, fill = given["shape"], given.get("fill_value", float(function is np.ones))
    dtype = given.get("dtype")
    if type(shape) is Unasked and (model := Unasked.shape_of(shape)) is not None:
        own = transcript.as_array(fill).dtype if dtype is None else dtype
        return np.full_like(model, fill, own)
    if tracer_in((shape, fill)) is None and transcript.recording.given is None:
        return NotImplemented
    if dtype is not None and not code_of(np.dtype(dtype)):
        return function(transcript.known(shape), *args[1:], **named)
    made = transcript.call_as(np.full, "full", _full, shape, fill, dtype)
    variable_of(made).is_array = True
    return made


def _full(recording: Recording, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    fill = as_value(recording, fill_value) if dtype is None else recording.operand(fill_value)
    fill = recording.lift(fill, fill.dtype if dtype is None else np.dtype(dtype))
    return broadcast(fill, as_shape(sized(shape)))


@_stands_for(np.arange, always=True)
def _range(transcript: "Transcript", function: Any, *args: Any, **named: Any) -> Any:
    """`np.arange`. A range of a size is computed by the kernel, and any other is a constant."""
    are_whole = all(type(each) is int or is_whole_size(each) for each in args)
    is_symbolic = transcript.recording.generality == Generality.ALL and any(
        map(is_whole_size, args)
    )
    if is_symbolic and are_whole and args[2:] in ((), (1,)) and named.keys() <= {"dtype"}:
        made = transcript.call_as(function, "arange", _counted, *args[:2], **named)
        variable_of(made).is_array = True
        return made
    made = function(*transcript.known(plain(args)), **named)
    transcript.recording.ranges.append(made)
    return made


def _counted(recording: Recording, *ends: Any, dtype: Any = None) -> Any:
    start, stop = (0, *sized(ends))[-2:]
    numbers: Any = positions(recording, (max(stop - start, 0),), [0])
    recording.counts.add(numbers.index)
    numbers = numbers.converted(np.dtype("int64"))
    numbers = numbers + start if ends[1:] else numbers
    return numbers if dtype is None else numbers.astype(dtype)


@_stands_for(np.broadcast)
def _broadcast(transcript: "Transcript", function: Any, *args: Any) -> Any:
    """An object with the shape that the arrays broadcast to, and none of their values."""
    shape = np.broadcast_shapes(*(transcript.as_array(each).shape for each in args))
    return SimpleNamespace(shape=shape, size=math.prod(shape), ndim=len(shape))


@_stands_for(_array_converter)
class _Converter:
    """What NumPy's own Python code turns its arguments into arrays with."""

    def __init__(self, transcript: "Transcript", _function: Any, *given: Any) -> None:
        self._transcript, self._given = transcript, given

    def __getitem__(self, k: int) -> Any:
        return self._transcript.as_array(self._given[k])

    def as_arrays(self, **_: Any) -> tuple[Any, ...]:
        is_number = [not hasattr(each, "dtype") and np.isscalar(each) for each in self._given]
        keeps = [each and not all(is_number) for each in is_number]
        return tuple(x if keeps[k] else self[k] for k, x in enumerate(self._given))

    def result_type(self, ensure_inexact: bool = False) -> Any:
        return np.result_type(*self.as_arrays(), *[0.0] * ensure_inexact)

    def wrap(self, array: Any, to_scalar: Any = None) -> Any:
        return array


@_stands_for(float, int, bool)
def _number(transcript: "Transcript", kind: Any, *args: Any) -> Any:
    if len(args) != 1 or not is_tracer(args[0]) or kind is bool:
        return NotImplemented
    if transcript.is_on_host(args):
        return transcript.call(kind.__name__, partial(called_on_host, kind), *args)
    return as_number(args[0], kind)


def _of_math(transcript: "Transcript", function: Any, *args: Any, **named: Any) -> Any:
    name = function.__name__
    if not all(map(is_tracer, filter(lambda each: tracer_in(each) is not None, args))):
        return NotImplemented  # it takes a sequence
    if transcript.is_on_host(args):
        return transcript.call(name, partial(called_on_host, function), *args, **named)
    special = sys.modules.get("scipy.special")
    ufunc = getattr(np, _UFUNCS.get(name, name), None) or getattr(special, name, None)
    if type(ufunc) is not np.ufunc or ufunc.nin != len(args) or ufunc.nout > 1 or named:
        refuse(tracer_in(args), f"math.{name} of an array", "use NumPy's function")
    if name == "remainder":  # NumPy's is another function
        refuse(tracer_in(args), "math.remainder of an array")
    made = ufunc(*(as_number(k, float) if is_traced_array(k) else k for k in args))
    if name in ("floor", "ceil", "trunc"):
        return as_number(made, int)
    if made.dtype == bool:
        return as_number(made, bool)
    transcript.fail_if(_is_out_of_domain(made, args), ValueError("math domain or range error"))
    return as_number(made, float)


def _is_out_of_domain(result: Any, args: Any) -> Any:
    outside = ~np.isfinite(result)
    for each in args:
        outside = outside & np.isfinite(each)
    return outside


def _is_long_line(given: Any) -> bool:
    """Whether it is a traced array of one axis, which Python would go through by elements."""
    if not is_traced_array(given) or first_of(given).weak or first_of(given).picked:
        return False
    need_shapes(given)
    return bool(given.ndim == 1 and given.size)


@_stands_for(sum)
def _total(_: "Transcript", _function: Any, given: Any, start: Any = 0) -> Any:
    if not is_traced_array(given) or first_of(given).weak:
        return NotImplemented
    need_shapes(given)
    return start + given.sum(0, np.result_type(start, given)) if given.ndim else NotImplemented


@_stands_for(any, all)
def _truth(_: "Transcript", function: Any, given: Any) -> Any:
    if not is_traced_array(given) or first_of(given).weak:
        return NotImplemented
    need_shapes(given)
    return bool(getattr(given, function.__name__)()) if given.ndim == 1 else NotImplemented


@_stands_for(min, max)
def _extreme(transcript: "Transcript", function: Any, *args: Any, **named: Any) -> Any:
    """Python's `min` or `max` with no branch, of numbers of one type or of an array's elements."""
    if not named and len(args) == 1 and _is_long_line(x := args[0]):
        first = x[0]  # NaN wins only from there
        return np.where(first != first, first, (np.nanmin if function is min else np.nanmax)(x))[()]
    if named or len(args) < 2 or any(map(is_traced_array, args)):
        return NotImplemented
    if len({each.__class__ for each in args}) > 1 or not isinstance(args[0], int | float):
        return NotImplemented
    return transcript.call(function.__name__, partial(called_on_host, function), *args)


@_stands_for(type)
def _type(_: "Transcript", _function: Any, *args: Any) -> Any:
    return args[0].__class__ if len(args) == 1 and is_tracer(args[0]) else NotImplemented


@_stands_for(isinstance)
def _isinstance(_: "Transcript", _function: Any, given: Any, kinds: Any) -> Any:
    """Answers without noting the question, if an array and a scalar would answer alike."""
    if is_traced_array(given) and not first_of(given).weak:
        array = np.zeros(1, first_of(given).dtype)
        if (answer := isinstance(array, kinds)) == isinstance(array[0], kinds):
            return answer
    return NotImplemented


@_stands_for(len)
def _length(_: "Transcript", _function: Any, given: Any) -> Any:
    if not is_traced_array(given) or first_of(given).weak:
        return NotImplemented
    is_known = first_of(given).picked or (has_shapes(given) and first_of(given).shape)
    return given.shape[0] if is_known else NotImplemented


@_stands_for(warnings.warn, always=True)
def _warn(transcript: "Transcript", _function: Any, *args: Any, **named: Any) -> Any:
    """`warnings.warn`. A warning that depends on the data is left to the calls that earn it."""
    if transcript.recording.path is None:
        return NotImplemented
    given = dict(zip(("message", "category"), args, strict=False)) | named
    warning = given["message"]
    if not isinstance(warning, Warning):
        warning = (given.get("category") or UserWarning)(warning)
    transcript.fail_if(transcript.recording.path, warning)


def looked_up(tracer: Any, table: Any, key: Any) -> Any:
    """`table[key]`, for a real array and a key with this tracer in it."""
    return subscripts.subscripted(transcript_of(tracer).as_array(table), key)


def as_constants(tracer: Any, target: Any, given: Any) -> Any:
    """What is being assigned to a real array, which only the host's numbers can be."""
    transcript = transcript_of(tracer)
    need_shapes(tracer)
    if not transcript.is_on_host(given):
        numpy_calls.writable(tracer, target)
    return transcript.known(given)
