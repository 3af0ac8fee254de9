"""conv2d and conv2d_transpose."""

import math
from functools import partial
from typing import Any

import numpy as np

from registry.core import settings
from registry.core.dtypes import FLOAT32, FLOATS, Array, DType, Shape
from registry.core.errors import ArgumentError
from registry.core.tape import same
from registry.dispatch.declare import template_op
from registry.dispatch.op import Op
from registry.dispatch.reference import Draw, Reference
from registry.dispatch.templated import Job
from registry.dispatch.traits import (
    Blocking,
    Call,
    Layer,
    Rows,
    Traits,
    Window,
    layer_separates_images,
)
from registry.ops import _layer_formulas
from registry.ops._convolution import convolve, phases
from registry.ops._convolution.activation import as_activation
from registry.ops._convolution.problem import Problem, Prologue
from registry.ops._image import (
    Axis,
    as_margins,
    as_pair,
    check_image,
    own_layout,
    slide,
    sliding_rows,
    windows,
)
from registry.ops._shapes import as_flag, as_int
from registry.tensor.layout import LaidOutArray

_MOST_PHASES = 4096  # each is a launch


def _is_fixed(job: Job, weight: LaidOutArray) -> bool:
    """Whether the weights can be packed once: by `bind`, and in a graph if they are constant."""
    return not (job.site.plans and weight.array.flags.writeable)


def _grouped(job: Job, weight: LaidOutArray, groups: Any, order: str) -> Array:
    """The weights as (1, groups, ...), with their first axis cut into the groups."""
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
    x, weight, bias, residual = convolve.operands(job, named, bias=bias, residual=residual)
    shape, weights = check_image(x, "x"), _grouped(job, weight, groups, "outputs, inputs")
    _check_channels(shape, weight.shape, groups, weight.shape[1])
    rows, columns = slide(shape, weight.shape[2:], *geometry)
    shape = (shape[0], weight.shape[0], rows.length, columns.length)
    bias = convolve.as_bias(bias, shape[1])
    residual = convolve.broadcast_residual(job, residual, shape)
    epilogue, y = as_activation(activation, job.dtype), job.output(shape, x.layout)
    return Problem(x, weights, y, rows, columns, bias, residual, epilogue, _is_fixed(job, weight))


def _blocks(call: Call, with_x: bool = True) -> Blocking:
    """A blocked result, with the residual in blocks too unless it is broadcast."""
    x, residual = call.args["x"], call.args["residual"]
    is_whole = residual and same(residual.shape, call.outputs[0].shape)
    wanted = [x] * bool(with_x) + [residual] * bool(is_whole)
    return Blocking(True, [name for name in ("x", "residual") if call.args[name] in wanted])


def _blocking(call: Call) -> Blocking:
    """conv2d's layouts: blocks, but a network's stem reads its few channels as they are."""
    return _blocks(call, with_x=call.args["x"].shape[1] >= 8 or call.args["groups"] != 1)


def _rows(call: Call) -> Rows | None:
    args = call.args
    geometry = args["stride"], args["padding"], args["dilation"]
    return sliding_rows(slide(args["x"].shape, args["weight"].shape[2:], *geometry))


def _prologue_op(call: Call) -> Op | None:
    """The op that adds a prologue to this call, which needs a 1 x 1 window in float32."""
    x, [y] = call.args["x"], call.outputs
    simple = call.args["weight"].shape[1:] == (x.shape[1], 1, 1) and call.args["groups"] == 1
    keeps_size = same(x.shape[2:], y.shape[2:]) and not same(y.shape[2:], (1, 1))
    simple = simple and keeps_size and np.all(np.equal(call.args["stride"], 1))
    return _with_prologue if simple and x.size and x.dtype == y.dtype == FLOAT32 else None


_TRAITS = Traits(
    arrays=("x", "weight", "bias", "residual"),
    ops=("activation",),
    formula=_layer_formulas.conv2d,
    layer=Layer(
        "weight",
        channel_axis=lambda call: 1,
        against_weight=lambda call, factors: factors[:, None, None, None],
        with_prologue=_prologue_op,
    ),
    multiply_adds=lambda call: call.outputs[0].size * math.prod(call.args["weight"].shape[1:]),
    blocking=_blocking,
    separates_images=lambda call: layer_separates_images(call, "x", "weight", "scale", "shift"),
    rows=_rows,
)


def _draw(d: Draw, transposed: bool = False) -> Any:
    shape, size, filters = d.image_shape(3), d.pick(1, 3), d.pick(1, 5, 17)
    x = d.array(shape)
    d.special = False  # padding is a zero, and zero times a weight's NaN is not defined to count
    weight = d.array((*((shape[1], filters) if transposed else (filters, shape[1])), size, size))
    options = {"stride": d.pick(1, 2), "padding": size // 2}
    return (x, weight, d.array((filters,))), options | ({} if transposed else {"winograd": False})


def _expected(x: Array, weight: Array, bias: Array, stride: int, padding: int, **_: Any) -> Any:
    patches = windows(x, weight.shape[2], stride, padding)
    return np.einsum("ncyxij,ocij->noyx", patches, weight) + bias[:, None, None]


@template_op(FLOATS, convolve.kernels, _TRAITS, Reference(_expected, _draw))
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
    convolve.convolve(job, problem, allows_winograd=allowed)
    return problem.y


@template_op(
    [DType.float32],
    convolve.kernels,
    _TRAITS._replace(arrays=(*_TRAITS.arrays, "scale", "shift")),
    part_of="conv2d",
)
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

    def by_image(given: LaidOutArray) -> LaidOutArray:
        shape = (*x.shape[:2], 1, 1)
        if given.shape == shape and not given.first_lane:
            return given
        return LaidOutArray(np.broadcast_to(site.unblocked(given, "scale"), shape))

    prologue = Prologue(scale and by_image(scale), shift and by_image(shift), low, high)
    convolve.convolve(job, problem._replace(x=x, y=y, residual=residual, prologue=prologue))
    return problem.y


def _against_transposed_weight(call: Call, factors: Array) -> Array:
    groups = call.args["groups"]
    return factors.reshape(groups, -1, 1, 1).repeat(call.args["weight"].shape[0] // groups, axis=0)


def _transposed_blocking(call: Call) -> Blocking:
    """conv2d_transpose's layouts: blocks, unless they would be mostly padding, as for a mask."""
    is_narrow = call.outputs[0].shape[1] <= 4 and not call.args["residual"]
    return Blocking(False, parameters=()) if is_narrow else _blocks(call)


def _transposed_rows(call: Call) -> Rows | None:
    """conv2d_transpose's rule for bands, if its windows lie end to end down the image."""
    args, height = call.args, call.outputs[0].shape[2]
    window, (margins, _) = args["weight"].shape[2], as_margins(args["padding"])
    stride, dilation = (as_pair(args[name], name)[0] for name in ("stride", "dilation"))
    rows = args["x"].shape[2]
    if (height, stride, dilation, margins) != (window * rows, window, 1, (0, 0)):
        return None
    return Rows({"x": Window(rows), "residual": Window(height, window, window)}, window)


_TRANSPOSED_TRAITS = _TRAITS._replace(
    formula=_layer_formulas.conv2d_transpose,
    layer=Layer("weight", lambda call: 1, _against_transposed_weight),
    multiply_adds=lambda call: call.args["x"].size * math.prod(call.args["weight"].shape[1:]),
    blocking=_transposed_blocking,
    rows=_transposed_rows,
)


def _expected_transposed(x: Array, weight: Array, bias: Array, stride: int, padding: int) -> Any:
    spread = np.zeros((*x.shape[:2], *((size - 1) * stride + 1 for size in x.shape[2:])), x.dtype)
    spread[:, :, ::stride, ::stride] = x
    turned = weight.transpose(1, 0, 2, 3)[:, :, ::-1, ::-1]
    return _expected(spread, turned, bias, 1, weight.shape[2] - 1 - padding)


@template_op(
    FLOATS,
    convolve.kernels,
    _TRANSPOSED_TRAITS,
    Reference(_expected_transposed, partial(_draw, transposed=True)),
)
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
    x, weight, bias, residual = convolve.operands(job, named, bias=bias, residual=residual)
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
    if (count := axes[0].stride * axes[1].stride) > _MOST_PHASES:
        raise ArgumentError(f"the strides multiply to {count}, and the limit is {_MOST_PHASES}")
    shape = (shape[0], groups * weight.shape[1], axes[0].length, axes[1].length)
    bias = convolve.as_bias(bias, shape[1])
    residual = convolve.broadcast_residual(job, residual, shape)
    epilogue, y = as_activation(activation, job.dtype), job.output(shape, x.layout)
    (rows, columns), fixed = axes, _is_fixed(job, weight)
    problem = Problem(x, weights.swapaxes(2, 3), y, rows, columns, bias, residual, epilogue, fixed)
    phases.convolve_transposed(job, problem)
    return y
