"""Stages on arrays with known strides, and the runs of them that can go row by row.

A *sweep* is one box of a stage, with a stride in bytes for each operand along each axis. Sweeps
form a *group* when they share outer axes, and each reads only its own row of what the earlier ones
wrote. A norm's passes are one group, so a row is read from memory once. So are the boxes of one
stage, and the stages that compute indices with the lookup that uses them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from registry.codegen.stages import Access, Box, Buffer, Constant, Stage, Visit
from registry.core.dtypes import ELEMENTS, Shape

#: From a buffer and the shape that it is seen with to its strides in bytes.
StridesOf: TypeAlias = Callable[[Buffer, Shape], Shape]


class Operand(NamedTuple):
    """Without a buffer it is `constant`, or else a counter: its offset over its size."""

    buffer: Buffer | None
    type: str
    offset: int = 0
    constant: Any = None
    #: The positions of the operands whose values are added to its own position.
    indices: range = range(0)
    #: For such an index: its bound, and the bytes that each step of it moves.
    extent: int = 0
    jump: int = 0
    #: For an output: whether it lies on an input of its sweep, so that no point may run twice.
    overwrites: bool = False

    @property
    def size(self) -> int:
        return ELEMENTS[self.type].size


class Axis(NamedTuple):
    """A loop, with each operand's stride along it. A reduced output's is 0."""

    size: int
    strides: Shape

    def split(self, inner: int) -> tuple["Axis", "Axis"]:
        outer = Axis(self.size // inner, tuple(each * inner for each in self.strides))
        return outer, Axis(inner, self.strides)

    def continues(self, inner: "Axis") -> bool:
        return self.strides == tuple(each * inner.size for each in inner.strides)


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The axes in order, with neighbours joined where they can be."""
    made: list[Axis] = []
    for axis in axes:
        if made and made[-1].continues(axis):
            axis = Axis(made.pop().size * axis.size, axis.strides)
        made.append(axis)
    return made


@dataclass(frozen=True)
class Sweep:
    """Its operands are the program's inputs, then its outputs, and then their indices."""

    stage: Stage
    box: Box
    operands: tuple[Operand, ...]
    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...] = ()
    #: Whether the box is the stage's only one.
    is_whole: bool = True

    @classmethod
    def of(cls, visit: Visit, box: Box, strides_of: StridesOf) -> "Sweep":
        """A reduction's rows are its first result's elements. Any other sweep is all outer axes."""
        pending: list[tuple[Access | Constant, int, int]] = []
        pending += ((each, 0, 0) for each in (*box.inputs, *box.outputs))
        operands, strides = [], []
        for access, extent, jump in pending:  # it grows as indices are found
            if isinstance(access, Constant):
                operands.append(Operand(None, access.type, constant=access.value))
                strides.append((0,) * len(box.shape))
                continue
            own = dense_strides(access.shape, access.type)
            own = strides_of(access.buffer, access.shape) if access.buffer else own
            pairs, first = list(zip(access.positions, own, strict=True)), len(pending)
            pending += [(k.source, k.extent, k.step * n) for at, n in pairs for k in at.lookups]
            offset = sum(at.offset * stride for at, stride in pairs)
            indices = range(first, len(pending))
            operands.append(
                Operand(access.buffer, access.type, offset, None, indices, extent, jump)
            )
            strides.append(
                tuple(sum(at.steps[k] * n for at, n in pairs) for k in range(len(box.shape)))
            )
        axes = [Axis(n, tuple(each[k] for each in strides)) for k, n in enumerate(box.shape)]
        longer = tuple(each for each in axes if each.size != 1)
        made = cls(visit.stage, box, tuple(operands), longer, is_whole=len(visit.boxes) == 1)
        return made.by_rows()

    def by_rows(self) -> "Sweep":
        """The sweep by itself, whose inner axes are those of its first reduction."""
        axes, first = (*self.outer, *self.inner), next(iter(self.folds), None)
        inner = tuple(each for each in axes if first is not None and not each.strides[first])
        outer = tuple(each for each in axes if first is None or each.strides[first])
        return replace(self, outer=outer, inner=inner)

    @property
    def outputs(self) -> range:
        return range(len(self.box.inputs), len(self.box.inputs) + len(self.box.outputs))

    @property
    def folds(self) -> dict[int, str]:
        """How each reduced output is combined, by its position among the operands."""
        return {k: kind for k, kind in zip(self.outputs, self.stage.folds, strict=True) if kind}

    @property
    def only_folds(self) -> bool:
        """Whether every output is reduced."""
        return all(self.stage.folds)

    @property
    def length(self) -> int:
        """The elements in a row."""
        return math.prod(each.size for each in self.inner)

    @property
    def cost(self) -> int:
        """Roughly, the instructions for a vector of points."""
        return self.stage.cost + 2 * len(self.operands)

    def is_by_row(self, k: int) -> bool:
        """Whether an operand has one element for each row."""
        along = any(each.strides[k] for each in self.inner)
        return not along and all(each.strides[k] for each in self.outer)

    def is_by_column(self, k: int) -> bool:
        """Whether an operand is one whole row, which all the rows share."""
        across = any(each.strides[k] for each in self.outer)
        return not across and all(each.strides[k] for each in self.inner)

    def interleaves(self, axis: Axis) -> bool:
        """Whether the stage has sets of channels, and each lies as it expects along an axis."""
        return bool(self.stage.channels) and all(
            axis.strides[k] == len(members) * self.operands[k].size
            and self._is_beside(k, members[0], position)
            for members in self.stage.channels
            for position, k in enumerate(members)
        )

    def channels_along(self, axis: Axis) -> tuple[int, ...]:
        """The operands that the stage parts or joins in registers, with lanes along an axis."""
        return sum(self.stage.channels, ()) if self.interleaves(axis) else ()

    def _is_beside(self, k: int, first: int, position: int) -> bool:
        """Whether an operand is always so many elements after another."""
        own, other = self.operands[k], self.operands[first]
        return (
            own.buffer is not None
            and own.buffer == other.buffer
            and not (own.indices or own.overwrites)
            and own.offset == other.offset + position * own.size
            and all(each.strides[k] == each.strides[first] for each in (*self.outer, *self.inner))
        )

    def footprint(self, k: int) -> object:
        """This is equal for operands that touch the same elements of a buffer in each row."""
        steps = sorted((each.strides[k], each.size) for each in self.inner if each.strides[k])
        row = merged(Axis(size, (stride,)) for stride, size in reversed(steps))
        return self.operands[k].offset, [each.strides[k] for each in self.outer], row


def dense_strides(shape: Shape, code: str) -> Shape:
    return tuple(math.prod(shape[k + 1 :]) * ELEMENTS[code].size for k in range(len(shape)))


def groups(sweeps: Iterable[Sweep]) -> Iterator[list[Sweep]]:
    """The sweeps in order, in runs that may go row by row together."""
    group: list[Sweep] = []
    for sweep in sweeps:
        larger = _joined(group, sweep) if group else None
        if group and not larger:
            yield group
        group = larger or [sweep]
    if group:
        yield group


def _joined(group: list[Sweep], sweep: Sweep) -> list[Sweep] | None:
    """The group with the sweep added, if that reads a result of the group's, and only by rows."""
    if not group[0].folds and group[0].stage is sweep.stage and not sweep.stage.scatters:
        return [*group, sweep]
    if (
        sweep.stage.scatters
        or group[0].stage.scatters
        or not (sweep.is_whole and group[0].is_whole)
    ):
        return None
    writers = {own.operands[k].buffer: (at, k) for at, own in enumerate(group) for k in own.outputs}
    reads = [k for k, each in enumerate(sweep.operands) if each.buffer in writers]
    if not reads or any(k in sweep.outputs or sweep.operands[k].indices for k in reads):
        return None
    if not group[0].folds and (sweep.folds or reads[-1] < sweep.outputs.stop):
        return None
    at, written = writers[sweep.operands[reads[0]].buffer]
    rest = [*sweep.outer, *sweep.inner]
    runs = [_take(rest, reads[0], each.size, each.strides[written]) for each in group[at].outer]
    if not all(runs) or (rest and not group[0].folds):
        return None
    group = [replace(own, outer=tuple(_split_like(own.outer, runs))) for own in group]
    sweep = replace(sweep, outer=tuple(axis for run in runs for axis in run), inner=tuple(rest))
    for k in reads:
        at, written = writers[sweep.operands[k].buffer]
        is_unfinished = written in group[at].folds and not group[at].is_by_row(written)
        if is_unfinished or group[at].footprint(written) != sweep.footprint(k):
            return None
    if all(sweep.is_by_row(k) or sweep.is_by_column(k) for k in sweep.folds):
        return [*group, sweep]
    return None


def _take(axes: list[Axis], k: int, size: int, stride: int) -> list[Axis]:
    """Take out of `axes` those along which operand k covers this run, or else give none."""
    run: list[Axis] = []
    while size > 1:
        for axis in axes:
            own = axis.strides[k]
            if 0 < own <= stride < own * axis.size and not (
                stride % own or own * axis.size % stride
            ):
                break
        else:
            return []
        high, low = axis.split(stride // own)
        count = min(high.size, size)
        if max(high.size, size) % count:
            return []
        higher, taken = high.split(count)
        axes.remove(axis)
        axes += [each for each in (higher, low) if each.size > 1]
        run.insert(0, taken)
        size, stride = size // count, stride * count
    return run


def _split_like(axes: Sequence[Axis], runs: Sequence[Sequence[Axis]]) -> Iterator[Axis]:
    for axis, run in zip(axes, runs, strict=True):
        for part in run:
            outer, axis = axis.split(axis.size // part.size)
            yield outer
