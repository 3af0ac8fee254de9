"""An array formula's stages as CUDA kernels. One kernel holds a *chain* of consecutive stages.

A chain starts with a reduction, and has the stages after it that go along the same rows. It follows
from the schedule alone, so a new size never compiles. What it assumes of the operands is likely but
not certain, so on_chip.py checks that before it has a row held in registers.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from registry.backends.cuda.grid import BLOCK
from registry.codegen.lowering import Body, lower
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.codegen.stages import Access, Buffer, Call, StageKernel, SymbolicSchedule, Visit
from registry.core.cached import cached_property
from registry.core.keys import Key
from registry.formula.expression import Port, Program
from registry.formula.shapes.sizes import same

_MOST_STAGES, _MOST_OPERANDS = 8, 44
_ACCESS_BYTES, _LONGEST_PACK = 16, 8
#: A kernel's parameters are limited to 4 KiB.
_MOST_WORDS, _LEAST_ROOM = 496, 96
#: A thread holds up to this many packs of a row, if its code stays within this cost.
_MOST_PACKS, _MOST_UNROLLED_COST = 4, 1600
#: Where values pass through memory, these limit its code and what it loads at once.
_MOST_GENERAL_CODE, _MOST_LOADED_BYTES = 1600, 192
#: For each size of block, the registers that a thread can spare for its share of the row.
_SPARE_REGISTERS = {1024: 32, 512: 84}

#: A stage's position in its chain, and an operand's in that stage.
Use = tuple[int, int]


class _Arguments(NamedTuple):
    """The template declares its job itself."""


class Input(NamedTuple):
    """Where a stage's input comes from."""

    #: Whether in any box it is a counter, and whether lookups move it.
    counts: bool
    looks_up: bool
    #: The earlier operand of the chain that has the same elements.
    source: Use | None
    #: Whether it has one element for each row, or else, one for each run along the last axis.
    is_per_row: bool
    is_by_line: bool


@dataclass(frozen=True)
class Link:
    """A stage as templates/cuda/stage.cu.j2 takes it. Its `repr` goes into the kernel's digest."""

    digest: str
    folds: tuple[str, ...]
    scatters: bool
    #: Whether it has one point for each row, as when a norm takes a root of its sum.
    is_per_row: bool
    inputs: tuple[Input, ...]
    #: The outputs that are reduced across the rows, and those that only the chain reads.
    across: tuple[int, ...]
    private: tuple[int, ...]
    program: Program = field(repr=False, compare=False)

    @cached_property
    def body(self) -> Body:
        return lower(self.program, vectors=False)

    @property
    def ports(self) -> tuple[Port, ...]:
        return *self.body.inputs, *self.body.outputs

    @property
    def folded(self) -> list[Port]:
        return [port for port, kind in zip(self.body.outputs, self.folds, strict=True) if kind]

    @property
    def columns(self) -> list[Port]:
        return [self.ports[k] for k in self.across]

    @property
    def reductions(self) -> tuple[tuple[str, str], ...]:
        return tuple(zip(filter(None, self.folds), (y.type for y in self.folded), strict=True))

    def fold_of(self, output: Port) -> str:
        """The name of the struct that reduces an output."""
        return "_".join(self.reductions[self.folded.index(output)])

    @property
    def in_memory(self) -> list[int]:
        """The operands that are loaded or stored for each row, when it is held in registers."""
        held = [*(k for k, x in enumerate(self.inputs) if x.source), *self.across, *self.private]
        return [k for k in range(len(self.ports)) if k not in held]

    @property
    def pack(self) -> int:
        """The elements that a thread takes at once: 16 bytes of the widest that it moves."""
        if self.is_per_row or self.scatters:
            return 1
        return _pack_of([each for each in self.ports if each not in self.folded])

    @property
    def code_per_pack(self) -> int:
        """Roughly, the instructions that each pack of a thread's adds to the kernel."""
        lookups = sum(each.looks_up for each in self.inputs)
        return self.pack * (3 * len(self.ports) + 8 * lookups + self.body.cost // 2)

    @property
    def words(self) -> int:
        """Those of its sweep in the job: a kr_domain, a kr_access for each operand, and scalars."""
        return 10 + 4 * len(self.ports) + len(self.program.scalars)


class Rows(NamedTuple):
    """How a thread holds its share of a row: in `packs` of `pack` elements."""

    pack: int
    packs: int
    #: The most that a block can have.
    threads: int
    #: For some stages, the inputs that later ones read too. They are loaded before the first runs.
    early: tuple[tuple[int, tuple[int, ...]], ...]
    #: Each reduction across the rows, and the bytes of the widest one's elements.
    columns: tuple[tuple[int, int, Port], ...]
    partial_bytes: int


def kernels(made: SymbolicSchedule, key: Key) -> list[StageKernel]:
    """The kernel of each chain."""
    steps = made.schedule.steps
    users = Counter(own for step in steps for own in _buffers_of(step))
    chains: list[list[Visit]] = []
    for earlier, step in zip((None, *steps), steps, strict=False):
        if isinstance(step, Visit):
            if isinstance(earlier, Visit) and _continues(chains[-1], step):
                chains[-1].append(step)
            else:
                chains.append([step])
    return [_kernel(chain, users, key) for chain in chains]


def _reads(visit: Visit) -> list[list[Access]]:
    """For each input, its accesses in the boxes where it is no constant."""
    return [
        [own for box in visit.boxes if isinstance(own := box.inputs[k], Access)]
        for k in range(len(visit.stage.program.inputs))
    ]


def _indices_of(access: Access) -> list[Access]:
    return [each.source for position in access.positions for each in position.lookups]


def _buffers_of(step: Visit | Call) -> set[Buffer | None]:
    if isinstance(step, Call):
        return {access.buffer for _, access in step.arrays}
    accesses = [own for each in _reads(step) for own in each]
    accesses += [own for box in step.boxes for own in box.outputs]
    return {*step.buffers, *(k.buffer for own in accesses for k in (own, *_indices_of(own)))}


def _results(visit: Visit, k: int) -> Any:
    """How many elements an output has."""
    return math.prod(visit.boxes[0].outputs[k].shape)


def _rows(chain: Sequence[Visit]) -> Any:
    head = chain[0]
    return _results(head, next(k for k, kind in enumerate(head.stage.folds) if kind))


def _is_per_row(visit: Visit, chain: Sequence[Visit]) -> bool:
    return not same(math.prod(visit.domain), math.prod(chain[0].domain))


def _across(visit: Visit, chain: Sequence[Visit]) -> list[int]:
    """The reduced outputs that do not have one element for each row."""
    folded = [k for k, kind in enumerate(visit.stage.folds) if kind and visit.boxes]
    return [k for k in folded if not same(_results(visit, k), _rows(chain))]


def _continues(chain: Sequence[Visit], visit: Visit) -> bool:
    """Whether a stage can go on from the chain's results for each row, with those in registers."""
    head, stage, stages = chain[0], visit.stage, [each.stage for each in (*chain, visit)]
    operands = sum(len(each.program.inputs) + len(each.program.outputs) for each in stages)
    if len(stages) > _MOST_STAGES or operands > _MOST_OPERANDS or stage.scatters:
        return False
    if not (any(head.stage.folds) and head.boxes and visit.boxes):
        return False
    rows, points = _rows(chain), math.prod(visit.domain)
    written = {buffer for each in chain for buffer in each.buffers}
    unready = {each.buffers[k] for each in chain for k in _across(each, chain)}
    if _is_per_row(visit, chain):
        if any(stage.folds) or not same(points, rows):
            return False
        for each in chain:
            stored = (k for k, kind in zip(each.buffers, each.stage.folds, strict=True) if not kind)
            unready.update(() if _is_per_row(each, chain) else stored)
    elif not all(same(_results(visit, k) * rows, points) for k in _across(visit, chain)):
        return False
    for access in (own for each in _reads(visit) for own in each):
        if indices := _indices_of(access):
            unready.update(written.intersection(each.buffer for each in (access, *indices)))
    used = _buffers_of(visit)
    return bool(used & written) and not used & unready and written.isdisjoint(visit.buffers)


def _links(chain: Sequence[Visit], users: Counter[Buffer | None]) -> Iterator[Link]:
    inside = Counter(own for visit in chain for own in _buffers_of(visit))
    #: The latest operand that has a buffer's elements, and whether it has one for each row.
    written: dict[Buffer | None, tuple[Use, bool]] = {}
    loaded: dict[tuple[Buffer | None, bool], Use] = {}
    for at, visit in enumerate(chain):
        stage, is_per_row, reads = visit.stage, _is_per_row(visit, chain), _reads(visit)
        buffers = [own[0].buffer if own else None for own in reads]
        inputs = []
        for k, (own, buffer) in enumerate(zip(reads, buffers, strict=True)):
            counts, looks_up = any(not x.buffer for x in own), any(map(_indices_of, own))
            is_plain = len(chain) > 1 and buffer is not None and not (counts or looks_up)
            source, has_one = written.get(buffer, (None, is_per_row))
            is_by_line = is_plain and not (source or is_per_row) and k in stage.by_row
            if is_plain and not (source or is_by_line) and buffers.count(buffer) == 1:
                source = loaded.get((buffer, is_per_row))
                loaded.setdefault((buffer, is_per_row), (at, k))
            inputs.append(Input(counts, looks_up, source, has_one, is_by_line))
        first, across = len(inputs), _across(visit, chain) if len(chain) > 1 else []
        private = [
            first + k
            for k, own in enumerate(visit.buffers)
            if own.kind == "temporary" and users[own] == inside[own]
        ]
        for k, (buffer, kind) in enumerate(zip(visit.buffers, stage.folds, strict=True)):
            written[buffer] = (at, first + k), is_per_row or bool(kind)
        yield Link(
            stage.program.digest,
            stage.folds,
            stage.scatters,
            is_per_row,
            tuple(inputs),
            tuple(first + k for k in across),
            tuple(private),
            stage.program,
        )


def _pack_of(ports: Sequence[Port]) -> int:
    return min(_ACCESS_BYTES // max((each.size for each in ports), default=4), _LONGEST_PACK)


def _held_bytes(links: Sequence[Link]) -> int:
    """The most bytes that a thread holds at once for each of its columns."""
    last = {x.source: at for at, link in enumerate(links) for x in link.inputs if x.source}
    held = [sum(port.size for link in links for port in link.columns)] * len(links)
    for at, link in enumerate(links):
        for k, port in enumerate(() if link.is_per_row else link.ports):
            is_input = k < len(link.inputs)
            if (at, k) in last and port not in link.folded:
                # The compiler keeps what it has widened.
                for n in range(0 if is_input else at + 1, last[at, k] + 1):
                    held[n] += max(port.size, 4)
            elif is_input and not link.inputs[k].source:
                held[at] += port.size
    return max(held)


def _rows_in_registers(links: Sequence[Link]) -> Rows | None:
    """None if no stage goes along the row a second time."""
    along = [link for link in links if not link.is_per_row]
    if len(along) < 2:
        return None
    moved = [
        link.ports[k]
        for link in along
        for k in link.in_memory
        if link.ports[k] not in link.folded
        and not any(x.counts or x.is_by_line for x in link.inputs[k : k + 1])
    ]
    pack, packs = _pack_of(moved), _MOST_PACKS
    registers, cost = _held_bytes(links) * pack / 4, sum(link.body.cost for link in along) * pack
    most = max(_SPARE_REGISTERS.values())
    while packs > 1 and (registers * packs > most or cost * packs > _MOST_UNROLLED_COST):
        packs //= 2
    threads = next(
        (n for n, spare in _SPARE_REGISTERS.items() if registers * packs <= spare), BLOCK
    )
    columns = tuple((at, k, link.ports[k]) for at, link in enumerate(links) for k in link.across)
    shared = {x.source for link in along for x in link.inputs if not x.is_per_row}
    early = (
        (at, tuple(k for k in range(len(link.inputs)) if (at, k) in shared))
        for at, link in enumerate(links)
    )
    return Rows(
        pack,
        packs,
        threads,
        tuple(each for each in early if each[1]),
        columns,
        max((y.size for *_, y in columns), default=0),
    )


def _general_packs(links: Sequence[Link], has_rows: bool) -> tuple[int, ...]:
    """How many packs each stage takes at once. More share the work of finding their addresses."""
    most, code = _MOST_PACKS, sum(link.code_per_pack for link in links if not link.is_per_row)
    while most > 1 and most * code > _MOST_GENERAL_CODE // (1 + has_rows):
        most //= 2
    made = []
    for link in links:
        packs = 1 if link.is_per_row or link.scatters else most
        loaded = link.pack * sum(each.size for each in link.body.inputs)
        while packs > 1 and packs * loaded > _MOST_LOADED_BYTES:
            packs //= 2
        made.append(packs)
    return tuple(made)


def _kernel(chain: Sequence[Visit], users: Counter[Buffer | None], key: Key) -> StageKernel:
    links = tuple(_links(chain, users))
    rows, words = _rows_in_registers(links), [link.words for link in links]
    wanted = sum(12 + 6 * len(link.ports) for link in links) + 48 * any(
        link.scatters or any(x.looks_up for x in link.inputs) for link in links
    )
    room = max(min(max(wanted, _LEAST_ROOM), _MOST_WORDS - sum(words)), 1)
    packs = _general_packs(links, bool(rows))
    parameters = {"stages": links, "packs": packs, "rows": rows, "room": room}
    recipe = Recipe("stage", _Arguments, tuple(parameters.items()))
    facts = {
        "room": room,
        "shares": [[link.pack, count] for link, count in zip(links, packs, strict=True)],
        "words": words,
        "rows": rows
        and {
            "pack": rows.pack,
            "packs": rows.packs,
            "threads": rows.threads,
            "partial_bytes": rows.partial_bytes,
            "stages": [_assumed(link) for link in links],
        },
    }
    stages = tuple(each.stage for each in chain)
    return StageKernel(Spec(key, recipe, (recipe.digest[:8],)), stages, facts)


def _assumed(link: Link) -> dict[str, Any]:
    """What a launch that holds rows in registers must check of a stage, and know of it."""
    return {
        "is_per_row": link.is_per_row,
        "sources": [[k, *x.source] for k, x in enumerate(link.inputs) if x.source],
        "by_line": [k for k, x in enumerate(link.inputs) if x.is_by_line],
        "across": list(link.across),
        "in_memory": link.in_memory,
    }
