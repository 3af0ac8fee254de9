"""Chooses which nodes of an array formula are stored. Every other is computed where it is read.

The choice goes by the `weight` of sizes and not by their values, so that a new size needs no new
kernel.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from registry.codegen.lowering import cost_of
from registry.core.dtypes import HALVES, NAMES, numpy_type
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.recorder.operands import fitted
from registry.formula.shapes.index_maps import Region, Span, lengths
from registry.formula.shapes.sizes import literal, same, weight

MOVES = ("view", "reshape", "paste")
NUMBERS = ("constant", "scalar", "size")
#: Each is a call of the built-in op of its name.
CALLS = ("matmul", "scan", "rank", "search")
ALWAYS_STORED = ("reduce", "scatter", *CALLS)
#: The costs, in vector instructions, from which a value is stored rather than computed again: when
#: it is broadcast, when overlapping views read it, and when several stages do.
_FOR_BROADCAST, _FOR_VIEWS, _FOR_STAGES = 4, 8, 30
_MATH = 16


class Fusion:
    """`forced` has the nodes that have turned out to need a buffer."""

    def __init__(self, trace: ArrayTrace, forced: Collection[int]) -> None:
        self._nodes, self._shapes = nodes, _ = trace.nodes, trace.shapes
        outputs = [node for node, _ in trace.outputs]
        self.live = sorted(self._reached(outputs, lambda _: True))
        self._weights = {node: weight(*self._shapes[node]) for node in self.live}
        self._readers: dict[int, list[int]] = defaultdict(list)
        for node in self.live:
            for arg in dict.fromkeys(nodes[node].args):
                self._readers[arg].append(node)
        #: The inputs too, which are in memory from the start.
        self.stored = {k for k in self.live if nodes[k].op in ("input", *ALWAYS_STORED)}
        self.stored.update(forced)
        self.forced = forced
        self._types: dict[int, str | None] = {}
        for node in self.live:
            self._store_operands(node)
            if node not in self.stored and self._is_read_again(node):
                self.stored.add(node)
                self._types.clear()
        self._keep_between_stages(outputs)
        self._types.clear()

    def _reached(self, roots: Collection[int], enters: Callable[[int], bool]) -> set[int]:
        """The roots and the nodes behind them, as far as `enters` allows."""
        found, pending = set[int](), list(roots)
        while pending:
            if (node := pending.pop()) not in found and enters(node):
                found.add(node)
                pending += self._nodes[node].args
        return found

    def storage(self, node: int) -> str | None:
        """The type in memory of a node that only moves stored elements and constants about.

        It is "" if there are only constants, and None if the node computes.
        """
        pending = [node]
        while node not in self._types:
            at = pending[-1]
            op, code, args, value = self._nodes[at]
            sources = () if at in self.stored or op not in MOVES else args[: 1 + (op == "paste")]
            if unknown := [each for each in sources if each not in self._types]:
                pending += unknown
                continue
            if sources:
                types = {self._types[each] for each in sources} - {""} or {""}
                own = types.pop() if len(types) == 1 else None
                fills = [each for each in sources if own in HALVES and not self._types[each]]
                self._types[at] = own if all(self._fits(each, own) for each in fills) else None
            elif at in self.stored or op == "iota":
                self._types[at] = value[1] if op == "input" else code
            else:
                self._types[at] = "" if op == "constant" else None
            pending.pop()
        return self._types[node]

    def _fits(self, node: int, code: Any) -> bool:
        """Whether a movement of constants has the same values when it is stored in a type."""
        nodes = [self._nodes[each] for each in self._reached([node], lambda _: True)]
        numbers = [each.value for each in nodes if each.op == "constant"]
        return all(float(fitted(each, numpy_type(NAMES[code]))) == each for each in numbers)

    def _costs(self, node: int) -> list[int]:
        """Those of the steps that compute a node. There are none if it reads no array."""
        cone = self._reached([node], lambda each: each not in self.stored)
        nodes = [self._nodes[each] for each in cone]
        if all(each.op != "iota" and self.stored.isdisjoint(each.args) for each in nodes):
            return []
        # A wide type would halve the lanes of a stage that has no other use for it.
        narrows = self._nodes[node].type[1:] != "64"
        return [
            _FOR_BROADCAST * narrows * any(self._nodes[k].type[1:] == "64" for k in each.args)
            or cost_of(each) * (each.op not in NUMBERS)
            for each in nodes
        ]

    def _store_operands(self, node: int) -> None:
        op, _, args, _ = self._nodes[node]
        needed = list(args[1:]) if op in ("view", "scatter") else []  # indices
        needed = [each for each in needed if not self.storage(each)]
        if op in CALLS:
            needed = [each for each in args if self.storage(each) != self._nodes[each].type]
        elif op not in ("reshape", *ALWAYS_STORED):
            for arg in args[:1] if op == "view" else args:
                source = self._computing(arg)
                if self._repeats(node, arg) and sum(self._costs(source)) >= _FOR_BROADCAST:
                    needed.append(source)
        if needed:
            self.stored.update(needed)
            self._types.clear()

    def _repeats(self, reader: int, operand: int) -> bool:
        own, size = self._nodes[reader], self._weights[operand]
        if own.op == "paste" and operand == own.args[1]:
            return weight(*lengths(own.value)) > size
        looks_up = own.op == "view" and bool(own.value.lookups)  # a table is most often the smaller
        return self._weights[reader] + looks_up > size

    def _computing(self, node: int) -> int:
        """The node behind any views and reshapes of it that leave out none of its elements."""
        while node not in self.stored and self._nodes[node].op in ("view", "reshape"):
            source = self._nodes[node].args[0]
            if self._nodes[node].op == "view" and self._weights[source] > self._weights[node]:
                break
            node = source
        return node

    def _is_read_again(self, node: int) -> bool:
        """Whether computing it for each of its overlapping views costs more than storing it."""
        if self._nodes[node].op in ("view", "reshape") or self.storage(node) is not None:
            return False
        views, pending, size = 0, [node], self._weights[node]
        while pending:
            readers = self._readers[at := pending.pop()]
            moves = [each for each in readers if self._nodes[each].op in MOVES]
            views += len(moves) < len(readers) and 2 * self._weights[at] > size
            pending += moves
            if views > _FOR_VIEWS:
                break
        return views > 1 and (views - 1) * (sum(self._costs(node)) - 2) >= _FOR_VIEWS

    def _keep_between_stages(self, results: Collection[int]) -> None:
        """Store each costly value that several stages need, such as a softmax's `exp`."""
        users: dict[int, frozenset[int]] = {}
        for node in reversed(self.live):
            through = [
                frozenset([each]) if each in self.stored else users[each]
                for each in self._readers[node]
            ]
            through += [frozenset([-1 - node])] * (node in results)
            users[node] = frozenset().union(*through)
            is_fork = len(users[node]) > 1 and users[node] not in through
            if is_fork and node not in self.stored and self._nodes[node].op not in MOVES:
                costs = self._costs(node)
                if sum(costs) >= _FOR_STAGES or max(costs, default=0) >= _MATH:
                    self.stored.add(node)

    def pieces(self, node: int) -> tuple[int | None, list[tuple[Region, int]]]:
        """What a run of pastes starts from, and their pieces in order.

        The start is None if the pieces cover it, each element once.
        """
        pieces: list[tuple[Region, int]] = []
        start = node
        while self._nodes[start].op == "paste" and (start == node or start not in self.stored):
            _, _, (start, piece), region = self._nodes[start]
            pieces.insert(0, (region, piece))
        regions = [region for region, _ in pieces]
        covered, size = sum(math.prod(lengths(k)) for k in regions), math.prod(self._shapes[node])
        # The lengths of strided pieces are quotients, whose sum only a guard can tell.
        is_strided = any(span.step > 1 for each in regions for span in each)
        is_tiled = covered == size if is_strided else same(covered, size)
        is_tiled = is_tiled and not any(_overlaps(regions))
        return None if is_tiled else start, pieces


def _overlaps(regions: list[Region]) -> Iterator[bool]:
    for k, own in enumerate(regions):
        for other in regions[:k]:
            yield all(map(_meet, own, other))


def _meet(a: Span, b: Span) -> bool:
    """Whether two spans may have a position in common."""
    if same(a, b) or literal((a.start - b.start) % math.gcd(a.step, b.step)):
        return same(a, b)
    a, b = sorted((a, b), key=lambda each: weight(each.start))
    return b.start <= a.last and a.start <= b.last
