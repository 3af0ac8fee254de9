"""Plans a convolution on the CPU: which kernel, its bands and panels, and its packed weights."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from registry.core.dtypes import Array, DType, computed_as
from registry.core.keys import Isa, Key
from registry.dispatch.templated import Job, Variant
from registry.ops._conv_problem import Conv, Problem, kernel, launch
from registry.ops._image import Axis, lanes_of
from registry.runtime.native import native
from registry.tensor import views
from registry.tensor.layout import Laid

#: A thread's packed inputs stay in a second-level cache, and a depthwise band's in the first.
_BAND_BYTES, _DEPTHWISE_BYTES, _WINOGRAD_BYTES = 160 * 2**10, 16 * 2**10, 256 * 2**10
#: Every band reads all the weights, so a band has at least so many pixels even if it is large.
_FEWEST_PIXELS, _MOST_PIXELS = 64, 448
#: More blocks than this could collide in the first-level cache.
_PANELS_IN_PLACE, _BLOCKS_IN_PLACE = 2, 4
#: With nothing to pack, a band is only a share of the work.
_DEPTHWISE_PIXELS = 2048
_FEWEST_TILES, _MOST_TILES = 18, 30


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


class Tiled(NamedTuple):
    conv: Conv
    pitch: int
    panel: int
    tiles: int  # a band
    unprepared: Array | None = None  # if set, the launch transforms these weights and no more


class Thin(NamedTuple):
    conv: Conv
    along: int  # the weights' stride between outputs
    down: int  # and between inputs


_THIN_ROWS = 3
THIN = kernel("thin", Thin, rows=_THIN_ROWS)


def _is_tuned(key: Key) -> bool:
    return key.dtype == DType.float32 and key.isa != Isa.baseline


def _heights(key: Key) -> tuple[tuple[int, ...], ...]:
    """The register tiles: for each width in vectors, the heights in pixels."""
    if not _is_tuned(key):
        return ((1, 4),) * 2
    return ((1, 4, 5, 6),) * 4 if key.isa == Isa.avx512 else ((1, 4, 5, 6), (1, 4, 5, 6), (1, 3, 4))


def _tile(key: Key) -> dict[str, object]:
    return {"heights": _heights(key), "tuned": _is_tuned(key)}


def direct(key: Key) -> Variant:
    return kernel("direct", Banded, "", **_tile(key))


def _unrolled_windows(key: Key) -> tuple[tuple[int, int], ...]:
    """The depthwise kernel's widths and strides."""
    return ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1)) if _is_tuned(key) else ()


def depthwise(key: Key) -> Variant:
    return kernel("depthwise", Banded, windows=_unrolled_windows(key))


def winograds(key: Key) -> dict[int, Variant]:
    sizes = (2, 4) if _is_tuned(key) else ()
    return {m: kernel("winograd", Tiled, str(m), m=m, **_tile(key)) for m in sizes}


def _pieces(count: int, piece: int) -> int:
    return -(-count // piece)


def _even(count: int, most: int) -> int:
    """The size of the fewest equal pieces that are no larger than `most`."""
    return _pieces(count, _pieces(count, max(most, 1)))


def _band(axis: Axis, length: int) -> Band:
    spanned = (length - 1) * axis.stride + axis.span
    if length * axis.window < spanned:
        return Band(length, length * axis.window, True, axis.window, 1)
    return Band(length, spanned, False, axis.stride, axis.dilation)


def _bands(problem: Problem, pixels: int, widest: int, shares: int) -> tuple[Band, Band]:
    """Of about `pixels` each, and if they are few, a number that the threads can share evenly."""
    height, width = problem.rows.length, problem.columns.length
    columns = _even(width, min(pixels, widest) if height > 1 else pixels)
    rows = _even(height, pixels // columns)
    count = _pieces(height, rows) * _pieces(width, columns)
    if 1 < count < 4 * shares and count % shares:
        if columns == width:
            rows = _pieces(height, _pieces(count, shares) * shares)
        elif height == 1:
            columns = _pieces(width, _pieces(count, shares) * shares)
    return _band(problem.rows, rows), _band(problem.columns, columns)


def _pitch(channels: int) -> int:
    """Pixels a multiple of 1 KiB apart would crowd into a few sets of the cache."""
    return channels + 16 * (channels % 256 == 0)


def _panel(job: Job, outputs: int) -> int:
    return _even(_pieces(outputs, lanes_of(job.key)), len(_heights(job.key)))


def _packed(job: Job, weights: Array, panel: int) -> Array:
    """[batch][group][panel][height][width][input][the panel's outputs], padded to whole vectors."""
    site, lanes = job.site, lanes_of(job.key)
    batches, groups, outputs, inputs, height, width = weights.shape
    padded, wide, depth = _pieces(outputs, lanes) * lanes, panel * lanes, inputs * height * width
    packed = views.aligned((batches, groups, padded * depth), computed_as(job.dtype), None)
    whole = outputs // wide * wide
    for low, high, room in (0, whole, wide), (whole, outputs, padded - whole):
        if low == high:
            continue
        count, used = _pieces(high - low, room), min(high - low, room)
        to = packed[:, :, low * depth :][:, :, : count * room * depth]
        to = to.reshape(batches, groups, count, height, width, inputs, room)
        to[..., used:] = 0
        source = weights[:, :, low:high].reshape(
            batches, groups, count, used, inputs, height, width
        )
        site.move(Laid(to[..., :used]), Laid(source.transpose(0, 1, 2, 5, 6, 4, 3)))
    return packed


def _segments(
    problem: Problem, rows: Band, columns: Band, pitch: int, chunk: int
) -> Iterator[tuple[int, int]]:
    """The depth, in the order of the packed weights, as (offset, count) in the packed inputs."""
    inputs, height, width = problem.weights.shape[3:]
    joined = width if columns.tap == 1 and pitch == inputs else 1
    run = joined * inputs
    step = _pieces(_even(run, chunk), 4) * 4
    for i in range(height):
        for j in range(0, width, joined):
            start = (i * rows.tap * columns.extent + j * columns.tap) * pitch
            yield from ((start + done, min(step, run - done)) for done in range(0, run, step))


def _reads_in_place(job: Job, problem: Problem, panels: int) -> bool:
    """Packing does not pay for a 1 x 1 window with few channels on both sides."""
    x = problem.x
    usable = x.block and x.dtype == computed_as(x.dtype) and problem.weights.shape[1] == 1
    few = panels <= _PANELS_IN_PLACE and x.array.shape[1] <= _BLOCKS_IN_PLACE
    return bool(problem.is_pointwise and usable and few)


def _run_direct(job: Job, problem: Problem) -> None:
    _, groups, outputs, inputs = problem.weights.shape[:4]
    panel, pitch = _panel(job, outputs), _pitch(inputs)
    with job.site.once_if(problem.constant):
        packed = _packed(job, problem.weights, panel)
    spread = math.prod(min(axis.stride, axis.window) for axis in (problem.rows, problem.columns))
    pixels = _BAND_BYTES // (spread * pitch * packed.itemsize)
    pixels = min(max(pixels, _FEWEST_PIXELS), _MOST_PIXELS)
    shares = native().threads() if problem.y.shape[0] * groups == 1 else 1
    rows, columns = _bands(problem, pixels, 128, shares)
    chunk = 512 if job.key.isa == Isa.avx512 else 256
    runs = _segments(problem, rows, columns, pitch, chunk)
    if _reads_in_place(job, problem, _pieces(outputs, panel * lanes_of(job.key))):
        block, apart, pitch = problem.x.block, problem.x.array.strides[1] // packed.itemsize, 0
        runs = ((c // block * apart, min(block, inputs - c)) for c in range(0, inputs, block))
    segments = np.array([*runs], np.int64)
    values = Banded(
        problem.arguments(packed), rows, columns, pitch, panel, segments, len(segments), chunk
    )
    launch(job, problem, direct(job.key), values)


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
    return dense and columns.dilation == 1 and columns.before < columns.window


def _run_depthwise(job: Job, problem: Problem) -> None:
    lanes, (_, groups, _, _, height, width) = lanes_of(job.key), problem.weights.shape
    with job.site.once_if(problem.constant):
        packed = _packed(job, problem.weights.reshape(1, 1, groups, 1, height, width), 1)
    if _has_planes_of_vectors(job, problem):
        rows, columns = _bands(problem, _DEPTHWISE_PIXELS, 512, 1)
        launch(
            job, problem, depthwise(job.key), Banded(problem.arguments(packed), rows, columns, 0)
        )
        return
    vector_bytes = lanes * packed.itemsize
    spread = problem.rows.stride * problem.columns.stride
    pixels = max(
        _DEPTHWISE_BYTES // (vector_bytes * spread),
        4 * height * min(problem.columns.length, 64) // spread,
        8,
    )
    rows, columns = _bands(problem, pixels, 128, 1)
    scratch = (rows.extent * columns.extent + 8 * columns.step) * vector_bytes
    values = Banded(problem.arguments(packed), rows, columns, lanes, scratch_bytes=scratch)
    launch(job, problem, depthwise(job.key), values)


def _winograd_size(job: Job, problem: Problem) -> int | None:
    """The tile with the least modelled time, counted in multiply-adds of one vector."""
    _, groups, outputs, inputs = problem.weights.shape[:4]
    axes, lanes = (problem.rows, problem.columns), lanes_of(job.key)
    if groups > 1 or any((axis.window, axis.stride, axis.dilation) != (3, 1, 1) for axis in axes):
        return None
    in_vectors, out_vectors = _pieces(inputs, lanes), _pieces(outputs, lanes)
    # An inlined formula is compiled for its kernel, so that must not change with the image's size.
    images, *sizes = (1, 28, 28) if problem.activation.program else np.delete(problem.y.shape, 1)

    def time(m: int | None) -> float:
        side, points = (m, (m + 2) ** 2) if m else (1, 9)
        tiles = images * math.prod(_pieces(size, side) for size in sizes)
        weights = points * inputs * out_vectors
        # Weights that are too large for the cache are fetched for each band, at about one
        # multiply-add's time for each lane.
        bands = _pieces(tiles, _MOST_TILES if m else _MOST_PIXELS)
        fetching = weights * lanes * bands * (weights * lanes * 4 > 2**20)
        moving = tiles * points * (10 * in_vectors + 8 * out_vectors) if m else 0
        return float(max(tiles * weights, fetching) + fetching / 4 + moving)

    return min([None, *winograds(job.key)], key=time)


def _run_winograd(job: Job, problem: Problem, m: int) -> None:
    outputs, inputs = problem.weights.shape[2:4]
    lanes, panel, points = lanes_of(job.key), _panel(job, outputs), (m + 2) ** 2
    pitch, variant = _pitch(_pieces(inputs, lanes) * lanes), winograds(job.key)[m]
    count = (
        problem.y.shape[0] * _pieces(problem.rows.length, m) * _pieces(problem.columns.length, m)
    )
    tiles = min(max(_WINOGRAD_BYTES // (points * pitch * 4), _FEWEST_TILES), _MOST_TILES)
    bands, shares = _pieces(count, tiles), native().threads()
    if 1 < bands < 4 * shares:
        bands = _pieces(bands, shares) * shares
    with job.site.once_if(problem.constant):
        unprepared = _packed(job, problem.weights, panel)
        packed = views.aligned((1, unprepared.size // 9 * points), unprepared.dtype, None)
        values = Tiled(problem.arguments(packed), pitch, panel, _pieces(count, bands))
        job.launch(variant, values._replace(unprepared=unprepared))
    launch(job, problem, variant, values)


def _is_thin(job: Job, problem: Problem) -> bool:
    """Whether this is a matmul of few rows, whose factors can be read as they are."""
    weights, size = problem.weights, job.dtype.itemsize
    if job.key.op != "matmul" or problem.columns.length > _THIN_ROWS or weights.dtype != job.dtype:
        return False
    in_dots = weights.strides[3] == problem.x.array.strides[1] == size
    return not problem.x.block and (weights.strides[2] == size or in_dots)


def run(job: Job, problem: Problem, winograd: bool) -> None:
    if _is_thin(job, problem):
        launch(
            job,
            problem,
            THIN,
            Thin(problem.arguments(problem.weights), *problem.weights.strides[2:4]),
        )
    elif problem.is_depthwise:
        _run_depthwise(job, problem)
    elif m := winograd and _winograd_size(job, problem):
        _run_winograd(job, problem, m)
    else:
        _run_direct(job, problem)
