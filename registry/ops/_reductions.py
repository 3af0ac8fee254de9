"""sum, mean, max and softmax."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from registry.codegen.recipe import Recipe
from registry.core.dtypes import FLOATS, NUMBERS, Array, DType
from registry.dispatch.declare import templated
from registry.dispatch.templated import Job, Variant
from registry.ops import _dense
from registry.ops._shapes import as_axes, as_axis_of, as_flag
from registry.tensor.layout import Laid


class Run(NamedTuple):
    length: int
    stride: int


class Reduction(NamedTuple):
    """x is a dense [outer][far][middle][near][inner], where `far` and `near` are reduced."""

    x: Array
    y: Array
    outer: Run
    far: Run
    middle: Run
    near: Run
    inner: int


class Softmax(NamedTuple):
    x: Array
    y: Array
    outer: int
    length: int
    inner: int


_REDUCE = {
    kind: Variant(Recipe("reduce", Reduction, (("kind", kind),))) for kind in ("sum", "mean", "max")
}
_SOFTMAX = Variant(Recipe("softmax", Softmax))


def _runs(x: Array, order: Sequence[int], axes: Sequence[int]) -> list[int]:
    """The sizes of neighbouring axes that are kept, reduced, kept and so on, innermost first."""
    longer = [axis for axis in reversed(order) if x.shape[axis] != 1]
    runs = [math.prod(x.shape[k] for k in own) for _, own in groupby(longer, axes.__contains__)]
    return [1] * bool(longer and longer[0] in axes) + runs


def _reduce(job: Job, given: Any, axis: Any, keepdims: Any) -> Laid:
    [source] = job.inputs(x=given)
    shape, keeps = source.shape, as_flag(keepdims, "keepdims")
    axes = tuple(range(len(shape))) if axis is None else as_axes(shape, axis, "axis")
    kept = tuple(1 if k in axes else size for k, size in enumerate(shape) if keeps or k not in axes)
    result = job.output(kept, source.layout)
    if not result.array.size:
        return result
    # Reducing nothing to the padding would leave NaN or -inf there.
    x, y = _dense.arrays(job, source, result, axes if keeps and source.array.size else [1])
    y = y.reshape([1 if k in axes else size for k, size in enumerate(x.shape)])
    order = _dense.axis_order(x)
    if len(_runs(x, order, axes)) > 5:
        order.sort(key=axes.__contains__)
    inner, *sizes = [*_runs(x, order, axes), 1, 1, 1, 1, 1][:5]
    strides = [x.itemsize * inner * math.prod(sizes[:k]) for k in range(4)]
    near, middle, far, outer = map(Run, sizes, strides)
    x = _dense.contiguous(job, x.transpose(order))
    y = _dense.contiguous_output(job, y.transpose(order))
    job.launch(_REDUCE[job.key.op], Reduction(x, y, outer, far, middle, near, inner))
    return result


@templated((*FLOATS, DType.int32, DType.int64), lambda key: [_REDUCE["sum"]])
def sum(job: Job, x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """The sum over one axis, several or all, in x's dtype."""
    return _reduce(job, x, axis, keepdims)


@templated(FLOATS, lambda key: [_REDUCE["mean"]])
def mean(job: Job, x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """The mean over one axis, several or all. That of nothing is NaN."""
    return _reduce(job, x, axis, keepdims)


@templated(NUMBERS, lambda key: [_REDUCE["max"]])
def max(job: Job, x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """The maximum over one axis, several or all. NaN wins. That of nothing is the lowest value."""
    return _reduce(job, x, axis, keepdims)


@templated(FLOATS, lambda key: [_SOFTMAX])
def softmax(job: Job, x: Any, axis: int = -1) -> Any:
    """exp(x - max) over its sum, along one axis."""
    [source] = job.inputs(x=x)
    axis = as_axis_of(source.shape, axis)
    result = job.output(source.shape, source.layout)
    if result.array.size:
        x, y, order = _dense.in_memory_order(job, *_dense.arrays(job, source, result, [axis]))
        at = order.index(axis)
        sizes = math.prod(x.shape[:at]), x.shape[at], math.prod(x.shape[at + 1 :])
        job.launch(_SOFTMAX, Softmax(x, y, *sizes))
        job.site.settle()
        job.site.zero_padding(result)
    return result
