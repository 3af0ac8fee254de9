"""Which rows stay in shared memory while a team takes them through the stages of one launch."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from registry.backends.cuda.grid import pieces
from registry.backends.cuda.teamwork import Launch, Pass
from registry.codegen.stages import Buffer
from registry.codegen.sweeps import Sweep

#: As in kr/cuda/sweep.cuh and templates/cuda/stage.cu.j2.
UNIT, MOST_FETCHED = 16, 4
#: Every GPU gives a block 48 KiB unasked, and reductions take up to 3 of them.
_MOST_BYTES = 45 * 1024

#: A pass's position in the launch, and an operand's in that pass.
Use = tuple[int, int]


class Residence(NamedTuple):
    """A launch with some of its operands in shared memory."""

    launch: Launch
    #: For each of those, its offset in a team's part, in units.
    offsets: dict[Use, int]
    #: The first use of each input among them. Its row is copied on chip before any stage runs.
    fetched: list[Use]
    team_units: int


def keep(launch: Launch, private: Collection[Buffer]) -> Residence:
    """Keep on chip what fits: the temporaries that only this launch uses, then reread inputs."""
    passes, teams = launch
    offsets: dict[Use, int] = {}
    fetched: list[Use] = []
    uses: defaultdict[Buffer, list[Use]] = defaultdict(list)
    for at, (sweep, _) in enumerate(passes if len(passes) > 1 and not teams.side_by_side else ()):
        for k, operand in enumerate(sweep.operands):
            if operand.buffer:
                uses[operand.buffer].append((at, k))
    units = 0
    for buffer in sorted(uses, key=lambda each: each not in private):
        own, is_private = uses[buffer], buffer in private
        needed = pieces(_row_bytes(passes, own, is_private), UNIT)
        has_room = (units + needed) * UNIT * teams.across <= _MOST_BYTES
        if needed and has_room and len(fetched) < MOST_FETCHED:
            offsets |= dict.fromkeys(own, units)
            fetched += [] if is_private else own[:1]
            units += needed
    return Residence(launch, offsets, fetched, units)


def _row_bytes(passes: list[Pass], uses: list[Use], is_private: bool) -> int:
    """The bytes of a buffer's row, or 0 unless all its uses take the same contiguous run."""
    at, k = uses[0]
    first, *others = (_layout(passes[own].sweep, j) for own, j in uses)
    if uses[-1][0] == at or first is None or any(each != first for each in others):
        return 0
    sweep = passes[at].sweep
    size, line = sweep.operands[k].size, sweep.inner[-1]
    is_written = any(j in passes[own].sweep.outputs for own, j in uses)
    if is_private and sweep.is_by_row(k):
        return size
    differs_by_row = all(each.size == 1 or each.strides[k] for each in sweep.outer)
    fits = line.strides[k] == size and differs_by_row and is_written == is_private
    return line.size * size if fits else 0


def _layout(sweep: Sweep, k: int) -> object:
    """What two uses of a buffer must agree in. It is None for one that lookups take part in."""
    operand, line = sweep.operands[k], sweep.inner[-1]
    if operand.indices or k >= sweep.outputs.stop or any(n.strides[k] for n in sweep.inner[:-1]):
        return None
    run = line.strides[k] and (line.strides[k], line.size)
    return operand.offset, tuple(each.strides[k] for each in sweep.outer), run
