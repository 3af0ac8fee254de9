"""Finds the formulas that fit in lanes of 8 or 16 bits, of which a vector has the most."""

from dataclasses import replace

from registry.core.dtypes import ELEMENTS, HALVES
from registry.formula.expression import Builder, Port, Program

_SHIFTS = ("left_shift", "right_shift")


def narrowest_lanes(program: Program) -> int:
    """8 or 16 if the program has only integers that fit in so many bits, and otherwise 32."""
    nodes = program.nodes
    types = [ELEMENTS[port.type] for port in (*program.inputs, *program.outputs)]
    types += [ELEMENTS[node.type] for node in nodes]
    counts = [nodes[node.args[1]] for node in nodes if node.op in _SHIFTS]
    if (
        any(each.register != "i32" for each in types)
        or any(node.op == "power" for node in nodes)
        or any(each.op != "constant" or not 0 <= each.value < 16 for each in counts)  # as in AVX2
    ):
        return 32
    return max(16 if counts else 8, *(8 * each.size for each in types))


def on_bits(program: Program) -> Program:
    """One that only copies halves and changes their signs, as a program on unsigned integers."""
    codes = {port.type for port in (*program.inputs, *program.outputs)}
    if len(codes) > 1 or (code := codes.pop()) not in HALVES or program.summed:
        return program
    if any(node.op not in ("input", "abs", "negative") for node in program.nodes):
        return program
    bits, made = 8 * ELEMENTS[code].size, Builder()
    own, sign, moved = f"u{bits}", 1 << bits - 1, list[int]()
    for op, _, args, value in program.nodes:
        if op == "input":
            moved.append(made.add(op, own, value=value))
        else:
            mask = made.add("constant", own, value=sign - 1 if op == "abs" else sign)
            moved.append(made.add("and" if op == "abs" else "xor", own, moved[args[0]], mask))
    inputs, outputs = (
        tuple(Port(port.name, own, own) for port in ports)
        for ports in (program.inputs, program.outputs)
    )
    results = tuple(moved[k] for k in program.results)
    return replace(program, inputs=inputs, outputs=outputs, nodes=(*made.nodes,), results=results)
