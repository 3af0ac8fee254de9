"""Chooses how the CPU walks a group of sweeps: which axis has the lanes, and the size of a tile.

Nothing here depends on the number of threads, so neither does the order of any sum.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from registry.codegen.stages import Buffer
from registry.codegen.sweeps import Axis, Sweep, merged
from registry.core.tape import one_step
from registry.formula.shapes.sizes import MOST_CHANNELS

#: The elements of a block that several stages pass over, and of one that only one does.
_SHARED_BLOCK, _LONE_BLOCK = 4096, 8192
#: Those of a block that is parted into dense rows on its way from memory.
_STREAMED = 512
#: The widest tile, and the most rows that are added into one vector of accumulators at a time.
_WIDEST, _TALLEST = 2048, 64
#: A group with fewer tasks than this is taken apart, unless it is too small for threads anyway.
_ENOUGH_TASKS, _SMALL = 16, 2**17
#: The most elements that a thread keeps between the stages of a block.
_MOST_KEPT = 2**21
#: Rows this many bytes apart share few sets of the cache.
_DISTANT = 2048
#: As in a typical stage: the lanes of a vector, and the elements of one turn of its main loop.
_LANES, _UNROLLED = 8, 32


class Tiling(NamedTuple):
    """Sweeps with the same outer axes, and at least one axis of each kind."""

    sweeps: list[Sweep]
    #: The temporaries that live in each thread's scratch memory, a block at a time.
    local: Collection[Buffer]
    #: A task has `block` positions of this outer axis.
    blocked: int
    block: int
    #: Whether lanes lie along the blocked axis, rather than the last inner one.
    across: bool
    #: A tile has at most this much of the last inner axis.
    chunk: int

    def is_across(self, sweep: Sweep) -> bool:
        """Whether a sweep's lanes lie along the blocked axis."""
        return self.across or sweep.length == 1

    def lanes(self, sweep: Sweep) -> Axis:
        """The axis that a sweep's lanes lie along."""
        return sweep.outer[self.blocked] if self.is_across(sweep) else sweep.inner[-1]

    @property
    def tasks(self) -> int:
        sizes = [each.size for each in self.sweeps[0].outer]
        return math.prod(sizes) // sizes[self.blocked] * -(-sizes[self.blocked] // self.block)

    @property
    def elements(self) -> int:
        rows = math.prod(each.size for each in self.sweeps[0].outer)
        return rows * max(each.length for each in self.sweeps)

    @property
    def work(self) -> int:
        """Roughly, in vector instructions times their lanes."""
        rows = math.prod(each.size for each in self.sweeps[0].outer)
        return rows * sum(each.length * each.cost for each in self.sweeps)


def tilings(group: list[Sweep], private: Collection[Buffer]) -> Iterator[Tiling]:
    """The launches for a group. `private` has the temporaries that nothing outside it uses."""
    if not group[0].is_whole and not group[0].folds:
        yield from _boxes(group)
        return
    if len(group) > 1:
        whole = _tiled([_with_local_strides(each, private) for each in group], private)
        is_shared_out = whole.tasks >= _ENOUGH_TASKS or whole.elements <= _most_alone(whole, _SMALL)
        if is_shared_out and whole.block * max(each.length for each in group) <= _MOST_KEPT:
            yield whole
            return
    for sweep in map(Sweep.by_rows, group):
        usual = _tiled([sweep if sweep.folds else _parted(sweep)], ())
        is_large = usual.elements > _most_alone(usual, _SMALL // 2)
        if sweep.folds and usual.tasks < _ENOUGH_TASKS and is_large:
            # Few long rows: threads take stretches of them, as if those were the rows.
            usual = max(usual, _tiled([_turned(sweep)], ()), key=lambda each: each.tasks)
        yield usual


def _boxes(boxes: list[Sweep]) -> Iterator[Tiling]:
    """Boxes with the same rows, such as the halves of a concatenation, take each block in turn."""
    parted = list(map(_parted, boxes))
    while parted:
        first = parted.pop(0)
        alike = [each for each in parted if _has_rows_of(each, first)]
        parted = [each for each in parted if not any(each is other for other in alike)]
        yield _tiled([first, *alike], ())


def _has_rows_of(sweep: Sweep, other: Sweep) -> bool:
    return (
        len(sweep.outer) == len(other.outer)
        and all(len(each.inner) == 1 and each.length >= _UNROLLED for each in (sweep, other))
        and all(a.size == b.size for a, b in zip(sweep.outer, other.outer, strict=True))
    )


def _turned(sweep: Sweep) -> Sweep:
    """A reduction with its reduced axes outermost. A lone row keeps a short last axis inside."""
    reduced = _in_memory_order(sweep.inner)
    is_lone = not any(each.strides[k] for each in reduced for k in sweep.folds) and not sweep.outer
    if is_lone and len(reduced) > 1 and reduced[-1].size <= _WIDEST:
        return replace(sweep, outer=tuple(reduced[:-1]), inner=tuple(reduced[-1:]))
    return replace(sweep, outer=sweep.inner, inner=sweep.outer)


def _most_alone(tiling: Tiling, usual: int) -> int:
    """The most elements to leave in a few tasks. A lone row of many runs would make flat tiles."""
    is_flat = tiling.tasks == tiling.block == 1 and len(tiling.sweeps[0].inner) > 1
    return _SHARED_BLOCK if is_flat else usual


def _with_local_strides(sweep: Sweep, local: Collection[Buffer]) -> Sweep:
    """Give local operands no outer strides, and number their elements within a row from 0."""

    def strides(axis: Axis, is_inner: bool) -> Iterator[int]:
        for k, (operand, own) in enumerate(zip(sweep.operands, axis.strides, strict=True)):
            finer = (each.size for each in sweep.inner if 0 < each.strides[k] < own)
            number = math.prod(finer) if own and is_inner else 0
            yield number * operand.size if operand.buffer in local else own

    outer, inner = (
        tuple(Axis(each.size, tuple(strides(each, is_inner))) for each in axes)
        for is_inner, axes in ((False, sweep.outer), (True, sweep.inner))
    )
    return replace(sweep, outer=outer, inner=inner)


def _in_memory_order(axes: Sequence[Axis]) -> list[Axis]:
    return merged(sorted(axes, key=lambda axis: -sum(map(abs, axis.strides))))


def _staged(sweep: Sweep, axis: Axis) -> dict[object, float]:
    """The cycles an element that it takes to make each operand contiguous along an axis."""
    pairs = zip(sweep.operands[: sweep.outputs.stop], axis.strides, strict=False)
    in_registers = sweep.channels_along(axis)
    return {
        own: _copying_cycles(sweep, k, abs(stride))
        for k, (own, stride) in enumerate(pairs)
        if stride not in (0, own.size) and k not in sweep.folds and k not in in_registers
    }


def _copying_cycles(sweep: Sweep, k: int, stride: int) -> float:
    """For one element of an operand. Distant lines that a tile uses little of are the dearest."""
    size = sweep.operands[k].size
    if stride <= 4 * size:
        return 0.4
    runs = (each.size for each in (*sweep.outer, *sweep.inner) if abs(each.strides[k]) == size)
    return 3.0 if stride >= _DISTANT and max(runs, default=1) < _LANES else 0.8


def _parts_inputs(sweep: Sweep, axis: Axis) -> bool:
    """Whether the walker must collect an input whose elements are a few places apart."""
    pairs = zip(sweep.operands[: sweep.outputs.start], axis.strides, strict=False)
    is_spread = any(own.size < stride <= 4 * own.size for own, stride in pairs)
    return is_spread and not sweep.interleaves(axis)


def _has_channels(sweep: Sweep, axis: Axis, lanes: Axis) -> bool:
    """Whether an axis has the few channels of an operand's pixels, which are staged together."""
    pairs = zip(sweep.operands[: sweep.outputs.stop], axis.strides, lanes.strides, strict=False)
    fills = any(step == own.size and step * axis.size == leap for own, step, leap in pairs)
    return fills and 1 < axis.size <= MOST_CHANNELS and lanes.size >= _STREAMED


def _is_lone(sweep: Sweep, axis: Axis) -> bool:
    """Whether a sweep reduces operands where they lie. That is so quick as to want long tiles."""
    is_direct = all(each.buffer and not each.indices for each in sweep.operands)
    return bool(sweep.folds) and is_direct and not _staged(sweep, axis)


def _overhead(sweep: Sweep, size: int) -> float:
    """The cycles an element that go on starting and ending vector loops of this length."""
    operands = len(sweep.operands)
    start = 4 + 2 * operands + 8 * len(sweep.folds) + 12 * operands * (size < _LANES)
    start += -(-(size % _UNROLLED) // _LANES) * (2 + 2 * len(sweep.folds))
    return (start + -size % _LANES * sweep.cost / (2 * _LANES)) / size


def _best_for_lanes(sweep: Sweep, axes: Sequence[Axis]) -> tuple[float, int]:
    """The cycles an element with lanes along the best of these axes, and its position."""
    cycles = [sum(_staged(sweep, each).values()) + _overhead(sweep, each.size) for each in axes]
    return min(cycles), len(cycles) - 1 - cycles[::-1].index(min(cycles))


def _parted(sweep: Sweep) -> Sweep:
    """Choose the inner axes of a sweep with no reduction, which may have any."""
    axes = _in_memory_order(sweep.outer)
    if len(axes) < 2:
        return replace(sweep, outer=tuple(axes))
    lanes = _best_for_lanes(sweep, axes)[1]
    finer = [each for each in axes[:lanes] if _has_channels(sweep, each, axes[lanes])]
    finer += axes[lanes + 1 :]
    is_transposed = max(_staged(sweep, axes[lanes]).values(), default=0) > 0.5
    if math.prod(each.size for each in finer) > _TALLEST or (is_transposed and not finer):
        inner = [axes[lanes]]
    else:
        is_short = axes[lanes].size <= _LONE_BLOCK and lanes
        inner = finer or [axes[lanes]] * bool(is_short)
    outer = [each for each in axes if not any(each is other for other in inner)]
    return replace(sweep, outer=tuple(outer), inner=tuple(inner))


def _shared_outer(sweeps: Sequence[Sweep]) -> list[tuple[Axis, ...]]:
    """Each sweep's outer axes, sorted and merged alike."""
    columns = zip(*(each.outer for each in sweeps), strict=True)
    whole = _in_memory_order(
        [Axis(own[0].size, sum((k.strides for k in own), ())) for own in columns]
    )
    made, start = [], 0
    for sweep in sweeps:
        own = slice(start, start := start + len(sweep.operands))
        made.append(tuple(Axis(each.size, each.strides[own]) for each in whole))
    return made


@one_step
def _even(size: int, most: int, multiple: int = 1) -> int:
    """The length of the fewest equal pieces that are about as short as `most`."""
    length = -(-size // -(-size // max(most, 1)))
    return min(size, length + -length % multiple)


def _tiled(sweeps: list[Sweep], local: Collection[Buffer]) -> Tiling:
    def or_one(axes: Sequence[Axis], sweep: Sweep) -> tuple[Axis, ...]:
        return tuple(axes) or (Axis(1, (0,) * len(sweep.operands)),)

    sweeps = [
        replace(each, outer=or_one(outer, each), inner=or_one(_in_memory_order(each.inner), each))
        for each, outer in zip(sweeps, _shared_outer(sweeps), strict=True)
    ]
    length, outer = max(each.length for each in sweeps), sweeps[0].outer
    passes = [each for each in sweeps if each.length > 1]
    along = sum(each.length * _best_for_lanes(each, each.inner)[0] for each in passes)

    def cycles_across(k: int) -> float:
        staged = [
            {(key, length > _TALLEST and at): c * own.length for key, c in costs.items()}
            for at, own in enumerate(sweeps, 1)
            for costs in [_staged(own, own.outer[k])]
        ]
        once = {key: cycles for each in staged for key, cycles in each.items()}
        results = [
            (own.outer[k].strides[j], own.operands[j].size) for own in sweeps for j in own.folds
        ]
        scattered = [1 if abs(n) <= 4 * size else 4 for n, size in results if n not in (0, size)]
        return (
            sum(once.values())
            + sum(scattered)
            + sum(each.length * _overhead(each, outer[k].size) for each in sweeps)
        )

    elements = _SHARED_BLOCK if len(sweeps) > 1 or sweeps[0].folds else _LONE_BLOCK
    blocked = min(reversed(range(len(outer))), key=cycles_across)
    is_small = length * math.prod(each.size for each in outer) <= _SMALL
    # Parting interleaved inputs only reads memory, and the stage only writes it. They overlap if
    # they take turns often.
    streams = len(sweeps) == 1 and not sweeps[0].folds and not is_small
    if not passes or cycles_across(blocked) < along:
        is_staged = any(_staged(each, each.outer[blocked]) for each in passes)
        width = max(elements // length, 64 if is_staged else 512)
        if streams and _parts_inputs(sweeps[0], outer[blocked]):
            width = _STREAMED
        elif not passes and _is_lone(sweeps[0], outer[blocked]):  # the stretches of one long row
            width = _LONE_BLOCK
        elif len(passes) == 1 and not is_staged:  # memory likes long runs, and none is read twice
            width = max(width, min(_WIDEST, outer[blocked].size // _ENOUGH_TASKS))
        elif len(passes) > 1 and not is_small:  # narrower tasks may keep the passes together
            width = min(width, max(math.prod(each.size for each in outer) // _ENOUGH_TASKS, 64))
        return Tiling(sweeps, local, blocked, _even(outer[blocked].size, width, 32), True, _TALLEST)

    sweeps = list(map(_with_lanes_last, sweeps))
    main = max(sweeps, key=lambda each: each.length)
    far = [
        k for k, own in enumerate(main.operands) if _staged(main, main.inner[-1]).get(own, 0) > 0.5
    ]
    for blocked, axis in enumerate(main.outer):
        if any(axis.strides[k] == main.operands[k].size for k in far):  # it wants square tiles
            return Tiling(sweeps, local, blocked, _even(axis.size, 32, 16), False, 128)
        if _has_channels(main, axis, main.inner[-1]):
            return Tiling(sweeps, local, blocked, axis.size, False, _STREAMED)
    if len(sweeps) > 1:  # no staging needs the first-level cache, and each block has a fixed cost
        share = length * math.prod(each.size for each in outer) // _ENOUGH_TASKS
        elements = 4 * elements if is_small else min(4 * elements, share)
    elif streams and _parts_inputs(main, main.inner[-1]):
        elements = _STREAMED
    elif any(each.indices for each in main.operands):  # so that the staged rows stay in the cache
        elements = _WIDEST
    is_lone = len(passes) == 1 and _is_lone(main, main.inner[-1])
    rows = max((2 * _LONE_BLOCK if is_lone else elements) // length, 1)
    rows = min(rows, 2 * _TALLEST) if any(each.folds for each in sweeps) else rows
    # From memory, a small tile of neighbouring rows is better than a large one of distant rows.
    enough = min(rows // 4, _STREAMED // 2 // length) if streams else rows // 4
    blocked = max(reversed(range(len(outer))), key=lambda k: min(outer[k].size, enough))
    widest = _LONE_BLOCK if is_lone else _WIDEST
    return Tiling(sweeps, local, blocked, _even(outer[blocked].size, rows), False, widest)


def _with_lanes_last(sweep: Sweep) -> Sweep:
    axes = list(sweep.inner)
    axes.append(axes.pop(_best_for_lanes(sweep, axes)[1]))
    return replace(sweep, inner=tuple(axes))


def chunk_of(tiling: Tiling, sweep: Sweep) -> int:
    """How much of a sweep's last inner axis a tile has."""
    return _even(sweep.inner[-1].size, tiling.chunk, 1 if tiling.across else 32)
