"""NVRTC, which compiles device code inside this process and needs no GPU, toolkit or header.

It is found and called directly: NVIDIA's Python bindings serve one major version of CUDA, and the
choice between two that are installed must follow the driver.
"""

import ctypes
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from registry.backends.cuda import bundle, gpu
from registry.codegen.compiler import Compiler
from registry.core.errors import BuildError, NoCompilerError
from registry.formula.expression import digest

_MAJORS = (13, 12)
#: Where each version's wheel puts its libraries.
_IN_WHEELS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")


def _folders() -> Iterator[Path]:
    """NVIDIA's wheels come first, and then a toolkit."""
    yield from (Path(each, folder) for each in sys.path for folder in _IN_WHEELS)
    home = os.environ.get("CUDA_HOME")
    for root in [home] if home else [sys.prefix, "/usr/local/cuda", "/usr"]:
        yield from (
            Path(root, each) for each in ("lib64", "lib", f"lib/{os.uname().machine}-linux-gnu")
        )


def find_library() -> Path:
    """The newest NVRTC whose code the driver can run. Raises NoCompilerError, with advice."""
    driver, folders = gpu.driver_version(), list(_folders())
    usable = [major for major in _MAJORS if not driver or major <= driver]
    for major in usable:
        for folder in folders:
            if os.path.isfile(path := folder / f"libnvrtc.so.{major}"):
                return path
    if not usable:
        raise NoCompilerError(f"NVIDIA's driver is for CUDA {driver}; update it to one for CUDA 12")
    package = "nvidia-cuda-nvrtc" + "-cu12" * (usable[0] == 12)
    raise NoCompilerError(
        f"there is no NVRTC{f' for a CUDA {driver} driver' if driver else ''} (the package "
        f'{package}); run `pip install "kernel-registry[cuda{usable[0]}]"`'
    )


@cache
def _library(path: str) -> Any:
    """NVRTC opens its built-ins by name, which finds those beside it only once they are loaded."""
    major = path.rpartition(".")[2]
    try:
        for builtins in Path(path).parent.glob(f"libnvrtc-builtins.so.{major}.*"):
            ctypes.CDLL(os.fspath(builtins))
        library = ctypes.CDLL(path)
    except OSError as error:
        raise BuildError(f"cannot load NVRTC ({error}); install its package again") from error
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    log: str


@dataclass(frozen=True)
class Nvrtc(Compiler):
    """`command` is the library's path, and then the architectures, lowest first, as in sm_80."""

    @property
    def identity(self) -> str:
        file = os.stat(self.command[0])
        return digest(*self.command, f"{file.st_size} {file.st_mtime_ns}")[:8]

    @property
    def version(self) -> str:
        return "NVRTC {}.{}".format(*self._version())

    @property
    def architectures(self) -> list[int]:
        return [int(each.removeprefix("sm_")) for each in self.command[1:]]

    def link(self, objects: Iterable[Path], library: Path) -> None:
        bundle.merge(objects, library)

    def _version(self) -> tuple[int, int]:
        major, minor = ctypes.c_int(), ctypes.c_int()
        _library(self.command[0]).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        return major.value, minor.value

    def supported(self) -> list[int]:
        """The architectures that this version can compile for."""
        library, count = _library(self.command[0]), ctypes.c_int()
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        library.nvrtcGetSupportedArchs(found := (ctypes.c_int * count.value)())
        return list(found)

    def compile(self, source: Path, arch: int, flags: Sequence[str | Path]) -> Compiled:
        """Compile a file for an architecture, or if that is too new, for the last before it."""
        library, program = _library(self.command[0]), ctypes.c_void_p()
        arch = max((each for each in self.supported() if each <= arch), default=arch)
        # With its own cache, it would start the driver, and so deny that to forked children.
        flags = [*flags, f"-arch=sm_{arch}", *["--no-cache"] * (self._version() >= (12, 9))]
        options = (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))

        def read(what: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
            content = ctypes.create_string_buffer(size.value)
            getattr(library, f"nvrtcGet{what}")(program, content)
            return content.raw

        text, name = source.read_bytes(), os.fsencode(source.name)
        status = library.nvrtcCreateProgram(ctypes.byref(program), text, name, 0, None, None)
        try:
            status = status or library.nvrtcCompileProgram(program, len(flags), options)
            log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise BuildError(
                    f"{self.version} failed on {source}, which is kept, for sm_{arch} "
                    f"({library.nvrtcGetErrorString(status).decode()}):\n{log[:4000].rstrip()}"
                )
            return Compiled(read("CUBIN"), read("PTX").rstrip(b"\0"), log)
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def architecture_of(ptx: bytes) -> int:
    """What a compilation was for."""
    found = re.search(rb"^\.target sm_([0-9]+)", ptx, re.MULTILINE)
    assert found
    return int(found[1])
