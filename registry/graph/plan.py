"""Plan: a graph made ready for each set of input shapes that it meets."""

import copy
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from registry.backends.interface import HOST, Executor, backend_for
from registry.backends.launcher import as_in_numpy
from registry.core import agreement, forks, meaning
from registry.core.dtypes import Array, Shape
from registry.core.errors import ArgumentError, DTypeError, SignatureError
from registry.core.keys import Place, Precision
from registry.core.tape import CannotTape
from registry.graph import explaining
from registry.graph.assembly import NeedsValues
from registry.graph.binding import Binding, Step, Workspace
from registry.graph.executable import Executable, Registers
from registry.graph.outline import Outline, contents
from registry.graph.passes import chosen_passes
from registry.graph.source import Graph, InputType, Source, source_of
from registry.graph.templates import Templates
from registry.graph.weights import Weights
from registry.tensor import intake
from registry.tensor.asarray import asarray
from registry.tensor.device_site import site_for
from registry.tensor.layout import LaidOutArray
from registry.tensor.tensor import Tensor

#: A graph that branches on its sizes, or on inputs' values, has an Outline for each way. The least
#: recently used one goes first.
MAX_OUTLINES = 8
#: A graph that could not be planned on a tape this often is planned with ints from then on.
_MOST_FAILURES = 3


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
    _check_shape(name, array.shape, declared)
    return array


def _check_shape(name: str, shape: Shape, declared: InputType) -> None:
    sizes = shape if declared.shape is None else declared.shape
    if len(sizes) != len(shape) or any(
        a not in (None, b) for a, b in zip(sizes, shape, strict=True)
    ):
        raise ArgumentError(f"input {name!r} has shape {shape}, but the graph takes {sizes}")


def _plain_shapes(inputs: Any, declared: Mapping[str, InputType]) -> tuple[Shape, ...] | None:
    """The inputs' shapes, if they are NumPy arrays of the declared names and dtypes."""
    if type(inputs) is not dict or len(inputs) != len(declared):
        return None
    shapes = []
    for name, kind in declared.items():
        given = inputs.get(name)
        if type(given) is not np.ndarray or given.dtype != kind.dtype:
            return None
        shapes.append(given.shape)
    return tuple(shapes)


def _likely(declared: InputType, batch: int) -> Shape:
    """A shape to plan for before any run. It can be halved five times, or has unusual lengths."""
    if declared.shape is None:
        raise NeedsValues("the rank of an input is not known yet")
    rank = len(declared.shape)
    likely = [batch, *[37 if rank < 4 else 64] * (rank - 2), 37 if rank < 4 else 160]
    return tuple(likely[k] if size is None else size for k, size in enumerate(declared.shape))


class PlanCache:
    """A Plan's private side: what it has planned, and the workspaces that no run is using."""

    def __init__(
        self, source: Source, place: Place, passes: list[str], precision: Precision
    ) -> None:
        self.source, self.place, self.passes, self.precision = source, place, passes, precision
        self.device = backend_for(place).executor().device
        self.executor = self.device.executor()
        self.outlines: deque[Outline] = deque(maxlen=MAX_OUTLINES)
        self.idle: list[Workspace] = []
        self.latest: Binding | None = None
        #: The inputs whose values, and not only shapes, choose the Binding.
        self.static: list[str] = []
        self._weights = Weights()
        self._new_outline = partial(Outline, source, self.device, passes, precision, self._weights)
        self._templates: WeakValueDictionary[object, Templates] = WeakValueDictionary()
        self._failures, self._has_guessed = 0, False
        self._lock = forks.lock()

    def workspace(self) -> Workspace:
        """Take a Workspace, which is the caller's until it is put back in `idle`."""
        try:
            return self.idle.pop()
        except IndexError:
            return Workspace()

    def binding(
        self,
        workspace: Workspace,
        shapes: Mapping[str, Shape],
        arrays: Mapping[str, Array],
        executor: Executor,
    ) -> Binding:
        """Find or make the Binding for these inputs, which `executor` is about to run."""

        def key() -> object:
            return *shapes.values(), *[(name, contents(arrays[name])) for name in self.static]

        if binding := workspace.bindings.get(known := key()):
            workspace.bindings.move_to_end(known)
        else:
            site_for(executor).check_lasting()
            with self._lock:
                executable, registers = self._executable(shapes, arrays)
                binding = workspace.bind(key(), executable, registers)
                if self._has_guessed:
                    self._forget_guess(binding)
        self.latest = binding
        return binding

    def guess(self) -> None:
        """Plan for likely sizes, which does nearly all that a first run would have to.

        It is no matter if the graph does not take these sizes: that run will then do it.
        """
        for batch in 2, 1:  # many planners treat an axis of 1 apart
            with suppress(Exception):
                self._plan_for({k: _likely(each, batch) for k, each in self.source.inputs.items()})

    def _plan_for(self, shapes: Mapping[str, Shape]) -> None:
        site_for(self.executor).check_lasting()
        outline = self.outlines[0] if self.outlines else self._new_outline(shapes, {}, True)
        if outline.is_general and (found := outline.executable_for(shapes, {}, self._templates)):
            executable, registers = found
            executable.route(executable.choices(registers))
            self.outlines, self._has_guessed = deque([outline], MAX_OUTLINES), True

    def _forget_guess(self, first: Binding) -> None:
        """Free the weights that were packed for the guessed sizes, and that these do not use."""
        self._has_guessed = False
        self.outlines = deque([self.outlines[0]], MAX_OUTLINES)
        self.outlines[0].keep_only(first.executable)
        self._weights.keep_only(set(first.executable.keep_only(first.choices)))

    def _executable(
        self, shapes: Mapping[str, Shape], arrays: Mapping[str, Array]
    ) -> tuple[Executable, Registers]:
        """Find or make an Executable for these inputs, with its registers for them."""
        for outline in self.outlines:
            if found := self._tried(outline, shapes, arrays):
                self.outlines.remove(outline)
                break
        else:
            new = self._new_outline
            found = None
            if self._failures < _MOST_FAILURES and self.source.fixed_shapes() is None:
                with suppress(Exception):  # planning with ints gets past it, or else explains it
                    found = self._tried(outline := new(shapes, arrays, True), shapes, arrays)
            if not found:
                outline = new(shapes, arrays, False)
                found = outline.executable_for(shapes, arrays, self._templates)
                self._failures += 1
            self.static = sorted({*self.static, *outline.static})
        self.outlines.appendleft(outline)
        assert found
        return found

    def _tried(
        self, outline: Outline, shapes: Mapping[str, Shape], arrays: Mapping[str, Array]
    ) -> tuple[Executable, Registers] | None:
        try:
            return outline.executable_for(shapes, arrays, self._templates)
        except CannotTape:
            return None


class Plan:
    """What `registry.compile` returns. Threads may share it."""

    def __init__(
        self, graph: Graph, place: Place, passes: list[str], token: bytes, precision: Precision
    ) -> None:
        """Wrap a graph. `token` identifies the plan, in every process that unpickles it."""
        self._graph, self._token = graph, token
        self._cache = PlanCache(source_of(graph), place, passes, precision)
        self._labelled = {
            f"a constant of call {call} ({key})": each
            for call, (_, args, kwargs) in enumerate(source_of(graph).calls)
            for key, each in (*enumerate(args), *kwargs.items())
            if meaning.axes_of(each)
        }
        agreement.check_labels(self._labelled, agreement.as_in_graph)

    def __reduce__(self) -> Any:
        """Pickle the graph, which is compiled again for the machine that loads it."""
        cache = self._cache
        return _restored, (
            self._token,
            self._graph,
            cache.place,
            cache.passes,
            cache.precision.value,
        )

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
        cache = self._cache
        workspace = cache.workspace()
        try:
            key = None if cache.static else _plain_shapes(inputs, cache.source.inputs)
            if key is None:
                return self._run_checked(workspace, inputs, stream)
            executor = cache.executor if stream is None else cache.device.executor(stream)
            if binding := workspace.bindings.get(key):
                workspace.bindings.move_to_end(key)
                cache.latest = binding
            else:
                shapes = dict(zip(cache.source.inputs, key, strict=True))
                for name, shape in shapes.items():
                    _check_shape(name, shape, cache.source.inputs[name])
                binding = cache.binding(workspace, shapes, inputs, executor)
            return binding.run(inputs, True, executor)
        finally:
            cache.idle.append(workspace)

    def _run_checked(self, workspace: Workspace, inputs: Any, stream: Any) -> dict[str, Any]:
        declared = self._cache.source.inputs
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
        shapes = {name: each.shape for name, each in arrays.items()}
        binding = self._cache.binding(workspace, shapes, arrays, executor)
        results = binding.run(arrays, not devices, executor)
        if not wraps:
            return results
        return {name: Tensor(LaidOutArray(each)) for name, each in results.items()}


#: The way from a plan to all that users do not see of it.
cache_of: Callable[[Plan], PlanCache] = attrgetter("_cache")


def compile(
    graph: Graph,
    place: Place | str = Place.cpu,
    passes: Iterable[str] | None = None,
    *,
    precision: str = "exact",
) -> Plan:
    """Optimize a graph, and bind it to a place. `passes` names those to run; None is all of them.

    The weights are packed and the kernels compiled now, unless that needs a first run's inputs.
    With `precision="bfloat16"`, a CPU that can rounds the factors of float32 layers to that type.
    """
    if not isinstance(graph, Graph):
        raise SignatureError(
            f"compile takes a Graph, not {type(graph).__name__}; see registry.onnx.load"
        )
    if not source_of(graph).outputs:
        raise ArgumentError("the graph has no outputs")
    plan = Plan(
        copy.copy(graph), Place(place), chosen_passes(passes), os.urandom(16), Precision(precision)
    )
    cache = cache_of(plan)
    if (shapes := source_of(graph).fixed_shapes()) is None:
        cache.guess()
    else:
        with suppress(NeedsValues):
            cache.binding(workspace := Workspace(), shapes, {}, cache.executor)
            cache.idle.append(workspace)
    return plan


#: A worker gets the same plan with each task, and should compile it once.
_unpickled: WeakValueDictionary[bytes, Plan] = WeakValueDictionary()
_last_unpickled: deque[Plan] = deque(maxlen=1)


def _restored(
    token: bytes, graph: Graph, place: Place, passes: list[str], precision: str = "exact"
) -> Plan:
    plan = _unpickled.get(token) or Plan(graph, place, passes, token, Precision(precision))
    _unpickled[token] = plan
    _last_unpickled.append(plan)
    return plan
