"""The steps of a traced formula that the checker must allow for."""

from typing import NamedTuple

from registry.core.dtypes import NAMES, NumPyType, numpy_type
from registry.formula.formula import Formula, Kinds

_STEPS = ("floor", "ceil", "trunc", "rint", "floor_divide", "fmod")


class Traits(NamedTuple):
    makes_integers: bool = False
    has_steps: bool = False
    #: Whether it compares, steps or rounds a value. A small error before that can become a jump.
    jumps: bool = False
    #: The coarsest float type that it computes in, rounds to or returns.
    rounding: NumPyType = numpy_type("float64")


def traits_of(formula: Formula, kinds: Kinds) -> Traits:
    program = formula.trace(kinds).program
    nodes = program.nodes
    makes_integers = any(node.op == "convert" and node.type[0] in "iu" for node in nodes)
    has_steps = makes_integers or any(node.op in _STEPS for node in nodes)
    halves = {node.op.removeprefix("as_") for node in nodes if node.op.startswith("as_")}
    codes = halves | {node.type for node in nodes} | {port.type for port in program.outputs}
    coarsest = next((code for code in ("bf16", "f16", "f32") if code in codes), "f64")
    jumps = has_steps or bool(halves) or "bool" in codes
    return Traits(makes_integers, has_steps, jumps, numpy_type(NAMES[coarsest]))
