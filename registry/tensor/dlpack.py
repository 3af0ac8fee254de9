"""DLPack, both ways. NumPy makes and reads the capsules, which are relabelled on the way."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from registry.backends import device_views
from registry.backends.device_views import restrided
from registry.backends.interface import (
    HOST,
    Device,
    Executor,
    backend_for,
)
from registry.backends.native import native
from registry.core.dtypes import CODES, ELEMENTS, Array, numpy_type
from registry.core.errors import ArgumentError, DTypeError, ExportError, RegistryError
from registry.core.keys import Place

_CPU = 1  # DLDeviceType
#: The DLDataTypeCode of each dtype that NumPy's own DLPack lacks. They pass as unsigned integers.
NARROW_FLOATS = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
_UINT = 1
_IN_PLACE = ("__add__", "__iadd__"), ("__getitem__", "__setitem__")


def label(device: Device) -> tuple[int, int]:
    """A device as `__dlpack_device__` gives it."""
    return device.backend.dlpack_types[0], device.number or 0


def device_of(producer: Any, name: str) -> Device:
    """The device that holds a producer's memory."""
    try:
        kind, index = producer.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DTypeError(f"{name} could not be read through DLPack: {error}") from error
    for place in Place:
        if kind in backend_for(place).dlpack_types:
            return HOST if place == HOST.place else Device(place, int(index))
    raise ArgumentError(
        f"{name} is not in host or CUDA memory (its DLPack device type is {int(kind)}); "
        "copy it to the CPU first"
    )


def _codes(name: str) -> tuple[int, int]:
    """A narrow float's code for `relabel`, and that of the integers that stand for it."""
    bits = 8 * ELEMENTS[CODES[name]].size
    return NARROW_FLOATS[name] + 256 * bits, _UINT + 256 * bits


class _Exporter:
    """Shows NumPy a producer's tensor as host memory, and narrow floats as unsigned integers."""

    def __init__(self, producer: Any, writes: bool = False, **stream: int) -> None:
        self.producer, self.writes, self.stream, self.narrow = producer, writes, stream, ""
        self._capsule, self._knows_versions = None, False

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        version = {key: value for key, value in options.items() if key == "max_version"}
        ask, capsule = partial(self.producer.__dlpack__, **self.stream, **version), None
        if self.writes:  # a producer that knows of `copy` may make one, unless told not to
            with suppress(TypeError):
                capsule = ask(copy=False)
        self._capsule, self._knows_versions = capsule or ask(), bool(version)
        relabel = partial(native().relabel, self._capsule, _CPU, 0)
        self.narrow = next((name for name in NARROW_FLOATS if relabel(*_codes(name))), "")
        return self._capsule

    def is_writable_but_unmarked(self) -> bool:
        """A capsule from before DLPack 1.0 has no flags, and NumPy takes it for read-only.

        The producer's type decides instead. An immutable array, as JAX's or Arrow's, can be added
        or indexed but not in place. One that shows neither is trusted if it predates the flags,
        since the protocol then forbade the export of memory that may not be written.
        """
        kind = type(self.producer)
        in_place = [hasattr(kind, write) for read, write in _IN_PLACE if hasattr(kind, read)]
        mutable = all(in_place) if in_place else not self._knows_versions
        return mutable and "versioned" not in repr(self._capsule)


def _read(producer: Any, name: str, writes: bool, **stream: int) -> Array:
    exporter = _Exporter(producer, writes, **stream)
    try:
        array = np.from_dlpack(exporter)
    except RegistryError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DTypeError(f"{name} could not be read through DLPack: {error}") from error
    if not array.flags.writeable and exporter.is_writable_but_unmarked():
        array = restrided(array, array.shape, array.strides)
    return array.view(numpy_type(exporter.narrow)) if exporter.narrow else array


def view(producer: Any, name: str, executor: Executor, writes: bool) -> Array:
    """A producer's own memory, which is on the executor's device, ready for that executor's use."""
    array = executor.borrow(producer, partial(_read, producer, name), writes)
    if not array.flags.aligned and executor.device != HOST:
        raise ArgumentError(f"{name} does not start on a multiple of its element size; copy it")
    return array


def export(array: Array, stream: Any, max_version: Any, copied: bool) -> Any:
    """The array's capsule. `stream` is the consumer's, as the protocol numbers them."""
    device = device_views.device_of(array)
    if not device.backend.lend(array, stream):
        raise ExportError(f"{stream!r} is not a DLPack stream for this tensor's place")
    own, stand_in = -1, -1
    if (name := array.dtype.name) in NARROW_FLOATS:
        (own, stand_in), array = _codes(name), array.view(f"u{array.itemsize}")
    try:
        capsule = array.__dlpack__(max_version=max_version)
    except BufferError as error:
        raise ExportError(str(error)) from None
    native().relabel(capsule, *label(device), stand_in, own)
    return native().mark_copied(capsule) if copied else capsule
