"""The limits on CPU time that Linux's control groups put on this process, as in a container."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

#: A hierarchy is named for its controller in version 1, and has no name in version 2.
_QUOTA_FILES = {"cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "": ("cpu.max",)}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _mounts(root: Path, hierarchy: str) -> dict[str, str]:
    """Each folder where the hierarchy may be mounted, and the group that it shows there."""
    mounts = {os.path.normpath(f"/sys/fs/cgroup/{hierarchy}"): "/"}
    kind = rf"cgroup \S+ (?:\S+,)?{hierarchy}\b" if hierarchy else "cgroup2 "
    table = _read(root / "proc/self/mountinfo")
    for group, folder in re.findall(rf"(?m)^\d+ \d+ \S+ (\S+) (\S+) .* - {kind}", table):
        mounts[_unescaped(folder)] = _unescaped(group)
    return mounts


def _folders(root: Path, hierarchy: str, group: PurePath) -> Iterator[Path]:
    """The group's folder and its ancestors', whose limits hold for it too."""
    for folder, top in _mounts(root, hierarchy).items():
        if group.is_relative_to(top) and ".." not in (inside := group.relative_to(top)).parts:
            yield from (root / folder.lstrip("/") / each for each in (inside, *inside.parents))


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """Each quota that applies, in cores, rounded up. `root` is the folder that holds /proc."""
    for controllers, group in re.findall(r"(?m)^\d+:(.*?):(.*)", _read(root / "proc/self/cgroup")):
        for hierarchy in _QUOTA_FILES.keys() & controllers.split(","):
            for folder in _folders(root, hierarchy, PurePath(group)):
                text = " ".join(_read(folder / name) for name in _QUOTA_FILES[hierarchy])
                if found := re.fullmatch(r"([1-9][0-9]*)\s+([1-9][0-9]*)\s*", text):
                    yield -(-int(found[1]) // int(found[2]))
