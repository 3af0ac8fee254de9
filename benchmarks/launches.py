"""The host's time for a warm CUDA call, against a driver that does nothing. It needs no GPU.

A real driver adds its own time for each launch, allocation and free; benchmarks/gpu.py measures
that. torch's tensors are real ones on the CPU, which are only labelled as a GPU's.
"""

import ctypes
import importlib.util
import os
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import registry
from registry import Place, ops
from registry.backends.cuda import gpu
from registry.backends.interface import toolchain_for
from registry.backends.native import native
from registry.codegen.fingerprint import INCLUDE
from registry.core.settings import NATIVE

Calls = dict[str, Callable[[], Any]]
X = np.ones((32, 128), "f4")


@registry.transform
def swish_add(x: Any, y: Any) -> Any:
    return (t := 1.5 * x + y) / (1 + np.exp(-t))


def install_idle_driver(folder: str) -> ctypes.CDLL:
    source, library = Path(__file__).with_name("idle_driver.c"), Path(folder, "idle.so")
    flags = "-O2", "-shared", "-fPIC", "-I", NATIVE, "-I", INCLUDE
    toolchain_for(Place.cpu).find_compiler().run(*flags, source, "-o", library, what=str(source))
    gpu.DRIVER = os.fspath(library)
    return ctypes.CDLL(library)


def eager_calls(x: Any, out: Any) -> Calls:
    return {
        "add": lambda: ops.add(x, x),
        "add, out=": lambda: ops.add(x, x, out=out),
        "a user's formula": lambda: swish_add(x, x),
        "softmax": lambda: ops.softmax(x),
    }


def own_calls() -> Calls:
    x, out, stream = registry.asarray(X, "cuda"), registry.asarray(X, "cuda"), registry.Stream()
    kernel = registry.lookup("add", "cuda")
    return {
        **eager_calls(x, out),
        "add, stream=": lambda: ops.add(x, x, stream=stream),
        "a looked-up kernel": lambda: kernel(x, x),
        "a bound call": kernel.bind(x, x),
        "a formula's gradient": lambda: swish_add.grad(x, x, x),
    }


def torch_calls(driver: ctypes.CDLL) -> Calls:
    import torch

    x, out, name = torch.from_numpy(X), torch.from_numpy(X.copy()), b"dlpack_exchange_api"
    registry.asarray(x)  # which admits the type
    api, pointer = ctypes.pythonapi, ctypes.c_void_p
    api.PyCapsule_GetPointer.restype = driver.relabelling.restype = pointer
    api.PyCapsule_New.restype = ctypes.py_object
    producer = native().producers[torch.Tensor]
    real = api.PyCapsule_GetPointer(ctypes.py_object(producer.table), name)
    table = api.PyCapsule_New(pointer(driver.relabelling(pointer(real))), name, None)
    native().producers[torch.Tensor] = producer._replace(table=table)
    return eager_calls(x, out)


def timed(calls: Calls, count: int = 2000) -> Iterator[tuple[str, float]]:
    """Each call's best time in microseconds."""
    for name, call in calls.items():
        yield name, min(timeit.repeat(call, number=count, repeat=15)) / count * 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        idle = install_idle_driver(scratch)
        for name, microseconds in timed(own_calls()):
            print(f"Tensors: {name:24}{microseconds:6.2f} µs")
        for name, microseconds in (
            timed(torch_calls(idle)) if importlib.util.find_spec("torch") else ()
        ):
            print(f"torch:   {name:24}{microseconds:6.2f} µs")
