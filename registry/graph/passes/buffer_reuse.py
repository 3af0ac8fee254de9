"""Gives values whose lifetimes do not meet the same bytes of the arena."""

from bisect import bisect
from collections import defaultdict

from registry.graph.ir import Net, Value

#: Past any shape, so that an arena which is too large fails where it is allocated.
_ENDLESS = 2**4096


class _Gaps:
    """The free ranges of the arena, in order. The last has no end."""

    def __init__(self) -> None:
        self._free = [(0, _ENDLESS)]

    def take(self, size: int) -> int:
        k, (start, end) = next(
            (k, gap) for k, gap in enumerate(self._free) if gap[1] - gap[0] >= size
        )
        self._free[k : k + 1] = [(start + size, end)] * (start + size < end)
        return start

    def give_back(self, start: int, end: int) -> None:
        free = self._free
        low = high = bisect(free, (start, end))
        if low and free[low - 1][1] == start:
            low, start = low - 1, free[low - 1][0]
        if free[high][0] == end:
            high, end = high + 1, free[high][1]
        free[low:high] = [(start, end)]


def _root(value: Value, known: dict[Value, Value]) -> Value:
    """The buffer that a value lies in. `known` saves walking a long chain of views again."""
    path = []
    while value.parent and value not in known:
        path.append(value)
        value = value.parent
    root = known.get(value, value)
    known.update(dict.fromkeys(path, root))
    return root


def place(net: Net, reuse: bool) -> int:
    """Set each buffer's offset, at the lowest gap that fits, and return the arena's size."""
    first = [*net.inputs.values(), *(node.outputs[0] for node in net.stacks)]  # a loop fills these
    uses = [first, *([*node.inputs, *node.outputs] for node in net)]
    uses.append(list(net.outputs.values()))
    known: dict[Value, Value] = {}
    roots = [[_root(each, known) for each in own] for own in uses]
    last = {root: time for time, own in enumerate(roots) for root in own if root.constant is None}
    dying: dict[int, list[tuple[int, int]]] = defaultdict(list)
    gaps, total = _Gaps(), 0
    for time, own in enumerate(roots):
        for root in filter(last.__contains__, own):
            size, death = root.nbytes + -root.nbytes % 64, last.pop(root)
            root.offset = gaps.take(size) if size else 0
            total = max(total, root.offset + size)
            if reuse and size:
                dying[death].append((root.offset, root.offset + size))
        for start, end in dying.pop(time, ()):
            gaps.give_back(start, end)
    return total


def run(net: Net) -> None:
    apart, net.arena_bytes = place(net, reuse=False), place(net, reuse=True)
    net.note(f"{apart:,} bytes of buffers share an arena of {net.arena_bytes:,}")
