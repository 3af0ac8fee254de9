"""Plan: a graph made ready for each set of input shapes that it meets."""

import copy
import os
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from registry.backends.interface import HOST, Executor, backend_for
from registry.backends.launcher import as_in_numpy
from registry.core import agreement, forks, meaning
from registry.core.dtypes import Array, Shape
from registry.core.errors import ArgumentError, DTypeError, SignatureError
from registry.core.keys import Place
from registry.graph import explaining, weight_file
from registry.graph.assembly import Assembler, NeedsValues
from registry.graph.executable import Executable, Step
from registry.graph.ir import Net, Value
from registry.graph.passes import apply_passes, chosen_passes
from registry.graph.source import Graph, InputType, Source, source_of
from registry.tensor import intake, transfer
from registry.tensor.asarray import asarray
from registry.tensor.device_site import site_for
from registry.tensor.layout import LaidOutArray
from registry.tensor.tensor import Tensor

#: Each holds an arena. The least recently used one goes first.
MAX_EXECUTABLES = 8


def _checked(name: str, given: Any, declared: InputType) -> Array:
    """An input as an array, if it has the declared dtype and shape."""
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


class ExecutableCache:
    """A Plan's private side: an Executable for each of the last few sets of input shapes."""

    def __init__(self, source: Source, place: Place, passes: list[str]) -> None:
        self.source, self.place, self.passes = source, place, passes
        self.device = backend_for(place).executor().device
        self.executables: OrderedDict[object, Executable] = OrderedDict()
        self.latest: Executable | None = None
        #: The inputs whose values, and not only shapes, choose the Executable.
        self.static: set[str] = set()
        self._packed: WeakValueDictionary[object, Array] = WeakValueDictionary()
        self._lock = forks.lock()

    def assembled(self, shapes: Mapping[str, Shape], arrays: Mapping[str, Array]) -> Net:
        """The graph for these shapes, before any pass."""
        net = Net(*self.device)
        kinds = self.source.inputs
        net.inputs = {name: Value(name, shape, kinds[name].dtype) for name, shape in shapes.items()}
        assembler = Assembler(net, arrays)
        net.outputs = self.source.assemble(assembler)
        self.static |= assembler.static
        return net

    def prepare(
        self,
        shapes: Mapping[str, Shape],
        arrays: Mapping[str, Array],
        executor: Executor | None = None,
    ) -> Executable:
        """Find or make the Executable for these inputs, which `executor` is about to run."""

        def key() -> object:
            values = [transfer.to_host(arrays[name]).tobytes() for name in sorted(self.static)]
            return (*shapes.values(), *values)

        with self._lock:
            executable = self.executables.pop(key(), None)
            if executable is None:
                site_for(executor or self.device.executor()).check_lasting()
                net = self.assembled(shapes, arrays)
                stored = [value.constant for node in net for value in node.inputs]
                apply_passes(net, self.passes)
                weight_file.drop_pages(*stored)
                del stored
                is_only = not self.static and self.source.fixed_shapes() is not None
                executable = Executable(
                    net, None if is_only and not net.has_bands else self._packed
                )
            self.latest = self.executables[key()] = executable
            if len(self.executables) > MAX_EXECUTABLES:
                self.executables.popitem(last=False)
            return executable


class Plan:
    """What `registry.compile` returns. Threads may share it."""

    def __init__(self, graph: Graph, place: Place, passes: list[str], token: bytes) -> None:
        """`token` tells the plan from all others, and is the same in each process that loads it."""
        self._graph, self._token = graph, token
        self._cache = ExecutableCache(source_of(graph), place, passes)
        self._labelled = {
            f"a constant of call {call} ({key})": each
            for call, (_, args, kwargs) in enumerate(source_of(graph).calls)
            for key, each in (*enumerate(args), *kwargs.items())
            if meaning.axes_of(each)
        }
        agreement.check_labels(self._labelled, agreement.as_in_graph)

    def __reduce__(self) -> Any:
        """Pickle the graph, which is compiled again for the machine that loads it."""
        return _restored, (self._token, self._graph, self._cache.place, self._cache.passes)

    @property
    def steps(self) -> list[Step]:
        """The launches of the latest run, in order."""
        return [each.step for each in self._cache.latest.launches] if self._cache.latest else []

    def explain(self) -> str:
        """The steps, each fusion that was made or refused and why, and the memory."""
        if self._cache.latest is None:
            return "The steps depend on the inputs. Run the plan once, and ask again.\n"
        return explaining.text(self._cache.latest)

    def run(self, inputs: Mapping[str, Any], *, stream: Any = None) -> dict[str, Any]:
        """The outputs by name: new NumPy arrays, or Tensors if an input is one or is on a GPU.

        On a GPU, the stream is chosen as for an op.
        """
        declared, latest = self._cache.source.inputs, self._cache.latest
        if latest and not self._cache.static and type(inputs) is dict and latest.fits(inputs):
            return latest.run(
                inputs, True, None if stream is None else self._cache.device.executor(stream)
            )
        if not isinstance(inputs, Mapping):
            raise SignatureError(f"give the inputs as a dict with the keys {list(declared)}")
        if inputs.keys() != declared.keys():
            raise ArgumentError(
                f"the inputs are {list(inputs)}, but the graph takes {list(declared)}"
            )
        arrays = {name: _checked(name, inputs[name], kind) for name, kind in declared.items()}
        agreement.check_labels({**inputs, **self._labelled}, agreement.as_in_graph)
        devices = {intake.device_of(each) for each in arrays.values()} - {HOST}
        if devices - {self._cache.device}:
            raise ArgumentError(f"an input is on {devices.pop()}, where this plan does not run")
        wraps = bool(devices) or any(isinstance(each, Tensor) for each in inputs.values())
        executor = intake.executor_for(
            self._cache.device, inputs.values() if devices else (), stream
        )
        executable = self._cache.prepare(
            {name: each.shape for name, each in arrays.items()}, arrays, executor
        )
        results = executable.run(arrays, not devices, executor)
        if not wraps:
            return results
        return {name: Tensor(LaidOutArray(each)) for name, each in results.items()}


#: The way from a plan to all that users do not see of it.
cache_of: Callable[[Plan], ExecutableCache] = attrgetter("_cache")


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
    if not source_of(graph).outputs:
        raise ArgumentError("the graph has no outputs")
    plan = Plan(copy.copy(graph), Place(place), chosen_passes(passes), os.urandom(16))
    if (shapes := source_of(graph).fixed_shapes()) is not None:
        with suppress(NeedsValues):
            cache_of(plan).prepare(shapes, {})
    return plan


#: A worker gets the same plan with each task, and should compile it once.
_unpickled: WeakValueDictionary[bytes, Plan] = WeakValueDictionary()
_last_unpickled: deque[Plan] = deque(maxlen=1)


def _restored(token: bytes, graph: Graph, place: Place, passes: list[str]) -> Plan:
    plan = _unpickled[token] = _unpickled.get(token) or Plan(graph, place, passes, token)
    _last_unpickled.append(plan)
    return plan
