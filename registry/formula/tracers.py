"""The stand-ins that a user's function is called on.

A tracer answers questions about its type as the real array or number would, and hands each NumPy
call to a `Transcript`. Anything else is refused.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from registry.core.errors import TraceError
from registry.formula import indexing, movement, products, reductions
from registry.formula.aliases import Link, Uncertain, Variable
from registry.formula.functions import as_value
from registry.formula.operands import (
    ARITHMETIC,
    FUNCTIONS,
    NOT_ELEMENTWISE,
    OTHER_OPERATORS,
    NeedsShapes,
    Scalar,
    Value,
    traced_dtype,
)
from registry.formula.primitives import IndexMap, maps_of, view
from registry.formula.ufuncs import call_in_place, call_ufunc

if TYPE_CHECKING:
    from registry.formula.transcript import Transcript

_OUTSIDE = "do that outside the formula, and pass the result in"
_AS_ARRAY = (
    "np.asarray, np.float32 or the like of an argument",
    "use it as it is, or .astype(dtype)",
)
_AS_NUMBER = (
    "float(), int(), round() or a `math` function of an argument",
    "use NumPy's function (np.exp, not math.exp) or .astype(dtype)",
)
_AS_INDEX = "an array used as a count or size", "pass a Python number instead"
_AS_TRUTH = (
    "Python's `if`, `while`, `and`, `or`, `not`, `min` or `max` on an argument",
    "write np.where(condition, a, b), the operators & | ~, or np.minimum and np.maximum",
)
_UNCERTAIN = (
    "an array is read after a write to another shape of it, which NumPy shares with it only in "
    "some layouts; call .copy() after .reshape()"
)
_AN_ARRAY = np.zeros((1, 1))
transcript_of: "Callable[[Tracer], Transcript]" = attrgetter("_transcript")
operand_of: "Callable[[Tracer], Any]" = attrgetter("_operand")
_variable_of: "Callable[[Tracer], Variable]" = attrgetter("_variable")


def _refusing(
    what: str, instead: str, as_numpy_does: bool = False, shapes_may_help: bool = False
) -> Callable[..., NoReturn]:
    """A method that refuses. A formula may catch the error only if NumPy would have raised too."""

    def method(self: "Tracer", *_args: Any, **_kwargs: Any) -> NoReturn:
        kind = NeedsShapes if shapes_may_help and not _has_shapes(self) else TraceError
        error = kind(f"{what} cannot be traced; {instead}")
        raise error if as_numpy_does else self._transcript.noted(error)

    return method


def _has_shapes(tracer: "Tracer") -> bool:
    return transcript_of(tracer).recording.given is not None


def _need_shapes(tracer: "Tracer") -> None:
    if not _has_shapes(tracer):
        raise transcript_of(tracer).noted(NeedsShapes(NOT_ELEMENTWISE))


#: With shapes, the formula's own `np.asarray`, its tables and SciPy get stand-ins, which avoid it.
_refuse_conversion = _refusing(*_AS_ARRAY, shapes_may_help=True)


class Tracer(NDArrayOperatorsMixin):
    """What the stand-ins for arrays and for numbers have in common."""

    __slots__ = ("_transcript", "_variable")

    def __init__(self, transcript: "Transcript", operand: Any, link: Link | None = None) -> None:
        self._transcript, self._variable = transcript, Variable(operand, link)

    @property
    def _operand(self) -> Any:
        try:
            return self._variable.read()
        except Uncertain:
            raise self._transcript.noted(TraceError(_UNCERTAIN)) from None

    def __getattribute__(self, name: str) -> Any:
        """Every attribute of the real thing exists, and no other, so that `hasattr` is right."""
        own = partial(object.__getattribute__, self)
        if name in (*Tracer.__slots__, "_operand"):
            return own(name)
        operand, transcript = self._variable.first, self._transcript
        real = operand.sample() if isinstance(operand, Scalar) else _AN_ARRAY
        if name == "__class__":
            return type(real) if transcript.note_question(operand) else type(self)
        if name in ("__array_struct__", "__array_interface__"):  # np.asarray asks for these first
            _refuse_conversion(self)
        if hasattr(type(self), name) and hasattr(real, name):
            return own(name)
        if not transcript.note_question(operand):
            return own(name)
        getattr(real, name)
        if name not in _OF_ARRAYS or not isinstance(operand, Value):
            return _Untraceable(partial(_refusing(f"the attribute .{name}", _OUTSIDE), self))
        if _has_shapes(self):
            return _OF_ARRAYS[name](self)
        return _Untraceable(partial(_need_shapes, self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name, transcript = ufunc.__name__, self._transcript
        if method == "reduce" and name in reductions.OF_UFUNCS:
            return reductions.OF_UFUNCS[name](*args, **{"axis": 0} | kwargs)
        if method == "outer":
            a, b = (transcript.call("asarray", as_value, each) for each in args)
            return ufunc(a[(..., *[None] * b.ndim)], b, **kwargs)
        if method != "__call__":
            _refusing(f"np.{name}.{method}", _OUTSIDE)(self)
        if ufunc is np.vecdot and "out" not in kwargs:
            return transcript.call(name, products.vecdot, *args, **kwargs)
        out, *others = kwargs.pop("out", (None,))
        unknown = [*(kwargs.keys() - {"dtype"})]
        if unknown or others or not (out is None or isinstance(out, ArrayTracer)):
            instead = "return the value, and choose elements with np.where"
            _refusing(f"np.{name}(..., {[*unknown, 'out'][0]}=)", instead)(self)
        if out is None:
            return transcript.call(name, partial(call_ufunc, ufunc), *args, **kwargs)
        apply = partial(call_in_place, ufunc)
        made = transcript.call(f"{name} in place", apply, out, *args, **kwargs)
        if _has_shapes(out) and not _first(out).shape and not _variable_of(out).is_view:
            return made  # NumPy's result of rank 0 is a scalar, which nothing can change
        _variable_of(out).write(operand_of(made))
        return out

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.broadcast_arrays:
            _need_shapes(self)
            shape = np.broadcast_shapes(*map(np.shape, args))
            return tuple(np.broadcast_to(each, shape) for each in args)
        if function not in FUNCTIONS:
            _refusing(f"np.{function.__name__}", _OUTSIDE)(self)
        if function is np.real and isinstance(self, ArrayTracer):
            return self  # a view, which later changes in place reach
        transcript, name, rule = self._transcript, function.__name__, FUNCTIONS[function]
        if function in movement.VIEWS | movement.RESHAPES:
            _need_shapes(self)
            if not args or (name.startswith("atleast") and args[1:]):
                _refusing(f"this call of np.{name}", "give it one array, by position")(self)
            if issubclass(type(x := args[0]), ArrayTracer):
                rest, named = transcript.known(args[1:]), transcript.known([*kwargs.values()])
                kwargs = dict(zip(kwargs, named, strict=True))
                if function in movement.RESHAPES:
                    read = partial(_recorded, transcript, name, rule, rest, kwargs)
                    return _linked(x, read, None)
                how = movement.view_function(function, *rest, **kwargs)
                return _views(x, maps_of(how, _first(x).shape))
        return transcript.call(name, rule, *args, **kwargs)

    __bool__ = _refusing(*_AS_TRUTH)
    __array__ = _refuse_conversion


class ArrayTracer(Tracer):
    """Stands for an array."""

    __slots__ = ()

    @property
    def dtype(self) -> Any:
        return _first(self).dtype

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        made = self._transcript.call("astype", FUNCTIONS[np.astype], self, traced_dtype(dtype))
        if copy or made.dtype != self.dtype:
            return made
        if not _has_shapes(self):  # the call is part of the formula's stored identity
            self._variable.write(operand_of(made))
        return self

    def copy(self) -> Any:
        return np.copy(self)

    def __deepcopy__(self, _memo: Any = None) -> Any:
        return self.copy()

    __copy__ = __deepcopy__

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return np.clip(self, min, max)

    def round(self, decimals: int = 0) -> Any:
        return np.round(self, decimals)

    __float__ = __int__ = __complex__ = _refusing(*_AS_NUMBER, as_numpy_does=True)
    __round__ = __trunc__ = __float__
    __index__ = _refusing(*_AS_INDEX, as_numpy_does=True)

    def __len__(self) -> int:
        _need_shapes(self)
        return len(_sizes(self))

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        _need_shapes(self)
        items, how = _subscript(self, key)
        is_element = how and not how.shape and not any(each is ... for each in items)
        return _views(self, how) if how and not is_element else _look_up(self, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _need_shapes(self)
        if (how := _subscript(self, key)[1]) is None:
            what = "assignment to y[mask] or y[indices]"
            _refusing(what, "write y = np.where(mask, value, y)")(self)
        self._variable.write(self._transcript.record("assign", indexing.assigned, self, how, value))

    def __look_up__(self, table: Any, key: Any) -> Any:
        """`table[key]`, for an outer array and a key that has this tracer in it."""
        return _look_up(self, table, key)


def _look_up(tracer: Tracer, table: Any, key: Any) -> Any:
    return transcript_of(tracer).call("subscript", indexing.subscripted, table, key)


def _first(tracer: Tracer) -> Value:
    """A value with the tracer's dtype and shape, which can be had whatever it now holds."""
    first: Value = _variable_of(tracer).first
    return first


def _sizes(tracer: Tracer) -> Any:
    """An array of the tracer's shape and dtype, to answer the formula's questions about sizes."""
    transcript_of(tracer).recording.reads_sizes = True
    return np.broadcast_to(np.zeros((), _first(tracer).dtype), _first(tracer).shape)


def _subscript(tracer: Tracer, key: Any) -> tuple[tuple[Any, ...], IndexMap | None]:
    """A subscript's items, and its map if it has no arrays in it."""
    known = transcript_of(tracer).known
    given = key if type(key) is tuple else (key,)
    items = tuple(known(k) if type(k) in (slice, NumberTracer) else k for k in given)
    if any(type(each) is ArrayTracer for each in items):
        return items, None
    return items, indexing.basic_map(_first(tracer).shape, items)


def _recorded(transcript: "Transcript", name: str, rule: Any, args: Any, named: Any, x: Any) -> Any:
    return transcript.record(name, rule, x, *args, **named)


def _linked(base: Tracer, read: Any, write: Any) -> Tracer:
    link = Link(_variable_of(base), read, write)
    return ArrayTracer(transcript_of(base), read(operand_of(base)), link)


def _views(base: Tracer, how: Any) -> Any:
    """A tracer that shares the memory of `base`, for an IndexMap or for each of several."""
    if not isinstance(how, IndexMap):
        return type(how)(_views(base, each) for each in how)
    record = transcript_of(base).record
    return _linked(
        base,
        partial(record, "view", lambda _, x: view(x, how)),
        partial(record, "assign", lambda own, x, piece: indexing.assigned(own, x, how, piece)),
    )


def _spread(given: tuple[Any, ...]) -> Any:
    """A method's sizes or axes, which may come one by one or in a sequence."""
    return given[0] if len(given) == 1 else given


def _as_method(function: Callable[..., Any]) -> Callable[[Tracer], Any]:
    return lambda tracer: partial(function, tracer)


_METHODS = """
    sum mean prod max min any all var std argmax argmin ravel squeeze swapaxes repeat take dot
    diagonal trace
""".split()
#: From a tracer to each of the attributes that only an array formula can use.
_OF_ARRAYS: dict[str, Callable[[Any], Any]] = {
    "shape": lambda x: _sizes(x).shape,
    "size": lambda x: _sizes(x).size,
    "itemsize": lambda x: _first(x).dtype.itemsize,
    "ndim": lambda x: len(_first(x).shape),
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "reshape": _as_method(lambda x, *shape, **how: np.reshape(x, _spread(shape), **how)),
    "transpose": _as_method(lambda x, *axes: np.transpose(x, _spread(axes) if axes else None)),
    "flatten": _as_method(lambda x, order="C": np.ravel(x, order).copy()),
    "fill": _as_method(lambda x, value: x.__setitem__(..., value)),
    **{name: _as_method(getattr(np, name)) for name in _METHODS},
}


class NumberTracer(Tracer):
    """Stands for a number that each call gives anew."""

    __slots__ = ()

    __complex__ = _refusing(*_AS_NUMBER)


def _conversion(function: Callable[..., Any], what: str, instead: str) -> Callable[..., Any]:
    """A method that gives Python the number. An array formula is then traced for each value."""

    def method(self: NumberTracer, *args: Any) -> Any:
        if not _has_shapes(self):
            _refusing(what, instead, shapes_may_help=True)(self)
        return function(transcript_of(self).known(self), *args)

    return method


for _name, _function, _refusal in (
    ("bool", bool, _AS_TRUTH),
    ("index", operator.index, ("an argument used as a count or index", "close over a constant")),
    *((each.__name__, each, _AS_NUMBER) for each in (int, float, round, math.trunc)),
):
    setattr(NumberTracer, f"__{_name}__", _conversion(_function, *_refusal))


def _python_operator(name: str) -> Callable[..., Any]:
    def method(self: NumberTracer, *others: Any) -> Any:
        if not all(issubclass(type(other), NumberTracer | int | float) for other in others):
            return getattr(Tracer, name)(self, *others)
        return self._transcript.call(name, lambda _, *a: getattr(Scalar, name)(*a), self, *others)

    return method


for _name in (*ARITHMETIC, *(f"r{each}" for each in ARITHMETIC), *OTHER_OPERATORS):
    setattr(NumberTracer, f"__{_name}__", _python_operator(f"__{_name}__"))
for _name in ARITHMETIC:
    setattr(NumberTracer, f"__i{_name}__", getattr(NumberTracer, f"__{_name}__"))


class _Untraceable(NDArrayOperatorsMixin):
    """An attribute that exists, and refuses every use."""

    def __init__(self, refuse: Callable[[], Any]) -> None:
        self.refuse = refuse

    def __getattribute__(self, *_args: Any, **_kwargs: Any) -> Any:
        object.__getattribute__(self, "refuse")()

    __array_ufunc__ = __array_function__ = __getattribute__


for _name in "call bool int float index len iter getitem hash".split():
    setattr(_Untraceable, f"__{_name}__", _Untraceable.__getattribute__)


def tracer_for(transcript: "Transcript", operand: Value | Scalar) -> Tracer:
    return (ArrayTracer if isinstance(operand, Value) else NumberTracer)(transcript, operand)


class _AsksTheObject(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1:
            return args[0].__class__ if issubclass(type(args[0]), Tracer) else type(args[0])
        return type(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type)


class TracingType(metaclass=_AsksTheObject):
    """Takes the place of the built-in `type`, which would otherwise give a tracer away."""
