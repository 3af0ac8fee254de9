"""The disk cache of libraries that were compiled on first use.

An entry is a folder named for its source. A library in it is named for its compiler and its own
content, so one that is damaged is only a miss. Libraries are built under an OS lock, which dies
with its process, and published by rename.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from registry.codegen.expression import digest
from registry.codegen.toolchain import Compiler, find_compiler
from registry.core import settings
from registry.core.errors import BuildError, NoCompilerError
from registry.core.keys import Place


def usable_compiler(place: Place) -> Compiler:
    if not settings.may_compile():
        raise NoCompilerError("REGISTRY_NO_COMPILE forbids compiling; unset it, or build ahead")
    return find_compiler(place)


def find(name: str, source_digest: str, compiler: Compiler | None) -> Path | None:
    """With no compiler at hand, a library from any compiler will do."""
    folder = settings.cache_dir() / f"{name}-{source_digest}"
    try:
        for path in sorted(folder.glob(f"{compiler.identity if compiler else '*'}-*.so")):
            if path.stem.endswith(digest(path.read_bytes())):
                return path
    except OSError as error:
        settings.log(f"cannot read the cache: {error}")
    return None


def fetch(
    name: str, source_digest: str, place: Place, build: Callable[[Compiler, Path], None]
) -> Path:
    """The cached library, after calling `build(compiler, target)` if there was none."""
    try:
        compiler = usable_compiler(place)
    except NoCompilerError as error:
        if path := find(name, source_digest, None):
            return path
        raise NoCompilerError(f"{name} is neither prebuilt nor cached, and {error}") from None
    if path := find(name, source_digest, compiler):
        return path

    import filelock

    root = settings.cache_dir()
    folder = root / f"{name}-{source_digest}"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            return find(name, source_digest, compiler) or _publish(folder, compiler, build)
    except OSError as error:
        raise BuildError(
            f"cannot write to the cache ({error}); set REGISTRY_CACHE_DIR to a writable folder"
        ) from error


def _publish(folder: Path, compiler: Compiler, build: Callable[[Compiler, Path], None]) -> Path:
    started = time.perf_counter()
    # A killed builder's compiler may still be writing, so each builder has a name of its own.
    for abandoned in folder.glob("*.partial"):
        abandoned.unlink(missing_ok=True)
    handle, name = tempfile.mkstemp(suffix=".partial", dir=folder)
    os.close(handle)
    partial = Path(name)
    try:
        build(compiler, partial)
        if not (content := partial.read_bytes()):
            raise BuildError(f"{compiler.command[0]} wrote nothing; set CC to a C compiler")
        library = partial.replace(folder / f"{compiler.identity}-{digest(content)}.so")
    finally:
        partial.unlink(missing_ok=True)
    settings.log(f"compiled {library} in {time.perf_counter() - started:.2f} s")
    return library
