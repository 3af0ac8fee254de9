"""A convolution with a few outputs and a wide window, with neighbouring pixels in its idle lanes.

The last layer of a network that makes an image has three outputs, which fill little of a vector. A
run of pixels is instead taken as one, with their channels side by side under a wider window.
"""

from collections.abc import Callable

from registry.core.dtypes import Array, computed_as
from registry.dispatch.templated import Job
from registry.ops._convolution.panels import pieces
from registry.ops._convolution.problem import Problem, with_repeated_outputs
from registry.ops._image import lanes_of

_NARROWEST_WINDOW = 5


def serves(job: Job, problem: Problem) -> bool:
    (batches, groups, outputs), columns = problem.weights.shape[:3], problem.columns
    is_wide = columns.window >= _NARROWEST_WINDOW and columns.stride == columns.dilation == 1
    has_room = batches == groups == 1 and 2 * outputs <= lanes_of(job.key)
    return is_wide and has_room and not problem.residual


def _staggered(job: Job, weights: Array, run: int) -> Array:
    """The weights for each pixel of a run, each a column further into a wider window of zeros."""
    outputs, *depth, width = weights.shape[2:]
    made = job.site.empty((run, outputs, *depth, width + run - 1), computed_as(job.dtype))
    job.site.clear(made)
    for k in range(run):
        job.site.copy(made[k, ..., k : k + width], weights[0, 0])
    return made.reshape(1, 1, run * outputs, *made.shape[2:])


def run(job: Job, whole: Problem, convolve: Callable[[Job, Problem], None]) -> None:
    """Launch one strided convolution that gives the runs, and copies that spread them."""
    site, (_, outputs, _, width) = job.site, whole.y.shape
    count = min(lanes_of(job.key) // outputs, whole.columns.window)
    weights = job.prepared(whole.constant, _staggered, whole.weights, count)
    columns = whole.columns._replace(
        length=pieces(width, count), window=weights.shape[-1], stride=count
    )
    runs = with_repeated_outputs(job, whole._replace(weights=weights, columns=columns), count)
    convolve(job, runs)
    symbol = site.symbol
    for k in range(count):
        if (to := whole.y.part(3, slice(k, None, count))).array.size:
            own = runs.y.part(1, slice(k * outputs, (k + 1) * outputs))
            site.move(to, own.part(3, slice(to.shape[3])))
    site.symbol = symbol
