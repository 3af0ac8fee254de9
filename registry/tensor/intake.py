"""Turns what users pass into arrays, without a copy wherever it has memory of its own."""

import sys
from typing import Any

import numpy as np

from registry.core.dtypes import Array, DType, listed
from registry.core.errors import ArgumentError, DTypeError
from registry.runtime.stream import Stream, as_stream
from registry.tensor import dlpack, views
from registry.tensor.tensor import Placed, Tensor


def device_of(value: Any, name: str = "an argument") -> int | None:
    """The GPU that holds a value, or None for anything else."""
    if isinstance(value, np.ndarray):
        return views.device_of(value)
    if isinstance(value, Placed):
        return value.device
    return dlpack.device_of(value, name) if hasattr(value, "__dlpack__") else None


def view(value: Any, name: str, stream: Stream | None = None, writes: bool = False) -> Array | None:
    """The value's own memory, if it is an array of some kind. `stream` will use it first."""
    if isinstance(value, Tensor):
        if value._laid.block:
            raise ArgumentError(f"{name} is in layout {value.layout}, and must be plain")
        return value._array
    if isinstance(value, np.ndarray):
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
            raise DTypeError(f"{name} is a masked array; pass {name}.filled(value) or {name}.data")
        return value if isinstance(value, views.DeviceView) else np.asarray(value)
    if isinstance(value, Placed):
        raise DTypeError(f"{name} is a TensorList, but one array is needed; pass a sample of it")
    if not hasattr(value, "__dlpack__"):
        return None
    if hasattr(value, "resolve_neg") and value.is_neg():  # torch exports these without their sign
        if writes:
            raise ArgumentError(f"{name} is a negated view, which cannot be written through DLPack")
        value = value.resolve_neg()
    device = dlpack.device_of(value, name)
    if device is None:
        return dlpack.from_host(value, name, writes)
    nearby = stream if stream and stream.device == device else as_stream(None, device)
    return dlpack.from_device(value, name, nearby._queue, writes)


def as_any_array(value: Any, name: str, stream: Stream | None = None) -> Array:
    array = view(value, name, stream)
    try:
        return np.asarray(value) if array is None else array
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be read as an array: {error}") from error


def as_array(value: Any, name: str, stream: Stream | None = None) -> Array:
    """An array of a supported dtype, in either byte order."""
    return check_dtype(as_any_array(value, name, stream), name)


def check_dtype(array: Array, name: str) -> Array:
    if not listed(array.dtype):
        raise DTypeError(f"{name} has dtype {array.dtype}; convert it to one of {', '.join(DType)}")
    return array
