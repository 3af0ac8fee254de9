"""What a place provides to run work: a Backend, and an Executor for each of its queues."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from registry.backends.places import Device
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.errors import MissError
from registry.core.keys import Isa, Place


class DLPackReader(Protocol):
    """Asks a producer for its tensor, and describes it as a host array wherever it lies."""

    def __call__(self, writes: bool, **stream: int) -> Array: ...


class Executor(ABC):
    """Allocates, copies and launches on one device, in the order that it is asked to."""

    device: Device
    #: Held across a call's copies and launches.
    lock: AbstractContextManager[Any]

    @abstractmethod
    def empty(self, shape: Shape, dtype: NumPyType) -> Array:
        """Allocate a C-contiguous array."""

    def aligned(self, shape: Shape, dtype: NumPyType) -> Array:
        """As `empty`, but it starts on a cache line, so that no whole vector straddles two."""
        return self.empty(shape, dtype)

    @abstractmethod
    def upload(self, to: Array, source: Array) -> None:
        """Convert a host array into dense, claimed memory here. It has been read on return."""

    @abstractmethod
    def borrow(self, read: DLPackReader, writes: bool) -> Array:
        """A view of another library's tensor, ordered after that library's work on it."""

    def claim(self, array: Array, writes: bool = False) -> None:  # noqa: B027
        """Order this executor's later work after other executors' work on the array."""

    def finish(self) -> None:  # noqa: B027
        """Wait until the device has done all the work given so far."""

    def native_hooks(self, allocate: Callable[..., Array] | None = None) -> Any:
        """The `device` of registry/native/native.h. With None, that runtime does the launching."""
        return None


class DeviceExecutor(Executor):
    """An Executor whose memory the host cannot read. Its arrays are DeviceViews."""

    @abstractmethod
    def download(self, to: Array, source: Array) -> None:
        """Copy dense memory into a host array of the same strides, and wait for that."""

    @abstractmethod
    def copy(self, to: Array, source: Array) -> None:
        """Copy dense memory from any device of this place into an array of the same strides."""

    @abstractmethod
    def launch(self, symbol: str, entry: int, arguments: int) -> None:
        """Launch a kernel, given its address and that of its argument struct."""

    @abstractmethod
    def sequence(self, launches: Sequence[tuple[int, int]], held: object) -> Callable[[], None]:
        """One function that makes all these launches. `held` keeps their arguments valid."""

    def buffer(self, slot: int, shape: Shape, dtype: NumPyType) -> Array:
        """An array that is valid only while `lock` is held: calls may share a slot's memory."""
        return self.empty(shape, dtype)

    def native_hooks(self, allocate: Callable[..., Array] | None = None) -> Any:
        return allocate, self.launch


class Backend(ABC):
    """One place: what it is like, which devices it has, and their executors."""

    place: Place
    #: For messages: any of its devices, and the one with a given number.
    title: str
    device_title: str
    #: The DLDeviceTypes of the memory that it can use. It exports the first.
    dlpack_types: tuple[int, ...]
    #: Whether its kernels compute in vectors, and so want a vector's elements to be adjacent.
    uses_vectors = False
    #: Whether a graph gains from working on a cache's worth of its input at a time.
    works_in_cache = False

    def isas(self) -> Sequence[Isa | None]:
        """The ISAs that may be used here, best last. A place without any has the one ISA None."""
        return [None]

    def choose_isa(self, wanted: Isa | None = None) -> Isa | None:
        """The best ISA, or the wanted one if it may be used."""
        if wanted:
            raise MissError(f"there is no {self.place} kernel for ISA {wanted}; leave isa out")
        return None

    @abstractmethod
    def is_present(self) -> bool:
        """Whether this machine has such a device. Asking may start a driver."""

    @abstractmethod
    def executor(self, stream: Any = None, number: int | None = None) -> Executor:
        """The executor for a user's `stream=` on a device. Either may be None, for the default."""

    def executor_near(self, stream: Any, number: int | None) -> Executor:
        """As `executor`, but a stream of another device stands for this one's default."""
        return self.executor(None, number)

    def destination(self, stream: Any, number: Any, origin: Device) -> Executor:
        """The executor for a user's `.to(stream=, device=)` of an array that is on `origin`."""
        return self.executor(stream, number)

    def last_writer(self, array: Array) -> Executor:
        """The executor that wrote one of this place's arrays last."""
        return self.executor()

    def device_of_torch(self, tensor: Any) -> Device | None:
        """The device of a torch tensor, if it is ours and can be told faster than by DLPack."""
        return None

    def lend(self, array: Array, stream: Any) -> bool:
        """Order a DLPack consumer's stream after our work on an array. False if it is no stream."""
        return stream is None
