"""Kernels that are not prebuilt: from a pack or the disk cache, and opened with cffi."""

from pathlib import Path

from registry.backends.interface import toolchain_for
from registry.backends.libraries import open_library
from registry.codegen import fingerprint
from registry.codegen.compiler import Compiler
from registry.codegen.spec import Spec
from registry.core.errors import BuildError, NoCompilerError
from registry.core.keys import Place
from registry.formula.expression import digest
from registry.formula.trace import Adapter
from registry.store import cache, packs


def _source_digest(spec: Spec) -> str:
    return digest(fingerprint.of_generator(), spec.program.digest)


def can_compile(place: Place) -> bool:
    try:
        return bool(cache.usable_compiler(toolchain_for(place).find_compiler))
    except NoCompilerError:
        return False


def _can_make(spec: Spec) -> bool:
    """Whether today's kernel can be compiled, or has been."""
    return can_compile(spec.key.place) or bool(cache.find(spec.symbol, _source_digest(spec), None))


def can_load(spec: Spec) -> bool:
    return _can_make(spec) or bool(packs.find(spec))


def from_pack(spec: Spec) -> tuple[int, Path, Adapter | None] | None:
    """Load a kernel from a pack. One that has since been corrected is the last resort."""
    match = packs.find(spec)
    if match is None or (match.corrected and _can_make(spec)):
        return None
    if match.corrected:
        packs.warn_once(spec.key.op, match)
    advice = "it may need a newer C library; run `registry build` here"
    return *_opened(*match.entry, advice), match.adapt


def from_cache(spec: Spec) -> tuple[int, Path]:
    """The kernel's address and library. It is compiled now, if need be."""
    tools = toolchain_for(spec.key.place)

    def build(compiler: Compiler, target: Path) -> None:
        tools.compile(compiler, spec, tools.write(spec, target.parent), target)

    try:
        path = cache.fetch(spec.symbol, _source_digest(spec), tools.find_compiler, build)
    except NoCompilerError as error:
        raise NoCompilerError(f"{error}{packs.why_not(spec)}") from None
    return _opened(path, spec.symbol, "set REGISTRY_CACHE_DIR to a folder that allows exec")


def _opened(path: Path, symbol: str, advice: str) -> tuple[int, Path]:
    try:
        ffi, library = open_library(path, f"int {symbol}(const void *, const void *);")
        return int(ffi.cast("uintptr_t", getattr(library, symbol))), path
    except (OSError, AttributeError) as error:
        raise BuildError(f"cannot load {path} ({error}); {advice}") from error
