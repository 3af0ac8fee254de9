"""Runs, once, the nodes whose inputs are all constants."""

from registry.backends.launcher import as_in_numpy
from registry.graph.assembly import run_now, with_numbers
from registry.graph.ir import Net, constant

#: A result may outgrow its inputs by this much. A larger one is cheaper to compute than to keep.
MAX_GROWTH_BYTES = 2**26
#: And all of them together by this much.
MAX_TOTAL_GROWTH_BYTES = 2**30


def run(net: Net) -> None:
    count, room = 0, MAX_TOTAL_GROWTH_BYTES
    for node in net:
        inputs = node.inputs
        growth = sum(each.nbytes for each in node.outputs) - sum(each.nbytes for each in inputs)
        if all(each.constant is not None for each in inputs) and growth <= min(
            MAX_GROWTH_BYTES, room
        ):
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
