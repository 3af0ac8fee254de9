"""The containers that a formula returns its results in, in a form that Dynamo can trace."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from registry.formula.structures import Constant, Structure

#: `("result", position)`, `("constant", value)`, or a container's class, keys and parts.
Nest = tuple[Any, ...]
#: The Nests by name. Dynamo can read a class from a module, but not from a constant's value.
_kept = ModuleType("nests")
_names: dict[Any, str] = {}


def name_for(structure: Structure | Constant, positions: Sequence[int]) -> str:
    """What `filled` knows a structure by. `positions` has that of each leaf among the results."""
    name = _names.setdefault((structure, *positions), f"nest_{len(_names)}")
    vars(_kept).setdefault(name, _nest(structure, iter(positions)))
    return name


def filled(name: str, results: Sequence[Any]) -> Any:
    return _filled(getattr(_kept, name), results)


def _nest(structure: Structure | Constant, positions: Iterator[int]) -> Nest:
    if isinstance(structure, Constant):
        return "constant", structure.value
    if structure.kind is None:
        return "result", next(positions)
    return (
        structure.kind,
        structure.keys,
        tuple([_nest(each, positions) for each in structure.parts]),
    )


def _filled(nest: Nest, results: Sequence[Any]) -> Any:
    kind = nest[0]
    if isinstance(kind, str):
        return results[nest[1]] if kind == "result" else nest[1]
    parts = [_filled(each, results) for each in nest[2]]
    if kind is tuple or kind is list:
        return kind(parts)
    if issubclass(kind, tuple):
        return kind(*parts)
    named = {key: parts[k] for k, key in enumerate(nest[1])}
    if issubclass(kind, dict):
        return kind(named)
    made = kind.__new__(kind)  # its `__init__` has run already, on the formula's values
    for name, each in named.items():
        object.__setattr__(made, name, each)
    return made
