"""sum, mean, max and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.codegen.recipe import Recipe
from registry.core.dtypes import FLOATS, REALS, Array, DType, is_float, limits
from registry.core.keys import Key, Place
from registry.dispatch.declare import template_op
from registry.dispatch.inner_formula import InnerFormula
from registry.dispatch.op import Op
from registry.dispatch.reference import Draw, Reference
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import EITHER_LAYOUT, PLAIN, Role, Traits
from registry.formula.rules.functions import fixed
from registry.formula.rules.reductions import Terms
from registry.formula.rules.softmax import softmax as softmax_rule
from registry.ops import _dense, _lines
from registry.ops._broadcasts import stored
from registry.ops._shapes import as_axes, as_axis_of, as_flag, spares_axis
from registry.tensor.layout import LaidOutArray, memory_order


class Softmax(NamedTuple):
    """The arguments of the CPU's kernel for dense rows."""

    x: Array
    y: Array
    rows: int
    length: int


def _over_last(x: Any, count: Any) -> Terms:
    return Terms(x, tuple(range(-fixed(count), 0)))


def _sum(x: Any, count: int, repeats: int) -> Any:
    """The sum over the last `count` axes, where each term stands for `repeats` of itself."""
    return _over_last(x, count).fold("add", x * repeats)


def _mean(x: Any, count: int) -> Any:
    return _over_last(x, count).mean(x.dtype)


def _max(x: Any, count: int) -> Any:
    return _over_last(x, count).fold("maximum", x)


def _softmax(x: Any) -> Any:
    return softmax_rule(x.recording, x, -1)


_SUM, _MEAN, _MAX = InnerFormula(_sum), InnerFormula(_mean), InnerFormula(_max)
_SOFTMAX = {Place.cpu: InnerFormula(_softmax, ("strided",)), Place.cuda: InnerFormula(_softmax)}
#: It keeps each `exp` in the result, and is faster than the formula on rows of up to a few hundred.
_SOFTMAX_OF_ROWS, _SHORTEST_ROW = Variant(Recipe("softmax", Softmax)), 16
_ALONG_AXES = Traits(
    arrays=("x",),
    blocking=lambda call: EITHER_LAYOUT if spares_axis(call, 1) else PLAIN,
    separates_images=lambda call: spares_axis(call, 0),
)


def _with_axes_last(x: Array, y: Array, axes: Sequence[int]) -> tuple[Array, Array, int]:
    """Views with some axes last and no axis of size 1, and how many of those there now are.

    There is at least one, and x's strides are not negative.
    """
    items = [
        0 if n == 1 else slice(None, None, -1 if k < 0 else 1)
        for n, k in zip(x.shape, x.strides, strict=True)
    ]
    is_last = [k in axes for k, size in enumerate(x.shape) if size != 1]
    order = sorted(range(len(is_last)), key=is_last.__getitem__)
    x, y = (each[(*items, ...)].transpose(order) for each in (x, y))
    count = is_last.count(True)
    return (x, y, count) if count else (x[..., None], y[..., None], 1)


def _launch(job: Job, x: Array, y: Array, axes: Sequence[int], repeats: int) -> None:
    """Reduce x into y, which has size 1 along the reduced axes, as x has along broadcast ones."""
    name, shape = job.key.op, tuple(1 if k in axes else size for k, size in enumerate(x.shape))
    if not x.size:
        nothing = {"sum": 0, "mean": math.nan, "max": limits(job.dtype)[0]}[name]
        job.site.copy(y, job.dtype.type(nothing))
        return
    to = y if y.shape == shape else job.site.empty(shape, job.dtype)
    x, results, count = _with_axes_last(x, to, axes)
    if name == "sum":
        wrapped = repeats if is_float(job.dtype) else int(np.int64(repeats).astype(job.dtype))
        _SUM.run(job, x, count, wrapped, out=results)
    else:
        (_MEAN if name == "mean" else _MAX).run(job, x, count, out=results)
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
    dtypes: Sequence[DType],
    kernels: Callable[[Key], list[Variant]],
    expected: Callable[..., Any],
    formula: Any,
    role: Role | None = None,
) -> Callable[..., Op]:
    traits = _ALONG_AXES._replace(formula=formula, role=role)
    return template_op(
        dtypes,
        lambda key: [*kernels(key), *(_lines.kernels(key) if key.op == "sum" else ())],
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


@_declare((*FLOATS, DType.int32, DType.int64), _SUM.variants, np.sum, _by_method("sum"))
def sum(job: Job, x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """The sum over one axis, several or all, in x's dtype."""
    return _reduce(job, x, axis, keepdims)


@_declare(
    FLOATS,
    _MEAN.variants,
    lambda x, axis: x.sum(axis) / x.shape[axis],
    _by_method("mean"),
    Role.MEAN,
)
def mean(job: Job, x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """The mean over one axis, several or all. That of nothing is NaN."""
    return _reduce(job, x, axis, keepdims)


@_declare(
    [each for each in REALS if not each.startswith("float8")],
    _MAX.variants,
    _expected_max,
    _by_method("max"),
)
def max(job: Job, x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """The maximum over one axis, several or all. NaN wins. That of nothing is the lowest value."""
    return _reduce(job, x, axis, keepdims)


def _has_row_kernel(key: Key) -> bool:
    return key.place == Place.cpu and key.dtype in (DType.float32, DType.float64)


def _softmax_kernels(key: Key) -> list[Variant]:
    return [_SOFTMAX_OF_ROWS] * _has_row_kernel(key) + _SOFTMAX[key.place].variants(key)


def _launch_on_rows(job: Job, x: Array, y: Array) -> None:
    """Softmax along the last axis, where y is contiguous."""
    if not (x.dtype == job.dtype and x.flags.aligned and x.flags.c_contiguous):
        if x.dtype == y.dtype:  # the kernel can work in place, so the result holds the dense copy
            job.site.move(LaidOutArray(y), LaidOutArray(x))
        else:
            job.site.copy(y, x)
        x = y
    job.launch(_SOFTMAX_OF_ROWS, Softmax(x, y, x.size // x.shape[-1], x.shape[-1]))


@_declare(FLOATS, _softmax_kernels, _expected_softmax, _expected_softmax, Role.SOFTMAX)
def softmax(job: Job, x: Any, axis: int = -1) -> Any:
    """exp(x - max) over its sum, along one axis."""
    source = _dense.sole_input(job, x)
    axis = as_axis_of(source.shape, axis)
    result = job.output(source.shape, source.layout)
    if result.array.size:
        x, y = _dense.arrays(job, source, result, [axis])
        order = sorted(memory_order(y), key=axis.__eq__)
        x, y = x.transpose(order), y.transpose(order)
        if _has_row_kernel(job.key) and y.flags.c_contiguous and y.shape[-1] >= _SHORTEST_ROW:
            _launch_on_rows(job, x, y)
        else:
            x = np.broadcast_to(job.converted(LaidOutArray(stored(x))).array, x.shape, subok=True)
            x, y, _ = _with_axes_last(x, y, [x.ndim - 1])
            _SOFTMAX[job.key.place].run(job, x, out=y)
        job.site.settle()
        job.site.zero_padding(result)
    return result
