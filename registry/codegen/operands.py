"""The stand-ins that a formula is called on. They record what NumPy would have computed."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from registry.codegen.expression import Builder, Node
from registry.core.dtypes import (
    BOOL,
    Array,
    Kind,
    NumPyType,
    code_of,
    computed_as,
    is_half,
    numpy_type,
)
from registry.core.errors import DTypeError, RangeError, TraceError

#: Computes a number on the host from one call's parameters.
Host: TypeAlias = Callable[[Sequence[Any]], Any]


class _AttributeError(TraceError, AttributeError):
    pass


class Recording(Builder):
    """One trace in progress. Its first `arrays` parameters are positional."""

    def __init__(self, arrays: int, parameters: int) -> None:
        super().__init__()
        self.arrays, self.parameters = arrays, parameters
        self.captured: list[Array] = []
        self.scalars: list[Scalar] = []
        self.checks: list[Host] = []

    def value(self, op: str, dtype: NumPyType, *args: "Value", value: Any = None) -> "Value":
        if any(arg.recording is not self for arg in args):
            raise TraceError("the formula uses a value that was left over from another trace")
        self.check_size()
        code = code_of(computed_as(dtype))
        return Value(self, self.add(op, code, *(arg.index for arg in args), value=value), dtype)

    def input(self, source: int, dtype: NumPyType) -> "Value":
        return self.value("input", dtype, value=(source, code_of(dtype)))

    def operand(self, given: Any) -> Any:
        """A stand-in or a number. An array that the formula closes over becomes a hidden input."""
        if isinstance(given, Operand) or type(given) in (bool, int, float):
            return given
        array = np.asarray(given)
        if not (code_of(array.dtype) and array.dtype.isnative):
            raise TraceError(f"the formula computes with {given!r:.60}, which is no real number")
        if array.ndim == 0:
            return array[()]
        return self.input(self.parameters + _position(self.captured, array), array.dtype)

    def lift(self, given: Any, dtype: NumPyType) -> "Value":
        """The result of `operand` as a value of `dtype`."""
        if isinstance(given, Value):
            return given.converted(dtype)
        if not isinstance(given, Scalar):
            return self.value("constant", dtype, value=fitted(given, computed_as(dtype)))
        if given.source is not None and given.source < self.arrays:
            return self.input(given.source, dtype)  # so add(x, 1) and add(x, y) are one kernel
        return self.value("scalar", dtype, value=_position(self.scalars, given))


def _position(items: list[Any], item: object) -> int:
    if not any(item is other for other in items):
        items.append(item)
    return next(index for index, other in enumerate(items) if item is other)


def fitted(number: Any, dtype: NumPyType) -> Any:
    try:
        with np.errstate(all="ignore"):
            return np.array(number, dtype).item()
    except (OverflowError, ValueError):
        raise RangeError(
            f"{number} does not fit in {dtype}; widen the array with .astype"
        ) from None


def kind_of(given: Any) -> Kind:
    if isinstance(given, Scalar):
        return given.kind
    if isinstance(given, Value | np.generic):
        return given.dtype
    return BOOL if isinstance(given, bool) else type(given)


def traced_dtype(spelling: Any) -> NumPyType:
    try:
        dtype = numpy_type(spelling)
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(f"{spelling!r} is not a dtype") from None
    if not (code_of(dtype) and dtype.isnative):
        raise DTypeError(f"a kernel cannot compute in {dtype}; use a real type such as float32")
    return dtype


def _refuse(what: str, instead: str) -> Callable[..., NoReturn]:
    def method(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise TraceError(f"{what} cannot be traced; {instead}")

    return method


_ELEMENTWISE = "a transform sees one element at a time, so do that outside and pass the result in"


class Operand(NDArrayOperatorsMixin):
    """What arrays and run-time scalars have in common while tracing."""

    recording: Recording

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        from registry.codegen.ufuncs import call_ufunc

        if method != "__call__":
            raise TraceError(f"np.{ufunc.__name__}.{method} cannot be traced; {_ELEMENTWISE}")
        return call_ufunc(self.recording, ufunc, args, kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        from registry.codegen.functions import FUNCTIONS

        if function not in FUNCTIONS:
            raise TraceError(f"np.{function.__name__} cannot be traced; {_ELEMENTWISE}")
        return FUNCTIONS[function](self.recording, *args, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        raise _AttributeError(f"the attribute .{name} cannot be traced; {_ELEMENTWISE}")

    __bool__ = _refuse(
        "Python's `if`, `while`, `and`, `or`, `not`, `min` or `max` on an argument",
        "write np.where(condition, a, b), the operators & | ~, or np.minimum and np.maximum",
    )
    __float__ = __int__ = __complex__ = __round__ = __trunc__ = _refuse(
        "float(), int(), round() or a `math` function of an argument",
        "use NumPy's function (np.exp, not math.exp) or .astype(dtype)",
    )
    __index__ = _refuse("an argument used as a count or index", "close over a constant instead")
    __array__ = _refuse(
        "np.asarray, np.float32 or the like of an argument", "use it as it is, or .astype(dtype)"
    )
    __getitem__ = __iter__ = __len__ = _refuse("indexing, iteration or len()", _ELEMENTWISE)
    __setitem__ = _refuse("assignment to y[mask]", "write y = np.where(mask, value, y)")


class Value(Operand):
    """An array. A half stays in float32 until it is stored or `astype` rounds it."""

    def __init__(self, recording: Recording, index: int, dtype: NumPyType) -> None:
        self.recording, self.index, self.dtype = recording, index, dtype

    @property
    def node(self) -> Node:
        return self.recording.nodes[self.index]

    def then(self, op: str, *others: "Value", dtype: NumPyType | None = None) -> "Value":
        return self.recording.value(op, self.dtype if dtype is None else dtype, self, *others)

    def converted(self, dtype: NumPyType) -> "Value":
        if computed_as(dtype) == computed_as(self.dtype):
            return Value(self.recording, self.index, dtype)
        return self.then("convert", dtype=dtype)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Value":
        target = traced_dtype(dtype)
        if not is_half(target):
            return self.converted(target)
        narrows = self.dtype == np.float64
        single = self.then("narrow", dtype=target) if narrows else self.converted(target)
        return single.then(f"as_{code_of(target)}")

    def copy(self) -> "Value":
        return self.converted(self.dtype)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return self.__array_function__(np.clip, (), (self, min, max), {})

    def round(self, decimals: int = 0) -> Any:
        return self.__array_function__(np.round, (), (self, decimals), {})


class Scalar(Operand):
    """A run-time number. Arithmetic among numbers is left to Python, once for each call."""

    def __init__(
        self, recording: Recording, host: Host, kind: Kind, label: str, source: int | None = None
    ) -> None:
        self.recording, self.host, self.kind, self.label = recording, host, kind, label
        self.source = source  # the parameter, when this is one unchanged

    def derive(self, function: Callable[..., Any], *args: Any) -> "Scalar":
        """`function` of some numbers and Scalars, deferred to the call."""
        hosts = [arg.host if isinstance(arg, Scalar) else lambda _, arg=arg: arg for arg in args]
        with np.errstate(all="ignore"):
            sample = function(*(arg.sample() if isinstance(arg, Scalar) else arg for arg in args))
        kind = kind_of(self.recording.operand(sample))

        def host(parameters: Sequence[Any]) -> Any:
            result = function(*(each(parameters) for each in hosts))
            if kind is int and isinstance(result, float):
                raise ValueError("an int to a negative power is a float; pass floats")
            return result

        return Scalar(self.recording, host, kind, f"from_{self.label.removeprefix('from_')}")

    def sample(self) -> Any:
        return self.kind.type(1) if isinstance(self.kind, np.dtype) else self.kind(1)


def _python_operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    """An operator that keeps Python numbers Python numbers, as a ufunc would not."""
    function = getattr(operator, f"__{name}__")
    inherited = getattr(Operand, f"__{'r' * reflected}{name}__")

    def method(self: Scalar, *others: Any) -> Any:
        if not all(isinstance(other, Scalar | int | float) for other in others):
            return inherited(self, *others)
        return self.derive(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():
    setattr(Scalar, f"__{_name}__", _python_operator(_name))
    setattr(Scalar, f"__i{_name}__", _python_operator(_name))
    setattr(Scalar, f"__r{_name}__", _python_operator(_name, reflected=True))
for _name in "lt le gt ge eq ne neg pos abs invert".split():
    setattr(Scalar, f"__{_name}__", _python_operator(_name))
