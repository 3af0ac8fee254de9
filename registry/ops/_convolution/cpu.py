"""Chooses a convolution's kernel on the CPU, and plans those that work on packed bands."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from registry.backends.native import native
from registry.core.dtypes import Array, Shape, computed_as
from registry.core.keys import Key
from registry.core.tape import greatest, least, one_step
from registry.dispatch.templated import Job, Variant
from registry.ops._convolution import neighbours, pointwise, taps, winograd
from registry.ops._convolution.panels import (
    BAND_BYTES,
    CHUNK,
    FEWEST_PIXELS,
    MOST_PIXELS,
    even,
    is_paired,
    is_tuned,
    pack_weights,
    panel_of,
    pieces,
    pitch_of,
    tile_parameters,
)
from registry.ops._convolution.problem import Conv, Problem, kernel, launch
from registry.ops._image import Axis, lanes_of
from registry.ops._shapes import viewed_as

#: A depthwise band's packed inputs stay in the first-level cache.
_DEPTHWISE_BYTES = 16 * 2**10
#: More blocks than this could collide in the first-level cache.
_PANELS_IN_PLACE, _BLOCKS_IN_PLACE = 2, 4
#: With nothing to pack, a band is only a share of the work.
_DEPTHWISE_PIXELS = 2048
#: A float32 sum of more terms than this, one after another, can drift by 1e-5.
_MOST_TERMS = 400


class Band(NamedTuple):
    """Along one axis: output i of a band reads packed position `i * step + tap_index * tap`."""

    length: int
    extent: int
    by_taps: int  # each output has its own copy of its window, which is smaller when they skip
    step: int
    tap: int


class Banded(NamedTuple):
    conv: Conv
    rows: Band
    columns: Band
    pitch: int  # between packed pixels; 0 if the input is read where it is
    panel: int = 0  # vectors of output channels
    segments: Array | None = None
    segment_count: int = 0
    chunk: int = 0  # of the depth
    scratch_bytes: int = 0
    widens: int = False  # a group is packed as the whole vectors that it touches
    aligns: int = False  # a group's first vector of outputs ends where one of the tensor's does
    carries: int = False  # a depthwise window is summed in runs


@cache
def direct(key: Key, paired: bool = False) -> Variant:
    return kernel("direct", Banded, "", paired, **tile_parameters(key))


def _unrolled_windows(key: Key) -> tuple[tuple[int, int], ...]:
    """The depthwise kernel's widths and strides."""
    return ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1)) if is_tuned(key) else ()


def depthwise(key: Key, grouped: bool = False) -> Variant:
    windows = _unrolled_windows(key)
    return kernel("depthwise", Banded, "_groups" * grouped, windows=windows, grouped=grouped)


def keeps_lanes(job: Job, problem: Problem) -> bool:
    """Whether a vector of outputs needs only that vector of inputs, and no lane idles."""
    (batches, groups, outputs, inputs), lanes = problem.weights.shape[:4], lanes_of(job.key)
    narrow = batches == 1 < groups and 0 < inputs == outputs < lanes and lanes % inputs == 0
    return problem.is_depthwise or (narrow and is_tuned(job.key))


def _band(axis: Axis, length: int) -> Band:
    spanned = (length - 1) * axis.stride + axis.span
    if length * axis.window < spanned:
        return Band(length, length * axis.window, True, axis.window, 1)
    return Band(length, spanned, False, axis.stride, axis.dilation)


@one_step
def _bands(down: Axis, across: Axis, pixels: int, widest: int, shares: int) -> tuple[Band, Band]:
    """Of about `pixels` each, and if they are few, a number that the threads can share evenly."""
    height, width = down.length, across.length
    columns = even(width, min(pixels, widest) if height > 1 else pixels)
    rows = even(height, pixels // columns)
    count = pieces(height, rows) * pieces(width, columns)
    if 1 < count < 4 * shares and count % shares:
        if columns == width:
            rows = pieces(height, pieces(count, shares) * shares)
        elif height == 1:
            columns = pieces(width, pieces(count, shares) * shares)
    return _band(down, rows), _band(across, columns)


def _segments(depth: Shape, joined: int, down: int, across: int) -> Array:
    """The depth, in the order of the packed weights, as (offset, count) in the packed inputs.

    A window's taps are so far apart `down` and `across`, where `joined` of them make one run.
    """
    inputs, height, width = depth
    # The cuts decide how the sums round, so they must not follow the bands, which threads do.
    run = joined * inputs
    step = pieces(even(run, CHUNK), 4) * 4
    starts = [i * down + j * across for i in range(height) for j in range(0, width, joined)]
    cuts = range(0, run, step)
    return np.array([(at + k, min(step, run - k)) for at in starts for k in cuts], np.int64)


def _blocks(inputs: int, block: int, apart: int) -> Array:
    """As `_segments`, for a blocked input that is read where it lies."""
    cuts = range(0, inputs, block)
    return np.array([(k // block * apart, min(block, inputs - k)) for k in cuts], np.int64)


def _reads_in_place(job: Job, problem: Problem, panels: int) -> bool:
    """Packing does not pay for a 1 x 1 window with few channels on both sides."""
    x = problem.x
    usable = x.block and x.dtype == computed_as(x.dtype) and problem.weights.shape[1] == 1
    few = panels <= _PANELS_IN_PLACE and x.array.shape[1] <= _BLOCKS_IN_PLACE
    return bool(problem.is_pointwise and usable and few)


def _gaps(job: Job, problem: Problem) -> tuple[int, ...]:
    """For each group of a period, the zeros after its first outputs that let the rest store whole
    vectors. There are none if that is needless, or would take more vectors.
    """
    (groups, outputs), lanes = problem.weights.shape[1:3], lanes_of(job.key)
    period, padded = lanes // math.gcd(outputs, lanes), pieces(outputs, lanes) * lanes
    gaps = tuple(group * outputs % lanes for group in range(min(groups, period)))
    if problem.y.block < lanes or outputs < lanes or not 0 < max(gaps) <= padded - outputs:
        return ()
    return gaps


def _pack_with_gaps(
    job: Job, weights: Array, panel: int, gaps: tuple[int, ...], paired: bool
) -> Array:
    if not gaps:
        return pack_weights(job, weights, panel, paired)
    (batches, groups, outputs, *depth), lanes = weights.shape, lanes_of(job.key)
    padded, period = pieces(outputs, lanes) * lanes, len(gaps)
    spaced = job.site.empty((batches, groups, padded, *depth), weights.dtype)
    job.site.clear(spaced)
    for group, gap in enumerate(gaps):
        to, source, head = spaced[:, group::period], weights[:, group::period], lanes - gap
        job.site.copy(to[:, :, :head], source[:, :, :head])
        job.site.copy(to[:, :, lanes : outputs + gap], source[:, :, head:])
    return pack_weights(job, spaced, panel, paired)


def _run_direct(job: Job, problem: Problem) -> None:
    _, groups, outputs, inputs = problem.weights.shape[:4]
    panel, lanes, gaps = panel_of(job, outputs), lanes_of(job.key), _gaps(job, problem)
    widens = groups > 1 and problem.x.block >= lanes and inputs % lanes > 0
    per_step = 1 + (paired := is_paired(job, inputs))
    pitch = pitch_of((inputs // lanes + 2) * lanes if widens else inputs, per_step)
    packed = job.prepared(problem.constant, _pack_with_gaps, problem.weights, panel, gaps, paired)
    spread = math.prod(min(axis.stride, axis.window) for axis in (problem.rows, problem.columns))
    pixels = BAND_BYTES // (spread * pitch * packed.itemsize)
    pixels = min(max(pixels, FEWEST_PIXELS), MOST_PIXELS)
    shares = 1 + (native().threads() - 1) * (problem.y.shape[0] * groups == 1)
    rows, columns = _bands(problem.rows, problem.columns, pixels, 128, shares)
    if not paired and _reads_in_place(job, problem, pieces(outputs, panel * lanes)):
        apart, pitch = problem.x.array.strides[1] // packed.itemsize, 0
        segments = job.site.table(_blocks, inputs, problem.x.block, apart)
    else:
        depth = (inputs // per_step, *problem.weights.shape[4:])
        joined = depth[2] if problem.columns.dilation == 1 and pitch == inputs else 1
        steps = pitch // per_step
        down, across = rows.tap * columns.extent * steps, columns.tap * steps
        segments = job.site.table(_segments, depth, joined, down, across)
    values = Banded(
        problem.arguments(packed), rows, columns, pitch, panel, segments, segments.shape[0], CHUNK
    )
    values = values._replace(widens=widens, aligns=bool(gaps))
    launch(job, problem, direct(job.key, paired), values)


def _has_planes_of_vectors(job: Job, problem: Problem) -> bool:
    """Whether the depthwise kernel can read its input where it lies, and skip the padding."""
    x, columns, size = problem.x, problem.columns, job.dtype.itemsize
    if x.block != lanes_of(job.key) or (columns.window, columns.stride) not in _unrolled_windows(
        job.key
    ):
        return False
    dense = (
        x.array.strides[3:] == (x.block * size, size) and x.array.strides[2] % (x.block * size) == 0
    )
    is_computed = job.dtype == computed_as(job.dtype)
    return is_computed and dense and columns.dilation == 1 and columns.before < columns.window


def _pack_depthwise(job: Job, weights: Array) -> Array:
    shape = (1, 1, weights.shape[1] * weights.shape[2], *weights.shape[3:])
    if (flat := viewed_as(weights, shape)) is None:
        flat = job.site.copy_of(weights).reshape(shape)
    return pack_weights(job, flat, 1)


def _run_depthwise(job: Job, problem: Problem) -> None:
    lanes, (_, _, _, members, height, width) = lanes_of(job.key), problem.weights.shape
    variant, weights = depthwise(job.key, members > 1), problem.weights
    packed = job.prepared(problem.constant, _pack_depthwise, weights)
    shape = (1, problem.y.shape[1], 1, members, height, width)  # all that is read of them now
    problem = problem._replace(weights=np.broadcast_to(weights[:, :1, :1], shape, subok=True))
    carries = members * height * width > _MOST_TERMS
    if not carries and _has_planes_of_vectors(job, problem):
        rows, columns = _bands(problem.rows, problem.columns, _DEPTHWISE_PIXELS, 512, 1)
        launch(job, problem, variant, Banded(problem.arguments(packed), rows, columns, 0))
        return
    vector_bytes = lanes * packed.itemsize
    spread = problem.rows.stride * problem.columns.stride
    pixels = greatest(
        _DEPTHWISE_BYTES // (vector_bytes * spread),
        4 * height * least(problem.columns.length, 64) // spread,
        8,
    )
    rows, columns = _bands(problem.rows, problem.columns, pixels, 128, 1)
    scratch = (rows.extent * columns.extent + 8 * columns.step) * vector_bytes
    values = Banded(problem.arguments(packed), rows, columns, lanes, scratch_bytes=scratch)
    launch(job, problem, variant, values._replace(carries=carries))


def run(job: Job, problem: Problem, allows_winograd: bool) -> None:
    if keeps_lanes(job, problem):
        _run_depthwise(job, problem)
    elif method := allows_winograd and winograd.choose(job, problem):
        winograd.run(job, problem, method)
    elif allows_winograd and neighbours.serves(job, problem):  # it too can spread a NaN
        neighbours.run(job, problem, _run_direct)
    elif taps.serves(problem) and job.dtype == computed_as(job.dtype):
        for part in taps.split(job, problem):
            run(job, part.flattened(), False)
    elif pointwise.serves(job, problem):
        pointwise.run(job, problem)
    else:
        assert problem.prologue is None
        _run_direct(job, problem)
