"""Kernels that are not prebuilt: compiled into the disk cache, and opened with cffi."""

from pathlib import Path
from typing import Any

from registry.codegen import cache, fingerprint, toolchain
from registry.codegen.expression import digest
from registry.codegen.spec import Spec
from registry.core.errors import BuildError, NoCompilerError
from registry.core.keys import Place

#: Nothing is unloaded: a bound call holds only an address.
_libraries: list[Any] = []


def _source_digest(spec: Spec) -> str:
    return digest(fingerprint.of_generator(), spec.program.digest)


def can_compile(place: Place) -> bool:
    try:
        return bool(cache.usable_compiler(place))
    except NoCompilerError:
        return False


def can_load(spec: Spec) -> bool:
    return can_compile(spec.key.place) or bool(cache.find(spec.symbol, _source_digest(spec), None))


def load(spec: Spec) -> tuple[int, Path]:
    import cffi

    def build(compiler: toolchain.Compiler, target: Path) -> None:
        from registry.codegen.render import render

        source = target.with_name(spec.file_name)
        source.write_text(render(spec))
        toolchain.compile_kernel(compiler, spec.key.isa, source, target)

    path = cache.fetch(spec.symbol, _source_digest(spec), spec.key.place, build)
    ffi = cffi.FFI()
    ffi.cdef(f"int {spec.symbol}(const void *, const void *);")
    try:
        library = ffi.dlopen(str(path))
        function = getattr(library, spec.symbol)
    except (OSError, AttributeError) as error:
        raise BuildError(
            f"cannot load {path} ({error}); set REGISTRY_CACHE_DIR to a folder that allows exec"
        ) from error
    _libraries.append((ffi, library))
    return int(ffi.cast("uintptr_t", function)), path
