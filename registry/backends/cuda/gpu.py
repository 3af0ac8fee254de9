"""Asks NVIDIA's driver, if there is one, which GPUs the machine has. No context is made."""

import ctypes
from contextlib import suppress
from functools import cache

from registry.core.errors import NoDeviceError

DRIVER, _MANAGEMENT = "libcuda.so.1", "libnvidia-ml.so.1"
#: The driver's status in a child that was forked after CUDA started.
NOT_INITIALIZED = 3
AFTER_FORK = "CUDA cannot be used after a fork; start workers with the 'spawn' method"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute

#: Each GPU's compute capability, by the name of a driver that this process has started.
_capabilities: dict[str, list[int]] = {}


def describe(status: int, function: str = "cuGetErrorName") -> str:
    """The driver's name or text for a status."""
    text = ctypes.c_char_p()
    is_known = not getattr(ctypes.CDLL(DRIVER), function)(status, ctypes.byref(text))
    return text.value.decode() if is_known and text.value else "unknown"


def require_gpus() -> list[str]:
    """Start the driver, and return the GPUs' names. Raises NoDeviceError if there are none."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        raise NoDeviceError(
            "CUDA needs NVIDIA's driver, and libcuda.so.1 was not found; install the driver, "
            "or use place='cpu'"
        ) from None

    def check(status: int) -> None:
        if status:
            advice = "check nvidia-smi and CUDA_VISIBLE_DEVICES"
            raise NoDeviceError(
                f"NVIDIA's driver offers no usable GPU (error {status}, {describe(status)}); "
                f"{AFTER_FORK if status == NOT_INITIALIZED else advice}, or use place='cpu'"
            )

    def get(function: str, *args: int) -> int:
        result = ctypes.c_int()
        check(getattr(driver, function)(ctypes.byref(result), *args))
        return result.value

    check(driver.cuInit(0))
    names, capabilities, name = [], [], ctypes.create_string_buffer(256)
    for index in range(get("cuDeviceGetCount")):
        device = get("cuDeviceGet", index)
        check(driver.cuDeviceGetName(name, len(name), device))
        names.append(name.value.decode())
        major = get("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        capabilities.append(10 * major + get("cuDeviceGetAttribute", _CAPABILITY_MINOR, device))
    _capabilities[DRIVER] = capabilities
    return names


def gpu_names() -> list[str]:
    try:
        return require_gpus()
    except NoDeviceError:
        return []


def driver_version() -> int | None:
    """The major version of CUDA that the driver supports. Asking does not start it."""
    version = ctypes.c_int()
    with suppress(OSError, AttributeError):
        if not ctypes.CDLL(DRIVER).cuDriverGetVersion(ctypes.byref(version)):
            return version.value // 1000 or None
    return None


def capabilities() -> list[int]:
    """Each GPU's compute capability, as 90 for sm_90.

    Asking does not start the driver, since children forked after that could not use it.
    """
    return _capabilities.get(DRIVER) or _from_management_library()


@cache
def _from_management_library() -> list[int]:
    try:
        nvml = ctypes.CDLL(_MANAGEMENT)
    except OSError:
        return []
    if nvml.nvmlInit_v2():
        return []
    count, handle = ctypes.c_uint(), ctypes.c_void_p()
    major, minor, found = ctypes.c_int(), ctypes.c_int(), []
    for index in range(0 if nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)) else count.value):
        if not (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
            or nvml.nvmlDeviceGetCudaComputeCapability(handle, *map(ctypes.byref, (major, minor)))
        ):
            found.append(10 * major.value + minor.value)
    nvml.nvmlShutdown()
    return found
