"""A Net after all its passes, which gives the launches for any sizes that its tape holds for.

Each node is a `Call`, and like nodes form a group that shares launch templates (templates.py). For
one set of sizes, each group has a `Choice` of template. A `Route` lists the launches of one set of
choices, and a Binding (binding.py) fills in their sizes and addresses.
"""

import sys
from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from registry.backends import ahead
from registry.backends.device_views import Region
from registry.backends.interface import Device
from registry.backends.launcher import as_in_numpy
from registry.backends.native import native
from registry.backends.playback import Playback
from registry.backends.symbolic_array import Memory, SymbolicArray
from registry.core.dtypes import Array, NumPyType
from registry.core.errors import RegistryError
from registry.core.tape import Tape, call_on_tape, simplest
from registry.dispatch.op import Op
from registry.graph.ir import STACK, Net, OpNode, Value
from registry.graph.passes import buffer_reuse
from registry.graph.source import located
from registry.graph.templates import ArrayType, Templates, key_of, prepared, signature_of
from registry.graph.weights import Weight
from registry.tensor.layout import BLOCKS, LaidOutArray
from registry.tensor.site import Site
from registry.tensor.taped_site import LaunchTemplate, address_of_table, table_on

Registers = list[Any]
#: One launch, as `native().filled` takes it.
Part = tuple[Any, bytes, bytes, int]
_MOST_ROUTES = 16


class Location(NamedTuple):
    """Where an array lies. Each of its numbers is the index of a register of the tape."""

    #: A constant, the register of a table that follows from the sizes, or None for the arena.
    home: Weight | int | None
    #: From the start of its home. For a table, it is the address.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: NumPyType


class Links(NamedTuple):
    """The addresses that one node's arrays give to a launch template's pointers."""

    template: LaunchTemplate
    #: For each pointer: 1 if it is into the arena, an address to add, and a register to add.
    pointers: list[tuple[int, int, int]]
    #: The constants that the launches read, and all those that were packed for them.
    constants: list[Array]
    packed: list[Weight]


@dataclass(eq=False)
class Call:
    """A node that launches something."""

    node: OpNode
    #: Its position in `Executable.groups`.
    group: int
    #: Its inputs, and then its outputs.
    arrays: list[Location]
    links: dict[int, Links] = field(default_factory=dict)  # by the template's identity


class _Group(NamedTuple):
    """The nodes that have one signature and the same sizes."""

    templates: Templates
    variables: tuple[int, ...]
    #: For each array of the first node: its Weight, if it is a constant.
    weights: list[Weight | None]


#: For a group and some sizes: its template and that one's registers, or None if it has none.
Choice = tuple[LaunchTemplate, Registers] | None


class Route(NamedTuple):
    """The launches for one choice of templates: runs of Parts, and the Calls that have none."""

    looped: list[tuple[Part, ...] | Call]
    rest: list[tuple[Part, ...] | Call]
    constants: list[Array]


def _with_progress(items: Sequence[Any]) -> Iterable[Any]:
    """Show a progress bar on a terminal, since planning may compile kernels for seconds."""
    if not (sys.stderr and sys.stderr.isatty()):
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, "Preparing the graph", console=Console(stderr=True), transient=True)


class Executable:
    """A graph whose every extent and offset is a register of a tape."""

    def __init__(
        self, net: Net, tape: Tape, known: MutableMapping[object, Templates], is_only: bool
    ) -> None:
        """Lay out a graph. `known` has the launch templates that the plan has recorded so far.

        If this `is_only` one that the plan will have, each constant is freed once it is packed.
        """
        self.net, self.executor = net, Device(net.place, net.device).executor()
        self._tape, self._is_only, self._is_new = tape, is_only, True
        self._laid: dict[Value, LaidOutArray] = {}
        self._homes: dict[Memory, Weight | int | None] = {}
        self.tables: list[int] = []
        self.groups: list[_Group] = []
        self.calls: list[Call] = []
        if net.arena_bytes is None:
            net.arena_bytes = buffer_reuse.place_apart(net)
        self.arena_bytes, self.images = map(tape.register_of, (net.arena_bytes, net.images))
        numbers: dict[object, int] = {}
        for node in net:
            if not node.traits.is_view and any(each.size for each in node.outputs):
                self._add(node, known, numbers)
        self.inputs, self.outputs = (
            {name: self._location(self._find(value)) for name, value in each.items()}
            for each in (net.inputs, net.outputs)
        )
        end = max((k for k, call in enumerate(self.calls, 1) if call.node.op is STACK), default=0)
        #: For each image come the `looped` calls and the `stacks`. The `rest` come once.
        self.looped = [call for call in self.calls[:end] if call.node.op is not STACK]
        self.stacks = [call for call in self.calls[:end] if call.node.op is STACK]
        self.rest = self.calls[end:]
        self._routes: dict[object, Route] = {}
        self.tape = Playback(tape)
        #: What planners that run on real arrays have packed.
        self.packed: dict[object, tuple[Array, Array]] = {}
        self._last_reader = {each.home: call for call in self.calls for each in call.arrays}
        for each in self.outputs.values():
            self._last_reader.pop(each.home, None)
        del self._laid, self._homes, self._tape

    def _add(
        self, node: OpNode, known: MutableMapping[object, Templates], numbers: dict[object, int]
    ) -> None:
        values = [*node.inputs, *node.outputs]
        laid = list(map(self._find, values))
        if node.op is STACK:
            laid[-1] = laid[-1].part(0, slice(1))
        types = [ArrayType.of(k, v.weight is not None) for k, v in zip(laid, values, strict=True)]
        signature, variables = signature_of(node, values, types, self.net.precision)
        arrays = list(map(self._location, laid))
        op = node.op if isinstance(node.op, Op) else None  # every Movement is a copy
        key = op, key_of(signature.arguments), native().threads()
        if (key, variables) not in numbers:
            numbers[key, variables] = len(self.groups)
            templates = known.setdefault(key, Templates(signature))
            self.groups.append(_Group(templates, variables, _weights_of(arrays)))
        self.calls.append(Call(node, numbers[key, variables], arrays))

    def _find(self, value: Value) -> LaidOutArray:
        """A value's place in memory, as a symbolic array."""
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
            return value.view(self._laid[value.parent])
        memory, offset = Memory(), value.offset
        self._homes[memory] = None
        if value.weight:
            self._homes[memory], offset = value.weight.in_layout(self.executor, value.layout), 0
        elif value.computed:
            make, numbers = value.computed
            table = call_on_tape(table_on, self.executor, make, *numbers)
            self._homes[memory], offset = self._tape.hold(table), address_of_table(table)
            self.tables.append(self._homes[memory])  # type: ignore[arg-type]
        shape, block = tuple(map(simplest, value.shape)), BLOCKS.get(value.layout)
        if block:  # its padding holds leftovers, which no kernel takes for data
            shape = (shape[0], -(-shape[1] // block), *shape[2:], block)
        array: Any = SymbolicArray(memory, offset, shape, value.dtype)
        return LaidOutArray(array, value.layout, value.shape[1] if block else 0)

    def _location(self, laid: LaidOutArray) -> Location:
        array: Any = laid.array
        shape, strides = (
            tuple(map(self._tape.register_of, k)) for k in (array.shape, array.strides)
        )
        offset = self._tape.register_of(array.offset)
        return Location(self._homes[array.memory], offset, shape, strides, array.dtype)

    def choices(self, registers: Registers) -> list[Choice]:
        """Find or record each group's template."""
        if self._is_new:
            self._warm_up(registers)
        return [self._choice(each, registers) for each in self.groups]

    def _choice(self, group: _Group, registers: Registers) -> Choice:
        sizes = [registers[k] for k in group.variables]
        return group.templates.find(sizes, self.executor, group.weights)

    def _warm_up(self, registers: Registers) -> None:
        """Pack the weights node by node, so that each original can be freed as soon as may be."""
        chosen: dict[int, Choice] = {}
        found = ahead.planned([partial(self._choice, each, registers) for each in self.groups])
        for call in _with_progress(self.calls):
            if call.group not in chosen:  # the groups are in the order of their first calls
                chosen[call.group] = next(found)
            if choice := chosen[call.group]:
                self.links(call, choice[0])
            for weight in filter(None, _weights_of(call.arrays)):
                if not choice:
                    weight.placed(self.executor)
                if self._is_only and self._last_reader.get(weight) is call:
                    weight.source = None
        self._is_new = False

    def bytes_needed(self, registers: Registers, choices: list[Choice]) -> int:
        """The size of an arena for the graph's values, and then for any one node's temporaries."""
        scratch = max((own[found.scratch_bytes] for found, own in filter(None, choices)), default=0)
        return int(registers[self.arena_bytes] + scratch)

    def links(self, call: Call, template: LaunchTemplate) -> Links:
        """Find or make a call's Links to a template. The first use packs the call's weights."""
        if known := call.links.get(id(template)):
            return known
        weights = [None, *_weights_of(call.arrays)]
        for wanted in template.preparations:
            weights.append(prepared(self.executor, weights, wanted))
        pointers, constants = [(1, 0, self.arena_bytes)], []
        for k, weight in enumerate(weights[1:], 1):
            own = call.arrays[k - 1] if k <= len(call.arrays) else None
            address = 0
            if weight and k in template.pointers:
                constants.append(weight.placed(self.executor))
                address = native().address(constants[-1])
            in_arena = own is not None and own.home is None
            pointers.append((int(in_arena), address, own.offset if own else -1))
        packed = list(filter(None, weights[len(call.arrays) + 1 :]))
        links = call.links[id(template)] = Links(template, pointers, constants, packed)
        return links

    def parts(self, call: Call, template: LaunchTemplate, shift: int = 0) -> list[Part]:
        """The launches of a call. Its last array is moved by `shift` bytes."""
        pointers = np.array(self.links(call, template).pointers, np.int64)
        pointers[len(call.arrays), 1] += shift
        return [(*each, pointers.tobytes(), call.group) for each in template.launches]

    def route(self, choices: list[Choice]) -> Route:
        """Find or make the Route for each group's choice of template."""
        key = tuple([id(choice and choice[0]) for choice in choices])
        if (route := self._routes.get(key)) is None:
            if len(self._routes) >= _MOST_ROUTES:
                del self._routes[next(iter(self._routes))]
            looped, rest = (self._legs(each, choices) for each in (self.looped, self.rest))
            chosen = [(call, choice[0]) for call in self.calls if (choice := choices[call.group])]
            constants = [array for each in chosen for array in self.links(*each).constants]
            route = self._routes[key] = Route(looped, rest, constants)
        return route

    def _legs(self, calls: list[Call], choices: list[Choice]) -> list[tuple[Part, ...] | Call]:
        legs: list[tuple[Part, ...] | Call] = []
        for has_none, run in groupby(calls, lambda call: choices[call.group] is None):
            if has_none:
                legs += run
            elif parts := [k for call in run for k in self.parts(call, choices[call.group][0])]:  # type: ignore[index]
                legs.append(tuple(parts))
        return legs

    def keep_only(self, choices: Sequence[Choice]) -> list[Weight]:
        """Forget the links to any other templates, and return what is packed for these."""
        self._routes.clear()
        kept = []
        for call in self.calls:
            choice = choices[call.group]
            links = choice and self.links(call, choice[0])
            call.links = {id(links.template): links} if links else {}
            kept += links.packed if links else []
        return kept

    def array_at(self, location: Location, registers: Registers, arena: Array) -> Array:
        """The real array at a Location, for these registers and this arena."""
        home, offset, shape, strides, dtype = location
        offset = registers[offset]
        if type(home) is int:
            whole = registers[home]
            offset -= native().address(whole)
        else:
            whole = arena if home is None else home.placed(self.executor)  # type: ignore[union-attr]
        sizes, steps = (tuple([registers[k] for k in each]) for each in (shape, strides))
        return Region(offset, sizes, steps, dtype).of(whole)

    def plan(self, site: Site, call: Call, registers: Registers, arena: Array, shift: int) -> None:
        """Plan a call that has no template, on real arrays. The last moves by `shift` bytes."""

        def array_at(k: int, own: ArrayType) -> Array:
            array = self.array_at(call.arrays[k], registers, arena)
            if shift and k == len(call.arrays) - 1:
                return Region(shift, array.shape, array.strides, array.dtype).of(array)
            array.flags.writeable = own.is_writeable
            return array

        templates, variables, _ = self.groups[call.group]
        sizes = [registers[k] for k in variables]
        try:
            as_in_numpy(templates.signature.emit_for, site, sizes, array_at)
        except RegistryError as error:
            raise located(error, repr(call.node)) from error


def _weights_of(arrays: list[Location]) -> list[Weight | None]:
    return [each.home if isinstance(each.home, Weight) else None for each in arrays]
