"""What a user's function gets for `x.shape[k]`, `x.size` and `len(x)`.

Arithmetic on these is left to each call, so a new size needs no new trace. Anything else, such as
`range(n)` or `if n > 4`, gets the present value, and the trace serves only the calls that agree.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from registry.core.dtypes import Shape
from registry.formula.recorder.numbers import ARITHMETIC, Scalar, kind_of
from registry.formula.recorder.operands import Operand
from registry.formula.recorder.origins import origin_of
from registry.formula.recorder.recording import Generality
from registry.formula.recorder.values import Value
from registry.formula.shapes.sizes import MOST_CHANNELS, present, require
from registry.formula.structures import leaves_of

#: A rule can go on with a Size after these.
_POLYNOMIAL = "__add__ __sub__ __mul__ __floordiv__ __mod__ __neg__ __pos__".split()
#: These can raise, or give another type, for some values.
_PARTIAL = "__truediv__ __floordiv__ __mod__ __pow__ __lshift__ __rshift__".split()
_COMPARISONS = "__lt__ __le__ __gt__ __ge__ __eq__ __ne__".split()


class SizeTracer:
    """Stands for a number that follows from the sizes of a call's arrays."""

    __slots__ = ("_value", "scalar")

    def __init__(self, scalar: Scalar, value: Any) -> None:
        self.scalar, self._value = scalar, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy asks for these whatever it then does
            raise AttributeError(name)
        return getattr(plain(self) if hasattr(self._value, name) else self._value, name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(plain(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **named: Any) -> Any:
        if any(_is_traced(each) for each in (*args, *named.get("out", ()))):
            return NotImplemented
        if method == "__call__" and ufunc.nout == 1 and not named and all(map(_is_number, args)):
            return derived(ufunc.__name__, ufunc, *args)
        return getattr(ufunc, method)(*plain(args), **named)

    def __bool__(self) -> bool:
        return bool(_decided(bool, self))

    def __reduce__(self) -> Any:
        return type(self._value), (plain(self),)


def _is_number(given: Any) -> bool:
    return issubclass(type(given), SizeTracer | int | float | np.integer | np.floating)


def _is_traced(given: Any) -> bool:
    """Whether it is the stand-in for an array or for a number argument."""
    return hasattr(type(given), "_transcript") or isinstance(given, Operand)


def unwrapped(given: Any) -> Any:
    """The Scalar behind a SizeTracer. One that has outlived its trace is only a number."""
    if type(given) is not SizeTracer:
        return given
    return _now((given,))[0] if given.scalar.recording.is_finished else given.scalar


def _host(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The function of these numbers, for one call's parameters."""
    hosts = [k.host if type(k) is Scalar else lambda _, k=k: k for k in map(unwrapped, args)]
    return lambda parameters: function(*(each(parameters) for each in hosts))


def _now(args: tuple[Any, ...]) -> list[Any]:
    return [each._value if type(each) is SizeTracer else each for each in args]  # noqa: SLF001


def _decided(function: Callable[..., Any], *args: Any) -> Any:
    """A function of some numbers, now. The trace serves only the calls in which it is the same."""
    value = function(*_now(args))
    if scalar := next((each for each in map(unwrapped, args) if type(each) is Scalar), None):
        scalar.recording.guards.append((_host(function, args), value))
    return value


def plain(given: Any) -> Any:
    """An argument with the present value in the place of each SizeTracer."""
    if type(given) in (tuple, list):
        return type(given)(map(plain, given))
    if type(given) is not SizeTracer:
        return given
    given.scalar.recording.reads_sizes = True
    return _decided(lambda number: number, given)


def derived(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """A function of some numbers, which each call computes anew. Packs store its `name`."""
    operands = list(map(unwrapped, args))
    if Scalar not in map(type, operands) or not all(map(_is_number, args)):
        return function(*plain(args))
    try:
        value = function(*_now(args))
    except (ArithmeticError, ValueError):
        return function(*plain(args))  # the formula may catch it, so it needs a guard
    if type(value) is bool or not _is_number(value):
        return _decided(function, *args)
    if name in _PARTIAL or not name.startswith("__"):
        _decided(lambda *numbers: type(function(*numbers)), *args)
    recording = next(each.recording for each in operands if isinstance(each, Scalar))
    host, origin = _host(function, args), origin_of(name, *operands)
    made = Scalar(recording, host, kind_of(value), "size", origin)
    sizes = [each.size if isinstance(each, Scalar) else each for each in operands]
    if name in _POLYNOMIAL and all(isinstance(each, int) for each in sizes):
        made.size = function(*sizes)
    return SizeTracer(made, value)


def shape_shown(x: Value, shape: Shape) -> tuple[Any, ...]:
    """An array's shape as the user's function gets it."""
    recording, made = x.recording, []
    if not recording.generality:
        recording.reads_sizes = True
        return shape
    for axis, size in enumerate(shape):
        own = SizeTracer(recording.as_scalar(size, origin_of("size", x, axis)), present(size))
        made.append(own if recording.generality >= Generality.NUMBERS else plain(own))
    return tuple(made)


def is_whole_size(given: Any) -> bool:
    """Whether it is a SizeTracer that rules can take as a Size."""
    return type(own := unwrapped(given)) is Scalar and own.size is not None


def is_among(arguments: Any) -> bool:
    return any(type(each) is SizeTracer for each in leaves_of(arguments))


def called(function: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Serve a call whose only stand-ins are SizeTracers. NotImplemented has it made as it is."""
    if function is type and len(args) == 1:
        return args[0].__class__
    sizes = args[0] if function is np.prod and len(args) == 1 else args
    converts = type(function) is type and issubclass(function, int | float | np.number)
    if not named and type(sizes) is tuple and all(map(_is_number, sizes)) and sizes:
        if function is np.prod and all(map(is_whole_size, sizes)):
            return called(np.int64, (math.prod(sizes),), {})
        if getattr(function, "__self__", None) is math:
            return derived(f"math.{function.__name__}", function, *args)
        if converts and function is not bool and len(args) == 1:
            made = derived(function.__name__, function, *args)
            if function in (int, np.int64) and type(made) is SizeTracer:
                made.scalar.size = args[0].scalar.size
            return made
    home = str(getattr(function, "__module__", "")).partition(".")[0]
    # NumPy would take a stand-in for an int64, and a cache would keep it.
    is_numeric = home in ("numpy", "scipy") and type(function) is not np.ufunc
    if is_numeric or hasattr(type(function), "cache_info"):
        return function(*plain(args), **{name: plain(each) for name, each in named.items()})
    return NotImplemented


def _operator(name: str, reflected: bool) -> Callable[..., Any]:
    function = getattr(operator, name)

    def method(self: SizeTracer, *others: Any) -> Any:
        args = (*others, self) if reflected else (self, *others)
        if any(map(_is_traced, others)):
            return NotImplemented
        if name in _COMPARISONS and all(map(_is_number, others)):
            is_few = type(others[0]) is int and 1 < others[0] == _now(args)[0] <= MOST_CHANNELS
            if is_few and name in ("__eq__", "__ne__") and is_whole_size(self):
                require(self.scalar.size == others[0])  # the rules may then unroll that axis
            return _decided(function, *args)
        return derived(name, function, *args)

    return method


for _name in (*(f"__{each}__" for each in (*ARITHMETIC, "neg", "pos", "abs")), *_COMPARISONS):
    setattr(SizeTracer, _name, _operator(_name, False))
for _name in ARITHMETIC:
    setattr(SizeTracer, f"__r{_name}__", _operator(f"__{_name}__", True))
for _name, _function in {
    **{k.__name__: k for k in (int, float, complex, round, hash, repr, str, format)},
    **{k.__name__: k for k in (operator.index, operator.invert, math.trunc, math.floor, math.ceil)},
    "divmod": divmod,
    "rdivmod": lambda a, b: divmod(b, a),
}.items():
    setattr(SizeTracer, f"__{_name}__", lambda *args, own=_function: own(*plain(args)))
