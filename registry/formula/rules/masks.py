"""`x[mask]`, whose length depends on the data.

It is traced as all of x, with the mask beside it: a *picked* Value. Arithmetic runs on every
element, and the mask takes effect where the result is assigned back or reduced. The mask's axes
are the first of the Value's, and together stand for the first axis of NumPy's array.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.core.dtypes import Shape
from registry.core.errors import TraceError
from registry.formula.recorder.operands import NOT_ELEMENTWISE, NeedsShapes
from registry.formula.recorder.primitives import reshaped
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.rules.ufunc_rules import RULES
from registry.formula.structures import leaves_of, mapped

DEPENDS_ON_THE_DATA = (
    "cannot be traced, since its size depends on the data; assign it back, as in "
    "y[mask] = f(x[mask]), or reduce it, or write np.where(mask, a, b)"
)
#: These need no flat array, whatever the mask's rank. So do the ufuncs.
_ELEMENTWISE = """
    where select clip round around astype asarray copy real nan_to_num sinc isclose result_type
    zeros_like ones_like empty_like full_like
""".split()
_PASS_A_MASK_ON = ("select", "convert", "view", "reshape")


def shape_of(x: Value) -> Shape:
    """A Value's shape as rules see it. If it is picked, it has a row for each place in the mask."""
    if x.picked is None:
        return x.shape
    return math.prod(x.picked.shape), *x.shape[len(x.picked.shape) :]


def aligned(mask: Value, x: Value) -> Any:
    """The mask, with its axes on the first of x's."""
    if mask.recording.given is None:
        return mask
    return reshaped(mask, mask.shape + (1,) * (len(x.shape) - len(mask.shape)))


def count(_: Recording, mask: Any) -> Any:
    return np.count_nonzero(mask)


def applied(
    name: str, rule: Callable[..., Any], recording: Recording, args: Any, named: Any
) -> Any:
    """What a rule gives for arguments of which some are picked, and the mask of each result."""
    values = [each for each in leaves_of((args, named)) if type(each) is Value]
    picked = [each for each in values if each.picked is not None]
    mask: Any = picked[0].picked
    refusal = TraceError(f"{name} of x[mask] {DEPENDS_ON_THE_DATA}")
    if any(each.picked.index != mask.index for each in picked):  # type: ignore[union-attr]
        raise TraceError(f"{name} of arrays from two different masks {DEPENDS_ON_THE_DATA}")
    is_elementwise = name.removesuffix(" in place") in (*RULES, *_ELEMENTWISE)
    given = [each for each in leaves_of((args, named)) if not isinstance(each, type)]
    whole = [each for each in given if type(each) is not Value or each.picked is None]
    if recording.given is None:
        if any(each.spans if type(each) is Value else hasattr(each, "__len__") for each in whole):
            raise NeedsShapes(NOT_ELEMENTWISE)
        recording.require_same_shapes(*(each.spans for each in picked))
    else:
        ranks = {len(shape_of(each)) for each in picked}
        others = max((len(getattr(each, "shape", ())) for each in whole), default=0)
        if not is_elementwise or len(ranks) > 1 or others >= max(ranks):
            return _by_rows(rule, mask, args, named, refusal)
    return mapped(lambda each: _marked(each, mask), rule(recording, *args, **named))


def _marked(result: Any, mask: Value) -> Any:
    if type(result) is not Value:
        return result
    made = result.copy()
    made.picked = mask
    return made


def _by_rows(rule: Callable[..., Any], mask: Value, args: Any, named: Any, refusal: Any) -> Any:
    """Apply any rule that keeps the rows apart or reduces them, with the mask's axes merged."""
    recording, rows = mask.recording, reshaped(mask, (math.prod(mask.shape),))
    seeds = {rows.index}

    def flat(given: Any) -> Any:
        if type(given) is not Value or given.picked is None:
            return given
        made = reshaped(given, shape_of(given))
        made.picked = rows
        seeds.add(made.index)
        return made

    args, named = mapped(flat, (args, named))
    recording.rows = rows
    try:
        made = rule(recording, *args, **named)
    except ValueError:
        raise refusal from None
    finally:
        recording.rows = None
    results = [each.index for each in leaves_of(made) if type(each) is Value]
    if (by_row := _nodes_by_row(rows, seeds, results)) is None:
        raise refusal

    def restored(result: Any) -> Any:
        if type(result) is not Value:
            return result
        if result.index not in by_row:
            return result.copy()
        return _marked(reshaped(result, mask.shape + result.shape[1:]), mask)

    return mapped(restored, made)


def _nodes_by_row(rows: Value, seeds: set[int], results: Sequence[int]) -> set[int] | None:
    """The nodes that have a row for each of the seeds'. None if a step mixes up the rows."""
    recording = rows.recording
    nodes, shapes = recording.nodes, recording.shapes
    needed, found = set(results), set(seeds)
    for index in reversed(range(min(seeds), len(nodes))):
        if index in needed and index not in seeds:
            needed.update(nodes[index].args)
    for index in sorted(needed - seeds):
        op, _, args, how = nodes[index]
        own, shape = [each for each in args if each in found], shapes[index]
        joins_rows = op == "reduce" and 0 in how.axes
        if own and joins_rows and not _is_masked(recording, args[0], rows.index):
            return None
        if not own or joins_rows:
            continue
        if op == "view" and args[0] in found:
            column = [row[:1] for row in how.steps]
            keeps = column == [(1,)] + [(0,)] * len(column[1:]) and not any(how.steps[0][1:])
        elif op in ("reshape", "reduce", "matmul"):
            keeps = own == [args[0]]
        else:
            others = [each for each in args[op in ("view", "search") :] if each not in found]
            keeps = all(len(shapes[each]) == len(shape) for each in own)
            keeps &= op != "search" or args[0] not in found
            keeps &= not any(_varies_by_row(recording, each, shape) for each in others)
            keeps &= op != "scatter" and not (op == "scan" and how.axis == 0)
        if not keeps or shape[:1] != shapes[own[0]][:1]:
            return None
        found.add(index)
    return found


def _is_masked(recording: Recording, index: int, rows: int) -> bool:
    """Whether a node that is reduced is made of the mask, or of a choice by it."""
    op, _, args, _ = recording.nodes[index]
    sources = args if op == "and" else args[:1] if op in _PASS_A_MASK_ON else ()
    return index == rows or any(_is_masked(recording, each, rows) for each in sources)


def _varies_by_row(recording: Recording, index: int, shape: Shape) -> bool:
    node, own = recording.nodes[index], recording.shapes[index]
    is_broadcast = node.op == "view" and node.value.is_slicing and 0 in node.value.repeated_axes
    return len(own) == len(shape) and own[0] != 1 and not is_broadcast
