"""An activation as a convolution's epilogue: a clamp, or a formula for the template to inline."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from registry.codegen.expression import Program
from registry.codegen.formula import Formula
from registry.codegen.lowering import lower
from registry.core.dtypes import NumPyType, computed_as
from registry.core.errors import ArgumentError, DTypeError, SignatureError
from registry.core.keys import Place
from registry.dispatch import table
from registry.dispatch.op import Transform
from registry.dispatch.templated import Job
from registry.tensor.layout import Laid

_CLAMPS = {"relu": (0, math.inf), "relu6": (0, 6)}


class Activation(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    #: What to inline. None if there is nothing to, or if `op` can only run as a pass of its own.
    program: Program | None = None
    op: Transform[Any] | None = None

    def apply_in_place(self, job: Job, result: Laid) -> None:
        if self.op:
            self.op._engine(job.key.place).emit(job.site, (result,), {}, result)


def _as_transform(given: Any) -> Transform[Any]:
    op = table.find(given) if isinstance(given, str) else given
    if not isinstance(op, Transform):
        raise SignatureError(
            f"activation must be a built-in's name or a transform, not {given!r:.60}; "
            "wrap a function in registry.transform"
        )
    formula = op._current().formula
    needed = [each.name for each in formula.parameters[1:] if each.default is each.empty]
    if formula.arrays != 1 or needed:
        raise ArgumentError(
            f"activation must take one array and nothing else, and {op.name} does not"
        )
    return op


@lru_cache(maxsize=256)
def _inlined(formula: Formula, name: str, dtype: NumPyType) -> Program | None:
    """Its scalars become constants, at their defaults."""
    defaults = [each.default for each in formula.parameters[1:]]
    alone: Callable[[Any], Any] = lambda x: formula.call([x, *defaults])  # noqa: E731
    trace = Formula(alone).trace((computed_as(dtype),))
    results = [port.dtype for port in Formula(alone).trace((dtype,)).program.outputs]
    if trace.returns_tuple or results != [dtype]:
        raise DTypeError(
            f"activation must give one {dtype} array, "
            f"and {name} gives {', '.join(map(str, results))}"
        )
    widened = lower(trace.program, Place.cpu).lane_bytes > computed_as(dtype).itemsize
    return None if trace.captured or widened else trace.program


def as_activation(given: Any, dtype: NumPyType) -> Activation:
    if given is None:
        return Activation()
    op = _as_transform(given)
    definition = op._current()
    definition.key_dtype((dtype,))
    if definition.builtin and op.name in _CLAMPS:
        return Activation(*_CLAMPS[op.name])
    return Activation(program=_inlined(definition.formula, op.name, dtype), op=op)
