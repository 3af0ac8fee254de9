"""Compiling for CUDA: NVRTC for our own sources, and nvcc for users', which have host code."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from registry.backends.cuda import bundle, gpu, nvrtc
from registry.backends.cuda.grid import MOST_FUNCTIONS
from registry.codegen.compiler import Compiler
from registry.codegen.fingerprint import INCLUDE
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.codegen.toolchain import Toolchain
from registry.core.dtypes import numpy_type
from registry.core.errors import ArgumentError, BuildError, DTypeError, NoCompilerError
from registry.core.keys import Isa, Key
from registry.formula.expression import Program

if TYPE_CHECKING:
    from registry.codegen.lowering import Body

_FLAGS = ("-std=c++17", "-fmad=false")
_FLAGS_FOR_HOST = "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions"
_UNUSED = 177  # the warning of a function that is never called
_OLDEST_ARCHITECTURE, _USUAL_ARCHITECTURES = 75, (80, 90)
_ACCESS_BYTES = 16
_FUNCTION = re.compile(r"__global__ .*?(\w+)\(const __grid_constant__ ")


def _architectures(portable: bool) -> list[int]:
    """The compute capabilities to compile for, lowest first: 80 is sm_80."""
    text = os.environ.get("REGISTRY_CUDA_ARCHS", "")
    if not (words := re.sub(r"[,;]", " ", text).split()):
        here = [each for each in gpu.capabilities() if each >= _OLDEST_ARCHITECTURE]
        return sorted({*here, *_USUAL_ARCHITECTURES * (portable or not here)})
    found = [re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])", word) for word in words]
    if not all(found):
        raise ArgumentError(
            f"the CUDA architectures are {text!r}; give them as in 'sm_80 sm_90', '86' or '8.6'"
        )
    return sorted({int(each[1] + each[2]) for each in found if each})


class _Common(Toolchain):
    suffix = ".cu"

    def tiling(self, program: Program, body: "Body", key: Key) -> dict[str, Any]:
        pack = _ACCESS_BYTES // max(port.size for port in (*program.inputs, *program.outputs))
        return {"pack": pack, "in_flight": 2 if body.cost * pack * len(body.inputs) <= 512 else 1}

    def half_types(self, own: str, alike: set[str]) -> dict[str, str]:
        """A half of a fixed dtype keeps the type that its template may spell out."""
        if len(alike) > 2:
            raise DTypeError("a CUDA template can have only two of float16, bfloat16 and uint16")
        return {"f16" if own == "f16" or "bf16" not in alike else "bf16": "char16_t"}


class NvccToolchain(_Common):
    """Makes a shared library, with NVIDIA's runtime in it, of a kernel that launches itself."""

    def find_compiler(self, portable: bool = False) -> Compiler:
        home = os.environ.get("CUDA_HOME")
        candidates = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
        archs = _architectures(portable)  # PTX for the lowest runs on every later GPU
        codes = ",".join([*(f"sm_{arch}" for arch in archs), f"compute_{archs[0]}"])
        for path in filter(None, map(shutil.which, candidates)):
            return Compiler((path, f"-gencode=arch=compute_{archs[0]},code=[{codes}]"))
        where = f"under CUDA_HOME ({home})" if home else "on PATH"
        raise NoCompilerError(
            f"there is no nvcc {where}, and a CUDA template of your own needs it; install the CUDA "
            "toolkit and set CUDA_HOME"
        )

    def flags(self, compiler: Compiler, isa: Isa | None) -> tuple[str, ...]:
        return *_FLAGS, "-O2", _FLAGS_FOR_HOST


class CudaToolchain(_Common):
    """Makes a bundle of a source that is all device code."""

    library_suffix, has_host_code = bundle.SUFFIX, False

    def for_spec(self, spec: Spec) -> Toolchain:
        return NVCC if isinstance(spec.program, Recipe) and spec.program.files else self

    def find_compiler(self, portable: bool = False) -> Compiler:
        archs = [f"sm_{arch}" for arch in _architectures(portable)]
        return nvrtc.Nvrtc((os.fspath(nvrtc.find_library()), *archs))

    def flags(self, compiler: Compiler, isa: Isa | None) -> tuple[str, ...]:
        return *_FLAGS, "-default-device", "--no-source-include", f"--diag-suppress={_UNUSED}"

    def compile(self, compiler: Compiler, spec: Spec, source: Path, target: Path) -> None:
        assert isinstance(compiler, nvrtc.Nvrtc)
        flags = [*self.flags(compiler, None), f"-I{INCLUDE}"]
        launch, archs = self._launch(spec, source.read_text("utf-8")), compiler.architectures
        with ThreadPoolExecutor(len(archs)) as pool:
            made = list(pool.map(lambda arch: compiler.compile(source, arch, flags), archs))
        images = {f"sm_{nvrtc.architecture_of(each.ptx)}.cubin": each.cubin for each in made}
        images[f"compute_{nvrtc.architecture_of(made[0].ptx)}.ptx"] = made[0].ptx
        bundle.write(target, spec.symbol, launch, images)

    def check_symbols(self, objects: Mapping[Path, Sequence[str]]) -> None:
        """Each kernel is a module of its own, and `compile` has checked its functions' names."""

    def _launch(self, spec: Spec, source: str) -> bundle.Launch:
        names, program = _FUNCTION.findall(source), spec.program
        if not 0 < len(names) <= MOST_FUNCTIONS or not all(
            n.startswith(spec.symbol) for n in names
        ):
            raise BuildError(
                f"{spec.symbol} must have 1 to {MOST_FUNCTIONS} functions, whose names start with "
                f"its own; it has {names}"
            )
        if isinstance(program, Program):
            from registry.codegen.lowering import lower

            tiling = self.tiling(program, lower(program, vectors=False), spec.key)
            sizes = [port.size for port in (*program.inputs, *program.outputs)]
            schedule = "sum" if program.summed else "map"
            return bundle.Launch(names, schedule, sizes, len(program.scalars), **tiling)
        if program.arguments is None:
            size = numpy_type(spec.key.dtype).itemsize
            return bundle.Launch(names, program.template, [size] * 2, pack=_ACCESS_BYTES // size)
        return bundle.Launch(names)


TOOLCHAIN, NVCC = CudaToolchain(), NvccToolchain()
