"""`op.grad` of an array formula: the formula's derivative, which is scheduled like any other.

It also serves an elementwise formula's call that leaves out a parameter at its default, or that
broadcasts a complex array, since an elementwise kernel adds up only real terms.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import NumPyType, is_complex, is_inexact, part_of, phantom_array, promote
from registry.core.errors import OutputTypeError, RegistryError, SignatureError
from registry.dispatch import arguments
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.engine import Engine, array_engine, kinds_of
from registry.dispatch.runner import Args, Kwargs, Runner
from registry.formula.derivatives.derivative import differentiate, gradient_signature
from registry.formula.formula import is_option
from registry.formula.recorder.operands import fitted
from registry.tensor.site import Site

_ARRAYS = np.ndarray, np.generic


class Call(NamedTuple):
    """The arguments of a gradient's call, read and sorted by their role."""

    #: Those of the formula's positional parameters that were given. Each has a place in the result.
    inputs: list[Any]
    defaults: list[Any]
    douts: list[Any]
    scalars: list[Any]


def as_constant(site: Site, number: Any, beside: NumPyType) -> Any:
    """A Python number as an array with the precision of the others. A real one stays real."""
    dtype = promote([part_of(beside), type(number)])
    return site.constant(np.array(fitted(number, dtype), dtype))


def _is_complex(given: Any) -> bool:
    return type(given) is complex or "complex" in str(getattr(given, "dtype", ""))


def _broadcasts_complex(values: Sequence[Any]) -> bool:
    """Whether a complex operand is smaller than the others."""
    arrays = [each for each in values if isinstance(each, _ARRAYS)]
    shapes = [each.shape for each in arrays if is_complex(each.dtype)]
    if not shapes:
        return False
    whole = arguments.broadcast([("", each.shape) for each in arrays])
    return any(shape != whole for shape in shapes)


class ArrayGradient:
    """The part of a gradient's Runner that serves array formulas."""

    def __init__(
        self, forward: FormulaDefinition, engine: Engine, derived: FormulaDefinition, runner: Runner
    ) -> None:
        self._formula, self._forward = forward.formula, engine
        self._derived, self._runner = derived, runner
        self._is_always_elementwise = forward.builtin and forward.traits.elementwise
        kinds = forward.traceable_kinds(derived.dtypes[0], forward.variants[0])
        self._is_array_formula = forward.formula.needs_shapes(kinds)
        self._results = derived.formula.arrays - forward.formula.arrays
        #: By the number of the formula's results, which a sample may have failed to tell.
        self._engines: dict[int, Any] = {}

    def call_of(self, site: Site, args: Args, kwargs: Kwargs) -> Call | None:
        """Read a call that this class must serve. None if the elementwise kernels can."""
        if self._is_always_elementwise and not any(map(_is_complex, (*args, *kwargs.values()))):
            return None
        failure: RegistryError | None = None
        is_array_formula = self._is_array_formula
        for given, results in self._readings(args, kwargs):
            try:
                call = self._read(
                    Site() if site.device is None else site, args, kwargs, given, results
                )
                if not self._needs_shapes(call):
                    if results == self._results:
                        return (
                            self._read(site, args, kwargs, given, results)
                            if call.defaults or _broadcasts_complex([*call.inputs, *call.douts])
                            else None
                        )
                    continue
                is_array_formula = True
                if len(self._forward.infer(*self._forward_call(call)).types) == results:
                    return self._read(site, args, kwargs, given, results)
            except RegistryError as error:
                failure = failure or error
        if is_array_formula:
            raise failure or SignatureError(
                f"{self._runner.name} takes the formula's arrays, and then a dout for each result"
            )
        return None

    def _readings(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[int, int]]:
        """How many of the formula's arrays the call may have given, and how many douts."""
        arrays = self._formula.parameters[: self._formula.arrays]
        if self._formula.positional > len(arrays):  # a built-in's scalars may follow by position
            return iter([(len(arrays), self._results)])
        names = list(self._derived.formula.signature.parameters)[: self._derived.formula.arrays]
        total = len(args) + sum(name in kwargs for name in names)
        required = sum(each.default is each.empty for each in arrays)
        counts = [k for k in range(len(arrays), required - 1, -1) if k < total]
        counts.sort(key=lambda given: total - given != self._results)
        return ((given, total - given) for given in counts)

    def _read(self, site: Site, args: Args, kwargs: Kwargs, given: int, results: int) -> Call:
        count, signature = self._formula.arrays, gradient_signature(self._formula, results)
        parameters = list(signature.parameters.values())
        del parameters[given:count]
        passed = arguments.match(
            self._runner.name, signature.replace(parameters=parameters), args, kwargs
        )
        parameters[:given] = self._formula.parameters[:given]  # with their defaults
        named = list(zip(passed.values(), parameters, strict=True))
        values: list[Any] = [
            each
            if each is None or self._formula.takes_as_option(each, own)
            else site.operand(each, own.name)
            for each, own in named[: given + results]
        ]
        arrays = [
            each.dtype for each in values if isinstance(each, _ARRAYS) and is_inexact(each.dtype)
        ]
        dtype = promote([*arrays, float])
        for k, each in enumerate(
            values
        ):  # a float has a gradient, but an int is a count or an axis
            if type(each) in (float, complex) or (type(each) is int and k >= given):
                values[k] = as_constant(site, each, dtype)
        defaults = [each.default for each in self._formula.parameters[given:count]]
        defaults = [k if is_option(k) else site.operand(k, "a default") for k in defaults]
        scalars = [arguments.as_scalar(each, own) for each, own in named[given + results :]]
        return Call(values[:given], defaults, values[given:], scalars)

    def _forward_call(self, call: Call) -> tuple[Args, Kwargs]:
        """The formula's own arguments, on arrays that take no memory."""
        arrays = [
            phantom_array(each.shape, each.dtype) if isinstance(each, _ARRAYS) else each
            for each in (*call.inputs, *call.defaults)
        ]
        names = (each.name for each in self._formula.parameters[len(arrays) :])
        return tuple(arrays), dict(zip(names, call.scalars, strict=True))

    def _needs_shapes(self, call: Call) -> bool:
        has_options = any(map(is_option, call.inputs))  # only this class leaves them out
        return has_options or self._forward.needs_shapes(*self._forward_call(call))

    def emit(self, site: Site, call: Call, out: Any) -> Any:
        if (results := len(call.douts)) not in self._engines:
            derived = replace(self._derived, formula=differentiate(self._formula, results))
            self._engines[results] = array_engine(self._runner, derived)
        arrays = [*call.inputs, *call.defaults]
        floats = [k for k, x in enumerate(arrays) if isinstance(x, _ARRAYS) and is_inexact(x.dtype)]
        outs = (
            list(out)
            if isinstance(out, tuple)
            else [out] * (1 if out is not None else len(call.inputs))
        )
        if len(outs) != len(call.inputs):
            raise OutputTypeError(
                f"out must be a tuple of {len(call.inputs)} arrays, or None for any"
            )
        if any(each is not None and k not in floats for k, each in enumerate(outs)):
            raise OutputTypeError("an array that holds no floats has no gradient; its out is None")
        outs += [None] * len(call.defaults)
        values = [*arrays, *call.douts, *call.scalars]
        omitted = range(len(call.inputs), len(arrays))
        made = self._engines[results].emit(
            site, kinds_of(values), values, tuple(outs[k] for k in floats), omitted
        )
        gradients = [dict(zip(floats, made, strict=True)).get(k) for k in range(len(call.inputs))]
        return gradients[0] if len(gradients) == 1 else tuple(gradients)
