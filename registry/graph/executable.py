"""A Net bound to one arena: its launches, and the copies in and out around them."""

import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from registry.backends.interface import HOST, Device, Executor
from registry.backends.launcher import as_in_numpy
from registry.core import forks
from registry.core.dtypes import Array
from registry.core.errors import RegistryError
from registry.core.keys import Layout
from registry.dispatch.op import dispatcher_of
from registry.dispatch.traits import Role
from registry.graph import weight_file
from registry.graph.assembly import phantom
from registry.graph.ir import REORDER, STACK, Movement, Net, OpNode, Value
from registry.graph.passes import buffer_reuse
from registry.graph.source import located
from registry.tensor import transfer
from registry.tensor.device_site import site_for
from registry.tensor.layout import BLOCKS, LaidOutArray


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


def _with_progress(nodes: list[OpNode]) -> Iterable[OpNode]:
    """Show a progress bar on a terminal, since binding may compile kernels for seconds."""
    if not (sys.stderr and sys.stderr.isatty()):
        return nodes
    from rich.console import Console
    from rich.progress import track

    return track(nodes, "Preparing the graph", console=Console(stderr=True), transient=True)


class Executable:
    """A graph that is ready to run on one set of input shapes."""

    def __init__(self, net: Net, packed: MutableMapping[object, Array] | None = None) -> None:
        """`packed` holds the weights of a plan's other executables. The Net loses its constants."""
        self.net, self.lock = net, forks.lock()
        self.executor = Device(net.place, net.device).executor()
        self._site = site_for(self.executor)
        self._site.plans, self._site.packed = True, packed
        self.arena_bytes = net.arena_bytes or buffer_reuse.place(net, reuse=False)
        self._arena = as_in_numpy(self.executor.aligned, (self.arena_bytes,), np.dtype("u1"))
        self._laid: dict[Value, LaidOutArray] = {}
        self.launches: list[Launch] = []
        last = {value: node for node in net for value in node.inputs if value.constant is not None}
        for value in net.outputs.values():
            last.pop(value, None)
        stacks = net.stacks
        self._by_image: list[Callable[[], object]] = []
        for node in _with_progress(list(net)):
            if node.op is STACK:
                if node is stacks[-1]:
                    self._repeat(stacks)
                continue
            try:
                as_in_numpy(self._emit, node)
            except RegistryError as error:
                raise located(error, repr(node)) from error
            for value in (each for each in node.inputs if last.get(each) is node):
                self._laid.pop(value, None)  # a launch holds what it still reads
                weight_file.drop_pages(value.constant)
                value.constant = phantom(value)
        self._replay = self._site.replay()
        self._inputs, self._outputs = (
            {name: self._find(value).array for name, value in each.items()}
            for each in (net.inputs, net.outputs)
        )
        self._shapes = {
            name: (net.images, *each.shape[1:]) if name in net.by_image else each.shape
            for name, each in self._inputs.items()
        }
        del self._laid, self._site

    def _find(self, value: Value) -> LaidOutArray:
        unknown, own = [], value  # views may nest deeper than Python's stack
        while own not in self._laid:
            unknown.append(own)
            if not own.parent:
                break
            own = own.parent
        for own in reversed(unknown):
            self._laid[own] = self._locate(own)
        return self._laid[value]

    def _locate(self, value: Value) -> LaidOutArray:
        if value.parent and value.view:
            return value.view(self._find(value.parent))
        if value.constant is not None:
            return self._constant(value, value.constant)
        shape, block = value.shape, BLOCKS.get(value.layout)
        if block:  # its padding holds leftovers, which no kernel takes for data
            shape = (shape[0], -(-shape[1] // block), *shape[2:], block)
        memory = self._arena[value.offset : value.offset + value.nbytes].view(value.dtype)
        return LaidOutArray(memory.reshape(shape), value.layout, value.shape[1] if block else 0)

    def _constant(self, value: Value, array: Array) -> LaidOutArray:
        if value.layout != Layout.plain:
            with self._site.now():
                return self._site.in_layout(LaidOutArray(array), value.layout, value.name)
        packs = all(
            (layer := each.traits.layer) and layer.packs_weight and each.args[layer.weight] is value
            for each in value.readers
        )
        dense = (
            array
            if packs and array.flags.c_contiguous
            else as_in_numpy(weight_file.in_memory, array)
        )
        placed = self._site.constant(dense).view()
        placed.flags.writeable = False
        return LaidOutArray(placed)

    def _emit(self, node: OpNode) -> None:
        site, first = self._site, len(self._site.steps)
        outs = tuple(map(self._find, node.outputs))
        if not any(each.array.size for each in outs) or node.traits.is_view:
            return
        if isinstance(node.op, Movement):
            site.move(outs[0], self._find(node.args["x"]))
        else:
            site.op = node.op.name
            dispatcher_of(node.op).runner(self.net.place).emit(
                site, *node.arguments(self._find), outs
            )
            site.settle()
        self._record(node, first)

    def _repeat(self, stacks: list[OpNode]) -> None:
        """Make a replay for each image of the launches so far. Only their last copies differ."""
        site, calls, launches = self._site, self._site.steps, self.launches
        self.launches = []
        for image in range(self.net.images):
            site.steps = list(calls)
            self.launches += launches
            for node in stacks:
                first, to = len(site.steps), self._find(node.outputs[0])
                site.move(to.part(0, slice(image, image + 1)), self._find(node.args["x"]))
                self._record(node, first)
            self._by_image.append(site.replay())
        site.steps = []

    def _record(self, node: OpNode, first: int) -> None:
        """List the node's launches. The copies that an op makes on its way are named as such."""
        only_permutes = node.op is REORDER or node.traits.role is Role.PERMUTE
        for call in self._site.steps[first:]:
            symbol = getattr(call, "symbol", "")
            is_copy = not symbol or (symbol.startswith("kr_transpose__") and not only_permutes)
            step = Step("copy" if is_copy else node.op.name, symbol, node.name)
            self.launches.append(Launch(step, node, call))

    def fits(self, inputs: dict[str, object]) -> bool:
        """Whether these are NumPy arrays that need no more checking."""
        if inputs.keys() != self._inputs.keys():
            return False
        for name, own in self._inputs.items():
            given = inputs[name]
            if (
                type(given) is not np.ndarray
                or given.shape != self._shapes[name]
                or given.dtype != own.dtype
            ):
                return False
        return True

    def run(
        self, inputs: Mapping[str, Array], on_host: bool, executor: Executor | None = None
    ) -> dict[str, Array]:
        """Copy the inputs in, replay the launches, and return copies of the outputs."""
        by_image, executor = self.net.by_image, executor or self.executor
        with self.lock:
            executor.claim(self._arena, writes=True)
            for name, array in inputs.items():
                if name not in by_image:
                    transfer.assign(self._inputs[name], array, executor)
            for image, replay in enumerate(self._by_image):
                for name in by_image:
                    np.copyto(self._inputs[name], inputs[name][image : image + 1])
                replay()
            executor.run(self._replay)
            return {
                name: _copy_out(each, on_host, executor) for name, each in self._outputs.items()
            }


def _copy_out(array: Array, on_host: bool, executor: Executor) -> Array:
    if executor.device is HOST:
        return as_in_numpy(array.copy)  # type: ignore[no-any-return]
    return transfer.to_host(array) if on_host else transfer.copied(array, executor)
