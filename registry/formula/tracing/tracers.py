"""The stand-ins that a user's function is called on.

A tracer answers questions about its type as the real array or number would, and hands each NumPy
call to a `Transcript`. Anything else is refused.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.formula.recorder.host_calls import called_on_host, truth_of
from registry.formula.recorder.numbers import ARITHMETIC, OTHER_OPERATORS, Scalar
from registry.formula.recorder.operands import FUNCTIONS, traced_dtype
from registry.formula.recorder.values import Value
from registry.formula.rules.advice import advice_for
from registry.formula.tracing import numpy_calls, subscripts
from registry.formula.tracing.aliases import Link
from registry.formula.tracing.attributes import (
    ATTRIBUTES,
    NEED_SHAPES,
    READ_ONLY,
    Unasked,
    shape_of,
)
from registry.formula.tracing.conversions import (
    AS_ARRAY,
    AS_NUMBER,
    AS_TRUTH,
    as_number,
    check_is_one,
    is_numpy_scalar,
    sample_of,
    value_on_host,
)
from registry.formula.tracing.size_tracers import SizeTracer
from registry.formula.tracing.tracer_state import (
    Traced,
    first_of,
    has_shapes,
    is_tracer,
    need_shapes,
    operand_of,
    refuse,
    transcript_of,
    variable_of,
)

if TYPE_CHECKING:
    from registry.formula.tracing.transcript import Transcript
_PARTS = {"real": np.real, "imag": np.imag, "conjugate": complex.conjugate}
_COMPARISONS = "lt le gt ge eq ne".split()


class Tracer(Traced):
    """What the stand-ins for arrays and for numbers have in common."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        """Every attribute of the real thing exists, and no other, so that `hasattr` is right."""
        own = partial(object.__getattribute__, self)
        if name in Traced.__slots__:
            return own(name)
        operand, transcript = first_of(self), transcript_of(self)
        real = sample_of(self)
        if name == "__class__":
            return type(real) if transcript.note_question(operand) else type(self)
        if name in ("__array_struct__", "__array_interface__"):  # np.asarray asks for these first
            value_on_host(self, *AS_ARRAY)
            raise AttributeError(name)
        if hasattr(type(self), name) and hasattr(real, name):
            return own(name)
        if not transcript.note_question(operand):
            return own(name)
        getattr(real, name)
        if type(real) is complex and name in ("real", "imag", "conjugate"):
            own_part = transcript.call(name, lambda _, z: z.derive(name, _PARTS[name], z), self)
            return (lambda: own_part) if name == "conjugate" else own_part
        if name in ("real", "conjugate") and not isinstance(real, np.ndarray | np.generic):
            return self if name == "real" else lambda: self
        if name == "is_integer":
            return lambda: self % 1 == 0
        if name not in ATTRIBUTES and name in READ_ONLY and transcript.is_on_host(self):
            return getattr(transcript.known(self), name)
        if name not in ATTRIBUTES or not isinstance(real, np.ndarray | np.generic):
            return Unasked(partial(refuse, self, f"the attribute .{name}", advice_for(name)))
        array = transcript.as_array(self)
        if name in NEED_SHAPES and not has_shapes(self) and first_of(array).spans:
            return Unasked(partial(need_shapes, self), array if name == "shape" else None)
        return ATTRIBUTES[name](array)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "shape":
            name, value = "_variable", variable_of(np.reshape(self, value))
        elif name in ("real", "flat") or (name == "imag" and first_of(self).dtype.kind == "c"):
            return getattr(self, name).__setitem__(..., value)  # type: ignore[no-any-return]
        elif name in ("dtype", "strides", "data"):
            refuse(self, f"setting .{name}", "make a new array")
        return object.__setattr__(self, name, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return numpy_calls.ufunc_called(self, ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return numpy_calls.function_called(self, function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        made = np.array(value_on_host(self, *AS_ARRAY), dtype)
        made.flags.writeable = bool(copy)  # a write to it would not reach the tracer
        return made

    def __bool__(self) -> bool:
        transcript = transcript_of(self)
        if transcript.is_on_host(self):
            truth = truth_of(operand_of(self))
            return bool(transcript.record("if", lambda own: own.assumed(truth)))
        check_is_one(self, *AS_TRUTH)
        return transcript.decide(self)

    def __index__(self) -> int:
        what = "an array used as a count or size", "pass a Python number instead"
        return operator.index(value_on_host(self, *what, as_numpy_does=True))

    def __complex__(self) -> complex:
        return complex(value_on_host(self, *AS_NUMBER, as_numpy_does=True))

    def __float__(self) -> float:
        return float(value_on_host(self, *AS_NUMBER, as_numpy_does=True))

    def __int__(self) -> int:
        return int(value_on_host(self, *AS_NUMBER, as_numpy_does=True))

    def __trunc__(self) -> Any:
        return math.trunc(value_on_host(self, *AS_NUMBER, as_numpy_does=True))

    def __round__(self, digits: Any = None) -> Any:
        transcript = transcript_of(self)
        if transcript.is_on_host(self):
            return transcript.call("round", partial(called_on_host, round), self, digits)
        if digits is not None and first_of(self).weak:
            refuse(self, "round() of a float to some digits", "use np.round")
        return as_number(np.rint(self), int) if digits is None else np.round(self, digits)

    def __format__(self, spec: str) -> str:
        """For the message of an error or a warning."""
        if transcript_of(self).is_on_host(self):
            return format(transcript_of(self).known(self), spec)
        return "<computed from the data>"

    def __str__(self) -> str:
        return format(self)


class ArrayTracer(Tracer):
    """Stands for an array."""

    __slots__ = ()

    @property
    def dtype(self) -> Any:
        return first_of(self).dtype

    def astype(
        self,
        dtype: Any,
        order: Any = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"{self.dtype} cannot be cast to {dtype} by the rule {casting!r}")
        transcript, rule = transcript_of(self), FUNCTIONS[np.astype]
        made = transcript.call_as(np.astype, "astype", rule, self, traced_dtype(dtype))
        variable_of(made).is_array = not is_numpy_scalar(self)
        if copy or made.dtype != self.dtype:
            return made
        if not has_shapes(self):  # the call is part of the formula's stored identity
            variable_of(self).write(operand_of(made))
        return self

    def copy(self, order: Any = "C") -> Any:
        made: Any = np.copy(self)
        variable_of(made).is_array = not is_numpy_scalar(self)
        return made

    def __deepcopy__(self, _memo: Any = None) -> Any:
        return self.copy()

    __copy__ = __deepcopy__

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return np.clip(self, min, max, out=out)

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        return np.round(self, decimals, out=out)

    def __len__(self) -> int:
        if first_of(self).picked:
            refuse(self, "the length of x[mask] as a Python int", "use np.count_nonzero(mask)")
        need_shapes(self)
        if not (shape := shape_of(self)):
            raise TypeError("len() of unsized object")
        return operator.index(shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __pow__(self, exponent: Any) -> Any:
        """NumPy's operator calls other ufuncs than `power`, which shows for these dtypes."""
        kind = first_of(self).dtype.kind
        if kind in "bc" and not transcript_of(self).recording.released:
            # For bools even the result's dtype differs, so a run-time exponent is tested too.
            number = (
                sample_of(exponent) if kind == "b" and type(exponent) is NumberTracer else exponent
            )
            if type(number) is int and exponent == 2:
                return np.square(self)
            if kind == "c" and type(number) is int and exponent == -1:
                return np.reciprocal(self)
            if kind == "c" and type(number) is float and exponent == 0.5:
                return np.sqrt(self)
        return Tracer.__pow__(self, exponent)

    __getitem__ = subscripts.subscripted
    __setitem__ = subscripts.assign


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: ArrayTracer, other: Any) -> Any:
        """A NumPy scalar cannot change, so a new one takes its name."""
        is_scalar = has_shapes(self) and is_numpy_scalar(self)
        return getattr(Tracer, f"__{name}__" if is_scalar else f"__i{name}__")(self, other)

    return method


for _name in ARITHMETIC:
    setattr(ArrayTracer, f"__i{_name}__", _in_place(_name))


class NumberTracer(Tracer):
    """Stands for a number that each call gives anew."""

    __slots__ = ()

    def __hash__(self) -> int:
        return hash(transcript_of(self).known(self))

    def __getitem__(self, key: Any) -> Any:
        sample_of(self)[key]  # a Python number raises
        return transcript_of(self).as_array(self)[key]

    __iter__ = None


class DataNumberTracer(ArrayTracer):
    """Stands for a Python number that comes from the data, such as `float(x.max())`."""

    __slots__ = ()


def _is_python_number(given: Any) -> bool:
    if is_tracer(given):
        return type(sample_of(given)) in (bool, int, float, complex)
    return given.__class__ in (bool, int, float, complex)


def _number_operator(name: str) -> Callable[..., Any]:
    def method(self: NumberTracer, *others: Any) -> Any:
        if any(type(k) in (DataNumberTracer, str, type(None)) for k in others):
            return NotImplemented
        if _is_python_number(self) and any(type(k) in (list, tuple) for k in others):
            return NotImplemented
        if not all(
            issubclass(type(other), NumberTracer | SizeTracer | int | float | complex)
            for other in others
        ):
            return getattr(Tracer, name)(self, *others)
        transcript = transcript_of(self)
        return transcript.call(name, lambda _, *a: getattr(Scalar, name)(*a), self, *others)

    return method


def _data_number_operator(name: str) -> Callable[..., Any]:
    operation = name.strip("_")

    def method(self: DataNumberTracer, *others: Any) -> Any:
        if any(type(each) in (str, type(None)) for each in others):
            return NotImplemented
        transcript = transcript_of(self)
        if not all(map(_is_python_number, others)):
            is_exact = operation in _COMPARISONS and first_of(self).dtype.kind == "i"
            return getattr(Tracer, name)(transcript.as_array(self) if is_exact else self, *others)
        own = transcript.as_array(self)
        if operation.removeprefix("r") in ("truediv", "floordiv", "mod"):
            divisor = self if operation[0] == "r" else others[0]
            transcript.fail_if(divisor == 0, ZeroDivisionError("division by zero"))
        elif operation not in (*_COMPARISONS, "and", "or", "xor") and own.dtype == bool:
            own = own.astype(int)
        made = getattr(Tracer, name)(own, *others)
        return as_number(made, type(first_of(made).dtype.type(1).item()))

    return method


for _name in (*ARITHMETIC, *(f"r{each}" for each in ARITHMETIC), *OTHER_OPERATORS):
    setattr(NumberTracer, f"__{_name}__", _number_operator(f"__{_name}__"))
    setattr(DataNumberTracer, f"__{_name}__", _data_number_operator(f"__{_name}__"))


for _name in ARITHMETIC:
    for _class in NumberTracer, DataNumberTracer:
        setattr(_class, f"__i{_name}__", getattr(_class, f"__{_name}__"))


def tracer_for(
    transcript: "Transcript", operand: Value | Scalar, link: Link | None = None
) -> Tracer:
    if isinstance(operand, Scalar):
        return NumberTracer(transcript, operand)
    return (DataNumberTracer if operand.weak else ArrayTracer)(transcript, operand, link)
