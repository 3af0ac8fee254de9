"""A graph's launches for one set of input shapes, in one arena, and the copies around them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from registry.backends.interface import HOST, Executor
from registry.backends.launcher import as_in_numpy
from registry.backends.native import native
from registry.core.cached import cached_property
from registry.core.dtypes import Array
from registry.dispatch.traits import Role
from registry.graph.executable import Call, Choice, Executable, Part, Registers, Route
from registry.graph.ir import REORDER, STACK, Net, OpNode
from registry.graph.weights import graph_site
from registry.tensor import transfer
from registry.tensor.site import Site

#: A Workspace keeps the launches of so many shapes. The least recently used go first.
MAX_BINDINGS = 8


@dataclass(frozen=True)
class Step:
    """One launch. `op` is an op's name, or "copy" or "reorder"; `name` is the graph's own."""

    op: str
    symbol: str
    name: str


class Launch(NamedTuple):
    """A Step, with the node that it comes from and the function that runs it alone."""

    step: Step
    node: OpNode
    run: Callable[[], object]


class Binding:
    """A graph that is ready to run on one set of input shapes."""

    def __init__(
        self, executable: Executable, registers: Registers, choices: list[Choice], arena: Array
    ) -> None:
        self.executable, self.registers, self.choices = executable, registers, choices
        self.executor, self._arena = executable.executor, arena
        #: For the graph's values. The temporaries of a node come after those.
        self.arena_bytes: int = registers[executable.arena_bytes]
        self._templates = [choice and choice[1] for choice in choices]
        #: The steps of each call that has no template, by the image that they are for.
        self._planned: dict[tuple[Call, int], list[Callable[[], object]]] = {}
        site, route = graph_site(self.executor), executable.route(choices)
        site.packed = executable.packed
        for constant in self._constants(route) if site.device else ():
            site.use(constant, "a constant")
        self._by_image: list[Callable[[], object]] = []
        self._add(site, route.looped)
        looped = site.steps
        for image in self._images():  # only their last copies differ
            site.steps = list(looped)
            for call in executable.stacks:
                choice, shift = choices[call.group], self._shift(call, image)
                leg = tuple(executable.parts(call, choice[0], shift)) if choice else call
                self._add(site, [leg], image)
            self._by_image.append(site.replay())
        site.steps = []
        self._add(site, route.rest)
        self._replay = site.replay()
        self._inputs, self._outputs = (
            {name: executable.array_at(at, registers, arena) for name, at in each.items()}
            for each in (executable.inputs, executable.outputs)
        )

    def _constants(self, route: Route) -> Iterator[Array]:
        yield from route.constants
        yield from (self.registers[k] for k in self.executable.tables)
        for template, registers in filter(None, self.choices):
            yield from (registers[k] for k in template.tables)

    def _images(self) -> range:
        return range(self.registers[self.executable.images] if self.executable.stacks else 0)

    def _shift(self, call: Call, image: int) -> int:
        """How far a call's result is from that of the first image."""
        return image and image * int(self.registers[call.arrays[-1].strides[0]])

    def _filled(self, parts: tuple[Part, ...]) -> Any:
        """One native plan for some launches, with this Binding's sizes and addresses filled in."""
        module = native()
        return module.filled(parts, module.address(self._arena), self.registers, self._templates)

    def _add(self, site: Site, legs: Sequence[tuple[Part, ...] | Call], image: int = 0) -> None:
        """Add a Route's launches to a site. A Call that has no template is planned now."""
        for leg in legs:
            if isinstance(leg, Call):
                first, shift = len(site.steps), self._shift(leg, image)
                self.executable.plan(site, leg, self.registers, self._arena, shift)
                self._planned[leg, image] = site.steps[first:]
            elif leg:
                site.steps.append(self._filled(leg))

    @cached_property
    def net(self) -> Net:
        """The graph after its passes, with these sizes."""
        return self.executable.net.copy(lambda number: self.registers[number.register])

    @cached_property
    def launches(self) -> list[Launch]:
        """The launches in order, for people to read. A copy that an op makes is named "copy"."""
        executable, launches = self.executable, []
        nodes = dict(zip(executable.net, self.net, strict=True))
        order = [
            (call, image * (call.node.op is STACK))
            for image in self._images()
            for call in (*executable.looped, *executable.stacks)
        ]
        for call, image in (*order, *((each, 0) for each in executable.rest)):
            node, choice = nodes[call.node], self.choices[call.group]
            parts = executable.parts(call, choice[0], self._shift(call, image)) if choice else []
            only_permutes = node.op is REORDER or node.traits.role is Role.PERMUTE
            for run in self._planned.get((call, image)) or [self._filled((k,)) for k in parts]:
                symbol = getattr(run, "symbol", "")
                is_copy = not symbol or (symbol.startswith("kr_transpose__") and not only_permutes)
                step = Step("copy" if is_copy else node.op.name, symbol, node.name)
                launches.append(Launch(step, node, run))
        return launches

    def take(self, inputs: Mapping[str, Array], executor: Executor) -> None:
        """Copy into the arena the inputs that are read whole."""
        by_image = self.executable.net.by_image
        executor.claim(self._arena, writes=True)
        for name, array in inputs.items():
            if name not in by_image:
                transfer.assign(self._inputs[name], array, executor)

    def take_image(self, inputs: Mapping[str, Array], image: int) -> None:
        """Copy into the arena one image of each input that is read image by image."""
        for name in self.executable.net.by_image:
            np.copyto(self._inputs[name], inputs[name][image : image + 1])

    def run(
        self, inputs: Mapping[str, Array], on_host: bool, executor: Executor
    ) -> dict[str, Array]:
        """Copy the inputs in, replay the launches, and return copies of the outputs."""
        self.take(inputs, executor)
        for image, replay in enumerate(self._by_image):
            self.take_image(inputs, image)
            replay()
        executor.run(self._replay)
        return {name: _copy_out(each, on_host, executor) for name, each in self._outputs.items()}


def _copy_out(array: Array, on_host: bool, executor: Executor) -> Array:
    if executor.device is HOST:
        return as_in_numpy(array.copy)  # type: ignore[no-any-return]
    return transfer.to_host(array) if on_host else transfer.copied(array, executor)


class Workspace:
    """What one run has to itself: an arena, which only grows, and the latest shapes' Bindings."""

    def __init__(self) -> None:
        self.bindings: OrderedDict[object, Binding] = OrderedDict()
        self._arena: Array | None = None

    def bind(self, key: object, executable: Executable, registers: Registers) -> Binding:
        """Make and keep the Binding for an Executable's registers, in an arena that fits it."""
        choices = executable.choices(registers)
        size = executable.bytes_needed(registers, choices)
        if self._arena is None or self._arena.size < size:
            self._grow(executable.executor, size)
        assert self._arena is not None
        binding = self.bindings[key] = Binding(executable, registers, choices, self._arena)
        if len(self.bindings) > MAX_BINDINGS:
            self.bindings.popitem(last=False)
        return binding

    def _grow(self, executor: Executor, size: int) -> None:
        arena = as_in_numpy(executor.arena, size, self._arena is not None)
        # A stream that is being captured cannot bind, so a device keeps the shapes that it has met.
        kept = self.bindings.items() if executor.device is not HOST else ()
        self.bindings = OrderedDict(
            (key, Binding(own.executable, own.registers, own.choices, arena)) for key, own in kept
        )
        self._arena = arena
