"""Write an operator once; get a tuned C or CUDA kernel for each place and dtype."""

import importlib
from typing import TYPE_CHECKING

from registry import ops
from registry.backends.cpu.features import set_num_threads
from registry.backends.interface import empty_cache
from registry.core import forks as _forks
from registry.core.dtypes import DType
from registry.core.errors import RegistryError
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch.declare import transform
from registry.dispatch.lookup import Kernel, kernels, lookup
from registry.tensor.asarray import asarray
from registry.tensor.batch import TensorList
from registry.tensor.tensor import Tensor

if TYPE_CHECKING:
    from registry.backends.cuda.stream import Stream
    from registry.checking.check import check
    from registry.dispatch.declare_scalar import vectorize
    from registry.dispatch.declare_template import template
    from registry.graph.plan import Plan, compile
    from registry.graph.source import Graph
else:
    _LATER = {
        **dict.fromkeys(("Graph", "Plan", "compile"), "graph.plan"),
        "Stream": "backends.cuda.stream",
        "check": "checking.check",
        "template": "dispatch.declare_template",
        "vectorize": "dispatch.declare_scalar",
    }

    @_forks.postponed()
    def __getattr__(name: str) -> object:
        """These are imported on first use, since they would add a third to the import's time."""
        if name not in _LATER:
            raise AttributeError(f"module 'registry' has no attribute {name!r}")
        return getattr(importlib.import_module(f"registry.{_LATER[name]}"), name)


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
    "check",
    "compile",
    "empty_cache",
    "kernels",
    "lookup",
    "ops",
    "set_num_threads",
    "template",
    "transform",
    "vectorize",
]
