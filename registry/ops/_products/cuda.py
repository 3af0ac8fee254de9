"""A matmul on a GPU, as a 1 x 1 convolution: rows are pixels and columns are channels."""

import math

import numpy as np

from registry.core.dtypes import Array, Shape
from registry.core.keys import Layout
from registry.dispatch.templated import Job
from registry.ops._broadcasts import stored
from registry.ops._convolution import convolve
from registry.ops._convolution.activation import Activation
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


def run(
    job: Job,
    a: Array,
    b: Array,
    y: Array,
    bias: Array | None,
    residual: Array | None,
    activation: Activation,
    constant: bool,
) -> None:
    """Launch a matmul. The arrays broadcast to y, which only a residual that is y may overlap."""
    b, batch = stored(b, -2), y.shape[:-2]  # a matrix that is broadcast is packed once
    (m, k), n = a.shape[-2:], b.shape[-1]
    shared, count, rows = math.prod(b.shape[:-2]) == 1, math.prod(batch), m
    if shared and stored(a, -2).shape[:-2] == batch:
        count, rows = 1, count * m  # the batch is only more rows
    if (to := viewed_as(y, (count, rows, n))) is None:
        made = job.site.on_the_way_to(LaidOutArray(y), Layout.plain, "the result")
        to = made.array.reshape(count, rows, n)
    stack = (b.shape, (1, k, n)) if shared else ((*batch, k, n), (count, k, n))
    problem = Problem(
        _image(_stacked(job, a, (*batch, m, k), (count, rows, k))),
        _stacked(job, b, *stack).transpose(0, 2, 1)[:, None, :, :, None, None],
        _image(to),
        Axis(1, 1),
        Axis(rows, rows),
        None if bias is None else LaidOutArray(bias[None, :, None, None]),
        None if residual is None else _image(_stacked(job, residual, y.shape, to.shape)),
        activation,
        constant=constant,
    )
    convolve.convolve(job, problem)
