"""Opens a shared library for cffi, for as long as the process lives."""

import ctypes
import os
from typing import Any

from registry.core import forks


@forks.postponed()
def open_library(path: str | os.PathLike[str], declarations: str) -> tuple[Any, Any]:
    """A library's `ffi` and `lib`. Raises OSError if it cannot be loaded.

    cffi closes what it opened by name once that is collected, at exit too, when a daemon thread may
    still be running the code. It leaves a handle open, and then the name need not be UTF-8 either.
    """
    import cffi

    handle = ctypes.CDLL(os.fspath(path))._handle
    ffi: Any = cffi.FFI()
    ffi.cdef(declarations)
    return ffi, ffi.dlopen(ffi.cast("void *", handle))
