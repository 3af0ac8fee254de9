"""Where each row's largest or smallest elements are, for graphs."""

import math
from typing import Any, NamedTuple

import numpy as np

from registry.backends.cuda.grid import Grid
from registry.codegen.recipe import Recipe
from registry.core.dtypes import Array, DType
from registry.core.errors import ArgumentError
from registry.dispatch.declare import template_op
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Traits
from registry.ops import _dense

DTYPES = DType.float32, DType.float64, DType.int32, DType.int64


class TopK(NamedTuple):
    """Dense arrays: x is (rows, length), and y is (rows, wanted) of int64."""

    x: Array
    y: Array
    rows: int
    length: int
    wanted: int
    largest: int


_KERNEL = Variant(Recipe("top_k", TopK, grid=lambda args: Grid([args.rows])))


@template_op(DTYPES, lambda key: [], Traits(arrays=("x",)), part_of="top_k")
def top_k(job: Job, x: Any, count: int, largest: bool) -> Any:
    """The positions of the `count` best elements along the last axis, the best first.

    Of equal elements the earlier is better, and NaN is larger than any number.
    """
    [x] = job.inputs(x=x)
    *leading, length = x.shape
    if not 0 <= count <= length:
        raise ArgumentError(f"{count} elements cannot be taken from {length}")
    result = job.output((*leading, count), dtypes=[np.dtype(np.int64)])
    if result.array.size:
        arrays = _dense.contiguous(job, x.array), _dense.contiguous_output(job, result.array)
        job.launch(_KERNEL, TopK(*arrays, math.prod(leading), length, count, largest))
        job.site.settle()
    return result
