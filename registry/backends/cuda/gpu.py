"""Asks NVIDIA's driver, if there is one, which GPUs the machine has."""

from registry.backends.libraries import open_library
from registry.core.errors import NoDeviceError

_DRIVER_API = (
    "int cuInit(unsigned); int cuDeviceGetCount(int *); int cuGetErrorName(int, char **);"
    "int cuDeviceGet(int *, int); int cuDeviceGetName(char *, int, int);"
)
#: The status of the driver and of the runtime in a child that was forked after CUDA started.
NOT_INITIALIZED = 3
AFTER_FORK = "CUDA cannot be used after a fork; start workers with the 'spawn' method"


def require_gpus() -> list[str]:
    """The GPUs' names, or an error. This needs neither nvcc nor a built library."""
    try:
        ffi, driver = open_library("libcuda.so.1", _DRIVER_API)
    except OSError:
        raise NoDeviceError(
            "CUDA needs NVIDIA's driver, and libcuda.so.1 was not found; install the driver, "
            "or use place='cpu'"
        ) from None

    def check(status: int) -> None:
        if status:
            text = ffi.new("char **")
            known = not driver.cuGetErrorName(status, text)
            advice = "check nvidia-smi and CUDA_VISIBLE_DEVICES"
            raise NoDeviceError(
                "NVIDIA's driver offers no usable GPU "
                f"({ffi.string(text[0]).decode() if known else status}); "
                f"{AFTER_FORK if status == NOT_INITIALIZED else advice}, or use place='cpu'"
            )

    count, device, name = ffi.new("int *"), ffi.new("int *"), ffi.new("char[256]")
    check(driver.cuInit(0))
    check(driver.cuDeviceGetCount(count))
    names = []
    for index in range(count[0]):
        check(driver.cuDeviceGet(device, index))
        check(driver.cuDeviceGetName(name, 256, device[0]))
        names.append(ffi.string(name).decode())
    return names


def gpu_names() -> list[str]:
    try:
        return require_gpus()
    except NoDeviceError:
        return []
