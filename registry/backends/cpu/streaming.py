"""How a launch on arrays too large for the cache keeps memory busy.

Its stages prefetch what the next block will use, and write large results past the cache.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from registry.backends.cpu.tiles import Tiling, chunk_of
from registry.codegen.stages import Buffer
from registry.codegen.sweeps import Sweep
from registry.core.tape.planning import least

#: Up to this many bytes are most often in the cache already, where prefetching only costs time.
_CACHED = 2**23
#: How many bytes of rows are prefetched before they are read.
_AHEAD = 4096
#: The most cache that a core can count on.
_CACHE_BYTES = 30 * 2**20
#: A result that is less than this share of a launch's memory stays in the cache.
_LEAST_SHARE = 8
#: A point of a launch seldom touches more bytes than this.
_MOST_BYTES_A_POINT = 64


class Prefetch(NamedTuple):
    """An operand of some sweep, for a stage to fetch as it works."""

    sweep: Sweep
    operand: int
    #: From how many bytes past the present block's start, and how many for each point of a tile.
    ahead: int
    step: int
    #: Whether a block of it is one run of memory. If not, its own strides are followed.
    is_contiguous: bool


def prefetches(tiling: Tiling) -> dict[int, Prefetch]:
    """By the number of a stage, what it fetches. Each array goes to a different one."""
    if not _touches_more(tiling, _CACHED):
        return {}
    found = {k: _rows_ahead(tiling, each) for k, each in enumerate(tiling.sweeps)}
    return {k: each for k, each in found.items() if each} | _blocks_ahead(tiling)


def _is_in_memory(tiling: Tiling, sweep: Sweep, k: int) -> bool:
    own = sweep.operands[k]
    return own.buffer is not None and own.buffer not in tiling.local and not own.indices


def _rows_ahead(tiling: Tiling, sweep: Sweep) -> Prefetch | None:
    """An input whose rows are far apart, or are the terms of column sums."""
    across, lanes = tiling.is_across(sweep), tiling.lanes(sweep)
    width = tiling.block if across else chunk_of(tiling, sweep)
    for slower in sweep.inner[-1:] if across else sweep.inner[-2:-1]:
        for k, own in enumerate(sweep.operands[: sweep.outputs.start]):
            is_direct = _is_in_memory(tiling, sweep, k) and lanes.strides[k] == own.size
            gap, row_bytes = abs(slower.strides[k]) - width * own.size, width * own.size
            if is_direct and across and gap > 0 and row_bytes >= _AHEAD and sweep.only_folds:
                continue  # the stage reads four at once, and the processor follows them all
            if is_direct and (gap > 0 or (across and not gap)):
                rows = -(-_AHEAD // (row_bytes * (1 if across else tiling.block)))
                return Prefetch(sweep, k, rows * slower.strides[k], own.size, False)
    return None


def _blocks_ahead(tiling: Tiling) -> dict[int, Prefetch]:
    """The arrays of which a block is all but one run of memory, shared among the longest passes."""
    length = max(each.length for each in tiling.sweeps)
    passes = [k for k, each in enumerate(tiling.sweeps) if each.length == length]
    first = tiling.sweeps[passes[0]]
    folds_rows = first.folds and not any(tiling.lanes(first).strides[k] for k in first.folds)
    if len(passes) == 1 and folds_rows:
        return {}  # it only reads, and the processor's own prefetching is faster at that
    streams: dict[Buffer | None, tuple[int, int, int]] = {}
    for number, sweep in enumerate(tiling.sweeps):
        buffers = [each.buffer for each in sweep.operands[: sweep.outputs.stop]]
        for buffer in dict.fromkeys(buffers):
            uses = [k for k, each in enumerate(buffers) if each == buffer]
            k = max(uses, key=lambda each: sweep.operands[each].offset)  # a stencil's leading edge
            size, step = sweep.operands[k].size, sweep.outer[tiling.blocked].strides[k] // length
            is_run = _is_in_memory(tiling, sweep, k) and size <= step <= size * min(len(uses), 4)
            if is_run and not (k in sweep.outputs and passes_cache(tiling, sweep)):
                streams.setdefault(buffer, (number, k, step))
    return dict(_shared_out(tiling, passes, list(streams.values())))


def _shared_out(
    tiling: Tiling, passes: list[int], streams: list[tuple[int, int, int]]
) -> Iterator[tuple[int, Prefetch]]:
    """Give each pass a part of one stream's next block, by how long the pass takes.

    A stream is the number of a sweep, one of its operands, and the bytes that this has for a point.
    """
    costs = {at: tiling.sweeps[at].cost for at in passes}
    by_cost = sorted(passes, key=costs.__getitem__, reverse=True)
    for first, (number, k, step) in enumerate(streams[: len(passes)]):
        sweep, own = tiling.sweeps[number], sorted(by_cost[first :: len(streams)])
        block_bytes = tiling.block * sweep.outer[tiling.blocked].strides[k]
        total = sum(map(costs.__getitem__, own))
        ends = [(step * n + total // 2) // total for n in accumulate(costs[at] for at in own)]
        for at, start, end in zip(own, [0, *ends], ends, strict=False):
            ahead = block_bytes + tiling.block * sweep.length * start
            yield at, Prefetch(sweep, k, ahead, end - start, True)


def passes_cache(tiling: Tiling, sweep: Sweep) -> bool:
    """Whether a sweep's results would leave the cache before anything could read them there."""
    stored = [k for k in sweep.outputs if k not in sweep.folds]
    if not all(_is_stored_directly(tiling, sweep, k) for k in stored):
        return False
    if any(not tiling.lanes(sweep).strides[k] for k in sweep.folds):  # see stages/rows.j2
        return False
    written = {sweep.operands[k].buffer for k in stored}
    read = {own.operands[k].buffer for own, k in _in_memory(tiling) if k not in own.outputs}
    if written & read or not _touches_more(tiling, _CACHE_BYTES):
        return False
    touched = _touched(tiling)
    return sum(touched.values()) <= _LEAST_SHARE * sum(touched[each] for each in written)


def _is_stored_directly(tiling: Tiling, sweep: Sweep, k: int) -> bool:
    """Whether the stage itself writes an output to memory, and not to dense rows for the walker."""
    own, lanes = sweep.operands[k], tiling.lanes(sweep)
    is_direct = k in sweep.channels_along(lanes) or lanes.strides[k] == own.size
    return is_direct and _is_in_memory(tiling, sweep, k) and not own.overwrites


def _in_memory(tiling: Tiling) -> list[tuple[Sweep, int]]:
    operands = [(own, k) for own in tiling.sweeps for k in range(len(own.operands))]
    return [each for each in operands if _is_in_memory(tiling, *each)]


def _touched(tiling: Tiling) -> dict[Buffer | None, int]:
    """The bytes of each buffer."""
    return {own.operands[k].buffer: _bytes_of(own, k) for own, k in _in_memory(tiling)}


def _touches_more(tiling: Tiling, size: int) -> bool:
    """Whether a launch touches more bytes than this. A small one is told without counting."""
    return tiling.elements > size // _MOST_BYTES_A_POINT and sum(_touched(tiling).values()) > size


def _bytes_of(sweep: Sweep, k: int) -> int:
    """Roughly, those that a sweep touches of an operand's buffer."""
    own = sweep.operands[k]
    moving = [each for each in (*sweep.outer, *sweep.inner) if each.strides[k]]
    span = own.size + sum(abs(each.strides[k]) * (each.size - 1) for each in moving)
    uses = sum(each.buffer == own.buffer for each in sweep.operands)
    return least(span, uses * own.size * math.prod(each.size for each in moving))  # type: ignore[no-any-return]
