"""Sample shapes for an array formula, where there is no call: in a lookup, a build or a check.

Kernels depend on no size, but on which arrays are broadcast. The op's variants may say; otherwise
the usual arrangements are tried in turn.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import Shape
from registry.core.errors import DTypeError, RegistryError, TraceError
from registry.dispatch.reference import NUMBERS_BY_TYPE
from registry.formula.formula import Formula, Kinds, Option
from registry.formula.recorder.array_trace import ArrayTrace

#: For the first array. The sizes differ, so that no two axes are taken for one another.
_SHAPES = (10, 96), (96,), (6, 10, 96), (2, 32, 10, 96), (10, 3), (10, 4), (14, 10, 3)
_MOST_TRIES, _MOST_SAMPLES = 40, 3
_INDICES = np.dtype("int64")


class Sample(NamedTuple):
    kinds: Kinds
    #: The shape of each array, and the value of each other parameter.
    given: list[Any]
    trace: ArrayTrace


class Shaped(NamedTuple):
    """A variant's entry for an array whose shape it gives. The dtype may be left to the key."""

    shape: Shape
    dtype: Any = None


def dtypes_in(variant: Mapping[str, Any]) -> dict[str, Any]:
    """The variant without its shapes."""
    shaped = {name: each.dtype for name, each in variant.items() if isinstance(each, Shaped)}
    return {k: v for k, v in {**variant, **shaped}.items() if v is not None or k not in shaped}


def samples(formula: Formula, kinds: Kinds, variant: Mapping[str, Any]) -> Iterator[Sample]:
    """Calls that can be traced. If none can and shapes are not to blame, it raises the reason."""
    errors: list[RegistryError] = []
    is_given = any(isinstance(each, Shaped) for each in variant.values())
    found = 0
    for first in _SHAPES[: 1 if is_given else None]:
        earlier = found
        options = [_options(formula, k, kind, variant, first) for k, kind in enumerate(kinds)]
        for choice in itertools.islice(itertools.product(*options), _MOST_TRIES):
            own, given = tuple(kind for kind, _ in choice), [value for _, value in choice]
            try:
                trace = formula.trace_shaped(own, given)
            except RegistryError as error:
                errors.append(error)
                continue
            has_guessed = any(a is _INDICES and b is not a for a, b in zip(own, kinds, strict=True))
            if has_guessed and not _looks_up(trace):
                continue
            yield Sample(own, given, trace)
            found += 1
            if earlier or found >= _MOST_SAMPLES:
                break
    # Whatever the formula itself raises, as by an `assert`, may be about shapes.
    refusals = [
        each for each in errors if isinstance(each.__cause__ or each, TraceError | DTypeError)
    ]
    if not found and (is_given or refusals):
        raise (refusals or errors)[0]


def _looks_up(trace: ArrayTrace) -> bool:
    return any(node.op == "view" and node.value.lookups for node in trace.nodes)


def _options(
    formula: Formula, k: int, kind: Any, variant: Mapping[str, Any], first: Shape
) -> list[tuple[Any, Any]]:
    """The kinds and values to try for a parameter, the likeliest first."""
    parameter = formula.parameters[k]
    chosen = variant.get(parameter.name, parameter.default)
    if isinstance(kind, Option):
        return [(kind, kind.value)]
    if not isinstance(kind, np.dtype):
        return [(kind, kind(chosen if isinstance(chosen, int | float) else NUMBERS_BY_TYPE[kind]))]
    if isinstance(chosen, Shaped):
        return [(kind, chosen.shape)]
    if k == 0:
        return [(kind, first)]
    if type(chosen) in (int, float):
        return [(type(chosen), chosen)]
    options = [(kind, shape) for shape in (first[-1:], first, first[:-1], (first[-1], 6))]
    if parameter.name not in variant:
        options += [(_INDICES, first[:-1]), (_INDICES, first)]
    return options
