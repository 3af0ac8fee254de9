"""Schedules an array formula: from its trace to the stages that compute its results.

Each stored node and each result is a *target*. Targets that are ready together and have one domain
share a stage. Nothing is refused: a node that cannot be computed where it is read gets a buffer,
and scheduling starts again.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from registry.codegen.boxes import Domain, Index, MustStore, Path, Reader, in_boxes
from registry.codegen.fusion import MOVES, NUMBERS, Fusion
from registry.codegen.stages import Access, Box, Buffer, Position, Product, Schedule, Stage
from registry.core.dtypes import HALVES, Shape, code_of
from registry.formula.array_trace import ArrayTrace
from registry.formula.expression import Builder, Node, Port, Program
from registry.formula.primitives import Region

#: The most arrays that one target reads, and the most targets in a stage.
_MOST_INPUTS, _MOST_TARGETS = 56, 8
_schedules: WeakKeyDictionary[ArrayTrace, Schedule] = WeakKeyDictionary()


def schedule(trace: ArrayTrace) -> Schedule:
    """The steps for a trace, which are kept as long as it is."""
    forced: set[int] = set()
    while trace not in _schedules:
        try:
            _schedules[trace] = _Scheduler(trace, Fusion(trace, forced)).run()
        except MustStore as needed:
            if needed.node in forced:
                raise
            forced.add(needed.node)
    return _schedules[trace]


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
    #: The reduce, scatter or matmul node that the value goes through.
    through: Node | None = None
    #: Those that must run first. For each, whether this may read its value in the same stage.
    after: dict["_Target", bool] = field(default_factory=dict)
    #: The length of the longest chain of targets that wait for it.
    height: int = 0

    @property
    def op(self) -> str:
        return self.through.op if self.through else ""

    @property
    def reduced(self) -> frozenset[int]:
        return frozenset(self.through.value.axes if self.through and self.op == "reduce" else ())


class _Scheduler:
    def __init__(self, trace: ArrayTrace, fusion: Fusion) -> None:
        self._trace, self._fusion = trace, fusion
        self._nodes, self._shapes = trace.nodes, trace.shapes
        self._buffers: dict[int, Buffer] = {}
        self._writers: dict[int, list[_Target]] = {}
        self._targets: list[_Target] = []

    def run(self) -> Schedule:
        nodes, stored, trace = self._nodes, self._fusion.stored, self._trace
        results = tuple(Buffer("output", k, code_of(own)) for k, own in enumerate(trace.dtypes))
        outputs = []
        for node, buffer in zip(trace.results, results, strict=True):
            while nodes[node].op == "reshape" and node not in stored:
                node = nodes[node].args[0]
            is_own = node in stored and nodes[node].op != "input" and node not in self._buffers
            if is_own and buffer.type == nodes[node].type:
                self._buffers[node] = buffer
            elif 0 not in self._shapes[node]:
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
                earlier.height = max(earlier.height, target.height + 1)
        shapes = {
            own: self._shapes[k] for k, own in self._buffers.items() if own.kind == "temporary"
        }
        return Schedule(tuple(map(self._step, self._batches())), shapes, results)

    def _add_targets(self, node: int, buffer: Buffer) -> list[_Target]:
        """Those that together put a node's value in a buffer."""
        own, shape = self._nodes[node], self._shapes[node]
        if own.op in ("reduce", "matmul", "scatter"):
            first = [self._add(_Target(None, shape, buffer, shape))] if own.op == "scatter" else []
            target = _Target(own.args[0], self._shapes[own.args[0]], buffer, shape, through=own)
            return [*first, self._add(target, first)]
        if own.op != "paste":
            return [self._add(_Target(node, shape, buffer, shape))]
        start, pieces = self._fusion.pieces(node)
        made = [] if start is None else [self._add(_Target(start, shape, buffer, shape))]
        for region, piece in pieces:
            target = _Target(piece, tuple(map(len, region)), buffer, shape, region)
            made.append(self._add(target, [] if start is None else made[-1:]))
        return made

    def _add(self, target: _Target, earlier: list[_Target] | None = None) -> _Target:
        target.after = dict.fromkeys(earlier or (), False)
        roots = target.through.args if target.through else [target.node]
        pending = [(node, k == 0) for k, node in enumerate(roots) if node is not None]
        seen = set(pending)
        while pending:
            node, in_place = pending.pop()
            if node in self._writers:
                for each in self._writers[node]:
                    is_alike = each.node == node and each.domain == target.domain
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
            batch = [min(ready, key=lambda each: (math.prod(each.domain), -each.height))]
            while len(batch) < _MOST_TARGETS:
                joining = [each for each in pending if _can_join(each, batch, done)]
                if not joining:
                    break
                batch.append(max(joining, key=lambda each: each.height))
            pending = [each for each in pending if each not in batch]
            done.update(batch)
            batches.append(batch)
        return batches

    def _step(self, batch: list[_Target]) -> Stage | Product:
        if (first := batch[0]).through and first.op == "matmul":
            result = Access(first.buffer, first.shape, Domain.whole(first.shape).positions, "")
            a, b = map(self._matrix, first.through.args)
            return Product(a, b, (first.shape, result._replace(type=first.buffer.type)))
        others = [each for each in self._targets if each not in batch]
        written = [
            each
            for each in batch
            if each.buffer.kind == "output" or any(each in other.after for other in others)
        ]
        own = {each.node for each in batch if each in self._writers.get(each.node or 0, ())}
        body = _Body(self._trace, self._fusion, own)
        program = body.program(written)
        folds = [each.through.value.kind if each.op == "reduce" else "" for each in written]  # type: ignore[union-attr]
        whole_axes = {axis for each in written for axis in each.reduced}
        boxes = in_boxes(first.domain, whole_axes, partial(self._box, body, written))
        return _reading_once(Stage(program, tuple(folds), tuple(boxes), first.op == "scatter"))

    def _matrix(self, node: int) -> tuple[Shape, Access]:
        def read(domain: Domain) -> Any:
            reader = Reader(self._trace, self._buffers, domain)
            return domain.shape, reader.access(node, domain.positions, self._nodes[node].type)

        (shape, access), *others = in_boxes(self._shapes[node], set(), read)
        is_view = isinstance(access, Access) and not any(each.lookups for each in access.positions)
        if others or shape != self._shapes[node] or not is_view:
            raise MustStore(node)
        return shape, access

    def _box(self, body: "_Body", targets: list[_Target], domain: Domain) -> Box:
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
        region = target.region or map(range, target.domain)
        return tuple(
            Position(0, (0,) * len(domain.shape))
            if axis in target.reduced
            else Position(
                span.start + span.step * at.offset, tuple(span.step * k for k in at.steps)
            )
            for axis, (span, at) in enumerate(zip(region, domain.positions, strict=True))
        )


def _reading_once(stage: Stage) -> Stage:
    """The stage with one input for any that reach the same elements by different paths."""
    program, builder = stage.program, Builder()
    first: dict[object, int] = {}
    same = [
        first.setdefault((port[1:], repr(reads)) if Access in map(type, reads) else k, k)
        for k, port in enumerate(program.inputs)
        for reads in [[box.inputs[k] for box in stage.boxes]]
    ]
    kept = list(first.values())
    if len(kept) == len(same):
        return stage
    names = {port.name: f"in{kept.index(k)}" for port, k in zip(program.inputs, same, strict=True)}
    moved: list[int] = []
    for op, code, args, value in program.nodes:
        own = names[value] if op == "input" else value
        moved.append(builder.add(op, code, *(moved[arg] for arg in args), value=own))
    nodes, results = builder.needed_for([moved[each] for each in program.results])
    inputs = tuple(program.inputs[k]._replace(name=f"in{at}") for at, k in enumerate(kept))
    return replace(
        stage,
        program=replace(program, inputs=inputs, nodes=nodes, results=results),
        boxes=tuple(box._replace(inputs=tuple(box.inputs[k] for k in kept)) for box in stage.boxes),
    )


def _can_join(target: _Target, batch: list[_Target], done: set[_Target]) -> bool:
    """A stage's reductions are all along the same axes, or along all the others."""
    if target in batch or target.domain != batch[0].domain:
        return False
    if {target.op, batch[0].op} - {"", "reduce"}:
        return False
    if not all(each in done or (shares and each in batch) for each, shares in target.after.items()):
        return False
    axes = next((each.reduced for each in batch if each.reduced), target.reduced)
    return target.reduced in (frozenset(), axes, frozenset(range(len(target.domain))) - axes)


class _Body(Builder):
    """The program of one stage, which computes the stored nodes in `own` rather than read them."""

    def __init__(self, trace: ArrayTrace, fusion: Fusion, own: set[int | None]) -> None:
        super().__init__()
        self._trace, self._fusion, self.own = trace, fusion, own
        #: For each input: its node, the path to it, and its type in memory.
        self.inputs: list[tuple[int, Path, str]] = []
        #: For each scalar: a number, a Scalar, or a path that says whether a box is in a paste.
        self.scalars: list[Any] = []
        self._ports: dict[str, list[Port]] = {"input": [], "scalar": []}
        self._made: dict[tuple[int, Path], int] = {}
        self._reads: dict[int, frozenset[int]] = {}

    def program(self, targets: list[_Target]) -> Program:
        roots = [
            self._node("constant", each.buffer.type, value=0.0)
            if each.node is None
            else self._value(each.node)
            for each in targets
        ]
        outputs = tuple(
            Port(f"out{k}", code, "f32" if code in HALVES else code)
            for k, code in enumerate(each.buffer.type for each in targets)
        )
        inputs, scalars = map(tuple, self._ports.values())
        return Program(inputs, scalars, outputs, *self.needed_for(roots), summed=False)

    def _node(self, op: str, code: str, *args: int, value: Any = None) -> int:
        index = self.add(op, code, *args, value=value)
        own = [index] * (op == "input")
        self._reads[index] = frozenset(own).union(*(self._reads[arg] for arg in args))
        return index

    def _leaf(self, op: str, stored: str, code: str) -> int:
        ports = self._ports[op]
        ports.append(Port(f"{'in' if op == 'input' else 's'}{len(ports)}", stored, code))
        return self._node(op, code, value=ports[-1].name)

    def _value(self, root: int) -> int:
        pending: list[tuple[int, Path]] = [(root, ())]
        while pending:
            node, path = key = pending[-1]
            operands = self._operands(node, path)
            if waiting := [each for each in operands or () if each not in self._made]:
                pending += reversed(waiting)
            elif pending.pop() not in self._made:
                self._made[key] = self._translated(node, path, operands)
        return self._made[root, ()]

    def _storage(self, node: int) -> str | None:
        op, code, args, _ = self._trace.nodes[node]
        if node not in self.own:
            return self._fusion.storage(node)
        return code if op == "iota" else self._fusion.storage(args[0]) if op in MOVES else None

    def _operands(self, node: int, path: Path) -> list[tuple[int, Path]] | None:
        """Each with the path to it. None for a node that is read from memory."""
        op, _, args, _ = self._trace.nodes[node]
        storage = self._storage(node)
        if storage or (storage == "" and op == "paste"):
            return None
        if op in MOVES:
            sources = enumerate(args[: 1 + (op == "paste")])
            found = [(arg, (*path, (node, bool(side)))) for side, arg in sources]
        else:
            found = [(arg, path) for arg in args]
        return [(k, () if self._trace.nodes[k].op in NUMBERS else own) for k, own in found]

    def _translated(self, node: int, path: Path, operands: list[tuple[int, Path]] | None) -> int:
        op, code, _, value = self._trace.nodes[node]
        if operands is None:
            self.inputs.append((node, path, stored := self._storage(node) or code))
            return self._leaf("input", stored, code)
        if op in NUMBERS and (op != "constant" or self._may_be_a_size(value, code)):
            given = self._trace.scalars[value] if op == "scalar" else value
            self.scalars.append(given[0] if op == "size" else given)
            return self._leaf("scalar", code, code)
        args = [self._made[each] for each in operands]
        if op == "paste":
            self.scalars.append((*path, (node, True)))
            op, args, value = "select", [self._leaf("scalar", "bool", "bool"), *args[::-1]], None
        made = args[0] if op in MOVES else self._node(op, code, *args, value=value)
        if len(self._reads[made]) > _MOST_INPUTS:
            raise MustStore(max(operands, key=lambda each: len(self._reads[self._made[each]]))[0])
        return made

    def _may_be_a_size(self, number: Any, code: str) -> bool:
        """If so it is given at run time, so that another size needs no other kernel."""
        return self._trace.reads_sizes and code != "bool" and number != 0 and math.isfinite(number)
