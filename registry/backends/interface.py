"""What a place provides to run work: a Backend, and an Executor for each of its queues."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from registry.core import forks
from registry.core.dtypes import Array, DType, NumPyType, Shape, numpy_type
from registry.core.errors import MissError
from registry.core.keys import Isa, Place

if TYPE_CHECKING:
    from registry.codegen.recipe import Recipe
    from registry.codegen.toolchain import Toolchain


class Device(NamedTuple):
    """Where some memory is: a place, and the number of one of its devices if it has several."""

    place: Place
    number: int | None

    @property
    def backend(self) -> "Backend":
        return backend_for(self.place)

    def executor(self, stream: Any = None) -> "Executor":
        """The executor for a user's `stream=`, which must belong to this device."""
        return backend_for(self.place).executor(stream, self.number)

    def __str__(self) -> str:
        return self.backend.device_title.format(self.number)


#: Where Python runs and NumPy's arrays are.
HOST = Device(Place.cpu, None)


class Executor(ABC):
    """Allocates, copies and launches on one device, in the order that it is asked to."""

    device: Device
    #: Held across a call's copies and launches.
    lock: AbstractContextManager[Any]
    #: The kr_device of registry/native/device.h. It is None for the host.
    native_device: Any = None

    @abstractmethod
    def empty(self, shape: Shape, dtype: NumPyType) -> Array:
        """Allocate a C-contiguous array."""

    def aligned(self, shape: Shape, dtype: NumPyType) -> Array:
        """As `empty`, but it starts on a cache line, so that no whole vector straddles two."""
        return self.empty(shape, dtype)

    def arena(self, nbytes: int, grows: bool) -> Array:
        """At least so many bytes, aligned. If it `grows`, it replaces one that was too small."""
        return self.aligned((nbytes,), numpy_type(DType.uint8))

    @abstractmethod
    def upload(self, to: Array, source: Array) -> None:
        """Copy a host array into dense, claimed memory here. It has been read on return."""

    @abstractmethod
    def borrow(self, producer: Any, read: Callable[..., Array], writes: bool) -> Array:
        """A view of another library's tensor, ordered after that library's work on it.

        `read(writes, stream=)` asks for it by DLPack, and describes it as a host array.
        """

    def claim(self, array: Array, writes: bool = False) -> None:  # noqa: B027
        """Order this executor's later work after other executors' work on the array."""

    def finish(self) -> None:  # noqa: B027
        """Wait until the device has done all the work given so far."""

    def is_capturing(self) -> bool:
        """Whether work given now is only recorded, for the device to run later."""
        return False

    def around_arguments(self, recipe: "Recipe", values: Any, words: int) -> tuple[Shape, Shape]:
        """The words that a kernel's launch has before and after the `words` of its arguments."""
        return (), ()

    def run(self, replay: Callable[[], object]) -> None:
        """Run a Site's `replay` here. It may have been bound on another executor of the device."""
        replay()


class DeviceExecutor(Executor):
    """An Executor whose memory the host cannot read. Its arrays are DeviceViews."""

    @abstractmethod
    def download(self, to: Array, source: Array) -> None:
        """Copy dense memory into a host array of the same strides, and wait for that."""

    @abstractmethod
    def copy(self, to: Array, source: Array) -> None:
        """Copy dense memory from any device of this place into an array of the same strides."""

    def buffer(self, slot: int, shape: Shape, dtype: NumPyType) -> Array:
        """An array that is valid only while `lock` is held: calls may share a slot's memory."""
        return self.empty(shape, dtype)


class Backend(ABC):
    """One place: what it is like, which devices it has, and their executors."""

    place: Place
    #: How messages name a device, with `{}` for its number.
    device_title: str
    #: The DLDeviceTypes of the memory that it can use. It exports the first.
    dlpack_types: tuple[int, ...]
    #: Whether a graph gains from working on a cache's worth of its input at a time.
    works_in_cache = False

    def isas(self) -> Sequence[Isa | None]:
        """The ISAs that may be used here, best last. Without vectors, the one ISA is None."""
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

    @abstractmethod
    def release_memory(self) -> None:
        """Give back the memory that is kept for later results."""

    def executor_for(self, arrays: Iterable[Any], number: int | None) -> Executor:
        """The executor for a call with no `stream=`, from its views and other libraries' arrays."""
        return self.executor(None, number)

    def executor_near(self, stream: Any, number: int | None) -> Executor:
        """As `executor`, but a stream of another device stands for this one's default."""
        return self.executor(None, number)

    def destination(self, stream: Any, number: Any, origin: Device) -> Executor:
        """The executor for a user's `.to(stream=, device=)` of an array that is on `origin`."""
        return self.executor(stream, number)

    def last_writer(self, array: Array) -> Executor:
        """The executor that wrote one of this place's arrays last."""
        return self.executor()

    def kernel_in(self, library: Path, symbol: str) -> int:
        """Load a compiled kernel, and return the address that the native runtime launches it by."""
        from registry.backends.libraries import open_library

        ffi, opened = open_library(library, f"int {symbol}(const void *, const void *);")
        return int(ffi.cast("uintptr_t", getattr(opened, symbol)))

    def native_place(self) -> Any:
        """The capsule of its kr_place (registry/native/device.h). The host has none."""
        return None

    def as_producer(self, value: Any) -> Any:
        """A DLPack producer for an object with this place's own `__{place}_array_interface__`."""
        raise NotImplementedError

    def device_of_torch(self, tensor: Any) -> Device | None:
        """The device of a torch tensor that is not on the host, if it is one of this place's."""
        return None

    def lend(self, array: Array, stream: Any) -> bool:
        """Order a DLPack consumer's stream after our work on an array. False if it is no stream."""
        return stream is None


@cache
@forks.postponed()
def backend_for(place: Place) -> Backend:
    backend: Backend = importlib.import_module(f"registry.backends.{place}.backend").BACKEND
    return backend


def empty_cache() -> None:
    """Give back the memory that is kept for later results. It waits for each GPU that was used."""
    for place in Place:
        backend_for(place).release_memory()


@cache
@forks.postponed()
def toolchain_for(place: Place) -> "Toolchain":
    """The compiling half of a backend. It is imported apart, since prebuilt kernels need none."""
    found: Toolchain = importlib.import_module(f"registry.backends.{place}.toolchain").TOOLCHAIN
    return found
