"""The expression type: a formula as a list of typed operations, with its inputs and outputs."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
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


class Builder:
    """Collects nodes, keeping one copy of each."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._seen: dict[tuple[Node, str], int] = {}

    def add(self, op: str, type: str, *args: int, value: Any = None) -> int:
        node = Node(op, type, args, value)
        index = self._seen.setdefault((node, repr(value)), len(self.nodes))  # repr tells 0 from -0
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def check_size(self) -> None:
        if len(self.nodes) > MAX_NODES:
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
