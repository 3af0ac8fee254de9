"""Python's objects that a function may build from numbers that vary, but may not look into."""

from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from registry.core.errors import TraceError


class Opaque:
    """Stands for an object whose contents tracing does not know. Any question is a refusal."""

    advice: ClassVar[str]

    def refuse(self, *_: Any) -> NoReturn:
        raise TraceError(self.advice)

    __bool__ = __len__ = __iter__ = __contains__ = __getitem__ = __eq__ = __hash__ = refuse


class Message(Opaque):
    """A string with "..." for each value that varies, which serves only to raise an error with."""

    advice = "the text of a value that varies can only be an error's message; use arithmetic"

    def __init__(self, text: str = "...") -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __add__(self, other: Any) -> "Message":
        return Message(f"{self}{other}")

    def __radd__(self, other: Any) -> "Message":
        return Message(f"{other}{self}")


@dataclass(frozen=True, eq=False)
class VaryingSet(Opaque):
    """A set of which any two members may turn out to be equal."""

    members: tuple[Any, ...]

    advice = "a set of values that vary can only be tested with `in`; use a tuple"
