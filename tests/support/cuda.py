"""The CUDA place for tests: the machine's GPU, or else a host emulation, which is no GPU run."""

import atexit
import ctypes
import gc
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

import registry
from registry import Place, ops
from registry.backends import loader
from registry.backends.cuda import gpu, runtime
from registry.backends.device_views import device_view, storage_of
from registry.backends.interface import toolchain_for
from registry.backends.native import native
from registry.codegen import fingerprint
from registry.codegen.compiler import Compiler
from registry.tensor.layout import as_laid

EMULATOR = Path(__file__).with_name("emulated_cuda")
_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
_INCLUDES = ("-I", str(EMULATOR), "-I", str(fingerprint.INCLUDE))
#: A misaligned access faults on a GPU, so it must here.
_STRICT = ("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-ffp-contract=off")


@cache
def is_emulated():
    return not gpu.gpu_names()


@cache
def _emulated_runtime():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    library, sources = Path(folder, "libemulated.so"), sorted(EMULATOR.glob("*.cpp"))
    subprocess.run(["c++", *_FLAGS, "-O0", *_INCLUDES, *sources, "-o", library], check=True)
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    return _HostCompiler(("c++",))


@dataclass(frozen=True)
class _HostCompiler(Compiler):
    def run(self, *arguments, what):
        files = [each for each in arguments if str(each).endswith(".cu")]
        own = [*_FLAGS, *_STRICT, *_INCLUDES, "-x", "c++", *files, "-o", arguments[-1]]
        own.append("-nodefaultlibs")  # the emulator has loaded them, and linking is a third faster
        return super().run(*own, what=what)


def install(set_attribute=setattr):
    """With no GPU, put the emulation in the place of the driver, nvcc and any prebuilt CUDA."""
    if is_emulated():
        compiler, is_prebuilt = _emulated_runtime(), loader.is_prebuilt
        set_attribute(gpu, "require_gpus", lambda: ["host emulation"] * 2)
        set_attribute(type(toolchain_for(Place.cuda)), "find_compiler", lambda _: compiler)
        set_attribute(runtime, "built", lambda: None)
        set_attribute(loader, "is_prebuilt", lambda spec: spec.key.isa and is_prebuilt(spec))


def devices():
    return runtime.runtime().get("count_devices", kind="int *")


def put(array, **where):
    return registry.asarray(array, place="cuda", **where)


def keep_busy(stream):
    """Queue enough work that what follows on the stream is late. The emulation always is."""
    if not is_emulated():
        ballast = put(np.zeros(1, "f4"), stream=stream)
        ballast = registry.Tensor(as_laid(np.broadcast_to(ballast._array, 2**26, subok=True)))
        out = ops.exp(ballast, stream=stream)
        for _ in range(200):
            ops.exp(ballast, out=out, stream=stream)


def _arrays(value):
    if isinstance(value, tuple | list):
        return [array for each in value for array in _arrays(each)]
    return [value] if isinstance(value, np.ndarray) else []


def _mirrors(arrays):
    """A Tensor for each array, with its strides, alignment and overlaps; and each block's bytes."""
    blocks, tensors = [], {}
    for low, high in sorted(byte_bounds(array) for array in arrays if array.size):
        if blocks and low < blocks[-1][1]:
            blocks[-1][1] = max(blocks[-1][1], high)
        else:
            blocks.append([low, high])
    for block in blocks:
        low, high = block
        host = np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8)
        block += host, put(np.concatenate([np.zeros(low % 16, np.uint8), host]))
    for array in arrays:
        tensors[id(array)] = put(np.empty(array.shape, array.dtype)) if not array.size else None
        for low, high, _, memory in blocks:
            if array.size and low <= array.ctypes.data < high:
                start = native().address(memory._array) + low % 16 + array.ctypes.data - low
                storage = storage_of(memory._array)
                view = device_view(storage, start, array.shape, array.dtype, array.strides)
                if not array.flags.writeable:
                    view.flags.writeable = False
                tensors[id(array)] = registry.Tensor(as_laid(view))
    return tensors, [(host, memory) for _, _, host, memory in blocks]


def _call_on_device(function, *args, **kwargs):
    arrays = _arrays([args, list(kwargs.values())])
    tensors, blocks = _mirrors(arrays)
    originals = {id(tensors[id(array)]): array for array in arrays}

    def there(value):
        if isinstance(value, tuple | list):
            return type(value)(map(there, value))
        if isinstance(value, registry.Tensor | registry.TensorList):
            return value.to("cuda")
        return tensors.get(id(value), value)

    def back(value):
        if isinstance(value, tuple | list):
            return type(value)(map(back, value))
        assert value.place == Place.cuda
        if isinstance(value, registry.TensorList):
            return value.to("cpu")
        return originals[id(value)] if id(value) in originals else value.numpy()

    result = back(
        function(*there(args), **dict(zip(kwargs, map(there, kwargs.values()), strict=True)))
    )
    for host, memory in blocks:
        after = memory.numpy()[-len(host) :]
        if not np.array_equal(host, after):
            host[...] = after
    return result


def on_device(function):
    """The op or CUDA kernel as a function of host arrays, whose memory is mirrored both ways."""
    return partial(_call_on_device, function)


class Counted:
    """Counts the package's calls into CUDA's runtime, on a GPU and in the emulation alike."""

    def __init__(self, monkeypatch):
        gc.collect()  # or an earlier test's tensors could be freed during the count
        self.calls, self._lib = [], runtime.runtime().lib
        monkeypatch.setattr(runtime.runtime(), "lib", self)

    def __getattr__(self, name):
        self.calls.append(name.removeprefix("kr_"))
        return getattr(self._lib, name)
