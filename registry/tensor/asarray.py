"""registry.asarray: any array as a Tensor, on a place and in a layout."""

from typing import Any

from registry.backends.interface import Executor
from registry.core.errors import ArgumentError
from registry.core.keys import Layout, Place
from registry.tensor import intake, versions
from registry.tensor.device_site import site_for
from registry.tensor.layout import LaidOutArray
from registry.tensor.tensor import Tensor, array_of


def _executor_for(x: Any, stream: Any) -> Executor:
    """The stream's executor, unless the stream is of another device than x."""
    here = intake.device_of(x, "x")
    if stream is None:
        return intake.executor_for(here, [x])
    return here.backend.executor_near(stream, here.number)


def _wrapped(x: Any, stream: Any) -> Tensor:
    executor = _executor_for(x, stream)
    array = intake.as_array(x, "x", executor)
    executor.claim(array)  # the producer may write again before the next use
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    return Tensor(LaidOutArray(array.view()), versions.torch_tensors(x))


def asarray(
    x: Any,
    place: Place | str | None = None,
    layout: Layout | str | None = None,
    *,
    stream: Any = None,
    device: int | None = None,
) -> Tensor:
    """A Tensor that shares x's memory, or a copy if x is elsewhere or in another layout.

    x is a Tensor, a NumPy array, any DLPack producer, a list or a number; its shape is logical, so
    NCHW for every layout. `place` and `layout` default to x's own. For the rest, see `Tensor.to`.
    """
    tensor = x if isinstance(x, Tensor) else _wrapped(x, stream)
    wanted = tensor.layout if layout is None else Layout(layout)
    if wanted != Layout.plain and len(tensor.shape) != 4:
        raise ArgumentError(f"layout {wanted} is for (N, C, H, W), but x has shape {tensor.shape}")
    tensor = tensor.to(place, stream, device=device)
    if wanted == tensor.layout:
        return tensor
    site = site_for(_executor_for(tensor, stream))
    result = site.laid_empty(tensor.shape, array_of(tensor).dtype, wanted)
    site.move(result, site.laid(tensor, "x"))
    site.bound(None)()
    return Tensor(result)
