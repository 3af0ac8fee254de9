"""The program of a stage: the arithmetic behind its targets, with an input for each read."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from registry.codegen.boxes import MustStore, Path
from registry.codegen.fusion import MOVES, NUMBERS, Fusion
from registry.codegen.stages import Access, Box
from registry.core.dtypes import HALVES
from registry.formula.expression import Builder, Port, Program
from registry.formula.recorder.array_trace import ArrayTrace

#: The most arrays that one target reads.
_MOST_INPUTS = 56


class Body(Builder):
    """The program of one stage, which computes the stored nodes in `own` rather than read them."""

    def __init__(self, trace: ArrayTrace, fusion: Fusion, own: set[int | None]) -> None:
        super().__init__()
        self._trace, self._fusion, self.own = trace, fusion, own
        #: For each input: its node, the path to it, and its type in memory.
        self.inputs: list[tuple[int, Path, str]] = []
        #: For each scalar: a number, a Scalar, or a path that says whether a box is in a paste.
        self.scalars: list[Any] = []
        self._ports: dict[str, list[Port]] = {"input": [], "scalar": []}
        self._made: dict[tuple[int, Path], int] = {}
        self._reads: dict[int, frozenset[int]] = {}

    def program(self, targets: Sequence[tuple[int | None, str]]) -> Program:
        """Each target is a node, or None for zeros, and the type that it is stored in."""
        roots = [
            self._node("constant", code, value=0.0) if node is None else self._value(node)
            for node, code in targets
        ]
        outputs = tuple(
            Port(f"out{k}", code, "f32" if code in HALVES else code)
            for k, (_, code) in enumerate(targets)
        )
        inputs, scalars = map(tuple, self._ports.values())
        return Program(inputs, scalars, outputs, *self.needed_for(roots), summed=False)

    def _node(self, op: str, code: str, *args: int, value: Any = None) -> int:
        index = self.add(op, code, *args, value=value)
        own = [index] * (op == "input")
        self._reads[index] = frozenset(own).union(*(self._reads[arg] for arg in args))
        return index

    def _leaf(self, op: str, stored: str, code: str) -> int:
        ports = self._ports[op]
        ports.append(Port(f"{'in' if op == 'input' else 's'}{len(ports)}", stored, code))
        return self._node(op, code, value=ports[-1].name)

    def _value(self, root: int) -> int:
        pending: list[tuple[int, Path]] = [(root, ())]
        while pending:
            node, path = key = pending[-1]
            operands = self._operands(node, path)
            if waiting := [each for each in operands or () if each not in self._made]:
                pending += reversed(waiting)
            elif pending.pop() not in self._made:
                self._made[key] = self._translated(node, path, operands)
        return self._made[root, ()]

    def _storage(self, node: int) -> str | None:
        op, code, args, _ = self._trace.nodes[node]
        if node not in self.own:
            return self._fusion.storage(node)
        return code if op == "iota" else self._fusion.storage(args[0]) if op in MOVES else None

    def _operands(self, node: int, path: Path) -> list[tuple[int, Path]] | None:
        """Each with the path to it. None for a node that is read from memory."""
        op, _, args, _ = self._trace.nodes[node]
        storage = self._storage(node)
        if storage or (storage == "" and op == "paste"):
            return None
        if op in MOVES:
            sources = enumerate(args[: 1 + (op == "paste")])
            found = [(arg, (*path, (node, bool(side)))) for side, arg in sources]
        else:
            found = [(arg, path) for arg in args]
        return [(k, () if self._trace.nodes[k].op in NUMBERS else own) for k, own in found]

    def _translated(self, node: int, path: Path, operands: list[tuple[int, Path]] | None) -> int:
        op, code, _, value = self._trace.nodes[node]
        if operands is None:
            self.inputs.append((node, path, stored := self._storage(node) or code))
            return self._leaf("input", stored, code)
        if op in NUMBERS and (op != "constant" or self._may_be_a_size(value, code)):
            given = self._trace.scalars[value] if op == "scalar" else value
            self.scalars.append(given[0] if op == "size" else given)
            return self._leaf("scalar", code, code)
        args = [self._made[each] for each in operands]
        if op == "paste":
            self.scalars.append((*path, (node, True)))
            op, args, value = "select", [self._leaf("scalar", "bool", "bool"), *args[::-1]], None
        made = args[0] if op in MOVES else self._node(op, code, *args, value=value)
        if len(self._reads[made]) > _MOST_INPUTS:
            raise MustStore(max(operands, key=lambda each: len(self._reads[self._made[each]]))[0])
        return made

    def _may_be_a_size(self, number: Any, code: str) -> bool:
        """If so it is given at run time, so that another size needs no other kernel."""
        return self._trace.reads_sizes and code != "bool" and number != 0 and math.isfinite(number)


def repeated_inputs(program: Program, boxes: Sequence[Box], wanted: list[int] | None) -> list[int]:
    """For each input, the first that reaches the same elements. It is `wanted`, if that is true."""
    reads = [[box.inputs[k] for box in boxes] for k in range(len(program.inputs))]
    keys = [(port[1:], repr(own)) for port, own in zip(program.inputs, reads, strict=True)]
    if wanted and all(keys[k] == keys[first] for k, first in enumerate(wanted)):
        return wanted
    return [keys.index(keys[k]) if Access in map(type, own) else k for k, own in enumerate(reads)]


def reading_once(program: Program, boxes: list[Box], alike: list[int]) -> tuple[Program, list[Box]]:
    """A program and its boxes without the `repeated_inputs`."""
    kept, builder = sorted(set(alike)), Builder()
    if len(kept) == len(alike):
        return program, boxes
    names = {port.name: f"in{kept.index(k)}" for port, k in zip(program.inputs, alike, strict=True)}
    moved: list[int] = []
    for op, code, args, value in program.nodes:
        own = names[value] if op == "input" else value
        moved.append(builder.add(op, code, *(moved[arg] for arg in args), value=own))
    nodes, results = builder.needed_for([moved[each] for each in program.results])
    inputs = tuple(program.inputs[k]._replace(name=f"in{at}") for at, k in enumerate(kept))
    boxes = [box._replace(inputs=tuple(box.inputs[k] for k in kept)) for box in boxes]
    return replace(program, inputs=inputs, nodes=nodes, results=results), boxes
