"""What scheduling makes of an array formula: stages, each an elementwise program over a domain.

A stage reads and writes buffers at positions that are affine in the domain's. Its program, which is
all that a kernel is compiled from, holds no size, stride or offset.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from registry.codegen.lowering import CANDIDATE
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.core.cached import cached_property
from registry.core.dtypes import Array, Shape
from registry.core.keys import Key
from registry.formula.expression import Program
from registry.formula.recorder.numbers import Scalar
from registry.formula.shapes.polynomials import Validity
from registry.formula.shapes.sizes import evaluator


class Buffer(NamedTuple):
    """An array in memory. `kind` is input, output or temporary, and `number` says which."""

    kind: str
    number: int
    type: str


class Lookup(NamedTuple):
    """A term of a position: `step` times an index below `extent`, which is read from memory."""

    step: int
    extent: int
    source: "Access"


class Position(NamedTuple):
    """A position along one axis: `offset + steps · p` at the domain's point p, plus any lookups."""

    offset: int
    steps: Shape
    lookups: tuple[Lookup, ...] = ()


class Access(NamedTuple):
    """The element of a buffer that each point of a domain reads or writes.

    The buffer is seen with `shape`, in C order. With no buffer, the value is the position itself.
    """

    buffer: Buffer | None
    shape: Shape
    positions: tuple[Position, ...]
    type: str


class Constant(NamedTuple):
    """What an input reads throughout a box that lies in padding."""

    value: Any
    type: str


class Box(NamedTuple):
    """A part of a stage's domain in which every access is affine."""

    shape: Shape
    #: One for each input and output of the program. A reduced output stays put along its axes.
    inputs: tuple[Access | Constant, ...]
    outputs: tuple[Access, ...]
    #: For each scalar of the program: a number, or the Scalar that gives it at each call.
    scalars: tuple[Scalar | Any, ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """What a kernel is compiled from."""

    program: Program
    #: For each output: "" to store it, or add, multiply, maximum or minimum to reduce it.
    folds: tuple[str, ...]
    #: Whether its one output is added to what is there, where several points may meet.
    scatters: bool
    #: Roughly, the vector instructions of its arithmetic.
    cost: int
    #: The operands that most often have one element for each row. A kernel is fastest for those.
    by_row: tuple[int, ...] = ()
    #: The sets of operands that most often interleave, as a pixel's channels do, in that order.
    channels: tuple[tuple[int, ...], ...] = ()

    def spec(self, key: Key) -> Spec:
        """Its kernel on the CPU, which compares the candidates of an argmax before packing them."""
        program = self.program
        outputs = tuple(
            port._replace(register=CANDIDATE)
            if fold and program.nodes[k].op == "candidate"
            else port
            for port, fold, k in zip(program.outputs, self.folds, program.results, strict=True)
        )
        parameters = ("folds", self.folds), ("by_row", self.by_row), ("channels", self.channels)
        recipe = Recipe("stage", None, parameters, replace(program, outputs=outputs))
        return Spec(key, recipe, (recipe.digest[:8],))


class StageKernel(NamedTuple):
    """A kernel, and the stages that it holds."""

    spec: Spec
    stages: tuple[Stage, ...]
    #: What else a launch must know of how it was compiled. Packs store these, as JSON.
    facts: Mapping[str, Any]


class Visit(NamedTuple):
    """One pass of a stage over its domain. Some of the boxes may be empty."""

    stage: Stage
    domain: Shape
    boxes: tuple[Box, ...]
    #: For each output.
    buffers: tuple[Buffer, ...]


class Call(NamedTuple):
    """A call of a built-in op, such as matmul, on views of buffers."""

    op: str
    #: Its arrays and then its result, each with the shape of its own domain.
    arrays: tuple[tuple[Shape, Access], ...]
    #: The names and values of its other arguments.
    options: tuple[tuple[str, Any], ...]


class Schedule(NamedTuple):
    """The steps that compute an array formula's results, in order."""

    steps: tuple[Visit | Call, ...]
    #: Each with its shape.
    temporaries: tuple[tuple[Buffer, Shape], ...]


@dataclass(frozen=True, eq=False)
class SymbolicSchedule:
    """A schedule whose numbers may be Sizes, with the calls that it holds for."""

    schedule: Schedule
    validity: Validity
    inputs: tuple[Buffer, ...]
    #: The arrays that follow a call's parameters.
    captured: tuple[Array, ...]

    @property
    def stages(self) -> list[Stage]:
        return [each.stage for each in self.schedule.steps if isinstance(each, Visit)]

    @cached_property
    def at(self) -> Callable[[Sequence[int]], Schedule]:
        """From the atoms' values to the schedule in ints."""
        return evaluator(self.schedule)
