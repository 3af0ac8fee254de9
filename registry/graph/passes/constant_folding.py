"""Runs, once, the nodes whose inputs are all constants."""

import math

from registry.backends.launcher import as_in_numpy
from registry.graph.assembly import run_now, varies, with_numbers
from registry.graph.ir import Net, OpNode, constant

#: A result may outgrow its inputs by this much. A larger one is cheaper to compute than to keep.
MAX_GROWTH_BYTES = 2**26
#: All the results together may outgrow their inputs by this much.
MAX_TOTAL_GROWTH_BYTES = 2**30


def _growth(node: OpNode) -> float:
    """The bytes that folding it adds, which is infinite unless its results are always the same."""
    inputs = node.inputs
    if any(each.constant is None for each in inputs) or varies(node):
        return math.inf
    return sum(each.nbytes for each in node.outputs) - sum(each.nbytes for each in inputs)


def run(net: Net) -> None:
    count, room = 0, float(MAX_TOTAL_GROWTH_BYTES)
    for node in net:
        if (growth := _growth(node)) <= min(MAX_GROWTH_BYTES, room):
            results = run_now(node, lambda value: value.constant)  # type: ignore[arg-type,return-value]
            for value, array in zip(node.outputs, results, strict=True):
                value.constant = constant(
                    array if array.flags.c_contiguous else as_in_numpy(array.copy)
                ).constant
                value.producer = value.parent = value.view = None
            net.remove(node)
            count, room = count + 1, room - max(growth, 0)
        elif node.is_elementwise:
            net.change(node, node.op, with_numbers(node))
    if count:
        net.note(f"{count} nodes computed ahead")
