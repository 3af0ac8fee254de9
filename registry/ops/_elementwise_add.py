"""elementwise_add, which says where the smaller operand starts, and its gradient."""

import math
from functools import partial
from typing import Any

from registry.core.dtypes import FLOATS, DType, Shape
from registry.core.errors import ArgumentError
from registry.dispatch.arranged import Arrangement, Result
from registry.dispatch.declare import arranged_formula_op
from registry.dispatch.reference import Draw, Reference, summed_to
from registry.dispatch.traits import Role
from registry.ops._shapes import as_axis, check_dout


def _aligned(x: Shape, y: Shape, axis: int) -> tuple[Shape, Shape, Shape]:
    """Both shapes at the same rank, and the shape of their sum."""
    long, short = (x, y) if len(x) >= len(y) else (y, x)
    start = len(long) - len(short) if as_axis(axis) == -1 else axis
    room = len(long) - start
    if start < 0 or room < 0 or math.prod(short[room:]) != 1:
        raise ArgumentError(
            f"shape {short} does not fit in {long} from axis {axis}; "
            f"axis must be -1 or from 0 to {len(long) - len(short)}"
        )
    placed = (1,) * start + short[:room] + (1,) * (room - len(short))
    total = tuple([b if a == 1 else a for a, b in zip(long, placed, strict=True)])
    for position, extent in enumerate(placed):
        if extent != 1 and extent != total[position]:
            raise ArgumentError(
                f"shapes {x} and {y} do not broadcast with axis={axis}: {extent} meets "
                f"{total[position]} at axis {position}; axis is where the lower-rank operand starts"
            )
    return (long, placed, total) if long is x else (placed, long, total)


def _sum(x: Any, y: Any) -> Any:
    return x + y


def _copy_and_sum(dout: Any) -> Any:
    return dout, dout


def _draw(d: Draw, douts: int) -> Any:
    shape = d.shape()
    other = tuple(d.pick(size, 1) for size in shape)[d.rng.integers(len(shape)) :]
    return (d.array(shape), d.array(other), *[d.array(shape)] * douts), {}


_GRADIENTS = Reference(lambda x, y, dout: (dout, summed_to(dout, y.shape)), partial(_draw, douts=1))


@arranged_formula_op(_sum, DType, Reference(_sum, partial(_draw, douts=0)), arrays=2, role=Role.ADD)
def elementwise_add(x: Shape, y: Shape, axis: int = -1) -> Arrangement:
    """x + y, with the lower-rank operand starting at `axis` of the other; -1 is NumPy's rule."""
    x_view, y_view, total = _aligned(x, y, axis)
    return Arrangement(((0, x_view), (1, y_view)), (Result(total),))


@arranged_formula_op(_copy_and_sum, FLOATS, _GRADIENTS, arrays=3, summed=True)
def elementwise_add_grad(x: Shape, y: Shape, dout: Shape, axis: int = -1) -> Arrangement:
    """(dx, dy) of elementwise_add: dout summed over the axes where each was broadcast."""
    x_view, y_view, total = _aligned(x, y, axis)
    check_dout(dout, total)
    dx = Result(x, None if x == total else x_view, output=1)
    dy = Result(y, None if y == total else y_view, output=1)
    if x_view == total:
        dx = dx._replace(output=0)
    elif y_view == total:
        dy = dy._replace(output=0)
    else:  # a launch has one sum
        dy = dy._replace(launch=1)
    return Arrangement(((2, dout),), (dx, dy))
