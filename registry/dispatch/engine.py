"""Runs one definition on one place and ISA.

A warm, well-formed call is served in C by `fast`. Everything else comes through `bind`, which
converts, checks and explains, and then teaches the native table that combination of types.
"""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import Parameter
from typing import Any, Protocol

import numpy as np

from registry.codegen.formula import Kinds, Option, Trace, is_option
from registry.codegen.spec import Spec
from registry.core.dtypes import Array, DType, listed, promote
from registry.core.errors import (
    ArgumentError,
    DTypeError,
    OutOfMemoryError,
    RangeError,
    RegistryError,
)
from registry.core.keys import Isa, Place
from registry.dispatch import arguments
from registry.dispatch.definition import Definition
from registry.runtime import loader
from registry.runtime.native import native
from registry.tensor.intake import as_array, viewed_if_possible

Step = Callable[[], object]


class BoundCall(Protocol):
    """A checked call. It keeps its arrays alive, reads them afresh each time, and returns `out`."""

    @property
    def symbol(self) -> str: ...

    def __call__(self) -> Any: ...


def run_first(call: Any, steps: Sequence[Step]) -> None:
    """Make a bound call run `steps` ahead of whatever it does now."""
    everything = [*steps, *filter(None, [call._before])]
    if everything:
        call._before = everything[0] if len(everything) == 1 else lambda: [f() for f in everything]


def native_table(
    parameters: Sequence[Parameter], arrays: int, special: Sequence[float] = ()
) -> Any:
    names = [*(each.name for each in parameters), "out", "stream"]
    return native().Table(
        {name: index for index, name in enumerate(names)},
        tuple(
            NotImplemented if each.default is each.empty else each.default for each in parameters
        ),
        {number: code for code, number in enumerate(special, 1)},
        arrays,
        sum(each.kind != each.KEYWORD_ONLY for each in parameters),
    )


class Engine:
    """With a `dtype`, it takes only arguments that promote to it."""

    def __init__(
        self, definition: Definition, place: Place, isa: Isa | None, dtype: DType | None = None
    ) -> None:
        self.definition, self.place, self.isa, self.dtype = definition, place, isa, dtype
        formula = definition.formula
        self._table = native_table(formula.parameters, formula.arrays, definition.special)
        self._arrays = formula.arrays
        self.fast: Callable[[tuple[Any, ...], dict[str, Any]], Any] = self._table.call

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.fast(args, kwargs)
        if result is NotImplemented and any(hasattr(each, "__dlpack__") for each in args):
            viewed = [viewed_if_possible(each) for each in args[: self._arrays]]
            result = self.fast((*viewed, *args[self._arrays :]), kwargs)
        return self.bind(args, kwargs)() if result is NotImplemented else result

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        formula, kwargs = self.definition.formula, dict(kwargs)
        out, stream = kwargs.pop("out", None), kwargs.pop("stream", None)
        given = arguments.match(self.definition.name, formula.signature, args, kwargs)
        values = self._read(list(given.values()))
        arguments.check_place(self.place, stream)
        spec, trace = self._plan(values)
        values += trace.captured

        names = [each.name for each in formula.parameters] + ["a captured array"] * len(values)
        shape = arguments.broadcast([(names[k], np.shape(values[k])) for k in trace.sources])
        dtypes = [port.dtype for port in trace.program.outputs]
        shapes = [*[shape] * (len(dtypes) - 1), None if formula.summed else shape]
        outs = arguments.outputs(out, shapes, dtypes)

        # With no compiler, a built-in converts mixed inputs for its prebuilt kernel.
        converts = self.definition.builtin and listed(dtypes[0]) and not loader.is_available(spec)
        steps = self._stage(values, outs, dtypes[0] if converts else None)
        parameters, captured = values[: len(formula.parameters)], values[len(formula.parameters) :]
        if converts:
            spec, trace = self.definition.plan(self._kinds(parameters), self.place, self.isa)
        launcher = self._launcher(spec, trace, tuple(captured))
        call = self._bound(launcher, tuple(parameters), tuple(outs))
        if not (converts or steps):
            self._table.learn(tuple(parameters), launcher)

        steps += [partial(_on_host, check, parameters) for check in trace.checks]
        if formula.summed and 0 in shape:
            steps.append(partial(outs[-1].fill, 0))
        run_first(call, steps)
        call._result = arguments.as_given(call._result, out)
        return call

    def _read(self, given: list[Any]) -> list[Any]:
        formula = self.definition.formula
        named = list(zip(given, formula.parameters, strict=True))
        arrays, scalars = named[: formula.arrays], named[formula.arrays :]
        values = [arguments.as_operand(value, parameter.name) for value, parameter in arrays]
        if not any(isinstance(value, np.ndarray) for value in values):
            values = [as_array(value, parameter.name) for value, parameter in arrays]
        return values + [arguments.as_scalar(value, parameter) for value, parameter in scalars]

    def _kinds(self, values: Sequence[Any]) -> Kinds:
        kinds = [
            _native_order(value)
            if isinstance(value, np.ndarray)
            else Option(value)
            if is_option(value)
            else type(value)
            for value in values
        ]
        if self.definition.special and type(values[-1]) in (int, float):
            dtype = _native_order(values[0])
            keeps_dtype = promote([dtype, type(values[-1])]) == dtype
            if keeps_dtype and values[-1] in self.definition.special_for(dtype):
                kinds[-1] = Option(values[-1])
        return tuple(kinds)

    def _plan(self, values: Sequence[Any]) -> tuple[Spec, Trace]:
        kinds = self._kinds(values)
        if self.dtype and (found := self.definition.key_dtype(kinds)) != self.dtype:
            raise DTypeError(
                f"this is the {self.dtype} kernel of {self.definition.name}, but the arguments are "
                f"{found}; convert them, or look up dtype='{found}'"
            )
        return self.definition.plan(kinds, self.place, self.isa)

    def _stage(self, values: list[Any], outs: list[Any], dtype: Any) -> list[Step]:
        """Swap in a copy for each input that cannot be read in place; return their refills."""
        written = [(out, out is outs[-1] and self.definition.formula.summed) for out in outs]
        steps: list[Step] = []
        for k, value in enumerate(values):
            if not isinstance(value, np.ndarray):
                continue
            wanted = _native_order(value) if dtype is None else dtype
            if value.dtype != wanted or any(
                arguments.overlap(value, out)
                and (summed or not arguments.same_elements(value, out))
                for out, summed in written
                if isinstance(out, np.ndarray)
            ):
                values[k] = value.astype(wanted)
                steps.append(partial(np.copyto, values[k], value, casting="unsafe"))
        return steps

    def _address(self, spec: Spec) -> int:
        return loader.load(spec).address

    def _launcher(self, spec: Spec, trace: Trace, captured: tuple[Array, ...]) -> Any:
        program = trace.program
        ports = (*program.inputs, *program.outputs, *program.scalars)
        scalars = [scalar.source for scalar in trace.scalars]
        sources = [*trace.sources, *[0] * len(program.outputs), *(each or 0 for each in scalars)]

        def derive(parameters: tuple[Any, ...]) -> tuple[Any, ...]:
            for check in trace.checks:
                check(parameters)
            return tuple([scalar.host(parameters) for scalar in trace.scalars])

        return native().Launcher(
            self._address(spec),
            spec.symbol,
            (len(self.definition.formula.parameters), len(program.inputs), len(program.outputs)),
            tuple(zip((port.dtype for port in ports), sources, strict=True)),
            captured,
            derive if trace.checks or None in scalars else None,
            program.summed,
            trace.returns_tuple,
        )

    def _bound(self, launcher: Any, parameters: tuple[Any, ...], outs: tuple[Any, ...]) -> Any:
        call = _on_host(launcher.bind, parameters, outs)
        if call is NotImplemented:
            raise ArgumentError("the result is too large, or has over 32 unmergeable axes")
        return call


def _native_order(array: Array) -> Any:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder()


def _on_host(function: Callable[..., Any], *args: Any) -> Any:
    """Converting scalars and allocating outputs can fail as they would in NumPy."""
    try:
        return function(*args)
    except RegistryError:
        raise
    except OverflowError as error:
        raise RangeError(f"{error}; convert the array to a wider dtype") from None
    except MemoryError as error:
        raise OutOfMemoryError(str(error)) from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ArgumentError(f"the arguments cannot be used: {error}") from error
