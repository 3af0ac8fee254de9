"""A layer norm along an image's channels, in the CPU's blocked layout. Only graphs use it."""

from typing import Any, NamedTuple

from registry.codegen.recipe import Recipe
from registry.core.dtypes import Array, DType
from registry.dispatch.declare import template_op
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Blocking, Rows, Traits, Window, is_constant
from registry.ops import _dense
from registry.ops._image import Image, own_layout


class ChannelNorm(NamedTuple):
    x: Image
    y: Image
    weight: Array
    bias: Array
    images: int
    height: int
    width: int
    eps: float


_KERNEL = Variant(Recipe("channel_norm", ChannelNorm))
_TRAITS = Traits(
    arrays=("x", "weight", "bias"),
    blocking=lambda call: Blocking(True, ("x",)),
    separates_images=lambda call: all(is_constant(call.args[k]) for k in ("weight", "bias")),
    rows=lambda call: Rows({"x": Window(call.outputs[0].shape[2])}),
)


@template_op([DType.float32], lambda key: [], _TRAITS, part_of="channel_norm")
def channel_norm(job: Job, x: Any, weight: Any, bias: Any, eps: float) -> Any:
    """A layer norm along axis 1 of four. `weight` and `bias` have one value for each channel."""
    source, *by_channel = job.inputs(x=x, weight=weight, bias=bias)
    site, layout = job.site, own_layout(job)
    y = result = job.output(source.shape, layout)
    if result.layout != layout or not result.is_whole:
        y = site.on_the_way_to(result, layout, "the result")
    weight, bias = (_dense.contiguous(job, each.array) for each in by_channel)
    images, _, height, width = source.shape
    given = Image.of(site.in_layout(source, layout, "x")), Image.of(y), weight, bias
    job.launch(_KERNEL, ChannelNorm(*given, images, height, width, float(eps)))
    return result
