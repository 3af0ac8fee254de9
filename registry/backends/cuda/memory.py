"""Device memory, ours and other libraries'. native/memory.c orders the work on it."""

from collections.abc import Callable
from typing import Any, Protocol

from registry.backends.cuda.runtime import Queue, must_release
from registry.backends.interface import Device
from registry.backends.native import native


class Storage(Protocol):
    """A block of device memory. Reads may overlap; all else happens in the order of asking."""

    home: Device
    address: int
    nbytes: int
    writer: Queue
    #: Whether a CUDA graph has captured work on it, which may then run on any stream.
    in_graph: bool
    #: The queue of the capture that is using it now.
    capturing_queue: Queue | None

    def claim(self, queue: Queue, writes: bool) -> None:
        """Call before giving `queue` work on this memory."""

    def lend(self, queue: Queue | None, lasting: bool) -> None:
        """Another library will use it on `queue`, which may be destroyed unless it is `lasting`."""


def allocate(queue: Queue, nbytes: int) -> Storage:
    """Our own memory, which is allocated and freed in stream order."""
    storage: Storage = native().CudaStorage(queue, min(nbytes, 2**60))
    return storage


def borrow(
    queue: Queue, producer: object, owner: object, handshake: Callable[[Queue], object]
) -> Storage:
    """The memory of another library's array, which stays valid while `owner` lives.

    `handshake(queue)` has that library order the queue after its own work. It was just done for the
    first queue, and is repeated for each later use, since the library may have written again.
    """
    storage: Storage = native().CudaStorage(queue, 0, _Lender(owner, handshake), producer)
    return storage


class _Lender:
    """What native/memory.c calls for borrowed memory."""

    def __init__(self, owner: object, handshake: Callable[[Queue], object]) -> None:
        self._owner, self.handshake = owner, handshake

    def after_use(
        self, writer: Queue, *others: list[Queue] | None, must_release: Any = must_release
    ) -> None:
        if must_release():
            writer.gpu.hold(self._owner, [writer, *(q for each in others for q in each or ())])
