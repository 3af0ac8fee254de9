"""max_pool2d and avg_pool2d."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from registry.codegen.recipe import Recipe
from registry.core.dtypes import FLOATS, Array, Shape
from registry.core.keys import Layout
from registry.core.tape import same
from registry.dispatch.declare import template_op
from registry.dispatch.reference import Draw, Reference
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Blocking, Call, Rows, Traits
from registry.ops import _grids
from registry.ops._broadcasts import on_stored
from registry.ops._dense import sole_input
from registry.ops._image import (
    Axis,
    Image,
    as_pair,
    check_image,
    readable_input,
    slide,
    sliding_rows,
    taps,
    windows,
    writable,
)
from registry.ops._shapes import as_flag
from registry.tensor.layout import LaidOutArray


class Pool(NamedTuple):
    x: Image
    y: Image
    images: int
    rows: Axis
    columns: Axis
    counts_padding: int


_MAX, _MEAN = (
    Variant(Recipe("pool", Pool, (("averages", each),), grid=_grids.pool)) for each in (False, True)
)


def _axes(
    shape: Shape, size: Any, stride: Any, padding: Any, dilation: Any, ceil: Any
) -> list[Axis]:
    window = as_pair(size, "kernel_size")
    stride = window if stride is None else stride
    return slide(shape, window, stride, padding, dilation, as_flag(ceil, "ceil_mode"))


def _rows(call: Call) -> Rows | None:
    x, size, stride, padding, dilation, ceil, *_ = call.args.values()
    axes = _axes(x.shape, size, stride, padding, dilation, ceil)
    return sliding_rows(axes, ceil_mode=ceil and not isinstance(padding, str))  # names override it


def _blocking(call: Call) -> Blocking:
    """A pool's layouts: blocks, except for one plain channel, as they would be mostly padding."""
    [x] = call.inputs
    return Blocking(not same(x.shape[1], 1) or x.layout != Layout.plain)


_TRAITS = Traits(arrays=("x",), blocking=_blocking, separates_images=lambda call: True, rows=_rows)


def _pool(
    job: Job, kernel: Variant, x: Any, geometry: tuple[Any, ...], counts_padding: bool
) -> LaidOutArray:
    source = on_stored(sole_input(job, x), job.converted)
    shape = check_image(source, "x")
    rows, columns = _axes(shape, *geometry)
    result = job.output((*shape[:2], rows.length, columns.length), source.layout)
    if result.array.size:
        y = result
        if shape[1] == 1 and columns == Axis(shape[3], shape[3]) and not (source.block or y.block):
            # One channel would leave lanes idle, so the columns, which do not mix, take its place.
            source, y = (LaidOutArray(each.array.transpose(0, 3, 1, 2)) for each in (source, y))
            rows, columns = Axis(1, 1), rows
        y = writable(job, y)
        images = Image.of(job.apart(readable_input(job, source), y)), Image.of(y)
        job.launch(kernel, Pool(*images, shape[0], rows, columns, counts_padding))
    return result


def _draw(d: Draw) -> Any:
    return (d.array(d.image_shape(3)), d.pick(2, 3), d.pick(1, 2), d.pick(0, 1)), {}


def _expected_max(x: Array, size: int, stride: int, padding: int) -> Any:
    return windows(x, size, stride, padding, fill=-np.inf).max((4, 5))


def _expected_mean(x: Array, *geometry: int) -> Any:
    return windows(x, *geometry).sum((4, 5)) / windows(np.ones_like(x), *geometry).sum((4, 5))


def _max_formula(x: Any, **geometry: Any) -> Any:
    """max_pool2d as a formula. The first of equal elements has the whole gradient, as in torch."""
    rows, columns = _axes(x.shape, *geometry.values())
    for along, axis in (3, columns), (2, rows):
        x = reduce(lambda a, b: np.where((b > a) | (b != b), b, a), taps(x, along, axis, -np.inf))
    return x


def _mean_formula(x: Any, count_include_pad: bool, **geometry: Any) -> Any:
    dtype, x = x.dtype, x.astype(np.result_type(x.dtype, np.float32))
    for along, axis in enumerate(_axes(x.shape, *geometry.values()), 2):
        starts = np.arange(axis.length)[:, None] * axis.stride - axis.before
        read = starts + np.arange(axis.window) * axis.dilation
        low, high = (-axis.before, axis.after) if count_include_pad else (0, 0)
        counts = ((read >= low) & (read < axis.size + high)).sum(1).astype(x.dtype)
        x = reduce(np.add, taps(x, along, axis)) / (counts[:, None] if along == 2 else counts)
    return x.astype(dtype)


@template_op(
    FLOATS,
    lambda key: [_MAX],
    _TRAITS._replace(formula=_max_formula),
    Reference(_expected_max, _draw),
)
def max_pool2d(
    job: Job,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """The maximum of each window, or NaN if it has one. `stride` defaults to `kernel_size`."""
    return _pool(job, _MAX, x, (kernel_size, stride, padding, dilation, ceil_mode), False)


@template_op(
    FLOATS,
    lambda key: [_MEAN],
    _TRAITS._replace(formula=_mean_formula),
    Reference(_expected_mean, _draw),
)
def avg_pool2d(
    job: Job,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Any:
    """The mean of each window. `stride` defaults to `kernel_size`."""
    counts_padding = as_flag(count_include_pad, "count_include_pad")
    return _pool(job, _MEAN, x, (kernel_size, stride, padding, dilation, ceil_mode), counts_padding)
