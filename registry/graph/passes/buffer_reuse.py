"""Gives values whose lifetimes do not meet the same bytes of the arena."""

from collections import defaultdict

from registry.graph.ir import Net, Value


def place(net: Net, reuse: bool) -> int:
    """Set each buffer's offset, at the lowest gap that fits, and return the arena's size."""
    uses = [list(net.inputs.values()), *([*node.inputs, *node.outputs] for node in net)]
    uses.append(list(net.outputs.values()))
    roots = [[each.root for each in own if each.root.constant is None] for own in uses]
    last = {root: time for time, own in enumerate(roots) for root in own}
    dying: dict[int, list[Value]] = defaultdict(list)
    live: dict[Value, tuple[int, int]] = {}
    total = 0
    for time, own in enumerate(roots):
        for root in own:
            if root in live:
                continue
            size, root.offset = root.nbytes + -root.nbytes % 64, 0 if reuse else total
            for start, end in sorted(live.values()) if reuse else ():
                if root.offset + size <= start:
                    break
                root.offset = max(root.offset, end)
            live[root] = root.offset, root.offset + size
            total = max(total, root.offset + size)
            dying[last[root]].append(root)
        for root in dying.pop(time, ()):
            del live[root]
    return total


def run(net: Net) -> None:
    apart, net.arena_bytes = place(net, reuse=False), place(net, reuse=True)
    net.note(f"{apart:,} bytes of buffers share an arena of {net.arena_bytes:,}")
