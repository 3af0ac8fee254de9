"""bb_flip, which mirrors bounding boxes that are given as fractions of the image."""

import math
from typing import Any, NamedTuple

import numpy as np

from registry.codegen.recipe import Recipe
from registry.core.dtypes import FLOATS, Array, Shape
from registry.core.errors import ArgumentError, OutputTypeError
from registry.dispatch import arguments
from registry.dispatch.declare import template_op
from registry.dispatch.reference import Draw, Reference
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Traits
from registry.ops import _grids
from registry.ops._shapes import as_flag
from registry.tensor.arg_value import ArgValue
from registry.tensor.batch import TensorList, batch_of


class Arguments(NamedTuple):
    boxes: Array
    out: Array
    offsets: Array | None  # as in a TensorList; None for one sample
    samples: int
    coordinates: int
    ltrb: int
    horizontal: ArgValue
    vertical: ArgValue


_KERNEL = Variant(Recipe("bb_flip", Arguments, grid=_grids.bb_flip))


def _check_shape(shape: Shape, name: str) -> None:
    flat = len(shape) == 1 and shape[0] % 4 == 0
    if not (flat or shape[-1:] == (4,) or math.prod(shape) == 0):
        raise ArgumentError(
            f"{name} has shape {shape}; boxes need a last axis of 4, or one axis of a length "
            "that is divisible by 4"
        )


def _batch_output(job: Job, boxes: TensorList) -> TensorList:
    out = job.out
    if out is None:
        batch = batch_of(boxes)
        return TensorList(batch._replace(array=job.site.empty(batch.array.shape, job.dtype)))
    if not isinstance(out, TensorList):
        raise OutputTypeError(f"out must be a TensorList, as boxes is, not {type(out).__name__}")
    job.site.use(batch_of(out).array, "out", writes=True)
    if out.dtype != boxes.dtype:
        raise OutputTypeError(f"out has dtype {out.dtype}, but the result is {boxes.dtype}")
    if len(out) != len(boxes):
        raise ArgumentError(f"out has {len(out)} samples, but boxes has {len(boxes)}")
    if out.shapes != boxes.shapes:
        k = next(k for k, shape in enumerate(boxes.shapes) if shape != out.shapes[k])
        raise ArgumentError(
            f"sample {k} of out has shape {out.shapes[k]}, but the result has {boxes.shapes[k]}"
        )
    return out


def _draw(d: Draw) -> Any:
    return (d.array((*d.shape(3)[-3 if d.image else -1 :], 4)),), {"ltrb": d.pick(False, True)}


def _expected(boxes: Array, ltrb: bool) -> Any:
    left, top, third, last = np.moveaxis(boxes, -1, 0)
    return np.stack(
        [1 - third, top, 1 - left, last] if ltrb else [1 - (left + third), top, third, last], -1
    )


def _formula(boxes: Any, ltrb: bool, horizontal: Any, vertical: Any) -> Any:
    parts = list(np.split(boxes.reshape(-1, 4), 4, axis=1))
    for k, flips in enumerate([horizontal, vertical]):
        if np.any(flips):
            start, other = parts[k], parts[k + 2]
            parts[k], parts[k + 2] = (
                (1 - other, 1 - start) if ltrb else (1 - (start + other), other)
            )
    return np.concatenate(parts, 1).reshape(boxes.shape)


@template_op(
    FLOATS,
    lambda key: [_KERNEL],
    Traits(arrays=("boxes",), formula=_formula),
    Reference(_expected, _draw),
)
def bb_flip(
    job: Job, boxes: Any, ltrb: bool = False, horizontal: Any = 1, vertical: Any = 0
) -> Any:
    """Boxes mirrored within the unit square: one array, or a TensorList in one launch.

    A box is (x, y, width, height), or with `ltrb` (left, top, right, bottom). `horizontal` and
    `vertical` are one number, or one for each sample; non-zero flips.
    """
    site, result = job.site, None
    if isinstance(boxes, TensorList):
        source, extents, offsets = batch_of(boxes)
        if bb_flip not in extents.verified:
            for k, shape in enumerate(boxes.shapes):
                _check_shape(shape, f"sample {k} of boxes")
            extents.verified.add(bb_flip)
        samples = len(boxes)
        site.use(source, "boxes")
        site.use(offsets, "boxes")
        job.choose_dtype(source)
        result = _batch_output(job, boxes)
        out = batch_of(result).array
    else:
        source, offsets, samples = site.array(boxes, "boxes"), None, 1
        _check_shape(source.shape, "boxes")
        job.choose_dtype(source)
        [given] = arguments.outputs(site, job.out, [source.shape], [job.dtype])
        out = site.empty(source.shape, job.dtype) if given is None else given

    flags = [
        ArgValue.of(value, name, samples, site, slot)
        for slot, (name, value) in enumerate(
            {"horizontal": horizontal, "vertical": vertical}.items()
        )
    ]
    in_the_way = [flag.values for flag in flags]
    if not (source.flags.c_contiguous and source.dtype.isnative):
        source = site.copy_of(source)
    elif not arguments.same_elements(source, out):
        in_the_way.append(source)
    direct = out.flags.c_contiguous and not arguments.overlaps_any(out, in_the_way)
    target = out if direct else site.empty(out.shape, out.dtype)
    job.launch(
        _KERNEL,
        Arguments(source, target, offsets, samples, source.size, as_flag(ltrb, "ltrb"), *flags),
    )
    if not direct:
        site.copy(out, target)
    return out if result is None else result
