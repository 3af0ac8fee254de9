"""Turns what users pass into arrays, without a copy wherever it has memory of its own."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from registry.backends import device_views
from registry.backends.interface import (
    HOST,
    Device,
    Executor,
    backend_for,
)
from registry.backends.symbolic_array import SymbolicArray
from registry.core import meaning
from registry.core.dtypes import Array, DType, listed
from registry.core.errors import ArgumentError, DTypeError
from registry.core.keys import Place
from registry.tensor import dlpack, exchange
from registry.tensor.tensor import Placed, Tensor, array_of, laid_of

_INTERFACES = {f"__{place}_array_interface__": place for place in Place if place != HOST.place}


def device_of(value: Any, name: str = "an argument") -> Device:
    """The device that holds a value. Anything that is no array is on the host."""
    if isinstance(value, np.ndarray):
        return device_views.device_of(value)
    if isinstance(value, Placed):
        return device_views.device_of(array_of(value))
    producer = as_producer(value)
    return HOST if producer is None else _device_of_producer(producer, name)


def as_producer(value: Any) -> Any:
    """The value if it offers DLPack, or else what offers that for it, if it is a device's array."""
    if hasattr(value, "__dlpack__"):
        return value
    for interface, place in _INTERFACES.items():
        if hasattr(value, interface):
            meaning.check_numbers(value, "an argument")
            return backend_for(place).as_producer(value)
    return None


def executor_for(device: Device, values: Iterable[Any], stream: Any = None) -> Executor:
    """The executor of a call's `stream=`, or with none, the one that its arguments suggest."""
    if stream is not None or device is HOST:
        return device.executor(stream)
    flat = (item for each in values for item in (each if type(each) in (list, tuple) else [each]))
    arrays = (array_of(each) if isinstance(each, Placed) else each for each in flat)
    return device.backend.executor_for(arrays, device.number)


def _device_of_producer(value: Any, name: str) -> Device:
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Tensor:  # its own __dlpack_device__ takes microseconds
        if value.is_cpu:
            return HOST
        for place in Place:
            if device := backend_for(place).device_of_torch(value):
                return device
    meaning.check_numbers(value, name)
    return dlpack.device_of(value, name)


def view(
    value: Any, name: str, executor: Executor | None = None, writes: bool = False
) -> Array | None:
    """The value's own memory, if it is an array of some kind. `executor` will use it first.

    An input with operators of its own is left to `as_any_array`, so that no warm path takes it.
    """
    if isinstance(value, Tensor):
        if laid_of(value).block:
            raise ArgumentError(f"{name} is in layout {value.layout}, and must be plain")
        return array_of(value)
    if isinstance(value, np.ndarray):
        if type(value) in (np.ndarray, device_views.DeviceView, SymbolicArray):
            return value
        meaning.check_numbers(value, name)
        return np.asarray(value) if writes or not meaning.has_own_operators(value) else None
    if isinstance(value, Placed):
        raise DTypeError(f"{name} is a TensorList, but one array is needed; pass a sample of it")
    if (value := as_producer(value)) is None:
        return None
    meaning.check_numbers(value, name)
    if hasattr(value, "resolve_neg") and (value.is_neg() or value.is_conj()):  # torch's lazy signs
        if writes:
            raise ArgumentError(f"{name} is a negated view, which cannot be written through DLPack")
        value = value.resolve_conj().resolve_neg()
    device = _device_of_producer(value, name)
    nearby = executor if executor and executor.device == device else executor_for(device, [value])
    array = dlpack.view(value, name, nearby, writes)
    exchange.admit(value, array, device)
    return array


def as_any_array(value: Any, name: str, executor: Executor | None = None) -> Array:
    array = view(value, name, executor)
    return host_array(value, name) if array is None else array


def host_array(value: Any, name: str) -> Array:
    """What `np.asarray` gives, unless that would drop a meaning. The caller sees to labels."""
    meaning.check_numbers(value, name)
    value = meaning.computed(value, name)
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be read as an array: {error}") from error


def as_array(value: Any, name: str, executor: Executor | None = None) -> Array:
    """An array of a supported dtype, in either byte order."""
    return check_dtype(as_any_array(value, name, executor), name)


def check_dtype(array: Array, name: str) -> Array:
    if not listed(array.dtype):
        raise DTypeError(f"{name} has dtype {array.dtype}; convert it to one of {', '.join(DType)}")
    return array
