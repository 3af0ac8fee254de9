"""Turns a model's nodes into calls of registry ops, once the shapes of its inputs are known."""

from collections import ChainMap
from functools import partial
from typing import Any, NamedTuple

from registry.core.dtypes import FLOAT32, Array, is_half
from registry.core.errors import (
    ArgumentError,
    ModelError,
    OutOfMemoryError,
    RegistryError,
    UnsupportedError,
)
from registry.core.tape import varying
from registry.graph.assembly import Assembler
from registry.graph.ir import Value, constant
from registry.graph.source import located
from registry.onnx import limits
from registry.onnx.halves import Typed, Widener
from registry.onnx.operators import OPERATORS, Context, Parts, operator

#: What onnx, protobuf and NumPy raise on contents that make no sense.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError)


class Node(NamedTuple):
    """One of a model's nodes. An input or output that is left out has an empty name."""

    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

    @property
    def branches(self) -> list["Body"]:
        return [each for each in self.attributes.values() if isinstance(each, Body)]

    @property
    def reads(self) -> list[str]:
        """The names of its inputs, and of the values around it that its branches use."""
        return [*filter(None, self.inputs), *(k for each in self.branches for k in each.outer)]


class Body(NamedTuple):
    """A graph or a subgraph, with its nodes in an order that they can run in."""

    constants: dict[str, Array]
    nodes: list[Node]
    outputs: list[str]

    @property
    def outer(self) -> list[str]:
        """The names that it uses and does not define."""
        own = {*self.constants, *(name for node in self.nodes for name in node.outputs)}
        used = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return [name for name in dict.fromkeys(used) if name not in own]


def explained(error: RegistryError, where: str) -> RegistryError:
    """The error as one short, printable line, though it may quote a model's names and lists."""
    text = str(located(error, where))
    text = text if text.isprintable() else repr(text)[1:-1]
    return type(error)(text if len(text) <= 1000 else f"{text[:700]} ... {text[-200:]}")


@operator("If", outputs=None, computes=False)
def _if(c: Context, condition: Value, *, then_branch: Body, else_branch: Body) -> Any:
    """Convert If to the branch that is taken. The other may not even fit these shapes."""
    [is_true] = c.numbers(condition)
    results = c.inline(then_branch if is_true else else_branch)
    if len(results) < c.outputs:
        raise ArgumentError(f"it has {c.outputs} outputs, and its branch has {len(results)}")
    return results


class Conversion:
    """Adds one model to a Net that has its inputs."""

    def __init__(self, assembler: Assembler, opset: int) -> None:
        self._assembler, self._opset, self._widener = assembler, opset, Widener(assembler)
        #: The values that follow from constants and shapes alone, and the room left for more.
        self._fixed: set[Value] = set()
        self._folded, self._budget = 0, limits.FOLDED_BYTES

    def outputs_of(self, body: Body) -> dict[str, Value]:
        inputs = self._assembler.net.inputs
        for name, value in inputs.items():
            limits.check_shape(value.shape, f"input {name!r}")
        results = self._inline(ChainMap({k: Typed(v, v.dtype) for k, v in inputs.items()}), body)
        if any(isinstance(each.value, Parts) for each in results):
            raise UnsupportedError("an output that is a sequence is not supported")
        return dict(zip(body.outputs, map(self._widener.rounded, results), strict=True))

    def _inline(self, outer: ChainMap[str, Typed], body: Body) -> list[Typed]:
        values = {name: constant(array, name) for name, array in body.constants.items()}
        self._fixed.update(values.values())
        self._budget += limits.FOLDED_FACTOR * sum(each.nbytes for each in values.values())
        scope = outer.new_child({name: Typed(each, each.dtype) for name, each in values.items()})
        for node in body.nodes:
            where = f"{node.kind} {node.name!r}"
            before = limits.locate.set(partial(explained, where=where))
            try:
                results = self._convert(node, scope)
            except RegistryError as error:
                raise explained(error, where) from error
            except MemoryError as error:
                raise OutOfMemoryError(f"{where}: there is not enough memory for it") from error
            except (*MALFORMED, AttributeError) as error:
                raise explained(ModelError(f"it is malformed ({error})"), where) from error
            finally:
                limits.locate.reset(before)
            scope.maps[0].update(zip(node.outputs, results, strict=True))
        return [scope[name] for name in body.outputs]

    def _convert(self, node: Node, scope: ChainMap[str, Typed]) -> list[Typed]:
        assembler, operator = self._assembler, OPERATORS[node.kind]
        typed = [scope[name] if name else None for name in node.inputs]
        given, inputs = list(filter(None, typed)), [each and each.value for each in typed]
        assembler.name = node.name
        for k, value in enumerate(inputs):
            if (is_sequence := isinstance(value, Parts)) != (operator.takes_sequence and k == 0):
                raise UnsupportedError(f"its input {k} must {'not ' * is_sequence}be a sequence")
        if node.kind in ("Cast", "CastLike") and given and given[0].is_recast:
            inputs[0] = self._widener.rounded(given[0])
        if operator.computes or any(each.is_widened for each in given):
            inputs = [each and self._widener.widened(each) for each in inputs]
        dtypes, inline = [each.dtype for each in given], partial(self._inline, scope)
        context = Context(assembler, self._opset, len(node.outputs), dtypes, inline)
        made = operator.convert(context, *inputs, **node.attributes)
        model = dtypes[operator.like] if operator.like is not None and dtypes else FLOAT32
        results = [
            each
            if isinstance(each, Typed)
            else Typed(each, model if is_half(model) and each.dtype == FLOAT32 else each.dtype)
            for each in (made if isinstance(made, list) else [made])[: len(node.outputs)]
        ]
        for each in results:
            limits.check_shape(each.value.shape, "its result")
        limits.check(assembler.net.count, limits.CALLS, "the number of calls that the graph needs")
        if node.kind == "Shape" or self._fixed.issuperset(scope[k].value for k in node.reads):
            self._fixed.update(each.value for each in results)
            self._folded += sum(k.value.nbytes for k in results if not varying(k.value.shape))
            limits.check(self._folded, self._budget, "the size in bytes of the computed constants")
        return results
