"""NVIDIA's runtime, through device.cu: devices, queues of work and events."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, NoReturn

from registry.backends.cuda import gpu
from registry.backends.interface import Device
from registry.backends.libraries import open_library
from registry.backends.native import built, runtime_library
from registry.core.errors import (
    ArgumentError,
    BuildError,
    LaunchError,
    OutOfMemoryError,
    SignatureError,
)
from registry.core.keys import Place

NO_MEMORY = 2  # cudaErrorMemoryAllocation
_REBUILD = "add this GPU to REGISTRY_CUDA_ARCHS and build again"
_UPDATE = "update the driver, or build with an older CUDA toolkit"
_ADVICE = {
    gpu.NOT_INITIALIZED: gpu.AFTER_FORK,
    35: _UPDATE,
    36: _UPDATE,
    209: _REBUILD,
    222: _REBUILD,
    801: "the GPU and its driver must support stream-ordered memory pools",
}


class _Inherited:
    """The library in a forked child, where NVIDIA's own locks and threads are not to be trusted."""

    def __getattr__(self, name: str) -> NoReturn:
        raise LaunchError(gpu.AFTER_FORK)


class Runtime:
    def __init__(self, path: Path) -> None:
        declarations = Path(__file__).with_name("device_api.h").read_text()
        try:
            self.ffi, self.lib = open_library(path, declarations)
        except OSError as error:
            raise BuildError(f"cannot load {path} ({error}); delete it and build again") from error

    def check(self, status: int, what: str) -> None:
        if status:
            name, text = (
                self.ffi.string(describe(status)).decode()
                for describe in (self.lib.kr_error_name, self.lib.kr_error_text)
            )
            message = f"{what} failed with CUDA error {status} ({name}: {text})"
            error = OutOfMemoryError if status == NO_MEMORY else LaunchError
            raise error(f"{message}; {_ADVICE[status]}" if status in _ADVICE else message)

    def do(self, name: str, *args: Any) -> None:
        if status := getattr(self.lib, f"kr_{name}")(*args):
            self.check(status, name.replace("_", " "))

    def get(self, name: str, *args: Any, kind: str = "uintptr_t *") -> int:
        """Call a function whose last parameter receives its result."""
        result = self.ffi.new(kind)
        self.do(name, *args, result)
        value: int = result[0]
        return value


@cache
def runtime() -> Runtime:
    gpu.require_gpus()
    opened = Runtime(runtime_library(Place.cuda, built()))
    os.register_at_fork(after_in_child=lambda: setattr(opened, "lib", _Inherited()))
    return opened


def must_release(finalizing: Any = sys.is_finalizing) -> bool:
    """Whether a finalizer must free. At exit the driver does, and a forked child owns nothing."""
    return not finalizing() and not isinstance(runtime().lib, _Inherited)


def current_device() -> int:
    return runtime().get("get_device", kind="int *")


def as_device(device: Any) -> int:
    """Check a user's GPU index. None is the current device, which torch and CuPy also set."""
    if device is None:
        return current_device()
    if not isinstance(device, Integral):
        raise SignatureError(f"device must be a GPU's index, not {device!r}")
    count = runtime().get("count_devices", kind="int *")
    if not 0 <= int(device) < count:
        raise ArgumentError(f"there is no GPU {device}; this machine's are 0 to {count - 1}")
    return int(device)


@contextmanager
def on_device(device: int) -> Iterator[None]:
    before = current_device()
    if before != device:
        runtime().do("set_device", device)
    try:
        yield
    finally:
        if before != device:
            runtime().do("set_device", before)


class Queue:
    """A CUDA stream's handle, kept valid. Handle 0 is the device's default stream."""

    __slots__ = ("__weakref__", "_owned", "_owner", "device", "handle", "home")

    def __init__(self, device: int, handle: int | None = None, owner: object = None) -> None:
        self.device, self._owner, self._owned = device, owner, False
        self.home = Device(Place.cuda, device)
        self.handle: int = runtime().get("create_stream", device) if handle is None else handle
        self._owned = handle is None

    def do(self, name: str, *args: Any) -> None:
        runtime().do(name, self.device, self.handle, *args)

    def wait_for(self, other: "Queue") -> None:
        """Order this queue's later work after all that `other` has been given so far."""
        if other is not self:
            self.do("wait_for_stream", other.device, other.handle)

    def __del__(self, must_release: Any = must_release) -> None:
        if self._owned and must_release():
            self.do("destroy_stream")


class Event:
    __slots__ = ("device", "handle")

    def __init__(self, device: int) -> None:
        self.device, self.handle = device, 0
        self.handle = runtime().get("create_event", device)

    @classmethod
    def after(cls, queue: Queue) -> "Event":
        event = cls(queue.device)
        queue.do("record_event", event.handle)
        return event

    def is_done(self) -> bool:
        return bool(runtime().get("query_event", self.device, self.handle, kind="int *"))

    def __del__(self, must_release: Any = must_release) -> None:
        if self.handle and must_release():
            runtime().do("destroy_event", self.device, self.handle)
