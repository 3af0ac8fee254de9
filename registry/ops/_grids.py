"""The launches of the built-ins' CUDA kernels, from their arguments.

Each function fills in the `job` of the template of its name in templates/cuda.
"""

from typing import Any

from registry.backends.cuda.grid import Grid, divisors, pieces

_DEPTHWISE_RUN, _TILE_OUTPUTS = 4, 64


def bb_flip(args: Any) -> Grid:
    return Grid([pieces(args.coordinates // 4)])


def resize(args: Any) -> Grid:
    items = args.outer * args.new_height * args.new_width * args.inner
    return Grid([pieces(items)], [*divisors(args.inner, args.new_width, args.new_height), items])


def _numbered(y: Any, images: int, height: int, width: int) -> Grid:
    """A thread for each position, for a job that ends in the `numbering` of image.j2."""
    lanes = 1 << y.shift if y.shift < 8 else y.channels if y.lane == y.data.itemsize else 1
    blocks = pieces(y.channels, lanes or 1)
    items = images * blocks * height * width * lanes
    return Grid([pieces(items)], [*divisors(lanes, width, height, blocks), items])


def pool(args: Any) -> Grid:
    return _numbered(args.y, args.images, args.rows.length, args.columns.length)


def depthwise(args: Any) -> Grid:
    runs = pieces(args.rows.length, _DEPTHWISE_RUN)
    return _numbered(args.y, args.images, runs, args.columns.length)


def direct(args: Any) -> Grid:
    rows, columns = args.rows, args.columns
    batches = args.images if args.weights_per_image else 1
    pixels = args.images // (batches or 1) * rows.length * columns.length
    depth = rows.window * columns.window * args.group_inputs
    tile_pixels = 64 if args.y.data.itemsize == 8 else 128
    tiles = pieces(args.group_outputs, _TILE_OUTPUTS), pieces(pixels, tile_pixels)
    tasks = batches * args.groups * tiles[0] * tiles[1]
    sizes = args.groups, columns.length, rows.length, args.group_inputs, columns.window
    return Grid([tasks], [*divisors(*tiles, *sizes), pixels, depth, tasks])
