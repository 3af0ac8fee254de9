"""Device memory described as a NumPy array, so that one code path slices and broadcasts both."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from registry.backends.interface import HOST, Device
from registry.backends.native import native
from registry.backends.symbolic_array import Address, SymbolicArray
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


class Region(NamedTuple):
    """Where a view lies, in bytes from the first element of another array."""

    offset: int
    shape: Shape
    strides: Shape
    dtype: NumPyType

    def of(self, array: Array) -> Array:
        offset, shape, strides, dtype = self
        address = native().address(array) + offset
        if isinstance(array, DeviceView):
            return device_view(storage_of(array), address, shape, dtype, strides)
        view: Array = native().view(np.ndarray, array, address, shape, strides, dtype)
        return view


def restrided(array: Any, shape: Shape, strides: Shape, offset: int = 0) -> Any:
    """Another view of the memory that starts `offset` bytes after `array` does."""
    if type(array) is SymbolicArray:
        return array.restrided(shape, strides, offset)
    return Region(offset, shape, strides, array.dtype).of(array)


def start_of(array: Any) -> object:
    """This is equal for two arrays if their first elements are in the same place."""
    if type(array) is SymbolicArray:
        return Address(array.memory, array.offset)
    return native().address(array)
