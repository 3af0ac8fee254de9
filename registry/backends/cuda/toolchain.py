"""Compiling for CUDA: nvcc, its flags, and how many elements of a formula a thread takes."""

import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from registry.codegen.compiler import Compiler
from registry.codegen.fingerprint import INCLUDE
from registry.codegen.toolchain import Toolchain
from registry.core.errors import ArgumentError, NoCompilerError
from registry.core.keys import Isa, Key
from registry.formula.expression import Program

if TYPE_CHECKING:
    from registry.codegen.lowering import Body

_FLAGS = ("-std=c++17", "-O2", "-fmad=false")
_FLAGS_FOR_HOST = "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions"


def _architectures() -> list[int]:
    """The compute capabilities to compile for, lowest first: 80 is sm_80."""
    text = os.environ.get("REGISTRY_CUDA_ARCHS", "")
    words = re.sub(r"[,;]", " ", text).split() or ["80", "90"]
    found = [re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])", word) for word in words]
    if not all(found):
        raise ArgumentError(
            f"the CUDA architectures are {text!r}; give them as in 'sm_80 sm_90', '86' or '8.6'"
        )
    return sorted({int(each[1] + each[2]) for each in found if each})


class CudaToolchain(Toolchain):
    suffix, runtime_name = ".cu", "kr_device"

    def find_compiler(self) -> Compiler:
        home = os.environ.get("CUDA_HOME")
        candidates = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
        archs = _architectures()  # PTX for the lowest runs on every later GPU
        codes = ",".join([*(f"sm_{arch}" for arch in archs), f"compute_{archs[0]}"])
        for path in filter(None, map(shutil.which, candidates)):
            return Compiler((path, f"-gencode=arch=compute_{archs[0]},code=[{codes}]"))
        where = f"under CUDA_HOME ({home})" if home else "on PATH"
        raise NoCompilerError(
            f"there is no nvcc {where}; install the CUDA toolkit and set CUDA_HOME"
        )

    def flags(self, compiler: Compiler, isa: Isa | None) -> tuple[str, ...]:
        return *_FLAGS, _FLAGS_FOR_HOST

    def compile_runtime(self, compiler: Compiler, target: Path) -> None:
        source, flags = Path(__file__).with_name("device.cu"), self.flags(compiler, None)
        compiler.run(*flags, "-I", INCLUDE, source, "-shared", "-o", target, what=str(source))

    def tiling(self, program: Program, body: "Body", key: Key) -> dict[str, Any]:
        pack = 16 // max(port.size for port in (*program.inputs, *program.outputs))
        return {"pack": pack, "in_flight": 2 if body.cost * pack * len(body.inputs) <= 512 else 1}

    def half_types(self, own: str) -> dict[str, str]:
        """A half of a fixed dtype keeps the type that its template may spell out."""
        return {"f16" if own == "f16" else "bf16": "char16_t"}


TOOLCHAIN = CudaToolchain()
