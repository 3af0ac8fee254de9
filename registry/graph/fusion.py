"""Joins elementwise calls into one transform, and one of those to a convolution's epilogue."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from registry.backends import loader
from registry.core.dtypes import DType
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.op import Op, Transform, definition_of, formula_of, traits_of
from registry.dispatch.traits import ELEMENTWISE
from registry.formula import signatures
from registry.formula.formula import Formula
from registry.graph.ir import Net, OpNode, Value, alike
from registry.ops._convolution.activation import as_activation

NO_COMPILER = "the fused kernel would have to be compiled, and there is no compiler to use"
MOST_FUSED_OPS = 32


class _Source(NamedTuple):
    """Where an argument of a fused call comes from: a parameter, an earlier call or an option."""

    parameter: str | None = None
    call: int | None = None
    option: Any = None
    spelling: str = ""  # tells True from 1


@lru_cache(maxsize=1024)
def _transform(calls: tuple[tuple[Any, ...], ...], arrays: int, scalars: int) -> Transform[Any]:
    def function(*inputs: Any, **named: Any) -> Any:
        named.update((f"x{k}", each) for k, each in enumerate(inputs))
        results: list[Any] = []
        for op, sources in calls:
            values = [
                named[own.parameter]
                if own.parameter
                else own.option
                if own.call is None
                else results[own.call]
                for own in sources
            ]
            results.append(formula_of(op).inline(inputs[0].recording, *values))
        return results[-1]

    function.__signature__ = signatures.of_arrays(arrays, scalars)  # type: ignore[attr-defined]
    name = "+".join(op.name for op, _ in calls)
    parts = [traits_of(op) for op, _ in calls]
    traits = ELEMENTWISE._replace(
        fused_ops=sum(each.fused_ops for each in parts),
        checks_integers=any(each.checks_integers for each in parts),
    )
    return Transform(FormulaDefinition(name, tuple(DType), Formula(function), traits=traits))


def joined(nodes: Sequence[OpNode]) -> tuple[Transform[Any], dict[str, Any]]:
    """A transform that gives the last node's result, and its arguments.

    Numbers become run-time scalars, so that layers which differ only in those share a kernel.
    """
    positions = {node.outputs[0]: k for k, node in enumerate(nodes)}
    arrays: dict[Value, str] = {}
    scalars: dict[str, Any] = {}

    def source(argument: Any, special: Sequence[float]) -> _Source:
        if isinstance(argument, Value):
            if argument in positions:
                return _Source(call=positions[argument])
            return _Source(arrays.setdefault(argument, f"x{len(arrays)}"))
        if type(argument) not in (int, float) or argument in special:
            return _Source(option=argument, spelling=repr(argument))
        scalars[name := f"s{len(scalars)}"] = argument
        return _Source(name)

    calls = []
    for node in nodes:
        assert isinstance(node.op, Op)
        definition = formula_of(node.op)
        sources = tuple(source(each, definition.special) for each in node.args.values())
        calls.append((node.op, sources))
    op = _transform(tuple(calls), len(arrays), len(scalars))
    return op, {name: value for value, name in arrays.items()} | scalars


def producer_with_epilogue(value: Any) -> OpNode | None:
    node = value.producer if isinstance(value, Value) else None
    return node if node and node.traits.layer else None


def why_no_activation(node: OpNode) -> str | None:
    """Why an elementwise node is not a function of one array that keeps its type."""
    if len(node.inputs) > 1:
        return "it reads a second array, or a bound that is not constant"
    [x], [y] = node.inputs, node.outputs
    return None if alike(x, y) else "it changes the dtype"


def epilogue(net: Net, conv: OpNode, node: OpNode) -> Any:
    """The layer's activation followed by the node, or a string that says why they cannot fuse."""
    calls, [x] = [node], node.inputs
    if earlier := conv.args["activation"]:
        if traits_of(earlier.func).fused_ops + node.traits.fused_ops > MOST_FUSED_OPS:
            return "the formula would be too large"
        defaults = {each.name: each.default for each in definition_of(earlier.func).parameters}
        sums = Value("sums", x.shape, x.dtype)
        args = defaults | earlier.keywords | {next(iter(defaults)): sums}
        calls.insert(0, OpNode(earlier.func, args, [x], ""))
    assert isinstance(node.op, Op)
    alone = len(calls) == len(node.traits.arrays) == 1
    op, args = (node.op, node.args) if alone else joined(calls)
    activation = partial(
        op, **{name: each for name, each in args.items() if not isinstance(each, Value)}
    )
    ready = as_activation(activation, x.dtype)
    if ready.op and not ready.program:
        return "its formula cannot be inlined in a convolution"
    return NO_COMPILER if ready.op and not loader.can_compile(net.place) else activation


def fuse_activation(net: Net, node: OpNode) -> None:
    """If the node is a function of a convolution's result alone, make it that one's epilogue."""
    if not node.is_elementwise or len(node.inputs) != 1:
        return
    if conv := producer_with_epilogue(node.inputs[0]):
        outcome = net.why_needed(node.inputs[0], node) or why_no_activation(node)
        outcome = outcome or epilogue(net, conv, node)
        if isinstance(outcome, str):
            net.refuse(f"{node} after {conv}", outcome)
        else:
            net.absorb(conv, node, conv.op, conv.args | {"activation": outcome})
