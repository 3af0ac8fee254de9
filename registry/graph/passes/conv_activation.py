"""Makes a function of a convolution's result part of that convolution's store."""

from registry.graph.fusion import fuse_activation
from registry.graph.ir import Net


def run(net: Net) -> None:
    for node in net:
        fuse_activation(net, node)
