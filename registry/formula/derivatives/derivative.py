"""The gradient of a formula, as another formula: reverse-mode differentiation of its trace."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import Shape, is_complex, is_float, is_inexact
from registry.core.errors import ArgumentError, DTypeError
from registry.formula.derivatives import linear_sums, shifts
from registry.formula.formula import Formula
from registry.formula.recorder import loops
from registry.formula.recorder.origins import origin_of
from registry.formula.recorder.primitives import broadcast
from registry.formula.recorder.values import Value
from registry.formula.rules import adjoints, slopes
from registry.formula.rules.functions import as_value
from registry.formula.shapes.sizes import same

#: As an operand of one of these grows without bound, the result settles and the slope goes to 0.
_SATURATING = "divide exp exp2 expm1 power tanh expit erf ndtr arctan arctan2 logaddexp".split()
#: Here the slope goes to 0 too, but the result does not settle.
_DAMPING = "log log2 log10 log1p sqrt cbrt arcsinh arccosh".split()
#: These can overflow, or underflow to 0, at a modest argument.
_EXPONENTIAL = "exp exp2 expm1 sinh cosh power number_power expit ndtr".split()
#: These cannot overflow.
_BOUNDED = (
    "input scalar size constant sin cos tanh expit erf ndtr arcsin arccos arctan arctan2".split()
)
_STEPS = ("floor", "ceil", "trunc", "rint", "floor_divide")
#: Each gives one of its operands. The first operand of `at_least` and `at_most` is a constant.
_CHOICES = ("select", "minimum", "maximum", "at_least", "at_most")
#: Their slopes are finite wherever their operands are, so a tangent of 0 stays 0.
_FINITE = ("add", "subtract", "multiply", "negative", "convert", "abs", "sin", "cos", "loop")
_OVERFLOW = "the gradient after an overflow"


class _Flow(NamedTuple):
    """A gradient that counts only where `live` holds, or everywhere if that is None.

    The choice is made last, so a NaN on the side that `np.where` did not take does no harm.
    """

    value: Any
    live: Any = None
    #: It has come through a saturating function. If it is 0, an overflow before that is harmless.
    saturated: bool = False
    #: It has come through a damping function. Otherwise, a 0 may be that overflow's own doing.
    damped: bool = False

    def settled(self) -> Any:
        return self.value if self.live is None else np.where(self.live, self.value, 0)

    def only(self, where: Any) -> "_Flow":
        return self._replace(live=where if self.live is None else self.live & where)

    def summed(self, shape: Shape, to: Shape) -> "_Flow":
        """The flow into an operand of shape `to`, which was broadcast to `shape`."""
        if same(shape, to):
            return self
        return self._replace(value=linear_sums.summed(self.settled(), shape, to), live=None)

    def joined(self, other: "_Flow") -> "_Flow":
        history = self.saturated or other.saturated, self.damped or other.damped
        if self.live is other.live:
            return _Flow(linear_sums.added(self.value, other.value), self.live, *history)
        everywhere = self.live is None or other.live is None
        live = None if everywhere else self.live | other.live
        return _Flow(self.settled() + other.settled(), live, *history)


def _function_of(result: Value) -> tuple[str, tuple[int, ...]]:
    """The name and the operands of the function whose derivative a node has."""
    recording, node = result.recording, result.node
    name, args = recording.composites.get(result.index, (node.op, node.args))
    if name == node.op or name.startswith("flat"):
        return name, args
    is_known = recording.corrects(f"the gradient of {name.partition(' ')[0]}")
    return (name, args) if is_known else (node.op, node.args)


def _backward(
    flow: _Flow, result: Value, name: str, args: Sequence[int], varying: Collection[int]
) -> Sequence[_Flow | None]:
    """The flow into each operand. Only that into the `varying` nodes is of use."""
    recording, operands = result.recording, [result.recording.at(arg) for arg in args]
    recording.rules.add(f"the gradient of {name}")
    if name in _STEPS:
        return [None] * len(operands)
    if name.rpartition(" ")[2] in _CHOICES:
        return _chosen(flow, name, *operands)
    if name == "checked":
        return [flow]
    if name == "loop":
        found = loops.slopes_of(result, varying, _tangent)
        return [None if k is None else flow._replace(value=_times(flow.value, k)) for k in found]
    if name in adjoints.RULES:
        parts = adjoints.RULES[name](broadcast(flow.settled(), result.shape), result, *operands)
        flow = flow._replace(saturated=flow.saturated and name != "reduce")
        return [
            None if each is None else flow._replace(value=each, live=None)
            for each in ([parts] if isinstance(parts, Value) else parts)
        ]
    is_square = name == "multiply" and args[0] == args[1] and not flow.saturated
    if is_square and recording.given is not None:  # a row's factor is doubled once, not each term
        return [flow._replace(value=flow.value * 2 * operands[0])]
    by_few = (
        name == "divide"
        and recording.given is not None
        and not same(operands[1].shape, result.shape)
    )
    parts = slopes.RULES["divide by few" if by_few else name](flow.value, result, *operands)
    parts = _despite_overflow(flow, result, name, operands, parts)
    flow = flow._replace(
        saturated=flow.saturated or name in _SATURATING, damped=flow.damped or name in _DAMPING
    )
    return [None if each is None else flow._replace(value=each) for each in parts]


def _times(g: Value, slope: Value) -> Any:
    return slopes.guarded(g == 0, g, g * slope.converted(g.dtype))


def _tangent(result: Value, tangents: Mapping[int, Value]) -> Value | None:
    """An elementwise node's tangent. Its slope by an operand is the same in either direction."""
    name, args = _function_of(result)
    if name == "select" and not tangents.keys().isdisjoint(args[1:]):
        zero = result.recording.lift(0, result.dtype)
        sides = (tangents.get(each, zero) for each in args[1:])
        mask = result.recording.at(args[0])
        return result.recording.value(name, result.dtype, mask, *sides, value=result.node.value)
    total = None
    for position, arg in enumerate(args):
        if arg in tangents:
            given = tangents[arg].converted(result.dtype)
            flows = _backward(_Flow(given), result, name, args, tangents)
            if position < len(flows) and (flow := flows[position]) is not None:
                part = flow.settled().converted(result.dtype)
                part = part if name in _FINITE else slopes.guarded(given == 0, given, part)
                total = part if total is None else total + part
    return total


def _chosen(flow: _Flow, name: str, a: Any, b: Any, *_: Any) -> Sequence[_Flow | None]:
    """The flows into the operands of a function that gives one of them, such as `maximum`."""
    if name == "select":
        return None, flow.only(a), flow.only(~a)
    larger = name.endswith(("maximum", "at_least"))
    beats, reaches = (np.greater, np.greater_equal) if larger else (np.less, np.less_equal)
    if name.startswith("clip"):  # at the bound, all goes to the array, as in torch's clamp
        return flow.only(reaches(a, b)), flow.only(beats(b, a))
    corrected = f"the gradient of {'maximum' if larger else 'minimum'}"
    if not name.startswith("flat") and a.recording.corrects(corrected):
        shared = flow._replace(value=np.where(a == b, 0.5 * flow.value, flow.value))
        return shared.only(reaches(a, b)), shared.only(reaches(b, a))
    if name in ("minimum", "maximum"):
        g, tied = flow.value, a == b
        parts = [np.where(beats(*pair), g, np.where(tied, 0.5 * g, 0)) for pair in ((a, b), (b, a))]
        return [flow._replace(value=each) for each in parts]
    return None, flow.only(beats(b, a))  # a is a constant, and the slope at it is 0, as relu's is


def _despite_overflow(flow: _Flow, y: Value, name: str, operands: list[Value], parts: Any) -> Any:
    """The operands' gradients, with 0 for 0 times an overflow whose effect has vanished."""
    recording, g, parts = y.recording, flow.value, [parts] if isinstance(parts, Value) else [*parts]

    def behind(value: Value) -> set[str]:
        nodes, _ = recording.needed_for([value.index])
        return {node.op for node in nodes if node.type != "bool"}

    def may_overflow(value: Value) -> bool:
        while value.node.op in ("convert", "negative", "abs", "as_f16", "as_bf16"):
            value = recording.at(value.node.args[0])
        return is_float(value.dtype) and value.node.op not in _BOUNDED

    if name in slopes.UNBOUNDED:
        # The slope of log(exp(x)) is not 0 where exp overflows. NaN says that it is unknown.
        unknown = flow.damped and not flow.saturated and recording.corrects(_OVERFLOW)
        return parts if unknown else [slopes.guarded(g == 0, g, each) for each in parts]
    if not flow.saturated or name not in ("multiply", "divide", "hypot"):
        return parts
    if name == "divide":
        vanishes = not behind(operands[1]).isdisjoint(_EXPONENTIAL)
        spoiled = [vanishes, vanishes or any(map(may_overflow, operands))]
    elif name == "hypot":
        spoiled = [any(map(may_overflow, operands))] * 2
    else:
        spoiled = [may_overflow(each) for each in operands[::-1]]
    varying = [not behind(each).isdisjoint({"input"}) for each in operands]
    return [
        slopes.guarded(g == 0, g, part)
        if needs and varies and recording.corrects(_OVERFLOW)
        else part
        for part, needs, varies in zip(parts, spoiled, varying, strict=True)
    ]


def gradients(inputs: list[Value], results: list[Value], douts: list[Value]) -> list[Any]:
    """Record each input's gradient, given those of some results.

    As in torch, a complex number's gradient has that of each of its parts in that part's place.
    """
    ends: list[tuple[Value, Value]] = []
    for result, dout in zip(results, douts, strict=True):
        if is_complex(result.dtype):
            own = dout.whole_parts() if is_complex(dout.dtype) else [dout]
            ends += zip(result.whole_parts(), own, strict=False)
        elif is_complex(dout.dtype):
            raise DTypeError(f"dout is {dout.dtype}, but its result is {result.dtype}")
        else:
            ends.append((result, dout))
    parts = [part for x in inputs for part in x.parts()[: 1 + is_complex(x.dtype)]]
    found = iter(_real_gradients(parts, *map(list, zip(*ends, strict=True))))
    return [next(found).joined(next(found)) if is_complex(x.dtype) else next(found) for x in inputs]


def _real_gradients(inputs: list[Value], results: list[Value], douts: list[Value]) -> list[Any]:
    recording = inputs[0].recording
    flows: dict[int, _Flow] = {}
    varying = {each.index for each in inputs}
    idle = set(shifts.cancelling(recording, [each.index for each in results]))
    for index, node in enumerate(recording.nodes):
        # A value that is made from another's bits depends on it through no float.
        name, operands = recording.composites.get(index, ("", ()))
        sources = (*node.args, *(operands if name == "identity" else ()))
        if node.type[0] == "f" and not varying.isdisjoint(sources) and index not in idle:
            varying.add(index)

    def add(index: int, flow: _Flow | None, reader: Value | None = None) -> None:
        """`reader` is the elementwise result that the node was broadcast for, if any."""
        if flow is not None and index in varying:
            operand = recording.at(index)
            if recording.given is not None:
                flow = flow.summed((reader or flow.value).shape, operand.shape)
            flow = flow._replace(value=flow.value.converted(operand.dtype))
            flows[index] = flows[index].joined(flow) if index in flows else flow

    for result, dout in zip(results, douts, strict=True):
        add(result.index, _Flow(_spread(dout, result)), result)
    for index in sorted(varying - {each.index for each in inputs}, reverse=True):
        if index in flows:
            name, args = _function_of(result := recording.at(index))
            parts = _backward(flows[index], result, name, args, varying)
            for arg, flow in zip(args, parts, strict=False):
                add(arg, flow, None if name in adjoints.RULES else result)
    return [
        _spread(flows[x.index].settled().converted(x.dtype), x)
        if x.index in flows
        else np.zeros_like(x)
        for x in inputs
    ]


def _spread(gradient: Value, of: Value) -> Value:
    """A gradient in the shape of its array, if shapes are known."""
    if of.recording.given is None:
        return gradient
    try:
        return broadcast(gradient, of.shape)
    except ValueError:
        raise ArgumentError(
            f"dout has shape {gradient.shape}, but the result has {of.shape}"
        ) from None


def with_arrays(formula: Formula, name: str, count: int) -> inspect.Signature:
    """The formula's parameters, with some more arrays after its own."""
    names = [name] if count == 1 else [f"{name}{k}" for k in range(count)]
    while not formula.signature.parameters.keys().isdisjoint(names):
        names = [f"{name}_" for name in names]
    own = [each.replace(annotation=each.empty) for each in formula.parameters]
    arrays = [each.replace(default=each.empty) for each in own[: formula.arrays]]
    added = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    return inspect.Signature([*arrays, *added, *formula.parameters[formula.arrays :]])


def gradient_signature(formula: Formula, results: int) -> inspect.Signature:
    """The formula's parameters, with a `dout` for each of its results after the arrays."""
    return with_arrays(formula, "dout", results)


def results_of(formula: Formula, values: Sequence[Any]) -> list[Any]:
    """Record a formula's work, and list its results."""
    returned = formula.call(values)
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def pulled_back(inputs: Mapping[int, Value], results: list[Any], douts: list[Value]) -> list[Any]:
    """Record the gradients of inputs, by parameter, with the origins that packs know them by."""
    outputs = [as_value(douts[0].recording, each) for each in results]
    found = gradients(list(inputs.values()), outputs, douts)
    for k, each in zip(inputs, found, strict=True):
        each.origin = origin_of("gradient", k, results, douts)
    return found


def differentiate(formula: Formula, results: int, summed: int | None = None) -> Formula:
    """The formula for each float array's gradient, and that of array `summed` again to add up."""
    count, signature = formula.arrays, gradient_signature(formula, results)

    def gradient(*args: Any, **scalars: Any) -> tuple[Value, ...]:
        values = [*args, *scalars.values()]
        arrays, douts = values[:count], values[count : count + results]
        floats = {
            k: each.copy()
            for k, each in enumerate(arrays)
            if isinstance(each, Value) and is_inexact(each.dtype)
        }
        if not floats:
            raise DTypeError("a gradient needs a float array; convert one with .astype")
        many = results_of(formula, [*arrays, *values[count + results :]])
        if len(many) != results:
            raise DTypeError(f"with these options there are {len(many)} results, not {results}")
        found = dict(zip(floats, pulled_back(floats, many, douts), strict=True))
        return (*found.values(), *([] if summed is None else [found[summed]]))

    gradient.__signature__ = signature  # type: ignore[attr-defined]
    return Formula(gradient, count + results, summed is not None)
