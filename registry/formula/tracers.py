"""The stand-ins that a user's function is called on.

A tracer answers questions about its type as the real array or number would, and hands each NumPy
call to a `Transcript`. Anything else is refused.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from registry.core.errors import TraceError
from registry.formula.operands import (
    ARITHMETIC,
    FUNCTIONS,
    OTHER_OPERATORS,
    Scalar,
    Value,
    traced_dtype,
)
from registry.formula.ufuncs import call_in_place, call_ufunc

if TYPE_CHECKING:
    from registry.formula.transcript import Transcript

_ELEMENTWISE = "a transform sees one element at a time, so do that outside and pass the result in"
_AS_ARRAY = (
    "np.asarray, np.float32 or the like of an argument",
    "use it as it is, or .astype(dtype)",
)
_AS_NUMBER = (
    "float(), int(), round() or a `math` function of an argument",
    "use NumPy's function (np.exp, not math.exp) or .astype(dtype)",
)
_AS_INDEX = "an argument used as a count or index", "close over a constant instead"
_AN_ARRAY = np.zeros((1, 1))
transcript_of: "Callable[[Tracer], Transcript]" = attrgetter("_transcript")
operand_of: "Callable[[Tracer], Any]" = attrgetter("_operand")


def _refusing(what: str, instead: str, as_numpy_does: bool = False) -> Callable[..., NoReturn]:
    """A method that refuses. A formula may catch the error only if NumPy would have raised too."""

    def method(self: "Tracer", *_args: Any, **_kwargs: Any) -> NoReturn:
        error = TraceError(f"{what} cannot be traced; {instead}")
        raise error if as_numpy_does else self._transcript.noted(error)

    return method


class Tracer(NDArrayOperatorsMixin):
    """What the stand-ins for arrays and for numbers have in common."""

    __slots__ = ("_operand", "_transcript")

    def __init__(self, transcript: "Transcript", operand: Any) -> None:
        self._transcript, self._operand = transcript, operand

    def __getattribute__(self, name: str) -> Any:
        """Every attribute of the real thing exists, and no other, so that `hasattr` is right."""
        own = partial(object.__getattribute__, self)
        if name in Tracer.__slots__:
            return own(name)
        operand, transcript = self._operand, self._transcript
        real = operand.sample() if isinstance(operand, Scalar) else _AN_ARRAY
        if name == "__class__":
            return type(real) if transcript.note_question(operand) else type(self)
        if name in ("__array_struct__", "__array_interface__"):  # np.asarray asks for these first
            _refusing(*_AS_ARRAY)(self)
        if hasattr(type(self), name) and hasattr(real, name):
            return own(name)
        if not transcript.note_question(operand):
            return own(name)
        getattr(real, name)
        return _Untraceable(partial(_refusing(f"the attribute .{name}", _ELEMENTWISE), self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name, transcript = ufunc.__name__, self._transcript
        if method != "__call__":
            _refusing(f"np.{name}.{method}", _ELEMENTWISE)(self)
        out, *others = kwargs.pop("out", (None,))
        unknown = [*(kwargs.keys() - {"dtype"})]
        if unknown or others or not (out is None or isinstance(out, ArrayTracer)):
            instead = "return the value, and choose elements with np.where"
            _refusing(f"np.{name}(..., {[*unknown, 'out'][0]}=)", instead)(self)
        if out is None:
            return transcript.call(name, partial(call_ufunc, ufunc), *args, **kwargs)
        apply = partial(call_in_place, ufunc)
        made = transcript.call(f"{name} in place", apply, out, *args, **kwargs)
        Tracer.__init__(out, transcript, operand_of(made))
        return out

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS:
            _refusing(f"np.{function.__name__}", _ELEMENTWISE)(self)
        if function is np.real and isinstance(self, ArrayTracer):
            return self  # a view, which later changes in place reach
        return self._transcript.call(function.__name__, FUNCTIONS[function], *args, **kwargs)

    __bool__ = _refusing(
        "Python's `if`, `while`, `and`, `or`, `not`, `min` or `max` on an argument",
        "write np.where(condition, a, b), the operators & | ~, or np.minimum and np.maximum",
    )
    __array__ = _refusing(*_AS_ARRAY)


class ArrayTracer(Tracer):
    """Stands for an array."""

    __slots__ = ()

    @property
    def dtype(self) -> Any:
        return self._operand.dtype

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        made = self._transcript.call("astype", FUNCTIONS[np.astype], self, traced_dtype(dtype))
        if copy or made.dtype != self.dtype:
            return made
        self._operand = operand_of(made)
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
    __getitem__ = __iter__ = __len__ = _refusing("indexing, iteration or len()", _ELEMENTWISE)
    __setitem__ = _refusing("assignment to y[mask]", "write y = np.where(mask, value, y)")


class NumberTracer(Tracer):
    """Stands for a number that each call gives anew."""

    __slots__ = ()

    __float__ = __int__ = __complex__ = __round__ = __trunc__ = _refusing(*_AS_NUMBER)
    __index__ = _refusing(*_AS_INDEX)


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

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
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
