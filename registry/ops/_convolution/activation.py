"""An activation as a convolution's epilogue: a clamp, or a formula for the template to inline."""

import math
from functools import partial
from typing import Any, NamedTuple, cast

from registry.backends import loader
from registry.codegen.approximation import approximated
from registry.codegen.lowering import lower
from registry.core.dtypes import NumPyType, computed_as
from registry.core.errors import ArgumentError, DTypeError, SignatureError
from registry.dispatch import arguments, table
from registry.dispatch.op import Op, definition_of, dispatcher_of, formula_of, traits_of
from registry.dispatch.templated import Job
from registry.formula.expression import Program, needs_real_elements
from registry.formula.formula import Option, is_option
from registry.tensor.layout import LaidOutArray


class Scalars(NamedTuple):
    """An inlined formula's run-time scalars."""

    s0: float = 0.0
    s1: float = 0.0
    s2: float = 0.0
    s3: float = 0.0
    s4: float = 0.0
    s5: float = 0.0
    s6: float = 0.0
    s7: float = 0.0


class Activation(NamedTuple):
    """What a layer does to each sum: a clamp to `low` and `high`, or an op."""

    low: float = -math.inf
    high: float = math.inf
    scalars: Scalars = Scalars()
    #: What to inline. None if there is nothing to, or if `op` can only run as a pass of its own.
    program: Program | None = None
    op: "partial[Any] | None" = None

    def _is_inlined(self, job: Job) -> bool:
        return self.program is not None and loader.can_compile(job.key.place)

    def in_kernel(self, job: Job) -> "Activation":
        """The part that the layer's own kernel applies. `finish` must then add any other."""
        if self.op and not definition_of(cast(Op, self.op.func)).builtin:
            job.site.is_reusable = False  # its name may come to mean another formula
        if self.op and not self._is_inlined(job):
            return Activation()
        if not (self.program and job.key.isa):
            return self
        program, numbers = approximated(self.program, self.scalars)
        return self._replace(program=program, scalars=Scalars(*numbers))

    def finish(self, job: Job, result: LaidOutArray) -> None:
        """If it could not be inlined, apply it to a layer's result in a pass of its own."""
        if self.op and not self._is_inlined(job):
            symbol, runner = job.site.symbol, dispatcher_of(cast(Op, self.op.func)).runner
            runner(job.key.place).emit(job.site, (result,), self.op.keywords, result)
            job.site.symbol = symbol


def _as_transform(given: Any) -> tuple[Op, dict[str, Any]]:
    """The activation's op, and a value for each of its parameters after the array."""
    op, chosen = (
        (given.func, given.keywords)
        if isinstance(given, partial) and not given.args
        else (given, {})
    )
    op = table.find(op) if isinstance(op, str) else op
    if not (isinstance(op, Op) and traits_of(op).elementwise):
        raise SignatureError(
            f"activation must be a built-in's name or a transform, not {given!r:.60}; "
            "wrap a function in registry.transform"
        )
    formula = formula_of(op).formula
    if formula.arrays != 1:
        raise ArgumentError(f"activation must take one array, and {op.name} takes {formula.arrays}")
    values = list(arguments.match(op.name, formula.signature, (None,), chosen).values())
    pairs = zip(formula.parameters[1:], values[1:], strict=True)
    return op, {each.name: arguments.as_scalar(value, each) for each, value in pairs}


def as_activation(given: Any, dtype: NumPyType) -> Activation:
    if given is None:
        return Activation()
    op, values = _as_transform(given)
    definition, real = formula_of(op), computed_as(dtype)
    definition.key_dtype((dtype,))
    if clamp := traits_of(op).clamp:
        low, high = clamp(**values)
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        if low <= high:
            return Activation(low, high)

    kinds = [Option(each) if is_option(each) else type(each) for each in values.values()]
    results = [port.dtype for port in definition.formula.trace((dtype, *kinds)).program.outputs]
    trace = definition.formula.trace((real, *kinds))
    if trace.returns_tuple or results != [dtype]:
        raise DTypeError(
            f"activation must give one {dtype} array, "
            f"and {op.name} gives {', '.join(map(str, results))}"
        )
    widened = lower(trace.program, vectors=True).lane_bytes > real.itemsize
    fits = len(trace.scalars) <= len(Scalars._fields) and not (trace.captured or trace.checks)
    fits &= not needs_real_elements(trace.program.nodes)
    if widened or not fits or trace.program.outputs[0].dtype != real:
        # A bound call would read its outer arrays afresh, but not what is computed from them.
        dispatcher = dispatcher_of(op)
        has_read = dispatcher.closure and dispatcher.closure.has_read_contents
        return Activation(op=partial(dispatcher.frozen() if has_read else op, **values))
    numbers = (float(each.host((None, *values.values()))) for each in trace.scalars)
    return Activation(scalars=Scalars(*numbers), program=trace.program, op=partial(op, **values))
