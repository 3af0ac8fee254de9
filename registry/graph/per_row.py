"""Which nodes make a few rows of an image from a few rows of their inputs."""

from typing import Any, NamedTuple

import numpy as np

from registry.dispatch.op import Transform
from registry.graph.ir import REORDER, Node, Value, values_in
from registry.ops._channels import PICK
from registry.ops._image import Axis, as_margins, as_pair, slide
from registry.ops._resize import Proportional, stretches

_SLIDING = ("conv2d", "max_pool2d", "avg_pool2d")


class Rows(NamedTuple):
    """How a node's result follows from the rows of its inputs."""

    #: For the parameters that it needs only some rows of. It reads the others whole.
    windows: dict[str, Axis]
    #: Each position of a window gives this many rows.
    factor: int = 1

    def positions(self, rows: range) -> range:
        return range(rows.start // self.factor, -(-rows.stop // self.factor))

    def made(self, rows: range) -> range:
        """The fewest rows that it can make, with these among them."""
        positions = self.positions(rows)
        return range(positions.start * self.factor, positions.stop * self.factor)

    def spanned(self, name: str, rows: range) -> tuple[int, int]:
        axis, positions = self.windows[name], self.positions(rows)
        first, last = (each * axis.stride - axis.before for each in (positions[0], positions[-1]))
        return first, last + axis.span

    def read(self, name: str, rows: range) -> range:
        start, stop = self.spanned(name, rows)
        return range(max(start, 0), min(stop, self.windows[name].size))


def _axes(node: Node) -> list[Axis]:
    args, is_conv = node.args, node.kind == "conv2d"
    window = args["weight"].shape[2:] if is_conv else as_pair(args["kernel_size"], "kernel_size")
    stride = window if args["stride"] is None else args["stride"]
    ceil = bool(args.get("ceil_mode"))
    return slide(args["x"].shape, window, stride, args["padding"], args["dilation"], ceil)


def _repeats_pixels(args: dict[str, Any], y: Value) -> bool:
    """Whether a resize turns each pixel into a rectangle of copies, all of one size."""
    shape = args["x"].shape
    if args["mode"] != "nearest" or isinstance(args["sizes"], Proportional):
        return False
    rules = args["coordinate_transformation_mode"], args["nearest_mode"]
    for axis, by in stretches(shape, args["sizes"], args["scales"], args["axes"]).items():
        old, new = shape[axis], y.shape[axis]
        if by.span % old or (axis < 2 and new != old):
            return False
        if not np.array_equal(by.positions(*rules, new), np.arange(new) * old // new):
            return False
    return True


def _tiles_rows(args: dict[str, Any], y: Value) -> bool:
    """Whether a transposed convolution's windows lie end to end down the image."""
    window, (margins, _) = args["weight"].shape[2], as_margins(args["padding"])
    stride, dilation = (as_pair(args[name], name)[0] for name in ("stride", "dilation"))
    is_exact = y.shape[2] == window * args["x"].shape[2]
    return is_exact and (stride, dilation, margins) == (window, 1, (0, 0))


def _rows_of(node: Node, y: Value) -> Rows | None:
    args, same = node.args, Axis(y.shape[2], y.shape[2])
    if isinstance(node.op, Transform) or node.op is PICK or node.op == REORDER:
        return Rows(dict.fromkeys(args, same))
    if node.kind == "concat":
        return Rows({"xs": same}) if args["axis"] % 4 == 1 else None
    if node.kind in _SLIDING:
        down, _ = _axes(node)
        meets_image = max(down.before, down.after) < down.span  # or a band could be all padding
        return Rows({"x": down, "residual": same}) if meets_image else None
    enlarges = {"resize": _repeats_pixels, "conv2d_transpose": _tiles_rows}.get(node.kind)
    if enlarges and enlarges(args, y):
        height = args["x"].shape[2]
        factor = y.shape[2] // height
        residual = Axis(y.shape[2], height, factor, factor)
        return Rows({"x": Axis(height, height), "residual": residual}, factor)
    return None


def rows_of(node: Node) -> Rows | None:
    """None if it cannot make only some rows."""
    [y, *others] = node.outputs
    rows = None if others or y.ndim != 4 or not y.size else _rows_of(node, y)
    if not rows:
        return None
    for name, axis in list(rows.windows.items()):
        values = values_in(node.args.get(name))
        if all(each.shape[-2:-1] != (axis.size,) for each in values):  # absent, or broadcast
            del rows.windows[name]
        elif any(each.ndim != 4 or each.constant is not None or not each.size for each in values):
            return None
    return rows


def settings_for(node: Node, rule: Rows, rows: range) -> dict[str, Any]:
    """The arguments that change when it makes only these rows, from those that it reads."""
    if isinstance(node.op, Transform):
        return {}
    if node.kind == "resize":
        sizes = {"sizes": (len(rows), node.outputs[0].shape[3]), "scales": None, "axes": None}
        return sizes | {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if node.kind not in _SLIDING:
        return {}
    (down, across), (start, stop) = _axes(node), rule.spanned("x", rows)
    top, bottom = max(-start, 0), min(max(stop - down.size, 0), down.after)
    changed: dict[str, Any] = {"padding": (top, bottom, across.before, across.after)}
    if "ceil_mode" in node.args and isinstance(node.args["padding"], str):
        changed["ceil_mode"] = False  # a named padding overrides it
    return changed
