"""Cheaper forms of a float32 formula, for the epilogue of a layer on the CPU.

Each may differ from NumPy's by a rounding or two, which is less than the sums that it is given do.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from registry.formula.expression import Builder, Node, Program

#: With any other op, such as floor or a comparison, one more rounding could cause a jump.
_SMOOTH = frozenset(
    "input scalar constant add subtract multiply divide negative minimum maximum "
    "at_least at_most exp expit tanh erf ndtr".split()
)
_BOUNDS = {"minimum": "at_most", "maximum": "at_least"}


def approximated(program: Program, scalars: Sequence[float]) -> tuple[Program, list[float]]:
    """The cheaper program, and the values to give its scalars in the place of these."""
    nodes, names = program.nodes, [port.name for port in program.scalars]
    given = dict(zip(names, scalars, strict=False))
    if any(node.op not in _SMOOTH or node.type != "f32" for node in nodes):
        return program, list(given.values())
    numbers = {
        k: node.value if node.op == "constant" else given[node.value]
        for k, node in enumerate(nodes)
        if node.op in ("constant", "scalar")
    }
    others = {arg for node in nodes for arg in node.args[: 1 if node.op == "divide" else None]}
    inverted = {
        k for k in numbers.keys() - others - {*program.results} if 1e-30 < abs(numbers[k]) < 1e30
    }
    # A quick gate has few digits in its tail, which would show in a quotient.
    may_gate = all(node.args[1] in numbers for node in nodes if node.op == "divide")
    made, moved = Builder(), list[int]()

    def add(op: str, *args: int, value: object = None) -> int:
        return made.add(op, "f32", *args, value=value)

    def denominator(logistic: Node) -> int:
        return add("one_plus_exp", add("negative", moved[logistic.args[0]]))

    def times(x: int, factor: float) -> int:
        return add("multiply", x, add("constant", value=factor))

    def gate(node: Node) -> int | None:
        """ndtr(x), 1 + erf(x) or 1 + tanh(x), by which the forms of GELU multiply."""
        if node.op == "ndtr":
            return add("quick_ndtr", moved[node.args[0]])
        for one, other in (node.args, node.args[::-1]) if node.op == "add" else ():
            if numbers.get(one) == 1 and nodes[other].op in ("erf", "tanh"):
                x = moved[nodes[other].args[0]]
                if nodes[other].op == "erf":
                    return times(add("quick_ndtr", times(x, math.sqrt(2))), 2.0)
                return add(
                    "divide", add("constant", value=2.0), add("one_plus_exp", times(x, -2.0))
                )
        return None

    def rewritten(node: Node) -> int:
        if node.op == "expit":
            return add("divide", add("constant", value=1.0), denominator(node))
        if node.op == "divide" and node.args[1] in inverted:
            return add("multiply", *(moved[arg] for arg in node.args))
        for one, other in (node.args, node.args[::-1]) if len(node.args) == 2 else ():
            if node.op == "multiply" and nodes[one].op == "expit":
                return add("divide", moved[other], denominator(nodes[one]))
            if node.op == "multiply" and may_gate and (quick := gate(nodes[one])) is not None:
                return add("multiply", moved[other], quick)
            if node.op in _BOUNDS and not math.isnan(numbers.get(one, math.nan)):
                return add(_BOUNDS[node.op], moved[one], moved[other])
        return add(node.op, *(moved[arg] for arg in node.args), value=node.value)

    for k, node in enumerate(nodes):
        if k in inverted and node.op == "scalar":
            given[node.value] = 1 / numbers[k]
        elif k in inverted:
            node = node._replace(value=1 / numbers[k])
        moved.append(rewritten(node))
    kept, results = made.needed_for([moved[k] for k in program.results])
    return replace(program, nodes=kept, results=results), list(given.values())
