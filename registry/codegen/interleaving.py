"""Finds the operands of a stage that interleave in memory, as the channels of a pixel do.

It is a guess, for arrays in C order. A kernel gets a faster loop for it, which a launch uses only
if the strides bear it out.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from registry.codegen.stages import Access, Box, Constant
from registry.formula.shapes.sizes import MOST_CHANNELS, is_unit, literal, polynomial_of, weight


def interleaved(boxes: Sequence[Box], folds: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    """The positions of each set's operands, in the order of memory. Inputs are first."""
    box = max(boxes, key=lambda each: weight(*each.shape), default=None)
    longer = [k for k, size in enumerate(box.shape if box else ()) if not is_unit(size)]
    if not box or not longer:
        return ()
    stored = {
        k: each
        for k, (each, fold) in enumerate(zip(box.outputs, folds, strict=True), len(box.inputs))
        if not fold
    }
    return (*_sets(dict(enumerate(box.inputs)), longer[-1]), *_sets(stored, longer[-1]))


def _sets(accesses: Mapping[int, Access | Constant], line: int) -> Iterator[tuple[int, ...]]:
    """Those among some accesses, when a vector's lanes lie along the domain's axis `line`."""
    places: dict[tuple[Any, ...], tuple[int, Any, Any]] = {}
    for k, own in accesses.items():
        if isinstance(own, Constant) or not own.buffer or own.type[0] == "c":
            continue
        if own.positions and not any(each.lookups for each in own.positions):
            strides = [math.prod(own.shape[axis + 1 :]) for axis in range(len(own.shape))]
            terms = zip(*((each.offset, *each.steps) for each in own.positions), strict=True)
            offset, *steps = (sum(map(math.prod, zip(n, strides, strict=True))) for n in terms)
            alike = own.buffer, *map(polynomial_of, steps)
            places[alike, polynomial_of(offset)] = k, offset, steps[line]

    def run_from(alike: Any, offset: Any, most: int) -> list[Any]:
        keys = [(alike, polynomial_of(offset + k)) for k in range(most)]
        return keys[: next((k for k, key in enumerate(keys) if key not in places), most)]

    for (alike, _), (_, offset, step) in sorted(places.items(), key=lambda k: weight(k[1][1])):
        # A step that is a size is taken to be the number of channels that the formula reads.
        count = literal(step)
        keys = run_from(alike, offset, min(MOST_CHANNELS + 1, count or MOST_CHANNELS + 1))
        if 1 < len(keys) <= MOST_CHANNELS and count in (None, len(keys)):
            yield tuple(places.pop(key)[0] for key in keys)
