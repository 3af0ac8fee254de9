"""Sets of elements, as binary decision diagrams over the conditions that a function has tested.

Equal sets are then one number. So the elements that leave an `if` are known to be those that
entered it, and a variable that each path assigns is known to be bound.
"""

from functools import cache, reduce
from typing import Any, TypeAlias

Mask: TypeAlias = int
NONE, ALL = 0, 1


class Masks:
    """The masks of one trace. The newest condition is tested first, so that masks share parts."""

    def __init__(self) -> None:
        #: For each mask: its first condition's number, and the masks for when that holds and not.
        self._nodes: list[tuple[int, Mask, Mask]] = [(-1, NONE, NONE), (-1, ALL, ALL)]
        self._numbers: dict[tuple[int, Mask, Mask], Mask] = {}
        self._conditions: list[Any] = []
        self._known: dict[object, Mask] = {}
        self.choose, self.simplified = cache(self._choose), cache(self._simplified)

    def where(self, condition: Any, key: object) -> Mask:
        """The elements for which a condition holds. Conditions with one `key` are the same."""
        if key not in self._known:
            self._known[key] = self._node(len(self._conditions), ALL, NONE)
            self._conditions.append(condition)
        return self._known[key]

    def parts(self, mask: Mask) -> tuple[Any, Mask, Mask]:
        """A mask's first condition, and the masks for when it holds and for when it does not."""
        number, yes, no = self._nodes[mask]
        return self._conditions[number], yes, no

    def both(self, a: Mask, b: Mask) -> Mask:
        return self.choose(a, b, NONE)

    def without(self, a: Mask, b: Mask) -> Mask:
        return self.choose(b, NONE, a)

    def union(self, *masks: Mask) -> Mask:
        return reduce(lambda a, b: self.choose(a, ALL, b), masks, NONE)

    def _node(self, number: int, yes: Mask, no: Mask) -> Mask:
        if yes == no:
            return yes
        mask = self._numbers.setdefault((number, yes, no), len(self._nodes))
        if mask == len(self._nodes):
            self._nodes.append((number, yes, no))
        return mask

    def _split(self, *masks: Mask) -> tuple[int, list[Mask], list[Mask]]:
        """The newest condition of any mask, and each of them when it holds and when not."""
        nodes = [self._nodes[each] for each in masks]
        first = max(number for number, _, _ in nodes)
        yes, no = (
            [own[side] if own[0] == first else k for own, k in zip(nodes, masks, strict=True)]
            for side in (1, 2)
        )
        return first, yes, no

    def _choose(self, test: Mask, yes: Mask, no: Mask) -> Mask:
        """The elements of `yes` that are in `test`, and those of `no` that are not."""
        if test in (NONE, ALL) or yes == no:
            return no if test == NONE else yes
        first, holds, fails = self._split(test, yes, no)
        return self._node(first, self.choose(*holds), self.choose(*fails))

    def _simplified(self, mask: Mask, within: Mask) -> Mask:
        """A mask with fewer conditions, which has the same elements of `within`."""
        if mask in (NONE, ALL) or within in (NONE, ALL):
            return mask
        first, holds, fails = self._split(mask, within)
        if NONE in (holds[1], fails[1]):
            return self.simplified(*(fails if holds[1] == NONE else holds))
        if holds[0] == fails[0]:
            return self.simplified(mask, self.union(holds[1], fails[1]))
        return self._node(first, self.simplified(*holds), self.simplified(*fails))
