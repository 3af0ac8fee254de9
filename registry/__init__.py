"""Write an operator once; get a tuned C or CUDA kernel for each place and dtype."""

import importlib
from typing import TYPE_CHECKING

from registry import ops
from registry.core.dtypes import DType
from registry.core.errors import RegistryError
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch.declare import transform
from registry.dispatch.kernel import Kernel
from registry.dispatch.lookup import kernels, lookup
from registry.runtime.cpu import set_num_threads
from registry.runtime.stream import Stream
from registry.tensor.asarray import asarray
from registry.tensor.batch import TensorList
from registry.tensor.tensor import Tensor

if TYPE_CHECKING:
    from registry.graph.plan import Plan, compile
    from registry.graph.source import Graph
else:

    def __getattr__(name: str) -> object:
        """Graphs are imported on first use, since they would add a fifth to the import's time."""
        if name not in ("Graph", "Plan", "compile"):
            raise AttributeError(f"module 'registry' has no attribute {name!r}")
        return getattr(importlib.import_module("registry.graph.plan"), name)


__all__ = [
    "DType",
    "Graph",
    "Isa",
    "Kernel",
    "Key",
    "Layout",
    "Place",
    "Plan",
    "RegistryError",
    "Stream",
    "Tensor",
    "TensorList",
    "asarray",
    "compile",
    "kernels",
    "lookup",
    "ops",
    "set_num_threads",
    "transform",
]
