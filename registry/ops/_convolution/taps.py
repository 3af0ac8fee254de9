"""A widely dilated convolution as a sum of 1 x 1 ones, which leave out the padding.

With a dilation near the image's size, most of a window's taps lie in the padding for most outputs.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from registry.core.tape import greatest, least, one_step
from registry.dispatch.templated import Job
from registry.ops._convolution.activation import Activation
from registry.ops._convolution.problem import Problem
from registry.ops._image import Axis, own_layout
from registry.tensor.layout import LaidOutArray

#: Each tap is a launch.
_MOST_TAPS = 25
#: Reading and writing a partial sum takes as long as multiplying this many more input channels.
_CHANNELS_FOR_A_SUM = 24


def _reach(axis: Axis, tap: int) -> tuple[slice, slice]:
    """The outputs for which a tap is not in the padding, and the inputs that they read with it."""
    shift = tap * axis.dilation - axis.before
    first = greatest(-shift, 0)
    end = greatest(least(axis.length, axis.size - shift), first)
    return slice(first, end), slice(first + shift, end + shift)


def _lengths(axis: Axis) -> list[int]:
    return [own.stop - own.start for own, _ in (_reach(axis, k) for k in range(axis.window))]


def share_of_work(axes: Sequence[Axis], inputs: int) -> float:
    """The time of going tap by tap, over that of whole windows. It is 1 if that is no quicker."""
    is_dilated = any(each.dilation > 1 for each in axes) and all(each.stride == 1 for each in axes)
    if not is_dilated or math.prod(each.window for each in axes) > _MOST_TAPS:
        return 1
    if any(_lengths(each)[each.window // 2] != each.length for each in axes):
        return 1
    inside = math.prod(sum(_lengths(each)) / (each.window * each.length) for each in axes)
    return min(inside * (1 + _CHANNELS_FOR_A_SUM / inputs), 1)


@one_step
def _is_quicker(rows: Axis, columns: Axis, inputs: int) -> bool:
    return share_of_work((rows, columns), inputs) < 1


def serves(problem: Problem) -> bool:
    is_dilated = problem.rows.dilation * problem.columns.dilation > 1
    return is_dilated and bool(_is_quicker(problem.rows, problem.columns, problem.weights.shape[3]))


def _one_tap(whole: Problem, i: int, j: int, sums: LaidOutArray, y: LaidOutArray) -> Problem:
    (rows, x_rows), (columns, x_columns) = _reach(whole.rows, i), _reach(whole.columns, j)
    height, width = rows.stop - rows.start, columns.stop - columns.start
    return whole._replace(
        x=whole.x.part(2, x_rows).part(3, x_columns),
        weights=whole.weights[..., i : i + 1, j : j + 1],
        y=y.part(2, rows).part(3, columns),
        residual=sums.part(2, rows).part(3, columns),
        rows=Axis(height, height),
        columns=Axis(width, width),
    )


def split(job: Job, whole: Problem) -> Iterator[Problem]:
    """The outer taps add to partial sums. The middle one reaches every output, and finishes it."""
    sums = job.site.laid_empty(whole.y.shape, job.dtype, own_layout(job))
    if whole.residual:
        job.site.move(sums, whole.residual)
    else:
        job.site.clear(sums.array)
    middle = whole.rows.window // 2, whole.columns.window // 2
    partial = whole._replace(bias=None, activation=Activation())
    for tap in itertools.product(range(whole.rows.window), range(whole.columns.window)):
        if tap != middle and (part := _one_tap(partial, *tap, sums, sums)).y.array.size:
            yield part
    yield _one_tap(whole, *middle, sums, whole.y)
