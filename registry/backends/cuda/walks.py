"""Writes the jobs with which templates/cuda/stage.cu.j2 runs a group of stages."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise, starmap
from typing import Any

from registry.backends.cuda import on_chip, teamwork
from registry.backends.cuda.chains import kernels
from registry.backends.cuda.grid import BLOCK, WARP, Grid, divisors, pieces
from registry.backends.cuda.teamwork import Launch, Pass, Share
from registry.backends.walk import Kernels, LoadedKernel, Walk, append_scalars, word_of
from registry.codegen.spec import Spec
from registry.codegen.stages import Buffer
from registry.codegen.sweeps import Axis, Sweep
from registry.core.errors import ArgumentError
from registry.core.keys import Key
from registry.core.tape import one_step
from registry.formula.recorder.numbers import Scalar

__all__ = ["helpers", "kernels", "walks"]

#: As in kr/cuda/sweep.cuh and kr/cuda/rows.cuh.
_MEMORY, _CONSTANT, _COUNTER, _DROPPED = range(4)
_WIDEST_ACCESS, _JOINED_COLUMNS = 16, 8
#: The job's words before its sweeps, and the one of those that points to the partial sums.
_HEAD_WORDS, _PARTIALS = 10, 8


def helpers(key: Key) -> list[Spec]:
    """The kernels that every array formula needs beside its own. A chain needs none."""
    return []


def walks(group: list[Sweep], private: Collection[Buffer], loaded: Kernels) -> Iterator[Walk]:
    """The launches for a group. A chain knows by itself which temporaries are `private`."""
    if len(group) > 1 and not group[0].folds:  # they share no rows that could stay on chip
        yield from (own for each in group for own in walks([each], (), loaded))
        return
    filled = (each for each in group if all(axis.size for axis in (*each.outer, *each.inner)))
    for kernel, own in groupby(map(_simplified, filled), lambda each: loaded[each.stage]):
        yield from (job.walk() for job in _jobs(kernel, list(own)))


def _jobs(kernel: LoadedKernel, sweeps: list[Sweep]) -> list["_Job"]:
    """Those for sweeps of one kernel. Each sweep goes alone if a job lacks room for all."""
    held = kernel.facts["rows"] and on_chip.launch(sweeps, kernel.facts["rows"])
    if held and (job := _Job(kernel, held)).fits:
        return [job]
    shares = dict(zip(kernel.stages, starmap(Share, kernel.facts["shares"]), strict=True))
    made = [_Job(kernel, each) for each in teamwork.launches(sweeps, shares)]
    if all(each.fits for each in made):
        return made
    return [_Job(kernel, each) for own in sweeps for each in teamwork.launches([own], shares)]


def _simplified(sweep: Sweep) -> Sweep:
    """The sweep with a stride in place of each leading index that counts within its range."""
    for k in range(sweep.outputs.stop):
        while (own := sweep.operands[k]).indices:
            j, axes = own.indices[0], (*sweep.outer, *sweep.inner)
            index, spans = sweep.operands[j], [each.strides[j] * (each.size - 1) for each in axes]
            low, high = (index.offset + sum(pick(n, 0) for n in spans) for pick in (min, max))
            if index.buffer or low < 0 or high >= index.extent * index.size:
                break

            def moved(axis: Axis, k: int = k, j: int = j, index: Any = index) -> Axis:
                stride = axis.strides[k] + axis.strides[j] // index.size * index.jump
                return Axis(axis.size, (*axis.strides[:k], stride, *axis.strides[k + 1 :]))

            offset = own.offset + index.offset // index.size * index.jump
            own = own._replace(offset=offset, indices=own.indices[1:])
            sweep = replace(
                sweep,
                operands=(*sweep.operands[:k], own, *sweep.operands[k + 1 :]),
                outer=tuple(map(moved, sweep.outer)),
                inner=tuple(map(moved, sweep.inner)),
            )
    return sweep


def _gathers(sweep: Sweep, k: int) -> bool:
    """Whether an operand's lookups differ from column to column."""
    return any(sweep.inner[-1].strides[j] for j in sweep.operands[k].indices)


def _alignments(own: Pass, pack: int) -> dict[int, int]:
    """For each operand that could move a whole pack at once, the alignment that takes."""
    sweep = own.sweep
    return {
        k: min(operand.size * pack, _WIDEST_ACCESS)
        for k in own.used
        if (operand := sweep.operands[k]).buffer
        and sweep.inner[-1].strides[k]
        and not (k in sweep.folds or k in own.by_line or _gathers(sweep, k))
    }


def _is_whole(own: Pass, pack: int) -> Any:
    """1 if the sizes and strides keep every pack whole and aligned, and otherwise 0."""
    sweep, line = own.sweep, own.sweep.inner[-1]
    pairs = [(own.line or line.size, pack)]
    for k, alignment in _alignments(own, pack).items():
        if line.strides[k] != sweep.operands[k].size:
            return 0
        strides = [each.strides[k] for each in (*sweep.outer, *sweep.inner[:-1])]
        strides += (sweep.operands[j].jump for j in sweep.operands[k].indices)
        pairs += ((each, alignment) for each in strides)
    return _are_multiples(*(n for pair in pairs for n in pair))


@one_step
def _are_multiples(*pairs: int) -> int:
    return int(not any(a % b for a, b in zip(pairs[::2], pairs[1::2], strict=True)))


def _further(axes: Sequence[Axis]) -> Iterator[list[int]]:
    """The words of a kr_further_axis for each of these but the first. They are innermost first."""
    period = 1
    for inner, axis in pairwise(axes):
        period *= inner.size
        jumps = (a - b * inner.size for a, b in zip(axis.strides, inner.strides, strict=True))
        yield [*divisors(period), *jumps]


def _in_one_word(numbers: Sequence[int], bits: int) -> int:
    return sum(int(number) << bits * k for k, number in enumerate(numbers))


class _Job:
    """The words of one launch's stages, and those among them that each call fills in."""

    def __init__(self, kernel: LoadedKernel, launch: Launch) -> None:
        self._kernel, self._launch, facts = kernel, launch, kernel.facts
        *starts, end = accumulate(facts["words"], initial=0)
        self._words, self._most_words = [0] * end, end + facts["room"]
        self._pointers: list[tuple[int, Buffer | None]] = []
        self._scalars: list[tuple[int, Scalar, str]] = []
        self._included = [kernel.stages.index(each.sweep.stage) for each in launch.passes]
        shares = [Share(*facts["shares"][at]) for at in self._included]
        if launch.blocks:
            held, stages = Share(facts["rows"]["pack"], 1), facts["rows"]["stages"]
            shares = [Share(1, 1) if each["is_per_row"] else held for each in stages]
        wholes = list(map(_is_whole, launch.passes, (each.pack for each in shares)))
        if launch.blocks:  # its threads take the same columns in every stage
            wholes[0] = _are_all(*wholes)
        for k, at in enumerate(self._included):
            self._add(starts[at], launch.passes[k], shares[k], wholes[k])

    @property
    def fits(self) -> bool:
        return bool(len(self._words) <= self._most_words)

    def _add(self, start: int, own: Pass, share: Share, is_whole: int) -> None:
        """Fill in a stage's sweep, and append its further axes and its indices."""
        sweep, words, line = own.sweep, self._words, own.sweep.inner[-1]
        lines = Axis(1, (0,) * len(sweep.operands))
        inner = list(_further([lines, *reversed(sweep.inner[:-1])]))
        axes = [*inner, *_further(sweep.outer[::-1])]
        shares = teamwork.shares_in_line(sweep, share)
        made = [line.size, teamwork.shares_in_row(sweep, share), *divisors(own.line or shares)]
        for items in line.size, line.size // share.pack:
            made += items // shares, items % shares
        counts = len(words) - start, 2 + len(sweep.operands), len(inner), len(axes)
        made += is_whole, _in_one_word(counts, 16)
        words += (n for axis in axes for n in axis)
        alignments = _alignments(own, share.pack)
        for k in range(sweep.outputs.stop):
            operand = sweep.operands[k]
            if k not in own.used:
                made += 0, 0, 0, _DROPPED
                continue
            made += self._access(sweep, k, start + len(made))
            made[-1] += (alignments.get(k, 1) - 1 << 16) + (len(words) - start << 48)
            for j in operand.indices:
                index = sweep.operands[j]
                words += self._access(sweep, j, len(words))
                words += int(index.type[0] == "i"), index.extent, index.jump
        pending: list[tuple[int, Scalar, str]] = []
        append_scalars(sweep, made, pending)
        self._scalars += ((start + at, scalar, code) for at, scalar, code in pending)
        words[start : start + len(made)] = made

    def _access(self, sweep: Sweep, k: int, at: int) -> list[int]:
        """The words of a kr_access that will lie `at` a word, with no `misfit` or `first_index`."""
        own = sweep.operands[k]
        if own.buffer:
            self._pointers.append((at, own.buffer))
        kind = _MEMORY if own.buffer else _COUNTER if own.constant is None else _CONSTANT
        data = word_of(own.constant, own.type) if kind == _CONSTANT else own.offset
        facts = _in_one_word((kind, own.size, 0, len(own.indices), _gathers(sweep, k), k), 8)
        return [data, sweep.inner[-1].strides[k], sweep.outer[-1].strides[k], facts]

    def walk(self) -> Walk:
        passes, teams, blocks = self._launch
        sweep, pointers = passes[0].sweep, self._pointers
        if not self.fits:
            raise ArgumentError(
                f"one step of the formula uses {len(sweep.operands)} arrays along more axes than a "
                "CUDA launch can describe; split the formula"
            )
        rows = teamwork.rows_of(sweep)
        included = sum(1 << at for at in self._included)
        job = [*teams, *divisors(teams.parts), rows, included, 0, blocks]
        grid, own_bytes = self._grid_of_rows() if blocks else (self._general_grid(), 0)
        looks_up = any(own.indices for each in passes for own in each.sweep.operands)
        head = [*grid._replace(looks_up=looks_up).header(8 * (len(job) + self._most_words)), *job]
        if self._launch.blocks and self._kernel.facts["rows"]["partial_bytes"]:
            pointers = [(_PARTIALS - _HEAD_WORDS, None), *pointers]
        return Walk(
            [*head, *self._words, *[0] * (self._most_words - len(self._words))],
            [(len(head) + at, buffer) for at, buffer in pointers],
            [(len(head) + at, scalar, code) for at, scalar, code in self._scalars],
            own_bytes,
            self._kernel.symbol,
            self._kernel.address,
        )

    def _general_grid(self) -> Grid:
        passes, teams, _ = self._launch
        rows = teamwork.rows_of(passes[0].sweep)
        joins = pieces(rows * WARP) if passes[0].sweep.folds and teams.parts > 1 else 0
        return Grid([pieces(rows, teams.across) * teams.parts, joins])

    def _grid_of_rows(self) -> tuple[Grid, int]:
        """With the bytes of the partial sums."""
        (passes, teams, blocks), facts = self._launch, self._kernel.facts["rows"]
        width, threads = passes[0].sweep.length, (BLOCK, BLOCK, teams.across * teams.along)
        if not (sums := sum(len(each["across"]) for each in facts["stages"])):
            return Grid([0, 0, blocks], threads=threads), 0
        row_bytes = width * facts["partial_bytes"]
        shared = teams.across * row_bytes if teams.across > 1 else 0
        grid = Grid([0, 0, blocks, pieces(width, _JOINED_COLUMNS)], (), shared, threads=threads)
        return grid, pieces(sums * blocks * row_bytes, 8) * 8


@one_step
def _are_all(*flags: int) -> int:
    return int(all(flags))
