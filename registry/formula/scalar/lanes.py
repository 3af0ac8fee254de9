"""Numbers that differ from element to element, and the state that all work on them shares."""

import linecache
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from registry.core import failures
from registry.core.dtypes import BOOL, NumPyType, code_of
from registry.core.errors import RegistryError, TraceError
from registry.formula.recorder.numbers import Scalar
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.scalar.masks import ALL, NONE, Mask, Masks
from registry.formula.tracing.tracer_state import is_tracer, operand_of
from registry.formula.tracing.transcript import Transcript

INT32, INT64, FLOAT64 = np.dtype("int32"), np.dtype("int64"), np.dtype("float64")
#: Python's types of number, narrowest first.
PYTHON_TYPES = bool, int, float, complex
Bounds = tuple[Any, Any]


class Varying:
    """A number that is not known while tracing.

    Its `kind` is a dtype if it is a NumPy scalar. If it is a Python number, which takes on the
    dtype of what it meets, that is its type. `to(dtype)` records its value, converted.
    """

    #: If it is computed from run-time scalars alone: the Scalar.
    scalar: Scalar | None = None
    #: If it is a bool whose mask is known: that.
    mask: Mask | None = None
    #: Whether it is a choice among constants and scalars, and so can be recorded in any dtype.
    is_choice = False

    def __init__(
        self, kind: Any, to: Callable[[NumPyType], Value], bounds: Bounds | None = None
    ) -> None:
        self.kind, self.to = kind, cache(to)
        #: The least and the greatest value that it can have.
        self.bounds = bounds or range_of(kind)

    @property
    def value(self) -> Value:
        return self.to(np.dtype(self.kind))


def is_number(given: Any) -> bool:
    is_numpys = isinstance(given, np.generic) and bool(code_of(given.dtype))
    return is_numpys or isinstance(given, (Varying, *PYTHON_TYPES))


def kind_of(number: Any) -> Any:
    if isinstance(number, Varying):
        return number.kind
    if isinstance(number, np.generic):
        return number.dtype
    return next(each for each in PYTHON_TYPES if isinstance(number, each))


def is_weak(number: Any) -> bool:
    """Whether it is a Python number."""
    return isinstance(kind_of(number), type)


def family_of(kind: Any) -> str:
    """One of "b", "i", "f" and "c", for bools, integers, floats and complex numbers."""
    return {"u": "i", "V": "f"}.get(letter := np.dtype(kind).kind, letter)


def range_of(kind: Any) -> Bounds:
    if family_of(kind) == "i":
        return int(np.iinfo(kind).min), int(np.iinfo(kind).max)
    return (0, 1) if family_of(kind) == "b" else (-math.inf, math.inf)


def bounds_of(number: Any) -> Bounds:
    if isinstance(number, Varying):
        return number.bounds
    return (int(number),) * 2 if family_of(kind_of(number)) in "bi" else range_of(float)


def is_within(bounds: Bounds, limits: Bounds) -> bool:
    return bool(limits[0] <= bounds[0] and bounds[1] <= limits[1])


def hull(numbers: list[Any]) -> Bounds:
    lows, highs = zip(*map(bounds_of, numbers), strict=True)
    return min(lows), max(highs)


class Location(NamedTuple):
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f'\n  File "{self.file}", line {self.line}' + f"\n    {text}" * bool(text)


class DeadEnd(Exception):
    """Every element on the present path has raised."""


class Lanes:
    """Records work on all elements at once, and knows which of them have come this way."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.masks = recording, Masks()
        self.transcript = Transcript(recording, False, "")
        self.path: Mask = ALL
        #: The elements that have raised, each with the code of its error.
        self.failed: list[tuple[Mask, Any]] = []
        #: The user's line that is being traced.
        self.location = Location("", "", 0)
        self._sites: dict[tuple[Location, type, str], int] = {}
        self._values: dict[Mask, Value] = {}

    def numpy(self, function: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """Call a NumPy function on operands, and give the operands of its results."""

        def traced(given: Any) -> Any:
            if type(given) in (tuple, list):
                return type(given)(map(traced, given))
            return self.transcript.traced(given)

        def untraced(made: Any) -> Any:
            if type(made) is tuple:
                return tuple(map(untraced, made))
            return operand_of(made) if is_tracer(made) else made

        return untraced(function(*traced(args), **{k: traced(own) for k, own in named.items()}))

    def varying(self, value: Value, kind: Any = None, bounds: Bounds | None = None) -> Varying:
        """A recorded value as a number. By default it is a NumPy scalar."""
        return Varying(value.dtype if kind is None else kind, partial(self.cast, value), bounds)

    def from_host(self, scalar: Scalar) -> Varying:
        made = Varying(scalar.kind, partial(self.cast, scalar))
        made.scalar, made.is_choice = scalar, True
        return made

    def cast(self, given: Any, dtype: NumPyType) -> Value:
        """A number or an operand as a value of a dtype. An integer that does not fit wraps."""
        if isinstance(given, Varying):
            return given.to(dtype)
        if isinstance(given, Value) and given.dtype == dtype:
            return given
        made: Value = self.transcript.record("cast", _cast, given, dtype)
        return made

    def truth(self, given: Any) -> Mask:
        """The elements for which a value is true."""
        if not isinstance(given, Varying):
            return ALL if given else NONE
        return self.where(given.to(BOOL)) if given.mask is None else given.mask

    def where(self, condition: Value) -> Mask:
        return self.masks.where(condition, condition.index)

    def as_bool(self, mask: Mask, kind: Any = bool) -> Any:
        """A bool that is true for the elements of a mask."""
        if mask in (NONE, ALL):
            return mask == ALL if kind is bool else np.bool_(mask == ALL)
        made = Varying(kind, lambda dtype: self.cast(self.recorded(mask), dtype))
        made.mask = mask
        return made

    def recorded(self, mask: Mask) -> Value:
        if mask not in self._values:
            self._values[mask] = self._record(mask)
        return self._values[mask]

    def _record(self, mask: Mask) -> Any:
        if mask in (NONE, ALL):
            return self.cast(mask == ALL, BOOL)
        condition, yes, no = self.masks.parts(mask)
        if not {yes, no} & {NONE, ALL}:
            return self.numpy(np.where, condition, self.recorded(yes), self.recorded(no))
        if yes == NONE or no == ALL:
            condition, yes, no = self.numpy(np.logical_not, condition), no, yes
        if (yes, no) == (ALL, NONE):
            return condition
        join, rest = (np.logical_and, yes) if no == NONE else (np.logical_or, no)
        return self.numpy(join, self.recorded(rest), condition)

    def select(self, mask: Mask, yes: Value, no: Value) -> Value:
        """`yes` for the elements of a mask. A kernel may skip the side that no lane takes."""
        if mask in (NONE, ALL) or yes.index == no.index:
            return no if mask == NONE else yes
        if self.masks.parts(mask)[1] == NONE:  # the opposite needs no `not`
            mask, yes, no = self.masks.without(ALL, mask), no, yes
        made: Value = self.transcript.record("branch", _branch, self.recorded(mask), yes, no)
        return made

    def fail(self, mask: Mask, error: type[BaseException], message: str) -> None:
        """Have those of a mask's elements that are on the path raise an error."""
        if (failing := self.masks.both(self.path, mask)) == NONE:
            return
        if failing == ALL:
            self.refuse(f"the function always raises {error.__name__}: {message}")
        site = self._sites.setdefault((self.location, error, message), len(self._sites))
        code = failures.register(error, message, str(self.location), self.location.function, site)
        self.failed.append((failing, np.int32(code)))
        self.path = self.masks.without(self.path, failing)
        if self.path == NONE:
            raise DeadEnd

    def fail_if(self, condition: Value, error: type[BaseException], message: str) -> None:
        self.fail(self.where(condition), error, message)

    def fail_outside(
        self, number: Any, limits: Bounds, error: type[BaseException], message: str
    ) -> None:
        """Have the elements raise whose integer is not within the limits."""
        low, high = bounds_of(number)
        if low > limits[1] or high < limits[0]:
            self.throw(error, message)
        if low < limits[0] and high > limits[1]:  # one comparison, of a difference that wraps
            start = self.numpy(np.subtract, self.cast(number, INT64), limits[0])
            above = self.cast(start, np.dtype("uint64"))
            self.fail_if(self.numpy(np.greater, above, limits[1] - limits[0]), error, message)
        elif low < limits[0]:
            self.fail_if(self.numpy(np.less, number.value, limits[0]), error, message)
        elif high > limits[1]:
            self.fail_if(self.numpy(np.greater, number.value, limits[1]), error, message)

    def throw(self, error: type[BaseException], message: str) -> NoReturn:
        """Have every element on the path raise."""
        self.fail(ALL, error, message)
        raise DeadEnd

    def refuse(self, message: str, error: type[RegistryError] = TraceError) -> NoReturn:
        raise error(message if "\n  File " in message else f"{message}{self.location}")


def _cast(recording: Recording, given: Any, dtype: NumPyType) -> Value:
    return given.astype(dtype) if isinstance(given, Value) else recording.lift(given, dtype)


def _branch(recording: Recording, mask: Value, yes: Value, no: Value) -> Value:
    return recording.value("select", yes.dtype, mask, yes, no, value="branch")
