"""Which of a formula's arrays share memory, so that a write to one shows in the others."""

from collections.abc import Callable
from typing import Any, NamedTuple

from registry.formula.recorder.values import Value


class Link(NamedTuple):
    """How a view follows from the array that it is a view of."""

    base: "Variable"
    #: From the base's value to the view's.
    read: Callable[[Value], Value]
    #: From the base's value and the view's new one to the base's new one. None for a reshape, which
    #: shares memory only in some layouts, so that no answer would be NumPy's for every input.
    write: Callable[[Value, Value], Value] | None


class Uncertain(Exception):
    """An array was read whose contents depend on whether a reshape made a copy."""


class Variable:
    """What one array of a formula holds at present."""

    def __init__(self, value: Any, link: Link | None = None) -> None:
        self._value, self._link = value, link
        #: Every later value has this one's dtype and shape.
        self.first, self.is_view = value, link is not None
        #: Whether NumPy would have an array here even at rank 0, and not a scalar.
        self.is_array = False
        #: Whether it is `x.flat`.
        self.is_flat = False
        #: The value of the base that this one follows from.
        self._source = link.base.read() if link else None

    @property
    def root(self) -> "Variable":
        """The array that owns the memory."""
        return self._link.base.root if self._link else self

    def read(self) -> Any:
        if (link := self._link) and (now := link.base.peek()) is not self._source:
            self._value = link.read(now) if link.write and now is not None else None
            self._source = now
        if self._value is None:
            raise Uncertain
        return self._value

    def peek(self) -> Any:
        """The present value, or None where that depends on whether a reshape made a copy."""
        try:
            return self.read()
        except Uncertain:
            return None

    def write(self, value: Value | None) -> None:
        if link := self._link:
            before = link.base.peek()
            is_known = before is not None and value is not None
            link.base.write(link.write(before, value) if link.write and is_known else None)  # type: ignore[arg-type]
            self._source = link.base.peek()
        self._value = value
