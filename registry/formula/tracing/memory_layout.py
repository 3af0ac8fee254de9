"""What a formula may ask about its arrays' memory. Each answers as a C-contiguous copy would."""

import math
from operator import index
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from registry.formula.recorder.operands import FUNCTIONS
from registry.formula.shapes.index_maps import IndexMap
from registry.formula.tracing import subscripts
from registry.formula.tracing.composed import composes
from registry.formula.tracing.tracer_state import (
    is_traced_array,
    refuse,
    transcript_of,
    variable_of,
)


class Flags:
    """What a tracer's `.flags` gives. Setting one changes nothing."""

    writeable = aligned = contiguous = c_contiguous = behaved = carray = forc = True
    writebackifcopy = fnc = False

    def __init__(self, tracer: Any) -> None:
        self._tracer, self.owndata = tracer, not variable_of(tracer).is_view

    @property
    def f_contiguous(self) -> bool:
        return sum(size != 1 for size in self._tracer.shape) < 2

    def __getitem__(self, name: str) -> Any:
        short = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable", "A": "aligned"}
        return getattr(self, (short | {"O": "owndata"}).get(name, name.lower()))


def flat(tracer: Any) -> Any:
    """`x.flat`, as a view in one axis whose slices are copies."""
    record = transcript_of(tracer).recorder("reshape", FUNCTIONS[np.reshape], np.reshape)
    shape = tracer.shape
    made = subscripts.linked(tracer, lambda x: record(x, -1), lambda _, x: record(x, shape))
    variable_of(made).is_flat = True
    return made


def strides_of(tracer: Any) -> tuple[int, ...]:
    shape = [index(size) for size in tracer.shape]
    return tuple(tracer.itemsize * math.prod(shape[k + 1 :]) for k in range(len(shape)))


@composes(as_strided)
def _as_strided(x: Any, shape: Any = None, strides: Any = None, *_: Any, **_named: Any) -> Any:
    x = np.asarray(x)
    own = [index(size) for size in x.shape]
    shape = tuple(own if shape is None else [index(size) for size in shape])
    units, reach = strides_of(x), [0] * len(own)
    steps = [[0] * len(shape) for _ in own]
    for k, stride in enumerate(units if strides is None else [index(each) for each in strides]):
        for axis, unit in enumerate(units if shape[k] > 1 else ()):
            steps[axis][k], stride = divmod(stride, unit)
            reach[axis] += steps[axis][k] * (shape[k] - 1)
        if shape[k] > 1 and (stride or steps[0][k] < 0):
            refuse(x, "as_strided with these strides", "use slices or sliding_window_view")
    if any(at >= size for at, size in zip(reach, own, strict=True)) and all(shape):
        refuse(x, "as_strided past the end of an axis", "use slices or sliding_window_view")
    how = IndexMap(shape, (0,) * len(own), tuple(map(tuple, steps)))
    return subscripts.views(x, how, _strided, (shape, how.steps), {})


def _strided(array: Any, shape: Any, steps: Any) -> Any:
    return as_strided(array, shape, np.dot(array.strides, steps).astype(int).tolist())


@composes(np.may_share_memory)
def _may_share_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    return is_traced_array(a) and is_traced_array(b) and variable_of(a).root is variable_of(b).root


@composes(np.shares_memory)
def _shares_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    if _may_share_memory(a, b) and a is not b:
        refuse(a, "np.shares_memory of two views of one array")
    return a is b
