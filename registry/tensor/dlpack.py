"""DLPack, both ways. NumPy makes and reads the capsules, which are relabelled on the way."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from registry.backends.cuda import runtime as cuda
from registry.backends.cuda import stream as streams
from registry.backends.cuda.memory import Borrowed
from registry.backends.native import native
from registry.core.dtypes import Array, DType, code_of, numpy_type
from registry.core.errors import ArgumentError, DTypeError, ExportError, RegistryError
from registry.tensor import views

CPU, CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLDeviceType
_UINT, _BFLOAT = 1, 4  # DLDataTypeCode
_IN_PLACE = ("__add__", "__iadd__"), ("__getitem__", "__setitem__")


def device_of(producer: Any, name: str) -> int | None:
    """The index of the GPU that holds its memory, or None for the host."""
    try:
        kind, index = producer.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DTypeError(f"{name} could not be read through DLPack: {error}") from error
    if kind not in (CPU, CUDA, _PINNED, _MANAGED):
        raise ArgumentError(
            f"{name} is not in host or CUDA memory (its DLPack device type is {int(kind)}); "
            "copy it to the CPU first"
        )
    return int(index) if kind in (CUDA, _MANAGED) else None


class _Exporter:
    """Shows NumPy a producer's tensor as host memory, and bfloat16 as uint16."""

    def __init__(self, producer: Any, writes: bool = False, **stream: int) -> None:
        self.producer, self.writes, self.stream, self.bfloat16 = producer, writes, stream, False
        self._capsule, self._knows_versions = None, False

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        version = {key: value for key, value in options.items() if key == "max_version"}
        ask, capsule = partial(self.producer.__dlpack__, **self.stream, **version), None
        if self.writes:  # a producer that knows of `copy` may make one, unless told not to
            with suppress(TypeError):
                capsule = ask(copy=False)
        self._capsule, self._knows_versions = capsule or ask(), bool(version)
        self.bfloat16 = native().relabel(self._capsule, CPU, 0, _BFLOAT, _UINT)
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


def _read(exporter: _Exporter, name: str) -> Array:
    try:
        array = np.from_dlpack(exporter)
    except RegistryError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DTypeError(f"{name} could not be read through DLPack: {error}") from error
    if not array.flags.writeable and exporter.is_writable_but_unmarked():
        array = views.restrided(array, array.shape, array.strides)
    return array.view(numpy_type(DType.bfloat16)) if exporter.bfloat16 else array


def from_host(producer: Any, name: str, writes: bool) -> Array:
    return _read(_Exporter(producer, writes), name)


def _stream_number(queue: cuda.Queue) -> int:
    return queue.handle or 1  # the protocol forbids 0


def _handshake(producer: Any, device: int, queue: cuda.Queue) -> None:
    """A producer can order only a stream of its own GPU, which must be the current one."""
    nearby = queue if queue.device == device else streams.as_stream(None, device)._queue
    with cuda.on_device(device):
        _read(_Exporter(producer, stream=_stream_number(nearby)), "an array")
    queue.wait_for(nearby)


def from_device(producer: Any, name: str, queue: cuda.Queue, writes: bool) -> Array:
    with cuda.on_device(queue.device):
        array = _read(_Exporter(producer, writes, stream=_stream_number(queue)), name)
    storage = Borrowed(queue, views.storage_of(array), partial(_handshake, producer, queue.device))
    view = views.device_view(
        storage, native().address(array), array.shape, array.dtype, array.strides
    )
    if not array.flags.writeable:
        view.flags.writeable = False
    del array  # nothing may print it
    if not view.flags.aligned:
        raise ArgumentError(f"{name} does not start on a multiple of its element size; copy it")
    return view


def export(array: Array, stream: Any, max_version: Any, copied: bool) -> Any:
    """`stream` is the consumer's, as the protocol numbers them."""
    device = views.device_of(array)
    valid = (None,) if device is None else (None, -1)
    if stream not in valid and (device is None or not isinstance(stream, int) or stream < 0):
        raise ExportError(f"{stream!r} is not a DLPack stream for this tensor's place")
    bfloat16 = code_of(array.dtype) == "bf16"
    try:
        capsule = (array.view(np.uint16) if bfloat16 else array).__dlpack__(max_version=max_version)
    except BufferError as error:
        raise ExportError(str(error)) from None
    kind = CPU if device is None else CUDA
    native().relabel(capsule, kind, device or 0, _UINT if bfloat16 else -1, _BFLOAT)
    if device is not None:
        held = None if stream == -1 else streams.known(device, stream or 0)
        queue = held._queue if held else None if stream == -1 else cuda.Queue(device, stream)
        views.storage_of(array).lend(queue, lasting=held is not None)
    return native().mark_copied(capsule) if copied else capsule
