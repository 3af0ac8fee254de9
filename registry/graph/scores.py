"""Reads what a graph does to attention's scores, as the edits that its kernel can make."""

from typing import Any, NamedTuple

from registry.core.dtypes import Shape
from registry.core.tape import same
from registry.dispatch.traits import Role
from registry.graph.ir import COPY, VIEW, OpNode, Value
from registry.graph.patterns import before_expand, is_single, primitive_of, without_ones
from registry.ops._products.attention import Kind

_ARITHMETIC = {"multiply": Kind.MULTIPLY, "divide": Kind.DIVIDE, "add": Kind.ADD}
#: A mask of more conditions is computed by itself.
_MOST_CONDITIONS = 5


class Operand(NamedTuple):
    """A Value, and the shape to give it so that it broadcasts against the scores; or a number."""

    given: Any
    shape: Shape = ()

    def part(self, inner: Any) -> "Operand":
        """An operand of the elementwise node that makes this one, shaped to broadcast alike."""
        if not isinstance(inner, Value):
            return Operand(inner)
        sizes = (*[1] * (self.given.ndim - inner.ndim), *inner.shape)
        own = iter(
            size for size, whole in zip(sizes, self.given.shape, strict=True) if not same(whole, 1)
        )
        return Operand(inner, tuple(1 if same(size, 1) else next(own) for size in self.shape))

    def narrowed(self) -> "Operand":
        """This operand as it was before any nodes that only broadcast it or add axes of one."""
        if not (isinstance(value := self.given, Value) and (node := value.producer)):
            return self
        if smaller := before_expand(value):
            return self.part(smaller).narrowed()
        if node.op is COPY or _only_moves_ones(node) or _takes_all(node):
            return Operand(node.operand, self.shape).narrowed()
        return self


def _only_moves_ones(node: OpNode) -> bool:
    """Whether a node is a reshape that only adds or drops axes of one."""
    is_reshape = node.traits.role is Role.RESHAPE
    return is_reshape and without_ones(node.operand.shape) == without_ones(node.outputs[0].shape)


def _takes_all(node: OpNode) -> bool:
    """Whether a node is a slice that changes nothing."""
    if node.op is not VIEW or "index" not in node.args:
        return False
    is_forwards = all(each.step in (None, 1) for each in node.args["index"])
    return is_forwards and node.operand.shape == node.outputs[0].shape


def operand(given: Any) -> Operand:
    return Operand(given, getattr(given, "shape", ())).narrowed()


class Edit(NamedTuple):
    """One step that the attention kernel applies to the scores, such as a scale or a mask."""

    kind: Kind
    operands: tuple[Operand, ...] = ()
    is_negated: bool = False


def _are_by_query_and_key(x: Operand, y: Operand) -> bool:
    """Whether one operand varies only with the query, and the other only with the key."""
    (rows, columns), (other_rows, other_columns) = ((1, 1, *k.shape)[-2:] for k in (x, y))
    return same((columns, other_rows), (1, 1)) or same((rows, other_columns), (1, 1))


def _conditions(mask: Operand, is_negated: bool, room: int = _MOST_CONDITIONS) -> list[Edit]:
    """Conditions that all hold just where a mask does, so that the mask need not be stored."""
    name, given = primitive_of(mask.given)
    parts = [mask.part(each).narrowed() for each in given]
    kinds = {each.dtype.name for each in given if isinstance(each, Value)}
    if name == "not" and kinds == {"bool"}:
        return _conditions(parts[0], not is_negated, room)
    if name == ("or" if is_negated else "and") and kinds == {"bool"} and room > 1:
        first = _conditions(parts[0], is_negated, room - 1)
        return first + _conditions(parts[1], is_negated, room - len(first))
    if name in ("less", "less_equal") and kinds == {"int64"} and _are_by_query_and_key(*parts):
        flips = name == "less_equal"  # x <= y is not y < x
        return [Edit(Kind.IF_LESS, tuple(parts[:: -1 if flips else 1]), is_negated != flips)]
    return [Edit(Kind.IF, (mask,), is_negated)]


def _added(mask: Operand) -> list[Edit]:
    """The edits that add a mask to the scores. A `where` of two numbers need not be stored."""
    name, given = primitive_of(mask.given)
    if name != "select" or given[0].dtype.kind != "b":
        return [Edit(Kind.ADD, (mask,))]
    condition, x, y = (mask.part(each).narrowed() for each in given)
    inner = primitive_of(condition.given).name
    if is_negated := inner == "or":
        x, y = y, x
    return [*_conditions(condition, is_negated), Edit(Kind.ADD_EITHER, (x, y))]


def edits_between(before: Value, after: Value) -> list[Edit] | None:
    """The edits that turn one value into the next, or None if there are no such edits."""
    name, given = primitive_of(after)
    others = [each for each in given if each is not before]
    if len(others) != len(given) - 1 or after.dtype != before.dtype:
        return None
    if name == "tanh":
        return [Edit(Kind.TANH)]
    if name == "select" and isinstance(given[0], Value) and given[0].dtype.kind == "b":
        conditions = _conditions(operand(given[0]), given[2] is before)
        return [*conditions, Edit(Kind.KEEP, (operand(others[1]),))]
    if name == "add":
        return _added(operand(others[0]))
    if name == "multiply" or (name == "divide" and given[0] is before):
        return [Edit(_ARITHMETIC[name], (operand(others[0]),))]
    return None


def scaling_of(value: Value) -> tuple[Value, Edit] | None:
    """If a value is x times or over one number: x, and the edit that scales the scores alike."""
    name, given = primitive_of(value)
    if name in ("multiply", "divide"):
        for x, factor in [given, given[::-1]][: 2 if name == "multiply" else 1]:
            if isinstance(x, Value) and x.shape == value.shape and is_single(factor):
                return x, Edit(_ARITHMETIC[name], (Operand(factor),))
    return None
