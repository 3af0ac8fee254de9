"""Graph: a network as its author describes it, before its shapes are all known."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from registry.core import meaning
from registry.core.dtypes import AnyDType, NumPyType, as_dtype, numpy_type
from registry.core.errors import ArgumentError, RegistryError, SignatureError
from registry.dispatch import table
from registry.dispatch.op import Op, definition_of, dispatcher_of, traits_of
from registry.graph.assembly import Assembler
from registry.graph.ir import Value
from registry.tensor import intake


class Declared(NamedTuple):
    """A graph input. None is a size, or a whole shape, that each run may choose."""

    shape: tuple[int | None, ...] | None
    dtype: NumPyType


@dataclass(frozen=True, eq=False)
class Symbol:
    """An array of a Graph. Index one that stands for several results, such as split's."""

    _graph: "Graph"
    _source: str | int  # an input's name, or a call's position
    _result: int | None = None

    def __getitem__(self, result: int) -> "Symbol":
        return Symbol(self._graph, self._source, result)

    def __iter__(self) -> Iterator["Symbol"]:
        raise SignatureError("take a call's results by index, as in parts[0]")


def located(error: RegistryError, where: str) -> RegistryError:
    return type(error)(f"{where}: {' '.join(str(error).split())}")


class Graph:
    """Calls of ops, to be optimized and run as a whole by `registry.compile`."""

    def __init__(self) -> None:
        self._inputs: dict[str, Declared] = {}
        self._calls: list[tuple[Op | None, tuple[Any, ...], dict[str, Any]]] = []
        self._outputs: dict[str, Symbol] = {}

    def input(self, name: str, shape: Sequence[int | None], dtype: AnyDType = "float32") -> Symbol:
        """A size of None may differ from run to run."""
        self._check_name(name, self._inputs, "input")
        sizes = tuple(shape)
        if not all(
            each is None or (isinstance(each, int | np.integer) and each >= 0) for each in sizes
        ):
            raise ArgumentError(f"the shape of {name!r} must hold sizes or None, not {shape}")
        sizes = tuple(None if each is None else int(each) for each in sizes)
        self._inputs[name] = Declared(sizes, numpy_type(as_dtype(dtype)))
        return Symbol(self, name)

    def call(self, op: Op | str, /, *args: Any, **kwargs: Any) -> Symbol:
        """Add an op, built-in or yours.

        Arrays are copied, as constants, and so are the outer values that a formula reads.
        """
        op = table.find(op)
        names = [each.name for each in definition_of(op).parameters]

        def kept(name: str, argument: Any) -> Any:
            is_named = name in traits_of(op).ops and isinstance(argument, str)
            return table.find(argument) if is_named else argument

        args = (*map(kept, names, args), *args[len(names) :])
        return self._record(
            dispatcher_of(op).frozen(), args, {k: kept(k, each) for k, each in kwargs.items()}
        )

    def reshape(self, x: Symbol, shape: Sequence[int]) -> Symbol:
        """One size may be -1."""
        return self._record(None, (x, tuple(shape)), {})

    def output(self, name: str, value: Symbol) -> None:
        self._check_name(name, self._outputs, "output")
        if not isinstance(value, Symbol):
            raise SignatureError(f"an output must come from this graph, not {type(value).__name__}")
        self._outputs[name] = self._kept(value)

    def _check_name(self, name: str, taken: dict[str, Any], what: str) -> None:
        if not isinstance(name, str) or name in taken:
            raise ArgumentError(
                f"an {what}'s name must be a string that is not taken, not {name!r}"
            )

    def _kept(self, argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(self._kept, argument))
        if isinstance(argument, Symbol) and argument._graph is not self:
            raise ArgumentError("that value belongs to another graph")
        if isinstance(argument, Op):
            return dispatcher_of(argument).frozen()
        if isinstance(argument, partial):
            keywords = {name: self._kept(each) for name, each in argument.keywords.items()}
            return partial(self._kept(argument.func), *argument.args, **keywords)
        if isinstance(argument, np.ndarray):
            return argument.copy()
        if meaning.axes_of(argument):  # a Plan compares its labels with those of the other arrays
            return argument.copy(deep=True)
        is_array = any(hasattr(argument, each) for each in ("__dlpack__", "__array__"))
        if is_array and not isinstance(argument, np.generic | type):
            array = intake.as_any_array(argument, "a constant")
            return array if intake.device_of(array) is not None else array.copy()
        return argument

    def _record(self, op: Op | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
        self._calls.append((op, self._kept(args), {k: self._kept(v) for k, v in kwargs.items()}))
        return Symbol(self, len(self._calls) - 1)

    def _given(self, assembler: Assembler) -> dict[str | int, Any]:
        """The values that exist before the first call, by name."""
        return dict(assembler.net.inputs.items())

    def _assemble(self, assembler: Assembler) -> dict[str, Value]:
        """Add the calls to a Net that has its inputs, and return the outputs."""
        results = self._given(assembler)

        def resolved(argument: Any) -> Any:
            if type(argument) in (list, tuple):
                return type(argument)(map(resolved, argument))
            if not isinstance(argument, Symbol):
                return argument
            found, index = results[argument._source], argument._result
            count = len(found) if isinstance(found, list) else None
            if (index is None) != (count is None) or (count and index not in range(-count, count)):
                raise ArgumentError(f"call {argument._source} has {count or 'no list of'} results")
            return found if index is None else found[index]

        for position, (op, args, kwargs) in enumerate(self._calls):
            assembler.name = f"{op.__name__ if op else 'reshape'}_{position}"
            try:
                named = {name: resolved(each) for name, each in kwargs.items()}
                results[position] = (
                    assembler.call(op, *resolved(args), **named)
                    if op
                    else assembler.reshape(*resolved(args))
                )
            except RegistryError as error:
                raise located(error, assembler.name) from error
        return {name: resolved(each) for name, each in self._outputs.items()}
