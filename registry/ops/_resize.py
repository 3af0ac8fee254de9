"""resize, with the coordinate rules of ONNX's Resize."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from registry.backends.launcher import as_in_numpy
from registry.codegen.recipe import Recipe
from registry.core.dtypes import FLOAT32, FLOATS, Array, Shape
from registry.core.errors import ArgumentError
from registry.core.tape import one_step
from registry.dispatch.declare import template_op
from registry.dispatch.reference import Reference
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Call, Named, Rows, Traits, Window
from registry.ops import _dense, _grids
from registry.ops._image import blocks_if_same_channels
from registry.ops._shapes import MAX_EXTENT, as_axes, as_choice, as_ints, rank_of

if TYPE_CHECKING:
    from fractions import Fraction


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


_KERNEL = Variant(Recipe("resize", Resize, grid=_grids.resize))
#: Below this, a float32 holds every half of a whole number.
_EXACT_SINGLES = 2**23
#: As in ONNX Runtime, a position so near the middle of two inputs is a tie.
_TIE_SLACK = 1e-6


@one_step
def _span(old: int, scale: float) -> tuple[float, np.float32 | None]:
    """An axis's new size before rounding, and the scale as a float32 if it is one.

    A float32 scale stands for a ratio such as 224 / 640, so its product is a float32 too.
    """
    if float(single := np.float32(scale)) != scale or max(old, old * scale) >= _EXACT_SINGLES:
        return old * scale, None
    return float(np.float32(old * scale)), single


class Stretch(NamedTuple):
    """One axis of a resize."""

    old: int
    span: float  # the new size, before it is rounded down
    #: The scale, if it is a float32, as ONNX's are.
    single: np.float32 | None = None

    @classmethod
    def by(cls, old: int, scale: float) -> Self:
        return cls(old, *_span(old, scale))

    @property
    def size(self) -> int:
        """The new size."""
        return self.span if isinstance(self.span, int) else math.floor(self.span)

    def unscaled(self, at: Array) -> Any:
        return at / self.single if at.dtype == FLOAT32 else at * self.old / self.span

    def positions(self, rule: str, rounding: str | None, size: int) -> Array:
        """Where each output reads. Rounded ones are found in float32 if the scale was given so."""
        in_singles = rounding and self.single is not None and rule != "align_corners"
        at = COORDINATES[rule](np.arange(size, dtype=FLOAT32 if in_singles else float), self)
        at = ROUNDINGS[rounding](at.astype(float)) if rounding else at
        return np.minimum(np.maximum(at, 0), self.old - 1)  # type: ignore[no-any-return]


def _symmetric(i: Array, by: Stretch) -> Any:
    """Half-pixel positions, moved so that both ends share what rounding the size cuts off."""
    if i.dtype != FLOAT32:
        return by.unscaled(i + 0.5 + (by.span - len(i)) / 2) - 0.5
    offset = by.old / 2 * (1 - np.float32(len(i)) / by.span)
    return (offset + (i.astype(float) + 0.5) / by.single - 0.5).astype(FLOAT32)


#: From output indices to positions in the input.
COORDINATES: dict[str, Callable[[Array, Stretch], Any]] = {
    "half_pixel": lambda i, by: by.unscaled(i + 0.5) - 0.5,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda i, by: (by.unscaled(i + 0.5) - 0.5) * (len(i) > 1),
    "align_corners": lambda i, by: i * (by.old - 1) / (len(i) - 1 or 1),
    "asymmetric": lambda i, by: by.unscaled(i),
    "tf_half_pixel_for_nn": lambda i, by: by.unscaled(i + 0.5),
}
ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - (0.5 + _TIE_SLACK)),
    "round_prefer_ceil": lambda x: np.floor(x + (0.5 + _TIE_SLACK)),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Proportional(NamedTuple):
    """For ONNX's aspect policies: `sizes` that were rounded, with samples placed by one scale."""

    sizes: list[int]
    scale: "Fraction"


def _stretches(shape: Shape, sizes: Any, scales: Any, axes: Any) -> dict[int, Stretch]:
    """The Stretch of each axis that the arguments name."""
    if (sizes is None) == (scales is None):
        raise ArgumentError("give either sizes or scales")
    if sizes is None:
        numbers = as_in_numpy(np.array, scales, float).ravel().tolist()
        if not all(0 < each < MAX_EXTENT for each in numbers):
            raise ArgumentError(f"scales must be positive and finite, not {scales}")
    else:
        numbers = list(as_ints(sizes, "sizes"))
    chosen = None if axes is None else as_axes(shape, axes, "axes")
    if rank_of(scales if sizes is None else sizes, "sizes") == 0:
        numbers *= min(2, len(shape)) if chosen is None else len(chosen)
    chosen = tuple(range(len(shape)))[-len(numbers) :] if chosen is None else chosen
    if len(numbers) != len(chosen):
        raise ArgumentError(f"there are {len(numbers)} sizes or scales for {len(chosen)} axes")
    make = Stretch.by if sizes is None else Stretch
    return {k: make(shape[k], each) for k, each in zip(chosen, numbers, strict=True)}


def stretches_to(
    shape: Shape, sizes: Any, scales: Any, axes: Any
) -> dict[int, tuple[Stretch, int]]:
    """The Stretch and the new size of each axis that a resize changes."""
    by = _stretches(shape, sizes.sizes if isinstance(sizes, Proportional) else sizes, scales, axes)
    new = {axis: each.size for axis, each in by.items()}
    if isinstance(sizes, Proportional):
        by = {axis: Stretch(shape[axis], float(shape[axis] * sizes.scale)) for axis in by}
    return {k: (by[k], size) for k, size in new.items() if not size == by[k].span == shape[k]}


def _sources(by: Stretch, rule: str, rounding: str | None, size: int) -> Array:
    low = np.floor(at := by.positions(rule, rounding, size))
    weights = (at - low).view(np.int64)
    return np.stack([low.astype(np.int64), np.ceil(at).astype(np.int64), weights], axis=1)


def _resize_pair(job: Job, x: Array, y: Array, at: int, tables: Sequence[Array]) -> None:
    """Launch a resize of the axes that end at `at`: two of them, or one as a single row."""
    old = [1, *x.shape[at + 1 - len(tables) : at + 1]][-2:]
    rows = tables[0] if tables[1:] else job.site.constant(np.zeros((1, 3), np.int64))
    outer, inner = math.prod(x.shape[: at + 1 - len(tables)]), math.prod(x.shape[at + 1 :])
    new = rows.shape[0], tables[-1].shape[0]
    job.launch(_KERNEL, Resize(x, y, rows, tables[-1], outer, old[0], old[1], inner, *new))


def _stretches_of(call: Call) -> dict[int, Stretch]:
    args = call.args
    return _stretches(args["x"].shape, args["sizes"], args["scales"], args["axes"])


def _separates_images(call: Call) -> bool:
    if isinstance(call.args["sizes"], Proportional):
        return False
    first = _stretches_of(call).get(0)
    return first is None or first.span == first.old


def _for_one_image(call: Call) -> Named:
    if call.args["sizes"] is None:
        return {}
    sizes = {axis: each.span for axis, each in _stretches_of(call).items()} | {0: 1}
    return {"sizes": list(sizes.values()), "axes": list(sizes)}


@one_step
def _repeats_evenly(by: Stretch, rule: str, rounding: str, size: int) -> bool:
    return np.array_equal(by.positions(rule, rounding, size), np.arange(size) * by.old // size)


def _rows(call: Call) -> Rows | None:
    """resize's rule for bands, if each pixel becomes a rectangle of copies, all of one size."""
    args, old, new = call.args, call.args["x"].shape, call.outputs[0].shape
    if args["mode"] != "nearest" or isinstance(args["sizes"], Proportional):
        return None
    rules = args["coordinate_transformation_mode"], args["nearest_mode"]
    for axis, by in _stretches_of(call).items():
        size = new[axis]
        if by.span % by.old or (axis < 2 and size != by.old):
            return None
        if not _repeats_evenly(by, *rules, size):
            return None
    fixed: Named = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return Rows(
        {"x": Window(old[2])},
        int(new[2] // old[2]),
        lambda rows: fixed | {"sizes": (rows.length, new[3]), "scales": None, "axes": None},
    )


def _formula(x: Any, sizes: Any, scales: Any, mode: str, axes: Any, **rules: str) -> Any:
    rule, rounding = rules["coordinate_transformation_mode"], rules["nearest_mode"]
    dtype, x = x.dtype, x.astype(np.result_type(x.dtype, np.float32))
    for axis, (by, size) in stretches_to(x.shape, sizes, scales, axes).items():
        at = by.positions(rule, rounding if mode == "nearest" else None, size)
        low = np.take(x, np.floor(at).astype(np.int64), axis)
        if mode == "nearest":
            x = low
            continue
        weights = (at - np.floor(at)).astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = low * (1 - weights) + np.take(x, np.ceil(at).astype(np.int64), axis) * weights
    return x.astype(dtype)


_TRAITS = Traits(
    arrays=("x",),
    formula=_formula,
    blocking=blocks_if_same_channels,
    separates_images=_separates_images,
    for_one_image=_for_one_image,
    rows=_rows,
)
_REFERENCE = Reference(
    lambda x, scales: x.repeat(scales, 2).repeat(scales, 3),
    lambda d: ((d.array(d.image_shape(1)),), {"scales": d.pick(2, 3)}),
)


@template_op(FLOATS, lambda key: [_KERNEL], _TRAITS, _REFERENCE)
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
    new = stretches_to(old, sizes, scales, axes)
    shape = tuple(new[k][1] if k in new else size for k, size in enumerate(old))
    result = job.output(shape, source.layout)
    if not result.array.size:
        return result
    if not source.array.size:
        raise ArgumentError(f"x of shape {old} is empty, and cannot be resized to {result.shape}")
    if not new:
        job.site.move(result, job.apart(source, result))
        return result

    current, y, order = _dense.in_memory_order(job, *_dense.arrays(job, source, result, new))
    tables = {}
    for axis, (by, size) in new.items():
        own = by, rule, None if linear else rounding, size
        tables[order.index(axis)] = job.site.table(_sources, *own)
    while tables:
        at = max(tables)
        pair = {k: tables.pop(k) for k in (at - 1, at) if k in tables}
        shape = tuple(
            pair[k].shape[0] if k in pair else size for k, size in enumerate(current.shape)
        )
        target = job.site.empty(shape, job.dtype) if tables else y
        _resize_pair(job, current, target, at, list(pair.values()))
        current = target
    return result
