"""Running on NVIDIA's GPUs: which stream serves a call, and lending memory to other libraries."""

import sys
from typing import Any

from registry.backends.cuda import gpu
from registry.backends.cuda.executor import CudaExecutor, known
from registry.backends.cuda.runtime import Queue, as_device
from registry.backends.cuda.stream import as_executor, device_of_stream
from registry.backends.device_views import storage_of
from registry.backends.interface import Backend, Device
from registry.core.dtypes import Array
from registry.core.keys import Place

_UNORDERED = -1  # a DLPack consumer's stream, if it will see to the order itself


class CudaBackend(Backend):
    place, device_title = Place.cuda, "GPU {}"
    dlpack_types = (2, 13)  # kDLCUDA and kDLCUDAManaged

    def is_present(self) -> bool:
        return bool(gpu.gpu_names())

    def executor(self, stream: Any = None, number: int | None = None) -> CudaExecutor:
        return as_executor(stream, number)

    def executor_near(self, stream: Any, number: int | None) -> CudaExecutor:
        return as_executor(stream if device_of_stream(stream) in (None, number) else None, number)

    def destination(self, stream: Any, number: Any, origin: Device) -> CudaExecutor:
        """The GPU is the given one, else the stream's, else the array's, else the current one."""
        if number is not None:
            number = as_device(number)
        elif device_of_stream(stream) is None and origin.place == self.place:
            number = origin.number
        return as_executor(stream, number)

    def last_writer(self, array: Array) -> CudaExecutor:
        queue = storage_of(array).writer
        return known(queue.device, queue.handle) or CudaExecutor(queue)  # which may be gone

    def device_of_torch(self, tensor: Any) -> Device | None:
        is_ours = tensor.is_cuda and not sys.modules["torch"].version.hip
        return Device(self.place, int(tensor.get_device())) if is_ours else None

    def lend(self, array: Array, stream: Any) -> bool:
        if stream not in (None, _UNORDERED) and (not isinstance(stream, int) or stream < 0):
            return False
        storage = storage_of(array)
        device = storage.home.number
        if stream == _UNORDERED:
            storage.lend(None, lasting=False)
        elif held := known(device, stream or 0):
            storage.lend(held.queue, lasting=True)
        else:
            storage.lend(Queue(device, stream), lasting=False)
        return True


BACKEND = CudaBackend()
