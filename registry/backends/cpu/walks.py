"""Writes the arguments with which templates/cpu/walker.c.j2 runs a group of stages."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from registry.backends.cpu.streaming import Prefetch, passes_cache, prefetches
from registry.backends.cpu.tiles import Tiling, chunk_of, tilings
from registry.backends.walk import Kernels, Walk, append_scalars, word_of
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.codegen.stages import Buffer, StageKernel, SymbolicSchedule
from registry.codegen.sweeps import Operand, Sweep, dense_strides
from registry.core.dtypes import ELEMENTS, DType
from registry.core.keys import Key, Layout, Place
from registry.core.tape import one_step
from registry.formula.recorder.numbers import Scalar

_TYPES = tuple(ELEMENTS)
_RECIPE = Recipe("walker", None, (("types", _TYPES),))
_FOLDS = ("", "add", "multiply", "maximum", "minimum", "scatter")
_MEMORY, _SCRATCH, _CONSTANT, _COUNTER, _PART = range(5)
#: Rows in scratch are padded to this many elements, which no vector exceeds.
_PADDING = 64
#: A row is copied to aligned memory if this many others read it.
_SHARING_ROWS = 16
_WORK_PER_THREAD = 200_000
#: The most tasks whose results are written together.
_COLLECTED = 64
#: Column sums are kept for at most this many parts, and for no fewer rows than this each.
_MOST_PARTS, _ROWS_PER_PART = 64, 32
#: A part does at least this much work for each byte of its accumulators.
_WORK_PER_BYTE = 256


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
    kept_axes: int = 0
    is_channel: int = 0
    collects: int = 0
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

    def walk(self) -> Walk:
        tiling = self._tiling
        sizes = [each.size for each in tiling.sweeps[0].outer]
        self._words = [0] * (header := 10 + len(sizes))
        prefetched = prefetches(tiling)
        for number, sweep in enumerate(tiling.sweeps):
            self._add_stage(sweep, prefetched.get(number))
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
        own_bytes = parts * self._part_bytes + 64 if self._part_bytes else 0
        return Walk(self._words, self._pointers, self._scalars, own_bytes, symbol)

    def _allocate(self, size: int) -> int:
        offset = self._scratch_bytes
        self._scratch_bytes += size + -size % 64
        return offset

    def _add_stage(self, sweep: Sweep, prefetch: Prefetch | None) -> None:
        words, start, program = self._words, len(self._words), sweep.stage.program
        tiling = self._tiling
        channels = sweep.channels_along(tiling.lanes(sweep))
        operands = [self._operand(sweep, k, k in channels) for k in range(len(sweep.operands))]
        buffers = [each.buffer for each in sweep.operands]
        prefetched = (-1, 0, 0, 0)
        if prefetch:
            owner, k, ahead, step, is_contiguous = prefetch
            own = owner.operands[k]
            strides = [each.strides[k] for each in owner.outer]
            strides += [0 if is_contiguous else each.strides[k] for each in sweep.inner]
            prefetched = len(operands), ahead, step, int(is_contiguous)
            operands.append(_Operand(own.offset, _MEMORY, 0, own.size, strides=tuple(strides)))
            buffers.append(own.buffer)
        for k in sweep.folds:
            operands.append(operands[k])
            buffers.append(buffers[k])
            operands[k] = self._accumulators(sweep, k, operands[k], len(operands) - 1)
        words += self._kernels[sweep.stage][0], 0, len(program.inputs), len(program.outputs)
        words += len(operands), len(program.scalars), int(tiling.is_across(sweep))
        words += chunk_of(tiling, sweep), int(bool(channels)), int(passes_cache(tiling, sweep))
        words += *prefetched, len(sweep.inner)
        words += (each.size for each in sweep.inner)
        append_scalars(sweep, words, self._scalars)
        for operand, buffer in zip(operands, buffers, strict=True):
            if operand.home == _MEMORY:
                self._pointers.append((len(words), buffer))
            words += *operand[:-1], *operand.strides
        words[start + 1] = len(words) - start

    def _operand(self, sweep: Sweep, k: int, is_channel: bool) -> _Operand:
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
            is_channel=int(is_channel),
            fold=_FOLDS.index("scatter") * (sweep.stage.scatters and k in sweep.outputs),
        )
        if own.buffer in tiling.local:
            made = self._in_scratch(sweep, own, made)
            if tiling.is_across(sweep):  # its rows are padded already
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
        """Give an operand dense rows. One that the stage can read where it lies needs them only
        for a narrow tile.
        """
        tiling, chunk = self._tiling, chunk_of(self._tiling, sweep)
        across, rank = tiling.is_across(sweep), len(sweep.outer)
        height, width = (chunk, tiling.block) if across else (tiling.block, chunk)
        step = made.strides[tiling.blocked if across else -1]
        is_plain = not made.indices and made.home != _COUNTER and not made.fold
        is_direct = is_plain and (step == made.size or (not step and k not in sweep.outputs))
        is_read_whole = not made.indices and k not in sweep.outputs and sweep.length == chunk
        fixed_from = rank
        while is_read_whole and made.home != _SCRATCH and fixed_from:
            if made.strides[fixed_from - 1]:
                break
            fixed_from -= 1
        # A row that many share is worth an aligned copy. So is a constant: it then needs no mask.
        is_shared = fixed_from <= tiling.blocked and not across and width >= _PADDING // 2
        is_shared = is_shared and sweep.outer[tiling.blocked].size >= _SHARING_ROWS
        is_shared = is_shared and bool(step or made.home == _CONSTANT)
        is_direct = (is_direct and not is_shared) or bool(made.is_channel)
        pitch = made.size * (_PADDING if is_direct and not made.overwrites else _padded(width))
        if across and sweep.length == 1 and is_plain and not is_direct and k in sweep.outputs:
            count = self._collected(sweep, k, made)
            made, height = made._replace(collects=pitch * bool(count)), count or 1
        stays = is_read_whole and not is_direct
        place = sweep.operands[k].buffer, *made[:3], made.strides, across, chunk
        key = place if stays else object()
        is_staged = key in self._staged
        if not is_staged:
            self._staged[key] = self._allocate((1 if is_shared else height) * pitch)
        return made._replace(
            staging=self._staged[key],
            pitch=pitch,
            is_staged=int(is_staged),
            kept_axes=(rank - fixed_from) * stays,
        )

    def _collected(self, sweep: Sweep, k: int, result: _Operand) -> int:
        """How many tasks in a row write a result's neighbouring elements, or 0 if none do.

        A transposing copy of all their rows is quicker than spreading each by itself.
        """
        tiling, last = self._tiling, len(sweep.outer) - 1
        uses = [own.buffer for each in tiling.sweeps for own in each.operands]
        if uses.count(sweep.operands[k].buffer) > 1 or tiling.blocked == last:
            return 0
        is_beside = result.home == _MEMORY and result.strides[last] == result.size
        return sweep.outer[last].size if is_beside and sweep.outer[last].size <= _COLLECTED else 0

    def _accumulators(self, sweep: Sweep, k: int, result: _Operand, position: int) -> _Operand:
        made = _Operand(0, _SCRATCH, result.type, result.size)
        made = made._replace(fold=_FOLDS.index(sweep.folds[k]), result=position)
        is_local, block = result.home == _SCRATCH, self._tiling.block
        spans_rows = all(each.strides[k] or each.size == 1 for each in sweep.outer)
        if is_local or (spans_rows and not any(each.strides[k] for each in sweep.inner)):
            count, pitch = self._collected(sweep, k, result), _padded(block) * result.size
            strides = self._by_block(sweep, result.size)
            strides[-1] = pitch if count else strides[-1]
            return made._replace(
                data=result.data if is_local else self._allocate((count or 1) * pitch),
                collects=pitch if count else 0,
                totals=self._allocate(8 * block),
                strides=(*strides, *[0] * len(sweep.inner)),
            )
        sizes = tuple(each.size if each.strides[k] else 1 for each in sweep.inner)
        columns, dense = math.prod(sizes), dense_strides(sizes, sweep.operands[k].type)
        inner = [n if each.strides[k] else 0 for n, each in zip(dense, sweep.inner, strict=True)]
        start = self._part_bytes
        self._part_bytes += _padded(columns + _PADDING) * result.size
        return made._replace(
            data=start,
            home=_PART,
            columns=columns,
            totals=self._allocate(8 * columns),
            strides=(*[0] * len(sweep.outer), *inner),
        )
