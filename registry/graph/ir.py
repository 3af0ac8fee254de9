"""The IR: calls of registry ops on values whose shapes and dtypes are all known."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.keys import Layout, Place, Precision
from registry.core.tape import Taped, present, same, simplest, with_taped
from registry.dispatch.op import Op, traits_of
from registry.dispatch.traits import Role, Traits, same_rows
from registry.tensor.layout import BLOCKS, LaidOutArray

if TYPE_CHECKING:
    from registry.graph.weights import Weight

#: What a size that varies counts as.
_TYPICAL = 2**10


class Movement(NamedTuple):
    """What a node does when it calls no op, but only copies or views its inputs."""

    name: str
    traits: Traits = Traits(arrays=("x",))


#: Its output lies inside its input, or its inputs lie inside its output.
VIEW = Movement("view", Traits(arrays=("x",), is_view=True))
RESHAPE = Movement(
    "view",
    VIEW.traits._replace(
        role=Role.RESHAPE,
        separates_images=lambda call: True,
        for_one_image=lambda call: {"shape": (1, *call.args["shape"][1:])},
    ),
)
COPY = Movement("copy")
#: Copies an image into the other layout.
REORDER = Movement(
    "reorder", Traits(arrays=("x",), separates_images=lambda call: True, rows=same_rows)
)
#: Copies one image's value into its place in the batch's.
STACK = Movement("stack")


@dataclass(eq=False, repr=False)
class Value:
    """An array of the graph: an input, a constant or a node's result."""

    name: str
    shape: Shape
    dtype: NumPyType
    constant: Array | None = None
    producer: "OpNode | None" = None
    readers: "dict[OpNode, None]" = field(default_factory=dict)  # an ordered set
    layout: Layout = Layout.plain
    #: It lies inside `parent`, where `view` finds it; or else at `offset` in the arena.
    parent: "Value | None" = None
    view: Callable[[LaidOutArray], LaidOutArray] | None = None
    offset: int = 0
    #: If it follows from the inputs' sizes alone: the function that makes it, and of what numbers.
    computed: tuple[Callable[..., Array], tuple[Any, ...]] | None = None
    #: A constant's contents, once the passes no longer read them.
    weight: "Weight | None" = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of its buffer, with any padding of its layout."""
        shape = list(self.shape)
        if block := BLOCKS.get(self.layout):
            shape[1] += -shape[1] % block
        return math.prod(shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        layout = "" if self.layout == Layout.plain else f" {self.layout}"
        return f"{self.dtype.name}{list(present(self.shape))}{layout}"


def alike(a: Value, b: Value) -> bool:
    """Whether two values have one dtype, and one shape whatever the inputs' sizes."""
    return a.dtype == b.dtype and same(a.shape, b.shape)


def typical_size(value: Value) -> int:
    """A value's number of elements, with a typical size for each that varies.

    It is for a choice that is right either way, and so need not follow the inputs' sizes.
    """
    return math.prod(_TYPICAL if type(simplest(k)) is Taped else simplest(k) for k in value.shape)


def made_by(value: Value, role: Role) -> "OpNode | None":
    """The value's producer, if it has this role."""
    return value.producer if value.producer and value.producer.traits.role is role else None


def mapped(function: Callable[[Value], Any], argument: Any) -> Any:
    """The argument, with the function applied to each Value in it."""
    if type(argument) is list:
        return [mapped(function, each) for each in argument]
    return function(argument) if type(argument) is Value else argument


def values_in(argument: Any) -> list[Value]:
    if type(argument) is list:
        return [value for each in argument for value in values_in(each)]
    return [argument] if type(argument) is Value else []


@dataclass(eq=False, repr=False)
class OpNode:
    """One call of an op, or one Movement. It is the `Call` that traits are asked about."""

    op: Op | Movement
    args: dict[str, Any]  # by parameter; arrays are Values, or a list of them
    outputs: list[Value]
    #: What the user calls it.
    name: str

    @property
    def traits(self) -> Traits:
        return self.op.traits if isinstance(self.op, Movement) else traits_of(self.op)

    @property
    def operand(self) -> Any:
        """The argument of the first parameter that takes arrays: a Value, or a list of them."""
        return self.args[self.traits.arrays[0]]

    @property
    def inputs(self) -> list[Value]:
        found: dict[Value, None] = {}
        for each in self.args.values():
            if type(each) is Value:
                found[each] = None
            elif type(each) is list:
                found.update(dict.fromkeys(values_in(each)))
        return list(found)

    @property
    def is_elementwise(self) -> bool:
        """Whether it is elementwise and has one result, and so can be fused."""
        return self.traits.elementwise and len(self.outputs) == 1

    def arguments(self, function: Callable[[Value], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The op's arguments, with the function's result in the place of each Value."""
        assert isinstance(self.op, Op)
        named = {name: mapped(function, each) for name, each in self.args.items()}
        bound = inspect.BoundArguments(self.op.__signature__, named)
        return bound.args, bound.kwargs

    def __repr__(self) -> str:
        return f"{self.op.name} {self.name!r}"


class Net:
    """One graph. Its sizes may be Taped (core/tape/). Passes change it in place."""

    def __init__(self, place: Place, device: int | None = None) -> None:
        self.place, self.device = place, device
        self.precision = Precision.exact
        self.inputs: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}
        self._nodes: dict[OpNode, None] = {}
        #: (pass, whether a rewrite was made, the words and numbers that say what or why not)
        self.notes: list[tuple[str, bool, tuple[Any, ...]]] = []
        self.current_pass = ""
        self.arena_bytes: int | None = None
        #: The nodes up to the last STACK run this many times, on each image of these inputs.
        self.images = 1
        self.by_image: set[str] = set()
        #: Whether some layers are several nodes, one for each band of rows.
        self.has_bands = False

    def __iter__(self) -> Iterator[OpNode]:
        """The nodes in an order that they can run in, without any that are removed meanwhile."""
        return (node for node in list(self._nodes) if node in self._nodes)

    @property
    def count(self) -> int:
        return len(self._nodes)

    @property
    def values(self) -> list[Value]:
        used = (value for node in self._nodes for value in (*node.inputs, *node.outputs))
        return list(dict.fromkeys((*self.inputs.values(), *used, *self.outputs.values())))

    def copy(self, number: Callable[[Taped], Any]) -> "Net":
        """A copy of the graph, with a function applied to each size that is Taped."""
        made = copy.copy(self)
        values = {
            each: replace(each, shape=with_taped(number, each.shape), producer=None, readers={})
            for each in self.values
        }
        for value in values.values():
            value.parent = value.parent and values[value.parent]
        made.inputs, made.outputs = (
            {name: values[value] for name, value in each.items()}
            for each in (self.inputs, self.outputs)
        )
        numbers = self.notes, self.arena_bytes, self.images
        made.notes, made.arena_bytes, made.images = with_taped(number, numbers)
        made._nodes = {}  # noqa: SLF001
        for node in self._nodes:
            args = with_taped(values.__getitem__, with_taped(number, node.args), Value)
            made.add(OpNode(node.op, args, [values[each] for each in node.outputs], node.name))
        return made

    @property
    def stacks(self) -> list[OpNode]:
        return [node for node in self if node.op is STACK]

    def add(self, node: OpNode) -> OpNode:
        """Append a node. One that is already here moves to the end."""
        self._nodes.pop(node, None)
        self._nodes[node] = None
        self.change(node, node.op, node.args)
        for value in node.outputs:
            value.producer = node
        return node

    def change(self, node: OpNode, op: Op | Movement, args: dict[str, Any]) -> None:
        """Give a node another op and arguments, and update the readers of its inputs."""
        for value in node.inputs:
            value.readers.pop(node, None)
        node.op, node.args = op, args
        for value in node.inputs:
            value.readers[node] = None

    def remove(self, node: OpNode) -> None:
        self.change(node, node.op, {})
        del self._nodes[node]

    def absorb(
        self, earlier: OpNode, later: OpNode, op: Op | Movement, args: dict[str, Any]
    ) -> None:
        """Replace two nodes with one, which has the later one's place and outputs."""
        self.note(f"{later} into {earlier}")
        self.change(later, op, args)
        later.name = earlier.name
        self.remove(earlier)

    def why_needed(self, value: Value, reader: OpNode) -> str | None:
        """Why something other than `reader` needs the value, or None if nothing does."""
        if value in self.outputs.values():
            return f"{value.name!r} is a graph output"
        other = next((each for each in value.readers if each is not reader), None)
        return f"{value.name!r} is also read by {other}" if other else None

    def note(self, *what: str | int, made: bool = True) -> None:
        """Record a rewrite of the current pass, for `Plan.explain`."""
        if (entry := (self.current_pass, made, what)) not in self.notes[-64:]:
            self.notes.append(entry)

    def refuse(self, what: object, why: str) -> None:
        """Record why the current pass did not make a rewrite."""
        self.note(f"{what}: {why}", made=False)


def constant(array: Any, name: str = "constant") -> Value:
    """A Value that holds an array, read-only so that no pass changes what another node shares."""
    held = np.asarray(array).view()
    held.flags.writeable = False
    return Value(name, held.shape, held.dtype, held)
