"""Kernels that are not prebuilt: from a pack or the disk cache, and opened with cffi."""

from pathlib import Path

from registry.codegen import cache, fingerprint, toolchain
from registry.codegen.expression import digest
from registry.codegen.spec import Spec
from registry.core.errors import BuildError, NoCompilerError
from registry.core.keys import Place
from registry.runtime import packs
from registry.runtime.libraries import open_library


def _source_digest(spec: Spec) -> str:
    return digest(fingerprint.of_generator(), spec.program.digest)


def can_compile(place: Place) -> bool:
    try:
        return bool(cache.usable_compiler(place))
    except NoCompilerError:
        return False


def can_load(spec: Spec) -> bool:
    if can_compile(spec.key.place) or packs.find(spec):
        return True
    return bool(cache.find(spec.symbol, _source_digest(spec), None))


def load(spec: Spec) -> tuple[int, Path]:
    if entry := packs.find(spec):
        return _opened(*entry, "it may need a newer C library; run `registry build` here")

    def build(compiler: toolchain.Compiler, target: Path) -> None:
        from registry.codegen.render import compile_rendered, render

        source = target.with_name(spec.file_name)
        source.write_text(render(spec), "utf-8")
        compile_rendered(compiler, spec, source, target)

    try:
        path = cache.fetch(spec.symbol, _source_digest(spec), spec.key.place, build)
    except NoCompilerError as error:
        raise NoCompilerError(f"{error}{packs.why_not(spec)}") from None
    return _opened(path, spec.symbol, "set REGISTRY_CACHE_DIR to a folder that allows exec")


def _opened(path: Path, symbol: str, advice: str) -> tuple[int, Path]:
    try:
        ffi, library = open_library(path, f"int {symbol}(const void *, const void *);")
        function = getattr(library, symbol)
    except (OSError, AttributeError) as error:
        raise BuildError(f"cannot load {path} ({error}); {advice}") from error
    return int(ffi.cast("uintptr_t", function)), path
