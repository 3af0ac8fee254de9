"""Making `loop` nodes, and the loops that carry their derivatives.

A body is recorded like any other work, on placeholders. Closing the loop moves the nodes that
depend on those into a `Loop`, and the other nodes that they read become its operands.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

from registry.core.dtypes import NAMES, NumPyType, is_complex, numpy_type, part_of
from registry.formula.expression import Builder, Loop, LoopResult
from registry.formula.recorder.origins import origin_of
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value


def _as_reals(values: Sequence[Value]) -> list[Value]:
    return [k for each in values for k in (each.parts() if is_complex(each.dtype) else [each])]


class OpenLoop:
    """A loop whose body is being recorded. The first value that it carries says who goes on."""

    def __init__(self, recording: Recording, depth: int = 0) -> None:
        self._recording, self._depth = recording, depth
        self._first = self._examined = len(recording.nodes)
        self._discarded = recording.discarded
        self._carried: list[Value] = []
        self._changing: set[int] = set()

    def carry(self, dtype: NumPyType) -> Value:
        """A placeholder for one more value, as it is at the start of a turn."""
        if is_complex(dtype):
            real, imaginary = (self.carry(part_of(dtype)) for _ in range(2))
            (made := real.joined(imaginary)).origin = origin_of("carried", real, imaginary)
            return made
        made = self._recording.value("carried", dtype, value=len(self._recording.nodes))
        made.origin = origin_of("carried", self._depth, len(self._carried), dtype)
        self._carried.append(made)
        self._changing.add(made.index)
        return made

    def changes(self, value: Value) -> bool:
        """Whether a value depends on the turn."""
        nodes = self._recording.nodes
        for index in range(self._examined, len(nodes)):
            if not self._changing.isdisjoint(nodes[index].args):
                self._changing.add(index)
        self._examined = len(nodes)
        return value.index in self._changing

    def discard(self) -> None:
        """Give the loop up, so that its nodes do not count against the formula's size."""
        self._recording.discarded = self._discarded + len(self._recording.nodes) - self._first

    def close(self, starts: Sequence[Value], nexts: Sequence[Value]) -> list[Value]:
        """Each carried value after the last turn, given its first value and that for the next."""
        origin = origin_of("loop", list(starts), list(nexts))
        parts = iter(self._closed(_as_reals(starts), _as_reals(nexts)))
        results = [
            next(parts).joined(next(parts)) if is_complex(each.dtype) else next(parts)
            for each in starts
        ]
        for k, each in enumerate(results):
            each.origin = origin_of("result", origin, k)
        return results

    def _closed(self, starts: Sequence[Value], nexts: Sequence[Value]) -> list[Value]:
        recording, body = self._recording, Builder()
        self.changes(nexts[0])
        moved = {
            each.index: body.add("carried", each.node.type, value=k)
            for k, each in enumerate(self._carried)
        }
        operands = list(starts)
        composites = {}
        for index in self._behind([each.index for each in nexts]):
            op, code, args, value = recording.nodes[index]
            if index in self._changing or op == "constant":
                moved[index] = body.add(op, code, *(moved[arg] for arg in args), value=value)
                if index in recording.composites:
                    composites[moved[index]] = recording.composites[index]
            else:
                moved[index] = body.add("operand", code, value=len(operands))
                operands.append(recording.at(index))
        loop = Loop(
            tuple(body.nodes),
            tuple(moved[each.index] for each in nexts),
            {
                index: (name, tuple(moved[arg] for arg in args))
                for index, (name, args) in composites.items()
                if moved.keys() >= set(args)
            },
        )
        return [
            recording.value("loop", each.dtype, *operands, value=LoopResult(loop, k))
            for k, each in enumerate(self._carried)
        ]

    def _behind(self, roots: list[int]) -> list[int]:
        """The body's nodes and those that they read, in an order that depends on it alone."""
        nodes, placeholders = self._recording.nodes, {each.index for each in self._carried}
        found: dict[int, None] = {}
        pending = roots[::-1]
        while pending:
            args = nodes[pending[-1]].args if pending[-1] in self._changing else ()
            if waiting := [arg for arg in args if arg not in found]:
                pending += reversed(waiting)
            else:
                found[pending.pop()] = None
        return [index for index in found if index not in placeholders]


#: From a node, and the tangents of some of the nodes before it, to its own. None stands for 0.
Tangent = Callable[[Value, Mapping[int, Value]], Value | None]


def slopes_of(result: Value, varying: Collection[int], tangent: Tangent) -> list[Value | None]:
    """The derivative of a loop's result by each operand that is among the `varying` nodes.

    They come from a second loop, which also carries the derivative of each value by each of those
    operands. This is forward mode, which needs no record of the turns. None stands for 0.
    """
    recording, (loop, wanted) = result.recording, result.node.value
    operands = [recording.at(arg) for arg in result.node.args]
    opened, starts = OpenLoop(recording), operands[: len(loop.nexts)]
    carried = [opened.carry(each.dtype) for each in starts]
    values: list[Value] = []
    for at, (op, code, args, value) in enumerate(loop.nodes):
        if op in ("carried", "operand"):
            values.append((carried if op == "carried" else operands)[value])
        else:
            own = [values[k] for k in args]
            values.append(recording.value(op, numpy_type(NAMES[code]), *own, value=value))
        if at in loop.composites:
            name, parts = loop.composites[at]
            values[-1].differentiated_as(name, *(values[k] for k in parts))
    nexts = [values[each] for each in loop.nexts]
    places: dict[int, int] = {}
    for position, operand in enumerate(operands):
        if operand.index not in varying or operand.index in result.node.args[:position]:
            continue
        # An operand may be given several times, and the first then stands for all.
        same = {k for k, each in enumerate(operands) if each.index == operand.index}
        moving = loop.depending_on(same)
        tangents = {carried[k].index: opened.carry(carried[k].dtype) for k in moving}
        tangents[operand.index] = recording.lift(1, operand.dtype)
        for node, each in zip(loop.nodes, values, strict=True):
            if node.args and node.type[0] == "f" and (made := tangent(each, tangents)) is not None:
                tangents[each.index] = made
        for k in moving:
            places |= {position: len(starts)} if k == wanted else {}
            starts.append(recording.lift(int(k in same), carried[k].dtype))
            nexts.append(tangents.get(nexts[k].index, recording.lift(0, carried[k].dtype)))
    results = opened.close(starts, nexts) if places else []
    opened.discard()
    return [results[places[k]] if k in places else None for k in range(len(operands))]
