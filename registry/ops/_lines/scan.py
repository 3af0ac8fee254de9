"""Running totals along an axis."""

import math
from typing import Any, NamedTuple

import numpy as np

from registry.backends.cuda.grid import BLOCK, WARP, Grid, pieces
from registry.codegen.recipe import Recipe
from registry.core.dtypes import Array, DType
from registry.core.keys import Key, Place
from registry.dispatch.declare import template_op
from registry.dispatch.op import dispatcher_of
from registry.dispatch.runner import BUILT_INS
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Traits
from registry.ops import _dense

_DTYPES = DType.float32, DType.float64, DType.int32, DType.int64
_KINDS = ("add", "multiply", "maximum", "minimum", "linear", "and", "or", "xor")
#: On a GPU: the threads that fill it, and the fewest elements that a thread takes of a cut line.
_RESIDENT_THREADS, _LEAST_RUN = 2**17, 32
#: The largest running total, in 8-byte words.
_TOTAL_WORDS = 3


class Scan(NamedTuple):
    """Arrays that are dense [outer][length][inner]. A *line* runs along the middle axis."""

    x: Array
    factors: Array | None
    y: Array
    outer: int
    length: int
    inner: int
    kind: int
    reverse: int
    #: On a GPU, a line is cut into `parts` of `run` elements, each for a team of `along` threads.
    along: int = 1
    parts: int = 1
    run: int = 0
    totals: Array | None = None


def _grid(args: Scan) -> Grid:
    lines = args.outer * args.inner
    blocks = pieces(lines * args.parts * args.along)
    is_cut = args.parts > 1
    return Grid([blocks * is_cut, pieces(lines, BLOCK // WARP) * is_cut, blocks])


_KERNEL = Variant(Recipe("scan", Scan, (("kinds", _KINDS),), grid=_grid), ("scan",))


def kernels(key: Key) -> list[Variant]:
    return [_KERNEL] * (key.dtype in _DTYPES)


def _dealt_to_teams(job: Job, args: Scan) -> Scan:
    """Share a scan among a GPU's threads, so that neighbours read neighbouring memory."""
    lines = args.outer * args.inner
    along = 1 if args.inner >= 8 else min(WARP, 1 << pieces(args.length, 8).bit_length() - 1)
    step = along * _LEAST_RUN
    run = pieces(pieces(args.length, pieces(_RESIDENT_THREADS, lines * along)), step) * step
    parts = pieces(args.length, run)
    totals = job.site.empty((lines, parts, _TOTAL_WORDS), np.dtype("i8")) if parts > 1 else None
    return args._replace(along=along, parts=parts, run=run, totals=totals)


@template_op(_DTYPES, kernels, Traits(arrays=("x", "factors")), part_of="sum")
def scan(job: Job, x: Any, factors: Any = None, *, kind: str, axis: int, reverse: bool) -> Any:
    """Each element combined with all those before it, or with `reverse`, after it.

    The kind "linear" is the recurrence y[i] = factors[i] * y[i - 1] + x[i], with y[0] = x[0].
    """
    x, *others = job.inputs(x=x, **{} if factors is None else {"factors": factors})
    result = job.output(x.shape)
    if result.array.size:
        x, y, order = _dense.in_memory_order(job, x.array, result.array)
        factors = _dense.contiguous(job, others[0].array.transpose(order)) if others else None
        at = order.index(axis)
        sizes = math.prod(x.shape[:at]), x.shape[at], math.prod(x.shape[at + 1 :])
        args = Scan(x, factors, y, *sizes, _KINDS.index(kind), reverse)
        job.launch(_KERNEL, args if job.key.place == Place.cpu else _dealt_to_teams(job, args))
        job.site.settle()
    return result


BUILT_INS["scan"] = dispatcher_of(scan).make_runner
