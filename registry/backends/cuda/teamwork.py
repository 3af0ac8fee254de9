"""How a group of sweeps is shared out among a GPU's threads: which launches, and in what teams."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from registry.backends.cuda.grid import BLOCK, Teams, pieces, teams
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
    """Passes with the same outer sizes. Each has an inner axis, and its last is its line."""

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
    line = ordered or [Axis(1, (0,) * len(sweep.operands))]
    return replace(sweep, outer=tuple(outer), inner=tuple(line))


def _by_rows(
    group: Sequence[Sweep], packs: Mapping[Stage, int], done: Sequence[int] = ()
) -> Launch:
    """A team for each row. It writes all but the reductions that cross rows, and those `done`."""
    first = max(group, key=lambda each: each.length)
    order = sorted(range(len(first.outer)), key=lambda a: -_distance(first.outer[a], first))
    sweeps = [_with_line(each, (each.outer[a] for a in order), each.inner) for each in group]
    if len(sweeps) == 1:
        sweeps = [replace(sweeps[0], outer=tuple(merged(sweeps[0].outer)))]
    passes = [
        Pass(
            own,
            [k for k in own.outputs if k not in done and (k not in own.folds or own.is_by_row(k))],
        )
        for own in sweeps
    ]
    first = max(sweeps, key=lambda each: each.length)
    rows, terms = rows_of(first), packs_in_row(first, packs[first.stage])
    adjacent = bool(first.outer) and _leading_stride(first, first.outer[-1]) < _leading_stride(
        first, first.inner[-1]
    )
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
    """With nothing to reduce, all the elements are one row, and a thread takes one pack."""
    axes = sorted((*sweep.outer, *sweep.inner), key=lambda a: -abs(a.strides[sweep.outputs.start]))
    sweep = replace(sweep, outer=(), inner=tuple(merged(axes)) or _with_line(sweep, (), ()).inner)
    return Launch(
        [Pass(sweep, sweep.outputs)], Teams(1, BLOCK, 0, pieces(packs_in_row(sweep, pack)))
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
