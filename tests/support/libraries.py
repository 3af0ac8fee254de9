"""Stand-ins for the little that the package uses of torch's and CuPy's GPU arrays.

They keep no order of their own accord: work is right only on the library's current stream, or after
DLPack's handshake.
"""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np

from registry.backends.cuda import runtime
from support.foreign import ForeignArray, ForeignStream


class _Library:
    def __init__(self):
        self.current = ForeignStream()
        self.current.queue = runtime.gpu_at(0).queue(0)

    @contextlib.contextmanager
    def using(self, stream):
        before, self.current = self.current, stream
        try:
            yield stream
        finally:
            self.current = before

    def _array_type(library):
        class Array(ForeignArray):
            def __init__(self, values):
                self.shape, self.strides, self.dtype = values.shape, values.strides, values.dtype
                super().__init__(values, None)
                self.data = SimpleNamespace(ptr=self.memory.address, device_id=0)

            stream = property(lambda self: library.current, lambda self, _: None)

            def get(self):
                return self.stream.read(self.memory.address, self.like)

        return Array


class CuPy(_Library):
    def __init__(self):
        super().__init__()
        self.ndarray = self.asarray = self._array_type()
        self.cuda = SimpleNamespace(get_current_stream=lambda device: self.current)


class _Described(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_and_rank", ctypes.c_int32 * 3),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class Torch(_Library):
    """Its float tensors offer DLPack's C exchange table."""

    def __init__(self):
        super().__init__()
        self.written = []

        @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_Described))
        def describe(tensor, to):
            fields = (2, 0, len(tensor.shape)), (2, 8 * tensor.dtype.itemsize, 1, 0)
            tensor.sizes = np.array(tensor.shape, np.int64)
            to[0] = _Described(tensor.memory.address, *fields, tensor.sizes.ctypes.data)
            return 0

        @ctypes.PYFUNCTYPE(
            ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64)
        )
        def current_stream(kind, device, to):
            to[0] = self.current.queue.handle
            return int((kind, device) != (2, 0))

        self._functions = describe, current_stream
        addresses = [ctypes.cast(each, ctypes.c_void_p).value for each in self._functions]
        self._table = np.array([1, 0, 0, 0, 0, *addresses], np.uint64)
        make = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )
        self._name = b"dlpack_exchange_api"
        table = make(("PyCapsule_New", ctypes.pythonapi))(self._table.ctypes.data, self._name, None)

        class Tensor(self._array_type()):
            __dlpack_c_exchange_api__, __module__ = table, "torch"
            is_cpu = is_nested = is_quantized = requires_grad = False
            is_cuda, layout = True, None

            def data_ptr(self):
                return self.memory.address

            def is_neg(self):
                return False

            def get_device(self):
                return 0

        self.Tensor = self.asarray = Tensor
        self.strided = None
        self._C = SimpleNamespace(_has_storage=bool, _increment_version=self.written.extend)
        self.nn, self.version = SimpleNamespace(Parameter=None), SimpleNamespace(hip=None)
        self.cuda = SimpleNamespace(current_stream=lambda device: self.current)
        self.autograd = SimpleNamespace(
            forward_ad=SimpleNamespace(_current_level=-1),
            graph=SimpleNamespace(increment_version=self.written.extend),
        )
