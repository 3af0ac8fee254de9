"""How an array lies in memory, and the views that carry channels from one layout to another."""

import inspect
import math
from itertools import pairwise
from typing import Any, Self

import numpy as np

from registry.backends.device_views import restrided
from registry.backends.interface import Executor
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.keys import Layout

BLOCKS = {Layout.nChw8c: 8, Layout.nChw16c: 16}


def memory_order(array: Array) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def is_dense(array: Array) -> bool:
    """Whether the elements fill one block of memory, in some order of the axes."""
    return array.flags.c_contiguous or array.transpose(memory_order(array)).flags.c_contiguous


def empty_in_order(shape: Shape, dtype: NumPyType, like: Array | None, executor: Executor) -> Array:
    """Allocate an array whose axes lie in memory as those of `like`."""
    if like is None or like.flags.c_contiguous:
        return executor.empty(shape, dtype)
    order = memory_order(like)
    return executor.empty(tuple(shape[axis] for axis in order), dtype).transpose(np.argsort(order))


class LaidOutArray:
    """An array with its layout: what a Tensor holds, and what ops that know layouts work on.

    `array` has the logical shape, except when blocked: then it is (N, blocks, H, W, lanes), and
    `channels` counts the lanes in use. A range of another tensor's channels may start inside a
    block, at `first_lane`, and may end inside one whose other lanes are that tensor's channels.
    """

    def __init__(
        self,
        array: Array,
        layout: Layout = Layout.plain,
        channels: int = 0,
        first_lane: int = 0,
        shares_last_block: bool = False,
    ) -> None:
        self.array, self.layout, self.channels = array, layout, channels
        self.first_lane, self.shares_last_block = first_lane, shares_last_block
        #: The number of channels in a block, or 0 when not blocked.
        self.block = BLOCKS.get(layout, 0)
        shape = array.shape
        self.shape: Shape = (shape[0], channels, *shape[2:4]) if self.block else shape
        self.dtype: NumPyType = array.dtype

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Released pickles hold only the constructor's arguments."""
        given = {name: state[name] for name in inspect.signature(LaidOutArray).parameters}
        vars(self).update(vars(LaidOutArray(**given)))

    @classmethod
    def empty(cls, shape: Shape, dtype: NumPyType, layout: Layout, executor: Executor) -> Self:
        """Allocate a buffer that the layout sizes. The caller must zero `padding`."""
        if layout == Layout.plain:
            return cls(executor.empty(shape, dtype))
        n, c, h, w = shape
        if layout == Layout.nhwc:
            return cls(executor.aligned((n, h, w, c), dtype).transpose(0, 3, 1, 2), layout)
        block = BLOCKS[layout]
        return cls(executor.aligned((n, -(-c // block), h, w, block), dtype), layout, c)

    @property
    def is_whole(self) -> bool:
        """Whether every lane of `array` is a channel or padding of its own."""
        return not (self.first_lane or self.shares_last_block)

    @property
    def padding(self) -> Array | None:
        used = self.block and (self.first_lane + self.channels) % self.block
        return self.array[:, -1:, :, :, used:] if used and not self.shares_last_block else None

    def holding(self, array: Array) -> "LaidOutArray":
        """The same layout over other memory."""
        return LaidOutArray(
            array, self.layout, self.channels, self.first_lane, self.shares_last_block
        )

    def part(self, axis: int, taken: slice) -> "LaidOutArray":
        """A view of a range along one axis. Blocked channels can be taken only in steps of 1."""
        if axis != 1 or not self.block:
            return self.holding(self.array[(*[slice(None)] * axis, taken)])
        start, stop, _ = taken.indices(self.channels)
        if stop <= start:
            return LaidOutArray(self.array[:, :0], self.layout)
        low, high = self.first_lane + start, self.first_lane + stop
        array = self.array[:, low // self.block : -(-high // self.block)]
        shares = (self.shares_last_block or stop < self.channels) and high % self.block > 0
        return LaidOutArray(array, self.layout, stop - start, low % self.block, shares)

    def channel_runs(self, start: int, periods: int, period: int, blocks: int, lanes: int) -> Array:
        """(N, periods, blocks, H, W, lanes): `blocks` runs of channels, once every `period`."""
        n, _, h, w = self.shape
        batch, channel, row, column, *lane = self.array.strides
        block = self.block or math.inf
        if self.block:
            at, within = divmod(self.first_lane + start, self.block)
            origin = self.array[:, at:, :, :, within:]
        else:
            origin, lane = self.array[:, start:], [channel]

        def stride(count: int) -> int:
            return count * lane[0] if count < block else count // self.block * channel

        strides = (batch, stride(period), stride(lanes), row, column, lane[0])
        runs: Array = restrided(origin, (n, periods, blocks, h, w, lanes), strides)
        return runs


Laid = LaidOutArray  # the name in released pickles of Tensors


def pieces(to: LaidOutArray, source: LaidOutArray) -> list[tuple[Array, Array]]:
    """Pairs of strided views, which together copy one tensor to another of the same shape."""
    if not (to.block or source.block):
        return [(to.array, source.array)]
    coarse, fine = (to, source) if to.block >= source.block else (source, to)
    fine = fine if fine.block else coarse
    # The pattern of block boundaries repeats with the larger block, between a head and a tail.
    channels, small, period, pairs = to.shape[1], fine.block, coarse.block, []
    head = min(channels, -coarse.first_lane % period)
    repeats = (channels - head) // period
    tail = head + repeats * period
    for low, high, times in (0, head, 1), (head, head + period, repeats), (tail, channels, 1):
        if not times or low == high:
            continue
        cuts = range(low + 1 + -(fine.first_lane + low + 1) % small, high, small)
        runs = [(a, 1, b - a) for a, b in pairwise([low, *cuts, high])]
        if len(runs) * small == high - low:
            runs = [(low, len(runs), small)]
        for start, blocks, lanes in runs:
            run = start, times, period, blocks, lanes
            pairs.append((to.channel_runs(*run), source.channel_runs(*run)))
    return pairs


def as_laid(value: Any) -> Any:
    return LaidOutArray(value) if isinstance(value, np.ndarray) else value
