"""elementwise_add, which says where the smaller operand starts, and its gradient."""

import math
from typing import Any

import numpy as np

from registry.core.dtypes import FLOATS, DType
from registry.core.errors import ArgumentError
from registry.dispatch.arguments import Shape, as_operand, overlap
from registry.dispatch.declare import arranged
from registry.dispatch.op import Launch
from registry.ops._shapes import as_axis, check_dout, gradients, result_dtype, shape_of, viewed
from registry.tensor.intake import as_array


def _aligned(x: Shape, y: Shape, axis: int) -> tuple[Shape, Shape, Shape]:
    """Both shapes at the same rank, and the shape of their sum."""
    if as_axis(axis) == -1 and x == y:
        return x, y, x
    long, short = (x, y) if len(x) >= len(y) else (y, x)
    start = len(long) - len(short) if axis == -1 else axis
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


@arranged(_sum, DType)
def elementwise_add(launch: Launch, x: Any, y: Any, axis: int = -1, *, out: Any = None) -> Any:
    """x + y, with the lower-rank operand starting at `axis` of the other; -1 is NumPy's rule."""
    x, y = as_operand(x, "x"), as_operand(y, "y")
    x_shape, y_shape, _ = _aligned(shape_of(x), shape_of(y), axis)
    return launch((viewed(x, x_shape), viewed(y, y_shape)), out)


@arranged(_copy_and_sum, FLOATS, summed=True)
def elementwise_add_grad(
    launch: Launch, x: Any, y: Any, dout: Any, axis: int = -1, *, out: Any = None
) -> tuple[Any, Any]:
    """(dx, dy) of elementwise_add: dout summed over the axes where each was broadcast."""
    x, y, dout = shape_of(as_operand(x, "x")), shape_of(as_operand(y, "y")), as_array(dout, "dout")
    x_shape, y_shape, total = _aligned(x, y, axis)
    check_dout(dout, total)
    dtype = result_dtype(dout)
    dx, dy = gradients(out, (x, y), dtype)
    dx = _allocate(x, dout, dtype) if dx is None else dx
    dy = _allocate(y, dout, dtype) if dy is None else dy
    first, second = dx.reshape(x_shape), dy.reshape(y_shape)
    if total in (x_shape, y_shape):
        launch((dout,), (first, second) if x_shape == total else (second, first))
    else:
        kept = np.empty_like(dout, dtype) if overlap(dx, dout) else ...
        launch((dout,), (kept, first))
        launch((dout if kept is ... else kept,), (..., second))
    return dx, dy


def _allocate(shape: Shape, dout: Any, dtype: Any) -> Any:
    return np.empty_like(dout, dtype) if shape == dout.shape else np.empty(shape, dtype)
