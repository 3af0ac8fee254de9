"""Finds a kernel's machine code: in the build, else in the cache, else by compiling it."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from registry.codegen import cache as disk_cache
from registry.codegen import fingerprint, toolchain
from registry.codegen.expression import digest
from registry.codegen.manifest import KERNELS_MODULE
from registry.codegen.spec import Spec
from registry.core import settings
from registry.core.errors import BuildError, NoCompilerError
from registry.runtime.native import built, import_extension


class Code(NamedTuple):
    address: int
    library: Path


#: Nothing is unloaded: a bound call holds only an address.
_opened: dict[tuple[str, str], tuple[Code, Any]] = {}


def is_prebuilt(spec: Spec) -> bool:
    manifest = built()
    if not manifest or manifest.generator != fingerprint.of_generator():
        return False
    return bool(manifest.kernels.get(spec.symbol, {}).get("program") == spec.program.digest)


def is_available(spec: Spec) -> bool:
    try:
        return is_prebuilt(spec) or bool(disk_cache.usable_compiler(spec.key.place))
    except NoCompilerError:
        return disk_cache.find(spec.symbol, _source_digest(spec), None) is not None


def load(spec: Spec) -> Code:
    key = spec.symbol, spec.program.digest
    if key not in _opened:
        code, _ = _opened.setdefault(
            key, _from_build(spec) if is_prebuilt(spec) else _from_cache(spec)
        )
        settings.log(f"loaded {spec.symbol} from {code.library}")
    return _opened[key][0]


def _source_digest(spec: Spec) -> str:
    return digest(fingerprint.of_generator(), spec.program.digest)


@cache
def _extension(path: Path) -> Any:
    return import_extension(KERNELS_MODULE, path)


def _from_build(spec: Spec) -> tuple[Code, Any]:
    manifest = built()
    assert manifest is not None
    path = settings.GENERATED / manifest.library_file
    module = _extension(path)
    function = module.lib.kr_entry_at(manifest.kernels[spec.symbol]["index"])
    return Code(int(module.ffi.cast("uintptr_t", function)), path), module


def _from_cache(spec: Spec) -> tuple[Code, Any]:
    import cffi

    def build(compiler: toolchain.Compiler, target: Path) -> None:
        from registry.codegen.render import render

        source = target.with_name(spec.file_name)
        source.write_text(render(spec))
        toolchain.compile_kernel(compiler, spec.key.isa, source, target)

    path = disk_cache.fetch(spec.symbol, _source_digest(spec), spec.key.place, build)
    ffi = cffi.FFI()
    ffi.cdef(f"int {spec.symbol}(const void *, const void *);")
    try:
        library = ffi.dlopen(str(path))
        function = getattr(library, spec.symbol)
    except (OSError, AttributeError) as error:
        raise BuildError(
            f"cannot load {path} ({error}); set REGISTRY_CACHE_DIR to a folder that may hold programs"
        ) from error
    return Code(int(ffi.cast("uintptr_t", function)), path), (ffi, library)
