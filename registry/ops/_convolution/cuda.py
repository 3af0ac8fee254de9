"""Plans a convolution on a GPU, whose kernels address every layout as it is."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from registry.backends.cuda.grid import Grid
from registry.core.dtypes import Array
from registry.dispatch.templated import Job, Variant
from registry.ops import _grids
from registry.ops._convolution.problem import Conv, Problem, kernel, launch
from registry.tensor.layout import LaidOutArray


def _kernel(name: str, grid: Callable[[Any], Grid]) -> Variant:
    recipe, tags = kernel(name, Conv)
    return Variant(replace(recipe, grid=grid), tags)


DIRECT, DEPTHWISE = _kernel("direct", _grids.direct), _kernel("depthwise", _grids.depthwise)


def _packed(job: Job, weights: Array) -> Array:
    packed = job.site.empty(weights.shape, job.dtype)
    job.site.move(LaidOutArray(packed), LaidOutArray(weights))
    return packed


def run(job: Job, problem: Problem) -> None:
    """The weights become [batch][group][height][width][input][output]; depthwise, groups last."""
    order = (0, 2, 4, 5, 3, 1) if problem.is_depthwise else (0, 1, 4, 5, 3, 2)
    packed = job.prepared(problem.constant, _packed, problem.weights.transpose(order))
    launch(job, problem, DEPTHWISE if problem.is_depthwise else DIRECT, problem.arguments(packed))
