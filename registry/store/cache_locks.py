"""Says, across threads and processes, which cache entries are in use and which are being built.

Each entry has two bytes of one file, which are locked with POSIX record locks. Those die with their
process and do not pass to a forked child, and one descriptor holds any number of them.
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from registry.core import forks
from registry.formula.expression import digest

_USED, _BUILT = 0, 1
_POLL_SECONDS = 0.01

#: By device and inode. None is ever closed, since that would drop all of the file's locks.
_descriptors: dict[tuple[int, int], int] = {}
#: A process never conflicts with its own record locks, so its threads check here.
_held: set[tuple[int, int]] = set()
_guard = forks.lock()
os.register_at_fork(after_in_child=_held.clear)


def _byte(entry: Path, purpose: int) -> tuple[int, int]:
    """The descriptor and the offset of one of an entry's lock bytes."""
    path = entry.with_name(f".locks-{os.geteuid()}")
    with _guard:
        known = path.lstat() if os.path.lexists(path) else None
        if known is None or (known.st_dev, known.st_ino) not in _descriptors:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            known = os.fstat(descriptor)
            _descriptors[known.st_dev, known.st_ino] = descriptor
    return _descriptors[known.st_dev, known.st_ino], int(digest(entry.name)[:14], 16) * 2 + purpose


def _take(byte: tuple[int, int], mode: int) -> bool:
    try:
        fcntl.lockf(byte[0], mode | fcntl.LOCK_NB, 1, byte[1])
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True


def _pause() -> None:
    """Wait between tries. A blocking lock would report false deadlocks among threads."""
    with forks.postponed(False):
        time.sleep(_POLL_SECONDS)


def use(entry: Path) -> None:
    """Keep others from removing the entry until this process ends."""
    byte = _byte(entry, _USED)
    while True:
        with _guard:
            if _take(byte, fcntl.LOCK_SH):
                _held.add(byte)
                return
        _pause()


@contextmanager
def building(entry: Path) -> Iterator[None]:
    byte, mine = _byte(entry, _BUILT), False
    try:
        while not mine:
            with _guard:
                if mine := byte not in _held and _take(byte, fcntl.LOCK_EX):
                    _held.add(byte)
            if not mine:
                _pause()
        yield
    finally:
        if mine:
            with _guard:
                _held.discard(byte)
                fcntl.lockf(byte[0], fcntl.LOCK_UN, 1, byte[1])


@contextmanager
def if_unused(entry: Path) -> Iterator[bool]:
    """Whether no process uses the entry. If so, none starts to inside the block."""
    byte = _byte(entry, _USED)
    with _guard:
        unused = byte not in _held and _take(byte, fcntl.LOCK_EX)
        try:
            yield unused
        finally:
            if unused:
                fcntl.lockf(byte[0], fcntl.LOCK_UN, 1, byte[1])
