"""From an op's checked arguments to convolutions: layouts, overlap, empties and the epilogue."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from registry.core.dtypes import Shape
from registry.core.errors import ArgumentError
from registry.core.keys import Key, Layout
from registry.dispatch import arguments
from registry.dispatch.templated import Job, Variant
from registry.ops import _image
from registry.ops._broadcasts import on_stored
from registry.ops._convolution import cpu, cuda, pointwise, winograd
from registry.ops._convolution.panels import has_pairs, is_tuned
from registry.ops._convolution.problem import Problem
from registry.ops._image import Axis
from registry.tensor.layout import LaidOutArray


def kernels(key: Key) -> list[Variant]:
    if key.isa is None:
        return [cuda.DIRECT, *[cuda.DEPTHWISE] * (key.op != "matmul")]
    return [
        cpu.direct(key),
        *([cpu.direct(key, paired=True)] if has_pairs(key) else ()),
        cpu.depthwise(key),
        *([cpu.depthwise(key, grouped=True)] if is_tuned(key) else ()),
        *pointwise.kernels(key),
        *(winograd.kernels(key) if key.op == "conv2d" else ()),
    ]


def operands(job: Job, required: dict[str, Any], **optional: Any) -> list[Any]:
    """Read the arrays in their common dtype. The weights, the second, keep theirs until packed."""
    named = required | {name: each for name, each in optional.items() if each is not None}
    laid = {name: job.site.laid(each, name) for name, each in named.items()}
    job.choose_dtype(*(each.array for each in laid.values()))
    weights = list(required)[1]
    laid |= {name: on_stored(each, job.converted) for name, each in laid.items() if name != weights}
    return [laid.get(name) for name in (*required, *optional)]


def as_bias(bias: LaidOutArray | None, outputs: int) -> LaidOutArray | None:
    if bias is None:
        return None
    if bias.shape not in ((outputs,), (1, outputs, 1, 1), (outputs, 1, 1), (1, outputs)):
        raise ArgumentError(f"bias has shape {bias.shape}, but there are {outputs} output channels")
    return bias if len(bias.shape) == 4 else LaidOutArray(bias.array.reshape(1, outputs, 1, 1))


def broadcast_residual(
    job: Job, residual: LaidOutArray | None, shape: Shape
) -> LaidOutArray | None:
    if residual is None or residual.shape == shape:
        return residual
    if arguments.broadcast([("residual", residual.shape), ("the result", shape)]) != shape:
        raise ArgumentError(f"residual has shape {residual.shape}, but the result has {shape}")
    return LaidOutArray(
        np.broadcast_to(job.site.unblocked(residual, "residual"), shape, subok=True)
    )


def _with_some_depth(job: Job, problem: Problem) -> Problem:
    """The problem, with one channel of zeros in the place of no taps or no input channels."""
    if problem.weights.size:
        return problem
    n, outputs, height, width = problem.y.shape
    zero = job.site.constant(np.zeros((), job.dtype))
    x = np.broadcast_to(zero, (n, 1, height, width), subok=True)
    weights = np.broadcast_to(zero, (1, 1, outputs, 1, 1, 1), subok=True)
    rows, columns = Axis(height, height), Axis(width, width)
    return problem._replace(x=LaidOutArray(x), weights=weights, rows=rows, columns=columns)


def convolve(
    job: Job,
    whole: Problem,
    parts: Callable[[Problem], Iterable[Problem]] = lambda problem: [problem],
    allows_winograd: bool = False,
) -> None:
    """Launch a convolution. `parts` cuts it, once its tensors are ready, to suit the kernels."""
    if not whole.y.array.size:
        return
    _, groups, outputs, inputs = whole.weights.shape[:4]
    lanes, activation = _image.lanes_of(job.key), whole.activation
    by_lanes = cpu.keeps_lanes(job, whole)
    # Groups that end inside a block are contiguous only with channels last.
    layout = Layout.nhwc if groups > 1 and outputs % lanes and not by_lanes else None
    x, residual, bias = whole.x, whole.residual, whole.bias
    y = _image.writable(job, whole.y, layout)
    if x.first_lane or by_lanes or inputs >= max(lanes, 8):
        x = _image.readable_input(job, x)
    if residual:
        residual = _image.readable(job, residual, "residual", layout)
        in_place = residual.array.shape == y.array.shape and residual.layout == y.layout
        if not (in_place and arguments.same_elements(residual.array, y.array)):
            residual = job.apart(residual, y)
    if bias:
        bias = job.apart(_image.readable(job, bias, "bias") if bias.first_lane else bias, y)

    ready = whole._replace(
        x=job.apart(x, y), y=y, residual=residual, bias=bias, activation=activation.in_kernel(job)
    )
    for part in parts(ready):
        problem = _with_some_depth(job, part).flattened()
        if job.key.isa:
            cpu.run(job, problem, allows_winograd)
        else:
            cuda.run(job, problem)
    activation.finish(job, y)
