"""The stored form of an array formula's schedule, with its sizes as symbols.

It holds all that running the pack's kernels takes, so it serves however later releases trace and
schedule. They must read this form, and launch its kernels as kr/stage.h and kr/cuda/sweep.cuh say.
A schedule is JSON. A size is an int or a polynomial, and each record is a list of its fields.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.codegen.spec import Spec
from registry.codegen.stages import (
    Access,
    Box,
    Buffer,
    Call,
    Constant,
    Lookup,
    Position,
    Schedule,
    Stage,
    StageKernel,
    SymbolicSchedule,
    Visit,
)
from registry.core.keys import Key
from registry.formula import revisions
from registry.formula.expression import Port, Program
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.recorder.numbers import Scalar
from registry.formula.shapes.polynomials import Given, Guard, Polynomial, Quotient, Validity
from registry.formula.shapes.sizes import Size
from registry.formula.shapes.symbols import Symbols


class StoredKernel(NamedTuple):
    """Takes the place of a Spec's program, for a kernel that only a pack has."""

    digest: str


def encoded(trace: ArrayTrace, made: SymbolicSchedule, kernels: Sequence[StageKernel]) -> Any:
    """A schedule of a trace, with the kernels of one place."""
    stages = made.stages
    return {
        "rules": revisions.current(trace.rules),
        "assumed": dict(trace.assumed),
        "captured": [
            trace.given_arrays.index(k) if k in trace.given_arrays else _table(each)
            for k, each in enumerate(trace.captured)
        ],
        "atoms": [[type(each) is Quotient, *each] for each in made.validity.atoms],
        "guards": made.validity.guards,
        "inputs": made.inputs,
        "temporaries": _encoded(made.schedule.temporaries),
        "steps": list(map(_step, made.schedule.steps)),
        "kernels": [
            [each.spec.program.digest, list(map(stages.index, each.stages)), each.facts]
            for each in kernels
        ],
    }


def _table(array: Any) -> Any:
    """An array that a rule made, which a later rule may not."""
    return [array.dtype.name, array.shape, array.tobytes().hex()]


def _step(step: Visit | Call) -> Any:
    if isinstance(step, Call):
        return {"call": step.op, "arrays": _encoded(step.arrays), "options": dict(step.options)}
    stage, program = step.stage, step.stage.program
    return {
        "ports": [
            [k[1:] for k in own] for own in (program.inputs, program.scalars, program.outputs)
        ],
        "folds": stage.folds,
        "scatters": stage.scatters,
        "cost": stage.cost,
        "channels": stage.channels,
        "domain": _encoded(step.domain),
        "boxes": _encoded(step.boxes),
        "buffers": step.buffers,
    }


def _encoded(given: Any) -> Any:
    if type(given) is Size:
        return {"size": given.polynomial}
    if isinstance(given, Scalar):
        return {"number": given.origin}
    return list(map(_encoded, given)) if isinstance(given, tuple) else given


def _polynomial(terms: Any) -> Polynomial:
    return tuple((tuple(map(int, atoms)), int(factor)) for atoms, factor in terms)


class Decoder:
    """Reads a stored schedule for today's trace of the same formula.

    It raises a LookupError if the trace cannot give some array or number that the kernels take.
    """

    def __init__(self, fields: Any, trace: ArrayTrace) -> None:
        self._fields, self._trace, self._symbols = fields, trace, Symbols()
        self.corrected = revisions.corrected_since(fields["rules"], trace.rules)
        self.captured = tuple(
            trace.captured[trace.given_arrays[each]]
            if type(each) is int
            else np.frombuffer(bytes.fromhex(each[2]), each[0]).reshape(each[1])
            for each in fields["captured"]
        )
        self.assumed = [(trace.numbers[k].host, own) for k, own in fields["assumed"].items()]
        atoms = [
            Quotient(*map(_polynomial, parts)) if divides else Given(*parts)
            for divides, *parts in fields["atoms"]
        ]
        guards = [Guard(_polynomial(terms), relation) for terms, relation in fields["guards"]]
        self.validity = Validity(tuple(atoms), tuple(guards))

    def values_for(self, given: Sequence[Any]) -> list[int] | None:
        """The atoms' values in a call. None if the schedule does not hold for it."""
        if any(host(given) != value for host, value in self.assumed):
            return None
        return self.validity.values_at([*given, *(each.shape for each in self.captured)])

    def read(self, key: Key) -> tuple[SymbolicSchedule, list[StageKernel]]:
        fields = self._fields
        kept = tuple((Buffer(*own), self._numbers(shape)) for own, shape in fields["temporaries"])
        steps = Schedule(tuple(map(self._step, fields["steps"])), kept)
        inputs = tuple(Buffer(*each) for each in fields["inputs"])
        made = SymbolicSchedule(steps, self.validity, inputs, self.captured)
        return made, [
            StageKernel(
                Spec(key, StoredKernel(digest), (digest[:8],)),  # type: ignore[arg-type]
                tuple(made.stages[k] for k in stages),
                facts,
            )
            for digest, stages, facts in fields["kernels"]
        ]

    def _step(self, fields: Any) -> Visit | Call:
        if "call" in fields:
            arrays = tuple((self._numbers(a), self._access(b)) for a, b in fields["arrays"])
            return Call(fields["call"], arrays, tuple(fields["options"].items()))
        inputs, scalars, outputs = (tuple(Port("", *k) for k in own) for own in fields["ports"])
        program = Program(inputs, scalars, outputs, (), (), summed=False)
        folds, channels = tuple(fields["folds"]), tuple(map(tuple, fields["channels"]))
        stage = Stage(program, folds, fields["scatters"], fields["cost"], channels=channels)
        boxes = tuple(
            Box(
                self._numbers(shape),
                tuple(Constant(*each) if len(each) == 2 else self._access(each) for each in read),
                tuple(map(self._access, written)),
                self._numbers(numbers),
            )
            for shape, read, written, numbers in fields["boxes"]
        )
        buffers = tuple(Buffer(*each) for each in fields["buffers"])
        return Visit(stage, self._numbers(fields["domain"]), boxes, buffers)

    def _access(self, fields: Any) -> Access:
        buffer, shape, places, code = fields
        positions = tuple(
            Position(
                self._number(offset),
                self._numbers(steps),
                tuple(
                    Lookup(self._number(a), self._number(b), self._access(c)) for a, b, c in lookups
                ),
            )
            for offset, steps, lookups in places
        )
        return Access(buffer and Buffer(*buffer), self._numbers(shape), positions, code)

    def _numbers(self, given: Any) -> tuple[Any, ...]:
        return tuple(map(self._number, given))

    def _number(self, given: Any) -> Any:
        if type(given) is not dict:
            return given
        if "size" in given:
            return self._symbols.size(_polynomial(given["size"]))
        return self._trace.numbers[given["number"]]
