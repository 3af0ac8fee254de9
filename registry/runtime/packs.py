"""Finds kernels in the packs that lie beside the modules where ops were declared."""

import sys
from functools import cache
from pathlib import Path

from registry.codegen import pack
from registry.codegen.spec import Spec
from registry.core import settings
from registry.core.errors import BuildError

#: For each op's name, the folders that may hold its packs. Later declarations come first.
_folders: dict[str, list[Path]] = {}


def watch(op: str, module: str) -> None:
    """A module's ops may be in the pack of any package above it."""
    parts = module.split(".")
    modules = [sys.modules.get(".".join(parts[:end])) for end in range(len(parts), 0, -1)]
    files = filter(None, (getattr(each, "__file__", None) for each in modules))
    found = [Path(file).absolute().parent / pack.FOLDER for file in files]
    for name in (op, f"{op}.grad"):
        _folders[name] = list(dict.fromkeys([*found, *_folders.get(name, ())]))


@cache
def _opened(folder: Path, stamp: int) -> tuple[dict[str, list[pack.Entry]], str]:
    try:
        return pack.read(folder), ""
    except BuildError as error:
        settings.log(f"the pack {folder} {error}")
        return {}, str(error)


def _packs(op: str) -> dict[Path, tuple[dict[str, list[pack.Entry]], str]]:
    indexes = [
        path for each in _folders.get(op, ()) for path in sorted(each.glob(f"*/{pack.INDEX}"))
    ]
    return {path.parent: _opened(path.parent, path.stat().st_mtime_ns) for path in indexes}


def find(spec: Spec) -> pack.Entry | None:
    """A script's op is named `__main__.f`, so a kernel under another symbol will also do."""
    wanted = pack.identity(spec)
    found = [
        each for entries, _ in _packs(spec.key.op).values() for each in entries.get(wanted, ())
    ]
    return min(found, key=lambda each: each.symbol != spec.symbol, default=None)


def why_not(spec: Spec) -> str:
    """For the message of a kernel that could be neither found nor compiled."""
    lacks = (
        "lacks this kernel: it is stale, or these dtypes or options are not among the op's "
        "variants; run `registry build` again"
    )
    return "".join(
        f". The pack {folder} {problem or lacks}"
        for folder, (_, problem) in _packs(spec.key.op).items()
    )
