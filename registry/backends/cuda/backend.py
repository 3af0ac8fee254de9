"""Running on NVIDIA's GPUs: which stream serves a call, and lending memory to other libraries."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from registry.backends.cuda import bundle, gpu
from registry.backends.cuda.array_interface import AsProducer
from registry.backends.cuda.executor import CudaExecutor, executor_of, known
from registry.backends.cuda.runtime import as_device, gpus
from registry.backends.cuda.stream import as_executor, device_of_stream
from registry.backends.device_views import DeviceView, storage_of
from registry.backends.interface import Backend, Device
from registry.backends.native import native
from registry.core.dtypes import Array
from registry.core.keys import Place

_UNORDERED = -1  # a DLPack consumer's stream, if it will see to the order itself


def _current_stream(array: Any, number: int | None) -> Any:
    """The stream that the array's library would use on a GPU now, if it is torch or CuPy."""
    for library, kind, getter in ("torch", "Tensor", "current"), ("cupy", "ndarray", "get_current"):
        if isinstance(array, getattr(sys.modules.get(library), kind, ())):
            return getattr(sys.modules[library].cuda, f"{getter}_stream")(number)
    return None


class CudaBackend(Backend):
    place, device_title = Place.cuda, "GPU {}"
    dlpack_types = (2, 13)  # kDLCUDA and kDLCUDAManaged

    def is_present(self) -> bool:
        return bool(gpu.gpu_names())

    def executor(self, stream: Any = None, number: int | None = None) -> CudaExecutor:
        return as_executor(stream, number)

    def executor_for(self, arrays: Iterable[Any], number: int | None) -> CudaExecutor:
        """The current stream of torch or CuPy, else a capture's, else the default."""
        capturing = None
        for each in arrays:
            if isinstance(each, DeviceView):
                storage = storage_of(each)
                if storage.home.number == number:
                    capturing = capturing or storage.capturing_queue
            elif (stream := _current_stream(each, number)) is not None:
                return as_executor(stream, number)
        return executor_of(capturing) if capturing else as_executor(None, number)

    def executor_near(self, stream: Any, number: int | None) -> CudaExecutor:
        return as_executor(stream if device_of_stream(stream) in (None, number) else None, number)

    def destination(self, stream: Any, number: Any, origin: Device) -> CudaExecutor:
        """The GPU is the given one, else the stream's, else the array's, else the current one."""
        if number is not None:
            number = as_device(number)
        elif device_of_stream(stream) is None and origin.place == self.place:
            number = origin.number
        return as_executor(stream, number)

    def release_memory(self) -> None:
        for each in list(gpus.values()):
            each.release_memory()

    def last_writer(self, array: Array) -> CudaExecutor:
        return executor_of(storage_of(array).writer)

    def kernel_in(self, library: Path, symbol: str) -> int:
        if library.suffix == bundle.SUFFIX:
            return bundle.open_kernel(library, symbol)
        return int(native().cuda_hosted_kernel(super().kernel_in(library, symbol)))

    def native_place(self) -> Any:
        return native().cuda_place

    def as_producer(self, value: Any) -> Any:
        return AsProducer(value)

    def device_of_torch(self, tensor: Any) -> Device | None:
        is_ours = tensor.is_cuda and not sys.modules["torch"].version.hip
        return Device(self.place, int(tensor.get_device())) if is_ours else None

    def lend(self, array: Array, stream: Any) -> bool:
        if stream not in (None, _UNORDERED) and (not isinstance(stream, int) or stream < 0):
            return False
        storage = storage_of(array)
        device = storage.home.number
        if stream == _UNORDERED:
            storage.lend(None, False)
        elif held := known(device, stream or 0):
            storage.lend(held.queue, True)
        else:
            storage.lend(storage.writer.gpu.queue(stream), False)
        return True


BACKEND = CudaBackend()
