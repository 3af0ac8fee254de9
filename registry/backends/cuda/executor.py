"""The Executor of one CUDA stream: its allocations and copies."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from registry.backends.cuda import memory, staging
from registry.backends.cuda.runtime import Gpu, Queue, gpu_at
from registry.backends.device_views import device_view, storage_of
from registry.backends.interface import DeviceExecutor
from registry.backends.native import native
from registry.codegen.recipe import Recipe
from registry.core import forks
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.errors import LaunchError

#: 0 and 1 name the default stream, and it is ordered with 2, which is a different one a thread.
_DEFAULT_HANDLES = (0, 1, 2)

_known: WeakValueDictionary[tuple[int, int], "CudaExecutor"] = WeakValueDictionary()


class CudaExecutor(DeviceExecutor):
    """Runs work on one stream of one GPU."""

    def __init__(self, queue: Queue) -> None:
        self.queue = self.native_device = queue
        self.device, self.lock = queue.gpu.home, forks.reentrant_lock()
        self._buffers: dict[int, memory.Storage] = {}
        _known[queue.gpu.number, queue.handle] = self
        queue.publish()

    def empty(self, shape: Shape, dtype: NumPyType) -> Array:
        storage = memory.allocate(self.queue, math.prod(shape) * dtype.itemsize)
        return device_view(storage, storage.address, shape, dtype)

    def buffer(self, slot: int, shape: Shape, dtype: NumPyType) -> Array:
        if self.is_capturing():
            return self.empty(shape, dtype)
        nbytes, storage = math.prod(shape) * dtype.itemsize, self._buffers.get(slot)
        if storage is None or storage.nbytes < nbytes or storage.in_graph:
            size = max(2**16, 1 << nbytes.bit_length())
            storage = self._buffers[slot] = memory.allocate(self.queue, size)
        return device_view(storage, storage.address, shape, dtype)

    def upload(self, to: Array, source: Array) -> None:
        if source.dtype != to.dtype or source.strides != to.strides:
            ready = np.empty_like(to, subok=False)  # on the host, with the axes in the same order
            np.copyto(ready, source, casting="unsafe")
            source = ready
        staging.upload(self.queue, native().address(to), native().address(source), to.nbytes)

    def download(self, to: Array, source: Array) -> None:
        gpu, handle = self.queue.gpu, self.queue.handle
        if self.is_capturing() or storage_of(source).capturing_queue:
            raise LaunchError(
                "an array that a CUDA graph is being captured on cannot be read by the host; "
                "read it after the graph has run"
            )
        if storage_of(source).in_graph:
            gpu.finish()
        addresses = native().address(to), native().address(source)
        gpu.call("cuMemcpyDtoHAsync_v2", *addresses, to.nbytes, handle)
        gpu.call("cuStreamSynchronize", handle)

    def copy(self, to: Array, source: Array) -> None:
        gpu, other = self.queue.gpu, storage_of(source).writer.gpu
        start, origin = native().address(to), native().address(source)
        rest = to.nbytes, self.queue.handle
        if other is gpu:
            gpu.call("cuMemcpyDtoDAsync_v2", start, origin, *rest)
        else:  # pooled memory is not mapped on other devices, so only the peer form can cross
            gpu.call("cuMemcpyPeerAsync", start, gpu.context, origin, other.context, *rest)

    def borrow(self, producer: Any, read: Callable[..., Array], writes: bool) -> Array:
        queue = self.queue
        array = _read_on(queue, read, writes)
        storage = memory.borrow(
            queue, producer, storage_of(array), partial(_handshake, read, queue.gpu)
        )
        address = native().address(array)
        view = device_view(storage, address, array.shape, array.dtype, array.strides)
        if not array.flags.writeable:
            view.flags.writeable = False
        return view

    def claim(self, array: Array, writes: bool = False) -> None:
        storage_of(array).claim(self.queue, writes)

    def finish(self) -> None:
        self.queue.gpu.finish()

    def is_capturing(self) -> bool:
        return self.queue.is_capturing()

    def run(self, replay: Callable[[], object]) -> None:
        if native().is_plan(replay):
            native().run_on(replay, self.queue)
        elif self.is_capturing():
            raise LaunchError("this graph needs the host between launches, and cannot be captured")
        else:
            replay()

    def around_arguments(self, recipe: Recipe, values: Any, words: int) -> tuple[Shape, Shape]:
        if not recipe.grid:
            return (), ()
        grid = recipe.grid(values)
        return tuple(grid.header(8 * (words + len(grid.words)))), tuple(grid.words)


@cache
def default_executor(device: int) -> CudaExecutor:
    return CudaExecutor(gpu_at(device).queue(0))


def known(device: int, handle: int) -> CudaExecutor | None:
    """The executor of the stream with this handle, if we hold something that keeps it valid."""
    return default_executor(device) if handle in _DEFAULT_HANDLES else _known.get((device, handle))


def executor_of(queue: Queue) -> CudaExecutor:
    """The queue's executor, made again if only its memory has kept the queue."""
    return known(queue.gpu.number, queue.handle) or CudaExecutor(queue)


def _read_on(queue: Queue, read: Callable[..., Array], writes: bool) -> Array:
    """A producer can order only a stream of its own GPU, which must be the current one."""
    with queue.gpu.current():
        return read(writes, stream=queue.handle or 1)  # the protocol forbids 0


def _handshake(read: Callable[..., Array], gpu: Gpu, queue: Queue) -> None:
    """Have the producer, whose memory is on `gpu`, order `queue` after its work."""
    nearby = queue if queue.gpu is gpu else default_executor(gpu.number).queue
    _read_on(nearby, read, writes=False)
    queue.wait_for(nearby)
