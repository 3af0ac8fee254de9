"""prelu and its gradient."""

import math
from typing import Any, Literal

import numpy as np

from registry.core.dtypes import FLOATS, is_float
from registry.core.errors import ArgumentError, DTypeError
from registry.dispatch.arguments import Shape, as_operand
from registry.dispatch.declare import arranged
from registry.dispatch.op import Launch
from registry.ops._shapes import as_axis, check_dout, gradients, result_dtype, shape_of, viewed
from registry.tensor.intake import as_array


def _slope_shape(x: Shape, alpha: Shape, mode: str, axis: int) -> Shape:
    """The shape in which alpha broadcasts against x."""
    if mode == "all":
        if math.prod(alpha) != 1:
            raise ArgumentError(
                f"mode 'all' takes one alpha, not shape {alpha}; see modes 'channel' and 'element'"
            )
        return ()
    if mode == "channel":
        if not -len(x) <= as_axis(axis) < len(x):
            raise ArgumentError(f"axis {axis} is out of range for x of shape {x}")
        if math.prod(alpha) != x[axis] or len(alpha) - alpha.count(1) > 1:
            raise ArgumentError(
                f"mode 'channel' takes one alpha for each of the {x[axis]} indices of axis {axis} "
                f"of x {x}, not shape {alpha}"
            )
        return (x[axis],) + (1,) * (len(x) - 1 - axis % len(x))
    if mode == "element":
        if alpha not in (x[1:], (1, *x[1:])):
            raise ArgumentError(f"mode 'element' takes alpha of shape {(1, *x[1:])}, not {alpha}")
        return x[1:]
    raise ArgumentError(f"mode must be 'all', 'channel' or 'element', not {mode!r}")


def _real(x: Any) -> Any:
    array = as_array(x, "x")
    if not is_float(array.dtype):
        raise DTypeError(f"x has dtype {array.dtype}; prelu takes {', '.join(FLOATS)}")
    return array


def _forward(x: Any, alpha: Any) -> Any:
    return np.where(x > 0, x, alpha * x)


def _backward(x: Any, alpha: Any, dout: Any) -> Any:
    dout = dout.astype(np.result_type(x, alpha, dout))
    return np.where(x > 0, dout, alpha * dout), np.where(x > 0, 0, x * dout)


@arranged(_forward, FLOATS)
def prelu(
    launch: Launch,
    x: Any,
    alpha: Any,
    mode: Literal["all", "channel", "element"] = "all",
    axis: int = 1,
    *,
    out: Any = None,
) -> Any:
    """x where x > 0, else alpha * x.

    alpha is one value (`all`), one for each index of `axis` (`channel`), or of shape
    `(1, *x.shape[1:])` (`element`).
    """
    x, alpha = _real(x), as_operand(alpha, "alpha")
    return launch((x, viewed(alpha, _slope_shape(x.shape, shape_of(alpha), mode, axis))), out)


@arranged(_backward, FLOATS, summed=True)
def prelu_grad(
    launch: Launch,
    x: Any,
    alpha: Any,
    dout: Any,
    mode: Literal["all", "channel", "element"] = "all",
    axis: int = 1,
    *,
    out: Any = None,
) -> tuple[Any, Any]:
    """(dx, dalpha) of prelu, in one pass. At x = 0 the slope is alpha."""
    x, alpha, dout = _real(x), as_operand(alpha, "alpha"), as_array(dout, "dout")
    slopes = _slope_shape(x.shape, shape_of(alpha), mode, axis)
    check_dout(dout, x.shape)
    dtype = result_dtype(x, alpha, dout)
    dx, dalpha = gradients(out, (x.shape, shape_of(alpha)), dtype)
    dalpha = np.empty(shape_of(alpha), dtype) if dalpha is None else dalpha
    dx, _ = launch((x, viewed(alpha, slopes), dout), (dx, dalpha.reshape(slopes)))
    return dx, dalpha
