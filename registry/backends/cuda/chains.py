"""An array formula's stages as CUDA kernels. One kernel holds a *chain* of consecutive stages.

Chains follow from the schedule alone, so a new size never compiles. Each launch then says which of
the chain's stages it runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from registry.codegen.lowering import Body, lower
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.codegen.stages import Stage, StageKernel
from registry.core.cached import cached_property
from registry.core.keys import Key

_MOST_STAGES, _MOST_OPERANDS = 6, 32
_ACCESS_BYTES, _LONGEST_PACK = 16, 8
_LIGHT_COST, _LIGHT_OPERANDS = 48, 6
#: A kernel's parameters are limited to 4 KiB.
_LEAST_ROOM, _MOST_ROOM = 160, 496


class _Arguments(NamedTuple):
    """The template declares its job itself."""


@dataclass(frozen=True)
class Link:
    """A stage as templates/cuda/stage.cu.j2 takes it. Its `repr` goes into the kernel's digest."""

    digest: str
    folds: tuple[str, ...]
    scatters: bool
    #: Whether it likely has one element for each row, as when a norm takes a root of its sum.
    is_per_row: bool
    stage: Stage = field(repr=False, compare=False)

    @cached_property
    def body(self) -> Body:
        return lower(self.stage.program, vectors=False)

    @property
    def pack(self) -> int:
        """The elements that a thread takes at once: 16 bytes of the widest that it moves."""
        if self.is_per_row:
            return 1
        program = self.stage.program
        stored = [port for port, fold in zip(program.outputs, self.folds, strict=True) if not fold]
        widest = max((port.size for port in (*program.inputs, *stored)), default=4)
        return min(_ACCESS_BYTES // widest, _LONGEST_PACK)

    @property
    def is_light(self) -> bool:
        """Whether it has few operands and little arithmetic, all in 32 bits."""
        body = self.body
        return (
            body.lane_bytes == 4
            and body.cost <= _LIGHT_COST
            and _operands([self.stage]) <= _LIGHT_OPERANDS
        )

    @property
    def plain_words(self) -> int:
        """The words of a plain kr_sweep: a header, the operands, two axes and the scalars."""
        return 10 + 4 * _operands([self.stage]) + len(self.stage.program.scalars)


def _operands(stages: Sequence[Stage]) -> int:
    return sum(len(each.program.inputs) + len(each.program.outputs) for each in stages)


def _kernel(chain: Sequence[Stage], key: Key) -> StageKernel:
    per_row = [each for each in chain[1:-1] if not any(each.folds) and not each.by_row]
    links = tuple(
        Link(each.program.digest, each.folds, each.scatters, each in per_row, each)
        for each in chain
    )
    scalars = sum(len(each.program.scalars) for each in chain)
    room = min(max(scalars + 24 * len(chain) + 10 * _operands(chain), _LEAST_ROOM), _MOST_ROOM)
    recipe = Recipe("stage", _Arguments, (("stages", links), ("room", room)))
    facts = {
        "room": room,
        "packs": [k.pack for k in links],
        "words": [k.plain_words for k in links],
    }
    return StageKernel(Spec(key, recipe, (recipe.digest[:8],)), tuple(chain), facts)


def kernels(stages: Sequence[Stage], key: Key) -> list[StageKernel]:
    """The kernel of each chain. A chain starts with a reduction, which the rest may read."""
    chains: list[list[Stage]] = []
    for stage in stages:
        last = chains[-1] if chains else []
        is_open = 0 < len(last) < _MOST_STAGES and any(last[0].folds) and not stage.scatters
        if is_open and _operands([*last, stage]) <= _MOST_OPERANDS:
            last.append(stage)
        else:
            chains.append([stage])
    return [_kernel(chain, key) for chain in chains]
