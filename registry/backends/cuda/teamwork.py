"""How a group of sweeps is shared out among a GPU's threads: which launches, and in what teams."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from registry.backends.cuda.grid import BLOCK, Teams, pieces, teams
from registry.codegen.stages import Stage
from registry.codegen.sweeps import Axis, Sweep, merged
from registry.core.tape import greatest, least

#: With this many rows a GPU is busy even if each thread takes several packs, which saves barriers.
_MANY_ROWS, _PACKS_PER_THREAD = 1024, 4
#: Few rows that are longer than this are split among blocks, a stage at a time.
_LONGEST_WHOLE_ROW = 2**14
_NEIGHBOURS = 4
#: A scatter's blocks should fill the GPU, and each have this many points to add.
_ENOUGH_BLOCKS, _POINTS_PER_OWNER = 1024, 8


class Share(NamedTuple):
    """What a thread takes of a line at once: `packs`, each of `pack` elements."""

    pack: int
    packs: int


class Pass(NamedTuple):
    """A sweep within a launch."""

    sweep: Sweep
    #: The inputs that this launch reads from memory, and the outputs that it writes there.
    used: Sequence[int]
    #: For a row in registers: the inputs that step only once in each `line` of columns.
    by_line: Sequence[int] = ()
    line: int = 0


class Launch(NamedTuple):
    """Passes with the same outer sizes. Each has axes of both kinds. The last is its line."""

    passes: list[Pass]
    teams: Teams
    #: If it holds its rows in registers, the blocks that do so.
    blocks: int = 0


def rows_of(sweep: Sweep) -> int:
    return math.prod(each.size for each in sweep.outer)


def shares_in_line(sweep: Sweep, share: Share) -> int:
    """A short line has more than it needs, so that neighbouring threads' stores fill sectors."""
    width = sweep.inner[-1].size
    fewest = least(pieces(width, share.pack), 1 if sweep.only_folds else _NEIGHBOURS)
    return greatest(pieces(width, share.pack * share.packs), fewest)  # type: ignore[no-any-return]


def shares_in_row(sweep: Sweep, share: Share) -> int:
    return math.prod(each.size for each in sweep.inner[:-1]) * shares_in_line(sweep, share)


def launches(group: list[Sweep], shares: Mapping[Stage, Share]) -> Iterator[Launch]:
    """The launches for sweeps of one chain."""
    if len(group) > 1:
        whole = _by_rows(group, shares)
        if whole.teams.parts == 1 or max(each.length for each in group) <= _LONGEST_WHOLE_ROW:
            yield whole._replace(teams=whole.teams._replace(parts=1))
            for each in whole.passes:
                yield from _reductions(each.sweep, each.used, shares)
            return
    for sweep in group:
        if sweep.folds:
            yield from _reductions(sweep, (), shares)
        else:
            yield _scatter(sweep) if sweep.stage.scatters else _map(sweep, shares[sweep.stage])


def _distance(axis: Axis, sweep: Sweep) -> int:
    """The bytes that a step along an axis moves all the operands in memory."""
    return sum(abs(n) for n, own in zip(axis.strides, sweep.operands, strict=True) if own.buffer)


def _with_line(sweep: Sweep, outer: Iterable[Axis], inner: Iterable[Axis]) -> Sweep:
    """The sweep over these axes, with the inner ones in the order of its memory."""
    ordered = merged(sorted(inner, key=lambda each: -_distance(each, sweep)))
    return _over(sweep, outer, ordered)


def _over(sweep: Sweep, outer: Iterable[Axis], inner: Iterable[Axis]) -> Sweep:
    single = (Axis(1, (0,) * len(sweep.operands)),)
    return replace(sweep, outer=tuple(outer) or single, inner=tuple(inner) or single)


def _shared_outer(group: Sequence[Sweep]) -> Iterator[list[Axis]]:
    """Each sweep's outer axes in the longest one's order, and joined where all can be."""
    first, start = max(group, key=lambda each: each.length), 0
    order = sorted(range(len(first.outer)), key=lambda a: -_distance(first.outer[a], first))
    axes = merged(
        Axis(first.outer[a].size, tuple(n for each in group for n in each.outer[a].strides))
        for a in order
    )
    for sweep in group:
        yield [Axis(each.size, each.strides[start:][: len(sweep.operands)]) for each in axes]
        start += len(sweep.operands)


def in_rows(group: Sequence[Sweep]) -> list[Sweep]:
    """The sweeps with the same outer axes, and each with its own line."""
    outers = zip(group, _shared_outer(group), strict=True)
    return [_with_line(each, outer, each.inner) for each, outer in outers]


def rows_are_adjacent(sweep: Sweep) -> bool:
    """Whether the next row is nearer in memory than the next column."""
    return _leading_stride(sweep, sweep.outer[-1]) < _leading_stride(sweep, sweep.inner[-1])


def _by_rows(
    group: Sequence[Sweep], shares: Mapping[Stage, Share], done: Sequence[int] = ()
) -> Launch:
    """A team for each row. It writes all but the reductions that cross rows, and those `done`."""
    sweeps, passes = in_rows(group), []
    for own, sweep in zip(group, sweeps, strict=True):
        left = [k for k in own.outputs if k in done or (k in own.folds and not own.is_by_row(k))]
        passes.append(Pass(sweep, [k for k in range(own.outputs.stop) if k not in left]))
    first = max(sweeps, key=lambda each: each.length)
    share, adjacent = shares[first.stage], rows_are_adjacent(first)
    rows, terms = rows_of(first), shares_in_row(first, share)
    threads = pieces(terms * share.packs, _PACKS_PER_THREAD)
    if rows >= _MANY_ROWS and threads <= BLOCK and not adjacent:
        return Launch(passes, teams(rows, threads, False, 1)._replace(parts=1))
    return Launch(passes, teams(rows, terms, adjacent, rows * max(len(first.folds), 1)))


def _leading_stride(sweep: Sweep, axis: Axis) -> float:
    """The stride of the input with the most elements, which decides how threads should lie."""

    def elements(k: int) -> int:
        return math.prod(each.size for each in (*sweep.outer, *sweep.inner) if each.strides[k])

    stored = [k for k in range(sweep.outputs.start) if sweep.operands[k].buffer]
    return abs(axis.strides[max(stored, key=elements)]) or math.inf if stored else math.inf


def _reductions(
    sweep: Sweep, done: Sequence[int], shares: Mapping[Stage, Share]
) -> Iterator[Launch]:
    """A launch for each set of axes that the outputs not yet `done` are reduced over."""
    axes = [each for each in (*sweep.outer, *sweep.inner) if each.size > 1]
    while pending := [k for k in sweep.folds if k not in done]:
        outer = tuple(each for each in axes if each.strides[pending[0]])
        inner = tuple(each for each in axes if not each.strides[pending[0]])
        yield (launch := _by_rows([replace(sweep, outer=outer, inner=inner)], shares, done))
        done = [*done, *launch.passes[0].used]


def _map(sweep: Sweep, share: Share) -> Launch:
    """With nothing to reduce, the domain is one row, and a thread takes one share of it."""
    out = sweep.outputs.start
    axes = merged(sorted((*sweep.outer, *sweep.inner), key=lambda each: -abs(each.strides[out])))
    sweep = _over(sweep, (), axes)
    blocks = pieces(shares_in_row(sweep, share))
    return Launch([Pass(sweep, range(sweep.outputs.stop))], Teams(1, BLOCK, 0, blocks))


def _scatter(sweep: Sweep) -> Launch:
    """A row for each set of points that can meet.

    If the rows have the same lookups, their elements are also dealt among owners, as parts.
    """
    k, reach = sweep.outputs.start, 0
    indices = sweep.operands[k].indices
    moves: list[tuple[int, int, Axis | None]] = [
        (abs(each.strides[k]), each.size, each) for each in (*sweep.outer, *sweep.inner)
    ]
    moves += ((abs(sweep.operands[j].jump), sweep.operands[j].extent, None) for j in indices)
    apart: list[Axis] = []
    meeting: list[Axis] = []
    for stride, size, axis in sorted(moves, key=lambda each: each[0]):
        if stride <= reach:  # it can land on any element that the shorter strides reach
            meeting, apart = [*meeting, *apart, *filter(None, [axis])], []
        elif axis:
            apart.insert(0, axis)
        reach += stride * (size - 1)
    sweep, owners = _with_line(sweep, merged(apart), meeting), 1
    if not any(each.strides[j] for each in apart for j in indices):
        filling = pieces(_ENOUGH_BLOCKS, pieces(rows_of(sweep)))
        owners = least(filling, pieces(sweep.length, _POINTS_PER_OWNER))
    return Launch([Pass(sweep, range(sweep.outputs.stop))], Teams(BLOCK, 1, 1, owners))
