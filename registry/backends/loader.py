"""Finds a kernel's machine code: in the build, else in the cache, else by compiling it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from registry.backends.interface import backend_for
from registry.backends.native import built, import_extension
from registry.codegen import fingerprint
from registry.codegen.spec import Spec
from registry.core import forks, settings
from registry.core.keys import Layout, Place
from registry.formula.recorder.trace import Adapter, Trace
from registry.store.manifest import KERNELS_MODULE


class Code(NamedTuple):
    address: int
    library: Path
    adapt: Adapter | None = None


class MustCompile(BaseException):
    """Its arguments are the Specs. It is no Exception, so that no planner takes it for a fault."""


_stops = ContextVar("stops before compiling", default=False)
#: By symbol and program, and for a kernel that needs adapting, by origin too.
_loaded: dict[tuple[str, ...], Code] = {}


def _on_demand() -> ModuleType:
    from registry.backends import on_demand  # prebuilt kernels need none of its imports

    return on_demand


def is_prebuilt(spec: Spec) -> bool:
    manifest = built()
    if not manifest or manifest.generator != fingerprint.of_generator():
        return False
    return bool(manifest.kernels.get(spec.symbol, {}).get("program") == spec.program.digest)


def is_available(spec: Spec) -> bool:
    known = (spec.symbol, spec.program.digest) in _loaded
    if known or is_prebuilt(spec):
        return True
    with forks.postponed():
        return bool(_on_demand().can_load(spec))


@forks.postponed()
def can_compile(place: Place) -> bool:
    return bool(_on_demand().can_compile(place))


def address(spec: Spec) -> int:
    return load(spec).address


def load(spec: Spec) -> Code:
    spec = spec.for_layout(Layout.plain)
    if code := _without_compiling(spec):
        return code
    _stop_for([spec])
    with forks.postponed():
        return _kept(spec, Code(*_on_demand().from_cache(spec)))


def load_together(specs: Iterable[Spec]) -> None:
    """Load several kernels. Those that must be compiled are compiled side by side."""
    missing = {each.symbol: each for each in specs if not _without_compiling(each)}
    _stop_for(each.for_layout(Layout.plain) for each in missing.values())
    if len(missing) > 1:
        with forks.postponed():
            from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(load, missing.values()))


@contextmanager
def not_compiling(holds: bool = True) -> Iterator[None]:
    """Inside, this thread raises MustCompile where it would start the compiler."""
    token = _stops.set(holds)
    try:
        yield
    finally:
        _stops.reset(token)


def _stop_for(specs: Iterable[Spec]) -> None:
    if _stops.get():
        with forks.postponed():
            wanted = [k for k in specs if not (_without_compiling(k) or _on_demand().is_cached(k))]
        if wanted:
            raise MustCompile(*wanted)


def trace_for(spec: Spec) -> Trace:
    """How a call feeds a formula's kernel. An older pack's may take other arguments than ours."""
    assert spec.trace is not None
    stored = None if is_prebuilt(spec) else _without_compiling(spec)
    return stored.adapt(spec.trace) if stored and stored.adapt else spec.trace


def _without_compiling(spec: Spec) -> Code | None:
    key = spec.symbol, spec.program.digest
    if code := _loaded.get(key) or _loaded.get((*key, spec.origin)):
        return code
    with forks.postponed():
        if is_prebuilt(spec):
            return _kept(spec, _from_build(spec))
        stored = _on_demand().from_pack(spec)
    return stored and _kept(spec, Code(*stored))


def _kept(spec: Spec, code: Code) -> Code:
    _loaded[spec.symbol, spec.program.digest, *[spec.origin] * bool(code.adapt)] = code
    settings.log(f"loaded {spec.symbol} from {code.library}")
    return code


@cache
def _extension(path: Path) -> Any:
    return import_extension(KERNELS_MODULE, path)


def _from_build(spec: Spec) -> Code:
    manifest = built()
    assert manifest is not None
    if name := manifest.device_files.get(spec.key.place):
        path = settings.GENERATED / name
        return Code(backend_for(spec.key.place).kernel_in(path, spec.symbol), path)
    path = settings.GENERATED / manifest.library_file
    module = _extension(path)
    function = module.lib.kr_entry_at(manifest.kernels[spec.symbol]["index"])
    return Code(int(module.ffi.cast("uintptr_t", function)), path)
