"""The CUDA place for tests: the machine's GPU, or else a host emulation, which is no GPU run."""

import contextlib
import ctypes
import gc
import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import registry
from registry import Place, ops
from registry.backends import loader
from registry.backends.cuda import gpu, nvrtc, runtime, toolchain
from registry.backends.cuda.stream import as_executor
from registry.backends.device_views import device_view, storage_of
from registry.backends.native import native
from registry.codegen import fingerprint
from registry.codegen.compiler import Compiler
from registry.core.tape import present
from registry.dispatch.array_engine import ArrayEngine
from registry.formula.expression import digest
from registry.store.cache import fetch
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
def header_folder():
    """Where NVIDIA's cuda.h is: in its wheel, or in a toolkit. None if it is in neither."""
    roots = [*(Path(each, "nvidia/cu13") for each in sys.path), Path("/usr/local/cuda")]
    return next((each / "include" for each in roots if (each / "include/cuda.h").exists()), None)


@cache
def stand_in_driver():
    """Build and load it, without starting it. Returns the library."""
    sources = sorted(EMULATOR.glob("*.cpp"))

    def build(compiler, target):
        whole = target.with_name("driver.cpp")  # so that the headers are parsed once
        whole.write_text("".join(f'#include "{each}"\n' for each in sources))
        folders = *_INCLUDES, "-idirafter", header_folder()
        compiler.run(*_FLAGS, "-O0", *folders, whole, "-ldl", "-o", target, what="the stand-in")

    stamp = digest(*(each.read_bytes() for each in sorted(EMULATOR.iterdir())))
    path = fetch("kr_stand_in_driver", stamp, lambda: Compiler(("c++",)), build)
    return ctypes.CDLL(os.fspath(path), ctypes.RTLD_GLOBAL)


@dataclass(frozen=True)
class _HostCompiler(Compiler):
    """In the place of nvcc."""

    def run(self, *arguments, what):
        files = [each for each in arguments if str(each).endswith(".cu")]
        own = [*_FLAGS, *_STRICT, *_INCLUDES, "-x", "c++", *files, "-o", arguments[-1]]
        own.append("-nodefaultlibs")  # the emulator has loaded them, and linking is a third faster
        return super().run(*own, what=what)


@dataclass(frozen=True)
class _HostNvrtc(nvrtc.Nvrtc):
    """In the place of NVRTC. Its cubins are libraries that the stand-in driver can load."""

    def compile(self, source, arch, flags):
        names = re.findall(r"__global__ .*?(\w+)\(const", source.read_text())
        lines = [f'#include "{source}"', f'extern "C" const int emulated_architecture = {arch};']
        lines += [f'extern "C" const emulated_kernel emulated_{n} = emulated({n});' for n in names]
        with tempfile.TemporaryDirectory() as folder:
            (whole := Path(folder, "whole.cu")).write_text("\n".join(lines))
            _HostCompiler(("c++",)).run(whole, library := Path(folder, "cubin"), what=str(source))
            return nvrtc.Compiled(library.read_bytes(), f".target sm_{arch}".encode(), "")


def _host_nvrtc(_, portable=False):
    return _HostNvrtc((shutil.which("c++"), os.environ.get("EMULATED_ARCHITECTURE", "sm_90")))


def install(set_attribute=setattr):
    """With no GPU, stand in for the driver and the compilers, and hide any prebuilt CUDA."""
    if is_emulated():
        is_prebuilt = loader.is_prebuilt
        set_attribute(gpu, "DRIVER", stand_in_driver()._name)
        set_attribute(toolchain.CudaToolchain, "find_compiler", _host_nvrtc)
        hosted = _HostCompiler(("c++",))
        set_attribute(toolchain.NvccToolchain, "find_compiler", lambda *_, **__: hosted)
        set_attribute(loader, "is_prebuilt", lambda spec: spec.key.isa and is_prebuilt(spec))


def devices():
    return runtime.device_count()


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
        if value is None:  # the gradient of an array of integers
            return None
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


@contextlib.contextmanager
def driver_calls():
    """A list that gets the driver's functions that the block calls, but for queries."""
    if not is_emulated():
        pytest.skip("only the stand-in driver logs its calls")
    gc.collect()  # or an earlier test's tensors could be freed during the count
    native().cuda_sweep()
    log, calls = stand_in_driver().emulated_log, []
    log.restype = ctypes.c_char_p
    log(True)
    try:
        yield calls
    finally:
        names = log(False).decode().split()
        calls += [name for name in names if not re.search("Get|Current|CaptureMode", name)]


@contextlib.contextmanager
def launches(monkeypatch):
    """A list that gets, for each kernel that an array formula launches, its functions' blocks."""
    made, run = [], ArrayEngine._walk

    def noted(engine, site, walk, *others):
        blocks = zip(("general", "join", "rows", "columns"), present(walk.words[3:7]), strict=True)
        made.append({name: count for name, count in blocks if count})
        return run(engine, site, walk, *others)

    with monkeypatch.context() as patch:
        patch.setattr(ArrayEngine, "_walk", noted)
        yield made


class CudaGraph:
    """Captures a stream in the strictest mode, as torch does, and replays it on any."""

    def __init__(self, stream):
        self._queue, self._executable = as_executor(stream, None).queue, 0

    def _call(self, name, *args):
        with self._queue.gpu.current():  # and not by the Gpu's own call, which relaxes the mode
            status, *results = native().cuda_call(0, name, *args)
        runtime.check(status, name)
        return results

    def __enter__(self):
        self._call("cuStreamBeginCapture_v2", self._queue.handle, 0)
        return self

    def __exit__(self, *error):
        [graph] = self._call("cuStreamEndCapture", self._queue.handle, ...)
        [self._executable] = self._call("cuGraphInstantiateWithFlags", ..., graph, 0)
        self._call("cuGraphDestroy", graph)

    def replay(self, stream=None):
        self._call("cuGraphLaunch", self._executable, as_executor(stream, None).queue.handle)

    def destroy(self):
        self._call("cuGraphExecDestroy", self._executable)
