"""Uploads through pinned memory, so that the caller need not wait for the stream."""

import ctypes
import itertools
from functools import cache

from registry.backends.cuda.memory import allocate
from registry.backends.cuda.runtime import Event, Gpu, Queue
from registry.core import forks

#: (slots, bytes a slot). Small uploads can run far ahead of the GPU; large ones are pipelined.
_SMALL, _LARGE = (256, 16 * 2**10), (8, 4 * 2**20)


class _Ring:
    """Pinned slots that are allocated once. Each is reused when its last copy is over."""

    def __init__(self, gpu: Gpu, slots: int, size: int) -> None:
        [start] = gpu.call("cuMemHostAlloc", ..., slots * size, 0)
        self._slots = itertools.cycle([(start + k * size, Event(gpu)) for k in range(slots)])
        self._size, self._lock = size, forks.lock()

    def send(self, queue: Queue, to: int, source: int, nbytes: int) -> None:
        call = queue.gpu.call
        for done in range(0, nbytes, self._size):
            with self._lock:
                slot, event = next(self._slots)
                part = min(self._size, nbytes - done)
                call("cuEventSynchronize", event.handle)
                ctypes.memmove(slot, source + done, part)
                call("cuMemcpyHtoDAsync_v2", to + done, slot, part, queue.handle)
                call("cuEventRecord", event.handle, queue.handle)


_ring, _side_queue = cache(_Ring), cache(Gpu.new_queue)


def upload(queue: Queue, to: int, source: int, nbytes: int) -> None:
    """Queue a copy to the device. The source has been read when this returns."""
    if not nbytes:
        return
    gpu = queue.gpu
    ring = _ring(gpu, *(_SMALL if nbytes <= _SMALL[1] else _LARGE))
    if not queue.is_capturing():
        ring.send(queue, to, source, nbytes)
        return
    # A slot will be reused, so the graph copies from memory of its own, which is filled now.
    kept, side = allocate(queue, nbytes), _side_queue(gpu)
    ring.send(side, kept.address, source, nbytes)
    gpu.call("cuStreamSynchronize", side.handle)
    gpu.call("cuMemcpyDtoDAsync_v2", to, kept.address, nbytes, queue.handle)
