"""Kernels that are not prebuilt: from a pack or the disk cache."""

import zipfile
from pathlib import Path

from registry.backends.interface import backend_for, toolchain_for
from registry.codegen import fingerprint
from registry.codegen.compiler import Compiler
from registry.codegen.spec import Spec
from registry.codegen.toolchain import Toolchain
from registry.core.errors import BuildError, NoCompilerError
from registry.core.keys import Place
from registry.formula.expression import digest
from registry.formula.recorder.trace import Adapter
from registry.store import cache, packs


def _source_digest(spec: Spec) -> str:
    return digest(fingerprint.of_generator(), spec.program.digest)


def _has_compiler(tools: Toolchain) -> bool:
    try:
        return bool(cache.usable_compiler(tools.find_compiler))
    except NoCompilerError:
        return False


def can_compile(place: Place) -> bool:
    return _has_compiler(toolchain_for(place))


def is_cached(spec: Spec) -> bool:
    return bool(cache.find(spec.symbol, _source_digest(spec), None))


def _can_make(spec: Spec) -> bool:
    """Whether today's kernel can be compiled, or has been."""
    tools = toolchain_for(spec.key.place).for_spec(spec)
    return _has_compiler(tools) or is_cached(spec)


def can_load(spec: Spec) -> bool:
    return _can_make(spec) or bool(packs.find(spec))


def from_pack(spec: Spec) -> tuple[int, Path, Adapter | None] | None:
    """Load a kernel from a pack. One that has since been corrected is the last resort."""
    match = packs.find(spec)
    if match is None or (match.corrected and _can_make(spec)):
        return None
    if match.corrected:
        packs.warn_once(spec.key.op, match.entry.library.parent, match.corrected)
    advice = "it may need a newer C library; run `registry build` here"
    return *_opened(spec.key.place, *match.entry, advice), match.adapt


def from_cache(spec: Spec) -> tuple[int, Path]:
    """The kernel's address and library. It is compiled now, if need be."""
    tools = toolchain_for(spec.key.place).for_spec(spec)

    def build(compiler: Compiler, target: Path) -> None:
        tools.compile(compiler, spec, tools.write(spec, target.parent), target)

    try:
        path = cache.fetch(
            spec.symbol, _source_digest(spec), tools.find_compiler, build, tools.library_suffix
        )
    except NoCompilerError as error:
        raise NoCompilerError(f"{error}{packs.why_not(spec)}") from None
    return _opened(
        spec.key.place, path, spec.symbol, "set REGISTRY_CACHE_DIR to a folder that allows exec"
    )


def _opened(place: Place, path: Path, symbol: str, advice: str) -> tuple[int, Path]:
    try:
        return backend_for(place).kernel_in(path, symbol), path
    except (OSError, AttributeError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise BuildError(f"cannot load {path} ({error}); {advice}") from error
