"""The attributes and methods of an array, such as `.shape`, `.T` and `.sum`, on a tracer."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from registry.core.dtypes import part_of
from registry.formula.recorder.host_calls import called_on_host
from registry.formula.recorder.operands import FUNCTIONS
from registry.formula.rules import masks, movement
from registry.formula.tracing import memory_layout, subscripts
from registry.formula.tracing.conversions import (
    AN_ARRAY,
    as_number,
)
from registry.formula.tracing.size_tracers import shape_shown
from registry.formula.tracing.tracer_state import (
    Traced,
    first_of,
    need_shapes,
    refuse,
    transcript_of,
)


def shape_of(tracer: Traced) -> tuple[Any, ...]:
    shape = shape_shown(first_of(tracer), masks.shape_of(first_of(tracer)))
    if (mask := first_of(tracer).picked) is None:
        return shape
    return as_number(transcript_of(tracer).call("count", masks.count, mask), int), *shape[1:]


def _item(tracer: Any, *position: Any) -> Any:
    if position:
        tracer = tracer.ravel()[position] if len(position) == 1 else tracer[position]
    transcript = transcript_of(tracer)
    if transcript.is_on_host(tracer):
        return transcript.call("item", partial(called_on_host, _real_item), tracer)
    return as_number(tracer, type(tracer.dtype.type(1).item()))


def _real_item(array: Any) -> Any:
    return np.asarray(array).item()


def _listed(tracer: Any) -> Any:
    return [_listed(each) for each in tracer] if tracer.ndim else _item(tracer)


def _reinterpreted(tracer: Any, dtype: Any = None, type: Any = None) -> Any:
    """`x.view`."""
    if dtype is None or dtype is np.ndarray or np.dtype(dtype) == tracer.dtype:
        return tracer
    own, new = tracer.dtype, np.dtype(dtype)
    if part_of(own) == part_of(new):
        need_shapes(tracer)
        record = transcript_of(tracer).recorder("view", movement.in_other_parts, np.ndarray.view)
        return subscripts.linked(tracer, lambda x: record(x, new), lambda _, x: record(x, own))
    if own.itemsize != new.itemsize or own.kind not in "biu" or new.kind not in "iu":
        refuse(tracer, f"a view of {own} as {new}")
    record = transcript_of(tracer).recorder("astype", FUNCTIONS[np.astype], np.astype)
    return subscripts.linked(tracer, lambda x: record(x, new), lambda _, x: record(x, own))


def _conjugate(tracer: Any) -> Any:
    return np.conjugate(tracer) if tracer.dtype.kind == "c" else tracer


def _spread(given: tuple[Any, ...]) -> Any:
    """A method's sizes or axes, which may come one by one or in a sequence."""
    return given[0] if len(given) == 1 else given


def _as_method(function: Callable[..., Any]) -> Callable[[Traced], Any]:
    return lambda tracer: partial(function, tracer)


_METHODS = """
    sum mean prod max min any all var std argmax argmin ravel squeeze swapaxes repeat take dot
    diagonal trace cumsum cumprod nonzero searchsorted choose put
""".split()
#: From an ArrayTracer to each of its other attributes.
ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "shape": shape_of,
    "size": lambda x: math.prod(shape_of(x)),
    "ndim": lambda x: len(masks.shape_of(first_of(x))),
    "itemsize": lambda x: x.dtype.itemsize,
    "nbytes": lambda x: x.size * x.itemsize,
    "strides": memory_layout.strides_of,
    "flags": memory_layout.Flags,
    "flat": memory_layout.flat,
    "device": lambda x: "cpu",
    "real": np.real,
    "imag": np.imag,
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "reshape": _as_method(lambda x, *shape, **how: np.reshape(x, _spread(shape), **how)),
    "transpose": _as_method(lambda x, *axes: np.transpose(x, _spread(axes) if axes else None)),
    "flatten": _as_method(lambda x, order="C": np.ravel(x, order).copy()),
    "compress": _as_method(lambda x, condition, axis=None: np.compress(condition, x, axis)),
    "sort": _as_method(lambda x, *args, **how: x.__setitem__(..., np.sort(x, *args, **how))),
    **dict.fromkeys(("conj", "conjugate"), _as_method(_conjugate)),
    "setflags": _as_method(lambda x, *_args, **_named: None),
    "fill": _as_method(lambda x, value: x.__setitem__(..., value)),
    "item": _as_method(_item),
    "tolist": _as_method(_listed),
    "view": _as_method(_reinterpreted),
    "__array_namespace__": lambda x: AN_ARRAY.__array_namespace__,
    "__array_wrap__": lambda x: lambda array, *_args, **_named: array,
    **{name: _as_method(getattr(np, name)) for name in _METHODS},
    **{name: operator.attrgetter(name) for name in ("dtype", "astype", "copy", "clip", "round")},
}
NEED_SHAPES = ("shape", "size", "ndim", "T", "mT", "nbytes", "strides", "flat")
#: Other methods, which an array that the host can compute serves as it is.
READ_ONLY = ("argsort", "argpartition", "tobytes", "bit_length", "as_integer_ratio", "hex")


class Unasked(NDArrayOperatorsMixin):
    """An attribute that exists, so that `hasattr` is right, and refuses every use."""

    def __init__(self, refuse: Callable[[], Any], array: Any = None) -> None:
        self.refuse, self.array = refuse, array

    def shape_of(self) -> Any:
        """The tracer whose `.shape` this is, if it is one."""
        return object.__getattribute__(self, "array")

    def __getattribute__(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        object.__getattribute__(self, "refuse")()
        raise AssertionError

    __array_ufunc__ = __array_function__ = __getattribute__


for _name in "call bool int float index len iter getitem setitem hash format".split():
    setattr(Unasked, f"__{_name}__", Unasked.__getattribute__)
