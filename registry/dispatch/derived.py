"""Ops derived from any kind of op, by the steps of registry/formula/derivatives/derived.py.

A user's template is differentiated by way of its reference, and a built-in one by its `formula`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from registry.backends.interface import HOST
from registry.core.dtypes import DType
from registry.core.errors import RegistryError, TraceError
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.nested import FlatCall, NestedCalls
from registry.dispatch.op import (
    Op,
    Transform,
    definition_of,
    dispatcher_of,
    formula_of,
    traits_of,
    user_transform,
)
from registry.dispatch.runner import Args, Kwargs
from registry.dispatch.samples import samples
from registry.dispatch.shape_rule import ShapeRule
from registry.dispatch.traits import ON_WHOLE_ARRAYS, Role
from registry.formula import signatures
from registry.formula.derivatives.derived import Step, derived
from registry.formula.expression import reachable
from registry.formula.formula import Formula, Kinds, Option
from registry.formula.mutation import Returned
from registry.formula.structures import Structure


def after(op: Op, step: Step) -> Transform[...]:
    """The transform that one step derives from another, whose outer values are fixed."""
    definition = formula_of(op)
    name = f"{definition.name.removesuffix('.grad')}.grad"  # packs are found by it
    formula = derived(definition.formula, step)
    return Transform(FormulaDefinition(name, tuple(DType), formula, traits=ON_WHOLE_ARRAYS))


def as_transform(op: Op) -> Op:
    """The op if it is a transform, or else a transform of its reference as that is now."""
    if isinstance(op, Transform):
        return op
    made = user_transform(op.__wrapped__, op.name, definition_of(op).dtypes, [{}])
    return dispatcher_of(made).frozen()


def built_in_as_transform(op: Op, count: int, named: Callable[[Sequence[Any]], Kwargs]) -> Op:
    """A transform for one call of a built-in. `named` gives its arguments from its arrays."""
    if (formula := traits_of(op).formula) is None:
        raise TraceError(f"{op.name} has no formula")

    def function(*arrays: Any) -> Any:
        return formula(**named(arrays))

    function.__signature__ = signatures.of_arrays(count)  # type: ignore[attr-defined]
    return user_transform(function, op.name, tuple(DType), [{}])


def flat_call(op: Op, named: Kwargs) -> FlatCall | None:
    """The FlatCall for a call of a user's formula that passes containers, or else None."""
    dispatcher, definition = dispatcher_of(op), definition_of(op)
    if not isinstance(op, Transform) or definition.builtin or definition.traits.mutates:
        return None
    return NestedCalls(formula_of(op).formula, dispatcher.around).as_given(named)


def structures_of(op: Op, count: int) -> set[Structure | None]:
    """The containers that an op has given so many results in. None stands for none or a tuple."""
    is_formula = isinstance(op, Transform)
    return formula_of(op).formula.structures.get(count, set()) if is_formula else set()


def shape_rule_of(op: Op) -> ShapeRule | None:
    """The shapes that a user's template op declares. None for any other op."""
    remake = dispatcher_of(op).remake
    return None if isinstance(op, Transform) or not remake else remake[1][0].rule


def returned_by(op: Op) -> Returned:
    """How an op with `mutates` returns its results. It must have been traced."""
    mutation = formula_of(op).formula.mutation
    assert mutation is not None
    assert mutation.returned is not None
    return mutation.returned


def arrays_read(op: Op, args: Args, kwargs: Kwargs) -> set[int]:
    """The positions of the arrays whose elements a transform's results depend on, in one call."""
    engine: Any = dispatcher_of(op).runner(HOST.place)
    if not engine.needs_shapes(args, kwargs):
        trace = engine.trace_of(args, kwargs)
        names = {node.value for node in trace.program.nodes if node.op == "input"}
        ports = zip(trace.sources, trace.program.inputs, strict=True)
        return {source for source, port in ports if port.name in names}
    trace = engine.symbolic_trace_of(args, kwargs)
    needed = reachable(trace.nodes, trace.results)
    return {trace.nodes[k].value[0] for k in needed if trace.nodes[k].op == "input"}


def result_count(op: Op) -> int | None:
    """How many new arrays an op returns, or None if that may depend on the call."""
    definition = dispatcher_of(op).current()
    if rule := shape_rule_of(op):
        return len(rule.outputs)
    if not isinstance(op, Transform):
        return None if definition.traits.role is Role.SPLIT else definition.traits.results or 1
    assert isinstance(definition, FormulaDefinition)
    counts = set(_result_counts(definition))
    return counts.pop() - len(definition.traits.mutates) if len(counts) == 1 else None


def _result_counts(definition: FormulaDefinition) -> Iterator[int]:
    """For each variant that can be traced, with its optional arrays and without them."""
    formula = definition.formula
    dtype = DType.float32 if DType.float32 in definition.dtypes else definition.dtypes[0]
    for variant in definition.variants:
        for kinds in _with_and_without(formula, definition.usual_kinds(dtype, variant)):
            with suppress(RegistryError, StopIteration):
                if formula.needs_shapes(kinds):
                    yield len(next(samples(formula, kinds, variant)).trace.results)
                else:
                    yield len(formula.trace(kinds).program.outputs)


def _with_and_without(formula: Formula, kinds: Kinds) -> Iterator[Kinds]:
    yield kinds
    arrays = formula.parameters[: formula.arrays]
    if optional := [k for k, each in enumerate(arrays) if each.default is None]:
        yield tuple(Option(None) if k in optional else kind for k, kind in enumerate(kinds))
