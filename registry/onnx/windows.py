"""The geometry that ONNX's convolutions and pools share."""

from typing import Any

from registry.core.errors import ArgumentError
from registry.core.tape import greatest
from registry.graph.ir import Value
from registry.onnx import limits

AUTO_PAD = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def shared(total: int, auto_pad: str) -> tuple[int, int]:
    """Split padding into (before, after). Only SAME_UPPER puts the odd cell at the end."""
    small, large = total // 2, total - total // 2
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


class Window:
    """A window's attributes, with one entry for each spatial axis."""

    def __init__(self, x: Value, window: Any, strides: Any, dilations: Any, pads: Any) -> None:
        self.sizes, rank = x.shape[2:], x.ndim - 2
        self.window, self.strides = list(window), strides or [1] * rank
        self.dilations, pads = dilations or [1] * rank, pads or [0] * 2 * rank
        lengths = {len(self.window), len(self.strides), len(self.dilations), len(pads) / 2}
        if rank < 1 or lengths != {rank} or min(self.strides) < 1:
            raise ArgumentError(
                f"its window, strides, dilations or pads do not fit shape {x.shape}"
            )
        self.margins = list(zip(pads[:rank], pads[rank:], strict=True))
        self.spans = [(k - 1) * d + 1 for k, d in zip(self.window, self.dilations, strict=True)]
        largest = max(*self.spans, *self.strides, *self.dilations, *pads)
        limits.check(largest, limits.WINDOW, "a span, stride, dilation or pad of its window")

    def pad(self, auto_pad: str) -> "Window":
        if auto_pad == "VALID":
            self.margins = [(0, 0)] * len(self.sizes)
        elif auto_pad.startswith("SAME"):
            axes = zip(self.sizes, self.strides, self.spans, strict=True)
            totals = [
                greatest(0, (-(-size // step) - 1) * step + span - size)
                for size, step, span in axes
            ]
            self.margins = [shared(total, auto_pad) for total in totals]
        return self

    @property
    def axes(self) -> tuple[tuple[int, ...], ...]:
        """For each axis: the window's size, its stride, its dilation, and the padding before."""
        before = [each for each, _ in self.margins]
        return tuple(zip(self.window, self.strides, self.dilations, before, strict=True))

    def options(self, axes: slice) -> dict[str, Any]:
        """An op's stride, dilation and padding for two axes, or for one as an image's height."""
        return {
            "stride": [*self.strides[axes], 1][:2],
            "dilation": [*self.dilations[axes], 1][:2],
            "padding": [n for pair in [*self.margins[axes], (0, 0)][:2] for n in pair],
        }
