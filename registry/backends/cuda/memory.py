"""Device memory that knows which streams have used it, so that work on it is ordered for you."""

import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

from registry.backends.cuda.runtime import Event, Queue, must_release, runtime
from registry.core.errors import OutOfMemoryError


class Storage:
    """A block of device memory. Reads may overlap; all else happens in the order of asking."""

    __slots__ = (
        "__weakref__",
        "_consumers",
        "_readers",
        "_unseen_consumer",
        "device",
        "home",
        "writer",
    )

    def __init__(self, queue: Queue) -> None:
        self.device, self.home, self.writer = queue.device, queue.home, queue
        self._readers: frozenset[Queue] = frozenset()
        self._consumers: frozenset[Queue] = frozenset()
        self._unseen_consumer = False

    def claim(self, queue: Queue, writes: bool = False) -> None:
        """Call before giving `queue` work on this memory."""
        for consumer in self._consumers:
            queue.wait_for(consumer)
        if queue is not self.writer and queue not in self._readers:
            queue.wait_for(self.writer)
            self._readers |= {queue}
        if writes and self._readers:
            for reader in self._readers:
                queue.wait_for(reader)
            self.writer, self._readers = queue, frozenset()

    def lend(self, queue: Queue | None, lasting: bool) -> None:
        """Another library will use this memory on `queue`, at times that we are not told of.

        A queue that is not `lasting` may be destroyed, so it cannot be waited for later.
        """
        if queue:
            for user in self._users():
                queue.wait_for(user)
        if queue and lasting:
            self._consumers |= {queue}
        else:
            self._unseen_consumer = True

    def _users(self) -> set[Queue]:
        return {self.writer, *self._readers, *self._consumers}


@cache
def _pool(device: int) -> int:
    return runtime().get("create_pool", device)


class Pooled(Storage):
    """Our own memory, which is allocated and freed in stream order."""

    __slots__ = ("address", "nbytes")

    def __init__(self, queue: Queue, nbytes: int) -> None:
        super().__init__(queue)
        self.address, self.nbytes = 0, nbytes
        if nbytes:
            try:
                self.address = self._allocate()
            except OutOfMemoryError:
                self.address = self._allocate_when_idle()

    def _allocate(self) -> int:
        pool, size = _pool(self.device), min(self.nbytes, 2**60)
        return runtime().get("allocate", self.device, self.writer.handle, pool, size)

    def _allocate_when_idle(self) -> int:
        """Try again after waiting for the frees that other streams still have queued."""
        cuda = runtime()
        cuda.do("finish_device", self.device)
        return_borrowed()
        try:
            return self._allocate()
        except OutOfMemoryError:
            available = cuda.ffi.new("size_t *")
            total = cuda.get("measure_memory", self.device, available, kind="size_t *")
            raise OutOfMemoryError(
                f"GPU {self.device} is out of memory: {self.nbytes:,} bytes were asked for, and "
                f"{available[0]:,} of its {total:,} are free"
            ) from None

    def __del__(self, must_release: Any = must_release) -> None:
        if self.address and must_release():
            if self._unseen_consumer:
                runtime().do("finish_device", self.device)
            for user in self._readers | self._consumers:
                self.writer.wait_for(user)
            self.writer.do("free", self.address)


#: Other libraries' memory that our queued work still needs, oldest first.
_in_use: deque[tuple[list[Event], object]] = deque()
_returning = threading.Lock()


def return_borrowed() -> None:
    if _in_use and _returning.acquire(blocking=False):
        try:
            while _in_use and all(event.is_done() for event in _in_use[0][0]):
                _in_use.popleft()
        finally:
            _returning.release()


class Borrowed(Storage):
    """Another library's memory, which stays valid while `owner` lives.

    `handshake(queue)` has that library order the queue after its own work. It was just done for the
    first queue, and is repeated for each later use, since the library may have written again.
    """

    __slots__ = ("_greeted", "_handshake", "_owner")

    def __init__(self, queue: Queue, owner: object, handshake: Callable[[Queue], object]) -> None:
        super().__init__(queue)
        self._owner, self._handshake, self._greeted = owner, handshake, True

    def claim(self, queue: Queue, writes: bool = False) -> None:
        if not (self._greeted and queue is self.writer):
            self._handshake(queue)
        self._greeted = False
        super().claim(queue, writes)

    def lend(self, queue: Queue | None, lasting: bool) -> None:
        if queue:
            self._handshake(queue)
        super().lend(queue, lasting)

    def __del__(self, must_release: Any = must_release) -> None:
        if must_release():
            if self._unseen_consumer:
                runtime().do("finish_device", self.device)
            _in_use.append(([Event.after(user) for user in self._users()], self._owner))
            return_borrowed()
