"""The places of elements in a sorted table."""

from typing import Any, NamedTuple

import numpy as np

from registry.backends.cuda.grid import Grid, pieces
from registry.codegen.recipe import Recipe
from registry.core.dtypes import Array, DType
from registry.core.keys import Key
from registry.dispatch.declare import template_op
from registry.dispatch.op import dispatcher_of
from registry.dispatch.runner import BUILT_INS
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Traits
from registry.ops import _dense

_DTYPES = DType.float32, DType.float64, DType.int64


class Search(NamedTuple):
    """The kernel's dense arrays. y holds an int64 for each of the `count` elements of x."""

    table: Array
    x: Array
    y: Array
    length: int
    count: int  # type: ignore[assignment]
    right: int


_KERNEL = Variant(
    Recipe("search", Search, grid=lambda args: Grid([pieces(args.count)])), ("search",)
)


def kernels(key: Key) -> list[Variant]:
    return [_KERNEL] * (key.dtype in _DTYPES)


@template_op(_DTYPES, kernels, Traits(arrays=("table", "x")), part_of="sum")
def search(job: Job, table: Any, x: Any, *, right: bool) -> Any:
    """For each element of x, its place in a sorted table, as `np.searchsorted` gives it."""
    table, x = job.inputs(table=table, x=x)
    result = job.output(x.shape, dtypes=[np.dtype("int64")])
    if count := result.array.size:
        x, y, _ = _dense.in_memory_order(job, x.array, result.array)
        entries = _dense.contiguous(job, table.array)
        job.launch(_KERNEL, Search(entries, x, y, entries.size, count, right))
        job.site.settle()
    return result


BUILT_INS["search"] = dispatcher_of(search).make_runner
