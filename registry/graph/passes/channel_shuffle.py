"""Replaces a channel shuffle, and the concats and splits around it, by one pick for each reader.

Channels that only pass through are never copied until something computes on them.
"""

from itertools import accumulate

from registry.backends.interface import backend_for
from registry.core.dtypes import FLOAT32
from registry.dispatch.traits import Role
from registry.graph.ir import Net, OpNode, Value, alike, made_by, values_in
from registry.graph.passes import dead_code
from registry.ops._channels import pick_channels

Channels = list[tuple[Value, int]]
#: The pass lists every channel, so it leaves wider tensors alone.
_MOST_CHANNELS = 2**14


def _shuffled(node: OpNode) -> tuple[Value, int] | None:
    """If the node ends reshape(transpose(reshape(x))) within x's channels: x, and the groups."""
    swap = made_by(node.operand, Role.PERMUTE) if node.traits.role is Role.RESHAPE else None
    if not swap or swap.args["perm"] is None:
        return None
    grouped, [y] = swap.operand, node.outputs
    x = grouped.parent if made_by(grouped, Role.RESHAPE) else None
    if x is None or not alike(x, y) or grouped.ndim < 4:
        return None
    swaps = list(swap.args["perm"]) == [0, 2, 1, *range(3, grouped.ndim)]
    groups = grouped.shape[1]
    within = (grouped.shape[0], groups * grouped.shape[2]) == x.shape[:2]
    return (x, groups) if swaps and within else None


def run(net: Net) -> None:
    if not backend_for(net.place).choose_isa() or not any(map(_shuffled, net)):
        return
    found: dict[Value, Channels] = {}
    mixed: set[Value] = set()  # those with a shuffle behind them
    chain: set[OpNode] = set()

    def channels(value: Value) -> Channels:
        return found.get(value) or [(value, k) for k in range(value.shape[1])]

    for node in net:
        if any(each.ndim != 4 or each.dtype != FLOAT32 or not each.size for each in node.outputs):
            continue
        if sum(each.shape[1] for each in node.outputs) > _MOST_CHANNELS:
            continue
        if shuffle := _shuffled(node):
            (x, groups), [y] = shuffle, node.outputs
            own, size = channels(x), x.shape[1] // groups
            found[y] = [own[k % groups * size + k // groups] for k in range(len(own))]
            mixed.add(y)
            chain |= {node, swap := node.operand.producer, swap.operand.producer}
        elif node.traits.role in (Role.JOIN, Role.SPLIT) and node.args["axis"] % 4 == 1:
            parts = values_in(node.operand)
            if any(each.dtype != FLOAT32 for each in parts):
                continue
            whole = [channel for each in parts for channel in channels(each)]
            starts = accumulate((each.shape[1] for each in node.outputs), initial=0)
            for y, start in zip(node.outputs, starts, strict=False):
                found[y] = whole[start : start + y.shape[1]]
            mixed.update(node.outputs if mixed.intersection(parts) else ())
            chain.add(node)

    for node in net if mixed else ():
        net.add(node)
        for y in [each for each in node.outputs if each in mixed]:
            if y in net.outputs.values() or not chain.issuperset(y.readers):
                sources = {source: k for k, source in enumerate(dict(found[y]))}
                picks = tuple((sources[source], channel) for source, channel in found[y])
                node.outputs[node.outputs.index(y)] = Value(y.name, y.shape, y.dtype, None, node)
                y.parent = y.view = None
                net.add(OpNode(pick_channels, {"xs": list(sources), "picks": picks}, [y], y.name))
                net.note(f"{y.name!r} picks its channels from {len(sources)} tensors")
    if mixed:
        dead_code.run(net)
