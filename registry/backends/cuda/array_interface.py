"""Shows an array that has only `__cuda_array_interface__` as a DLPack producer."""

from typing import Any

import numpy as np

from registry.backends.cuda import runtime
from registry.backends.native import native

_DEVICE_ORDINAL = 9  # CUpointer_attribute
_CUDA = 2  # DLDeviceType


class AsProducer:
    """Reads the interface at each use, since its stream may have changed."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __dlpack_device__(self) -> tuple[int, int]:
        address, number = self._interface()["data"][0], runtime.current_device()
        if address:  # an empty array need not have one
            status, number = native().cuda_call(
                0, "cuPointerGetAttribute", ..., _DEVICE_ORDINAL, address
            )
            if status:
                raise BufferError("its __cuda_array_interface__ points at no GPU's memory")
        return _CUDA, number

    def __dlpack__(self, *, stream: int, max_version: Any = None, copy: Any = None) -> Any:
        fields, (_, number) = self._interface(), self.__dlpack_device__()
        if fields.get("mask") is not None:
            raise BufferError("it has a mask, which an op would drop")
        if fields["data"][0] and fields.get("stream"):  # with none, its work is done
            gpu = runtime.gpu_at(number)
            ours, theirs = (gpu.queue(each * (each > 2)) for each in (stream, fields["stream"]))
            ours.wait_for(theirs)
        (address, is_read_only), dtype = fields["data"], np.dtype(fields["typestr"])
        shape, strides = fields["shape"], fields.get("strides")
        view = native().view(np.ndarray, self, address, shape, strides, dtype)
        if is_read_only:
            view.flags.writeable = False
        return view.__dlpack__(max_version=max_version)

    def _interface(self) -> Any:
        fields = self._array.__cuda_array_interface__
        if missing := {"data", "shape", "typestr"}.difference(fields):
            raise BufferError(f"its __cuda_array_interface__ lacks {missing.pop()!r}")
        return fields
