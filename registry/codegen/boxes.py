"""Cuts a stage's domain into boxes, in each of which movement is affine index arithmetic.

An index is followed from the domain down through views, reshapes and pastes to a buffer. Where a
step is not affine over the whole box, the box is cut or an axis is split, and the parts start over.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from registry.codegen.stages import Access, Buffer, Constant, Lookup, Position
from registry.core.dtypes import Shape
from registry.formula.array_trace import ArrayTrace
from registry.formula.primitives import IndexMap, Region

Index: TypeAlias = tuple[Position, ...]
#: The movement nodes between a stage's result and an operand. For a paste, True means its piece.
Path: TypeAlias = tuple[tuple[int, bool], ...]
T = TypeVar("T")

#: Past these limits, a copy is cheaper than more boxes.
_MOST_BOXES, _MOST_RESIDUES = 32, 4


class MustStore(Exception):
    """A node cannot be computed where it is read, so it needs a buffer of its own."""

    def __init__(self, node: int) -> None:
        self.node = node


class Domain(NamedTuple):
    """A box of points, and where each of them lies in the stage's whole domain."""

    shape: Shape
    positions: Index
    #: For each of its axes, the axis of the whole domain that it is a part of.
    origins: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Domain":
        axes = range(len(shape))
        index = (Position(0, tuple(int(k == own and shape[k] > 1) for k in axes)) for own in axes)
        return cls(shape, tuple(index), tuple(axes))

    def part(self, axis: int, first: int, *runs: tuple[int, int]) -> "Domain":
        """The box with an axis replaced by axes that have these lengths and steps along it."""

        def spliced(old: Shape, new: Sequence[int]) -> Shape:
            return (*old[:axis], *new, *old[axis + 1 :])

        index = tuple(
            Position(
                each.offset + first * each.steps[axis],
                spliced(each.steps, [each.steps[axis] * step * (n > 1) for n, step in runs]),
            )
            for each in self.positions
        )
        shape = spliced(self.shape, [length for length, _ in runs])
        return Domain(shape, index, spliced(self.origins, [self.origins[axis]] * len(runs)))


class _Refine(Exception):
    """A node's map is affine only on smaller boxes than the present one, such as these."""

    def __init__(self, node: int, axis: int, parts: list[Domain]) -> None:
        self.node, self.axis, self.parts = node, axis, parts


def in_boxes(shape: Shape, whole_axes: set[int], read: Callable[[Domain], T]) -> list[T]:
    """`read` of each box of a domain, in order. No box cuts across any of `whole_axes`."""
    pending, done = [Domain.whole(shape)], list[T]()
    while pending:
        domain = pending.pop()
        try:
            done.append(read(domain))
        except _Refine as refine:
            cuts = len(refine.parts) > 1 and domain.origins[refine.axis] in whole_axes
            if cuts or len(done) + len(pending) > _MOST_BOXES:
                raise MustStore(refine.node) from None
            pending += reversed(refine.parts)
    return done


def _combined(offset: int, terms: Sequence[tuple[int, Position]], rank: int) -> Position:
    """`offset` plus a sum of multiples of positions."""
    terms = [each for each in terms if each[0]]
    if len(terms) == 1 and terms[0][0] == 1:
        own = terms[0][1]
        return Position(own.offset + offset, own.steps, own.lookups)
    return Position(
        offset + sum(factor * each.offset for factor, each in terms),
        tuple(sum(factor * each.steps[k] for factor, each in terms) for k in range(rank)),
        tuple(k._replace(step=k.step * factor) for factor, each in terms for k in each.lookups),
    )


def _groups(source: Shape, result: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape turns into one another. Axes of size 1 are in none."""
    axes = [[k for k, size in enumerate(shape) if size != 1] for shape in (source, result)]
    groups: list[tuple[list[int], list[int]]] = []
    sizes = [1, 1]
    while axes[0] or axes[1]:
        if sizes[0] == sizes[1]:
            groups.append(([], []))
        side = int(sizes[1] < sizes[0])
        groups[-1][side].append(axis := axes[side].pop(0))
        sizes[side] *= (source, result)[side][axis]
    return groups


class Reader:
    """Follows indices through a trace's movement, for the points of one box."""

    def __init__(self, trace: ArrayTrace, buffers: Mapping[int, Buffer], domain: Domain) -> None:
        self._nodes, self._shapes, self._buffers = trace.nodes, trace.shapes, buffers
        self._domain, self._rank = domain, len(domain.shape)
        self._zero = Position(0, (0,) * self._rank)
        self._indices: dict[Path, Index | None] = {(): domain.positions}

    def index_at(self, path: Path) -> Index | None:
        """The index at the end of a path. None if it takes the other side of some paste."""
        known = next(end for end in range(len(path), -1, -1) if path[:end] in self._indices)
        index = self._indices[path[:known]]
        for end, (node, takes_piece) in enumerate(path[known:], known + 1):
            if index is not None:
                index = self._fitted(index, self._shapes[node])
                if self._nodes[node].op == "paste":
                    inside = self._inside(node, index)
                    index = inside if takes_piece else index if inside is None else None
                else:
                    index = self._through(node, index)
            self._indices[path[:end]] = index
        return index

    def access(self, node: int, index: Index | None, code: str) -> Access | Constant:
        """Where a node is read that is only a movement of buffers and constants."""
        while index is not None:
            own, shape = self._nodes[node], self._shapes[node]
            index = self._fitted(index, shape)
            if node in self._buffers or own.op == "iota":
                return Access(self._buffers.get(node), shape, index, code)
            if own.op == "constant":
                return Constant(own.value, code)
            if own.op == "paste":
                inside = self._inside(node, index)
                node, index = (own.args[0], index) if inside is None else (own.args[1], inside)
                continue
            try:
                node, index = own.args[0], self._through(node, index)
            except MustStore:
                source = own.args[0]
                if own.op != "reshape" or not (
                    source in self._buffers or self._nodes[source].op == "iota"
                ):
                    raise
                return Access(self._buffers.get(source), shape, index, code)
        return Constant(0, code)

    def mapped(self, how: IndexMap, source: Shape, indices: Sequence[int], index: Index) -> Index:
        """The index into a source that a map gives. `indices` are the nodes of its lookups."""
        made = [
            _combined(offset, list(zip(steps, index, strict=True)), self._rank)
            for offset, steps in zip(how.offsets, how.steps, strict=True)
        ]
        for axis, node in zip(how.lookups, indices, strict=True):
            read = self.access(node, index, self._stored_type(node))
            if isinstance(read, Constant) or any(each.lookups for each in read.positions):
                raise MustStore(node)
            made[axis] = self._zero._replace(lookups=(Lookup(1, source[axis], read),))
        # An index into an axis of size 1 moves nothing, but it must still be checked.
        checked = tuple(k for each in index for k in each.lookups if k.extent == 1)
        return self._with_checks(tuple(made), checked)

    def _with_checks(self, index: Index, checked: tuple[Lookup, ...]) -> Index:
        if not checked or not index:
            return index
        added = tuple(each._replace(step=0) for each in checked)
        return (*index[:-1], index[-1]._replace(lookups=(*{*index[-1].lookups, *added},)))

    def _stored_type(self, node: int) -> str:
        while node not in self._buffers and self._nodes[node].args:
            node = self._nodes[node].args[0]
        return self._buffers[node].type if node in self._buffers else self._nodes[node].type

    def _fitted(self, index: Index, shape: Shape) -> Index:
        """The index of an operand that is broadcast from this shape."""
        index = index[len(index) - len(shape) :]
        return tuple(
            each
            if size != 1
            else self._zero._replace(lookups=tuple(k for k in each.lookups if k.extent == 1))
            for each, size in zip(index, shape, strict=True)
        )

    def _through(self, node: int, index: Index) -> Index:
        """The index into the operand of a view or a reshape."""
        op, _, (source, *indices), value = self._nodes[node]
        if op == "view":
            if indices and any(each.lookups for each in index):  # a lookup in a lookup's result
                raise MustStore(node)
            return self.mapped(value, self._shapes[source], indices, index)
        old, made = self._shapes[source], [self._zero] * len(self._shapes[source])
        for old_axes, new_axes in _groups(old, value):
            weights = [math.prod(value[j] for j in new_axes if j > k) for k in new_axes]
            terms = [(weight, index[k]) for weight, k in zip(weights, new_axes, strict=True)]
            flat = _combined(0, terms, self._rank)
            for axis in reversed(old_axes[1:]):
                flat, made[axis] = self._divided(flat, old[axis], source)
            made[old_axes[0]] = flat
        checked = tuple(k for each in index for k in each.lookups if k.extent == 1)
        return self._with_checks(tuple(made), checked)

    def _divided(self, flat: Position, size: int, source: int) -> tuple[Position, Position]:
        """`divmod(flat, size)`, if both parts are affine or a split of an axis makes them so."""
        if any(each.step % size for each in flat.lookups):
            raise MustStore(source)
        low = Position(flat.offset % size, tuple(k if k % size else 0 for k in flat.steps))
        least, most = self._bounds(low)
        if least < 0 or most >= size:
            for axis, (step, length) in enumerate(zip(low.steps, self._domain.shape, strict=True)):
                period = size // math.gcd(step, size)
                if 1 < period < length and length % period == 0:
                    runs = (length // period, period), (period, 1)
                    raise _Refine(source, axis, [self._domain.part(axis, 0, *runs)])
            raise MustStore(source)
        steps = tuple(0 if k % size else k // size for k in flat.steps)
        lookups = tuple(each._replace(step=each.step // size) for each in flat.lookups)
        return Position(flat.offset // size, steps, lookups), low

    def _bounds(self, position: Position) -> tuple[int, int]:
        spans = [step * (n - 1) for step, n in zip(position.steps, self._domain.shape, strict=True)]
        least = position.offset + sum(span for span in spans if span < 0)
        return least, least + sum(map(abs, spans))

    def _inside(self, node: int, index: Index) -> Index | None:
        """The index into a paste's piece, or None if the box lies outside its region."""
        region: Region = self._nodes[node].value
        axes = [k for k, size in enumerate(self._shapes[node]) if len(region[k]) != size]
        if any(index[k].lookups for k in axes):
            raise MustStore(node)
        bounds = {k: self._bounds(index[k]) for k in axes}
        for k, (least, most) in bounds.items():
            span, own = region[k], index[k]
            in_step = not any(step % span.step for step in own.steps)
            if (
                most < span[0]
                or least > span[-1]
                or (in_step and (own.offset - span[0]) % span.step)
            ):
                return None
        made = list(index)
        for k, (least, most) in bounds.items():
            span, own = region[k], index[k]
            for axis, step in enumerate(own.steps):
                if step % span.step:
                    raise self._by_residue(node, axis, span.step // math.gcd(step, span.step))
            if least < span[0] or most > span[-1]:
                raise self._cut(node, own, span[0] if least < span[0] else span[-1] + 1)
            steps = tuple(step // span.step for step in own.steps)
            made[k] = Position((own.offset - span[0]) // span.step, steps)
        return tuple(made)

    def _by_residue(self, node: int, axis: int, period: int) -> Exception:
        length = self._domain.shape[axis]
        if min(period, length) > _MOST_RESIDUES:
            return MustStore(node)
        starts = range(min(period, length))
        runs = [(len(range(first, length, period)), period) for first in starts]
        return _Refine(node, axis, [self._domain.part(axis, k, runs[k]) for k in starts])

    def _cut(self, node: int, position: Position, edge: int) -> Exception:
        """Cut the box where a position passes an edge, along the axis that moves it fastest."""
        axis = max(range(self._rank), key=lambda k: abs(position.steps[k]))
        step, length = position.steps[axis], self._domain.shape[axis]
        least, most = self._bounds(position)
        span = abs(step) * (length - 1)
        room = edge - (most - span) if step > 0 else least + span - edge + 1
        first = min(max(-(-room // abs(step)), 1), length - 1)
        runs = (0, first), (first, length - first)
        return _Refine(node, axis, [self._domain.part(axis, at, (n, 1)) for at, n in runs])
