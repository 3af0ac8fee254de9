"""Device memory described as a NumPy array, so that one code path slices and broadcasts both."""

from typing import Any, Protocol

import numpy as np

from registry.backends.interface import HOST, Device
from registry.backends.native import native
from registry.core.dtypes import Array, NumPyType, Shape


class Allocation(Protocol):
    """A backend's object that keeps some device memory valid."""

    home: Device


class DeviceView(np.ndarray[Any, Any]):
    """Its elements cannot be read on the host, so it never reaches a user."""

    __array_ufunc__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {device_of(self)}>"

    __str__ = __repr__


def device_view(
    storage: Allocation, address: int, shape: Shape, dtype: NumPyType, strides: Shape | None = None
) -> Array:
    view: Array = native().view(DeviceView, storage, address, shape, strides, dtype)
    return view


def storage_of(view: Any) -> Any:
    """The object that owns an array's memory: for a DeviceView, its Allocation."""
    while isinstance(view, np.ndarray):
        view = view.base
    return view


def device_of(value: object) -> Device:
    """The device of a DeviceView, and the host for anything else."""
    return storage_of(value).home if isinstance(value, DeviceView) else HOST


def restrided(array: Array, shape: Shape, strides: Shape) -> Array:
    """Another view of the memory that starts where `array` does."""
    address = native().address(array)
    if isinstance(array, DeviceView):
        return device_view(storage_of(array), address, shape, array.dtype, strides)
    view: Array = native().view(np.ndarray, array, address, shape, strides, array.dtype)
    return view
