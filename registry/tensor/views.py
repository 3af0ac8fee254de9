"""The order in which an array's axes lie in memory."""

import numpy as np

from registry.backends.interface import Executor
from registry.core.dtypes import Array, NumPyType, Shape


def memory_order(array: Array) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def is_dense(array: Array) -> bool:
    """Whether the elements fill one block of memory, in some order of the axes."""
    return array.flags.c_contiguous or array.transpose(memory_order(array)).flags.c_contiguous


def empty(shape: Shape, dtype: NumPyType, like: Array | None, executor: Executor) -> Array:
    """Allocate an array whose axes lie in memory as those of `like`."""
    if like is None or like.flags.c_contiguous:
        return executor.empty(shape, dtype)
    order = memory_order(like)
    return executor.empty(tuple(shape[axis] for axis in order), dtype).transpose(np.argsort(order))
