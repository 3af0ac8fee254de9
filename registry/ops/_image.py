"""Images and sliding windows, as the kernels of convolutions and pools address them."""

from typing import Any, NamedTuple, Self

import numpy as np

from registry.core.dtypes import Array, DType, Shape
from registry.core.errors import ArgumentError
from registry.core.keys import VECTOR_BYTES, Key, Layout
from registry.dispatch.templated import Job
from registry.dispatch.traits import EITHER_LAYOUT, PLAIN, Blocking, Call, Named, Rows, Span, Window
from registry.ops._broadcasts import on_stored
from registry.ops._shapes import as_choice, as_int, as_ints, rank_of
from registry.tensor.layout import LaidOutArray

_UNBLOCKED = 62


class Image(NamedTuple):
    """An image for a kernel, with strides in bytes. Channel c is in block `c >> shift`."""

    data: Array | None = None
    batch: int = 0
    block: int = 0
    row: int = 0
    column: int = 0
    lane: int = 0
    shift: int = _UNBLOCKED
    channels: int = 0
    reach: int = 0  # the channels, and their padding

    @classmethod
    def of(cls, laid: LaidOutArray | None) -> Self:
        if laid is None:
            return cls()
        array, channels = laid.array, laid.shape[1]
        if not laid.block:
            batch, lane, row, column = array.strides
            return cls(array, batch, 0, row, column, lane, _UNBLOCKED, channels, channels)
        reach = channels if laid.shares_last_block else array.shape[1] * laid.block
        batch, block, row, column, lane = array.strides
        shift = laid.block.bit_length() - 1
        return cls(array, batch, block, row, column, lane, shift, channels, reach)


class Axis(NamedTuple):
    """One axis of a sliding window: output i reads `i * stride - before + tap * dilation`."""

    size: int
    length: int  # of the output
    window: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1


def lanes_of(key: Key) -> int:
    """The channels in one vector of a CPU kernel."""
    return VECTOR_BYTES[key.isa] // (8 if key.dtype == DType.float64 else 4) if key.isa else 1


def check_image(laid: LaidOutArray, name: str) -> Shape:
    if len(laid.shape) != 4:
        raise ArgumentError(f"{name} must have the shape (N, C, H, W), not {laid.shape}")
    return laid.shape


def as_pair(value: Any, name: str, least: int = 1) -> tuple[int, ...]:
    if type(value) is int:
        return (as_int(value, name, least),) * 2
    numbers = as_ints(value, name, least)
    if len(numbers) not in (1, 2):
        raise ArgumentError(f"{name} must be one int or (height, width), not {value}")
    return numbers * (3 - len(numbers))


def as_margins(padding: Any) -> list[tuple[int, int]]:
    if type(padding) is int:
        return [(as_int(padding, "padding"),) * 2] * 2
    numbers = as_ints(np.ravel(padding) if rank_of(padding, "padding") == 2 else padding, "padding")
    if len(numbers) not in (1, 2, 4):
        raise ArgumentError(
            f"padding must be an int, (height, width) or (top, bottom, left, right), not {padding}"
        )
    top, bottom, left, right = (numbers[k * len(numbers) // 4] for k in range(4))
    return [(top, bottom), (left, right)]


def slide(
    shape: Shape, window: Shape, stride: Any, padding: Any, dilation: Any, ceil: bool = False
) -> list[Axis]:
    """The rows and the columns of a window that slides over an image."""
    named = isinstance(padding, str) and as_choice(padding.lower(), "padding", ("same", "valid"))
    margins = as_margins(0 if named else padding)
    steps = zip(window, as_pair(stride, "stride"), as_pair(dilation, "dilation"), strict=True)
    axes = []
    for name, size, (taps, step, gap), (before, after) in zip(
        ("height", "width"), shape[2:], steps, margins, strict=True
    ):
        span, gap = (taps - 1) * gap + 1, gap if taps > 1 else 1  # one tap has no gaps
        if named == "same":
            total = span - 1 if step == 1 else max(0, (-(-size // step) - 1) * step + span - size)
            before, after = total // 2, total - total // 2
        room = size + before + after - span + (step - 1) * (ceil and not named)
        if room < 0:
            raise ArgumentError(
                f"the window spans {span} along the {name}, but x has {size} there, "
                f"or {size + before + after} with its padding"
            )
        # A graph's passes can tell that an open size is kept only if nothing is done to it.
        length = size + (before + after - span + 1) if step == 1 else room // step + 1
        if ceil:
            length -= (length - 1) * step >= size + before  # it would start in the padding
        axes.append(Axis(size, length, taps, step, gap, before, after))
    return axes


def windows(x: Array, size: int, stride: int, padding: int, fill: float = 0) -> Array:
    """For references: an image's square windows, as (N, C, rows, columns, size, size)."""
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=fill)
    every = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
    return every[:, :, ::stride, ::stride]


def taps(x: Any, along: int, axis: Axis, fill: float = 0) -> list[Any]:
    """For formulas: what each tap of a window reads as it slides along one of x's axes."""
    reach = (axis.length - 1) * axis.stride + 1
    margins = [(0, 0)] * x.ndim
    margins[along] = axis.before, axis.after + axis.stride - 1  # for a last window that overhangs
    padded, before = np.pad(x, margins, constant_values=fill), (slice(None),) * (along % x.ndim)
    starts = range(0, axis.span, axis.dilation)
    return [padded[(*before, slice(start, start + reach, axis.stride))] for start in starts]


def sliding_rows(axes: list[Axis], **fixed: Any) -> Rows | None:
    """The rule for bands of an op whose window slides over `x`. A band also gets `fixed`."""
    down, across = axes
    if max(down.before, down.after) >= down.span:  # a band could be all padding
        return None
    window = Window(down.size, down.span, down.stride, down.before)

    def for_band(rows: Span) -> Named:
        read = window.spanned(rows)
        top, bottom = max(-read.start, 0), min(max(read.stop - down.size, 0), down.after)
        return {"padding": (top, bottom, across.before, across.after), **fixed}

    return Rows({"x": window, "residual": Window(down.length)}, for_band=for_band)


def blocks_if_same_channels(call: Call) -> Blocking:
    """The layouts of an op that takes blocks unless it changes the number of channels."""
    return EITHER_LAYOUT if call.inputs[0].shape[1] == call.outputs[0].shape[1] else PLAIN


def _suits(job: Job, laid: LaidOutArray) -> bool:
    """Whether a kernel can move a vector of its channels in one access. A GPU takes any strides."""
    if laid.first_lane or not job.key.isa:
        return not laid.first_lane
    if laid.block:
        return laid.block >= lanes_of(job.key)
    return laid.shape[1] == 1 or laid.array.strides[1] == laid.dtype.itemsize


def own_layout(job: Job) -> Layout:
    return Layout.nChw16c if lanes_of(job.key) > 8 else Layout.nChw8c


def readable(job: Job, laid: LaidOutArray, name: str, layout: Layout | None = None) -> LaidOutArray:
    return laid if _suits(job, laid) else job.site.in_layout(laid, layout or own_layout(job), name)


def readable_input(job: Job, x: LaidOutArray) -> LaidOutArray:
    """An input in a layout that kernels can read, without copying out its broadcast axes."""
    if _suits(job, x) or not (x.block or x.array.strides[1]):
        return x
    return on_stored(x, lambda stored: readable(job, stored, "x"))


def writable(job: Job, laid: LaidOutArray, layout: Layout | None = None) -> LaidOutArray:
    if _suits(job, laid):
        return laid
    return job.site.on_the_way_to(laid, layout or own_layout(job), "the result")
