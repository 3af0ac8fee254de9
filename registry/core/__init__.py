"""Keys, dtypes, errors and settings: the words that the rest of the package shares."""

import sys

from registry.core.errors import PlatformError

if (sys.platform, sys.byteorder) != ("linux", "little") or sys.maxsize < 2**32:
    raise PlatformError(
        f"kernel-registry needs 64-bit little-endian Linux, and this is {sys.byteorder}-endian "
        f"{sys.platform} with {sys.maxsize.bit_length() + 1}-bit pointers; use WSL or a container"
    )
if "t" in sys.abiflags:
    raise PlatformError(
        "kernel-registry does not support free-threaded Python; use the standard build of Python "
        f"{sys.version_info.major}.{sys.version_info.minor}, whose GIL its kernels release"
    )
