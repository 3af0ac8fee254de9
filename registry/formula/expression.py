"""The expression type: a formula as a list of typed operations, with its inputs and outputs."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from registry.core.cached import cached_property
from registry.core.dtypes import ELEMENTS, NAMES, NumPyType, numpy_type
from registry.core.errors import TraceError

MAX_NODES = 5000
MAX_OPERANDS = 32  # KR_MAX_OPERANDS
MAX_SCALARS = 64  # KR_MAX_SCALARS


class Node(NamedTuple):
    """One operation. `args` are the positions of earlier nodes, and `type` is a dtype's code."""

    op: str
    type: str
    args: tuple[int, ...] = ()
    value: Any = None


class Port(NamedTuple):
    """An input, scalar or output: its name in C, its type in memory and its type in a register."""

    name: str
    type: str
    register: str

    @property
    def size(self) -> int:
        return ELEMENTS[self.type].size

    @property
    def dtype(self) -> NumPyType:
        return numpy_type(NAMES[self.type])


@dataclass(frozen=True)
class Program:
    """A traced formula. If `summed`, its last output is added up along its broadcast axes."""

    inputs: tuple[Port, ...]
    scalars: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    summed: bool

    @cached_property
    def digest(self) -> str:
        """Packs know a kernel by it, so its text is fixed, whatever these classes are called."""

        def listed(items: list[str]) -> str:
            return f"({', '.join(items)}{',' * (len(items) == 1)})"

        inputs, scalars, outputs = (
            listed([f"Port(name={a!r}, type={b!r}, register={c!r})" for a, b, c in ports])
            for ports in (self.inputs, self.scalars, self.outputs)
        )
        nodes = [f"Node(op={a!r}, type={b!r}, args={c}, value={d!r})" for a, b, c, d in self.nodes]
        return digest(
            f"Program(inputs={inputs}, scalars={scalars}, outputs={outputs}, "
            f"nodes={listed(nodes)}, results={self.results}, summed={self.summed})"
        )


class Constants:
    """The value of a `table` node, whose operand is a position among these."""

    def __init__(self, entries: Sequence[float]) -> None:
        self.entries, self._text = tuple(entries), f"Constants({digest(repr(list(entries)))})"

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return self._text == repr(other)


@dataclass(frozen=True)
class Loop:
    """The body of a loop, which each element repeats for as long as its own first value is true.

    The first operands of a `loop` node start the values that are carried from turn to turn. In the
    body, a `carried` node is one of those, and an `operand` node is any other operand, by position.
    Further turns may run on an element that has finished, so a result must keep its value in them.
    """

    nodes: tuple[Node, ...] = field(repr=False, compare=False)
    #: For each carried value, the node that gives it for the next turn.
    nexts: tuple[int, ...] = field(repr=False, compare=False)
    #: As in a Recording, for the derivative.
    composites: Mapping[int, tuple[str, tuple[int, ...]]] = field(repr=False, compare=False)
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        text = repr([*map(tuple, self.nodes), self.nexts])
        object.__setattr__(self, "digest", digest(text))

    def needed_for(self, results: Collection[int]) -> set[int]:
        """The nodes that some results depend on. The first of all are the carried values."""
        found, pending = set[int](), [0, *results]
        while pending:
            if (index := pending.pop()) not in found:
                found.add(index)
                node = self.nodes[index]
                pending += [self.nexts[index]] if node.op == "carried" else operands_read(node)
        return found

    def depending_on(self, operands: Collection[int]) -> list[int]:
        """The carried floats that change smoothly with some operands."""
        found = {k for k, node in enumerate(self.nodes) if node.op in ("carried", "operand")}
        found, count = {k for k in found if self.nodes[k].value in operands}, 0
        while count < (count := len(found)):
            for k, node in enumerate(self.nodes):
                reads = [self.nexts[k]] if node.op == "carried" else node.args
                if node.type[0] == "f" and not found.isdisjoint(reads):
                    found.add(k)
        return [k for k in range(len(self.nexts)) if k in found]


class LoopResult(NamedTuple):
    """The value of a `loop` node, which gives one of the carried values after the last turn."""

    loop: Loop
    position: int


def operands_read(node: Node) -> Sequence[int]:
    """A node's operands, less those of a loop that this result does not depend on."""
    if node.op != "loop":
        return node.args
    loop, position = node.value
    used = (loop.nodes[k] for k in sorted(loop.needed_for([position])))
    return [node.args[each.value] for each in used if each.op in ("carried", "operand")]


def every_node(nodes: Sequence[Node]) -> list[Node]:
    """Some nodes, and once each, those in the bodies of their loops."""
    loops = dict.fromkeys(node.value.loop for node in nodes if node.op == "loop")
    return [*nodes, *(node for each in loops for node in every_node(each.nodes))]


def reachable(nodes: Sequence[Node], results: Iterable[int]) -> set[int]:
    """The positions of some results, and of all the nodes that they are computed from."""
    found = set(results)
    for index in reversed(range(len(nodes))):
        if index in found:
            found.update(nodes[index].args)
    return found


def needs_real_elements(nodes: Sequence[Node]) -> bool:
    """Whether the nodes might raise, or never finish, on the padding around an array."""
    return any(node.op in ("loop", "checked") for node in nodes)


class Builder:
    """Collects nodes, keeping one copy of each."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._seen: dict[tuple[Node, str], int] = {}
        #: How many of the nodes are left over from work that was given up.
        self.discarded = 0

    def add(self, op: str, type: str, *args: int, value: Any = None) -> int:
        node = Node(op, type, args, value)
        index = self._seen.setdefault((node, repr(value)), len(self.nodes))  # repr tells 0 from -0
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def check_size(self) -> None:
        if len(self.nodes) - self.discarded > MAX_NODES:
            raise TraceError(
                f"the formula has more than {MAX_NODES} operations; split it into smaller ones"
            )

    def needed_for(self, results: Sequence[int]) -> tuple[tuple[Node, ...], tuple[int, ...]]:
        """The nodes behind `results`, in an order that depends on the expression alone."""
        moved: dict[int, int] = {}
        kept: list[Node] = []
        pending = list(reversed(results))
        while pending:
            node = self.nodes[pending[-1]]
            waiting = [arg for arg in node.args if arg not in moved]
            if waiting:
                pending.extend(reversed(waiting))
            elif (index := pending.pop()) not in moved:
                moved[index] = len(kept)
                kept.append(node._replace(args=tuple(moved[arg] for arg in node.args)))
        return tuple(kept), tuple(moved[result] for result in results)


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hashed.update(b"%d:%b" % (len(data), data))
    return hashed.hexdigest()[:20]


def identifier(text: str) -> str:
    """The part of a user's text that may appear in C or in a file name."""
    return re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")[-48:] or "x"
