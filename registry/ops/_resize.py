"""resize, with the coordinate rules of ONNX's Resize."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from registry.codegen.recipe import Recipe
from registry.core.dtypes import FLOATS, Array, Shape
from registry.core.errors import ArgumentError
from registry.dispatch.declare import templated
from registry.dispatch.templated import Job, Variant
from registry.ops import _dense
from registry.ops._shapes import MAX_EXTENT, as_axes, as_choice, as_ints
from registry.runtime.launcher import as_in_numpy


class Resize(NamedTuple):
    x: Array
    y: Array
    rows: Array  # a table of `sources`; see templates/resize.j2
    columns: Array
    outer: int
    height: int
    width: int
    inner: int
    new_height: int
    new_width: int


_KERNEL = Variant(Recipe("resize", Resize))
#: From output indices, the old size, and the new size before it was rounded down.
COORDINATES: dict[str, Callable[[Array, int, float], Any]] = {
    "half_pixel": lambda i, old, new: (i + 0.5) * old / new - 0.5,
    "half_pixel_symmetric": lambda i, old, new: (i + 0.5 + (new - len(i)) / 2) * old / new - 0.5,
    "pytorch_half_pixel": lambda i, old, new: ((i + 0.5) * old / new - 0.5) * (len(i) > 1),
    "align_corners": lambda i, old, new: i * (old - 1) / (len(i) - 1 or 1),
    "asymmetric": lambda i, old, new: i * old / new,
}
ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Proportional(NamedTuple):
    """For ONNX's aspect policies: `sizes` that were rounded, with samples placed by one scale."""

    sizes: list[int]
    scale: float


def new_sizes(shape: Shape, sizes: Any, scales: Any, axes: Any) -> dict[int, float]:
    if (sizes is None) == (scales is None):
        raise ArgumentError("give either sizes or scales")
    if sizes is None:
        numbers = as_in_numpy(np.array, scales, float).ravel().tolist()
        if not all(0 < each < MAX_EXTENT for each in numbers):
            raise ArgumentError(f"scales must be positive and finite, not {scales}")
    else:
        numbers = list(as_ints(sizes, "sizes"))
    chosen = None if axes is None else as_axes(shape, axes, "axes")
    if np.ndim(scales if sizes is None else sizes) == 0:
        numbers *= min(2, len(shape)) if chosen is None else len(chosen)
    chosen = tuple(range(len(shape)))[-len(numbers) :] if chosen is None else chosen
    if len(numbers) != len(chosen):
        raise ArgumentError(f"there are {len(numbers)} sizes or scales for {len(chosen)} axes")
    scaled = sizes is None
    return {k: each * shape[k] if scaled else each for k, each in zip(chosen, numbers, strict=True)}


def _sources(at: Array, old: int, rounding: str | None) -> Array:
    at = np.clip(ROUNDINGS[rounding](at) if rounding else at, 0, old - 1)
    low = np.floor(at)
    weights = (at - low).view(np.int64)
    return np.stack([low.astype(np.int64), np.ceil(at).astype(np.int64), weights], axis=1)


def _resize_pair(job: Job, x: Array, y: Array, at: int, tables: Sequence[Array]) -> None:
    """The axes that end at `at`: two of them, or one as a single row."""
    old = [1, *x.shape[at + 1 - len(tables) : at + 1]][-2:]
    rows, columns = [np.zeros((1, 3), np.int64), *tables][-2:]
    outer, inner = math.prod(x.shape[: at + 1 - len(tables)]), math.prod(x.shape[at + 1 :])
    placed = job.site.constant(rows), job.site.constant(columns)
    job.launch(
        _KERNEL, Resize(x, y, *placed, outer, old[0], old[1], inner, len(rows), len(columns))
    )


@templated(FLOATS, lambda key: [_KERNEL])
def resize(
    job: Job,
    x: Any,
    sizes: int | Sequence[int] | None = None,
    scales: float | Sequence[float] | None = None,
    mode: Literal["nearest", "linear"] = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] | None = None,
) -> Any:
    """x resampled to `sizes`, or by `scales`, as ONNX's Resize does without antialiasing.

    They apply to `axes`, or else to the last axes. One number applies to the last two.
    """
    [source] = job.inputs(x=x)
    linear = as_choice(mode, "mode", ("nearest", "linear")) == "linear"
    rule = as_choice(coordinate_transformation_mode, "coordinate_transformation_mode", COORDINATES)
    rounding = as_choice(nearest_mode, "nearest_mode", ROUNDINGS)
    old = source.shape
    if isinstance(sizes, Proportional):
        new = new_sizes(old, sizes.sizes, None, axes)
        spans = {axis: old[axis] * sizes.scale for axis in new}
    else:
        new = spans = new_sizes(old, sizes, scales, axes)
    new = {axis: size for axis, size in new.items() if not size == spans[axis] == old[axis]}
    result = job.output(tuple(int(new.get(k, size)) for k, size in enumerate(old)), source.layout)
    if not result.array.size:
        return result
    if not source.array.size:
        raise ArgumentError(f"x of shape {old} is empty, and cannot be resized to {result.shape}")
    if not new:
        job.site.move(result, job.apart(source, result))
        return result

    current, y, order = _dense.in_memory_order(job, *_dense.arrays(job, source, result, new))
    tables = {}
    for axis, size in new.items():
        positions = COORDINATES[rule](np.arange(int(size), dtype=float), old[axis], spans[axis])
        tables[order.index(axis)] = _sources(positions, old[axis], None if linear else rounding)
    while tables:
        at = max(tables)
        pair = {k: tables.pop(k) for k in (at - 1, at) if k in tables}
        shape = tuple(len(pair[k]) if k in pair else size for k, size in enumerate(current.shape))
        target = job.site.empty(shape, job.dtype) if tables else y
        _resize_pair(job, current, target, at, list(pair.values()))
        current = target
    return result
