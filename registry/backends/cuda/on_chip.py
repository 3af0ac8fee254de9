"""The launch that holds each row in registers through all the stages of a chain, where it can."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from registry.backends.cuda import teamwork
from registry.backends.cuda.grid import BLOCK, Teams, pieces
from registry.backends.cuda.teamwork import Launch, Pass
from registry.codegen.sweeps import Axis, Sweep
from registry.core.tape import one_step

_MOST_ROWS = 2**30
#: With sums across the rows, blocks take turn after turn, and each leaves a row of partial sums.
#: They are as many as fill a GPU, if each then has enough rows to make its sums a small share of
#: the traffic. They are more only if a thread's sums would grow long enough to lose digits.
_ENOUGH_BLOCKS, _LEAST_ROWS, _MOST_TURNS = 512, 16, 256


def launch(group: Sequence[Sweep], rows: Mapping[str, Any]) -> Launch | None:
    """`rows` has what chains.py assumed. None if that is wrong for these sweeps."""
    assumed = rows["stages"]
    if len(group) != len(assumed):
        return None
    sweeps = teamwork.in_rows(group)
    width, count = sweeps[0].length, teamwork.rows_of(sweeps[0])
    if width > rows["pack"] * rows["packs"] * rows["threads"] or count > _MOST_ROWS:
        return None
    if teamwork.rows_are_adjacent(sweeps[0]):
        return None
    passes: list[Pass] = []
    for sweep, own in zip(sweeps, assumed, strict=True):
        flat = _as_one_line(sweep, own["by_line"])
        if not flat or flat.length != (1 if own["is_per_row"] else width):
            return None
        used = [*own["in_memory"], *own["across"]]
        passes.append(Pass(flat, used, own["by_line"], sweep.inner[-1].size))
        if not _is_as_assumed(passes, own):
            return None
    along = _team_size(width, rows["pack"], rows["packs"])
    teams = Teams(pieces(BLOCK, along), along, 0, 1)
    blocks = pieces(count, teams.across)
    if rows["partial_bytes"]:
        blocks = _blocks_that_take_turns(blocks, count)
    return Launch(passes, teams, blocks)


@one_step
def _team_size(width: int, pack: int, packs: int) -> int:
    """The fewest threads that hold the row. But it takes two packs to fill a sector of memory."""
    return max(1 << (pieces(width, pack * packs) - 1).bit_length(), 1 + (width > pack))


@one_step
def _blocks_that_take_turns(turns: int, rows: int) -> int:
    blocks = max(min(_ENOUGH_BLOCKS, pieces(rows, _LEAST_ROWS)), pieces(turns, _MOST_TURNS))
    return pieces(turns, pieces(turns, blocks))


def _as_one_line(sweep: Sweep, by_line: Sequence[int]) -> Sweep | None:
    """The sweep with one inner axis. Operands that go `by_line` get their stride between lines."""
    *outside, line = sweep.inner
    if len(outside) > 1 or any(line.strides[k] for k in by_line):
        return None
    if not outside:
        return sweep
    pairs = list(enumerate(zip(outside[0].strides, line.strides, strict=True)))
    if any(stride != step * line.size for k, (stride, step) in pairs if k not in by_line):
        return None
    steps = tuple(stride if k in by_line else step for k, (stride, step) in pairs)
    return replace(sweep, inner=(Axis(sweep.length, steps),))


def _is_as_assumed(passes: Sequence[Pass], assumed: Mapping[str, Any]) -> bool:
    """Whether the last pass's operands are what the kernel takes them for."""
    sweep = passes[-1].sweep
    return (
        all(
            _elements(sweep, k) == _elements(passes[at].sweep, j) for k, at, j in assumed["sources"]
        )
        and all(_has_a_result_each(sweep, k, k in assumed["across"]) for k in sweep.folds)
        and not any(sweep.inner[0].strides[j] for own in sweep.operands for j in own.indices)
        and all(own.constant is None for own in sweep.operands)
    )


def _has_a_result_each(sweep: Sweep, k: int, for_columns: bool) -> bool:
    """Whether a reduction has a result for each column, or else for each row."""
    kept, reduced = (sweep.inner, sweep.outer) if for_columns else (sweep.outer, sweep.inner)
    moves = all(each.strides[k] or each.size == 1 for each in kept)
    return moves and not any(each.strides[k] for each in reduced)


def _elements(sweep: Sweep, k: int) -> object:
    own = sweep.operands[k]
    return own.buffer, own.offset, [each.strides[k] for each in (*sweep.outer, *sweep.inner)]
