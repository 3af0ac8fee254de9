"""Writes the jobs with which templates/cuda/stage.cu.j2 runs a group of stages."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from registry.backends.cuda import on_chip, teamwork
from registry.backends.cuda.chains import kernels
from registry.backends.cuda.grid import WARP, Grid, divisors, pieces
from registry.backends.walk import Kernels, LoadedKernel, Walk, append_scalars, word_of
from registry.codegen.spec import Spec
from registry.codegen.stages import Buffer
from registry.codegen.sweeps import Axis, Sweep
from registry.core.errors import ArgumentError
from registry.core.keys import Key
from registry.formula.numbers import Scalar

__all__ = ["helpers", "kernels", "walks"]

#: As in kr/cuda/sweep.cuh.
_MEMORY, _CONSTANT, _COUNTER, _CHOSEN, _GATHERED, _GATHERED_COUNTER, _DROPPED = range(7)


def helpers(key: Key) -> list[Spec]:
    """The kernels that every array formula needs beside its own. A chain needs none."""
    return []


def walks(group: list[Sweep], private: Collection[Buffer], loaded: Kernels) -> Iterator[Walk]:
    """The launches for a group. A `private` temporary that only one of them uses stays on chip."""
    filled = (each for each in group if all(axis.size for axis in (*each.outer, *each.inner)))
    runs = groupby(map(_simplified, filled), lambda each: loaded[each.stage])
    launches = [(kernel, each) for kernel, own in runs for each in _launches(kernel, list(own))]
    users = Counter(own for _, each in launches for own in _buffers_of(each))
    lonely = {each for each in private if users[each] == 1}
    for kernel, launch in launches:
        yield _Job(kernel, on_chip.keep(launch, lonely)).walk()


def _launches(kernel: LoadedKernel, sweeps: list[Sweep]) -> list[teamwork.Launch]:
    """The launches for sweeps of one kernel. Each goes alone if the job lacks room for all."""
    packs = dict(zip(kernel.stages, kernel.facts["packs"], strict=True))
    made = list(teamwork.launches(sweeps, packs))
    if all(_Job(kernel, on_chip.Residence(each, {}, [], 0)).fits for each in made):
        return made
    return [each for own in sweeps for each in teamwork.launches([own], packs)]


def _buffers_of(launch: teamwork.Launch) -> set[Buffer | None]:
    return {
        own.buffer
        for sweep, written in launch.passes
        for k, own in enumerate(sweep.operands)
        if k in written or k not in sweep.outputs
    }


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


def _kind(sweep: Sweep, k: int, written: Collection[int]) -> int:
    own = sweep.operands[k]
    if k in sweep.outputs and k not in written:
        return _DROPPED
    if own.buffer is None and own.constant is not None:
        return _CONSTANT
    if not own.indices:
        return _MEMORY if own.buffer else _COUNTER
    varies = any(sweep.inner[-1].strides[j] for j in own.indices)
    return _GATHERED_COUNTER if not own.buffer else _GATHERED if varies else _CHOSEN


def _is_plain(sweep: Sweep) -> bool:
    in_memory = all(each.buffer and not each.indices for each in sweep.operands)
    has_indices = len(sweep.operands) > sweep.outputs.stop
    return in_memory and not has_indices and len(sweep.outer) == len(sweep.inner) == 1


class _Job:
    """The words of one launch's stages, and those among them that each call fills in."""

    def __init__(self, kernel: LoadedKernel, residence: on_chip.Residence) -> None:
        self._kernel, self._residence = kernel, residence
        launch = residence.launch
        self.words: list[int] = []
        self._pointers: list[tuple[int, Buffer | None]] = []
        self._scalars: list[tuple[int, Scalar, str]] = []
        self._is_plain = all(_is_plain(each.sweep) for each in launch.passes)
        self._starts: list[int] = []
        self._fetched: list[int] = []
        passes = {each.sweep.stage: at for at, each in enumerate(launch.passes)}
        for k, stage in enumerate(kernel.stages):
            self._starts.append(len(self.words) if stage in passes else -1)
            if stage in passes:
                self._add(passes[stage], kernel.facts["packs"][k])
            elif self._is_plain:  # the later stages keep their places
                self.words += [0] * kernel.facts["words"][k]

    @property
    def fits(self) -> bool:
        return bool(len(self.words) <= self._kernel.facts["room"])

    def _add(self, at: int, pack: int) -> None:
        launch, offsets, fetched, _ = self._residence
        sweep, written = launch.passes[at]
        words, start, line = self.words, len(self.words), sweep.inner[-1]
        self._fetched += (start + (k << 32) for own, k in fetched if own == at)
        axes = [*reversed(sweep.inner), *reversed(sweep.outer)]
        words += len(sweep.inner), len(axes), len(sweep.operands), line.size
        words += teamwork.packs_in_row(sweep, pack), 0
        for k, own in enumerate(sweep.operands):
            kind, indices = _kind(sweep, k, written), own.indices
            is_on_chip, unit = (at, k) in offsets, offsets.get((at, k), 0)
            if own.buffer and kind != _DROPPED and (not is_on_chip or (at, k) in fetched):
                self._pointers.append((len(words), own.buffer))
            facts = kind, own.size, own.type[0] == "i", indices.start, len(indices), is_on_chip
            data = word_of(own.constant, own.type) if kind == _CONSTANT else own.offset
            words += data, int.from_bytes(bytes(facts), "little") + (unit << 48)
        for k, axis in enumerate(axes):
            words += *divisors(axis.size if k else pieces(line.size, pack)), *axis.strides
        words += (n for own in sweep.operands[sweep.outputs.stop :] for n in (own.extent, own.jump))
        words[start + 5] = len(words) - start
        append_scalars(sweep, words, self._scalars)

    def walk(self) -> Walk:
        (passes, teams), _, _, team_units = self._residence
        sweep, room = passes[0].sweep, self._kernel.facts["room"]
        if not self.fits:
            raise ArgumentError(
                f"one step of the formula uses {len(sweep.operands)} arrays along more axes than a "
                "CUDA launch can describe; split the formula"
            )
        rows = teamwork.rows_of(sweep)
        joins = pieces(rows * WARP) if teams.parts > 1 and sweep.folds else 0
        tasks = pieces(rows, teams.across) * teams.parts
        blocks = [tasks * self._is_plain, tasks * (not self._is_plain), joins]
        looks_up = any(own.indices for each in passes for own in each.sweep.operands)
        fetched = [*self._fetched, *[-1] * on_chip.MOST_FETCHED][: on_chip.MOST_FETCHED]
        job = [*teams, *divisors(teams.parts), rows, team_units, *fetched, *self._starts]
        grid = Grid(blocks, job, teams.across * team_units * on_chip.UNIT, looks_up)
        head = [*grid.header(8 * (len(job) + room)), *job]
        return Walk(
            [*head, *self.words, *[0] * (room - len(self.words))],
            [(len(head) + at, buffer) for at, buffer in self._pointers],
            [(len(head) + at, scalar, code) for at, scalar, code in self._scalars],
            0,
            self._kernel.symbol,
            self._kernel.address,
        )
