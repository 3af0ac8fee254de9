"""Finding the compilers, their flags, and running them."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from registry.codegen.fingerprint import INCLUDE
from registry.core import forks
from registry.core.errors import BuildError, NoCompilerError
from registry.core.keys import Isa, Place
from registry.core.settings import NATIVE, cuda_archs
from registry.formula.expression import digest

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_ISA_FLAGS = {
    Isa.baseline: (),
    Isa.neon: (),  # every aarch64 has it; this key differs from the baseline in its tuning
    Isa.avx2: _AVX2,
    Isa.avx512: (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"),
}
#: The ISAs that kernels can be compiled for here, best last.
ISAS = {
    "x86_64": (Isa.baseline, Isa.avx2, Isa.avx512),
    "aarch64": (Isa.baseline, Isa.neon),
}.get(os.uname().machine, (Isa.baseline,))

_C = ("-std=gnu11", "-pipe", "-fPIC", "-fvisibility=hidden")
# Without contraction a formula rounds each step as NumPy does; the math library fuses by hand.
_KERNEL = ("-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
_INTERLEAVE = ("-fschedule-insns", "-fsched-pressure")  # GCC's alone; off by default on x86
_CUDA = ("-std=c++17", "-O2", "-fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions")


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    @property
    def identity(self) -> str:
        """Changes when the compiler is replaced, and costs no process to learn."""
        files = [os.stat(path) for path in map(shutil.which, self.command) if path]
        return digest(*self.command, *(f"{each.st_size} {each.st_mtime_ns}" for each in files))[:8]

    @property
    def version(self) -> str:
        return _version(self)

    def run(self, *arguments: str | Path, what: str) -> str:
        command = [*self.command, *map(str, arguments)]
        try:
            with forks.postponed():  # a child forked now would hold the pipes open
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                    errors="replace",
                )
        except OSError as error:
            raise BuildError(f"{command[0]} could not be started: {error}") from error
        with forks.postponed(False), process:
            try:
                output, errors = process.communicate()
            except BaseException:
                process.terminate()  # unlike a kill, this lets it remove its temporary files
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)  # after Ctrl-C, Popen would leave it as a zombie
                raise
        if process.returncode:
            raise BuildError(
                f"{command[0]} failed on {what} (exit status {process.returncode}):\n"
                f"{(errors + output)[:4000].rstrip()}\n"
                "Mend that, or choose another compiler with CC or CUDA_HOME. "
                f"The command was:\n{shlex.join(command)[:2000]}"
            )
        return output + errors


@cache
def _version(compiler: Compiler) -> str:
    try:
        return compiler.run("--version", what="--version")
    except BuildError:
        return "unknown version"  # the compile that follows says what is wrong


def find_compiler(place: Place) -> Compiler:
    return _find_cc() if place == Place.cpu else _find_nvcc()


def _find_cc() -> Compiler:
    chosen = os.environ.get("CC", "").strip()
    if not chosen:
        for path in filter(None, map(shutil.which, ("cc", "gcc", "clang"))):
            return Compiler((path,))
        raise NoCompilerError("there is no C compiler on PATH; install gcc or clang, or set CC")
    name, *options = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    if found := shutil.which(name):
        return Compiler((found, *options))
    raise NoCompilerError(f"CC is {chosen!r}, which is not a program; set CC to a C compiler")


def _find_nvcc() -> Compiler:
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    archs = cuda_archs()  # PTX for the lowest runs on every later GPU
    codes = ",".join([*(f"sm_{arch}" for arch in archs), f"compute_{archs[0]}"])
    for path in filter(None, map(shutil.which, places)):
        return Compiler((path, f"-gencode=arch=compute_{archs[0]},code=[{codes}]"))
    where = f"under CUDA_HOME ({home})" if home else "on PATH"
    raise NoCompilerError(f"there is no nvcc {where}; install the CUDA toolkit and set CUDA_HOME")


def kernel_flags(compiler: Compiler, isa: Isa | None) -> tuple[str, ...]:
    if isa is None:
        return _CUDA
    is_gcc = "Free Software Foundation" in compiler.version
    return (*_C, *_KERNEL, *_ISA_FLAGS[isa], *(_INTERLEAVE if is_gcc else ()))


def compile_kernel(compiler: Compiler, isa: Isa | None, source: Path, target: Path) -> None:
    """Makes an object if `target` ends in .o, and otherwise a library."""
    mode = ("-c",) if target.suffix == ".o" else ("-shared", "-lm")
    flags = kernel_flags(compiler, isa)
    compiler.run(
        *flags, "-I", INCLUDE, source, *mode, "-o", target, what=f"{source}, which is kept"
    )


def copy_renamed(source: Path, names: dict[str, str], target: Path) -> None:
    """objcopy comes with the assembler and linker that the C compiler needs."""
    options = [f"--redefine-sym={old}={new}" for old, new in names.items()]
    Compiler(("objcopy",)).run(*options, source, target, what=str(source))


def compile_extension(
    compiler: Compiler, sources: Sequence[Path], target: Path, *flags: str | Path
) -> None:
    """Compiles C that includes Python.h, for every Python from 3.11 on."""
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise BuildError(f"there is no Python.h in {headers}; install Python's development headers")
    python = ("-I", headers, "-include", NATIVE / "stable_abi.h")
    compiler.run(*_C, *python, *sources, *flags, "-o", target, what=str(sources[0].parent))


def compile_runtime(compiler: Compiler, target: Path) -> None:
    sources = sorted(NATIVE.glob("*.c"))
    flags = ("-O3", "-shared", "-pthread", "-I", INCLUDE, "-I", np.get_include(), "-lm", "-ldl")
    compile_extension(compiler, sources, target, *flags)


def compile_device_library(compiler: Compiler, target: Path) -> None:
    source = NATIVE / "device.cu"
    compiler.run(*_CUDA, "-I", INCLUDE, source, "-shared", "-o", target, what=str(source))
