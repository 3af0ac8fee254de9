"""Routes the calls and subscripts of a formula that is being traced, and those of its helpers.

Any Python function that is given a tracer runs as the copy that `rewriting.py` makes, so it makes
no difference which module it is in, or how that module came by NumPy's functions.
"""

import inspect
import sys
from abc import ABCMeta
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.formula.outer.outer_values import cell_contents, is_library_module
from registry.formula.outer.sealed import Sealed
from registry.formula.tracing import numpy_calls, size_tracers, stand_ins
from registry.formula.tracing.tracer_state import is_tracer, need_shapes, tracer_in, variable_of

if TYPE_CHECKING:
    from registry.formula.tracing.transcript import Transcript

_running: "ContextVar[Transcript | None]" = ContextVar("transcript", default=None)
#: These look at their caller's frame.
_DIRECT = {id(each) for each in (super, locals, globals, vars, dir, eval, exec)}
#: Their code handles tracers as it is. The others of Python's own modules wrap users' functions.
_LEFT_ALONE = {"registry", *sys.stdlib_module_names} - {"__main__", "contextlib", "functools"}
#: Our own modules whose code is written as a user's is.
_AS_USERS = [
    "onnx.",
    *(f"formula.tracing.{k}" for k in "composed filters memory_layout splines".split()),
]
_NUMERIC = ("numpy", "scipy")


def enter(transcript: "Transcript", function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a formula, or another function, with its calls routed."""
    token = _running.set(transcript)
    try:
        if type(function) is FunctionType:
            return _hooked(function)(*args, **kwargs)
        return _call(transcript, function, *args, **kwargs)
    finally:
        _running.reset(token)


@cache
def _rewriter() -> Callable[[CodeType], CodeType]:
    from registry.formula.tracing.rewriting import Hook, rewritten  # slow to import

    return partial(rewritten, callee=Hook(routed), container=Hook(_container))


def _hooked(function: FunctionType) -> FunctionType:
    """The function with rewritten code, and the very same globals and cells."""
    code = _rewriter()(function.__code__)
    if code is function.__code__:
        return function
    made = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def routed(function: Any) -> Any:
    """What a formula calls in the place of a function. Outside a trace, that is the function."""
    transcript = _running.get()
    if transcript is None or id(function) in _DIRECT or not callable(function):
        return function
    return partial(_call_from_formula, transcript, function)


def _call_from_formula(
    transcript: "Transcript", function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    made, unshared = _call(transcript, function, *args, **kwargs), object()
    is_new = function is np.arange or sys.getrefcount(made) == sys.getrefcount(unshared)
    if type(made) is not np.ndarray or not is_new or made.base is not None:
        return made
    caller = sys._getframe(1)  # noqa: SLF001
    if (site := (caller.f_code, caller.f_lasti)) in transcript.constants.written:
        variable_of(made := transcript.as_array(made)).is_array = True
    else:
        transcript.constants.note_made(made, site)
    return made


def _call(transcript: "Transcript", function: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = type(function)
    if kind is partial:
        named = function.keywords | kwargs
        return _call(transcript, function.func, *function.args, *args, **named)
    if kind is MethodType and not is_tracer(function.__self__):
        return _call(transcript, function.__func__, function.__self__, *args, **kwargs)
    if function is map and args:
        return map(routed(args[0]), *args[1:], **kwargs)
    tracer = tracer_in((args, kwargs))
    if stand_in := stand_ins.find(function, tracer is not None):
        made = stand_in(transcript, function, *args, **kwargs)
        if made is not NotImplemented:
            return made
    if tracer is None and transcript.recording.generality and size_tracers.is_among((args, kwargs)):
        if (made := size_tracers.called(function, args, kwargs)) is not NotImplemented:
            return made
    elif tracer is None and not _may_meet_tracers(transcript, function, args):
        return function(*args, **kwargs)
    if tracer is not None:
        if kind is np.ufunc or _is_method_of(function, np.ufunc):
            gathered = [transcript.as_array(k) if _is_list_of_tracers(k) else k for k in args]
            return function(*(args if function.__name__ == "at" else gathered), **kwargs)
        if numpy_calls.is_dispatched(function):
            return numpy_calls.function_called(tracer, function, args, kwargs)
        if kind is MethodDescriptorType and is_tracer(args[0]):  # as in `np.ndarray.sum(x)`
            return getattr(args[0], function.__name__)(*args[1:], **kwargs)
        if _is_method_of(function, np.ndarray):
            if function.__name__ in ("fill", "put"):
                numpy_calls.writable(tracer, function.__self__)
            method = getattr(transcript.as_array(function.__self__), function.__name__)
            return method(*args, **kwargs)
    if kind is FunctionType:
        module = function.__globals__.get("__name__", "")
        if module.partition(".")[0] in _LEFT_ALONE and not _is_as_users(module):
            return function(*args, **kwargs)
        if tracer is not None and _is_public_numeric(function):
            return numpy_calls.through_its_code(tracer, function, args, kwargs)
        return _hooked(function)(*args, **kwargs)
    if _is_plain_class(function):
        _call(transcript, function.__init__, made := object.__new__(function), *args, **kwargs)
        return made
    if type(method := inspect.getattr_static(kind, "__call__", None)) is FunctionType:
        return _call(transcript, method, function, *args, **kwargs)
    return function(*args, **kwargs)


def _is_as_users(module: str) -> bool:
    return any(module.startswith(f"registry.{each}") for each in _AS_USERS)


def _may_meet_tracers(transcript: "Transcript", function: Any, args: Any) -> bool:
    """Whether a call that is given no tracer must be routed all the same.

    The function may find one in its object, make an array that will be filled with some, or warn
    on a branch that the data may not take.
    """
    is_function = type(function) is FunctionType
    module = function.__globals__.get("__name__") if is_function else type(function).__module__
    if is_library_module(module):
        return False
    cells = map(cell_contents, function.__closure__ or ()) if is_function else [function]
    held = [each if is_tracer(each) else _attributes_of(each) for each in (*args, *cells)]
    return transcript.is_at_home(module) or tracer_in(held, depth=4) is not None


def _attributes_of(given: Any) -> Any:
    return given if isinstance(given, type | ModuleType) else getattr(given, "__dict__", given)


def _is_public_numeric(function: FunctionType) -> bool:
    module = function.__module__ or ""
    if module.partition(".")[0] not in _NUMERIC or "._lib" in module or "._external" in module:
        return False
    public = sys.modules.get(module.partition("._")[0])
    return function is getattr(public, function.__name__, None) and function not in _ASK_TYPES


_ASK_TYPES = (np.isscalar, np.iterable)


def _is_method_of(function: Any, owner: type) -> bool:
    return type(function) is BuiltinFunctionType and issubclass(type(function.__self__), owner)


def _is_list_of_tracers(given: Any) -> bool:
    return type(given) in (list, tuple) and tracer_in(given) is not None


def _is_plain_class(given: Any) -> bool:
    """Whether calling it only makes an object and runs an `__init__` that is written in Python."""
    if type(given) not in (type, ABCMeta) or given.__new__ is not object.__new__:
        return False
    return type(given.__init__) is FunctionType


class _Constant:
    """A real array, which a tracer may index."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Any:
        if (tracer := tracer_in(key)) is None:
            return self._array[key]
        need_shapes(tracer)
        return stand_ins.looked_up(tracer, self._array, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if (tracer := tracer_in((key, value))) is not None:
            key, value = stand_ins.as_constants(tracer, self._array, (key, value))
        self._array[key] = value


class _Subscripted:
    """An object whose subscripts are methods in Python, such as `np.r_`."""

    def __init__(self, given: Any) -> None:
        self._given = given

    def __getitem__(self, key: Any) -> Any:
        return routed(self._given.__getitem__)(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        routed(self._given.__setitem__)(key, value)


def _container(given: Any) -> Any:
    if is_tracer(given) or not _running.get():
        return given
    if type(given) in (np.ndarray, Sealed):
        return _Constant(given)
    is_in_python = type(getattr(type(given), "__getitem__", None)) is FunctionType
    return _Subscripted(given) if is_in_python and not isinstance(given, type) else given
