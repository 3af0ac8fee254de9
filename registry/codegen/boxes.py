"""Cuts a stage's domain into boxes, in each of which movement is affine index arithmetic.

An index is followed from the domain down through views, reshapes and pastes to a buffer. Where a
step is not affine over the whole box, the box is cut or an axis is split, and the parts start over.
Sizes may be symbols. Each comparison that a box relies on is then a guard.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from registry.codegen.stages import Access, Buffer, Constant, Lookup, Position
from registry.core.dtypes import Shape
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.shapes.index_maps import IndexMap, Region
from registry.formula.shapes.sizes import exact_quotient, is_unit, literal, present, same, weight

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
        steps = (tuple(int(k == own and not is_unit(shape[k])) for k in axes) for own in axes)
        return cls(shape, tuple(Position(0, each) for each in steps), tuple(axes))

    def part(self, axis: int, first: int, *runs: tuple[int, int]) -> "Domain":
        """The box with an axis replaced by axes that have these lengths and steps along it."""

        def spliced(old: Shape, new: Sequence[int]) -> Shape:
            return (*old[:axis], *new, *old[axis + 1 :])

        index = tuple(
            Position(
                each.offset + first * each.steps[axis],
                spliced(each.steps, [0 if is_unit(n) else each.steps[axis] * k for n, k in runs]),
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
    """`read` of each box of a domain, in order. No box cuts across any of `whole_axes`.

    One that is empty in this call is left out. Any other may turn out empty in a later call.
    """
    pending, done = [Domain.whole(shape)], list[T]()
    while pending:
        domain = pending.pop()
        if any(not present(size) and not size for size in domain.shape):
            continue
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
    terms = [each for each in terms if literal(each[0]) != 0]
    if len(terms) == 1 and is_unit(terms[0][0]):
        own = terms[0][1]
        return Position(own.offset + offset, own.steps, own.lookups)
    return Position(
        offset + sum(factor * each.offset for factor, each in terms),
        tuple(sum(factor * each.steps[k] for factor, each in terms) for k in range(rank)),
        tuple(k._replace(step=k.step * factor) for factor, each in terms for k in each.lookups),
    )


def _groups(source: Shape, result: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape turns into one another. Axes of size 1 are in none."""
    axes = [[k for k, size in enumerate(shape) if not is_unit(size)] for shape in (source, result)]
    groups: list[tuple[list[int], list[int]]] = []
    sizes = [1, 1]
    while axes[0] or axes[1]:
        if same(*sizes):
            groups.append(([], []))
        side = int(weight(sizes[1]) < weight(sizes[0]) if all(axes) else not axes[0])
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
        return self._with_checks(tuple(made), index)

    def _with_checks(self, index: Index, earlier: Index) -> Index:
        """A lookup along an axis of size 1 moves nothing, but it must still be checked."""
        added = [k._replace(step=0) for each in earlier for k in each.lookups if is_unit(k.extent)]
        if not added or not index:
            return index
        lookups = {repr(each): each for each in (*index[-1].lookups, *added)}
        return (*index[:-1], index[-1]._replace(lookups=tuple(lookups.values())))

    def _stored_type(self, node: int) -> str:
        while node not in self._buffers and self._nodes[node].args:
            node = self._nodes[node].args[0]
        return self._buffers[node].type if node in self._buffers else self._nodes[node].type

    def _fitted(self, index: Index, shape: Shape) -> Index:
        """The index of an operand that is broadcast from this shape."""
        index = index[len(index) - len(shape) :]
        return tuple(
            self._zero._replace(lookups=tuple(k for k in each.lookups if is_unit(k.extent)))
            if is_unit(size)
            else each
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
            terms = [(math.prod(value[j] for j in new_axes if j > k), index[k]) for k in new_axes]
            flat = _combined(0, terms, self._rank)
            for axis in reversed(old_axes[1:]):
                flat, made[axis] = self._divided(flat, old[axis], source)
            for axis in old_axes[:1]:
                made[axis] = flat
        return self._with_checks(tuple(made), index)

    def _divided(self, flat: Position, size: int, source: int) -> tuple[Position, Position]:
        """`divmod(flat, size)`, if both parts are affine or a split of an axis makes them so."""
        lookups = tuple(k._replace(step=exact_quotient(k.step, size)) for k in flat.lookups)
        if any(each.step is None for each in lookups):
            raise MustStore(source)
        high = [exact_quotient(step, size) for step in flat.steps]
        steps = tuple(step if k is None else 0 for step, k in zip(flat.steps, high, strict=True))
        least, most = self._bounds(low := Position(flat.offset % size, steps))
        if weight(most) >= weight(size) or least < 0 or most >= size:
            for axis, (step, length) in enumerate(zip(low.steps, self._domain.shape, strict=True)):
                period = _period(step, size)
                count = None if period is None else exact_quotient(length, period)
                if count is not None and not is_unit(period) and not is_unit(count):
                    runs = (count, period), (period, 1)
                    raise _Refine(source, axis, [self._domain.part(axis, 0, *runs)])
            raise MustStore(source)
        return Position(
            flat.offset // size, tuple(0 if k is None else k for k in high), lookups
        ), low

    def _bounds(self, position: Position) -> tuple[int, int]:
        least = most = position.offset
        for step, length in zip(position.steps, self._domain.shape, strict=True):
            if step < 0:
                least += step * (length - 1)
            elif literal(step) != 0:
                most += step * (length - 1)
        return least, most

    def _inside(self, node: int, index: Index) -> Index | None:
        """The index into a paste's piece, or None if the box lies outside its region."""
        region: Region = self._nodes[node].value
        axes = [k for k, size in enumerate(self._shapes[node]) if not same(region[k].length, size)]
        if any(index[k].lookups for k in axes):
            raise MustStore(node)
        bounds = {k: self._bounds(index[k]) for k in axes}
        for k, (least, most) in bounds.items():
            span, own = region[k], index[k]
            in_step = not any(step % span.step for step in own.steps)
            if (
                most < span.start
                or least > span.last
                or (in_step and (own.offset - span.start) % span.step)
            ):
                return None
        made = list(index)
        for k, (least, most) in bounds.items():
            span, own = region[k], index[k]
            for axis, step in enumerate(own.steps):
                if step % span.step:
                    raise self._by_residue(node, axis, span.step)
            if least < span.start or most > span.last:
                raise self._cut(node, own, span.start if least < span.start else span.last + 1)
            steps = tuple(step // span.step for step in own.steps)
            made[k] = Position((own.offset - span.start) // span.step, steps)
        return tuple(made)

    def _by_residue(self, node: int, axis: int, period: int) -> Exception:
        length = self._domain.shape[axis]
        if min(period, weight(length)) > _MOST_RESIDUES:
            return MustStore(node)
        starts = range(min(period, literal(length) or period))
        runs = [((length - first + period - 1) // period, period) for first in starts]
        return _Refine(node, axis, [self._domain.part(axis, k, runs[k]) for k in starts])

    def _cut(self, node: int, position: Position, edge: int) -> Exception:
        """Cut the box where a position passes an edge, along the axis that moves it fastest."""
        steps, shape = position.steps, self._domain.shape
        longer = (k for k in range(self._rank) if literal(steps[k]) != 0 and shape[k] > 1)
        axis = max(longer, key=lambda k: abs(weight(steps[k])))
        step, length = steps[axis], shape[axis]
        least, most = self._bounds(position)
        span = abs(step) * (length - 1)
        room = edge - (most - span) if step > 0 else least + span - edge + 1
        first = min(max(-(-room // abs(step)), 1), length - 1)
        runs = (0, first), (first, length - first)
        return _Refine(node, axis, [self._domain.part(axis, at, (n, 1)) for at, n in runs])


def _period(step: int, size: int) -> Any:
    """After how many steps a position is the same again, modulo a size. None if that is unknown."""
    if literal(step) is not None and literal(size) is not None:
        return literal(size) // math.gcd(literal(step), literal(size))
    period = exact_quotient(size, step)
    return period if period is None or weight(period) > 0 else -period
