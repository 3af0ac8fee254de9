"""Rebuilds nested tuples and lists quickly, with new values in a few places."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

Filler = Callable[[Sequence[Any]], Any]


def filler(given: Any, kind: type, position_of: Callable[[Any], int]) -> Filler:
    """A function from some values to `given`, with one of them for each item of this kind.

    The parts that hold no such item are shared, and not copied.
    """

    def of_part(part: Any) -> Filler | None:
        if type(part) is kind:
            return operator.itemgetter(position_of(part))
        if not issubclass(own := type(part), tuple | list):
            return None
        varying = [(k, fill) for k, each in enumerate(part) if (fill := of_part(each))]

        def fill_part(values: Sequence[Any]) -> Any:
            items = list(part)
            for k, fill in varying:
                items[k] = fill(values)
            return items if own is list else tuple.__new__(own, items)  # type: ignore[type-var]

        return fill_part if varying else None

    return of_part(given) or (lambda _: given)
