"""Nests of tuples, lists, dicts and records, taken apart into their leaves and put together."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple


class Structure(NamedTuple):
    """A nest without its leaves."""

    #: The container's class, or None for a leaf.
    kind: type | None
    keys: tuple[Any, ...] = ()
    parts: tuple["Structure | Constant", ...] = ()

    def filled(self, leaves: Iterator[Any]) -> Any:
        """The nest, with the next of `leaves` for each of its own."""
        kind: Any = self.kind
        if kind is None:
            return next(leaves)
        parts = [each.filled(leaves) for each in self.parts]
        if kind in _MAPPINGS:
            return kind(zip(self.keys, parts, strict=True))
        if issubclass(kind, tuple | list):
            return kind(parts) if kind in (tuple, list) else tuple.__new__(kind, parts)
        made = kind.__new__(kind)
        for name, each in zip(self.keys, parts, strict=True):
            object.__setattr__(made, name, each)
        return made

    def paths(self, start: str = "") -> Iterator[str]:
        """For each leaf, the keys that lead to it."""
        if self.kind is None:
            yield start
        for key, each in zip(self.keys or range(len(self.parts)), self.parts, strict=True):
            if isinstance(each, Structure):
                yield from each.paths(f"{start} {key}")


class Constant:
    """A part of a nest that is no leaf. Unless it is plain data, it equals only itself."""

    def __init__(self, value: Any) -> None:
        is_plain = type(value) in (str, bytes, bool, int, float, complex, range, slice)
        self.value, self._key = value, repr(value) if is_plain else id(value)

    def filled(self, _leaves: Iterator[Any]) -> Any:
        return self.value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.value,)


LEAF = Structure(None)
_MAPPINGS = dict, OrderedDict


def items_of(given: Any) -> tuple[tuple[Any, ...], Iterable[Any]] | None:
    """The keys and the items of a container. None for anything else."""
    kind = type(given)
    if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return (), given
    if kind is SimpleNamespace:
        kind, given = dict, vars(given)
    elif dataclasses.is_dataclass(kind):
        names = getattr(given, "__dict__", None) or [k.name for k in dataclasses.fields(kind)]
        kind, given = dict, {name: getattr(given, name) for name in names}
    return (tuple(given), given.values()) if kind in _MAPPINGS else None


def flattened(given: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Any:
    """The Structure or the Constant of a value, whose leaves are appended to the list."""
    if is_leaf(given):
        leaves.append(given)
        return LEAF
    if (items := items_of(given)) is None:
        return Constant(given)
    parts = tuple([flattened(each, is_leaf, leaves) for each in items[1]])
    return Structure(type(given), items[0], parts)


def mapped(function: Callable[[Any], Any], given: Any) -> Any:
    """A call's arguments, with a function applied to each. It is tried on a whole list first."""
    if (made := function(given)) is not given:
        return made
    if type(given) is dict:
        return {name: mapped(function, each) for name, each in given.items()}
    if type(given) is slice:
        return slice(*mapped(function, (given.start, given.stop, given.step)))
    if type(given) in (tuple, list):
        items = [mapped(function, each) for each in given]
        if any(new is not old for new, old in zip(items, given, strict=True)):
            return type(given)(items)
    return given


def leaves_of(given: Any) -> Iterator[Any]:
    """What is in a call's arguments, through the containers that `mapped` enters."""
    if type(given) is slice:
        given = given.start, given.stop, given.step
    if type(given) in (tuple, list, dict):
        for each in given.values() if type(given) is dict else given:
            yield from leaves_of(each)
    else:
        yield given
