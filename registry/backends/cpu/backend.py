"""Running on the CPU: NumPy allocates, the native runtime launches, and nothing is queued."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.backends.cpu.features import hardware_isas, usable_isas
from registry.backends.interface import HOST, Backend, Device, Executor
from registry.backends.native import native
from registry.core import settings
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.errors import ArgumentError, MissError
from registry.core.keys import Isa, Place

_CACHE_LINE = 64


class CpuExecutor(Executor):
    device, lock = HOST, contextlib.nullcontext()

    def empty(self, shape: Shape, dtype: NumPyType) -> Array:
        return np.empty(shape, dtype)

    def aligned(self, shape: Shape, dtype: NumPyType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        memory = np.empty(nbytes + _CACHE_LINE, np.uint8)
        return memory[-native().address(memory) % _CACHE_LINE :][:nbytes].view(dtype).reshape(shape)

    def arena(self, nbytes: int, grows: bool) -> Array:
        """One that grows is a mapping with room to spare. Pages that are never used cost nothing,
        and it leaves no hole in the heap when it is replaced in turn.
        """
        if grows:
            with contextlib.suppress(OSError, OverflowError):
                return np.frombuffer(mmap.mmap(-1, 2 * nbytes, mmap.MAP_PRIVATE), np.uint8)
        return super().arena(nbytes, grows)

    def upload(self, to: Array, source: Array) -> None:
        np.copyto(to, source)

    def borrow(self, producer: Any, read: Callable[..., Array], writes: bool) -> Array:
        return read(writes)


class CpuBackend(Backend):
    place, device_title = Place.cpu, "the CPU"
    dlpack_types = (1, 3)  # kDLCPU, and kDLCUDAHost, which is pinned
    works_in_cache = True
    _executor = CpuExecutor()

    def isas(self) -> Sequence[Isa]:
        return usable_isas()

    def choose_isa(self, wanted: Isa | None = None) -> Isa:
        usable = usable_isas()
        if wanted and wanted not in usable:
            capped = wanted in hardware_isas()
            why = f"REGISTRY_ISA caps it at {settings.isa_cap()}" if capped else "this CPU lacks it"
            raise MissError(f"there is no kernel for ISA {wanted}: {why}; use {', '.join(usable)}")
        return wanted or usable[-1]

    def is_present(self) -> bool:
        return True

    def release_memory(self) -> None:
        native().release_results()

    def executor(self, stream: Any = None, number: int | None = None) -> Executor:
        if stream is not None:
            raise ArgumentError(
                "stream= is for CUDA arrays, and these are on the CPU; leave it out"
            )
        return self._executor

    def destination(self, stream: Any, number: Any, origin: Device) -> Executor:
        if number is not None:
            raise ArgumentError("device= is for place='cuda'; leave it out")
        return self.executor(stream if origin == HOST else None)  # else it orders the download


BACKEND = CpuBackend()
