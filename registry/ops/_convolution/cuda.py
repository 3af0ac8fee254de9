"""Plans a convolution on a GPU, whose kernels address every layout as it is."""

from registry.dispatch.templated import Job
from registry.ops._convolution.problem import Conv, Problem, kernel, launch
from registry.tensor.layout import LaidOutArray

DIRECT, DEPTHWISE = kernel("direct", Conv), kernel("depthwise", Conv)


def run(job: Job, problem: Problem) -> None:
    """The weights become [batch][group][height][width][input][output]; depthwise, groups last."""
    order = (0, 2, 4, 5, 3, 1) if problem.is_depthwise else (0, 1, 4, 5, 3, 2)
    source = problem.weights.transpose(order)
    packed = job.site.empty(source.shape, job.dtype)
    with job.site.once_if(problem.constant):
        job.site.move(LaidOutArray(packed), LaidOutArray(source))
    launch(job, problem, DEPTHWISE if problem.is_depthwise else DIRECT, problem.arguments(packed))
