"""prelu and its gradient."""

import math
from functools import partial
from typing import Any, Literal

import numpy as np

from registry.core.dtypes import FLOATS, Array, Shape
from registry.core.errors import ArgumentError
from registry.dispatch.arranged import Arrangement, Result
from registry.dispatch.declare import arranged_formula_op
from registry.dispatch.reference import Draw, Reference, summed_to
from registry.ops._shapes import as_axis_of, check_dout


def _slope_shape(x: Shape, alpha: Shape, mode: str, axis: int) -> Shape:
    """The shape in which alpha broadcasts against x."""
    if not isinstance(mode, str) or mode not in ("all", "channel", "element"):
        raise ArgumentError(f"mode must be 'all', 'channel' or 'element', not {mode!r}")
    if mode == "all":
        if math.prod(alpha) != 1:
            raise ArgumentError(
                f"mode 'all' takes one alpha, not shape {alpha}; see modes 'channel' and 'element'"
            )
        return ()
    if mode == "channel":
        axis = as_axis_of(x, axis)
        if math.prod(alpha) != x[axis] or len(alpha) - alpha.count(1) > 1:
            raise ArgumentError(
                f"mode 'channel' takes one alpha for each of the {x[axis]} indices of axis {axis} "
                f"of x {x}, not shape {alpha}"
            )
        return (x[axis],) + (1,) * (len(x) - 1 - axis)
    if alpha not in (x[1:], (1, *x[1:])):
        raise ArgumentError(f"mode 'element' takes alpha of shape {(1, *x[1:])}, not {alpha}")
    return x[1:]


def _forward(x: Any, alpha: Any) -> Any:
    return np.where(x > 0, x, alpha * x)


def _backward(x: Any, alpha: Any, dout: Any) -> Any:
    dout = dout.astype(np.result_type(x, alpha, dout))
    return np.where(x > 0, dout, alpha * dout), np.where(x > 0, 0, x * dout)


def _draw(d: Draw, douts: int) -> Any:
    shape = d.shape(d.pick(2, 4))
    x, alpha, dout = d.array(shape), d.array(shape[1:2]), d.array(shape)
    return (x, alpha, *[dout] * douts), {"mode": "channel"}


def _expected(x: Array, alpha: Array, mode: str) -> Any:
    return _forward(x, alpha.reshape(alpha.shape + (1,) * (x.ndim - 2)))


def _expected_gradients(x: Array, alpha: Array, dout: Array, mode: str) -> Any:
    slopes = alpha.reshape(alpha.shape + (1,) * (x.ndim - 2))
    dx, terms = _backward(x, slopes, dout)
    return dx, summed_to(terms, slopes.shape).reshape(alpha.shape)


@arranged_formula_op(
    _backward,
    FLOATS,
    Reference(_expected_gradients, partial(_draw, douts=1)),
    arrays=3,
    summed=True,
)
def prelu_grad(
    x: Shape,
    alpha: Shape,
    dout: Shape,
    mode: Literal["all", "channel", "element"] = "all",
    axis: int = 1,
) -> Arrangement:
    """(dx, dalpha) of prelu, in one pass. At x = 0 the slope is alpha."""
    slopes = _slope_shape(x, alpha, mode, axis)
    check_dout(dout, x)
    return Arrangement(((0, x), (1, slopes), (2, x)), (Result(x), Result(alpha, slopes, output=1)))


@arranged_formula_op(
    _forward, FLOATS, Reference(_expected, partial(_draw, douts=0)), arrays=2, gradient=prelu_grad
)
def prelu(
    x: Shape, alpha: Shape, mode: Literal["all", "channel", "element"] = "all", axis: int = 1
) -> Arrangement:
    """x where x > 0, else alpha * x.

    alpha is one value (`all`), one for each index of `axis` (`channel`), or of shape
    `(1, *x.shape[1:])` (`element`).
    """
    return Arrangement(((0, x), (1, _slope_shape(x, alpha, mode, axis))), (Result(x),))
