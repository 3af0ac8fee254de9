"""Writes the arguments with which templates/cpu/walker.c.j2 runs a group of stages."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from registry.backends.cpu.tiles import Tiling, chunk_of, tilings
from registry.backends.walk import Kernels, Walk, append_scalars, word_of
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.codegen.stages import Buffer, StageKernel, SymbolicSchedule
from registry.codegen.sweeps import Operand, Sweep, dense_strides
from registry.core.dtypes import ELEMENTS, DType
from registry.core.keys import Key, Layout, Place
from registry.core.tape import one_step
from registry.formula.numbers import Scalar

_TYPES = tuple(ELEMENTS)
_RECIPE = Recipe("walker", None, (("types", _TYPES),))
_FOLDS = ("", "add", "multiply", "maximum", "minimum", "scatter")
_MEMORY, _SCRATCH, _CONSTANT, _COUNTER = range(4)
#: Rows in scratch are padded to this many elements, which no vector exceeds.
_PADDING = 64
#: Up to this many elements are in the cache anyway, and gain nothing from prefetching.
_CACHED = 2**17
#: How many bytes of rows are prefetched before they are read.
_AHEAD = 4096
_WORK_PER_THREAD = 200_000
#: Totals for columns are kept for at most this many parts, and for no fewer rows than this each.
_MOST_PARTS, _ROWS_PER_PART = 64, 32
#: A part does at least this much work for each byte of its totals.
_WORK_PER_BYTE = 128


def kernels(made: SymbolicSchedule, key: Key) -> list[StageKernel]:
    """Each stage is a kernel of its own."""
    return [StageKernel(each.spec(key), (each,), {}) for each in made.stages]


def helpers(key: Key) -> list[Spec]:
    """The kernel that runs every array formula's stages."""
    return [Spec(Key("walker", Place.cpu, DType.float32, Layout.plain, key.isa), _RECIPE)]


def walks(group: list[Sweep], private: Collection[Buffer], loaded: Kernels) -> Iterator[Walk]:
    """The launches for a group. `private` has the temporaries that nothing outside it uses."""
    return (_Writer(each, loaded).walk() for each in tilings(group, private))


class _Operand(NamedTuple):
    """The walker's `operand`."""

    data: int
    home: int
    type: int
    size: int
    staging: int = 0
    pitch: int = 0
    is_staged: int = 0
    is_kept: int = 0
    siblings: int = 0
    overwrites: int = 0
    first_index: int = 0
    indices: int = 0
    extent: int = 0
    jump: int = 0
    fold: int = 0
    result: int = 0
    columns: int = 0
    totals: int = 0
    strides: tuple[int, ...] = ()


@one_step
def _padded(count: int) -> int:
    """With one more cache line than whole pages, so that a tile's rows share no cache set."""
    count += -count % _PADDING
    return count + 16 * (count % 256 == 0)


@one_step
def _parts(tasks: int, rows: int, work: int, part_bytes: int) -> int:
    worthwhile = min(rows // _ROWS_PER_PART, work // (_WORK_PER_BYTE * part_bytes))
    return max(min(tasks, _MOST_PARTS, worthwhile), min(tasks, 2))


class _Writer:
    def __init__(self, tiling: Tiling, kernels: Kernels) -> None:
        self._tiling, self._kernels = tiling, kernels
        self._words: list[int] = []
        self._pointers: list[tuple[int, Buffer | None]] = []
        self._scalars: list[tuple[int, Scalar, str]] = []
        self._scratch_bytes = self._part_bytes = 0
        self._locals: dict[Buffer, int] = {}
        self._staged: dict[object, int] = {}
        self._prefetched = _prefetches(tiling) if tiling.elements > _CACHED else {}

    def walk(self) -> Walk:
        tiling = self._tiling
        sizes = [each.size for each in tiling.sweeps[0].outer]
        self._words = [0] * (header := 10 + len(sizes))
        for number, sweep in enumerate(tiling.sweeps):
            self._add_stage(sweep, self._prefetched.get(number))
        parts = tiling.tasks
        if self._part_bytes:
            parts = _parts(parts, math.prod(sizes), tiling.work, self._part_bytes)
            self._pointers.append((7, None))
        # A scatter adds in one order, on one thread.
        threads = 1 if tiling.sweeps[0].stage.scatters else tiling.work // _WORK_PER_THREAD
        self._words[:header] = (
            *(len(tiling.sweeps), tiling.blocked, tiling.block, tiling.tasks, parts, threads),
            *(self._scratch_bytes, 0, self._part_bytes, len(sizes), *sizes),
        )
        symbol = self._kernels[tiling.sweeps[-1].stage][1]
        return Walk(self._words, self._pointers, self._scalars, parts * self._part_bytes, symbol)

    def _allocate(self, size: int) -> int:
        offset = self._scratch_bytes
        self._scratch_bytes += size + -size % 64
        return offset

    def _is_across(self, sweep: Sweep) -> bool:
        return self._tiling.across or sweep.length == 1

    def _add_stage(self, sweep: Sweep, prefetch: "_Prefetch | None") -> None:
        words, start, program = self._words, len(self._words), sweep.stage.program
        operands = [self._operand(sweep, k) for k in range(len(sweep.operands))]
        buffers = [each.buffer for each in sweep.operands]
        lanes = sweep.outer[self._tiling.blocked] if self._is_across(sweep) else sweep.inner[-1]
        for members in _siblings(sweep, lanes.strides):
            if all(operands[k].home == _MEMORY for k in members):
                self._stage_together(sweep, operands, members)
        prefetched = self._rows_ahead(sweep, operands)
        if prefetch:
            own = prefetch.sweep.operands[prefetch.operand]
            strides = [each.strides[prefetch.operand] for each in prefetch.sweep.outer]
            ahead = prefetch.blocks * self._tiling.block * strides[self._tiling.blocked]
            prefetched, strides = (len(operands), ahead, 1), strides + [0] * len(sweep.inner)
            operands.append(_Operand(own.offset, _MEMORY, 0, own.size, strides=tuple(strides)))
            buffers.append(own.buffer)
        for k in sweep.folds:
            operands.append(operands[k])
            buffers.append(buffers[k])
            operands[k] = self._accumulators(sweep, k, operands[k], len(operands) - 1)
        words += self._kernels[sweep.stage][0], 0, len(program.inputs), len(program.outputs)
        words += len(operands), len(program.scalars), int(self._is_across(sweep))
        words += chunk_of(self._tiling, sweep), *prefetched, len(sweep.inner)
        words += (each.size for each in sweep.inner)
        append_scalars(sweep, words, self._scalars)
        for operand, buffer in zip(operands, buffers, strict=True):
            if operand.home == _MEMORY:
                self._pointers.append((len(words), buffer))
            words += *operand[:-1], *operand.strides
        words[start + 1] = len(words) - start

    def _rows_ahead(self, sweep: Sweep, operands: list[_Operand]) -> tuple[int, int, int]:
        """How to prefetch an input whose rows are too far apart for the processor to foresee."""
        tiling, chunk = self._tiling, chunk_of(self._tiling, sweep)
        across, blocked = self._is_across(sweep), sweep.outer[tiling.blocked]
        lanes, width = (blocked, tiling.block) if across else (sweep.inner[-1], chunk)
        slower = sweep.inner[-1:] if across else sweep.inner[-2:-1]
        for k, own in enumerate(
            operands[: sweep.outputs.start] if tiling.elements > _CACHED else ()
        ):
            is_direct = own.home == _MEMORY and not own.indices and lanes.strides[k] == own.size
            if is_direct and slower and abs(slower[0].strides[k]) > width * own.size:
                rows = -(-_AHEAD // (width * own.size * (1 if across else tiling.block)))
                return k, rows * slower[0].strides[k], 0
        return -1, 0, 0

    def _stage_together(self, sweep: Sweep, operands: list[_Operand], members: list[int]) -> None:
        """Have the first of some interleaved operands move them all, in one pass over memory."""
        chunk = chunk_of(self._tiling, sweep)
        height = chunk if self._is_across(sweep) else self._tiling.block
        pitch = operands[members[0]].pitch
        start = self._allocate(height * pitch * len(members))
        for position, k in enumerate(members):
            self._staged = {
                key: at for key, at in self._staged.items() if at != operands[k].staging
            }
            operands[k] = operands[k]._replace(
                staging=start + position * pitch,
                pitch=pitch * len(members),
                is_staged=int(position > 0),
                siblings=len(members),
            )

    def _operand(self, sweep: Sweep, k: int) -> _Operand:
        own, tiling = sweep.operands[k], self._tiling
        strides = tuple(each.strides[k] for each in (*sweep.outer, *sweep.inner))
        home = _MEMORY if own.buffer else _COUNTER if own.constant is None else _CONSTANT
        data = word_of(own.constant, own.type) if home == _CONSTANT else own.offset
        made = _Operand(data, home, _TYPES.index(own.type), own.size, strides=strides)._replace(
            first_index=own.indices.start,
            indices=len(own.indices),
            extent=own.extent,
            jump=own.jump,
            overwrites=int(own.overwrites),
            fold=_FOLDS.index("scatter") * (sweep.stage.scatters and k in sweep.outputs),
        )
        if own.buffer in tiling.local:
            made = self._in_scratch(sweep, own, made)
            if self._is_across(sweep):  # its rows are padded already
                return made
        return (
            made if k >= sweep.outputs.stop or k in sweep.folds else self._staging(sweep, k, made)
        )

    def _in_scratch(self, sweep: Sweep, own: Operand, made: _Operand) -> _Operand:
        """A local temporary: a block's rows in turn, or side by side if lanes cross them."""
        assert own.buffer is not None
        tiling, inner = self._tiling, made.strides[len(sweep.outer) :]
        length = math.prod(axis.size for axis, n in zip(sweep.inner, inner, strict=True) if n)
        if tiling.across or length == 1:
            by_row, elements = own.size, length * _padded(tiling.block)
            inner = tuple(each * _padded(tiling.block) for each in inner)
        else:
            by_row, elements = own.size * _padded(length), tiling.block * _padded(length)
        if own.buffer not in self._locals:
            self._locals[own.buffer] = self._allocate(elements * own.size)
        strides = (*self._by_block(sweep, by_row), *inner)
        return made._replace(data=self._locals[own.buffer], home=_SCRATCH, strides=strides)

    def _by_block(self, sweep: Sweep, stride: int) -> list[int]:
        return [stride * (k == self._tiling.blocked) for k in range(len(sweep.outer))]

    def _staging(self, sweep: Sweep, k: int, made: _Operand) -> _Operand:
        """Give an operand dense rows. One that is contiguous needs them only for a narrow tile."""
        tiling, chunk = self._tiling, chunk_of(self._tiling, sweep)
        across = self._is_across(sweep)
        height, width = (chunk, tiling.block) if across else (tiling.block, chunk)
        step = made.strides[tiling.blocked if across else -1]
        is_plain = not made.indices and made.home != _COUNTER and not made.fold
        is_direct = is_plain and (step == made.size or (not step and k not in sweep.outputs))
        pitch = made.size * (_PADDING if is_direct and not made.overwrites else _padded(width))
        stays = is_plain and not is_direct and k not in sweep.outputs and sweep.length == chunk
        key = (
            (sweep.operands[k].buffer, made.data, made.strides, across, chunk)
            if stays
            else object()
        )
        is_staged = key in self._staged
        if not is_staged:
            self._staged[key] = self._allocate(height * pitch)
        last = len(sweep.outer) - 1
        is_kept = (
            stays and made.home == _MEMORY and last != tiling.blocked and not made.strides[last]
        )
        return made._replace(
            staging=self._staged[key], pitch=pitch, is_staged=int(is_staged), is_kept=int(is_kept)
        )

    def _accumulators(self, sweep: Sweep, k: int, result: _Operand, position: int) -> _Operand:
        made = _Operand(0, _SCRATCH, result.type, result.size)
        made = made._replace(fold=_FOLDS.index(sweep.folds[k]), result=position)
        is_local, block = result.home == _SCRATCH, self._tiling.block
        spans_rows = all(each.strides[k] or each.size == 1 for each in sweep.outer)
        if is_local or (spans_rows and not any(each.strides[k] for each in sweep.inner)):
            return made._replace(
                data=result.data if is_local else self._allocate(_padded(block) * result.size),
                totals=self._allocate(8 * block),
                strides=(*self._by_block(sweep, result.size), *[0] * len(sweep.inner)),
            )
        inner = dense_strides(tuple(each.size for each in sweep.inner), sweep.operands[k].type)
        totals, self._part_bytes = self._part_bytes, self._part_bytes + 8 * _padded(sweep.length)
        return made._replace(
            data=self._allocate((sweep.length + _PADDING) * result.size),
            columns=sweep.length,
            totals=totals,
            strides=(*[0] * len(sweep.outer), *inner),
        )


class _Prefetch(NamedTuple):
    """An operand of some sweep, and how many blocks ahead of the present one to fetch it."""

    sweep: Sweep
    operand: int
    blocks: int


def _prefetches(tiling: Tiling) -> dict[int, _Prefetch]:
    """By the number of a stage, what it fetches as it works. Each array goes to a different one."""
    length = max(each.length for each in tiling.sweeps)
    streams: dict[Buffer | None, tuple[int, int]] = {}
    for number, sweep in enumerate(tiling.sweeps):
        for k, own in enumerate(sweep.operands[: sweep.outputs.stop]):
            is_contiguous = sweep.outer[tiling.blocked].strides[k] == length * own.size
            if is_contiguous and own.buffer and own.buffer not in tiling.local and not own.indices:
                streams.setdefault(own.buffer, (number, k))
    passes = [k for k, each in enumerate(tiling.sweeps) if each.length == length]
    first = tiling.sweeps[passes[0]]
    lanes = first.outer[tiling.blocked] if tiling.across else first.inner[-1]
    if len(passes) == 1 and first.folds and not any(lanes.strides[k] for k in first.folds):
        return {}  # it only reads, and the processor's own prefetching is faster at that
    return {
        at: _Prefetch(tiling.sweeps[number], k, int(at >= number))
        for at, (number, k) in zip(reversed(passes), streams.values(), strict=False)
    }


def _siblings(sweep: Sweep, step: Sequence[int]) -> Iterator[list[int]]:
    """The sets of operands that interleave, as the channels of a pixel do, in the order of memory.

    `step` has each one's stride along the lanes.
    """
    for side in (range(sweep.outputs.start), sweep.outputs):
        places: dict[tuple[Any, ...], int] = {
            (own.buffer, own.offset, *(each.strides[k] for each in sweep.outer + sweep.inner)): k
            for k, own in zip(side, sweep.operands[side.start :], strict=False)
            if own.buffer and not own.indices and k not in sweep.folds and not sweep.stage.scatters
        }
        for (buffer, offset, *strides), k in list(places.items()):
            size = sweep.operands[k].size
            offsets = range(offset, offset + step[k], size) if size < step[k] <= 4 * size else ()
            keys = [(buffer, own, *strides) for own in offsets]
            if keys and not step[k] % size and all(key in places for key in keys):
                yield [places.pop(key) for key in keys]
