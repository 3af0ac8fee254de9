"""conv2d and conv2d_transpose."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from registry.core import settings
from registry.core.dtypes import FLOATS, Array, Shape
from registry.core.errors import ArgumentError
from registry.dispatch.declare import templated
from registry.dispatch.templated import Job
from registry.ops import _convolve
from registry.ops._activation import as_activation
from registry.ops._conv_problem import Problem
from registry.ops._image import Axis, as_margins, as_pair, check_image, slide
from registry.ops._shapes import as_flag, as_int
from registry.tensor.layout import Laid

_MOST_PHASES = 4096  # each is a launch


def _is_fixed(job: Job, weight: Laid) -> bool:
    """`bind` packs the weights once. A graph may compute them anew at each run."""
    return not (job.site.plans and weight.array.flags.writeable)


def _grouped(job: Job, weight: Laid, groups: Any, order: str) -> Array:
    """With its first axis cut into groups."""
    shape, count = weight.shape, as_int(groups, "groups", least=1)
    if len(shape) != 4 or 0 in shape[2:]:
        raise ArgumentError(f"weight must have the shape ({order}, height, width), not {shape}")
    if shape[0] % count:
        raise ArgumentError(
            f"weight of shape {shape} has {shape[0]} {order.partition(',')[0]}, "
            f"which {count} groups do not divide"
        )
    with job.site.once_if(_is_fixed(job, weight)):
        array = job.site.unblocked(weight, "weight")
    return array.reshape(1, count, shape[0] // count, *shape[1:])


def _check_channels(x: Shape, weight: Shape, groups: int, inputs: int) -> None:
    if x[1] != groups * inputs:
        raise ArgumentError(
            f"x has {x[1]} channels, but weight of shape {weight} with groups={groups} "
            f"takes {groups * inputs}"
        )


@templated(FLOATS, _convolve.kernels)
def conv2d(
    job: Job,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    residual: Any = None,
    activation: Any = None,
    winograd: bool = True,
) -> Any:
    """activation(conv + bias + residual), with OIHW weights, which `bind` packs once.

    `padding` is an int, (h, w), (top, bottom, left, right), "same" or "valid". `activation` is a
    built-in's name or a one-input transform. `winograd=False` rules out Winograd's algorithm.
    """
    named = {"x": x, "weight": weight}
    x, weight, bias, residual = _convolve.operands(job, named, bias=bias, residual=residual)
    shape, weights = check_image(x, "x"), _grouped(job, weight, groups, "outputs, inputs")
    _check_channels(shape, weight.shape, groups, weight.shape[1])
    rows, columns = slide(shape, weight.shape[2:], stride, padding, dilation)
    shape = (shape[0], weight.shape[0], rows.length, columns.length)
    bias = _convolve.as_bias(bias, shape[1])
    residual = _convolve.broadcast_residual(job, residual, shape)
    epilogue, y = as_activation(activation, job.dtype), job.output(shape, x.layout)
    problem = Problem(
        x, weights, y, rows, columns, bias, residual, epilogue, _is_fixed(job, weight)
    )
    allowed = as_flag(winograd, "winograd") and settings.may_use_winograd()
    _convolve.convolve(job, problem, winograd=allowed)
    return y


def _phases(axis: Axis) -> Iterator[tuple[slice, slice, Axis]]:
    """Outputs a stride apart meet the same taps, as in a convolution with those taps reversed."""
    every = axis.stride // math.gcd(axis.stride, axis.dilation)
    for phase in range(min(axis.stride, axis.length)):
        reach = phase + axis.before
        taps = [t for t in range(axis.window) if (reach - t * axis.dilation) % axis.stride == 0]
        length = len(range(phase, axis.length, axis.stride))
        before = (taps[-1] * axis.dilation - reach) // axis.stride if taps else 0
        gap = axis.dilation * every // axis.stride
        reversed_taps = slice(taps[-1], None, -every) if taps else slice(0)
        own = Axis(axis.size, length, len(taps), 1, gap if len(taps) > 1 else 1, before)
        yield slice(phase, None, axis.stride), reversed_taps, own


def _by_phases(whole: Problem) -> Iterator[Problem]:
    pairs = itertools.product(_phases(whole.rows), _phases(whole.columns))
    for (row, row_taps, rows), (column, column_taps, columns) in pairs:
        y = whole.y.part(2, row).part(3, column)
        residual = whole.residual and whole.residual.part(2, row).part(3, column)
        weights = whole.weights[..., row_taps, column_taps]
        yield replace(whole, y=y, residual=residual, weights=weights, rows=rows, columns=columns)


@templated(FLOATS, _convolve.kernels)
def conv2d_transpose(
    job: Job,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    residual: Any = None,
    activation: Any = None,
) -> Any:
    """The transposed convolution, with conv2d's epilogue.

    Weights are (inputs, outputs / groups, h, w). `padding` crops the result, and `output_padding`
    adds to its bottom and right.
    """
    named = {"x": x, "weight": weight}
    x, weight, bias, residual = _convolve.operands(job, named, bias=bias, residual=residual)
    shape, weights = check_image(x, "x"), _grouped(job, weight, groups, "inputs, outputs")
    _check_channels(shape, weight.shape, groups, weights.shape[2])
    axes = []
    for size, window, step, gap, extra, (before, after) in zip(
        shape[2:],
        weight.shape[2:],
        as_pair(stride, "stride"),
        as_pair(dilation, "dilation"),
        as_pair(output_padding, "output_padding", least=0),
        as_margins(padding),
        strict=True,
    ):
        full = (size - 1) * step + (window - 1) * gap + 1 + extra
        if full <= before + after or not size:
            raise ArgumentError(
                f"x of shape {shape} gives {full} along an axis, and padding crops {before + after}"
            )
        axes.append(Axis(size, full - before - after, window, step, gap, before, after))
    if (phases := axes[0].stride * axes[1].stride) > _MOST_PHASES:
        raise ArgumentError(f"the strides multiply to {phases}, and the limit is {_MOST_PHASES}")
    shape = (shape[0], groups * weight.shape[1], axes[0].length, axes[1].length)
    bias = _convolve.as_bias(bias, shape[1])
    residual = _convolve.broadcast_residual(job, residual, shape)
    epilogue, y = as_activation(activation, job.dtype), job.output(shape, x.layout)
    (rows, columns), fixed = axes, _is_fixed(job, weight)
    problem = Problem(x, weights.swapaxes(2, 3), y, rows, columns, bias, residual, epilogue, fixed)
    _convolve.convolve(job, problem, _by_phases)
    return y
