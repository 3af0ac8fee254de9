"""Turns what users pass into NumPy arrays, without a copy wherever it has memory of its own."""

import sys
from typing import Any

import numpy as np

from registry.core.dtypes import Array, DType, listed, numpy_type
from registry.core.errors import ArgumentError, DTypeError, OutputTypeError, RegistryError
from registry.runtime.native import native

_HOST_DEVICES = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost


class _Exporter:
    """Passes a DLPack tensor on to NumPy, which knows no bfloat16, as uint16."""

    def __init__(self, producer: Any) -> None:
        self.producer, self.relabelled = producer, False
        self.__dlpack_device__ = producer.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        self.relabelled = native().relabel_bfloat16(capsule)
        return capsule


def _view(value: Any, name: str) -> Array | None:
    """The value's own memory, if it is an array of some kind."""
    if isinstance(value, np.ndarray):
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
            raise DTypeError(f"{name} is a masked array; pass {name}.filled(value) or {name}.data")
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        return None
    try:
        if value.__dlpack_device__()[0] in _HOST_DEVICES:
            exporter = _Exporter(value)
            array = np.from_dlpack(exporter)
            return array.view(numpy_type(DType.bfloat16)) if exporter.relabelled else array
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DTypeError(f"{name} could not be read through DLPack: {error}") from error
    raise ArgumentError(f"{name} is not in host memory; copy it to the CPU first")


def viewed_if_possible(value: Any) -> Any:
    """For a quick first try. Whatever is wrong with the value, `as_array` says."""
    try:
        array = _view(value, "")
    except RegistryError:
        return value
    return value if array is None else array


def as_array(value: Any, name: str) -> Array:
    """An array of a supported dtype, in either byte order."""
    array = _view(value, name)
    if array is None:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"{name} cannot be read as an array: {error}") from error
    if not listed(array.dtype):
        raise DTypeError(f"{name} has dtype {array.dtype}; convert it to one of {', '.join(DType)}")
    return array


def as_output(value: Any, name: str) -> Array:
    array = _view(value, name)
    if array is None:
        raise OutputTypeError(f"{name} must be an array, not {type(value).__name__}")
    if not array.flags.writeable:
        raise ArgumentError(f"{name} is read-only; pass a writable array, or leave it out")
    if native().overlaps_itself(array):
        raise ArgumentError(
            f"{name} overlaps itself (its strides are {array.strides}); pass a copy"
        )
    return array
