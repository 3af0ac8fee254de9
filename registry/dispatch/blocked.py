"""Runs a formula on tensors that are not plain, by handing it their memory as strided arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.core.dtypes import NumPyType, Shape
from registry.core.keys import Layout
from registry.dispatch import arguments
from registry.tensor.layout import BLOCKS, LaidOutArray
from registry.tensor.site import Site
from registry.tensor.tensor import Tensor


def involved(values: Sequence[Any], out: Any) -> bool:
    given = (*values, *(out if isinstance(out, tuple) else [out]))
    return any(
        isinstance(each, Tensor | LaidOutArray) and each.layout != Layout.plain for each in given
    )


def _result_layout(tensors: Sequence[LaidOutArray], shape: Shape) -> Layout:
    """The layout of the first full-size operand, or else of the first that is not plain."""
    full = [each for each in tensors if each.shape == shape]
    laid_out = [each for each in tensors if each.layout != Layout.plain]
    return next(iter(full or laid_out or tensors)).layout


def _physical(site: Site, value: Any, layout: Layout, channels: int, name: str) -> Any:
    """An operand as an array that broadcasts against the memory of a result in this layout."""
    if not isinstance(value, LaidOutArray):
        return value
    if layout not in BLOCKS:
        return site.unblocked(value, name)
    if len(value.shape) < 4:
        value = LaidOutArray(value.array.reshape((1,) * (4 - value.array.ndim) + value.shape))
    if value.shape[1] != channels and not value.block:
        return value.array[..., None]
    if value.shape[1] != channels:
        return value.array[..., value.first_lane : value.first_lane + 1]
    return site.in_layout(value, layout, name).array


def emit(
    site: Site,
    named: dict[str, Any],
    out: Any,
    dtypes: list[NumPyType],
    emit_arrays: Callable[[list[Any], tuple[Any, ...]], object],
) -> list[LaidOutArray] | None:
    """Emit a formula on operands that are laid out or scalars. None if the result is not 4-d."""
    tensors = {name: each for name, each in named.items() if isinstance(each, LaidOutArray)}
    shape = arguments.broadcast([(name, np.shape(each)) for name, each in named.items()])
    if len(shape) != 4:
        return None
    given = arguments.laid_outputs(site, out, [shape] * len(dtypes), dtypes)
    layout = _result_layout([*filter(None, given), *tensors.values()], shape)
    inputs = [_physical(site, each, layout, shape[1], name) for name, each in named.items()]
    results = [
        each or site.laid_empty(shape, dtype, layout)
        for each, dtype in zip(given, dtypes, strict=True)
    ]
    targets = [
        each if each.layout == layout and each.is_whole else site.on_the_way_to(each, layout, "out")
        for each in results
    ]
    emit_arrays(inputs, tuple(each.array for each in targets))
    for each in targets:
        site.zero_padding(each)
    return results
