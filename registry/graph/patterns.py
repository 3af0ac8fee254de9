"""What the passes that look for a pattern of nodes share."""

from typing import Any, NamedTuple

from registry.core.dtypes import Shape
from registry.core.errors import RegistryError
from registry.core.tape import same
from registry.dispatch.op import Op, formula_of
from registry.dispatch.traits import Role
from registry.formula.formula import Option, is_option
from registry.graph.assembly import Assembler
from registry.graph.ir import COPY, VIEW, Net, OpNode, Value, made_by


class Primitive(NamedTuple):
    """One operation of a traced formula, such as `select`. Its operands are Values or numbers."""

    name: str = ""
    operands: tuple[Any, ...] = ()


def primitive_of(value: Any) -> Primitive:
    """The one elementwise operation that makes a value, if any, whatever the op is called."""
    node = value.producer if isinstance(value, Value) else None
    if not (node and node.is_elementwise and isinstance(node.op, Op)):
        return Primitive()
    arguments = list(node.args.values())
    like = next((each for each in node.inputs if each.dtype.kind != "b"), value).dtype
    kinds = [
        each.dtype if isinstance(each, Value) else Option(each) if is_option(each) else like
        for each in arguments[: len(node.traits.arrays)]
    ]
    if len(kinds) < len(arguments):
        return Primitive()
    try:
        trace = formula_of(node.op).formula.trace(tuple(kinds))
    except RegistryError:
        return Primitive()
    *inputs, last = trace.program.nodes
    if trace.captured or trace.checks or any(each.op != "input" for each in inputs):
        return Primitive()
    ports = zip(trace.program.inputs, trace.sources, strict=True)
    named = {port.name: arguments[source] for port, source in ports}
    return Primitive(last.op, tuple(named[inputs[k].value] for k in last.args))


def is_single(operand: Any) -> bool:
    """Whether an operand is a number, or an array of one element."""
    return not isinstance(operand, Value) or same(operand.size, 1)


def without_ones(shape: Shape) -> list[int]:
    """The sizes, but for those that are always 1."""
    return [size for size in shape if not same(size, 1)]


def number_in(operand: Any) -> float | None:
    """The number that an operand is, if it is one that is known now."""
    if not isinstance(operand, Value):
        return float(operand)
    is_known = operand.constant is not None and operand.size == 1
    return float(operand.constant.ravel()[0]) if is_known else None  # type: ignore[union-attr]


def sole_reader(net: Net, value: Value) -> OpNode | None:
    """The node that reads a value, if nothing else needs it."""
    reader = next(iter(value.readers), None)
    return reader if reader and not net.why_needed(value, reader) else None


def before_reshapes(value: Value) -> Value:
    """The value that this one is a reshape of, through any number of reshapes."""
    while node := made_by(value, Role.RESHAPE):
        value = node.operand
    return value


def before_expand(value: Value) -> Value | None:
    """The smaller value that this one is a broadcast copy of, if it is one."""
    view = value.producer.operand.producer if value.producer and value.producer.op is COPY else None
    return view.operand if view and view.op is VIEW and view.args.keys() == {"x"} else None


def order_of(permute: OpNode) -> tuple[int, ...]:
    """For each axis of a transpose's result, the axis of its input."""
    rank, order = permute.operand.ndim, permute.args["perm"]
    return tuple(int(k) % rank for k in (range(rank)[::-1] if order is None else order))


class Rewriter(Assembler):
    """Adds nodes in the place of one. The pass must call `net.add` on every node, in order."""

    def __init__(self, net: Net, replaced: OpNode) -> None:
        super().__init__(net, {})
        self.name, self._replaced = replaced.name, replaced

    def reshaped(self, value: Value, shape: Shape) -> Value:
        """A value in another shape, by one reshape at most."""
        return value if same(value.shape, shape) else self.reshape(before_reshapes(value), shape)

    def finish(self, made: Value) -> None:
        """Let a new value take the place of the replaced node's result."""
        [old], node = self._replaced.outputs, made.producer
        assert node
        self.net.remove(self._replaced)
        node.outputs, old.producer, old.parent, old.view = [old], node, made.parent, made.view
