"""Formulas made from formulas: some of a gradient, a forward derivative, a batch of calls.

Each is a formula again, so they compose to any order. Its arrays are those of the one that it is
made from, and then any that the step adds.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from registry.core.dtypes import is_complex
from registry.formula.derivatives.batching import batched, item_of
from registry.formula.derivatives.derivative import gradients, pulled_back, results_of, with_arrays
from registry.formula.formula import Formula, is_option
from registry.formula.recorder.operands import NOT_ELEMENTWISE, NeedsShapes, Operand
from registry.formula.recorder.origins import origin_of
from registry.formula.recorder.values import Value
from registry.formula.rules.functions import as_value


class Step(NamedTuple):
    """One way to derive a formula. `arrays` and `results` are positions in the formula's own.

    | Kind | Adds | Gives |
    |---|---|---|
    | vjp | a `dout` for each of `results` | the gradient of each of `arrays` |
    | jvp | a tangent for each of `arrays` | the tangent of each of `results` |
    | vmap | a first axis to each of `arrays` | every result, for each position along that axis |
    | sum | | every result, and the one of `results` again, which a launch adds up |
    | shaped | | every result, as an array formula, which sums over broadcast axes itself |
    | pure | | every result, and then the new values of the arrays that it mutates |
    """

    kind: Literal["vjp", "jvp", "vmap", "sum", "shaped", "pure"]
    arrays: tuple[int, ...] = ()
    results: tuple[int, ...] = ()

    @property
    def added(self) -> int:
        """How many arrays it adds."""
        return {"vjp": len(self.results), "jvp": len(self.arrays)}.get(self.kind, 0)


#: Records the first formula's work on some arrays, and lists its results.
_Run = Callable[[list[Any]], list[Any]]


def _vjp(step: Step, run: _Run, arrays: list[Any], douts: list[Value]) -> list[Value]:
    inputs = {k: arrays[k].copy() for k in step.arrays}
    results = run(arrays)
    return pulled_back(inputs, [results[k] for k in step.results], douts)


def _unknown_like(result: Value) -> Value:
    """A dout that no other node equals."""
    if is_complex(result.dtype):
        return Value.joined(*map(_unknown_like, result.whole_parts()))
    return result.recording.value("dout", result.dtype, result, value=len(result.recording.nodes))


def _jvp(step: Step, run: _Run, arrays: list[Any], tangents: list[Value]) -> list[Value]:
    """The forward derivative. A gradient is linear in its douts, so this is its own for them."""
    recording, inputs = tangents[0].recording, [arrays[k].copy() for k in step.arrays]
    given = run(arrays)
    results = [as_value(recording, given[k]) for k in step.results]
    douts = list(map(_unknown_like, results))
    found = gradients(douts, gradients(inputs, results, douts), tangents)
    for k, each in zip(step.results, found, strict=True):
        each.origin = origin_of("tangent", step.arrays, given[k], tangents)
    return found


def _vmap(step: Step, run: _Run, arrays: list[Any], _: list[Value]) -> list[Value]:
    items = {k: item_of(arrays[k]) for k in step.arrays}
    given = run([items.get(k, each) for k, each in enumerate(arrays)])
    recording = arrays[step.arrays[0]].recording
    flags, errors = [k for k, _ in recording.failures], [k for _, k in recording.failures]
    found = batched(list(items.values()), [as_value(recording, k) for k in (*given, *flags)])
    found, flags = found[: len(given)], found[len(given) :]
    recording.failures[:] = zip(map(np.any, flags), errors, strict=True)
    for each, own in zip(found, given, strict=True):
        each.origin = origin_of("batch", step.arrays, own)
    return found


def _sum(step: Step, run: _Run, arrays: list[Any], _: list[Value]) -> list[Value]:
    results = run(arrays)
    return [*results, results[step.results[0]]]


def _pure(step: Step, run: _Run, arrays: list[Any], _: list[Value]) -> list[Value]:
    return run(arrays)


_RULES = {"vjp": _vjp, "jvp": _jvp, "vmap": _vmap, "sum": _sum, "shaped": _pure, "pure": _pure}


class _Derived(Formula):
    """Takes None or another option for an array wherever the `first` formula does."""

    first: Formula

    def takes_as_option(self, value: Any, parameter: inspect.Parameter) -> bool:
        own = self.first.signature.parameters.get(parameter.name)
        return own is not None and self.first.takes_as_option(value, own)


def derived(formula: Formula, step: Step) -> Formula:
    """The formula after a step. It always returns a tuple."""
    count, total = formula.arrays, formula.arrays + step.added

    def function(*args: Any, **scalars: Any) -> tuple[Value, ...]:
        values = [*args, *scalars.values()]
        recording = next(each.recording for each in values if isinstance(each, Operand))
        lacks_an_array = formula.closure is not None and any(map(is_option, values[:count]))
        needs_shapes = lacks_an_array or formula.mutation or step.kind == "shaped"
        if needs_shapes and recording.given is None:
            raise NeedsShapes(NOT_ELEMENTWISE)  # its results may differ in shape

        def run(arrays: list[Any]) -> list[Any]:
            return results_of(formula, [*arrays, *values[total:]])

        return tuple(_RULES[step.kind](step, run, values[:count], values[count:total]))

    signature = with_arrays(formula, "dout" if step.kind == "vjp" else "tangent", step.added)
    function.__signature__ = signature  # type: ignore[attr-defined]
    made = _Derived(function, total, step.kind == "sum")
    made.first = formula
    return made
