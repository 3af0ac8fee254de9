"""Plans a 1 x 1 convolution that reads its blocked input where it lies."""

import math
from itertools import pairwise
from typing import NamedTuple

from registry.backends.native import native
from registry.core.dtypes import DType
from registry.core.keys import Isa, Key
from registry.core.tape import one_step
from registry.dispatch.templated import Job, Variant
from registry.ops._convolution import panels
from registry.ops._convolution.panels import pieces
from registry.ops._convolution.problem import Conv, Problem, Prologue, kernel, launch
from registry.ops._image import Image, lanes_of

#: The heights of the register tiles, for each width in vectors.
_NARROW = (12, 11, 4, 1), (6, 5, 2, 1), (4, 3, 2, 1)
_WIDE = (12, 11, 4, 1), (12, 11, 4, 1), (8, 7, 3, 1), (6, 5, 2, 1)
_SHORTEST_ROW = 24
#: The tallest tiles divide this.
_PIXELS_AT_ONCE = 12


class Pointwise(NamedTuple):
    conv: Conv
    panel: int  # vectors of output channels
    chunk: int  # of the depth
    band: int  # pixels
    plane: int  # vectors between the blocks of a staged band; 0 if the input is read where it is
    scale: Image
    shift: Image
    low: float
    high: float


def _has_kernel(key: Key) -> bool:
    """Halves must be widened as they are packed, which the direct kernel does."""
    return panels.is_tuned(key) and key.dtype == DType.float32


def _kernel(key: Key, paired: bool) -> Variant:
    heights = _WIDE if key.isa == Isa.avx512 else _NARROW
    return kernel("pointwise", Pointwise, "", paired, heights=heights)


def kernels(key: Key) -> list[Variant]:
    return [_kernel(key, False)] * _has_kernel(key) + [_kernel(key, True)] * panels.has_pairs(key)


def serves(job: Job, problem: Problem) -> bool:
    if not (_has_kernel(job.key) and problem.is_pointwise):
        return False
    x, lanes = problem.x, lanes_of(job.key)
    images = filter(None, (x, problem.y, problem.residual))
    if any(each.block != lanes or each.shares_last_block for each in images):
        return False
    dense = x.array.strides[3] == 4 * lanes or x.shape[3] == 1
    long = problem.rows.length == 1 or problem.columns.length >= _SHORTEST_ROW
    # A formula is compiled for its kernel, so that must not change with the image's size.
    wanted = long or bool(problem.activation.program or problem.prologue)
    return dense and wanted and problem.weights.shape[:2] == (1, 1)


@one_step
def _band(length: int, most: int, rows: int, vectors: int, panel: int, threads: int) -> int:
    """The pixels in each of the fewest bands whose tasks the threads can share about evenly."""
    fewest = pieces(length, most)
    widths = [min(panel, vectors - first) for first in range(0, vectors, panel)]
    if threads == 1 or rows * fewest * len(widths) >= 16 * threads:
        return pieces(pieces(length, fewest), _PIXELS_AT_ONCE) * _PIXELS_AT_ONCE

    def time(band: int) -> int:
        """The slowest thread's. Fetching a band's weights takes as long as a few more pixels."""
        sizes = [min(band, length - first) + 3 for first in range(0, length, band)] * rows
        tasks = [size * width for size in sizes for width in widths]
        ends = [len(tasks) * k // threads for k in range(threads + 1)]
        return max(sum(tasks[begin:end]) for begin, end in pairwise(ends))

    counts = {fewest, pieces(fewest, threads) * threads, pieces(threads, len(widths) * rows)}
    return min(
        sorted((pieces(length, each) for each in counts if each >= fewest), reverse=True), key=time
    )


def run(job: Job, problem: Problem) -> None:
    outputs, inputs = problem.weights.shape[2:4]
    panel, lanes, length = panels.panel_of(job, outputs), lanes_of(job.key), problem.columns.length
    steps = inputs // (1 + (paired := panels.is_paired(job, inputs)))
    packed = job.prepared(problem.constant, panels.pack_weights, problem.weights, panel, paired)
    most = min(max(panels.BAND_BYTES // (4 * steps), panels.FEWEST_PIXELS), panels.MOST_PIXELS)
    rows, vectors = problem.y.shape[0] * problem.rows.length, pieces(outputs, lanes)
    band = _band(length, most, rows, vectors, panel, native().threads())
    scale, shift, low, high = problem.prologue or Prologue(None, None, -math.inf, math.inf)
    chunk = pieces(panels.even(steps, panels.CHUNK), lanes) * lanes
    sizes = panel, chunk, band, band + 2 if problem.prologue or paired else 0
    values = Pointwise(
        problem.arguments(packed), *sizes, Image.of(scale), Image.of(shift), low, high
    )
    launch(job, problem, _kernel(job.key, paired), values)
