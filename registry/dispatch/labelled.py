"""An array formula of xarray's DataArrays: NumPy's answer for their data, with their labels.

Axes are paired by position, as the formula is written. That must agree with their names.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from registry.core.dtypes import phantom_array
from registry.core.errors import ArgumentError, RegistryError
from registry.formula.axis_names import Mixed, Named, result_axes
from registry.formula.recorder.array_trace import ArrayTrace

#: Stands for a size of 1 while names are traced, since a trace does not follow such axes.
_LONGER = 3


def apply(
    name: str,
    operands: dict[str, Any],
    function: Callable[..., Any],
    trace_for: Callable[[Sequence[Any]], ArrayTrace],
) -> Any:
    """Label the results of `function`. It and `trace_for` take the array operands' data."""
    xarray = sys.modules["xarray"]
    if any(isinstance(each, xarray.Dataset | xarray.Variable) for each in operands.values()):
        raise ArgumentError(f"{name} works along axes, so it takes DataArrays; use Dataset.map")
    arrays = {k: each for k, each in enumerate(operands.values()) if hasattr(each, "shape")}
    labelled = {k: each for k, each in arrays.items() if isinstance(each, xarray.DataArray)}
    try:
        xarray.align(*labelled.values(), join="exact", copy=False)
    except ValueError as error:
        raise ArgumentError(f"{name} needs equal labels, as from xarray.align: {error}") from None

    def traced(lengthens: bool) -> ArrayTrace:
        shapes = {k: each.shape for k, each in arrays.items()}
        for k in labelled if lengthens else ():
            shapes[k] = tuple(_LONGER if size == 1 else size for size in shapes[k])
        return trace_for([phantom_array(shapes[k], arrays[k].dtype) for k in arrays])

    real = traced(False)
    try:
        trace = traced(True)
    except RegistryError:
        trace = real
    if [len(shape) for shape, _ in trace.types] != [len(shape) for shape, _ in real.types]:
        trace = real
    try:
        axes = result_axes(trace, {k: each.dims for k, each in labelled.items()})
    except Mixed as mixed:
        raise ArgumentError(
            f"{name} pairs axes by position, and so {mixed.args[0]!r} with {mixed.args[1]!r}; "
            "transpose or rename them, or name the axes with xarray.apply_ufunc"
        ) from None
    made = function(*(each.data if k in labelled else each for k, each in arrays.items()))
    pairs = zip(made if type(made) is tuple else [made], axes, strict=True)
    results = [_with_labels(data, own, list(labelled.values())) for data, own in pairs]
    return tuple(results) if real.returns_tuple else results[0]


def _with_labels(data: Any, axes: dict[int, Named], sources: list[Any]) -> Any:
    """A DataArray. An axis keeps its coordinates only if it keeps its positions."""
    first = sources[0]
    is_alike = data.shape == first.shape and all(first.dims[k] == axes[k].name for k in axes)
    dims: list[Hashable] = []
    for k in range(data.ndim):
        name = axes[k].name if k in axes else first.dims[k] if is_alike else None
        dims.append(f"dim_{k}" if name is None or name in dims else name)
    kept = {(dims[k], data.shape[k]) for k in axes if 0 in axes[k].shifts}
    coordinates = {
        name: each.variable
        for source in reversed(sources)
        for name, each in source.coords.items()
        if kept.issuperset(each.sizes.items()) and (name not in dims or each.dims == (name,))
    }
    return sys.modules["xarray"].DataArray(data, coordinates, dims)
