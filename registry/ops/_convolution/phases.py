"""A transposed convolution as ordinary ones, one for each phase of its stride."""

import itertools
import math
from collections.abc import Iterator

from registry.core.dtypes import Array
from registry.core.tape import least
from registry.dispatch.templated import Job
from registry.ops._convolution import convolve
from registry.ops._convolution.problem import Problem, with_repeated_outputs
from registry.ops._image import Axis, lanes_of


def _phases(axis: Axis) -> Iterator[tuple[slice, slice, Axis]]:
    """Split an axis into phases: outputs a stride apart, which meet the same taps in reverse."""
    every = axis.stride // math.gcd(axis.stride, axis.dilation)
    for phase in range(least(axis.stride, axis.length)):
        reach = phase + axis.before
        taps = [t for t in range(axis.window) if (reach - t * axis.dilation) % axis.stride == 0]
        length = -(-(axis.length - phase) // axis.stride)
        before = (taps[-1] * axis.dilation - reach) // axis.stride if taps else 0
        gap = axis.dilation * every // axis.stride
        reversed_taps = slice(taps[-1], None, -every) if taps else slice(0)
        own = Axis(axis.size, length, len(taps), 1, gap if len(taps) > 1 else 1, before)
        yield slice(phase, None, axis.stride), reversed_taps, own


def _by_phases(whole: Problem) -> Iterator[Problem]:
    pairs = itertools.product(_phases(whole.rows), _phases(whole.columns))
    for (row, row_taps, rows), (column, column_taps, columns) in pairs:
        y = whole.y.part(2, row).part(3, column)
        residual = whole.residual and whole.residual.part(2, row).part(3, column)
        weights = whole.weights[..., row_taps, column_taps]
        yield whole._replace(y=y, residual=residual, weights=weights, rows=rows, columns=columns)


def _has_idle_lanes(job: Job, whole: Problem) -> bool:
    """Whether it has so few outputs that its phases, which are all alike, should share vectors."""
    axes, (_, groups, outputs, inputs) = (whole.rows, whole.columns), whole.weights.shape[:4]
    alike = all(
        axis.dilation == 1
        and axis.window % axis.stride == 0
        and axis.before + axis.length <= (axis.size - 1) * axis.stride + axis.window
        for axis in axes
    )
    few = groups == 1 and 2 * outputs <= lanes_of(job.key) and axes[0].stride * axes[1].stride > 1
    return bool(alike and few and inputs and whole.y.array.size and not whole.residual)


def _copied(job: Job, weights: Array) -> Array:
    return job.site.copy_of(weights)


def _with_phases_as_channels(job: Job, whole: Problem) -> None:
    """Launch one convolution that gives every phase, uncropped, and copies that interleave them."""
    site, outputs, inputs = job.site, *whole.weights.shape[2:4]
    down, across = whole.rows.stride, whole.columns.stride
    rows, columns = (
        Axis(axis.size, axis.size + reach, reach + 1, before=reach, after=reach)
        for axis in (whole.rows, whole.columns)
        for reach in [axis.window // axis.stride - 1]
    )
    taps = whole.weights.reshape(outputs, inputs, rows.window, down, columns.window, across)
    turned = taps.transpose(3, 5, 0, 1, 2, 4)[..., ::-1, ::-1]
    weights = job.prepared(whole.constant, _copied, turned)
    weights = weights.reshape(1, 1, down * across * outputs, *weights.shape[3:])
    phases = whole._replace(weights=weights, rows=rows, columns=columns)
    convolve.convolve(job, phases := with_repeated_outputs(job, phases, down * across))
    for phase in range(down * across):
        to, source = whole.y, phases.y.part(1, slice(phase * outputs, (phase + 1) * outputs))
        for k, axis, own in (2, whole.rows, phase // across), (3, whole.columns, phase % across):
            first = (own - axis.before) % axis.stride
            start = (first + axis.before) // axis.stride
            to = to.part(k, slice(first, None, axis.stride))
            source = source.part(k, slice(start, start + to.shape[k]))
        if to.array.size:
            site.move(to, source)


def convolve_transposed(job: Job, whole: Problem) -> None:
    if _has_idle_lanes(job, whole):
        _with_phases_as_channels(job, whole)
    else:
        convolve.convolve(job, whole, _by_phases)
