"""Write an operator once; get a tuned C or CUDA kernel for each place and dtype."""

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

__all__ = [
    "DType",
    "Isa",
    "Kernel",
    "Key",
    "Layout",
    "Place",
    "RegistryError",
    "Stream",
    "Tensor",
    "TensorList",
    "asarray",
    "kernels",
    "lookup",
    "ops",
    "set_num_threads",
    "transform",
]
