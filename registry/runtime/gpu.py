"""Asks NVIDIA's driver, if there is one, which GPUs the machine has."""

from typing import Any


def gpu_names() -> list[str]:
    import cffi

    ffi: Any = cffi.FFI()
    ffi.cdef(
        "int cuInit(unsigned); int cuDeviceGetCount(int *);"
        "int cuDeviceGet(int *, int); int cuDeviceGetName(char *, int, int);"
    )
    try:
        driver = ffi.dlopen("libcuda.so.1")
    except OSError:
        return []
    count, device, name = ffi.new("int *"), ffi.new("int *"), ffi.new("char[256]")
    if driver.cuInit(0) or driver.cuDeviceGetCount(count):
        return []
    return [
        ffi.string(name).decode()
        for index in range(count[0])
        if not (driver.cuDeviceGet(device, index) or driver.cuDeviceGetName(name, 256, device[0]))
    ]
