"""Plans a convolution on a GPU, whose kernels address every layout as it is."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from registry.backends.cuda.grid import Grid
from registry.dispatch.templated import Job, Variant
from registry.ops import _grids
from registry.ops._convolution.problem import Conv, Problem, kernel, launch
from registry.tensor.layout import LaidOutArray


def _kernel(name: str, grid: Callable[[Any], Grid]) -> Variant:
    recipe, tags = kernel(name, Conv)
    return Variant(replace(recipe, grid=grid), tags)


DIRECT, DEPTHWISE = _kernel("direct", _grids.direct), _kernel("depthwise", _grids.depthwise)


def run(job: Job, problem: Problem) -> None:
    """The weights become [batch][group][height][width][input][output]; depthwise, groups last."""
    order = (0, 2, 4, 5, 3, 1) if problem.is_depthwise else (0, 1, 4, 5, 3, 2)
    source = problem.weights.transpose(order)
    packed = job.site.empty(source.shape, job.dtype)
    with job.site.once_if(problem.constant):
        job.site.move(LaidOutArray(packed), LaidOutArray(source))
    launch(job, problem, DEPTHWISE if problem.is_depthwise else DIRECT, problem.arguments(packed))
