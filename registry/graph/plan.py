"""Plan: a graph made ready for each set of input shapes that it meets."""

import copy
import os
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from registry.backends.interface import HOST, backend_for
from registry.backends.launcher import as_in_numpy
from registry.core import agreement, forks, meaning
from registry.core.dtypes import Array, Shape
from registry.core.errors import ArgumentError, DTypeError, SignatureError
from registry.core.keys import Place
from registry.graph import explaining, shelf
from registry.graph import passes as all_passes
from registry.graph.assembly import Assembler, NeedsValues
from registry.graph.ir import Net, Value
from registry.graph.program import Program, Step
from registry.graph.source import Declared, Graph
from registry.tensor import intake, transfer
from registry.tensor.asarray import asarray
from registry.tensor.tensor import Tensor

#: Each holds an arena. The least recently used one goes first.
MAX_PROGRAMS = 8


def _checked(name: str, given: Any, declared: Declared) -> Array:
    label = f"input {name!r}"
    if isinstance(given, list | tuple | int | float):  # it has no dtype of its own
        given = intake.as_any_array(given, label)
        if np.can_cast(given.dtype, declared.dtype, "same_kind") or not given.size:
            given = as_in_numpy(np.array, given.tolist(), declared.dtype)
    array = intake.as_any_array(
        asarray(given, layout="plain") if isinstance(given, Tensor) else given, label
    )
    if array.dtype.name != declared.dtype.name:
        raise DTypeError(
            f"{label} has dtype {array.dtype.name}, but the graph takes {declared.dtype}"
        )
    sizes = array.shape if declared.shape is None else declared.shape
    if len(sizes) != array.ndim or any(
        a not in (None, b) for a, b in zip(sizes, array.shape, strict=True)
    ):
        raise ArgumentError(f"{label} has shape {array.shape}, but the graph takes {sizes}")
    return array


def _fixed_shapes(graph: Graph) -> dict[str, Shape] | None:
    shapes: dict[str, Any] = {name: each.shape for name, each in graph._inputs.items()}
    fixed = all(each is not None and None not in each for each in shapes.values())
    return shapes if fixed else None


class Plan:
    """What `registry.compile` returns. Threads may share it."""

    def __init__(self, graph: Graph, place: Place, passes: list[str]) -> None:
        self._graph, self._place, self._passes = graph, place, passes
        self._programs: OrderedDict[object, Program] = OrderedDict()
        self._packed: WeakValueDictionary[object, Array] = WeakValueDictionary()
        self._static: set[str] = set()
        self._lock = forks.lock()
        self._latest: Program | None = None
        self._device = backend_for(place).executor().device
        self._token = os.urandom(16)
        self._labelled = {
            f"a constant of call {call} ({key})": each
            for call, (_, args, kwargs) in enumerate(graph._calls)
            for key, each in (*enumerate(args), *kwargs.items())
            if meaning.axes_of(each)
        }
        agreement.check_labels(self._labelled, agreement.as_in_graph)

    def __reduce__(self) -> Any:
        """The graph travels, and is compiled for the machine that loads it."""
        return _restored, (self._token, self._graph, self._place, self._passes)

    @property
    def steps(self) -> list[Step]:
        """The launches of the latest run, in order."""
        return list(self._latest.steps) if self._latest else []

    def explain(self) -> str:
        """The steps, each fusion that was made or refused and why, and the memory."""
        if self._latest is None:
            return "The steps depend on the inputs. Run the plan once, and ask again.\n"
        return explaining.text(self._latest)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name: new NumPy arrays, or Tensors if an input is one or is on a GPU."""
        declared, latest = self._graph._inputs, self._latest
        if latest and not self._static and type(inputs) is dict and latest.fits(inputs):
            return latest.run(inputs, on_host=True)
        if not isinstance(inputs, Mapping):
            raise SignatureError(f"give the inputs as a dict with the keys {list(declared)}")
        if inputs.keys() != declared.keys():
            raise ArgumentError(
                f"the inputs are {list(inputs)}, but the graph takes {list(declared)}"
            )
        arrays = {name: _checked(name, inputs[name], kind) for name, kind in declared.items()}
        agreement.check_labels({**inputs, **self._labelled}, agreement.as_in_graph)
        devices = {intake.device_of(each) for each in arrays.values()} - {HOST}
        if devices - {self._device}:
            raise ArgumentError(f"an input is on {devices.pop()}, where this plan does not run")
        wraps = bool(devices) or any(isinstance(each, Tensor) for each in inputs.values())
        program = self._prepare({name: each.shape for name, each in arrays.items()}, arrays)
        results = program.run(arrays, on_host=not devices)
        return {name: Tensor._of(each) for name, each in results.items()} if wraps else results

    def _assembled(self, shapes: Mapping[str, Shape], arrays: Mapping[str, Array]) -> Net:
        net = Net(*self._device)
        kinds = self._graph._inputs
        net.inputs = {name: Value(name, shape, kinds[name].dtype) for name, shape in shapes.items()}
        assembler = Assembler(net, arrays)
        net.outputs = self._graph._assemble(assembler)
        self._static |= assembler.static
        return net

    def _prepare(self, shapes: Mapping[str, Shape], arrays: Mapping[str, Array]) -> Program:
        def key() -> object:
            values = [transfer.to_host(arrays[name]).tobytes() for name in sorted(self._static)]
            return (*shapes.values(), *values)

        with self._lock:
            program = self._programs.pop(key(), None)
            if program is None:
                net = self._assembled(shapes, arrays)
                stored = [value.constant for node in net for value in node.inputs]
                all_passes.apply(net, self._passes)
                shelf.release(*stored)
                del stored
                is_only = not self._static and _fixed_shapes(self._graph) is not None
                program = Program(net, None if is_only and not net.has_bands else self._packed)
            self._latest = self._programs[key()] = program
            if len(self._programs) > MAX_PROGRAMS:
                self._programs.popitem(last=False)
            return program


def compile(
    graph: Graph, place: Place | str = Place.cpu, passes: Iterable[str] | None = None
) -> Plan:
    """Optimize a graph, and bind it to a place. `passes` names those to run; None is all of them.

    A graph with fixed shapes is made ready now, and any other at its first run with each shape.
    """
    if not isinstance(graph, Graph):
        raise SignatureError(
            f"compile takes a Graph, not {type(graph).__name__}; see registry.onnx.load"
        )
    if not graph._outputs:
        raise ArgumentError("the graph has no outputs")
    frozen = copy.copy(graph)
    frozen.__dict__ = {name: copy.copy(each) for name, each in vars(graph).items()}
    plan = Plan(frozen, Place(place), all_passes.chosen(passes))
    if (shapes := _fixed_shapes(graph)) is not None:
        try:
            plan._prepare(shapes, {})
        except NeedsValues:
            return plan
    return plan


#: A worker gets the same plan with each task, and should compile it once.
_unpickled: WeakValueDictionary[bytes, Plan] = WeakValueDictionary()
_last_unpickled: deque[Plan] = deque(maxlen=1)


def _restored(token: bytes, graph: Graph, place: Place, passes: list[str]) -> Plan:
    plan = _unpickled[token] = _unpickled.get(token) or Plan(graph, place, passes)
    plan._token = token
    _last_unpickled.append(plan)
    return plan
