"""What a tracer holds. The modules that act on tracers reach it through these functions."""

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

from numpy.lib.mixins import NDArrayOperatorsMixin

from registry.core.errors import TraceError
from registry.formula.recorder.operands import NOT_ELEMENTWISE, NeedsShapes
from registry.formula.recorder.values import Value
from registry.formula.rules.advice import OUTSIDE
from registry.formula.tracing.aliases import Link, Uncertain, Variable

if TYPE_CHECKING:
    from registry.formula.tracing.transcript import Transcript

_UNCERTAIN = (
    "an array is read after a write to another shape of it, which NumPy shares with it only in "
    "some layouts; call .copy() after .reshape()"
)


class Traced(NDArrayOperatorsMixin):
    """The base of the tracers: a run of a formula, and one of its variables."""

    __slots__ = ("_transcript", "_variable")

    def __init__(self, transcript: "Transcript", operand: Any, link: Link | None = None) -> None:
        self._transcript, self._variable = transcript, Variable(operand, link)


transcript_of: "Callable[[Any], Transcript]" = attrgetter("_transcript")
variable_of: Callable[[Any], Variable] = attrgetter("_variable")
#: An operand with the tracer's dtype and shape, which can be had whatever it now holds.
first_of: Callable[[Any], Any] = attrgetter("_variable.first")


def operand_of(tracer: Any) -> Any:
    """The Value or Scalar that a tracer holds at present."""
    try:
        return variable_of(tracer).read()
    except Uncertain:
        raise transcript_of(tracer).noted(TraceError(_UNCERTAIN)) from None


def is_tracer(given: Any) -> bool:
    """Tracers claim to be arrays and numbers, so `isinstance` cannot tell."""
    return issubclass(type(given), Traced)


def is_traced_array(given: Any) -> bool:
    return is_tracer(given) and type(first_of(given)) is Value


def tracer_in(given: Any, depth: int = 6) -> Any:
    """The first tracer in nested tuples, lists, dicts and slices, or None."""
    kind = type(given)
    if issubclass(kind, Traced):
        return given
    if depth and issubclass(kind, tuple | list | dict | slice):
        if kind is slice:
            given = given.start, given.stop, given.step
        for each in dict.values(given) if issubclass(kind, dict) else given:
            if (found := tracer_in(each, depth - 1)) is not None:
                return found
    return None


def has_shapes(tracer: Any) -> bool:
    return transcript_of(tracer).recording.given is not None


def need_shapes(tracer: Any) -> None:
    if not has_shapes(tracer):
        raise transcript_of(tracer).noted(NeedsShapes(NOT_ELEMENTWISE))


def refuse(tracer: Any, what: str, instead: str = OUTSIDE) -> NoReturn:
    """Raise an error that ends the trace, even if the formula catches it."""
    raise transcript_of(tracer).noted(TraceError(f"{what} cannot be traced; {instead}"))
