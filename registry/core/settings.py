"""The environment variables, and where the package keeps its files."""

import os
import re
import sys
from pathlib import Path

from registry.core import cgroups
from registry.core.errors import ArgumentError
from registry.core.keys import Isa

PACKAGE = Path(__file__).resolve().parent.parent
#: A wheel carries these folders inside the package; a checkout has them beside it.
_HOME = PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parent
TEMPLATES = _HOME / "templates"
#: The sources of the native runtime.
NATIVE = PACKAGE / "native"
GENERATED = _HOME / "generated"


def _switch(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def may_compile() -> bool:
    return not _switch("REGISTRY_NO_COMPILE")


def may_use_winograd() -> bool:
    return not _switch("REGISTRY_NO_WINOGRAD")


def is_verbose() -> bool:
    return _switch("REGISTRY_VERBOSE")


def log(message: str) -> None:
    if is_verbose():
        print(f"registry: {message}", file=sys.stderr)


def isa_cap() -> Isa | None:
    name = os.environ.get("REGISTRY_ISA", "").strip().lower()
    if name and name not in list(Isa):
        raise ArgumentError(f"REGISTRY_ISA is {name!r}; set it to one of {', '.join(Isa)}")
    return Isa(name) if name else None


def default_threads(cores: int) -> int:
    """The size of the pool, for a process that may run on this many cores."""
    own = os.environ.get("REGISTRY_NUM_THREADS", "").strip()
    if own:
        if not own.isdecimal() or int(own) < 1:
            raise ArgumentError(f"REGISTRY_NUM_THREADS is {own!r}; set it to 1 or more")
        return int(own)
    cores = min([cores, *cgroups.cpu_quotas()])
    shared = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cores, int(shared) or cores) if shared.isdecimal() else cores


def cache_dir() -> Path:
    chosen = os.environ.get("REGISTRY_CACHE_DIR")
    if chosen:
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("kernel-registry")


def cache_limit() -> int:
    """In bytes."""
    text = os.environ.get("REGISTRY_CACHE_MB", "").strip() or "500"
    if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text):
        raise ArgumentError(f"REGISTRY_CACHE_MB is {text!r}; set it to a number of megabytes")
    return round(float(text) * 1e6)
