"""Makes one node of a product, its scales and masks, a softmax and a second product."""

from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import Shape
from registry.core.tape import stays_equal
from registry.dispatch.traits import Role
from registry.graph import patterns, scores
from registry.graph.ir import Net, OpNode, Value, constant, made_by
from registry.graph.passes import dead_code
from registry.graph.patterns import Rewriter, before_expand, before_reshapes, primitive_of
from registry.graph.scores import Edit, Operand
from registry.ops._products.attention import DTYPES, MOST_EDITS, Guard, Kind, attention


class _Factor(NamedTuple):
    """One of q, k and v, as it was before the scales, transposes and repeats that are fused."""

    value: Value
    scalings: list[Edit]
    is_transposed: bool = False
    #: How many heads in a row are copies of each of its own.
    repeats: int = 1


class _Match(NamedTuple):
    """The two products of an attention, and what is done to the scores between them."""

    first: OpNode
    last: OpNode
    #: The batch that the edits' operands broadcast to.
    batch: Shape
    edits: list[Edit]
    guard: Guard


def _is_bare_product(node: OpNode) -> bool:
    if node.traits.role is not Role.MATRIX_PRODUCT or node.outputs[0].dtype.name not in DTYPES:
        return False
    has_epilogue = any(node.args[name] for name in ("bias", "residual", "activation"))
    alike = all(each.ndim > 1 and each.dtype == node.outputs[0].dtype for each in node.inputs)
    return alike and not has_epilogue


def _keeps_matrices(node: OpNode) -> bool:
    """Whether a node only reshapes the batch."""
    is_reshape = node.traits.role is Role.RESHAPE
    return is_reshape and stays_equal(node.operand.shape[-2:], node.outputs[0].shape[-2:])


def _after_nan_guard(net: Net, weights: Value) -> Value | None:
    """The result of where(isnan(weights), 0, weights), if nothing else reads the weights."""
    for result in (node.outputs[0] for node in weights.readers):
        name, given = primitive_of(result)
        if name != "select" or given[2] is not weights or len(weights.readers) != 2:
            continue
        is_guard = primitive_of(given[0]) == ("not_equal", (weights, weights))
        is_zero = patterns.number_in(given[1]) == 0 and stays_equal(result.shape, weights.shape)
        if is_guard and is_zero and patterns.sole_reader(net, given[0]):
            return None if weights in net.outputs.values() else result
    return None


def _match(net: Net, first: OpNode) -> _Match | None:
    """Follow a product's result to a second product, through a softmax."""
    value, edits, guard, batches = first.outputs[0], list[Edit](), None, list[Shape]()
    while True:
        if guard is not None and (guarded := _after_nan_guard(net, value)):
            value, guard = guarded, Guard.ZERO_IF_NAN
        if not (node := patterns.sole_reader(net, value)):
            if guard is not None:
                net.refuse(first, "something else needs the weights")
            return None
        result, role = node.outputs[0], node.traits.role
        if guard is not None and _is_bare_product(node) and node.args["b"] is not value:
            break
        if _keeps_matrices(node):
            pass
        elif guard is not None or not stays_equal(result.shape, value.shape):
            return None
        elif role is Role.SOFTMAX and node.args["axis"] in (-1, value.ndim - 1):
            guard = Guard.NO_GUARD
        elif role is Role.SOFTMAX_OR_ZEROS:
            guard = Guard.ZERO_IF_MASKED
        elif (more := scores.edits_between(value, result)) is not None:
            edits += more
            if any(patterns.without_ones(x.shape[:-2]) for edit in more for x in edit.operands):
                batches.append(value.shape[:-2])
        else:
            return None
        value = result
    batches = batches or [first.outputs[0].shape[:-2]]
    is_whole = node.outputs[0].shape[:-2] == value.shape[:-2] and value.size and node.args["b"].size
    if not is_whole or any(each != batches[0] for each in batches):
        return None
    return _Match(first, node, batches[0], edits, guard)


def _before_transpose(value: Value) -> Value | None:
    """The value whose matrices this one has transposed, perhaps by way of a reshaped batch."""
    inner = value.producer.operand if value.producer and _keeps_matrices(value.producer) else value
    if not (node := made_by(inner, Role.PERMUTE)):
        return None
    if patterns.order_of(node) != (*range(inner.ndim - 2), inner.ndim - 1, inner.ndim - 2):
        return None
    shape = (*value.shape[:-2], value.shape[-1], value.shape[-2])
    sources = node.operand, before_reshapes(node.operand)
    return next((x for x in sources if stays_equal(x.shape, shape)), None)


def _before_repeat(value: Value) -> tuple[Value, int] | None:
    """The heads that this value repeats, as (..., groups, 1, rows, columns), and how many times."""
    whole = before_reshapes(value)
    if whole.ndim != value.ndim + 1 or value.ndim < 3 or not (heads := before_expand(whole)):
        return None
    *batch, groups, repeats, rows, columns = whole.shape
    is_repeat = stays_equal(heads.shape, (*batch, groups, 1, rows, columns))
    is_joined = stays_equal(value.shape, (*batch, groups * repeats, rows, columns))
    return (heads, repeats) if is_repeat and is_joined else None


def _factor(value: Value, scales: bool = True) -> _Factor:
    found = _Factor(value, [])
    while True:
        if scales and (scaling := scores.scaling_of(found.value)):
            found = found._replace(value=scaling[0], scalings=[scaling[1], *found.scalings])
        elif source := _before_transpose(found.value):
            found = found._replace(value=source, is_transposed=not found.is_transposed)
        elif repeat := _before_repeat(found.value):
            return found._replace(value=repeat[0], repeats=repeat[1])
        else:
            return found


def _in_groups(shape: Shape, repeats: int) -> Shape:
    """A shape with its heads as two axes: the groups, and the `repeats` heads of each."""
    if repeats == 1 or len(shape) < 3:
        return shape
    heads = (1, 1) if shape[-3] == 1 else (shape[-3] // repeats, repeats)
    return (*shape[:-3], *heads, *shape[-2:])


def _rewrite(net: Net, match: _Match) -> str | None:
    """Replace the second product, or say why not."""
    first, last, batch, edits, guard = match
    given = first.args["a"], first.args["b"], last.args["b"]
    own = first.outputs[0].shape[:-2], first.outputs[0].shape[:-2], last.outputs[0].shape[:-2]
    if any(whole != batch and x.shape[:-2] != whole for x, whole in zip(given, own, strict=True)):
        return "a factor is broadcast along a batch that is then reshaped"
    factors = [_factor(x, scales=k < 2) for k, x in enumerate(given)]
    repeats = factors[1].repeats if all(whole == batch for whole in own) else 1
    edits = [*factors[0].scalings, *factors[1].scalings, *edits]
    if len(edits) > MOST_EDITS:
        return "its scores go through too many steps"
    made, dtype = Rewriter(net, last), last.outputs[0].dtype

    def array_of(k: int, factor: _Factor) -> Value:
        x = factor.value
        shape = (*(given[k].shape[:-2] if own[k] == batch else batch), *x.shape[-2:])
        if factor.repeats not in (1, repeats):
            x = made.expand(x, (*x.shape[:-3], factor.repeats, *x.shape[-2:]))
        if factor.repeats == 1 or factor.repeats != repeats:
            x = made.reshaped(x, _in_groups(shape, repeats))
        if factor.is_transposed == (k == 1):
            return x
        return made.call("transpose", x, (*range(x.ndim - 2), -1, -2))  # type: ignore[no-any-return]

    def value_of(operand: Operand, kind: Kind) -> Value:
        if isinstance(operand.given, Value):
            return made.reshape(operand.given, _in_groups(operand.shape, repeats))
        kinds: dict[Kind, Any] = {Kind.IF: bool, Kind.IF_LESS: np.int64}
        with np.errstate(over="ignore"):
            return constant(np.array(operand.given, kinds.get(kind, dtype)))

    operands = [value_of(x, edit.kind) for edit in edits for x in edit.operands]
    listed = tuple((int(edit.kind), edit.is_negated, len(edit.operands)) for edit in edits)
    arrays = [array_of(k, factor) for k, factor in enumerate(factors)]
    y = made.call(attention, *arrays, operands, listed, int(guard))
    net.note(f"{first} and {last}, with all between them")
    made.finish(made.reshape(y, last.outputs[0].shape))
    return None


def run(net: Net) -> None:
    found = (_match(net, node) for node in net if _is_bare_product(node))
    if not (matches := {match.last: match for match in found if match}):
        return
    for node in net:
        net.add(node)
        match = matches.get(node)
        if match and match.first not in matches and (why := _rewrite(net, match)):
            net.refuse(match.first, why)
    dead_code.run(net)
