"""From NumPy's types and operations to the vocabulary in templates/include.

Integers narrower than 32 bits are widened, and wrapped after each step that can overflow, unless a
whole vector formula fits in lanes of 8 or 16 bits. A bool becomes a mask as wide as the values that
it came from.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from registry.codegen.control import Block, planned
from registry.codegen.lanes import narrowest_lanes, on_bits
from registry.core.dtypes import WIDENED
from registry.formula.expression import Builder, Loop, Node, Port, Program, every_node

_NARROW = {code for code, register in WIDENED.items() if register == "i32"} - {"bool"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_SHIFTS = {"left_shift": "<<", "right_shift": ">>"}
#: The operations of functions of scalars, besides a `select` whose value is "branch".
_CONTROL = {"loop", "table", "checked"}
#: The type of a scalar that is an address, and so has no lanes.
_ADDRESS = "p0"
_OVERFLOWS = {"add", "subtract", "multiply", "negative", "not", "left_shift", "power", "convert"}
#: Their vector form takes a `kr_rare *`.
_RARE = {"sin", "cos", "tan", "fmod", "floor_divide"}
#: Vector instructions in each function of kr/math, roughly, in float32.
_MATH_COSTS = {
    **dict.fromkeys(("fmod", "floor_divide", "one_plus_exp", "quick_ndtr"), 16),
    **dict.fromkeys(("exp", "exp2", "expm1", "expit", "tanh", "cosh", "hypot"), 20),
    **dict.fromkeys(("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"), 26),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sinh", "erf", "ndtr"), 32),
    **dict.fromkeys(("arcsinh", "arccosh", "arctanh", "cbrt"), 50),
    **dict.fromkeys(("power", "number_power"), 80),
}
#: The functions and types that have a header of their own, which only their kernels include.
_HEADERS = {
    "number_power": "number_power.h",
    "gcd": "gcd.h",
    "candidate": "candidate.h",
    "quick_ndtr": "quick_ndtr.h",
    **dict.fromkeys(("quotient_u8", "quotient_u16", "quotient_u64"), "quotient.h"),
    **dict.fromkeys(("c64", "c128"), "complex.h"),
    **dict.fromkeys(("f8e4m3", "f8e5m2", "as_f8e4m3", "as_f8e5m2"), "float8.h"),
}
#: The register type of a `candidate` node before it is packed into an int64; see kr/candidate.h.
CANDIDATE = "k32"
#: The type of the floats in each type that has two parts.
_PARTS = {"c64": "f32", "c128": "f64", CANDIDATE: "f32"}
#: A guess at how often a loop repeats.
_USUAL_TURNS = 8


@dataclass(frozen=True)
class Body:
    """A program in the vocabulary's terms, and what the source must include to compile it."""

    inputs: tuple[Port, ...]
    scalars: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    lane_bytes: int
    reals: tuple[tuple[int, bool], ...]  # each width of float in use, and whether it needs math
    has_integers: bool
    has_rare: bool
    cost: int
    #: The nodes as statements, for a program with control flow.
    block: Block | None
    headers: tuple[str, ...]
    #: Whether it divides integers, which is far quicker by a divisor that does not change.
    has_quotient: bool


def _bits(code: str) -> int:
    return int(code[1:])


def _mask_of(code: str) -> str:
    return f"m{_bits(code)}"


def _is_branch(node: Node) -> bool:
    return node.op == "select" and node.value == "branch"


class _Lowering(Builder):
    def __init__(self, program: Program, vectors: bool) -> None:
        super().__init__()
        self.program, self.vectors = program, vectors
        ops = {node.op for node in program.nodes}
        self.has_control = bool(ops & _CONTROL) or any(map(_is_branch, program.nodes))
        #: The bits of the lanes that narrow integers are computed in.
        self.least = narrowest_lanes(program) if vectors and not self.has_control else 32
        #: For the node that wraps a narrow integer: the node that it wraps, and that type.
        self.unwrapped: dict[int, tuple[int, str]] = {}
        #: The names of the scalars that are addresses.
        self.addresses = {
            program.nodes[k.args[2]].value for k in program.nodes if k.op == "checked"
        }
        self.lowered = self.lower_all(program.nodes, range(len(program.nodes)), {})

    def lower_all(
        self, nodes: Sequence[Node], wanted: Iterable[int], lowered: dict[int, int]
    ) -> dict[int, int]:
        """Add some nodes to those that have been lowered. A loop is, once for all its results."""
        wanted = [index for index in wanted if index not in lowered]
        for index in wanted:
            if (node := nodes[index]).op != "loop":
                lowered[index] = self.lower(node, [lowered[arg] for arg in node.args])
            elif index not in lowered:
                alike = [k for k in wanted if nodes[k].op == "loop" and nodes[k].args == node.args]
                own = {
                    k: nodes[k].value.position
                    for k in alike
                    if nodes[k].value.loop == node.value.loop
                }
                # An operand that is missing is one that these results do not read.
                results = self.loop(node.value.loop, own.values(), [*map(lowered.get, node.args)])
                lowered |= {k: results[position] for k, position in own.items()}
        return lowered

    def loop(self, loop: Loop, wanted: Iterable[int], operands: list[Any]) -> dict[int, int]:
        """The nodes for some of a loop's results, by position."""
        kept = sorted({0, *wanted})
        needed = sorted(loop.needed_for(kept))
        carried = [*kept, *(k for k in needed if k < len(loop.nexts) and k not in kept)]
        compared = [loop.nodes[k].type for k in needed if loop.nodes[k].type != "bool"]
        mask = "m64" if any(_bits(code) == 64 for code in compared) else "m32"
        lowered = {
            k: operands[loop.nodes[k].value] for k in needed if loop.nodes[k].op == "operand"
        }
        for k in carried:
            code = mask if loop.nodes[k].type == "bool" else self.type(operands[k])
            lowered[k] = self.add("carried", code, value=len(self.nodes))
        self.lower_all(loop.nodes, needed, lowered)
        args = []
        for k in carried:
            ends = operands[k], lowered[loop.nexts[k]]
            is_mask = loop.nodes[k].type == "bool"
            args += [lowered[k], *(self.resized(own, mask) if is_mask else own for own in ends)]
        made = self.add("loop", mask, *args, value=len(kept))
        return {k: self.add("result", self.type(lowered[k]), made, lowered[k]) for k in kept}

    def register(self, code: str) -> str:
        code = "u8" if code == "bool" else code
        return f"i{self.least}" if code in _NARROW and _bits(code) < self.least else code

    def port(self, port: Port) -> Port:
        stored = "u8" if port.type == "bool" else port.type
        register = _ADDRESS if port.name in self.addresses else self.register(port.register)
        return Port(port.name, stored, register)

    def type(self, index: int) -> str:
        return self.nodes[index].type

    def constant(self, code: str, number: float) -> int:
        return self.add("constant", code, value=number)

    def call(self, name: str, code: str, *args: int) -> int:
        """A function that is named for its last operand's type."""
        op = "call_rare" if name in _RARE and self.vectors else "call"
        return self.add(op, code, *args, value=f"{name}_{self.type(args[-1])}")

    def nonzero(self, x: int) -> int:
        code = self.type(x)
        return self.add("compare", _mask_of(code), x, self.constant(code, 0), value="!=")

    def resized(self, mask: int, code: str) -> int:
        if self.type(mask) == code or not self.vectors:
            return mask
        return self.add("call", code, mask, value=f"i{_bits(code)}_from_i{_bits(self.type(mask))}")

    def select(self, mask: int, yes: int, no: int, may_skip: bool = False) -> int:
        code = self.type(yes)
        args = self.resized(mask, _mask_of(code)), yes, no
        return self.add("branch" if may_skip else "call", code, *args, value=f"select_{code}")

    def convert(self, x: int, to: str) -> int:
        start = self.type(x)
        if start[0] == "m":
            return self.select(x, self.constant(to, 1), self.constant(to, 0))
        if start == to:
            return x
        integers = "f" not in (start[0], to[0])
        if not self.vectors or (integers and _bits(start) == _bits(to)):
            return self.add("retype", to, x)
        if integers:  # signedness changes while the width stays
            via = "i64" if "u64" in (start, to) else "i32" if to == "u32" else None
        else:
            via = {
                ("u32", "f64"): "i64",
                ("f32", "u32"): "i64",
                ("f64", "u32"): "i64",
                ("f32", "i64"): "f64",
                ("f32", "u64"): "f64",
            }.get((start, to))
        if via:
            return self.convert(self.convert(x, via), to)
        return self.call(f"{to}_from", to, x)

    def wrapped(self, x: int, code: str) -> int:
        own = self.register(code)
        if own == code:
            return x
        if code[0] == "u":
            made = self.add("infix", own, x, self.constant(own, 2 ** _bits(code) - 1), value="&")
        else:
            spare, bits = _bits(own) - _bits(code), f"u{_bits(own)}"
            high = self.add(
                "infix", bits, self.convert(x, bits), self.constant(bits, spare), value="<<"
            )
            made = self.add(
                "infix", own, self.convert(high, own), self.constant(own, spare), value=">>"
            )
        self.unwrapped[made] = x, code
        return made

    def stored(self, x: int, port: Port) -> int:
        """The node to store for a result. A store keeps the low bits, so it needs no wrapping."""
        if port.register == CANDIDATE:
            return self.nodes[x].args[0]
        inner, code = self.unwrapped.get(x, (x, port.type))
        return self.convert(inner if code == port.type else x, port.register)

    def quotient(self, a: int, b: int) -> int:
        """C's division. Only constants divide a uint32, and only released formulas an int64."""
        code, divisor = self.type(a), self.nodes[b]
        # The compiler multiplies by a constant's reciprocal, but badly for bytes and for 64 bits.
        multiplies = divisor.op == "constant" and (
            code not in ("u8", "u64") or divisor.value.bit_count() == 1
        )
        if not self.vectors or multiplies or code == "i64":
            return self.add("infix", code, a, b, value="/")
        if code != "i32":
            own = f"u{_bits(code)}"
            return self.convert(
                self.call("quotient", own, *(self.convert(k, own) for k in (a, b))), code
            )
        # Half a step keeps the product clear of whole numbers by more than its error.
        x, y, half, one = *(self.convert(k, "f32") for k in (a, b)), *map(self.real, (0.5, 1.0))
        factors = (
            self.add("infix", "f32", x, half, value="+"),
            self.add("infix", "f32", one, y, value="/"),
        )
        return self.convert(self.add("infix", "f32", *factors, value="*"), code)

    def real(self, number: float) -> int:
        return self.constant("f32", number)

    def lower(self, node: Node, args: list[int]) -> int:
        if node.op == "scalar" and node.value in self.addresses:
            return self.add("scalar", _ADDRESS, value=node.value)
        if node.op == "table":
            return self.add("table", self.register(node.type), *args, value=node.value)
        if node.op == "checked":
            return self.add("call", self.type(args[0]), *args, value="checked")
        if node.op in ("input", "scalar", "constant"):
            leaf = self.add(node.op, self.register(node.type), value=node.value)
            return self.nonzero(leaf) if node.type == "bool" else leaf
        if node.type == "bool":
            return self.logic(node.op, args)
        result = self.arithmetic(node, args)
        return self.wrapped(result, node.type) if node.op in _OVERFLOWS else result

    def logic(self, op: str, args: list[int]) -> int:
        code = f"m{max(_bits(self.type(arg)) for arg in args)}"
        if op == "convert":
            return self.nonzero(args[0])
        if op in _COMPARISONS:
            return self.add("compare", code, *args, value=_COMPARISONS[op])
        if op == "signbit":
            return self.call(op, code, *args)
        masks = [self.resized(arg, code) for arg in args]
        if op == "not":
            return self.add("call", code, *masks, value="not")
        if op == "select":
            yes = self.logic("and", masks[:2])
            return self.logic(
                "or", [yes, self.logic("and", [self.logic("not", masks[:1]), masks[2]])]
            )
        return self.add("infix", code, *masks, value=_BITWISE[op])

    def arithmetic(self, node: Node, args: list[int]) -> int:
        op, code = node.op, self.register(node.type)
        if op == "convert":
            return self.convert(args[0], code)
        if op == "select":
            return self.select(args[0], args[1], args[2], may_skip=_is_branch(node))
        if op == "reinterpret" and self.vectors:
            return self.add("retype", code, *args)
        if op == "candidate":
            return self.call("i64_from", code, self.call(op, CANDIDATE, *args))
        if op == "quotient":
            return self.quotient(*args)
        if op in _SHIFTS and self.least == 16:  # the count is a constant, and in range
            as_bits = "u16" if op == "left_shift" else code
            own = (self.convert(each, as_bits) for each in args)
            return self.convert(self.add("infix", as_bits, *own, value=_SHIFTS[op]), code)
        if op in _BITWISE or (op in _ARITHMETIC and code[0] == "f"):
            return self.add("infix", code, *args, value=(_BITWISE | _ARITHMETIC)[op])
        if op == "negative" and code[0] != "f":
            return self.call("subtract", code, self.constant(code, 0), *args)
        if op in ("negative", "not"):
            return self.add("prefix", code, *args, value="-" if op == "negative" else "~")
        return self.call(op, code, *args)


def cost_of(node: Node) -> int:
    """Roughly how many vector instructions an elementwise node takes."""
    if node.op in _MATH_COSTS:
        return _MATH_COSTS[node.op] * (3 if node.type == "f64" else 2) // 2
    if node.op in ("input", "scalar", "constant"):
        return 0
    if node.op == "loop":
        return _USUAL_TURNS * sum(map(cost_of, node.value.loop.nodes))
    if node.op == "quotient":
        return 16 if node.type[1:] == "64" else 4
    return {"divide": 6, "sqrt": 8, "gcd": 300}.get(node.op, 1)


def _lowered_cost(node: Node) -> int:
    """As `cost_of`, for a node in the vocabulary's terms."""
    if node.op in ("loop", "table"):
        return 100
    name = {"/": "divide" if node.type[0] == "f" else "quotient"}.get(node.value, str(node.value))
    is_named = node.op in ("call", "call_rare", "infix")
    return cost_of(node._replace(op=name.removesuffix(f"_{node.type}")) if is_named else node)


def lower(program: Program, vectors: bool) -> Body:
    """Translate a program into the C vocabulary, on vectors of lanes or else on scalars."""
    program = on_bits(program) if vectors else program
    lowering = _Lowering(program, vectors)
    outputs = [lowering.port(port) for port in program.outputs]
    roots = [
        lowering.stored(lowering.lowered[result], port)
        for result, port in zip(program.results, outputs, strict=True)
    ]
    if program.summed:  # terms are not rounded to a half
        outputs[-1] = outputs[-1]._replace(type=outputs[-1].register)
    nodes, results = lowering.needed_for(roots)
    inputs = tuple(map(lowering.port, program.inputs))
    types = {node.type for node in nodes} | {port.register for port in inputs}
    types = {_PARTS.get(code, code) for code in types}
    every = every_node(program.nodes)
    names = {each.op for each in every} | {each.type for each in (*inputs, *outputs)}
    names |= {node.value for node in nodes if node.op == "call"}
    with_math = {node.type for node in every if node.op in _MATH_COSTS}
    return Body(
        inputs,
        tuple(map(lowering.port, program.scalars)),
        tuple(outputs),
        nodes,
        results,
        lane_bytes=max(map(_bits, types)) // 8,
        reals=tuple((_bits(code), code in with_math) for code in ("f32", "f64") if code in types),
        has_integers=any(node.op == "call" and node.type[0] in "iu" for node in nodes),
        has_rare=not lowering.has_control and any(node.op == "call_rare" for node in nodes),
        cost=sum(map(cost_of, program.nodes)),
        block=planned(nodes, results, _lowered_cost) if lowering.has_control else None,
        headers=tuple(sorted({_HEADERS[name] for name in names & _HEADERS.keys()})),
        has_quotient="quotient" in names,
    )
