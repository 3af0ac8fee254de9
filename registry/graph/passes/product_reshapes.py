"""Moves a reshape of a product's rows to its input, so that what follows can be its epilogue."""

from registry.core.tape import stays_equal
from registry.dispatch.traits import Role
from registry.graph.ir import Net, OpNode, made_by
from registry.graph.passes import dead_code
from registry.graph.patterns import Rewriter, sole_reader


def _product_before(net: Net, node: OpNode) -> OpNode | None:
    """The product by a matrix whose rows this node reshapes for an elementwise one."""
    if node.traits.role is not Role.RESHAPE:
        return None
    x, [y] = node.operand, node.outputs
    product = made_by(x, Role.MATRIX_PRODUCT)
    if not (product and sole_reader(net, x) and any(each.is_elementwise for each in y.readers)):
        return None
    has_rows = product.args["b"].ndim == 2 and stays_equal(y.shape[-1:], x.shape[-1:])
    return product if has_rows and not product.args["residual"] else None


def run(net: Net) -> None:
    if not any(_product_before(net, node) for node in net):
        return
    for node in net:
        net.add(node)
        if product := _product_before(net, node):
            made, a, [y] = Rewriter(net, node), product.args["a"], node.outputs
            args = product.args | {"a": made.reshaped(a, (*y.shape[:-1], a.shape[-1]))}
            net.absorb(product, node, product.op, args)
            net.add(node)
            y.parent = y.view = None
    dead_code.run(net)
