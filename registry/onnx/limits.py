"""What a model may ask for. Each is far above real use, and is checked before the work is done."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import onnx

from registry.core.errors import ModelError
from registry.core.tape import present, refuse_if

NODES = 50_000
#: Inputs, outputs and attributes, summed over the graph and its nodes.
REFERENCES = 400_000
#: The registry's own calls and views, of which one node may become many.
CALLS = 200_000
RANK = 32
#: The graph's outputs, a node's inputs or outputs, or the numbers in an attribute or a shape input.
LIST = 4096
#: Gather's indices, and the runs of consecutive ones among them, each of which is a copy.
INDICES, INDEX_RUNS = 2**20, 2**14
#: A window's size, stride, dilation or padding, times a tensor's bytes, stays inside 63 bits.
WINDOW, ELEMENTS = 2**24, 2**34
#: The length of a Fourier transform, whose matrix has its square.
TRANSFORM = 4096
#: The inputs that a Resize reads for one line of its result, unless it is the built-in's.
TAPS = 2**24
#: How deep a model's own functions may call each other, and the bytes that their calls become.
NESTING, INLINED_BYTES = 64, 2**28
#: Constants that a model computes may total this, and so many times those that it stores.
FOLDED_BYTES, FOLDED_FACTOR = 2**31, 8


#: Adds to an error the node that is being converted.
locate: ContextVar[Callable[[ModelError], Exception]] = ContextVar("locate")


def _past(amount: int, limit: int, what: str, located: Any = None) -> Exception:
    error = ModelError(f"{what} is {amount:,}, which is past the limit of {limit:,}")
    return located(error) if located else error


def check(amount: int, limit: int, what: str) -> None:
    """If the amount follows from the inputs' sizes, a later run checks it with no conversion."""
    if present(amount) > limit:
        raise _past(amount, limit, what)
    refuse_if(amount > limit, _past, amount, limit, what, locate.get(None))


def check_shape(shape: Sequence[int | None], what: str) -> None:
    """Refuse a shape that is too large. Empty axes are left out, as the rest make the strides."""
    check(len(shape), RANK, f"the rank of {what}")
    sizes = [size for size in shape if size]
    if any(size < 0 for size in sizes):
        raise ModelError(f"{what} has a negative size in its shape {tuple(shape)}")
    check(math.prod(sizes), ELEMENTS, f"the number of elements in {what}")


def check_graphs(graphs: Sequence[onnx.GraphProto]) -> None:
    """Check a model's graph and its subgraphs together."""
    check(sum(len(each.node) for each in graphs), NODES, "the number of nodes")
    check(max(len(each.output) for each in graphs), LIST, "the number of outputs")
    total = sum(len(each.input) + len(each.output) + len(each.initializer) for each in graphs)
    for node in (node for each in graphs for node in each.node):
        inputs, outputs = len(node.input), len(node.output)
        check(max(inputs, outputs), LIST, "the number of one node's inputs or outputs")
        total += inputs + outputs + len(node.attribute)
    check(total, REFERENCES, "the number of inputs, outputs and attributes")
