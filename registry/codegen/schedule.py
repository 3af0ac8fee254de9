"""Schedules an array formula: from its trace to the stages that compute its results.

Each stored node and each result is a *target*. Targets that are ready together and have one domain
share a stage. Nothing is refused: a node that cannot be computed where it is read gets a buffer,
and scheduling starts again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from registry.codegen.bodies import Body, reading_once, repeated_inputs
from registry.codegen.boxes import Domain, Index, MustStore, Reader, in_boxes
from registry.codegen.channels import by_channels
from registry.codegen.fusion import ALWAYS_STORED, CALLS, MOVES, Fusion
from registry.codegen.interleaving import interleaved
from registry.codegen.lowering import cost_of
from registry.codegen.picks import with_picks_apart
from registry.codegen.stages import (
    Access,
    Box,
    Buffer,
    Call,
    Position,
    Schedule,
    Stage,
    SymbolicSchedule,
    Visit,
)
from registry.codegen.unrolling import unrolled
from registry.core.dtypes import Shape, code_of
from registry.formula.expression import Node
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.shapes.index_maps import Region, lengths, whole
from registry.formula.shapes.sizes import is_unit, same, weight

_MOST_TARGETS = 8
#: An axis of this size is longer than the borders that formulas usually have.
_LONG = 96
_schedules: WeakKeyDictionary[ArrayTrace, list["_Scheduler"]] = WeakKeyDictionary()


def schedule(trace: ArrayTrace, given: Sequence[Any]) -> tuple[SymbolicSchedule, list[int]]:
    """A schedule for a call that the trace holds for, and its atoms' values in that call.

    The first is made for long axes. Short ones may need other boxes, but they follow its choices,
    and so run the same kernels.
    """
    shapes = trace.shapes_in(given)
    if not (known := _schedules.get(trace)):
        known = _schedules[trace] = [_scheduled(trace, _lengthened(trace, shapes), None)]
    for each in known:
        if (values := each.result.validity.values_at(shapes)) is not None:
            return each.result, values
    known.append(made := _scheduled(trace, shapes, known[0]))
    return made.result, made.symbols.values


def _lengthened(trace: ArrayTrace, shapes: list[Any]) -> list[Any]:
    """Shapes that the trace holds for too, with as few short axes as can be."""
    symbols, validity = trace.symbols, trace.symbols.validity
    for atom, (source, axis) in symbols.free():
        if (size := shapes[source][axis]) < _LONG:
            tries = (symbols.resized(shapes, atom, n) for n in (size + _LONG, size * _LONG))
            shapes = next((k for k in tries if validity.values_at(k) is not None), shapes)
    return shapes


def _scheduled(trace: ArrayTrace, shapes: list[Any], model: "_Scheduler | None") -> "_Scheduler":
    forced = set(model.forced if model else ())
    while True:
        try:
            own, joined = by_channels(unrolled(with_picks_apart(trace.at(shapes))))
            return _Scheduler(own, forced | joined, model)
        except MustStore as needed:
            if needed.node in forced:
                raise
            forced.add(needed.node)


@dataclass(eq=False)
class _Target:
    """A value to compute over a domain, and where to put it."""

    #: None for zeros.
    node: int | None
    domain: Shape
    buffer: Buffer
    #: The shape that the buffer is seen with, and the part of it to write.
    shape: Shape
    region: Region | None = None
    #: The reduce, scatter, matmul or scan node that the value goes through.
    through: Node | None = None
    #: Those that must run first. For each, whether this may read its value in the same stage.
    after: dict["_Target", bool] = field(default_factory=dict)
    #: The length of the longest chain of targets that wait for it.
    height: int = 0
    #: The stored nodes of its own size that it reads.
    reads: set[int] = field(default_factory=set)

    @property
    def op(self) -> str:
        return self.through.op if self.through else ""

    @property
    def reduced(self) -> frozenset[int]:
        return frozenset(self.through.value.axes if self.through and self.op == "reduce" else ())


class _Scheduler:
    def __init__(self, trace: ArrayTrace, forced: set[int], model: "_Scheduler | None") -> None:
        """It follows the choices of `model`, an earlier schedule, so as to run the same kernels."""
        self.symbols, self.forced = trace.symbols, forced
        #: By a program's digest: the inputs that are alike, and the operands that interleave.
        self.repeats: dict[str, list[int]] = dict(model.repeats if model else {})
        self.channels: dict[object, Any] = dict(model.channels if model else {})
        self._trace, self._fusion = trace, Fusion(trace, forced)
        self._nodes, self._shapes = trace.nodes, trace.shapes
        self._buffers: dict[int, Buffer] = {}
        self._writers: dict[int, list[_Target]] = {}
        self._targets: list[_Target] = []
        inputs = tuple(Buffer("input", *each.value) for each in trace.nodes if each.op == "input")
        self.result = SymbolicSchedule(self._run(), self.symbols.validity, inputs, trace.captured)

    def _run(self) -> Schedule:
        nodes, stored, trace = self._nodes, self._fusion.stored, self._trace
        outputs = []
        for number, (node, dtype) in enumerate(trace.outputs):
            buffer = Buffer("output", number, code_of(dtype))
            while nodes[node].op == "reshape" and node not in stored:
                node = nodes[node].args[0]
            is_own = node in stored and nodes[node].op != "input" and node not in self._buffers
            if is_own and buffer.type == nodes[node].type:
                self._buffers[node] = buffer
            else:
                outputs.append((node, buffer))
        for node in sorted(stored):
            if nodes[node].op == "input":
                self._buffers[node] = Buffer("input", *nodes[node].value)
            else:
                buffer = self._buffers.setdefault(node, Buffer("temporary", node, nodes[node].type))
                self._writers[node] = self._add_targets(node, buffer)
        for node, buffer in outputs:
            is_tiled = nodes[node].op == "paste" and self._fusion.pieces(node)[0] is None
            if is_tiled and node not in stored:
                self._add_targets(node, buffer)
            else:
                self._add(_Target(node, self._shapes[node], buffer, self._shapes[node]))
        for target in reversed(self._targets):
            for earlier in target.after:
                earlier.height = max(earlier.height, target.height + (not _rounds(target, earlier)))
        kept = [
            (own, self._shapes[k]) for k, own in self._buffers.items() if own.kind == "temporary"
        ]
        return Schedule(tuple(map(self._step, self._batches())), tuple(kept))

    def _add_targets(self, node: int, buffer: Buffer) -> list[_Target]:
        """Those that together put a node's value in a buffer."""
        own, shape = self._nodes[node], self._shapes[node]
        if own.op in ALWAYS_STORED:
            first = [self._add(_Target(None, shape, buffer, shape))] if own.op == "scatter" else []
            target = _Target(own.args[0], self._shapes[own.args[0]], buffer, shape, through=own)
            return [*first, self._add(target, first)]
        if own.op != "paste":
            return [self._add(_Target(node, shape, buffer, shape))]
        start, pieces = self._fusion.pieces(node)
        made = [] if start is None else [self._add(_Target(start, shape, buffer, shape))]
        for region, piece in pieces:
            target = _Target(piece, lengths(region), buffer, shape, region)
            made.append(self._add(target, [] if start is None else made[-1:]))
        return made

    def _add(self, target: _Target, earlier: list[_Target] | None = None) -> _Target:
        target.after = dict.fromkeys(earlier or (), False)
        roots = target.through.args if target.through else [target.node]
        pending = [(node, k == 0) for k, node in enumerate(roots) if node is not None]
        seen = set(pending)
        while pending:
            node, in_place = pending.pop()
            if node in self._buffers and weight(*self._shapes[node]) >= weight(*target.domain):
                target.reads.add(node)
            if node in self._writers:
                for each in self._writers[node]:
                    is_alike = each.node == node and same(each.domain, target.domain)
                    shares = in_place and is_alike and node not in self._fusion.forced
                    target.after[each] = target.after.get(each, True) and shares
            else:
                own = self._nodes[node]
                found = {(arg, in_place and own.op not in MOVES) for arg in own.args} - seen
                seen |= found
                pending += found
        self._targets.append(target)
        return target

    def _batches(self) -> list[list[_Target]]:
        """The targets of each stage. Small domains go first, so that they part no two passes."""
        pending, done, batches = list(self._targets), set[_Target](), []
        while pending:
            ready = [each for each in pending if done.issuperset(each.after)]
            batch = [min(ready, key=lambda each: (weight(*each.domain), -each.height))]
            while len(batch) < _MOST_TARGETS:
                joining = [each for each in pending if _can_join(each, batch, done)]
                joining = [k for k in joining if not _is_better_later(k, batch, pending, done)]
                if not joining:
                    break
                batch.append(max(joining, key=lambda each: each.height))
            pending = [each for each in pending if each not in batch]
            done.update(batch)
            batches.append(batch)
        return batches

    def _step(self, batch: list[_Target]) -> Visit | Call:
        if (first := batch[0]).through and first.op in CALLS:
            result = Access(first.buffer, first.shape, Domain.whole(first.shape).positions, "")
            arrays = [*map(self._strided, first.through.args)]
            arrays.append((first.shape, result._replace(type=first.buffer.type)))
            options = first.through.value._asdict() if first.through.value else {}
            options.pop("detached", None)
            return Call(first.op, tuple(arrays), tuple(options.items()))
        others = [each for each in self._targets if each not in batch]
        written = [
            each
            for each in batch
            if each.buffer.kind == "output" or any(each in other.after for other in others)
        ]
        own = {each.node for each in batch if each in self._writers.get(each.node or 0, ())}
        body = Body(self._trace, self._fusion, own)
        program = body.program([(each.node, each.buffer.type) for each in written])
        folds = [each.through.value.kind if each.op == "reduce" else "" for each in written]  # type: ignore[union-attr]
        whole_axes = {axis for each in written for axis in each.reduced}
        boxes = in_boxes(first.domain, whole_axes, partial(self._box, body, written))
        alike = repeated_inputs(program, boxes, self.repeats.get(program.digest))
        self.repeats.setdefault(program.digest, alike)
        program, boxes = reading_once(program, boxes, alike)
        by_row = [
            k
            for k, own in enumerate(sorted(set(alike)))
            if self._is_by_row(body.inputs[own][0], first.domain)
        ]
        last = len(first.domain) - 1
        by_row += (
            len(program.inputs) + k for k, each in enumerate(written) if last in each.reduced
        )
        cost = sum(map(cost_of, program.nodes))
        scatters = first.op == "scatter"
        channels = () if scatters else interleaved(boxes, folds)
        channels = self.channels.setdefault((program.digest, *folds, scatters), channels)
        stage = Stage(program, tuple(folds), scatters, cost, tuple(by_row), channels)
        return Visit(stage, first.domain, tuple(boxes), tuple(each.buffer for each in written))

    def _is_by_row(self, node: int, domain: Shape) -> bool:
        """Whether an input has one value for each line along the last axis, whatever the sizes."""
        if is_unit((1, *domain)[-1]):
            return False
        while node not in self._buffers and self._nodes[node].op == "view":
            how, node = self._nodes[node].value, self._nodes[node].args[0]
            if how.lookups or any(row[-1:] != (0,) for row in how.steps):
                return False
            if len(how.shape) > len(self._shapes[node]):  # as in `weight[:, None]`
                return True
        return node in self._writers and is_unit((1, *self._shapes[node])[-1])

    def _strided(self, node: int) -> tuple[Shape, Access]:
        """A node as a view of a buffer."""

        def read(domain: Domain) -> Any:
            reader = Reader(self._trace, self._buffers, domain)
            return domain.shape, reader.access(node, domain.positions, self._nodes[node].type)

        whole_shape = self._shapes[node]
        if not (found := in_boxes(whole_shape, set(), read)) and node not in self._buffers:
            raise MustStore(node)  # it is empty, and no box tells which of its pieces is read
        (shape, access), *others = found or [read(Domain.whole(whole_shape))]
        is_view = isinstance(access, Access) and not any(each.lookups for each in access.positions)
        if others or not same(shape, whole_shape) or not is_view:
            raise MustStore(node)
        return shape, access

    def _box(self, body: Body, targets: list[_Target], domain: Domain) -> Box:
        buffers = {k: each for k, each in self._buffers.items() if k not in body.own}
        reader = Reader(self._trace, buffers, domain)
        return Box(
            domain.shape,
            tuple(reader.access(k, reader.index_at(path), code) for k, path, code in body.inputs),
            tuple(
                Access(each.buffer, each.shape, self._place(each, reader, domain), each.buffer.type)
                for each in targets
            ),
            tuple(
                reader.index_at(each) is not None if type(each) is tuple else each
                for each in body.scalars
            ),
        )

    def _place(self, target: _Target, reader: Reader, domain: Domain) -> Index:
        """Where in its buffer a target writes."""
        if target.through and target.op == "scatter":
            how, shape = target.through.value
            return reader.mapped(how, shape, target.through.args[1:], domain.positions)
        region = target.region or whole(target.domain)
        return tuple(
            Position(0, (0,) * len(domain.shape))
            if axis in target.reduced
            else Position(
                span.start + span.step * at.offset, tuple(span.step * k for k in at.steps)
            )
            for axis, (span, at) in enumerate(zip(region, domain.positions, strict=True))
        )


def _rounds(target: _Target, earlier: _Target) -> bool:
    """Whether it only makes a result of a reduction, as by rounding, and can come last of all."""
    is_last = not (target.op or target.height)
    return is_last and earlier.op == "reduce" and same(target.domain, earlier.shape)


def _is_better_later(
    target: _Target, batch: list[_Target], pending: list[_Target], done: set[_Target]
) -> bool:
    """Whether a sum should wait for a later pass that reads all that it does, and delays nothing.

    The pass that it would join here, such as a norm's first, may read less or have less to spare.
    """
    reads_more = not target.reads <= set().union(*(each.reads for each in batch))

    def can_wait_for(other: _Target) -> bool:
        if not other.op:
            return not other.height and not target.height
        return reads_more and other.reduced == target.reduced and other.height >= target.height

    return target.op == "reduce" and any(
        can_wait_for(other)
        and same(other.domain, target.domain)
        and target.reads <= other.reads
        and not _can_join(other, batch, done)
        and other not in batch
        for other in pending
    )


def _can_join(target: _Target, batch: list[_Target], done: set[_Target]) -> bool:
    """A stage's reductions are all along the same axes, or along all the others."""
    if target in batch or not same(target.domain, batch[0].domain):
        return False
    if {target.op, batch[0].op} - {"", "reduce"}:
        return False
    if not all(each in done or (shares and each in batch) for each, shares in target.after.items()):
        return False
    axes = next((each.reduced for each in batch if each.reduced), target.reduced)
    return target.reduced in (frozenset(), axes, frozenset(range(len(target.domain))) - axes)
