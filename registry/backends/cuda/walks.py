"""Writes the jobs with which templates/cuda/stage.cu.j2 runs a group of stages."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from registry.backends.cuda import teamwork
from registry.backends.cuda.chains import kernels
from registry.backends.cuda.grid import MOST_FUNCTIONS, WARP, divisors, pieces
from registry.backends.walk import Kernels, LoadedKernel, Walk, append_scalars, word_of
from registry.codegen.spec import Spec
from registry.codegen.stages import Buffer
from registry.codegen.sweeps import Axis, Sweep
from registry.core.errors import ArgumentError
from registry.core.keys import Key
from registry.formula.operands import Scalar

__all__ = ["helpers", "kernels", "walks"]

#: As in kr/cuda/sweep.cuh.
_MEMORY, _CONSTANT, _COUNTER, _CHOSEN, _GATHERED, _GATHERED_COUNTER, _DROPPED = range(7)


def helpers(key: Key) -> list[Spec]:
    """The kernels that every array formula needs beside its own. A chain needs none."""
    return []


def walks(group: list[Sweep], private: Collection[Buffer], loaded: Kernels) -> Iterator[Walk]:
    """The launches for a group. Its temporaries all lie in memory, whether `private` or not."""
    filled = (each for each in group if all(axis.size for axis in (*each.outer, *each.inner)))
    for kernel, neighbours in groupby(map(_simplified, filled), lambda each: loaded[each.stage]):
        sweeps, room = list(neighbours), kernel.facts["room"]
        packs = dict(zip(kernel.stages, kernel.facts["packs"], strict=True))
        made = [_Job(kernel, each) for each in teamwork.launches(sweeps, packs)]
        if any(len(each.words) > room for each in made):
            made = [_Job(kernel, k) for own in sweeps for k in teamwork.launches([own], packs)]
        yield from (each.walk(room, kernel.address, kernel.symbol) for each in made)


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

    def __init__(self, kernel: LoadedKernel, launch: teamwork.Launch) -> None:
        self._launch = launch
        self.words: list[int] = []
        self._pointers: list[tuple[int, Buffer | None]] = []
        self._scalars: list[tuple[int, Scalar, str]] = []
        self._is_plain = all(_is_plain(each.sweep) for each in launch.passes)
        self._starts: list[int] = []
        passes = {each.sweep.stage: each for each in launch.passes}
        for k, stage in enumerate(kernel.stages):
            self._starts.append(len(self.words) if stage in passes else -1)
            if stage in passes:
                self._add(*passes[stage], kernel.facts["packs"][k])
            elif self._is_plain:  # the later stages keep their places
                self.words += [0] * kernel.facts["words"][k]

    def _add(self, sweep: Sweep, written: Collection[int], pack: int) -> None:
        words, start, line = self.words, len(self.words), sweep.inner[-1]
        axes = [*reversed(sweep.inner), *reversed(sweep.outer)]
        words += len(sweep.inner), len(axes), len(sweep.operands), line.size
        words += teamwork.packs_in_row(sweep, pack), 0, 0
        if any(each.indices for each in sweep.operands):
            self._pointers.append((len(words) - 1, None))
        for k, own in enumerate(sweep.operands):
            kind, indices = _kind(sweep, k, written), own.indices
            if own.buffer:
                self._pointers.append((len(words), own.buffer))
            facts = kind, own.size, own.type[0] == "i", indices.start, len(indices)
            data = word_of(own.constant, own.type) if kind == _CONSTANT else own.offset
            words += data, int.from_bytes(bytes(facts), "little")
        for k, axis in enumerate(axes):
            words += *divisors(axis.size if k else pieces(line.size, pack)), *axis.strides
        words += (n for own in sweep.operands[sweep.outputs.stop :] for n in (own.extent, own.jump))
        words[start + 5] = len(words) - start
        append_scalars(sweep, words, self._scalars)

    def walk(self, room: int, address: int, symbol: str) -> Walk:
        teams, sweep = self._launch.teams, self._launch.passes[0].sweep
        if len(self.words) > room:
            raise ArgumentError(
                f"one step of the formula uses {len(sweep.operands)} arrays along more axes than a "
                "CUDA launch can describe; split the formula"
            )
        rows = teamwork.rows_of(sweep)
        joins = pieces(rows * WARP) if teams.parts > 1 and sweep.folds else 0
        tasks = pieces(rows, teams.across) * teams.parts
        blocks = [tasks * self._is_plain, tasks * (not self._is_plain), joins]
        blocks += [0] * (MOST_FUNCTIONS - len(blocks))
        job = [*teams, rows, *self._starts]
        head = [8 * (len(job) + room), *blocks, *job]  # as `Grid.around` writes it
        looks_up = any(buffer is None for _, buffer in self._pointers)
        return Walk(
            [*head, *self.words, *[0] * (room - len(self.words))],
            [(len(head) + at, buffer) for at, buffer in self._pointers],
            [(len(head) + at, scalar, code) for at, scalar, code in self._scalars],
            8 * looks_up,
            symbol,
            address,
            reports_bounds=looks_up,
        )
