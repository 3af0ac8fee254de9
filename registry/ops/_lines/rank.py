"""The element of a given rank in each line."""

from typing import Any, NamedTuple

from registry.backends.cuda.grid import BLOCK, Grid, Teams, pieces
from registry.codegen.recipe import Recipe
from registry.core.dtypes import Array, DType
from registry.core.keys import Key
from registry.dispatch.declare import template_op
from registry.dispatch.op import dispatcher_of
from registry.dispatch.runner import BUILT_INS
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Traits
from registry.ops import _dense

_DTYPES = DType.float32, DType.float64


class Rank(NamedTuple):
    """The kernel's arguments. x is dense [lines][length]; `ranks` and y have one for each line."""

    x: Array
    ranks: Array
    y: Array
    lines: int
    length: int


def _grid(args: Rank) -> Grid:
    along = min(BLOCK, 1 << pieces(args.length, 4).bit_length() - 1)
    return Grid([pieces(args.lines, BLOCK // along)], Teams(BLOCK // along, along, 0, 1))


_KERNEL = Variant(Recipe("rank", Rank, grid=_grid), ("rank",))


def kernels(key: Key) -> list[Variant]:
    return [_KERNEL] * (key.dtype in _DTYPES)


@template_op(_DTYPES, kernels, Traits(arrays=("x", "ranks")), part_of="sum")
def rank(job: Job, x: Any, ranks: Any) -> Any:
    """`take_along_axis(sort(x), ranks, -1)`, where `ranks` has size 1 along the last axis."""
    [source], wanted = job.inputs(x=x), job.site.array(ranks, "ranks")
    result = job.output(wanted.shape)
    if lines := wanted.size:
        x, ranks = (_dense.contiguous(job, each) for each in (source.array, wanted))
        y = _dense.contiguous_output(job, result.array)
        job.launch(_KERNEL, Rank(x, ranks, y, lines, source.shape[-1]))
        job.site.settle()
    return result


BUILT_INS["rank"] = dispatcher_of(rank).make_runner
