"""Another library's arrays and streams, as far as DLPack and the stream protocol show them."""

import numpy as np

from registry.backends.cuda import memory, runtime, staging
from registry.backends.device_views import device_view
from registry.backends.native import native


class Disguised:
    """Any array, showing nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ForeignStream:
    def __init__(self, device=0):
        self.queue, self.device_index = runtime.gpu_at(device).new_queue(), device

    def __cuda_stream__(self):
        return 0, self.queue.handle

    @property
    def ptr(self):
        return self.queue.handle

    def read(self, address, like):
        """Waits for this stream alone."""
        result = np.empty_like(like)
        self.call("cuMemcpyDtoHAsync_v2", result.ctypes.data, address, result.nbytes)
        self.call("cuStreamSynchronize")
        return result

    def call(self, name, *args):
        self.queue.gpu.call(name, *args, self.queue.handle)


class _Memory:
    """A block that the package knows nothing of."""

    def __init__(self, queue, nbytes):
        self._storage, self.device = memory.allocate(queue, nbytes), queue.gpu.number
        self.address = self._storage.address


class ForeignArray:
    """It works on its own stream, frees in that stream's order, and tracks nothing else."""

    def __init__(self, values, stream):
        self.stream, self.like, self.asked = stream, values, []
        self.memory = _Memory(self.stream.queue, values.nbytes)
        self.fill(values)

    def fill(self, values):
        staging.upload(self.stream.queue, self.memory.address, values.ctypes.data, values.nbytes)

    def __dlpack_device__(self):
        return 2, self.memory.device

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream != 0
        assert runtime.current_device() == self.memory.device
        self.asked.append(stream)
        consumer = self.stream.queue.gpu.queue(0 if stream in (None, 1) else stream)
        consumer.wait_for(self.stream.queue)
        view = device_view(self.memory, self.memory.address, self.like.shape, self.like.dtype)
        capsule = view.__dlpack__(max_version=max_version)
        native().relabel(capsule, 2, self.memory.device, -1, -1)
        return capsule


class Consumed:
    """What `from_dlpack` of another library holds."""

    def __init__(self, producer, stream):
        self._capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
        native().relabel(self._capsule, 1, 0, -1, -1)
        held = np.from_dlpack(self)
        self.address, self.owner = held.ctypes.data, held.base

    def __dlpack__(self, **options):
        return self.__dict__.pop("_capsule")


class Unversioned:
    """Any array, exported as before DLPack 1.0, whose capsules cannot say if it may be written."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)
