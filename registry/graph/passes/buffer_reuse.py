"""Gives values whose lifetimes do not meet the same bytes of the arena."""

from bisect import bisect
from collections import defaultdict
from itertools import pairwise

from registry.core.tape import greatest, hold_magnitude, present, total
from registry.graph.ir import Net, Value

#: Past any shape, so that an arena which is too large fails where it is allocated.
_ENDLESS = 2**4096
_ALIGNMENT = 64
#: The order of buffers that are smaller than this is not worth choosing again.
_LARGE_BYTES = 2**23


class _Gaps:
    """The free ranges of the arena, in order. The last has no end."""

    def __init__(self) -> None:
        self._free = [(0, _ENDLESS)]

    def take(self, size: int) -> int:
        k, (start, end) = next(
            (k, gap) for k, gap in enumerate(self._free) if gap[1] - gap[0] >= size
        )
        self._free[k : k + 1] = [(start + size, end)] if start + size < end else []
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


def _lifetimes(net: Net) -> list[tuple[list[Value], list[Value]]]:
    """For each moment of a run, the buffers that it is the first to use, and the last."""
    first = [*net.inputs.values(), *(node.outputs[0] for node in net.stacks)]  # a loop fills these
    uses = [first, *([*node.inputs, *node.outputs] for node in net)]
    uses.append(list(net.outputs.values()))
    known: dict[Value, Value] = {}
    roots = [[_root(each, known) for each in own] for own in uses]
    last = {root: time for time, own in enumerate(roots) for root in own}
    moments: list[tuple[list[Value], list[Value]]] = [([], []) for _ in uses]
    for time, own in enumerate(roots):
        for root in own:
            if root in last and root.constant is None and not root.computed:
                moments[time][0].append(root)
                moments[last.pop(root)][1].append(root)
    return moments


def _size(buffer: Value) -> int:
    nbytes = buffer.nbytes
    return nbytes + -nbytes % _ALIGNMENT


def place_apart(net: Net) -> int:
    """Give each buffer bytes of its own, and return the arena's size."""
    end = 0
    for born, _ in _lifetimes(net):
        for buffer in born:
            buffer.offset, end = end, end + _size(buffer)
    return end


def run(net: Net) -> None:
    """Order the buffers for their present sizes, each in the lowest gap that fits.

    Each then starts where the last of those under it ends, which is right for any sizes.
    """
    moments, gaps = _lifetimes(net), _Gaps()
    sizes = {buffer: _size(buffer) for born, _ in moments for buffer in born}
    hold_magnitude(greatest(0, *sizes.values()), _LARGE_BYTES, bits=2)
    spans: dict[Value, tuple[int, int]] = {}
    under: dict[Value, list[Value]] = defaultdict(list)
    live: list[Value] = []  # in the order of memory
    for born, dying in moments:
        for buffer in born:
            size = max(present(sizes[buffer]), _ALIGNMENT)
            spans[buffer] = (start := gaps.take(size)), start + size
            live.insert(k := bisect(live, spans[buffer], key=spans.__getitem__), buffer)
            for low, high in pairwise(live[max(k - 1, 0) : k + 2]):
                under[high].append(low)
        for buffer in dying:
            gaps.give_back(*spans[buffer])
            del live[bisect(live, spans[buffer], key=spans.__getitem__) - 1]
    ends: dict[Value, int] = {}
    for buffer in sorted(spans, key=spans.__getitem__):
        buffer.offset = greatest(*[ends[each] for each in under[buffer]] or [0])
        ends[buffer] = buffer.offset + sizes[buffer]
    covered = {each for own in under.values() for each in own}
    net.arena_bytes = greatest(0, *(end for each, end in ends.items() if each not in covered))
    net.note(total(sizes.values()), " bytes of buffers share an arena of ", net.arena_bytes)
