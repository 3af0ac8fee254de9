"""SciPy's splines with constant coefficients, as a search and a polynomial."""

import sys
from operator import index
from typing import Any

import numpy as np

from registry.formula.tracing.composed import composes
from registry.formula.tracing.tracer_state import refuse, tracer_in

#: Up to this many pieces, their coefficients are chosen by comparisons, and not looked up.
_MOST_COMPARED = 12


@composes("scipy.interpolate._interpolate._PPolyBase.__call__")
def _polynomial(self: Any, x: Any, nu: Any = 0, extrapolate: Any = None) -> Any:
    interpolate = sys.modules["scipy.interpolate"]
    if not isinstance(self, interpolate.PPoly) or self.c.ndim != 2 or self.x[0] > self.x[-1]:
        refuse(tracer_in((x, nu)), "this kind of spline", "use a PPoly of one curve")
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    x, knots = np.asarray(x, float), np.array(self.x)
    if extrapolate == "periodic":
        x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])
    pieces = np.flatnonzero(np.diff(knots))
    table = np.vstack([knots[:-1], self.derivative(index(nu)).c])[:, pieces]
    if len(pieces) <= _MOST_COMPARED:
        rows = list(table[:, 0])
        for own in table.T[1:]:
            rows = [np.where(x >= own[0], new, old) for new, old in zip(own, rows, strict=True)]
    else:
        at = np.searchsorted(table[0, 1:], x, "right")
        rows = [np.take(each, at) for each in table]
    offset = x - rows[0]
    y = np.where(x == x, rows[1], x)
    for coefficient in rows[2:]:
        y = y * offset + coefficient
    return y if extrapolate else np.where((x < knots[0]) | (x > knots[-1]), np.nan, y)


def _in_pieces(knots: Any, coefficients: Any, degree: int) -> Any:
    """A B-spline as a PPoly, over the interval that it is defined on."""
    kind = sys.modules["scipy.interpolate"].PPoly
    whole, end = kind.from_spline((knots, coefficients, degree)), len(knots) - degree
    return kind(whole.c[:, degree : end - 1], whole.x[degree:end])


@composes("scipy.interpolate._bsplines.BSpline.__call__")
def _b_spline(self: Any, x: Any, nu: Any = 0, extrapolate: Any = None) -> Any:
    if self.c.shape[1:] not in ((), (1,)) or self.c.dtype.kind != "f":
        refuse(tracer_in((x, nu)), "a spline of several curves", "make one for each")
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    y = _polynomial(_in_pieces(self.t, np.ravel(self.c), self.k), x, nu, extrapolate)
    return np.expand_dims(y, -1 if self.axis == 0 else 0).copy() if self.c.ndim > 1 else y


@composes("scipy.interpolate._fitpack_py.splev")
@composes("scipy.interpolate._fitpack_impl.splev")
def _splev(x: Any, tck: Any, der: Any = 0, ext: Any = 0) -> Any:
    if not isinstance(tck, tuple | list) or tracer_in(tck) is not None or np.ndim(tck[1]) != 1:
        return NotImplemented
    spline, x = _in_pieces(*tck), np.asarray(x, float)
    low, high = spline.x[0], spline.x[-1]
    if ext == 2 and np.any((x < low) | (x > high)):
        raise ValueError("Found x value not in the domain")
    y = _polynomial(spline, np.clip(x, low, high) if ext == 3 else x, der, True)
    return np.where((x < low) | (x > high), 0, y) if ext == 1 else y
