"""The native runtime (registry/native): argument reading, tiling and the thread pool."""

import importlib.util
import os
from functools import cache
from pathlib import Path
from typing import Any

from registry.backends.interface import HOST, toolchain_for
from registry.codegen import fingerprint
from registry.core import failures, forks, settings
from registry.core.errors import (
    BoundsError,
    BuildError,
    LaunchError,
    OutOfMemoryError,
)
from registry.store.manifest import RUNTIME_MODULE, Manifest

_NO_MEMORY, _OUT_OF_BOUNDS = -1, -2  # as in kr/abi.h and kr/stage.h


def import_extension(name: str, path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    try:
        return importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise BuildError(f"cannot load {path} ({error}); delete it and build again") from error


@cache
def built() -> Manifest | None:
    return Manifest.read(settings.GENERATED)


def _status_error(symbol: str, status: int) -> BaseException:
    if status == _NO_MEMORY:
        return OutOfMemoryError(f"{symbol} could not allocate its scratch memory")
    if status == _OUT_OF_BOUNDS:
        return BoundsError(f"an index is out of bounds for the axis that it looks up, in {symbol}")
    if status <= -failures.LEAST_CODE:
        return failures.error_for(-status)
    return LaunchError(f"{symbol} failed with status {status}")


def _library() -> Path:
    """The prebuilt runtime, or where there is none or it is stale, one from the cache."""
    manifest, wanted = built(), fingerprint.of_runtime()
    if manifest and manifest.runtime == wanted:
        return settings.GENERATED / manifest.runtime_file
    from registry.codegen.compiler import compile_runtime
    from registry.store.cache import fetch

    return fetch(RUNTIME_MODULE, wanted, toolchain_for(HOST.place).find_compiler, compile_runtime)


@cache
@forks.postponed()
def native() -> Any:
    """The extension module, loaded on first use."""
    module = import_extension(RUNTIME_MODULE, _library())
    module.set_status_error(_status_error)
    cores = module.cores_before_openmp() or len(os.sched_getaffinity(0))
    module.set_threads(settings.default_threads(cores))
    return module
