"""NumPy's ufuncs and functions on tracers: `out=`, `where=`, views, and the choice of a rule."""

import inspect
from functools import partial
from typing import Any

import numpy as np

from registry.core.dtypes import stand_ins
from registry.core.errors import TraceError
from registry.formula.recorder.host_calls import called_on_host
from registry.formula.recorder.operands import FUNCTIONS, NeedsShapes
from registry.formula.rules import (
    masks,
    movement,
    products,
    reductions,
    scans,
    tables,  # noqa: F401 (importing it registers its rules)
)
from registry.formula.rules.advice import advice_for
from registry.formula.rules.functions import as_value, with_part
from registry.formula.rules.ufuncs import call_in_place, call_ufunc
from registry.formula.shapes.index_maps import VIEWS, view_maps
from registry.formula.tracing import subscripts
from registry.formula.tracing.composed import COMPOSED
from registry.formula.tracing.tracer_state import (
    first_of,
    has_shapes,
    is_traced_array,
    need_shapes,
    refuse,
    transcript_of,
    variable_of,
)

#: Where `out` is among these functions' positional arguments.
_OUT_AT = {
    getattr(np, name): position
    for position, names in (
        (1, "fix"),
        (2, "round around dot outer concatenate stack any all ptp max min amax amin nanmax nanmin"),
        (2, "argmax argmin nanargmax nanargmin"),
        (3, "clip take sum prod mean var std cumsum cumprod"),
        (3, "nansum nanprod nanmean nanvar nanstd nancumsum nancumprod"),
        (5, "trace"),
    )
    for name in names.split()
}
#: These compute in the dtype of `out`, if that is wider than their operands'.
_WIDENED_BY_OUT = (np.einsum, np.sum, np.prod, np.nansum, np.nanprod, np.cumsum, np.cumprod)
#: These give an array even at rank 0, where the others give a NumPy scalar.
_KEEP_ARRAYS = {np.where, np.select, np.copy, np.full_like}
_KEEP_ARRAYS |= {np.zeros_like, np.ones_like, np.empty_like}
#: Where no argument depends on an array of the call, the host calls these, with no limits.
_OF_CONSTANTS = (np.convolve, np.correlate, np.histogram, np.isin, np.sort)
#: They change only how NumPy lays out a result.
_LAYOUT = ("order", "subok")
_TAKE_SEVERAL = (np.atleast_1d, np.atleast_2d, np.atleast_3d)


def writable(tracer: Any, target: Any) -> Any:
    """The array that a call on this tracer is to write to, which must be traced too."""
    if not is_traced_array(target):
        need_shapes(tracer)
        transcript_of(tracer).constants.note_write(target)
        instead = "write to a copy that np.zeros, np.empty or the like has made"
        refuse(tracer, "writing to a constant array, or to one from outside the formula,", instead)
    return target


def ufunc_called(tracer: Any, ufunc: Any, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Serve a tracer's `__array_ufunc__`: record the ufunc, and write to any `out`."""
    name, transcript = ufunc.__name__, transcript_of(tracer)
    transcript.check_error_modes()
    outs, mask = kwargs.pop("out", None) or (None,) * ufunc.nout, True
    if method != "__call__":
        made = _ufunc_method(tracer, ufunc, method, args, kwargs)
        return made if outs[0] is None else _stored(tracer, made, outs[0])
    if ufunc is np.vecdot:
        made = transcript.call(name, products.vecdot, *args, **kwargs)
        return made if outs[0] is None else _stored(tracer, made, outs[0])
    mask, casting = kwargs.pop("where", mask), kwargs.pop("casting", "same_kind")
    kwargs = {key: each for key, each in kwargs.items() if key not in _LAYOUT}
    if unknown := [*(kwargs.keys() - {"dtype"})] + ["casting"] * (casting in ("no", "equiv")):
        refuse(tracer, f"np.{name}(..., {unknown[0]}=)", "convert the operands with .astype")
    if ufunc.nout == 1 and outs[0] is not None and mask is True and casting == "same_kind":
        out, rule = writable(tracer, outs[0]), partial(call_in_place, ufunc)
        record = transcript.recorder(f"{name} in place", rule, partial(_in_place, ufunc))
        variable_of(out).write(record(out, *args, **kwargs))
        return out
    made = transcript.call_as(ufunc, name, partial(call_ufunc, ufunc), *args, **kwargs)
    results = [
        own if out is None else _stored(tracer, own, out, casting, mask)
        for own, out in zip(made if ufunc.nout > 1 else [made], outs, strict=True)
    ]
    return tuple(results) if ufunc.nout > 1 else results[0]


def _in_place(ufunc: Any, out: Any, *args: Any, **kwargs: Any) -> Any:
    return ufunc(*args, out=np.array(out), **kwargs)


def _ufunc_method(tracer: Any, ufunc: Any, method: str, args: Any, kwargs: Any) -> Any:
    name, transcript = ufunc.__name__, transcript_of(tracer)
    if method == "reduce" and name in reductions.OF_UFUNCS:
        array = transcript.as_array(args[0])
        return reductions.OF_UFUNCS[name](array, *args[1:], **{"axis": 0} | kwargs)
    if method == "reduce" and name in scans.BY_LAST_TOTAL:
        return transcript.call(f"{name}.reduce", partial(scans.last_total, ufunc), *args, **kwargs)
    if method == "outer":
        a, b = (transcript.call("asarray", as_value, each) for each in args)
        return ufunc(a[(..., *[None] * b.ndim)], b, **kwargs)
    if (rule := FUNCTIONS.get(f"ufunc.{method}")) is None:
        refuse(tracer, f"np.{name}.{method}", advice_for(method))
    if method != "at":
        return transcript.call(f"{name}.{method}", partial(rule, ufunc), *args, **kwargs)
    target = writable(tracer, args[0])
    variable_of(target).write(transcript.record(f"{name}.at", partial(rule, ufunc), *args))


def _stored(
    tracer: Any, result: Any, out: Any, casting: Any = "same_kind", mask: Any = True
) -> Any:
    """Write a result to `out`, where the mask holds."""
    out, result = writable(tracer, out), transcript_of(tracer).as_array(result)
    (found, wanted), _ = stand_ins([result.dtype, out.dtype])
    if not np.can_cast(found, wanted, casting):
        raise TypeError(f"{result.dtype} cannot be put into an `out` of {out.dtype}")
    out[...] = result if mask is True else np.where(mask, result.astype(out.dtype), out)
    return out


def function_called(tracer: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Serve a tracer's `__array_function__`: by a rule, a composition or NumPy's own code."""
    transcript, name = transcript_of(tracer), function.__name__
    if function in FUNCTIONS:
        kwargs = dict(kwargs)
        at = _OUT_AT.get(function, len(args))
        out, later = args[at] if args[at:] else kwargs.pop("out", None), args[at + 1 :]
        args = (*args[:at], None, *later) if later else args[:at]
        if out is not None:
            args = _widened(args, out) if function in _WIDENED_BY_OUT else args
            return _stored(tracer, function_called(tracer, function, args, kwargs), out)
    if function in _OF_CONSTANTS and transcript.is_on_host((args, kwargs)):
        return transcript.call(f"np.{name}", partial(called_on_host, function), *args, **kwargs)
    if function in COMPOSED:
        made = transcript.enter(COMPOSED[function], *args, **kwargs)
        if made is not NotImplemented:
            return made
    first = args[0] if args else None
    if function is np.nonzero or (function is np.where and len(args) == 1):
        return subscripts.nonzero(transcript.as_array(first))
    if function not in FUNCTIONS or (function is np.pad and not movement.pads(*args, **kwargs)):
        return through_its_code(tracer, function, args, kwargs)
    if is_traced_array(first):
        if function in (np.real, np.imag) and first_of(first).dtype.kind == "c":
            read = transcript.recorder(name, FUNCTIONS[function], function)
            write = partial(transcript.record, "with part", with_part, position=function is np.imag)
            return subscripts.linked(first, read, write)
        if function is np.real:
            return first  # a view, which later changes in place reach
        if _returns_its_array(function, *args, **kwargs):
            return first
        is_known = first_of(first).picked or (has_shapes(first) and not first_of(first).weak)
        if function in (np.shape, np.size) and is_known and not args[1:] and not kwargs:
            return getattr(first, name)
    if function in VIEWS or function in movement.RESHAPES:
        return _view_or_reshape(tracer, function, args, kwargs)
    if function is np.einsum and len(args) == 2 and is_traced_array(x := args[1]):
        read = transcript.recorder(name, FUNCTIONS[function], function)  # it may give a view
        if len(first_of(x).shape) == len(read(*args, **kwargs).shape) or _repeats(args[0]):
            return subscripts.linked(x, lambda own: read(args[0], own, **kwargs), None)
    made = transcript.call_as(function, name, FUNCTIONS[function], *args, **kwargs)
    if function in _KEEP_ARRAYS:
        variable_of(made).is_array = True
    return made


def _widened(args: Any, out: Any) -> tuple[Any, ...]:
    """The arguments, with each traced array promoted to the dtype of `out`."""
    return tuple(
        x.astype(np.result_type(x, out)) if is_traced_array(x) and x.dtype != out.dtype else x
        for x in args
    )


def _returns_its_array(function: Any, x: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Whether NumPy gives the very array, so that a write to either shows in both."""
    if function is np.diff:
        return bool([*args, kwargs.get("n", 1)][0] == 0)
    if function is np.astype:
        return not kwargs.get("copy", True) and x.dtype == args[0]
    if function in (np.round, np.around) and x.dtype.kind in "iu":  # in some versions
        return function(sample := np.zeros(1, x.dtype), *args, **kwargs) is sample
    return False


def _repeats(subscripts: str) -> bool:
    letters = [each for each in subscripts.partition("->")[0] if each.isalpha()]
    return len(set(letters)) < len(letters)


def _view_or_reshape(tracer: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    transcript, name = transcript_of(tracer), function.__name__
    if function in _TAKE_SEVERAL and args[1:]:
        return tuple(map(function, args))
    if not args:
        own = next(iter(inspect.signature(function).parameters))
        args = (kwargs.pop(own),)
    x, rest = transcript.as_array(args[0]), subscripts.as_written(tracer, args[1:])
    need_shapes(x)
    kwargs = subscripts.as_written(tracer, kwargs)
    if function in movement.RESHAPES:
        read = transcript.recorder(name, FUNCTIONS[function], function)
        return subscripts.linked(x, lambda own: read(own, *rest, **kwargs), None)
    own, *named = transcript.known([rest, *kwargs.values()], keeps_sizes=True)
    named = dict(zip(kwargs, named, strict=True))
    how = view_maps(function, masks.shape_of(first_of(x)), *own, **named)
    return subscripts.views(x, how, function, rest, kwargs)


def through_its_code(tracer: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function of NumPy or SciPy that has no rule. Many are written in terms of others."""
    transcript = transcript_of(tracer)
    module = function.__module__.partition("._")[0]
    name = f"{module}.{function.__name__}".replace("numpy.", "np.")
    if transcript.is_on_host((args, kwargs)):
        made = transcript.call(name, partial(called_on_host, function), *args, **kwargs)
        if made is not None:  # else it has written to a copy of an argument
            return made
    code = getattr(function, "__wrapped__", function) if is_dispatched(function) else function
    # Some call the array's method of their own name, and that calls them.
    if not inspect.isfunction(code) or function in _NEVER or transcript.entered.count(function) > 8:
        refuse(tracer, name, advice_for(name))
    transcript.entered.append(function)
    try:
        return transcript.enter(code, *args, **kwargs)
    except TraceError as error:
        if isinstance(error, NeedsShapes) or not name.startswith("np."):  # SciPy's lines are shown
            raise
        refusal = TraceError(f"{name} cannot be traced; {advice_for(name)}")
        raise transcript.reworded(refusal) from error
    finally:
        transcript.entered.pop()


def is_dispatched(function: Any) -> bool:
    """Whether it is a NumPy function that calls `__array_function__`."""
    return type(function) is type(np.sum)


#: Their code would answer about the tracer, not about the array.
_NEVER = {np.array2string, np.array_repr, np.array_str}
