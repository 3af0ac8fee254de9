"""The disk cache of libraries that were compiled on first use.

An entry is a folder named for its source. A library in it is named for its compiler and its own
content, so one that is damaged is only a miss. Libraries are built under an OS lock, which dies
with its process, and published by rename. Nothing is loaded that another user could have written.
"""

import errno
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from registry.codegen.compiler import Compiler
from registry.core import forks, settings
from registry.core.errors import BuildError, NoCompilerError
from registry.formula.expression import digest
from registry.store import cache_locks, cache_space

_SHARED = stat.S_IWGRP | stat.S_IWOTH
_FULL = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)


def usable_compiler(find_compiler: Callable[[], Compiler]) -> Compiler:
    if not settings.may_compile():
        raise NoCompilerError("REGISTRY_NO_COMPILE forbids compiling; unset it, or build ahead")
    return find_compiler()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & _SHARED


def _check_root(root: Path) -> None:
    """Refuse a cache in which another user could rename an entry, and so swap it."""
    status = root.stat()
    own_group = stat.S_IWGRP if status.st_gid == os.getegid() else 0  # as a umask of 002 leaves it
    if status.st_uid not in (os.geteuid(), 0):
        fault = "belongs to another user"
    elif status.st_mode & _SHARED & ~own_group and not status.st_mode & stat.S_ISVTX:
        fault = "can be written by other users"
    else:
        return
    raise BuildError(
        f"the cache {root} {fault}, so its code cannot be trusted; "
        "set REGISTRY_CACHE_DIR to a folder that only you can write to"
    )


def find(name: str, source_digest: str, compiler: Compiler | None) -> Path | None:
    """The cached library, if it is whole and private. With no `compiler`, any one's will do."""
    folder = settings.cache_dir() / f"{name}-{source_digest}"
    try:
        if not folder.is_dir():
            return None
        _check_root(folder.parent)
        with suppress(OSError):  # a read-only cache still serves
            cache_locks.use(folder)
            os.utime(folder, follow_symlinks=False)
        for path in sorted(folder.glob(f"{compiler.identity if compiler else '*'}-*.*")):
            if not (_is_private(folder.lstat()) and _is_private(path.lstat())):
                settings.log(f"passed over {path}, which another user could have written")
            elif path.is_file() and path.stem.endswith(digest(path.read_bytes())):
                return path
    except OSError as error:
        settings.log(f"cannot read the cache: {error}")
    return None


@forks.postponed()
def fetch(
    name: str,
    source_digest: str,
    find_compiler: Callable[[], Compiler],
    build: Callable[[Compiler, Path], None],
    suffix: str = ".so",
) -> Path:
    """The cached library, after calling `build(compiler, target)` if there was none."""
    try:
        compiler = usable_compiler(find_compiler)
    except NoCompilerError as error:
        if path := find(name, source_digest, None):
            return path
        raise NoCompilerError(f"{name} is neither prebuilt nor cached, and {error}") from None
    if path := find(name, source_digest, compiler):
        return path

    with entry(name, source_digest) as folder:
        return find(name, source_digest, compiler) or _publish(folder, compiler, build, suffix)


@contextmanager
def entry(name: str, source_digest: str) -> Iterator[Path]:
    """A private folder, which only this thread writes to inside the block. `name` starts `kr_`."""
    root, limit = settings.cache_dir(), settings.cache_limit()
    folder = root / f"{name}-{source_digest}"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_root(root)
        cache_locks.use(folder)
        with cache_locks.building(folder):
            _make_private(folder)
            try:
                yield folder
            finally:
                cache_space.account_for(folder, limit)
    except (OSError, BuildError) as error:
        if full := next((each for each in _FULL if each in str(error)), None):
            raise BuildError(
                f"cannot compile {name} ({full}); free some space for {root} and for temporary "
                "files, run `registry cache --clear`, or set REGISTRY_CACHE_DIR to another disk"
            ) from error
        if isinstance(error, BuildError):
            raise
        raise BuildError(
            f"cannot write to the cache ({error}); set REGISTRY_CACHE_DIR to a writable folder"
        ) from error


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    if status.st_mode & _SHARED:
        shutil.rmtree(folder)
        folder.mkdir(mode=0o700)
    os.utime(folder)


def _publish(
    folder: Path, compiler: Compiler, build: Callable[[Compiler, Path], None], suffix: str
) -> Path:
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
        partial.chmod(0o755)  # whatever the umask; the folder keeps others out
        library = partial.replace(folder / f"{compiler.identity}-{digest(content)}{suffix}")
    finally:
        partial.unlink(missing_ok=True)
    settings.log(f"compiled {library} in {time.perf_counter() - started:.2f} s")
    return library
