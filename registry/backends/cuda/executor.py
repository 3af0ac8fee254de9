"""The Executor of one CUDA stream: its allocations, copies and launches."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from registry.backends.cuda import staging
from registry.backends.cuda.memory import Borrowed, Pooled
from registry.backends.cuda.runtime import Queue, on_device, runtime
from registry.backends.device_views import device_of, device_view, storage_of
from registry.backends.interface import DeviceExecutor
from registry.backends.native import native
from registry.core import forks
from registry.core.dtypes import Array, NumPyType, Shape

#: The order of a sum's additions depends on this, so it is the same for every stream.
_SCRATCH_BYTES = 2**20
#: 0 and 1 name the default stream, and it is ordered with 2, which is a different one a thread.
_DEFAULT_HANDLES = (0, 1, 2)

_known: WeakValueDictionary[tuple[int, int], "CudaExecutor"] = WeakValueDictionary()


class CudaExecutor(DeviceExecutor):
    def __init__(self, queue: Queue) -> None:
        self.queue, self.device, self.lock = queue, queue.home, forks.reentrant_lock()
        self._buffers: dict[int, Pooled] = {}
        self._scratch: Pooled | None = None
        _known[queue.device, queue.handle] = self

    def empty(self, shape: Shape, dtype: NumPyType) -> Array:
        storage = Pooled(self.queue, math.prod(shape) * dtype.itemsize)
        return device_view(storage, storage.address, shape, dtype)

    def buffer(self, slot: int, shape: Shape, dtype: NumPyType) -> Array:
        nbytes, storage = math.prod(shape) * dtype.itemsize, self._buffers.get(slot)
        if storage is None or storage.nbytes < nbytes:
            storage = self._buffers[slot] = Pooled(self.queue, max(2**16, 1 << nbytes.bit_length()))
        return device_view(storage, storage.address, shape, dtype)

    def upload(self, to: Array, source: Array) -> None:
        if source.dtype != to.dtype or source.strides != to.strides:
            ready = np.empty_like(to, subok=False)  # on the host, with the axes in the same order
            np.copyto(ready, source, casting="unsafe")
            source = ready
        staging.upload(self.queue, native().address(to), native().address(source), to.nbytes)

    def download(self, to: Array, source: Array) -> None:
        self.queue.do("download", native().address(to), native().address(source), to.nbytes)

    def copy(self, to: Array, source: Array) -> None:
        addresses = native().address(to), native().address(source)
        self.queue.do("copy", *addresses, to.nbytes, device_of(source).number)

    def borrow(self, read: Callable[..., Array], writes: bool) -> Array:
        queue = self.queue
        array = _read_on(queue, read, writes)
        storage = Borrowed(queue, storage_of(array), partial(_handshake, read, queue.device))
        address = native().address(array)
        view = device_view(storage, address, array.shape, array.dtype, array.strides)
        if not array.flags.writeable:
            view.flags.writeable = False
        return view

    def claim(self, array: Array, writes: bool = False) -> None:
        storage_of(array).claim(self.queue, writes)

    def finish(self) -> None:
        runtime().do("finish_device", self.queue.device)

    def launch(self, symbol: str, entry: int, arguments: int) -> None:
        self._launch_all(symbol, [entry, arguments], 1)

    def _launch_all(self, what: str, pairs: Any, count: int) -> None:
        queue, library = self.queue, runtime()
        scratch = self._scratch = self._scratch or Pooled(queue, _SCRATCH_BYTES)
        status = library.lib.kr_launch(
            queue.device, queue.handle, pairs, count, scratch.address, _SCRATCH_BYTES
        )
        library.check(status, what)

    def sequence(self, launches: Sequence[tuple[int, int]], held: object) -> Callable[[], None]:
        pairs = runtime().ffi.new("uintptr_t[]", [each for pair in launches for each in pair])

        def replay(held: object = held) -> None:
            with self.lock:
                self._launch_all("a step of the plan", pairs, len(launches))

        return replay


@cache
def default_executor(device: int) -> CudaExecutor:
    return CudaExecutor(Queue(device, 0))


def known(device: int, handle: int) -> CudaExecutor | None:
    """The executor of the stream with this handle, if we hold something that keeps it valid."""
    return default_executor(device) if handle in _DEFAULT_HANDLES else _known.get((device, handle))


def _read_on(queue: Queue, read: Callable[..., Array], writes: bool) -> Array:
    """A producer can order only a stream of its own GPU, which must be the current one."""
    with on_device(queue.device):
        return read(writes, stream=queue.handle or 1)  # the protocol forbids 0


def _handshake(read: Callable[..., Array], device: int, queue: Queue) -> None:
    """Have the producer, whose memory is on `device`, order `queue` after its work."""
    nearby = queue if queue.device == device else default_executor(device).queue
    _read_on(nearby, read, writes=False)
    queue.wait_for(nearby)
