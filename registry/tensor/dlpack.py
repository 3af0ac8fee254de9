"""DLPack, both ways. NumPy makes and reads the capsules, which are relabelled on the way."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from registry.core.dtypes import Array, DType, code_of, numpy_type
from registry.core.errors import ArgumentError, DTypeError, ExportError, RegistryError
from registry.runtime import cuda
from registry.runtime import stream as streams
from registry.runtime.memory import Borrowed
from registry.runtime.native import native
from registry.tensor import views

CPU, CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLDeviceType
_UINT, _BFLOAT = 1, 4  # DLDataTypeCode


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

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        version = {key: value for key, value in options.items() if key == "max_version"}
        ask, capsule = partial(self.producer.__dlpack__, **self.stream, **version), None
        if self.writes:  # a producer that knows of `copy` may make one, unless told not to
            with suppress(TypeError):
                capsule = ask(copy=False)
        capsule = capsule or ask()
        self.bfloat16 = native().relabel(capsule, CPU, 0, _BFLOAT, _UINT)
        return capsule


def _read(exporter: _Exporter, name: str) -> Array:
    try:
        array = np.from_dlpack(exporter)
    except RegistryError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DTypeError(f"{name} could not be read through DLPack: {error}") from error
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
