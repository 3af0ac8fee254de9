"""Graph: a network as its author describes it, before its shapes are all known."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from registry.backends.interface import HOST
from registry.core import meaning
from registry.core.dtypes import AnyDType, NumPyType, Shape, as_dtype, numpy_type
from registry.core.errors import ArgumentError, RegistryError, SignatureError
from registry.dispatch import table
from registry.dispatch.op import Op, definition_of, dispatcher_of, traits_of
from registry.graph.assembly import Assembler
from registry.graph.ir import Value
from registry.tensor import intake


class InputType(NamedTuple):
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


_parts_of = attrgetter("_graph", "_source", "_result")


def located(error: RegistryError, where: str) -> RegistryError:
    """The error on one line, after the place in a graph where it arose."""
    return type(error)(f"{where}: {' '.join(str(error).split())}")


class Source:
    """A Graph's private side: the inputs, calls and outputs that it has recorded."""

    #: Its attributes. Pickles have them as the graph's own, each after an underscore.
    stored: tuple[str, ...] = ("inputs", "calls", "outputs")

    def __init__(self) -> None:
        self.inputs: dict[str, InputType] = {}
        #: Each has an op, or None for a reshape, and its arguments.
        self.calls: list[tuple[Op | None, tuple[Any, ...], dict[str, Any]]] = []
        self.outputs: dict[str, Symbol] = {}

    def fixed_shapes(self) -> dict[str, Shape] | None:
        """Each input's shape, or None if a run may choose any size."""
        shapes: dict[str, Any] = {name: each.shape for name, each in self.inputs.items()}
        fixed = all(each is not None and None not in each for each in shapes.values())
        return shapes if fixed else None

    def given(self, assembler: Assembler) -> dict[str | int, Any]:
        """The values that exist before the first call, by name."""
        return dict(assembler.net.inputs.items())

    def assemble(self, assembler: Assembler) -> dict[str, Value]:
        """Add the calls to a Net that has its inputs, and return the outputs."""
        results = self.given(assembler)

        def resolved(argument: Any) -> Any:
            if type(argument) in (list, tuple):
                return type(argument)(map(resolved, argument))
            if not isinstance(argument, Symbol):
                return argument
            _, origin, index = _parts_of(argument)
            found = results[origin]
            count = len(found) if isinstance(found, list) else None
            if (index is None) != (count is None) or (count and index not in range(-count, count)):
                raise ArgumentError(f"call {origin} has {count or 'no list of'} results")
            return found if index is None else found[index]

        for position, (op, args, kwargs) in enumerate(self.calls):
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
        return {name: resolved(each) for name, each in self.outputs.items()}


class Graph:
    """Calls of ops, to be optimized and run as a whole by `registry.compile`."""

    _source_type: type[Source] = Source

    def __init__(self) -> None:
        self._source = Source()

    def __getstate__(self) -> dict[str, Any]:
        """The state for a pickle or a copy. Later additions to the graph leave it alone."""
        state = dict(vars(self))
        source = vars(state.pop("_source"))
        return state | {f"_{name}": copy.copy(each) for name, each in source.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        source = object.__new__(self._source_type)
        vars(source).update({name: state.pop(f"_{name}") for name in source.stored})
        vars(self).update(state, _source=source)

    def input(self, name: str, shape: Sequence[int | None], dtype: AnyDType = "float32") -> Symbol:
        """Add an input. A size of None may differ from run to run."""
        self._check_name(name, self._source.inputs, "input")
        sizes = tuple(shape)
        if not all(
            each is None or (isinstance(each, int | np.integer) and each >= 0) for each in sizes
        ):
            raise ArgumentError(f"the shape of {name!r} must hold sizes or None, not {shape}")
        sizes = tuple(None if each is None else int(each) for each in sizes)
        self._source.inputs[name] = InputType(sizes, numpy_type(as_dtype(dtype)))
        return Symbol(self, name)

    def call(self, op: Op | str, /, *args: Any, **kwargs: Any) -> Symbol:
        """Add an op, built-in or yours.

        Arrays are copied, as constants, and so are the outer values that a formula reads.
        """
        op = table.find(op)
        if traits_of(op).mutates:
            raise ArgumentError(
                f"{op.name} writes to its arguments, and a graph's values never change; "
                "call it in a formula that returns the new values"
            )
        names = [each.name for each in definition_of(op).parameters]

        def kept(name: str, argument: Any) -> Any:
            is_named = name in traits_of(op).ops and isinstance(argument, str)
            return table.find(argument) if is_named else argument

        args = (*map(kept, names, args), *args[len(names) :])
        return self._record(
            dispatcher_of(op).frozen(), args, {k: kept(k, each) for k, each in kwargs.items()}
        )

    def reshape(self, x: Symbol, shape: Sequence[int]) -> Symbol:
        """Add a view of x in another shape. One size may be -1."""
        return self._record(None, (x, tuple(shape)), {})

    def output(self, name: str, value: Symbol) -> None:
        """Have each run return this value, under this name."""
        self._check_name(name, self._source.outputs, "output")
        if not isinstance(value, Symbol):
            raise SignatureError(f"an output must come from this graph, not {type(value).__name__}")
        self._source.outputs[name] = self._kept(value)

    def _check_name(self, name: str, taken: dict[str, Any], what: str) -> None:
        if not isinstance(name, str) or name in taken:
            raise ArgumentError(
                f"an {what}'s name must be a string that is not taken, not {name!r}"
            )

    def _kept(self, argument: Any) -> Any:
        """An argument as the graph stores it: a copy, if the caller could still change it."""
        if type(argument) in (list, tuple):
            return type(argument)(map(self._kept, argument))
        if isinstance(argument, Symbol) and _parts_of(argument)[0] is not self:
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
            return array if intake.device_of(array) != HOST else array.copy()
        return argument

    def _record(self, op: Op | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
        self._source.calls.append(
            (op, self._kept(args), {k: self._kept(v) for k, v in kwargs.items()})
        )
        return Symbol(self, len(self._source.calls) - 1)


#: The way from a graph to all that users do not see of it.
source_of: Callable[[Graph], Source] = attrgetter("_source")
#: The name that stored pickles have for it.
Declared = InputType
