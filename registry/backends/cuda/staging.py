"""Uploads through pinned memory, so that the caller need not wait for the stream."""

import itertools
from functools import cache

from registry.backends.cuda.runtime import Event, Queue, runtime
from registry.core import forks

#: (slots, bytes a slot). Small uploads can run far ahead of the GPU; large ones are pipelined.
_SMALL, _LARGE = (256, 16 * 2**10), (8, 4 * 2**20)


class _Ring:
    """Pinned slots that are allocated once. Each is reused when its last copy is over."""

    def __init__(self, device: int, slots: int, size: int) -> None:
        start = runtime().get("allocate_pinned", device, slots * size)
        self._slots = itertools.cycle([(start + k * size, Event(device)) for k in range(slots)])
        self._size, self._lock = size, forks.lock()

    def send(self, queue: Queue, to: int, source: int, nbytes: int) -> None:
        for done in range(0, nbytes, self._size):
            with self._lock:
                slot, event = next(self._slots)
                part = min(self._size, nbytes - done)
                queue.do("upload", to + done, source + done, part, slot, event.handle)


_ring = cache(_Ring)


def upload(queue: Queue, to: int, source: int, nbytes: int) -> None:
    """Queue a copy to the device. The source has been read when this returns."""
    if nbytes:
        shape = _SMALL if nbytes <= _SMALL[1] else _LARGE
        _ring(queue.device, *shape).send(queue, to, source, nbytes)
