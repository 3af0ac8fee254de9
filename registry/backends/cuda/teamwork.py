"""How a group of sweeps is shared out among a GPU's threads: which launches, and in what teams."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from registry.backends.cuda.grid import BLOCK, WARP, Teams, pieces, teams
from registry.codegen.stages import Stage
from registry.codegen.sweeps import Axis, Sweep, merged

#: With this many rows a GPU is busy even if each thread takes several packs, which saves barriers.
_MANY_ROWS, _PACKS_PER_THREAD = 1024, 4
#: Few rows that are longer than this are split among blocks, a stage at a time.
_LONGEST_WHOLE_ROW = 2**14


class Pass(NamedTuple):
    """A sweep within a launch, and the outputs that this launch writes."""

    sweep: Sweep
    written: Sequence[int]


class Launch(NamedTuple):
    """Passes with the same outer sizes. Each has axes of both kinds. The last is its line."""

    passes: list[Pass]
    teams: Teams


def rows_of(sweep: Sweep) -> int:
    return math.prod(each.size for each in sweep.outer)


def packs_in_row(sweep: Sweep, pack: int) -> int:
    return sweep.length // sweep.inner[-1].size * pieces(sweep.inner[-1].size, pack)


def launches(group: list[Sweep], packs: Mapping[Stage, int]) -> Iterator[Launch]:
    """The launches for sweeps of one chain. `packs` has the length of each stage's pack."""
    if len(group) > 1:
        whole = _by_rows(group, packs)
        if whole.teams.parts == 1 or max(each.length for each in group) <= _LONGEST_WHOLE_ROW:
            yield whole._replace(teams=whole.teams._replace(parts=1))
            for each in whole.passes:
                yield from _reductions(each.sweep, each.written, packs)
            return
    for sweep in group:
        if sweep.folds:
            yield from _reductions(sweep, (), packs)
        else:
            yield _scatter(sweep) if sweep.stage.scatters else _map(sweep, packs[sweep.stage])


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


def _by_rows(
    group: Sequence[Sweep], packs: Mapping[Stage, int], done: Sequence[int] = ()
) -> Launch:
    """A team for each row. It writes all but the reductions that cross rows, and those `done`."""
    outers = zip(group, _shared_outer(group), strict=True)
    sweeps = [_with_line(each, outer, each.inner) for each, outer in outers]
    written = [
        [k for k in own.outputs if k not in done and (k not in own.folds or own.is_by_row(k))]
        for own in group
    ]
    passes = list(map(Pass, sweeps, written))
    first = max(sweeps, key=lambda each: each.length)
    rows, terms = rows_of(first), packs_in_row(first, packs[first.stage])
    across, along = (_leading_stride(first, each[-1]) for each in (first.outer, first.inner))
    adjacent = across < along
    if rows >= _MANY_ROWS and terms <= BLOCK * _PACKS_PER_THREAD and not adjacent:
        return Launch(
            passes, teams(rows, pieces(terms, _PACKS_PER_THREAD), False, 1)._replace(parts=1)
        )
    return Launch(passes, teams(rows, terms, adjacent, rows * max(len(first.folds), 1)))


def _leading_stride(sweep: Sweep, axis: Axis) -> float:
    """The stride of the input with the most elements, which decides how threads should lie."""

    def elements(k: int) -> int:
        return math.prod(each.size for each in (*sweep.outer, *sweep.inner) if each.strides[k])

    stored = [k for k in range(sweep.outputs.start) if sweep.operands[k].buffer]
    return abs(axis.strides[max(stored, key=elements)]) or math.inf if stored else math.inf


def _reductions(sweep: Sweep, done: Sequence[int], packs: Mapping[Stage, int]) -> Iterator[Launch]:
    """A launch for each set of axes that the outputs not yet `done` are reduced over."""
    axes = [each for each in (*sweep.outer, *sweep.inner) if each.size > 1]
    while pending := [k for k in sweep.folds if k not in done]:
        outer = tuple(each for each in axes if each.strides[pending[0]])
        inner = tuple(each for each in axes if not each.strides[pending[0]])
        yield (launch := _by_rows([replace(sweep, outer=outer, inner=inner)], packs, done))
        done = [*done, *launch.passes[0].written]


def _map(sweep: Sweep, pack: int) -> Launch:
    """With nothing to reduce, a thread takes one pack. Short lines are all taken as one row."""
    out = sweep.outputs.start
    axes = merged(sorted((*sweep.outer, *sweep.inner), key=lambda each: -abs(each.strides[out])))
    has_rows = len(axes) == 2 and axes[1].size >= WARP * pack
    sweep = _over(sweep, axes[:has_rows], axes[has_rows:])
    packs = packs_in_row(sweep, pack)
    along = WARP if has_rows else BLOCK
    return Launch(
        [Pass(sweep, sweep.outputs)], Teams(BLOCK // along, along, 0, pieces(packs, along))
    )


def _scatter(sweep: Sweep) -> Launch:
    """A thread for each set of points that can meet. It adds them in order, so sums never vary."""
    k, reach = sweep.outputs.start, 0
    apart: list[Axis] = []
    meeting: list[Axis] = []
    for axis in sorted((*sweep.outer, *sweep.inner), key=lambda each: abs(each.strides[k])):
        if abs(axis.strides[k]) > reach:
            apart.insert(0, axis)
        else:  # it can land on any element that the shorter strides reach
            meeting, apart = [*meeting, *apart, axis], []
        reach += abs(axis.strides[k]) * (axis.size - 1)
    return Launch([Pass(_with_line(sweep, apart, meeting), sweep.outputs)], Teams(BLOCK, 1, 1, 1))
