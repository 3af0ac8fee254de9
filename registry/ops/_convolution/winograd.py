"""Plans a convolution by Winograd's algorithm: whether it wins, with which tile, and its bands."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from registry.backends.native import native
from registry.core.dtypes import Array, DType, Shape
from registry.core.keys import Key
from registry.core.tape import least, one_step
from registry.dispatch.templated import Job, Variant
from registry.ops._convolution import panels, taps
from registry.ops._convolution.activation import Scalars
from registry.ops._convolution.panels import pieces
from registry.ops._convolution.problem import Conv, Problem, kernel, launch
from registry.ops._convolution.toom_cook import Algorithm, algorithm
from registry.ops._image import Axis, Image, lanes_of

_BAND_BYTES = 256 * 2**10
_FEWEST_TILES, _MOST_TILES = 18, 30

#: For the rows and the columns: the window, the stride, a tile's outputs, and a run of taps.
#: F(6 x 6, 3 x 3) is left out. It is up to a sixth faster, but can triple a network's error.
Method = tuple[tuple[int, int, int, int], ...]
_UNIT = (1, 1, 1, 1)
_METHODS: dict[str, Method] = {
    "2": ((3, 1, 2, 3),) * 2,
    "4": ((3, 1, 4, 3),) * 2,
    "2_3x3s2": ((3, 2, 2, 2),) * 2,
    "4_3x3s2": ((3, 2, 4, 2),) * 2,
    "3_5x5": ((5, 1, 3, 5),) * 2,
    "4_7x7s2": ((7, 2, 4, 4),) * 2,
    "5_1x7": (_UNIT, (7, 1, 5, 4)),
    "5_7x1": ((7, 1, 5, 4), _UNIT),
    "4_1x3": (_UNIT, (3, 1, 4, 3)),
    "4_3x1": ((3, 1, 4, 3), _UNIT),
}
#: These round their points to bfloat16, so only small tiles are accurate enough.
_PAIRED = {f"{name}_bf16": _METHODS[name] for name in ("2", "2_3x3s2")}
_METHODS |= _PAIRED
#: Rounding errors grow with the tile and with the depth. These keep them well inside 1e-5.
_MOST_INPUTS = dict.fromkeys(_METHODS, 4096) | {"3_5x5": 512, "4_7x7s2": 128}


class Tiled(NamedTuple):
    conv: Conv
    pitch: int
    panel: int
    tiles: int  # a band
    unprepared: Array | None = None  # if set, the launch transforms these weights and no more


def _axes(name: str) -> list[Algorithm]:
    return [algorithm(*each) for each in _METHODS[name]]


@cache
def _kernel(key: Key, name: str) -> Variant:
    down, across = _axes(name)
    tile = panels.tile_parameters(key)
    parameters = {"down": down, "across": across, "most_tiles": _MOST_TILES, **tile}
    return kernel("winograd", Tiled, name.removesuffix("_bf16"), name in _PAIRED, **parameters)


def _names(key: Key) -> list[str]:
    """A key's methods. Halves have only the usual ones, which keeps the build short."""
    if not panels.is_tuned(key):
        return []
    if key.dtype != DType.float32:
        return ["2", "4"]
    return [name for name in _METHODS if name not in _PAIRED or panels.has_pairs(key)]


def kernels(key: Key) -> list[Variant]:
    return [_kernel(key, name) for name in _names(key)]


def _tiles(name: str, images: int, axes: Sequence[Axis]) -> int:
    """As `count_tiles` in templates/cpu/conv/winograd.c.j2."""
    for (_, _, side, _), axis in zip(_METHODS[name], axes, strict=True):
        span = side * axis.dilation
        images *= axis.length // span * axis.dilation + least(axis.length % span, axis.dilation)
    return images


def _time(
    name: str | None, weights: Shape, lanes: int, paired: bool, images: int, axes: Sequence[Axis]
) -> float:
    """A group's modelled time, in multiply-adds of one vector. None is the direct kernel."""
    outputs, inputs, height, width = weights
    in_vectors, out_vectors = pieces(inputs, lanes), pieces(outputs, lanes)
    if name is None:
        tiles, terms, moving = images * axes[0].length * axes[1].length, height * width, 0
        tiles = round(tiles * taps.share_of_work(axes, inputs))
    else:
        tiles, (down, across) = _tiles(name, images, axes), _axes(name)
        terms, points = sum(down.terms) * sum(across.terms), len(down.terms) * len(across.terms)
        moving = tiles * (11 * terms * in_vectors + 8 * points * out_vectors)
    vectors = terms * inputs * out_vectors // (1 + (name in _PAIRED if name else paired))
    # Fetching a vector takes the time of 12 to 16 multiply-adds, and most of it overlaps. Weights
    # that are too large for the cache are fetched again for each band.
    bands = pieces(tiles, _MOST_TILES if name else panels.MOST_PIXELS)
    is_large = vectors * lanes * 4 > 2**20
    fetching = vectors * (8 + lanes // 2) * (bands if is_large else 1)
    return max(tiles * vectors, fetching * is_large) + fetching / 4 + moving


def choose(job: Job, problem: Problem) -> str | None:
    """The method with the least modelled time, if that beats the direct kernel."""
    (_, groups, *weights), lanes = problem.weights.shape, lanes_of(job.key)
    (outputs, inputs, *_), axes = weights, (problem.rows, problem.columns)
    if any(axis.dilation > 1 < axis.stride for axis in axes):
        return None
    if groups > 1 and (inputs % lanes or outputs % lanes):
        return None
    geometry = [(axis.window, axis.stride) for axis in axes]
    names = [k for k in _names(job.key) if [each[:2] for each in _METHODS[k]] == geometry]
    paired = panels.is_paired(job, inputs)
    names = [k for k in names if inputs <= _MOST_INPUTS[k] and (paired or k not in _PAIRED)]
    images = 1 if problem.activation.program else problem.y.shape[0]
    return (
        _fastest(tuple(names), tuple(weights), lanes, paired, images, *problem.modelled_axes)
        if names
        else None
    )


@one_step
def _fastest(
    names: tuple[str, ...], weights: Shape, lanes: int, paired: bool, images: int, *axes: Axis
) -> str | None:
    return min([None, *names], key=lambda name: _time(name, weights, lanes, paired, images, axes))


@one_step
def _band(count: int, most: int, groups: int, threads: int) -> int:
    """The tiles in a band. If the bands are few, the threads can share them evenly."""
    bands = pieces(count, most)
    return pieces(
        count, pieces(bands, threads) * threads if 1 < bands * groups < 4 * threads else bands
    )


def _transformed(job: Job, weights: Array, name: str, panel: int) -> Array:
    """The weights, packed, at each of the method's points."""
    (_, groups, outputs, inputs, height, width), (down, across) = weights.shape, _axes(name)
    unprepared = panels.pack_weights(job, weights, panel)
    size = unprepared.size // (height * width) * sum(down.terms) * sum(across.terms)
    packed = job.site.executor.aligned((1, groups, size // groups), unprepared.dtype)
    none, axis = Image(), Axis(0, 0)
    sizes = groups, inputs, outputs
    conv = Conv(none, none, none, none, packed, 0, 0, *sizes, axis, axis, 0, 0, Scalars())
    job.launch(_kernel(job.key, name), Tiled(conv, 0, panel, 0, unprepared))
    return panels.in_pairs(job, packed, outputs, panel) if name in _PAIRED else packed


def run(job: Job, problem: Problem, name: str) -> None:
    groups, outputs, inputs = problem.weights.shape[1:4]
    lanes, panel, (down, across) = lanes_of(job.key), panels.panel_of(job, outputs), _axes(name)
    terms = sum(down.terms) * sum(across.terms)
    depth = (max(down.terms) * max(across.terms) - 1) * inputs + pieces(inputs, lanes) * lanes
    per_step = 1 + (name in _PAIRED)
    pitch = panels.pitch_of(pieces(depth, lanes) * lanes, per_step)
    count = _tiles(name, problem.y.shape[0], (problem.rows, problem.columns))
    tiles = min(max(_BAND_BYTES * per_step // (terms * inputs * 4), _FEWEST_TILES), _MOST_TILES)
    packed = job.prepared(problem.constant, _transformed, problem.weights, name, panel)
    values = Tiled(
        problem.arguments(packed), pitch, panel, _band(count, tiles, groups, native().threads())
    )
    launch(job, problem, _kernel(job.key, name), values)
