"""Writing rows at indices that are known only at run time, for graphs."""

from typing import Any, NamedTuple

from registry.backends.cuda.grid import WARP, Grid, pieces
from registry.codegen.recipe import Recipe
from registry.core.dtypes import Array, DType
from registry.dispatch.declare import template_op
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Traits
from registry.ops import _dense

DTYPES = DType.float32, DType.float64, DType.int32, DType.int64
_KINDS = ("assign", "add", "multiply", "maximum", "minimum")
#: The warps that fill a GPU.
_RESIDENT_WARPS = 4096


class Scatter(NamedTuple):
    """All dense: y is (rows, width), `indices` is (length,) and `updates` is (length, width)."""

    y: Array
    indices: Array
    updates: Array
    rows: int
    length: int
    width: int
    kind: int


def _grid(args: Scatter) -> Grid:
    strips = pieces(args.width, WARP)
    owners = min(args.rows, args.length, pieces(_RESIDENT_WARPS, strips))
    return Grid([pieces(owners * strips * WARP)], [owners])


_KERNEL = Variant(Recipe("scatter", Scatter, (("kinds", _KINDS),), grid=_grid))


@template_op(DTYPES, lambda key: [], Traits(arrays=("x", "indices", "updates")), part_of="scatter")
def scatter(job: Job, x: Any, indices: Any, updates: Any, *, kind: str) -> Any:
    """A copy of a matrix, with each row of `updates` in turn combined into the row at its index.

    The indices are int64, and one that is out of range is passed over.
    """
    x, updates = job.inputs(x=x, updates=updates)
    result = job.output(x.shape)
    y = _dense.contiguous_output(job, result.array)
    job.site.copy(y, x.array)
    if y.size and updates.array.size:
        given = job.site.array(indices, "indices"), updates.array
        indices, rows = (_dense.contiguous(job, each) for each in given)
        sizes = y.shape[0], rows.shape[0], rows.shape[1]
        job.launch(_KERNEL, Scatter(y, indices, rows, *sizes, _KINDS.index(kind)))
    job.site.settle()
    return result
