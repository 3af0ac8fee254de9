"""The run-time number that tracing rules compute with. The host evaluates it for each call."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from registry.core.dtypes import (
    BOOL,
    Kind,
    NumPyType,
)
from registry.formula.recorder.operands import Operand
from registry.formula.recorder.origins import origin_of
from registry.formula.recorder.values import Value

if TYPE_CHECKING:
    from registry.formula.recorder.recording import Recording


#: Computes a number on the host from one call's parameters.
Host: TypeAlias = Callable[[Sequence[Any]], Any]


def kind_of(given: Any) -> Kind:
    if isinstance(given, Scalar):
        return given.kind
    if isinstance(given, Value) and given.weak and given.dtype != BOOL:
        return {"i": int, "c": complex}.get(given.dtype.kind, float)
    if isinstance(given, Value | np.generic):
        return given.dtype
    return BOOL if isinstance(given, bool) else type(given)


class Scalar(Operand):
    """A run-time number. Arithmetic among numbers is left to Python, once for each call."""

    #: The parameter, when this is one unchanged. For `has_rank_0`, which C fills, its complement.
    source: int | None = None
    #: The half type that it has been rounded to.
    exact_in: NumPyType | None = None
    #: The int or Size that it is, if it follows from shapes by exact arithmetic.
    size: Any = None

    def __init__(
        self, recording: "Recording", host: Host, kind: Kind, label: str, origin: str
    ) -> None:
        self.recording, self.host, self.kind, self.label = recording, host, kind, label
        self.origin = origin
        recording.numbers[origin] = self

    @classmethod
    def parameter(cls, recording: "Recording", source: int, kind: Kind, name: str) -> "Scalar":
        origin = origin_of("number", source, kind.__name__)  # type: ignore[union-attr]
        made = cls(recording, operator.itemgetter(source), kind, name, origin)
        made.source = source
        return made

    @classmethod
    def has_rank_0(cls, recording: "Recording", source: int) -> "Scalar":
        """Whether an array of an elementwise formula, which serves any rank, is a scalar."""
        if (origin := origin_of("has rank 0", source)) not in recording.numbers:
            cls(recording, lambda _: False, BOOL, "has_rank_0", origin).source = ~source
        return recording.numbers[origin]

    def derive(self, name: str, function: Callable[..., Any], *args: Any) -> "Scalar":
        """`function` of some numbers and Scalars, deferred to the call. Packs store its `name`."""
        with np.errstate(all="ignore"):
            sample = function(*(arg.sample() if isinstance(arg, Scalar) else arg for arg in args))
        kind = kind_of(self.recording.operand(sample))
        host = _deferred(function, args)
        if kind is int and "pow" in name:
            host = partial(_still_an_int, host)
        label = f"from_{self.label.removeprefix('from_')}"
        return Scalar(self.recording, host, kind, label, origin_of(name, *args))

    def sample(self) -> Any:
        return self.kind.type(1) if isinstance(self.kind, np.dtype) else self.kind(1)


def _deferred(function: Callable[..., Any], args: Sequence[Any]) -> Host:
    """A function of Scalars and numbers as a host. Calls wait for it, so operators go straight."""
    hosts = [arg.host if isinstance(arg, Scalar) else lambda _, arg=arg: arg for arg in args]
    if len(args) != 2:
        return lambda values: function(*[each(values) for each in hosts])
    (a, b), (first, second) = args, hosts
    if not isinstance(a, Scalar):
        return lambda values: function(a, second(values))
    if not isinstance(b, Scalar):
        return lambda values: function(first(values), b)
    return lambda values: function(first(values), second(values))


def _still_an_int(power: Host, parameters: Sequence[Any]) -> Any:
    if isinstance(result := power(parameters), float):
        raise ValueError("an int to a negative power is a float; pass floats")
    return result


def _python_operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    """An operator that keeps Python numbers Python numbers, as a ufunc would not."""
    function = getattr(operator, f"__{name}__")
    inherited = getattr(Operand, f"__{'r' * reflected}{name}__")

    def method(self: Scalar, *others: Any) -> Any:
        if not all(isinstance(other, Scalar | int | float | complex) for other in others):
            return inherited(self, *others)
        args = (*others, self) if reflected else (self, *others)
        return self.derive(f"__{name}__", function, *args)

    return method


#: Python's operators on numbers.
ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()
OTHER_OPERATORS = "lt le gt ge eq ne neg pos abs invert".split()

for _name in ARITHMETIC:
    setattr(Scalar, f"__{_name}__", _python_operator(_name))
    setattr(Scalar, f"__i{_name}__", _python_operator(_name))
    setattr(Scalar, f"__r{_name}__", _python_operator(_name, reflected=True))
for _name in OTHER_OPERATORS:
    setattr(Scalar, f"__{_name}__", _python_operator(_name))
