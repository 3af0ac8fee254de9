"""The stand-ins that a user's function is called on.

A tracer answers questions about its type as the real array or number would, and hands each NumPy
call to a `Transcript`. Anything else is refused.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from registry.core.dtypes import part_of
from registry.core.errors import TraceError
from registry.formula import masks, memory_layout, movement, numpy_calls, subscripts
from registry.formula.advice import advice_for
from registry.formula.aliases import Link
from registry.formula.host_calls import called_on_host, truth_of
from registry.formula.numbers import ARITHMETIC, OTHER_OPERATORS, Scalar
from registry.formula.operands import FUNCTIONS, traced_dtype
from registry.formula.size_tracers import SizeTracer, shape_shown
from registry.formula.tracer_state import (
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
from registry.formula.values import Value

if TYPE_CHECKING:
    from registry.formula.transcript import Transcript

_AS_NUMBER = (
    "float(), int(), round() or a `math` function of an array",
    "use NumPy's function (np.exp, not math.exp) or .astype(dtype), or registry.vectorize",
)
_AS_TRUTH = (
    "Python's `if`, `while`, `and`, `or`, `not`, `min` or `max` on an array",
    "write np.where(condition, a, b), the operators & | ~, or np.minimum and np.maximum; "
    "for a function of one element at a time, use registry.vectorize",
)
_AS_ARRAY = (
    "handing an array to compiled code other than NumPy's functions",
    "call that code outside the formula, and pass the result in",
)
_AN_ARRAY = np.zeros((1, 1))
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
        real = _sample(self)
        if name == "__class__":
            return type(real) if transcript.note_question(operand) else type(self)
        if name in ("__array_struct__", "__array_interface__"):  # np.asarray asks for these first
            _on_host(self, *_AS_ARRAY)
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
        if name not in _ATTRIBUTES and name in _READ_ONLY and transcript.is_on_host(self):
            return getattr(transcript.known(self), name)
        if name not in _ATTRIBUTES or not isinstance(real, np.ndarray | np.generic):
            return Unasked(partial(refuse, self, f"the attribute .{name}", advice_for(name)))
        array = transcript.as_array(self)
        if name in _NEED_SHAPES and not has_shapes(self) and first_of(array).spans:
            return Unasked(partial(need_shapes, self), array if name == "shape" else None)
        return _ATTRIBUTES[name](array)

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
        made = np.array(_on_host(self, *_AS_ARRAY), dtype)
        made.flags.writeable = bool(copy)  # a write to it would not reach the tracer
        return made

    def __bool__(self) -> bool:
        transcript = transcript_of(self)
        if transcript.is_on_host(self):
            truth = truth_of(operand_of(self))
            return bool(transcript.record("if", lambda own: own.assumed(truth)))
        _check_is_one(self, *_AS_TRUTH)
        return transcript.decide(self)

    def __index__(self) -> int:
        what = "an array used as a count or size", "pass a Python number instead"
        return operator.index(_on_host(self, *what, as_numpy_does=True))

    def __complex__(self) -> complex:
        return complex(_on_host(self, *_AS_NUMBER, as_numpy_does=True))

    def __float__(self) -> float:
        return float(_on_host(self, *_AS_NUMBER, as_numpy_does=True))

    def __int__(self) -> int:
        return int(_on_host(self, *_AS_NUMBER, as_numpy_does=True))

    def __trunc__(self) -> Any:
        return math.trunc(_on_host(self, *_AS_NUMBER, as_numpy_does=True))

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


def _sample(tracer: Tracer) -> Any:
    """A real array or number of the type that the tracer stands for."""
    operand = first_of(tracer)
    if isinstance(operand, Scalar):
        return operand.sample()
    if operand.weak:
        return operand.dtype.type(1).item()
    return operand.dtype.type(1) if _is_numpy_scalar(tracer) else _AN_ARRAY


def _is_numpy_scalar(tracer: Tracer) -> bool:
    """NumPy's ufuncs and reductions give scalars for results of rank 0."""
    variable, recording = variable_of(tracer), transcript_of(tracer).recording
    if variable.is_array or variable.is_view or variable.first.picked or recording.released:
        return False
    if recording.given is None:
        return not variable.first.spans
    return not recording.shapes[variable.first.index]


def _on_host(tracer: Tracer, what: str, instead: str, as_numpy_does: bool = False) -> Any:
    """The real value of a tracer that depends on no array. Any other is refused.

    A formula may catch the refusal only if NumPy would have raised too.
    """
    transcript = transcript_of(tracer)
    if transcript.is_on_host(tracer):
        return transcript.known(tracer)
    if as_numpy_does and not (has_shapes(tracer) and math.prod(first_of(tracer).shape) == 1):
        raise TraceError(f"{what} cannot be traced; {instead}")
    refuse(tracer, what, instead)


def _check_is_one(tracer: Any, what: str, instead: str) -> None:
    """Refuse an array that may have other than one element."""
    need_shapes(tracer)
    if first_of(tracer).picked or math.prod(first_of(tracer).shape) != 1:
        refuse(tracer, what, instead)


def as_number(tracer: Any, kind: type) -> Any:
    """`float(x)` or the like for an array of one element. The number stays in the kernel."""
    transcript = transcript_of(tracer)
    if not has_shapes(tracer) or math.prod(first_of(tracer).shape) == 1:
        _check_is_one(tracer, *_AS_NUMBER)
    else:  # NumPy raises too, and the formula may catch it
        raise TraceError("{} cannot be traced; {}".format(*_AS_NUMBER))
    if kind is int and first_of(tracer).dtype.kind == "f":
        error = ValueError("NaN or infinity cannot be converted to an integer")
        transcript.fail_if(~np.isfinite(tracer), error)
    made = transcript.record("number", lambda _, x: np.reshape(x, ()).astype(kind), tracer)
    made.weak = True
    return transcript.traced(made)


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
        variable_of(made).is_array = not _is_numpy_scalar(self)
        if copy or made.dtype != self.dtype:
            return made
        if not has_shapes(self):  # the call is part of the formula's stored identity
            variable_of(self).write(operand_of(made))
        return self

    def copy(self, order: Any = "C") -> Any:
        made: Any = np.copy(self)
        variable_of(made).is_array = not _is_numpy_scalar(self)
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
        if not (shape := _shape(self)):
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
                _sample(exponent) if kind == "b" and type(exponent) is NumberTracer else exponent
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
        is_scalar = has_shapes(self) and _is_numpy_scalar(self)
        return getattr(Tracer, f"__{name}__" if is_scalar else f"__i{name}__")(self, other)

    return method


for _name in ARITHMETIC:
    setattr(ArrayTracer, f"__i{_name}__", _in_place(_name))


def _shape(tracer: Tracer) -> tuple[Any, ...]:
    shape = shape_shown(first_of(tracer), masks.shape_of(first_of(tracer)))
    if (mask := first_of(tracer).picked) is None:
        return shape
    return as_number(transcript_of(tracer).call("count", masks.count, mask), int), *shape[1:]


def _item(tracer: Any, *position: Any) -> Any:
    if position:
        tracer = tracer.ravel()[position] if len(position) == 1 else tracer[position]
    transcript = transcript_of(tracer)
    if transcript.is_on_host(tracer):
        return transcript.call("item", partial(called_on_host, _real_item), tracer)
    return as_number(tracer, type(tracer.dtype.type(1).item()))


def _real_item(array: Any) -> Any:
    return np.asarray(array).item()


def _listed(tracer: Any) -> Any:
    return [_listed(each) for each in tracer] if tracer.ndim else _item(tracer)


def _reinterpreted(tracer: Any, dtype: Any = None, type: Any = None) -> Any:
    """`x.view`."""
    if dtype is None or dtype is np.ndarray or np.dtype(dtype) == tracer.dtype:
        return tracer
    own, new = tracer.dtype, np.dtype(dtype)
    if part_of(own) == part_of(new):
        need_shapes(tracer)
        record = transcript_of(tracer).recorder("view", movement.in_other_parts, np.ndarray.view)
        return subscripts.linked(tracer, lambda x: record(x, new), lambda _, x: record(x, own))
    if own.itemsize != new.itemsize or own.kind not in "biu" or new.kind not in "iu":
        refuse(tracer, f"a view of {own} as {new}")
    record = transcript_of(tracer).recorder("astype", FUNCTIONS[np.astype], np.astype)
    return subscripts.linked(tracer, lambda x: record(x, new), lambda _, x: record(x, own))


def _conjugate(tracer: Any) -> Any:
    return np.conjugate(tracer) if tracer.dtype.kind == "c" else tracer


def _spread(given: tuple[Any, ...]) -> Any:
    """A method's sizes or axes, which may come one by one or in a sequence."""
    return given[0] if len(given) == 1 else given


def _as_method(function: Callable[..., Any]) -> Callable[[Tracer], Any]:
    return lambda tracer: partial(function, tracer)


_METHODS = """
    sum mean prod max min any all var std argmax argmin ravel squeeze swapaxes repeat take dot
    diagonal trace cumsum cumprod nonzero searchsorted choose put
""".split()
#: From an ArrayTracer to each of its other attributes.
_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "shape": _shape,
    "size": lambda x: math.prod(_shape(x)),
    "ndim": lambda x: len(masks.shape_of(first_of(x))),
    "itemsize": lambda x: x.dtype.itemsize,
    "nbytes": lambda x: x.size * x.itemsize,
    "strides": memory_layout.strides_of,
    "flags": memory_layout.Flags,
    "flat": memory_layout.flat,
    "device": lambda x: "cpu",
    "real": np.real,
    "imag": np.imag,
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "reshape": _as_method(lambda x, *shape, **how: np.reshape(x, _spread(shape), **how)),
    "transpose": _as_method(lambda x, *axes: np.transpose(x, _spread(axes) if axes else None)),
    "flatten": _as_method(lambda x, order="C": np.ravel(x, order).copy()),
    "compress": _as_method(lambda x, condition, axis=None: np.compress(condition, x, axis)),
    "sort": _as_method(lambda x, *args, **how: x.__setitem__(..., np.sort(x, *args, **how))),
    **dict.fromkeys(("conj", "conjugate"), _as_method(_conjugate)),
    "setflags": _as_method(lambda x, *_args, **_named: None),
    "fill": _as_method(lambda x, value: x.__setitem__(..., value)),
    "item": _as_method(_item),
    "tolist": _as_method(_listed),
    "view": _as_method(_reinterpreted),
    "__array_namespace__": lambda x: _AN_ARRAY.__array_namespace__,
    "__array_wrap__": lambda x: lambda array, *_args, **_named: array,
    **{name: _as_method(getattr(np, name)) for name in _METHODS},
    **{name: operator.attrgetter(name) for name in ("dtype", "astype", "copy", "clip", "round")},
}
_NEED_SHAPES = ("shape", "size", "ndim", "T", "mT", "nbytes", "strides", "flat")
#: Other methods, which an array that the host can compute serves as it is.
_READ_ONLY = ("argsort", "argpartition", "tobytes", "bit_length", "as_integer_ratio", "hex")


class NumberTracer(Tracer):
    """Stands for a number that each call gives anew."""

    __slots__ = ()

    def __hash__(self) -> int:
        return hash(transcript_of(self).known(self))

    def __getitem__(self, key: Any) -> Any:
        _sample(self)[key]  # a Python number raises
        return transcript_of(self).as_array(self)[key]

    __iter__ = None


class DataNumberTracer(ArrayTracer):
    """Stands for a Python number that comes from the data, such as `float(x.max())`."""

    __slots__ = ()


def _is_python_number(given: Any) -> bool:
    if is_tracer(given):
        return type(_sample(given)) in (bool, int, float, complex)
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


class Unasked(NDArrayOperatorsMixin):
    """An attribute that exists, so that `hasattr` is right, and refuses every use."""

    def __init__(self, refuse: Callable[[], Any], array: Any = None) -> None:
        self.refuse, self.array = refuse, array

    def shape_of(self) -> Any:
        """The tracer whose `.shape` this is, if it is one."""
        return object.__getattribute__(self, "array")

    def __getattribute__(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        object.__getattribute__(self, "refuse")()
        raise AssertionError

    __array_ufunc__ = __array_function__ = __getattribute__


for _name in "call bool int float index len iter getitem setitem hash format".split():
    setattr(Unasked, f"__{_name}__", Unasked.__getattribute__)


def tracer_for(
    transcript: "Transcript", operand: Value | Scalar, link: Link | None = None
) -> Tracer:
    if isinstance(operand, Scalar):
        return NumberTracer(transcript, operand)
    return (DataNumberTracer if operand.weak else ArrayTracer)(transcript, operand, link)
