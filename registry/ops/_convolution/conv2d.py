"""conv2d and conv2d_transpose."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from registry.core import settings
from registry.core.dtypes import FLOATS, Array, DType, Shape
from registry.core.errors import ArgumentError
from registry.dispatch.declare import templated
from registry.dispatch.templated import Job, Templated, Templates
from registry.ops._convolution import convolve as _convolve
from registry.ops._convolution import phases as _conv_phases
from registry.ops._convolution.activation import as_activation
from registry.ops._convolution.problem import Problem, Prologue
from registry.ops._image import Axis, as_margins, as_pair, check_image, own_layout, slide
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


def _problem(
    job: Job,
    x: Any,
    weight: Any,
    bias: Any,
    geometry: tuple[Any, Any, Any],
    groups: int,
    residual: Any,
    activation: Any,
) -> Problem:
    named = {"x": x, "weight": weight}
    x, weight, bias, residual = _convolve.operands(job, named, bias=bias, residual=residual)
    shape, weights = check_image(x, "x"), _grouped(job, weight, groups, "outputs, inputs")
    _check_channels(shape, weight.shape, groups, weight.shape[1])
    rows, columns = slide(shape, weight.shape[2:], *geometry)
    shape = (shape[0], weight.shape[0], rows.length, columns.length)
    bias = _convolve.as_bias(bias, shape[1])
    residual = _convolve.broadcast_residual(job, residual, shape)
    epilogue, y = as_activation(activation, job.dtype), job.output(shape, x.layout)
    return Problem(x, weights, y, rows, columns, bias, residual, epilogue, _is_fixed(job, weight))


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
    problem = _problem(
        job, x, weight, bias, (stride, padding, dilation), groups, residual, activation
    )
    allowed = as_flag(winograd, "winograd") and settings.may_use_winograd()
    _convolve.convolve(job, problem, winograd=allowed)
    return problem.y


def _with_prologue(
    job: Job,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    residual: Any,
    activation: Any,
    winograd: bool,
    *,
    scale: Any = None,
    shift: Any = None,
    low: float = -math.inf,
    high: float = math.inf,
) -> Any:
    """A 1 x 1 conv2d of clip(x * scale + shift, low, high), where blocks are vectors of float32."""
    site = job.site
    problem = _problem(
        job, x, weight, bias, (stride, padding, dilation), groups, residual, activation
    )
    layout, y = own_layout(job), problem.y
    x, residual = (
        each and site.in_layout(each, layout, "x") for each in (problem.x, problem.residual)
    )
    if y.layout != layout or not y.is_whole:
        y = site.on_the_way_to(y, layout, "the result")

    def by_image(given: Laid) -> Laid:
        shape = (*x.shape[:2], 1, 1)
        if given.shape == shape and not given.first_lane:
            return given
        return Laid(np.broadcast_to(site.unblocked(given, "scale"), shape))

    prologue = Prologue(scale and by_image(scale), shift and by_image(shift), low, high)
    _convolve.convolve(job, replace(problem, x=x, y=y, residual=residual, prologue=prologue))
    return problem.y


#: For graphs. Its kernel is one of conv2d's.
WITH_PROLOGUE = Templated(Templates("conv2d", _with_prologue, (DType.float32,), _convolve.kernels))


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
    _conv_phases.convolve(job, problem)
    return y
