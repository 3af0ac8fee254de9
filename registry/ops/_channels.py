"""Any channels of any tensors, in one pass. Graphs use it for a shuffle with its splits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.codegen.recipe import Recipe
from registry.core.dtypes import Array, DType
from registry.core.keys import Key
from registry.dispatch.declare import template_op
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Blocking, Role, Traits, is_constant, same_rows
from registry.ops._image import lanes_of, own_layout


class Source(NamedTuple):
    """A blocked tensor, with its strides between images and between blocks."""

    data: Array | None = None
    batch: int = 0
    block: int = 0


#: One launch reads this many tensors.
_AT_ONCE = 8
Sources = NamedTuple("Sources", [(f"s{k}", Source) for k in range(_AT_ONCE)])  # type: ignore[misc]


class Picking(NamedTuple):
    y: Array
    sources: Sources
    shares: Array  # see templates/cpu/channels.c.j2
    starts: Array  # each output vector's first share
    images: int
    batch: int  # y's stride
    vectors: int
    pixels: int
    block: int


_KERNEL = Variant(Recipe("channels", Picking), ("channels",))


def kernels(key: Key) -> list[Variant]:
    return [_KERNEL] if key.isa and key.dtype == DType.float32 else []


_TRAITS = Traits(
    arrays=("xs",),
    lists=("xs",),
    role=Role.PICK,
    blocking=lambda call: Blocking(True),
    separates_images=lambda call: not any(map(is_constant, call.inputs)),
    rows=same_rows,
)


@template_op([DType.float32], kernels, _TRAITS, part_of="concat")
def pick_channels(job: Job, xs: Any, picks: Sequence[tuple[int, int]]) -> Any:
    """Gather channels into a new tensor, whose k-th is channel picks[k][1] of xs[picks[k][0]]."""
    sources = job.inputs(**{f"xs[{k}]": each for k, each in enumerate(xs)})
    (images, _, height, width), layout, lanes = sources[0].shape, own_layout(job), lanes_of(job.key)
    result = job.output((images, len(picks), height, width), layout)
    site, y = job.site, result
    if result.layout != layout or not result.array[:1].flags.c_contiguous:
        y = site.on_the_way_to(result, layout, "the result")
    arrays = [site.in_layout(each, layout, "xs").array for each in sources]
    arrays = [each if each[:1].flags.c_contiguous else site.copy_of(each) for each in arrays]
    sizes = images, y.array.strides[0], -(-len(picks) // lanes), height * width, y.block
    for first in range(0, len(arrays), _AT_ONCE):
        own = [Source(each, *each.strides[:2]) for each in arrays[first : first + _AT_ONCE]]
        shares, starts = map(site.constant, _tables(picks, first, lanes, y.block))
        padded = Sources._make([*own, *[Source()] * (_AT_ONCE - len(own))])
        job.launch(_KERNEL, Picking(y.array, padded, shares, starts, *sizes))
    return result


def _tables(picks: Sequence[tuple[int, int]], first: int, lanes: int, block: int) -> list[Array]:
    """The shares and the starts of the launch whose sources begin with the `first`."""
    shares, starts = [], [0]
    for start in range(0, len(picks), lanes):
        taken: dict[tuple[int, int], list[int]] = {}
        for lane, (source, channel) in enumerate(picks[start : start + lanes]):
            taken.setdefault((source, channel // lanes), [-1] * lanes)[lane] = channel % lanes
        for k, ((source, vector), own) in enumerate(sorted(taken.items())):
            if first <= source < first + _AT_ONCE:
                shares.append([source - first, *divmod(vector * lanes, block), k == 0, *own])
        starts.append(len(shares))
    return [np.array(shares, np.int64), np.array(starts, np.int64)]
