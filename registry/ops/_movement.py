"""split, concat, transpose and pad: ops that are nothing but strided copies."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from registry.backends.launcher import as_in_numpy
from registry.core.dtypes import Array, DType, Shape
from registry.core.errors import ArgumentError, SignatureError
from registry.core.keys import Layout
from registry.dispatch.declare import template_op
from registry.dispatch.reference import Draw, Reference
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import (
    EITHER_LAYOUT,
    PLAIN,
    Blocking,
    Call,
    Role,
    Traits,
    is_constant,
    same_rows,
)
from registry.ops import _channels
from registry.ops._image import blocks_if_same_channels
from registry.ops._shapes import (
    as_axes,
    as_axis_of,
    as_choice,
    as_int,
    as_ints,
    rank_of,
    spares_axis,
)
from registry.tensor import copying
from registry.tensor.layout import LaidOutArray

_declare = partial(template_op, DType, lambda key: [Variant(copying.RECIPE)])


def _resized(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _parts(whole: LaidOutArray, axis: int, sizes: Sequence[int]) -> Iterator[LaidOutArray]:
    return (whole.part(axis, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0)))


def _sections(given: Any, extent: int, axis: int) -> list[int]:
    if rank_of(given, "num_or_sections") == 0:
        count = as_int(given, "num_or_sections", least=1)
        if extent % count or count > max(extent, 1024):
            raise ArgumentError(
                f"axis {axis} has size {extent}, which does not divide into {count} equal parts; "
                "give a list of sections"
            )
        return [extent // count] * count
    sizes = list(as_ints(given, "num_or_sections", least=-1))
    known = sum(size for size in sizes if size > 0)
    if sizes.count(-1) > 1 or not sizes or known > extent or (-1 not in sizes and known < extent):
        raise ArgumentError(
            f"the sections {sizes} sum to {known}, but axis {axis} has size {extent}; "
            "they must sum to that, and one may be -1"
        )
    return [extent - known if size < 0 else size for size in sizes]


def _split_formula(x: Any, num_or_sections: Any, axis: int) -> Any:
    sizes = _sections(num_or_sections, x.shape[axis], axis)
    return tuple(np.split(x, list(accumulate(sizes[:-1])), axis))


def _draw_split(d: Draw) -> Any:
    (x,), options = d.along_axis()
    return (x, [int(d.rng.integers(x.shape[options["axis"]] + 1)), -1]), options


@_declare(
    Traits(
        arrays=("x",),
        formula=_split_formula,
        role=Role.SPLIT,
        blocking=lambda call: EITHER_LAYOUT,
        separates_images=lambda call: spares_axis(call, 0),
    ),
    Reference(lambda x, sections, axis: np.split(x, sections[:1], axis), _draw_split),
)
def split(job: Job, x: Any, num_or_sections: int | Sequence[int], axis: int = 0) -> Any:
    """A list of copies of x's parts along `axis`.

    A number must divide the axis exactly. Sections sum to it, and one of them may be -1.
    """
    [whole] = job.inputs(x=x)
    axis = as_axis_of(whole.shape, axis)
    sizes = _sections(num_or_sections, whole.shape[axis], axis)
    results = job.outputs([_resized(whole.shape, axis, size) for size in sizes], whole.layout)
    for result, part in zip(results, _parts(job.apart(whole, *results), axis, sizes), strict=True):
        job.move(result, part)
    return results


def _draw_concat(d: Draw) -> Any:
    axis = d.axis(shape := d.shape())
    other = _resized(shape, axis % len(shape), d.small())
    return ([d.array(shape), d.array(other)],), {"axis": axis}


@template_op(
    DType,
    lambda key: [Variant(copying.RECIPE), *_channels.kernels(key)],
    Traits(
        arrays=("xs",),
        lists=("xs",),
        formula=lambda xs, axis: np.concatenate(xs, axis),
        role=Role.JOIN,
        blocking=lambda call: Blocking(None, parameters=()),  # its copies convert the layout
        separates_images=lambda call: (
            spares_axis(call, 0) and not any(map(is_constant, call.inputs))
        ),
        rows=lambda call: same_rows(call) if call.args["axis"] % 4 == 1 else None,
    ),
    Reference(np.concatenate, _draw_concat),
)
def concat(job: Job, xs: Any, axis: int = 0) -> Any:
    """The arrays joined along `axis`, in the layout of the first that is not empty."""
    if not isinstance(xs, list | tuple):
        raise SignatureError(f"xs must be a list of arrays, not {type(xs).__name__}")
    if not xs:
        raise ArgumentError("xs is empty; concat needs at least one array")
    parts = job.inputs(**{f"xs[{k}]": each for k, each in enumerate(xs)})
    first = parts[0].shape
    axis = as_axis_of(first, axis)
    for k, part in enumerate(parts):
        if len(part.shape) != len(first) or _resized(part.shape, axis, first[axis]) != first:
            raise ArgumentError(
                f"xs[{k}] has shape {part.shape}, but xs[0] has {first}; "
                f"they may differ only along axis {axis}"
            )
    sizes = [part.shape[axis] for part in parts]
    layout = next((part for part in parts if part.array.size), parts[0]).layout
    result = job.output(_resized(first, axis, sum(sizes)), layout)
    parts = [job.apart(part, result) for part in parts]
    for place, part in zip(_parts(result, axis, sizes), parts, strict=True):
        job.move(place, part)
    return result


_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _keeps_first_axis(call: Call) -> bool:
    perm = call.args["perm"]
    return perm is not None and as_axes(call.args["x"].shape, perm, "perm")[0] == 0


def _transposes_blocks(call: Call) -> Blocking:
    """Between blocks and channels last, a transpose is one copy of whole vectors."""
    perm, x = call.args["perm"], call.args["x"]
    order = () if perm is None else as_axes(x.shape, perm, "perm")
    if order == _CHANNELS_LAST:
        return Blocking(False, ())
    return Blocking(True, ()) if order == _CHANNELS_FIRST else PLAIN


def _draw_transpose(d: Draw) -> Any:
    return (d.array(shape := d.shape()), d.rng.permutation(len(shape)).tolist()), {}


@_declare(
    Traits(
        arrays=("x",),
        formula=lambda x, perm: np.transpose(x, perm),
        role=Role.PERMUTE,
        blocking=_transposes_blocks,
        separates_images=_keeps_first_axis,
    ),
    Reference(np.transpose, _draw_transpose),
)
def transpose(job: Job, x: Any, perm: Sequence[int] | None = None) -> Any:
    """A copy whose axis k is x's axis perm[k]. By default the axes are reversed."""
    [source] = job.inputs(x=x)
    rank = len(source.shape)
    order = tuple(reversed(range(rank))) if perm is None else as_axes(source.shape, perm, "perm")
    if len(order) != rank:
        raise ArgumentError(f"perm is {perm}, but must name each of x's {rank} axes once")
    result = job.output(tuple(source.shape[axis] for axis in order), source.layout)
    source = job.apart(source, result)
    if source.block and order == _CHANNELS_LAST and not result.block:
        job.move(LaidOutArray(result.array.transpose(_CHANNELS_FIRST)), source)
    else:
        job.move(result, LaidOutArray(job.site.unblocked(source, "x").transpose(order)))
    return result


def _margins(pads: Any, shape: Shape, axes: Any) -> list[tuple[int, int]]:
    chosen = tuple(range(len(shape))) if axes is None else as_axes(shape, axes, "axes")
    rank = rank_of(pads, "pads")
    flat = as_ints(np.transpose(pads).ravel() if rank == 2 else pads, "pads", None)
    if rank == 0:
        flat *= 2 * len(chosen)
    if len(flat) != 2 * len(chosen) or (rank > 1 and np.shape(pads)[1:] != (2,)):
        raise ArgumentError(
            f"pads has {len(flat)} values, but {len(chosen)} axes need {2 * len(chosen)}: "
            "all the beginnings and then all the ends, or a (begin, end) pair for each axis"
        )
    margins = dict(zip(chosen, zip(flat, flat[len(chosen) :], strict=False), strict=True))
    return [margins.get(axis, (0, 0)) for axis in range(len(shape))]


def _fill(job: Job, margin: Array, number: Any) -> None:
    if isinstance(number, np.complex128):  # a launch has room for only one part
        job.fill(margin.real, number.real)
        margin, number = margin.imag, number.imag
    job.fill(margin, number)


def _extend(job: Job, line: Array, start: int, size: int, mode: str) -> None:
    """Fill axis 0 from `start + size` on, from the `size` indices before that."""
    done = size
    while start + done < line.shape[0]:
        end = start + done
        if mode == "edge" or size == 1:
            count, source = line.shape[0] - end, line[end - 1 : end]
        elif mode == "wrap":
            count = min(done, line.shape[0] - end)
            source = line[start : start + count]
        else:
            count = min(done - 1, line.shape[0] - end)
            source = line[end - 1 - count : end - 1][::-1]
        job.fill(line[end : end + count], source)
        done += count


def _pads_each_image(call: Call) -> bool:
    return _margins(call.args["pads"], call.args["x"].shape, call.args["axes"])[0] == (0, 0)


def _pad_formula(x: Any, pads: Any, mode: Any, value: float, axes: Any) -> Any:
    margins = _margins(pads, x.shape, axes)
    kept = tuple(slice(max(-begin, 0), end if end < 0 else None) for begin, end in margins)
    added = [(max(begin, 0), max(end, 0)) for begin, end in margins]
    if mode != "constant":
        return np.pad(x[kept], added, mode)
    return np.pad(x, added, constant_values=value)[kept]  # a crop may reach into the other margin


def _draw_pad(d: Draw) -> Any:
    shape = d.shape()
    return (d.array(shape), d.rng.integers(0, 3, 2 * len(shape)).tolist()), d.scalars


def _expected_pad(x: Array, pads: list[int], value: float = 0) -> Any:
    return np.pad(x, np.reshape(pads, (2, -1)).T, constant_values=value)


@_declare(
    Traits(
        arrays=("x",),
        formula=_pad_formula,
        blocking=blocks_if_same_channels,
        separates_images=_pads_each_image,
    ),
    Reference(_expected_pad, _draw_pad, floats=["value"]),
)
def pad(
    job: Job,
    x: Any,
    pads: Any,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0,
    axes: Sequence[int] | None = None,
) -> Any:
    """x with margins. `pads` is every beginning and then every end, or a pair for each axis.

    A negative margin crops. With `axes`, `pads` covers only those.
    """
    [source] = job.inputs(x=x)
    mode = as_choice(mode, "mode", ("constant", "reflect", "edge", "wrap"))
    if not isinstance(value, (int, float, complex, np.generic, np.ndarray)) or np.ndim(value):
        raise SignatureError(f"value must be one number, not {value!r:.40}")
    filler = as_in_numpy(np.array, value, job.dtype)[()]
    margins, kept = _margins(pads, source.shape, axes), source
    for axis, ((begin, end), extent) in enumerate(zip(margins, source.shape, strict=True)):
        low, high = max(-begin, 0), extent - max(-end, 0)
        if extent + begin + end < 0 or (low >= high and mode != "constant" and max(begin, end) > 0):
            raise ArgumentError(f"axis {axis} has size {extent}, too small for pads {begin, end}")
        if begin < 0 or end < 0:
            kept = kept.part(axis, slice(low, max(high, 0)))
    shape = tuple(extent + sum(each) for extent, each in zip(source.shape, margins, strict=True))
    result = target = job.output(shape, source.layout)
    kept = job.apart(kept, result)
    if result.block and (max(margins[1]) > 0 or not result.is_whole):
        target = job.site.on_the_way_to(result, Layout.plain, "the result")

    inner = [target]  # each is without the margins of one more axis
    for axis, (begin, _) in enumerate(margins):
        inner.append(inner[-1].part(axis, slice(max(begin, 0), max(begin, 0) + kept.shape[axis])))
    job.move(inner[-1], kept)
    for axis, (begin, end) in reversed(list(enumerate(margins))):
        line, size = inner[axis].array.swapaxes(0, axis), kept.shape[axis]
        for view, before, after in (line, begin, end), (line[::-1], end, begin):
            if after > 0 and mode == "constant":
                _fill(job, view[max(view.shape[0] - after, 0) :], filler)
            elif after > 0:
                _extend(job, view, max(before, 0), size, mode)
    if filler != 0:
        job.site.zero_padding(target)
    return result
