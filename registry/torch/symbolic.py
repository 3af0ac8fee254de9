"""Shapes of results when torch's sizes are symbols, as under `torch.compile(dynamic=True)`.

A formula's own sizes are polynomials in its arrays' sizes. Evaluated on torch's symbols, they give
torch's expressions, and the formula's guards become the captured program's.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from registry.core.dtypes import Shape
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.shapes.polynomials import evaluated, values_of
from registry.formula.shapes.sizes import evaluator

_TYPES = {torch.SymInt: int, torch.SymFloat: float}
_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}
#: Stands for a number that depends on the data, as the length of `x[mask]` does.
_UNKNOWN = 7


def is_symbolic(shapes: Sequence[Shape], numbers: Sequence[Any]) -> bool:
    return any(type(each) in _TYPES for own in (*shapes, numbers) for each in own)


def hints(numbers: Sequence[Any]) -> tuple[Any, ...]:
    """The present values of some symbols, with no guard. What follows needs another guard."""
    return tuple(_hint(each) if type(each) in _TYPES else each for each in numbers)


def _hint(symbol: Any) -> Any:
    return _TYPES[type(symbol)](_UNKNOWN if symbol.node.hint is None else symbol.node.hint)


def pinned(numbers: Sequence[Any]) -> tuple[Any, ...]:
    """The present values of some symbols, which the captured program is then specialized on."""
    return tuple(_TYPES[type(each)](each) if type(each) in _TYPES else each for each in numbers)


def result_shapes(trace: ArrayTrace, given: Sequence[Any]) -> Sequence[Shape]:
    """The symbolic shapes of a trace's results. `given` has each array's shape and each number."""
    for host, value in trace.guards:
        if not isinstance(value, type):  # that of a number, on which no shape depends
            try:
                found = host(given)
            except (TypeError, AttributeError):  # NumPy does not take torch's symbols
                found = host([pinned(k) if type(k) is tuple else pinned([k])[0] for k in given])
            is_flag = isinstance(found, torch.SymBool)  # which torch cannot compare with a bool
            _require((found if value else torch.sym_not(found)) if is_flag else found == value)
    atoms, guards = trace.symbols.validity
    values = values_of(atoms, trace.shapes_in(given))
    for polynomial, relation in guards:
        _require(_RELATIONS[relation](evaluated(polynomial, values), 0))
    shapes = tuple(shape for shape, _ in trace.types)
    return evaluator(shapes)(values)  # type: ignore[no-any-return]


def _require(condition: Any) -> None:
    """Guard on a condition. If it depends on the data, the captured program checks it."""
    if isinstance(condition, torch.SymBool):
        torch._check(condition)  # noqa: SLF001
