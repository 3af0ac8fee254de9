"""Puts the nodes of a formula that has control flow into nested blocks of statements.

A loop's nodes go inside it. Costly nodes that only one side of a branch needs go in a block that is
skipped when no lane takes that side.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from registry.formula.expression import Node

#: A side of a branch: the node of its mask, and whether that is true there.
Side = tuple[int, bool]
#: Below this many vector instructions, a side costs less than the test that would skip it.
_WORTH_SKIPPING = 14


class Let(NamedTuple):
    node: int
    kind: str = "let"


class Skippable(NamedTuple):
    """Statements for the lanes on all of some sides. `nodes` are those that they define."""

    sides: tuple[Side, ...]
    nodes: tuple[int, ...]
    block: "Block"
    kind: str = "skippable"


class Carried(NamedTuple):
    """The nodes of a loop's variable, of its first value, and of that for the next turn."""

    variable: int
    start: int
    following: int


class Repeat(NamedTuple):
    """A loop. Each turn runs `head` and assigns `kept`, and if any lane goes on, does the rest.

    The first of `kept` is the mask of those lanes.
    """

    head: "Block"
    kept: tuple[Carried, ...]
    tail: "Block"
    others: tuple[Carried, ...]
    kind: str = "repeat"


Block = tuple[Let | Skippable | Repeat, ...]


def _carried(loop: Node) -> list[Carried]:
    return [Carried(*loop.args[k : k + 3]) for k in range(0, len(loop.args), 3)]


class _Planner:
    def __init__(self, nodes: Sequence[Node], cost: Callable[[Node], int]) -> None:
        self._nodes, self._cost = nodes, cost
        #: For each node, the variables of the loops around it that it depends on.
        self._changes: list[frozenset[int]] = []
        for index, node in enumerate(nodes):
            found = frozenset[int]().union(*(self._changes[arg] for arg in node.args))
            own = {each.variable for each in _carried(node)} if node.op == "loop" else set()
            self._changes.append(frozenset([index]) if node.op == "carried" else found - own)
        self._reads = list(map(self._read_by, nodes))
        self._done = {k for k, node in enumerate(nodes) if node.op == "carried"}

    def _read_by(self, node: Node) -> Sequence[int]:
        """The nodes that must come before one. A loop's are all that it reads from outside."""
        if node.op != "loop":
            return node.args
        variables = {each.variable for each in _carried(node)}
        seen, outside = set[int](), dict.fromkeys(each.start for each in _carried(node))
        pending = [each.following for each in _carried(node)]
        while pending:
            if (index := pending.pop()) in seen:
                continue
            seen.add(index)
            if self._changes[index].isdisjoint(variables):
                outside[index] = None
            else:
                pending += self._read_by(self._nodes[index])
        return list(outside)

    def _behind(self, roots: Iterable[int], enters: Callable[[int], bool]) -> list[int]:
        """The nodes still to place that some roots need, as far as `enters` allows, in order."""
        found, pending = set[int](), list(roots)
        while pending:
            if (index := pending.pop()) not in found and index not in self._done and enters(index):
                found.add(index)
                pending += self._reads[index]
        return sorted(found)

    def _sides(self, roots: Sequence[int]) -> dict[int, frozenset[Side]]:
        """For each node, the sides that a lane must be on to need it."""
        sides = dict.fromkeys(roots, frozenset[Side]())
        for index in reversed(self._behind(roots, lambda _: True)):
            for position, arg in enumerate(reads := self._reads[index]):
                is_side = self._nodes[index].op == "branch" and position
                own = sides[index] | ({(reads[0], position == 1)} if is_side else set())
                sides[arg] = sides.get(arg, own) & own
        return sides

    def block(self, roots: Sequence[int]) -> Block:
        return self._placed(roots, self._sides(roots), ())

    def _placed(
        self, roots: Sequence[int], sides: dict[int, frozenset[Side]], around: tuple[Side, ...]
    ) -> Block:
        made: list[Let | Skippable | Repeat] = []
        pending = list(reversed(roots))
        while pending:
            if (index := pending[-1]) in self._done:
                pending.pop()
                continue
            node = self._nodes[index]
            if not (waiting := [k for k in self._reads[index] if k not in self._done]):
                made.append(self._repeat(node) if node.op == "loop" else Let(index))
                self._done.add(index)
                continue
            side = node.args[0], node.op == "branch" and waiting[0] == node.args[1]
            inside = (*around, side)
            own = (
                {k for k in sides if sides[k].issuperset(inside)} if node.op == "branch" else set()
            )
            first = self._behind(waiting[:1], own.__contains__)
            if side in around or sum(self._cost(self._nodes[k]) for k in first) < _WORTH_SKIPPING:
                pending.append(waiting[0])
            elif outside := {arg for k in first for arg in self._reads[k]} - own - self._done:
                pending += sorted(outside, reverse=True)
            else:
                ready = set(first)
                for k in sorted(own - self._done):  # other selects may have the same mask
                    if all(arg in ready or arg in self._done for arg in self._reads[k]):
                        ready.add(k)
                block = self._placed([waiting[0], *sorted(ready, reverse=True)], sides, inside)
                defined = tuple(k for k in sorted(ready) if self._nodes[k].op != "loop")
                made.append(Skippable(inside, defined, block))
        return tuple(made)

    def _repeat(self, loop: Node) -> Repeat:
        carried = _carried(loop)
        kept, others = carried[: loop.value], carried[loop.value :]
        sides = self._sides([each.following for each in carried])
        head, tail = (self._placed([k.following for k in own], sides, ()) for own in (kept, others))
        return Repeat(head, tuple(kept), tail, tuple(others))


def planned(nodes: Sequence[Node], results: Sequence[int], cost: Callable[[Node], int]) -> Block:
    """The statements that compute the results of some lowered nodes."""
    constants = [index for index, node in enumerate(nodes) if node.op == "constant"]
    return _Planner(nodes, cost).block([*constants, *results])
