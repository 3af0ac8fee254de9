"""Each GPU's context, pool and queues, and calls into NVIDIA's driver.

The calls on the way of a launch are made by native/, which comes back here to report a failure.
"""

import os
import struct
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from typing import Any, NoReturn, Protocol

from registry.backends.cuda import gpu
from registry.backends.interface import Device
from registry.backends.native import native
from registry.core import forks
from registry.core.errors import (
    ArgumentError,
    LaunchError,
    NoDeviceError,
    OutOfMemoryError,
    SignatureError,
)
from registry.core.keys import Place

_NO_MEMORY, _NOT_READY = 2, 600  # CUresult
_NON_BLOCKING, _DISABLE_TIMING = 1, 2  # flags of a stream and of an event
_PINNED, _ON_DEVICE, _RELEASE_THRESHOLD = 1, 1, 4  # of a memory pool
_MOST_GPUS = 64  # as in native/kernel.h

_REBUILD = "add this GPU to REGISTRY_CUDA_ARCHS and build again"
_UPDATE = "update the driver, or build with an older CUDA"
_IN_CAPTURE = "a stream that it needs is being captured into a CUDA graph; pass that as stream="
_ADVICE = {
    gpu.NOT_INITIALIZED: gpu.AFTER_FORK,
    **dict.fromkeys((35, 36, 200), _UPDATE),
    **dict.fromkeys((209, 218, 221, 222, 223), _REBUILD),
    801: "the GPU and its driver must support stream-ordered memory pools",
    **dict.fromkeys((905, 906), _IN_CAPTURE),
}


class Queue(Protocol):
    """A CUDA stream's handle, kept valid: native/queue.c. Handle 0 is the default stream."""

    gpu: "Gpu"
    handle: int

    def publish(self) -> None:
        """Let warm calls find it by its handle, for as long as it lives."""

    def wait_for(self, other: "Queue") -> None:
        """Order this queue's later work after all that `other` has been given so far."""

    def is_capturing(self) -> bool: ...

    def is_blocked(self) -> bool:
        """Whether it is capturing, or would have to wait for a stream that is."""


def check(status: int, what: str) -> None:
    """Raise the error for a status of the driver's, or of a user's kernel."""
    if not status:
        return
    if native().cuda_is_forked():
        raise LaunchError(gpu.AFTER_FORK)
    name, text = gpu.describe(status), gpu.describe(status, "cuGetErrorString")
    message = f"{what} failed with CUDA error {status} ({name}: {text})"
    error = OutOfMemoryError if status == _NO_MEMORY else LaunchError
    raise error(f"{message}; {_ADVICE[status]}" if status in _ADVICE else message)


def _call(context: int, name: str, *args: Any) -> list[int]:
    status, *results = native().cuda_call(context, name, *args)
    check(status, name)
    return list(results)


@cache
@forks.postponed()
def device_count() -> int:
    """Start the driver, and count its GPUs."""
    count = len(gpu.require_gpus())
    if missing := native().cuda_open(os.fsencode(gpu.DRIVER)):
        raise NoDeviceError(f"NVIDIA's driver lacks {missing}; update it to one for CUDA 12")
    return min(count, _MOST_GPUS)


class Gpu:
    """One GPU's primary context, which torch and CuPy also use, and our memory pool there."""

    check = staticmethod(check)

    def __init__(self, number: int) -> None:
        self.number, self.home = number, Device(Place.cuda, number)
        [device] = _call(0, "cuDeviceGet", ..., number)
        [self.context] = _call(0, "cuDevicePrimaryCtxRetain", ..., device)
        self.capability = gpu.capabilities()[number]
        # A pool of our own, so that keeping freed memory does not change other libraries' pool.
        properties = struct.pack("4i72x", _PINNED, 0, _ON_DEVICE, number)
        [self._pool] = self.call("cuMemPoolCreate", ..., properties)
        self.call("cuMemPoolSetAttribute", self._pool, _RELEASE_THRESHOLD, b"\xff" * 8)
        #: Other libraries' memory that our queued work still needs, oldest first.
        self._borrowed: deque[tuple[list[Event], object]] = deque()
        self._returning = forks.lock()

    def call(self, name: str, *args: Any) -> list[int]:
        """Call the driver in this context. Each `...` is a pointer to one of the results."""
        return _call(self.context, name, *args)

    def new_queue(self) -> Queue:
        """A non-blocking stream of our own."""
        return self._queue(*self.call("cuStreamCreate", ..., _NON_BLOCKING), None, True)

    def queue(self, handle: int, owner: object = None) -> Queue:
        """An existing stream, which `owner` keeps valid."""
        return self._queue(handle, owner, False)

    def _queue(self, *stream: Any) -> Queue:
        made: Queue = native().CudaQueue(self, self.number, self.context, self._pool, *stream)
        return made

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's current GPU, for other libraries too."""
        _call(0, "cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            _call(0, "cuCtxPopCurrent_v2", ...)

    def finish(self) -> None:
        """Wait for all the GPU's work, other libraries' included."""
        self.call("cuCtxSynchronize")

    def hold(self, owner: object, users: list[Queue]) -> None:
        """Keep another library's memory until these queues have done the work given so far."""
        self._borrowed.append((list(map(Event.after, users)), owner))
        self.return_borrowed()

    def return_borrowed(self) -> None:
        if self._borrowed and self._returning.acquire(blocking=False):
            try:
                while self._borrowed and all(event.is_done() for event in self._borrowed[0][0]):
                    self._borrowed.popleft()
            finally:
                self._returning.release()

    def release_memory(self, waits: bool = True) -> None:
        """Give the driver all that no Tensor uses. A free counts only once it is waited for."""
        native().cuda_sweep()
        if waits:
            self.finish()
        self.return_borrowed()
        self.call("cuMemPoolTrimTo", self._pool, 0)

    def refuse_allocation(self, nbytes: int) -> NoReturn:
        available, total = self.call("cuMemGetInfo_v2", ..., ...)
        raise OutOfMemoryError(
            f"GPU {self.number} is out of memory: {nbytes:,} bytes were asked for, and "
            f"{available:,} of its {total:,} are free"
        )


#: Those that have been used, by number.
gpus: dict[int, Gpu] = {}
_starting = forks.reentrant_lock()


def gpu_at(number: int) -> Gpu:
    if number not in gpus:
        with _starting:
            gpus[number] = gpus.get(number) or Gpu(as_device(number))
    return gpus[number]


def must_release(finalizing: Any = sys.is_finalizing) -> bool:
    """Whether a finalizer must free. At exit the driver does, and a forked child owns nothing."""
    return not finalizing() and not native().cuda_is_forked()


def current_device() -> int:
    """The GPU of the thread's current context, or with none, as for torch and CuPy, the first."""
    device_count()
    [context] = _call(0, "cuCtxGetCurrent", ...)
    return _call(0, "cuCtxGetDevice", ...)[0] if context else 0


def as_device(device: Any) -> int:
    """Check a user's GPU index. None is the current device, which torch and CuPy also set."""
    if device is None:
        return current_device()
    if not isinstance(device, Integral):
        raise SignatureError(f"device must be a GPU's index, not {device!r}")
    if not 0 <= int(device) < (count := device_count()):
        raise ArgumentError(f"there is no GPU {device}; this machine's are 0 to {count - 1}")
    return int(device)


class Event:
    __slots__ = ("_gpu", "handle")

    def __init__(self, on: Gpu) -> None:
        self._gpu, self.handle = on, 0
        [self.handle] = on.call("cuEventCreate", ..., _DISABLE_TIMING)

    @classmethod
    def after(cls, queue: Queue) -> "Event":
        event = cls(queue.gpu)
        queue.gpu.call("cuEventRecord", event.handle, queue.handle)
        return event

    def is_done(self) -> bool:
        [status] = native().cuda_call(self._gpu.context, "cuEventQuery", self.handle)
        if status != _NOT_READY:
            check(status, "cuEventQuery")
        return not status

    def __del__(self, must_release: Any = must_release) -> None:
        if self.handle and must_release():
            self._gpu.call("cuEventDestroy_v2", self.handle)
