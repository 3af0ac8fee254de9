"""matmul, as a convolution with a window of one pixel: rows are pixels and columns are channels."""

import math
from functools import partial
from typing import Any

import numpy as np

from registry.core import agreement
from registry.core.dtypes import FLOATS, Array, Shape
from registry.core.errors import ArgumentError
from registry.core.keys import Layout
from registry.dispatch import arguments
from registry.dispatch.declare import template_op
from registry.dispatch.op import dispatcher_of
from registry.dispatch.reference import Draw, Reference
from registry.dispatch.runner import BUILT_INS
from registry.dispatch.templated import Job
from registry.dispatch.traits import Call, Layer, Traits, layer_separates_images
from registry.ops._broadcasts import stored
from registry.ops._convolution import convolve
from registry.ops._convolution.activation import as_activation
from registry.ops._convolution.problem import Problem
from registry.ops._image import Axis
from registry.ops._shapes import viewed_as
from registry.tensor.layout import LaidOutArray


def _stacked(job: Job, array: Array, shape: Shape, stack: Shape) -> Array:
    """Broadcast to `shape`, and then seen as a `stack` of matrices."""
    whole = array if array.shape == shape else np.broadcast_to(array, shape, subok=True)
    view = viewed_as(whole, stack)
    return job.site.copy_of(whole).reshape(stack) if view is None else view


def _image(stack: Array) -> LaidOutArray:
    return LaidOutArray(stack.transpose(0, 2, 1)[:, :, None])


def _separates_images(call: Call) -> bool:
    in_rows = call.args["a"].ndim >= 2 >= call.args["b"].ndim
    return in_rows and layer_separates_images(call, "a", "b")


_TRAITS = Traits(
    arrays=("a", "b", "bias", "residual"),
    ops=("activation",),
    check_labels=agreement.check_product,
    layer=Layer(
        "b",
        channel_axis=lambda call: -1 if call.args["b"].ndim > 1 else None,
        against_weight=lambda call, factors: factors,
    ),
    multiply_adds=lambda call: call.outputs[0].size * call.args["a"].shape[-1],
    separates_images=_separates_images,
)


def _draw(d: Draw) -> Any:
    m, k, n = d.rng.permutation([d.length, d.small(), d.small()]).tolist()
    return (d.array((*(1, 2) * d.image, m, k)), d.array((k, n))), {}


@template_op(
    FLOATS, convolve.kernels, _TRAITS, Reference(partial(np.einsum, "...mk,kn->...mn"), _draw)
)
def matmul(
    job: Job, a: Any, b: Any, bias: Any = None, residual: Any = None, activation: Any = None
) -> Any:
    """activation(a @ b + bias + residual), with NumPy's rules for batches and vectors.

    `bias` has one value for each column, and `residual` broadcasts to the result.
    """
    site = job.site
    a, b, bias, residual = convolve.operands(job, {"a": a, "b": b}, bias=bias, residual=residual)
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-2:][0]:
        raise ArgumentError(
            f"a has shape {a.shape} and b has {b.shape}; a's last axis must match b's last but one"
        )
    left, right = site.unblocked(a, "a"), site.unblocked(b, "b")
    left, right = (
        left[None] if left.ndim == 1 else left,
        right[:, None] if right.ndim == 1 else right,
    )
    batch = arguments.broadcast([("a's batch", left.shape[:-2]), ("b's batch", right.shape[:-2])])
    right = stored(right, -2)  # a matrix that is broadcast is packed once
    (m, k), n = left.shape[-2:], right.shape[-1]
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    bias = convolve.as_bias(bias, n)
    residual = convolve.broadcast_residual(job, residual, shape)
    epilogue, result = as_activation(activation, job.dtype), job.output(shape, a.layout)

    shared, count, rows = math.prod(right.shape[:-2]) == 1, math.prod(batch), m
    if shared and stored(left, -2).shape[:-2] == batch:
        count, rows = 1, count * m  # the batch is only more rows
    y = None if result.block else viewed_as(result.array, (count, rows, n))
    if y is None:
        y = site.on_the_way_to(result, Layout.plain, "the result").array.reshape(count, rows, n)
    x = _stacked(job, left, (*batch, m, k), (count, rows, k))
    stack = (right.shape, (1, k, n)) if shared else ((*batch, k, n), (count, k, n))
    weights = _stacked(job, right, *stack)
    if residual:
        residual = _image(_stacked(job, site.unblocked(residual, "residual"), shape, y.shape))
    fixed = site.plans and right.ndim == 2 and not right.flags.writeable
    weights = job.apart(LaidOutArray(weights), result).array.transpose(0, 2, 1)[
        :, None, :, :, None, None
    ]
    axes = Axis(1, 1), Axis(rows, rows)
    problem = Problem(
        _image(x), weights, _image(y), *axes, bias, residual, epilogue, constant=fixed
    )
    convolve.convolve(job, problem)
    return result


BUILT_INS["matmul"] = dispatcher_of(matmul).make_runner
