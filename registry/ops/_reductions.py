"""sum, mean, max and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.codegen.recipe import Recipe
from registry.core.dtypes import FLOATS, REALS, Array, DType, is_float
from registry.dispatch.declare import template_op
from registry.dispatch.op import Op
from registry.dispatch.reference import Draw, Reference
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import EITHER_LAYOUT, PLAIN, Traits
from registry.ops import _dense, _grids, _scan
from registry.ops._broadcasts import stored
from registry.ops._shapes import as_axes, as_axis_of, as_flag, spares_axis
from registry.tensor.layout import LaidOutArray, is_dense, memory_order


class Run(NamedTuple):
    length: int
    stride: int


class Reduction(NamedTuple):
    """A reduction's arguments. Of x's five strided axes, `far` and `near` are reduced.

    y is a dense [outer][middle][inner].
    """

    x: Array
    y: Array
    outer: Run
    far: Run
    middle: Run
    near: Run
    inner: Run
    repeats: int  # of each term, by axes that are broadcast


class Softmax(NamedTuple):
    x: Array
    y: Array
    outer: int
    length: int
    inner: int


_REDUCE = {
    kind: Variant(Recipe("reduce", Reduction, (("kind", kind),), grid=_grids.reduce))
    for kind in ("sum", "mean", "max")
}
_SOFTMAX = Variant(Recipe("softmax", Softmax, grid=_grids.softmax))
_ALONG_AXES = Traits(
    arrays=("x",),
    blocking=lambda call: EITHER_LAYOUT if spares_axis(call, 1) else PLAIN,
    separates_images=lambda call: spares_axis(call, 0),
)


def _merged(x: Array, axes: slice) -> list[Run]:
    """The axes, innermost first, with those that continue one another joined."""
    runs: list[Run] = []
    for run in reversed([*map(Run, x.shape[axes], x.strides[axes])]):
        if runs and run.stride == runs[-1].length * runs[-1].stride:
            runs[-1] = Run(runs[-1].length * run.length, runs[-1].stride)
        elif run.length != 1:
            runs.append(run)
    return runs


def _walk(x: Array, kept: int) -> list[Run] | None:
    """The five axes of a Reduction that keeps x's first `kept`, or None if that needs more."""
    single = Run(1, x.itemsize)
    if not x.size:
        return [single, single, single, Run(0, 0), Run(math.prod(x.shape[:kept]), 0)]
    results, terms = _merged(x, slice(kept)), _merged(x, slice(kept, None))
    if results and terms and terms[0].stride < results[0].stride:
        results.insert(0, single)  # neighbours in memory are terms of one result
    if len(results) > 3 or len(terms) > 2:
        return None
    (inner, middle, outer), (near, far) = [*results, *[single] * 3][:3], [*terms, *[single] * 2][:2]
    return [outer, far, middle, near, inner]


def _launch(job: Job, x: Array, y: Array, axes: Sequence[int], repeats: int) -> None:
    """Reduce x into y, which has size 1 along the reduced axes, as x has along broadcast ones."""
    if min(x.strides, default=0) < 0:
        forwards = tuple([slice(None, None, -1 if stride < 0 else 1) for stride in x.strides])
        x, y = x[forwards], y[forwards]
    order = memory_order(x)
    order.sort(key=axes.__contains__)
    x, y, count = x.transpose(order), y.transpose(order), x.ndim - len(axes)
    if (walk := _walk(x, count)) is None:
        x = _dense.contiguous(job, x)
        walk = _walk(x, count)
    assert walk is not None
    outer, far, middle, near, inner = walk
    shape = (*x.shape[:count], *y.shape[count:])
    to = y if y.shape == shape and y.flags.c_contiguous else job.site.empty(shape, job.dtype)
    job.launch(_REDUCE[job.key.op], Reduction(x, to, outer, far, middle, near, inner, repeats))
    if to is not y:
        job.site.move(LaidOutArray(y), LaidOutArray(np.broadcast_to(to, y.shape, subok=True)))


def _reduce(job: Job, given: Any, axis: Any, keepdims: Any) -> LaidOutArray:
    source = _dense.sole_input(job, given)
    shape, keeps = source.shape, as_flag(keepdims, "keepdims")
    axes = tuple(range(len(shape))) if axis is None else as_axes(shape, axis, "axis")
    kept = tuple(1 if k in axes else size for k, size in enumerate(shape) if keeps or k not in axes)
    result = job.output(kept, source.layout)
    if not result.array.size:
        return result
    if source.array.size and not source.block:
        source = source.holding(stored(source.array))
    repeats = math.prod(shape[k] for k in axes if source.shape[k] != shape[k])
    # Reducing nothing to the padding would leave NaN or -inf there.
    along = axes if keeps and source.array.size else [1]
    x, y = _dense.arrays(job, job.converted(source), result, along)
    y = y if keeps else y[(*[None if k in axes else slice(None) for k in range(len(shape))], ...)]
    _launch(job, x, y, axes, repeats)
    return result


def _declare(
    dtypes: Sequence[DType], kernel: Variant, expected: Callable[..., Any], formula: Any
) -> Callable[..., Op]:
    traits = _ALONG_AXES._replace(formula=formula)
    return template_op(
        dtypes,
        lambda key: [kernel, *(_scan.kernels(key) if key.op == "sum" else ())],
        traits,
        Reference(expected, Draw.along_axis),
    )


def _by_method(name: str) -> Callable[..., Any]:
    """A reduction's formula, which calls the array's method."""

    def formula(x: Any, axis: Any, keepdims: bool) -> Any:
        axes = None if axis is None else as_axes(x.shape, axis, "axis")
        return getattr(x, name)(axes, keepdims=keepdims).astype(x.dtype)

    return formula


def _expected_max(x: Array, axis: int) -> Any:
    return x.max(axis, initial=-np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min)


def _expected_softmax(x: Array, axis: int) -> Any:
    terms = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return terms / terms.sum(axis, keepdims=True)


@_declare((*FLOATS, DType.int32, DType.int64), _REDUCE["sum"], np.sum, _by_method("sum"))
def sum(job: Job, x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """The sum over one axis, several or all, in x's dtype."""
    return _reduce(job, x, axis, keepdims)


@_declare(FLOATS, _REDUCE["mean"], lambda x, axis: x.sum(axis) / x.shape[axis], _by_method("mean"))
def mean(job: Job, x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """The mean over one axis, several or all. That of nothing is NaN."""
    return _reduce(job, x, axis, keepdims)


@_declare(
    [each for each in REALS if not each.startswith("float8")],
    _REDUCE["max"],
    _expected_max,
    _by_method("max"),
)
def max(job: Job, x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """The maximum over one axis, several or all. NaN wins. That of nothing is the lowest value."""
    return _reduce(job, x, axis, keepdims)


@_declare(FLOATS, _SOFTMAX, _expected_softmax, _expected_softmax)
def softmax(job: Job, x: Any, axis: int = -1) -> Any:
    """exp(x - max) over its sum, along one axis."""
    source = _dense.sole_input(job, x)
    axis = as_axis_of(source.shape, axis)
    result = job.output(source.shape, source.layout)
    if result.array.size:
        x, y = _dense.arrays(job, source, result, [axis])
        is_ready = x.dtype == job.dtype and x.flags.aligned and is_dense(x)
        order = _dense.axis_order(x if is_ready else y)
        x, y = x.transpose(order), _dense.contiguous_output(job, y.transpose(order))
        if not is_ready:  # the kernel can work in place, so the result holds the dense copy
            if x.dtype == y.dtype:
                job.site.move(LaidOutArray(y), LaidOutArray(x))
            else:
                job.site.copy(y, x)
            x = y
        at = order.index(axis)
        sizes = math.prod(x.shape[:at]), x.shape[at], math.prod(x.shape[at + 1 :])
        job.launch(_SOFTMAX, Softmax(x, y, *sizes))
        job.site.settle()
        job.site.zero_padding(result)
    return result
