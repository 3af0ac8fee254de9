"""Measures the disk cache, and removes its least recently used entries."""

import os
import re
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from registry.core import settings
from registry.store import cache_locks

#: The cache may be a folder that holds other things too. They are neither counted nor removed.
_OURS = re.compile(r"kr_.+-[0-9a-f]{20}")
#: Measuring reads every entry, so a process adds up to this share of the limit between times.
_SLACK = 1 / 16

_room: dict[tuple[Path, int], float] = {}


class Entry(NamedTuple):
    last_used: int
    folder: Path
    nbytes: int


def _size(folder: str | Path) -> int:
    with os.scandir(folder) as found:
        return sum(
            _size(each.path)
            if each.is_dir(follow_symlinks=False)
            else each.stat(follow_symlinks=False).st_size
            for each in found
        )


def entries(root: Path) -> list[Entry]:
    """This user's cache entries, the least recently used first."""
    found = []
    for name in filter(_OURS.fullmatch, os.listdir(root) if root.is_dir() else ()):
        with suppress(FileNotFoundError):  # another process is removing it, or building in it
            status = (folder := root / name).lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                found.append(Entry(status.st_mtime_ns, folder, _size(folder)))
    return sorted(found)


def remove(entry: Entry) -> bool:
    """Delete an entry, unless a running process uses it. Returns whether it did."""
    with cache_locks.if_unused(entry.folder) as unused, suppress(FileNotFoundError):
        if unused:
            shutil.rmtree(entry.folder)
    return unused


def account_for(folder: Path, limit: int) -> None:
    """Makes room for an entry that has just been written to."""
    key = folder.parent, limit
    try:
        _room[key] = _room.get(key, 0) - _size(folder)
        if _room[key] > 0:
            return
        found = entries(folder.parent)
        total = sum(each.nbytes for each in found)
        for entry in found if total > limit else ():
            if total > limit * (1 - _SLACK) and remove(entry):
                total -= entry.nbytes
                settings.log(f"removed {entry.folder}, to keep the cache under its limit")
        _room[key] = min(limit - total, limit * _SLACK)
    except OSError as error:
        settings.log(f"cannot trim the cache: {error}")
