"""`op.grad`: a transform's gradients in one pass, and one more for each further broadcast input."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse
from typing import Any, Self

import numpy as np

from registry.backends.interface import HOST, Executor
from registry.codegen.spec import Spec
from registry.core.dtypes import (
    INEXACT,
    DType,
    NumPyType,
    Shape,
    is_float,
    is_inexact,
    numpy_type,
    phantom_array,
    promote,
)
from registry.core.errors import (
    ArgumentError,
    DTypeError,
    OutputTypeError,
    RangeError,
    RegistryError,
)
from registry.core.keys import Isa, Layout, Place
from registry.dispatch import arguments
from registry.dispatch.array_gradient import ArrayGradient, as_constant
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.engine import Engine
from registry.dispatch.launch_plans import LaunchPlans
from registry.dispatch.runner import Args, Inferred, Kwargs, Runner
from registry.dispatch.samples import Sample
from registry.dispatch.traits import Traits
from registry.formula.derivatives.derivative import differentiate
from registry.formula.expression import MAX_OPERANDS
from registry.formula.formula import Kinds
from registry.tensor.site import Site


@dataclass(frozen=True, eq=False)
class GradientDefinition(FormulaDefinition):
    """The derivative of a formula, which takes its arrays, a `dout` for each result and scalars."""

    forward: FormulaDefinition
    #: For each array, the derivative that also sums its gradient over the broadcast axes.
    summing: tuple[FormulaDefinition, ...]

    @classmethod
    def of(cls, forward: FormulaDefinition) -> Self:
        formula = forward.formula
        dtypes = tuple(each for each in INEXACT if each in forward.dtypes)
        if not dtypes:
            raise DTypeError(f"{forward.name} takes no floats, so it has no gradient")
        kinds = forward.traceable_kinds(dtypes[0], forward.variants[0])
        if formula.needs_shapes(kinds):  # with no sample, each call must say
            results = 1
            with suppress(RegistryError, StopIteration):
                results = len(next(forward.samples(dtypes[0])).trace.results)
        else:
            results = len(formula.trace(kinds).program.outputs)
        name, variants = f"{forward.name}.grad", forward.variants
        derivative = differentiate(formula, results)
        summing = tuple(
            FormulaDefinition(name, dtypes, differentiate(formula, results, k), variants=variants)
            for k in range(formula.arrays)
        )
        return cls(name, dtypes, derivative, forward, summing, traits=Traits(), variants=variants)

    def specs(self, dtype: DType, place: Place, isa: Isa | None) -> Iterator[Spec]:
        yield from self.stage_specs(self.samples(dtype), dtype, place, isa)
        calls = list(self._calls(dtype))
        yield from self.specs_for(calls, place, isa)
        for k, each in enumerate(self.summing):
            own = [kinds for kinds in calls if is_float(numpy_type(kinds[k]))]
            yield from each.specs_for(own, place, isa)

    @property
    def takes_counts(self) -> bool:
        return self.forward.takes_counts

    def is_array_formula(self, dtype: DType) -> bool:
        return self.forward.is_array_formula(dtype)

    @property
    def origin(self) -> FormulaDefinition:
        return self.forward

    def call_after(
        self,
        kinds: Kinds,
        given: list[Any],
        results: Sequence[tuple[Shape, NumPyType]],
        dtype: DType,
    ) -> tuple[Kinds, list[Any]] | None:
        count = self.forward.formula.arrays
        if len(results) != self.formula.arrays - count:
            return None
        usual = numpy_type(dtype)
        douts = [  # a result may be wider than the dtypes that the op takes
            each if is_inexact(each) and promote([each, usual]).name in self.dtypes else usual
            for _, each in results
        ]
        shapes = [*given[:count], *(shape for shape, _ in results), *given[count:]]
        return (*kinds[:count], *douts, *kinds[count:]), shapes

    def samples(self, dtype: DType) -> Iterator[Sample]:
        for kinds, given, trace in self.forward.samples(dtype):
            if call := self.call_after(kinds, given, trace.types, dtype):
                yield Sample(*call, self.formula.trace_shaped(*call))

    def _calls(self, dtype: DType) -> Iterator[Kinds]:
        """The argument types to prebuild: `dout` in this dtype, and in that of the result."""
        formula, usual = self.forward.formula, numpy_type(dtype)
        results = self.formula.arrays - formula.arrays
        for kinds in filterfalse(self.forward.takes_indices, self.forward.calls(dtype)):
            arrays = [k if isinstance(k, np.dtype) else usual for k in kinds[: formula.arrays]]
            yield (*arrays, *[usual] * results, *kinds[formula.arrays :])
            with suppress(DTypeError, RangeError):
                douts = [port.dtype for port in formula.trace(kinds).program.outputs]
                if len(douts) == results and all(map(is_inexact, douts)):
                    yield (*arrays, *douts, *kinds[formula.arrays :])


class GradientRunner(Runner):
    """Runs a gradient's formulas, and chooses among them by which arrays were broadcast."""

    def __init__(
        self, derived: GradientDefinition, place: Place, isa: Isa | None, dtype: DType | None
    ) -> None:
        super().__init__(derived.name, place, isa, dtype)
        self._forward = Engine(derived.forward, HOST.place, Isa.baseline)
        self.elementwise = derived.forward
        self._plain = Engine(derived, place, isa, dtype)
        self._summing = [Engine(each, place, isa, dtype) for each in derived.summing]
        self._formula, self._count = derived.formula, derived.forward.formula.arrays
        #: For the shapes and dtypes of calls that `emit` has passed: the inputs to add up for.
        self._seen: Any = lru_cache(maxsize=256)(lambda kinds: [])
        self._arrays = ArrayGradient(derived.forward, self._forward, derived, self)
        # An array formula may have more douts than its sample had.
        names = [*self._formula.signature.parameters, *map(str, range(MAX_OPERANDS))]
        self._plans = LaunchPlans(names, names)
        #: Whether warm calls replay plans. The host's elementwise ones need none.
        self._replays = place != HOST.place
        if self._replays:
            self.serve_by(self._plans.replay)
        else:
            self.fast = self._serve

    def note(self, executor: Executor, args: Args, kwargs: Kwargs) -> None:
        if self._replays:
            self._plans.note(self.bind_at, executor, args, kwargs)
            if not self._warm and self.layout in (None, Layout.plain):
                self.serve_by(self._plans.replay)

    def _serve(self, args: Args, kwargs: Kwargs) -> Any:
        if not all(type(each) is np.ndarray for each in args):
            return NotImplemented
        known, out = (
            self._seen(tuple([(each.shape, each.dtype) for each in args])),
            kwargs.get("out"),
        )
        if not known:
            return NotImplemented
        rank, summed = known[0]
        if not summed:
            made = self._plain.fast(args, kwargs)
            return made[0] if self._count == 1 and made is not NotImplemented else made
        results = self._results(args, out, summed)
        if results is None:
            return NotImplemented
        outs = [... if k in summed else each for k, each in enumerate(results)]
        for k in summed:
            made = self._summing[k].fast(
                args, {**kwargs, "out": (*outs, _padded(results[k], rank))}
            )
            if made is NotImplemented:
                return made
            results = [new if own is None else own for own, new in zip(results, made, strict=False)]
            outs = [...] * self._count
        return results[0] if self._count == 1 else tuple(results)

    def _results(self, args: Args, out: Any, summed: list[int]) -> list[Any] | None:
        """The outputs of a warm call, None where a launch may allocate; or None to decline."""
        inputs = args[: self._count]
        if out is None:
            return [
                np.empty(x.shape, x.dtype) if k in summed else None for k, x in enumerate(inputs)
            ]
        given = list(out) if type(out) is tuple else [out]
        if len(given) != len(inputs):
            return None
        for k, (own, x) in enumerate(zip(given, inputs, strict=True)):
            usual = type(own) is np.ndarray and (own.shape, own.dtype) == (x.shape, x.dtype)
            if not (usual and own.flags.carray) or arguments.overlaps_any(own, [*args, *given[:k]]):
                return None
        return given

    def _read(self, site: Site, args: Args, kwargs: Kwargs) -> tuple[list[Any], Kwargs, Shape]:
        """The arrays, the scalars, and the shape of the transform's results."""
        given = arguments.match(self.name, self._formula.signature, args, kwargs)
        names = list(given)[: self._formula.arrays]
        passed = [given.pop(name) for name in names]
        values: list[Any] = [
            each if type(each) in (int, float, complex) else site.array(each, name)
            for each, name in zip(passed, names, strict=True)
        ]
        dtype = promote([*(getattr(each, "dtype", type(each)) for each in values), float])
        arrays = [
            each if isinstance(each, np.ndarray) else as_constant(site, each, dtype)
            for each in values
        ]
        phantoms = [phantom_array(each.shape, each.dtype) for each in arrays]
        shape = self._forward.infer(tuple(phantoms[: self._count]), given).types[0][0]
        if any(
            isinstance(each, np.generic | int | float | complex) for each in passed[: self._count]
        ):
            trace = self._forward.trace_of(phantoms[: self._count], given)
            trace.check_answers([*passed[: self._count], *given.values()])
        for name, dout in list(zip(names, arrays, strict=True))[self._count :]:
            if arguments.broadcast([("the result", shape), (name, dout.shape)]) != shape:
                raise ArgumentError(f"{name} has shape {dout.shape}, but the result has {shape}")
        return arrays, given, shape

    def infer(self, args: Args, kwargs: Kwargs) -> Inferred:
        if call := self._arrays.call_of(Site(), args, kwargs):
            inputs = call.inputs
            if not all(isinstance(each, np.ndarray) and is_inexact(each.dtype) for each in inputs):
                raise DTypeError(f"in a graph, {self.name} takes only float arrays")
            return Inferred([(each.shape, each.dtype) for each in inputs], len(inputs) > 1)
        inputs = self._read(Site(), args, kwargs)[0][: self._count]
        if not all(is_inexact(each.dtype) for each in inputs):
            raise DTypeError(f"in a graph, {self.name} takes only float arrays")
        return Inferred([(each.shape, each.dtype) for each in inputs], self._count > 1)

    def emit(self, site: Site, args: Args, kwargs: Kwargs, out: Any) -> Any:
        if call := self._arrays.call_of(site, args, kwargs):
            self._replays = True
            return self._arrays.emit(site, call, out)
        arrays, scalars, shape = self._read(site, args, kwargs)
        inputs = arrays[: self._count]
        floats = [k for k, each in enumerate(inputs) if is_inexact(each.dtype)]
        dtypes = [each.dtype.newbyteorder("=") for each in inputs]
        results = arguments.outputs(site, out, [each.shape for each in inputs], dtypes)
        if any(results[k] is not None for k in range(self._count) if k not in floats):
            raise OutputTypeError("an array that holds no floats has no gradient; its out is None")
        summed = [k for k in floats if _padded(inputs[k], len(shape)).shape != shape]
        arrays = arguments.apart_from(site, arrays, results) if len(summed) > 1 else arrays
        for k in floats:
            if results[k] is None:
                results[k] = site.empty(inputs[k].shape, dtypes[k], like=inputs[k])
        outs = [... if k in summed else _padded(results[k], len(shape)) for k in floats]
        if not summed:
            self._plain.emit(site, tuple(arrays), scalars, tuple(outs))
        for k in summed:
            total = _padded(results[k], len(shape))
            self._summing[k].emit(site, tuple(arrays), scalars, (*outs, total))
            outs = [...] * len(floats)
        usual = all(inputs[k].shape == shape for k in floats if k not in summed)
        if usual and len(floats) == self._count and len(args) == len(arrays) and 0 not in shape:
            captured = arguments.broadcast([("", each.shape) for each in inputs]) != shape
            if not captured:
                kinds = tuple([(each.shape, each.dtype) for each in arrays])
                self._seen(kinds)[:] = [(len(shape), summed)]
        return results[0] if self._count == 1 else tuple(results)


def _padded(array: Any, rank: int) -> Any:
    return array[(None,) * (rank - array.ndim) + (...,)]
