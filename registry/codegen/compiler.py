"""Runs a compiler, and says what went wrong. Each place's Toolchain finds its own."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from registry.codegen import fingerprint
from registry.core import forks
from registry.core.errors import BuildError
from registry.core.settings import NATIVE
from registry.formula.expression import digest

C_FLAGS = ("-std=gnu11", "-pipe", "-fPIC", "-fvisibility=hidden")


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

    def link(self, objects: Iterable[Path], library: Path) -> None:
        self.run("-shared", *objects, "-lm", "-o", library, what=f"linking {library.name}")


@cache
def _version(compiler: Compiler) -> str:
    try:
        return compiler.run("--version", what="--version")
    except BuildError:
        return "unknown version"  # the compile that follows says what is wrong


def copy_renamed(source: Path, names: dict[str, str], target: Path) -> None:
    """Copy an object, with new names for symbols.

    objcopy comes with the assembler and linker that the C compiler needs.
    """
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
    compiler.run(*C_FLAGS, *python, *sources, *flags, "-o", target, what=str(sources[0].parent))


def compile_runtime(compiler: Compiler, target: Path) -> None:
    """Build the native runtime, with each place's part of it."""
    sources = [path for path in fingerprint.runtime_files() if path.suffix == ".c"]
    folders = [f"-I{each}" for each in (NATIVE, fingerprint.INCLUDE, np.get_include())]
    flags = "-O3", "-shared", "-pthread", *folders, "-lm", "-ldl"
    compile_extension(compiler, sources, target, *flags)
