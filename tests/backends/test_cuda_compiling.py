"""What NVIDIA's real compilers make of the CUDA sources. None of it is run."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from functools import cache

import numpy as np
import pytest
from support import accuracy
from support.arrays import sample
from support.cuda import header_folder
from support.errors import refused
from support.processes import run

import registry
from registry import DType, Isa, Place, RegistryError, ops
from registry._commands.build import select
from registry.backends import aot, cuda
from registry.backends.cuda import bundle, gpu
from registry.backends.cuda.nvrtc import find_library
from registry.backends.interface import toolchain_for
from registry.codegen import fingerprint
from registry.codegen.compiler import Compiler
from registry.codegen.symbols import defined_symbols
from registry.formula.expression import Program
from registry.store.manifest import Manifest

TOOLS = toolchain_for(Place.cuda)
PARTS = 6


def images(kernel):
    with zipfile.ZipFile(kernel.library) as archive:
        return {name.rpartition("/")[2]: archive.read(name) for name in archive.namelist()}


@cache
def distinct_kernels():
    """Some ops' kernels differ from another's only in their names."""
    every = select(places=[Place.cuda])
    return list({(spec.program, spec.key.dtype): spec for spec in every}.values())


def check_compiled(spec, made):
    assert "warning" not in made.log
    spills = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", made.log)
    assert set(spills) == {("0", "0")}, spec.symbol
    if isinstance(spec.program, Program) and not spec.program.summed:
        flat = made.ptx.decode().partition(f".entry {spec.symbol}_flat")[2]
        widest = max(port.size for port in (*spec.program.inputs, *spec.program.outputs))
        for access, ports in ("ld", spec.program.inputs), ("st", spec.program.outputs):
            if any(port.size == widest for port in ports):
                pattern = rf"{access}\.global(\.\w+)*\.(v4\.[usfb]32|v2\.[usfb]64|b128)"
                assert re.search(pattern, flat), f"{spec.symbol} has no 128-bit {access}"


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_no_kernel_spills_and_flat_ones_move_128_bits_at_once(part, nvrtc, tmp_path):
    """A formula is one template, so each is compiled for only one architecture, in turn."""
    flags = [*TOOLS.flags(nvrtc, None), f"-I{fingerprint.INCLUDE}", "--ptxas-options=-v"]
    for k, spec in enumerate(distinct_kernels()[part::PARTS]):
        source = TOOLS.write(spec, tmp_path)
        for arch in [(75, 80, 90)[k % 3]] if isinstance(spec.program, Program) else (80, 90):
            check_compiled(spec, nvrtc.compile(source, arch, flags))


@pytest.mark.slow
def test_a_build_keeps_each_place_in_a_file_of_its_own(nvrtc, tmp_path):
    specs = select(["add"], list(Place), [DType.float32], [Isa.baseline])
    aot.build(specs, tmp_path)
    manifest, host = Manifest.read(tmp_path), [s.symbol for s in specs if s.key.place == "cpu"]
    defined = defined_symbols(tmp_path / manifest.library_file)
    assert defined >= set(host)
    assert not [name for name in defined if "cuda" in name.lower()]
    with zipfile.ZipFile(tmp_path / manifest.device_files["cuda"]) as archive:
        folders = {name.partition("/")[0] for name in archive.namelist()}
    assert folders == {spec.symbol for spec in specs} - set(host)


def test_the_architectures_can_be_chosen(nvrtc, monkeypatch):
    monkeypatch.setenv("REGISTRY_CUDA_ARCHS", "8.9, sm_75")
    kernel = registry.lookup(registry.transform(lambda x: x * 86.5), place="cuda")
    assert set(images(kernel)) == {"launch.json", "sm_75.cubin", "sm_89.cubin", "compute_75.ptx"}
    monkeypatch.setenv("REGISTRY_CUDA_ARCHS", "hopper")
    with pytest.raises(ValueError, match="'hopper'; give them as in"):
        registry.lookup(registry.transform(lambda x: x * 87.5), place="cuda")


def test_first_use_compiles_for_the_gpus_here_and_a_build_for_others_too(nvrtc, monkeypatch):
    monkeypatch.delenv("REGISTRY_CUDA_ARCHS", raising=False)
    for here, alone, built in ([], [80, 90], [80, 90]), ([86, 61, 86], [86], [80, 86, 90]):
        monkeypatch.setattr(gpu, "capabilities", here.copy)
        assert TOOLS.find_compiler().architectures == alone
        assert TOOLS.find_compiler(portable=True).architectures == built


def test_a_gpu_newer_than_nvrtc_gets_ptx(nvrtc, monkeypatch):
    monkeypatch.setenv("REGISTRY_CUDA_ARCHS", "990")
    kernel = registry.lookup(registry.transform(lambda x: x * 88.5), place="cuda")
    assert f"compute_{max(nvrtc.supported())}.ptx" in images(kernel)


@pytest.mark.parametrize(
    ("capability", "image"),
    [(80, "sm_80"), (89, "sm_86"), (90, "sm_90"), (100, "compute_80"), (120, "compute_80")],
)
def test_a_gpu_gets_a_cubin_of_its_own_generation_or_else_ptx(capability, image):
    names = ["k/sm_80.cubin", "k/sm_86.cubin", "k/sm_90.cubin", "k/compute_80.ptx", "j/sm_89.cubin"]
    assert bundle._image_for(capability, names, "k").startswith(f"k/{image}.")
    refused(RuntimeError, "this GPU is sm_75; add it to", bundle._image_for, 75, names, "k")


@pytest.mark.slow
def test_every_function_compiles_on_first_use(nvrtc):
    def formula(x, y, *, k=2.0):
        whole = x.astype("i8") // 3 ** y.astype("u1") << 2
        every = sum(each(*(x, y)[: each.nin]) for each in accuracy.FUNCTIONS.values())
        return every * k + whole, ops.gelu(x.astype("f8")).astype("f2"), x > y

    kernel = registry.lookup(registry.transform(formula), place="cuda", dtype="bfloat16")
    assert (kernel.key.place, kernel.key.isa) == ("cuda", None)
    assert "__global__" in kernel.source
    assert "KR_EXPORT" not in kernel.source
    x = sample(4, "bfloat16")
    with pytest.raises(ValueError, match="cuda kernel, but the arrays are on the CPU"):
        kernel(x, x)


@pytest.mark.slow
def test_a_job_larger_than_4_kb_compiles(nvrtc):
    names = ", ".join(f"x{k}" for k in range(16))
    many = registry.transform(eval(f"lambda {names}: sum([{names}])"), name="many")
    assert "sm_90.cubin" in images(registry.lookup(many, place="cuda"))


def test_halves_compile_with_no_toolkit_and_never_read_foreign_headers(nvrtc, prebuilt, tmp_path):
    (tmp_path / "include").mkdir()
    for name in ("cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "cuda.h"):
        (tmp_path / "include" / name).write_text("#error a foreign header")
    code = """
    op = registry.transform(lambda x, y: np.tanh(x) * y + 0.125)
    for dtype in "float16", "bfloat16":
        print(registry.lookup(op, "cuda", dtype).library.stat().st_size < 100_000)
    """
    bare = dict.fromkeys(("PATH", "CUDA_PATH"), tmp_path) | {"CPATH": tmp_path / "include"}
    assert run(code, CC="", **bare) == "True\nTrue\n"


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Makes it seem that only these versions of NVRTC are installed."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def install(*majors):
        for major in majors:
            folder = tmp_path / "nvidia" / {12: "cuda_nvrtc", 13: "cu13"}[major] / "lib"
            folder.mkdir(parents=True)
            (folder / f"libnvrtc.so.{major}").touch()

    return install


@pytest.mark.parametrize(("driver", "chosen"), [(None, 13), (12, 12), (13, 13), (14, 13)])
def test_of_two_cudas_the_one_that_the_driver_can_run_is_used(
    driver, chosen, installed, monkeypatch
):
    installed(12, 13)
    monkeypatch.setattr(gpu, "driver_version", lambda: driver)
    assert find_library().name == f"libnvrtc.so.{chosen}"


def test_an_nvrtc_that_is_too_new_or_missing_is_named_with_its_package(installed, monkeypatch):
    monkeypatch.setattr(gpu, "driver_version", lambda: None)
    refused(RegistryError, r"nvidia-cuda-nvrtc\).*\[cuda13\]", find_library)
    installed(13)
    monkeypatch.setattr(gpu, "driver_version", lambda: 12)
    refused(RegistryError, r"CUDA 12 driver.*nvidia-cuda-nvrtc-cu12.*\[cuda12\]", find_library)


def test_with_no_nvrtc_only_the_cpu_has_kernels(monkeypatch):
    monkeypatch.setattr("registry.backends.cuda.nvrtc._folders", list)
    op = registry.transform(lambda x: x * 31.5)
    assert {key.place for key in registry.kernels(op)} == {"cpu"}
    refused(RegistryError, "no NVRTC.*pip install", registry.lookup, op, place="cuda")
    assert op(np.float32(2)) == 63


def test_our_declarations_of_the_driver_agree_with_nvidias(cxx, tmp_path):
    if not header_folder():
        pytest.skip("cuda.h is not installed")
    (source := tmp_path / "agree.cpp").write_text(
        """
        #define __CUDA_API_VERSION_INTERNAL
        #include <cuda.h>
        #include "driver.h"
        #define FUNCTION(name, ...) CUresult (*same_##name)(__VA_ARGS__) = name;
        #define CONSTANT(name, value) static_assert(name == value, #name);
        KR_DRIVER_FUNCTIONS(FUNCTION) KR_DRIVER_CONSTANTS(CONSTANT)
        """
    )
    ours = os.path.join(os.path.dirname(cuda.__file__), "native")
    Compiler((cxx,)).run("-fsyntax-only", "-I", ours, "-I", header_folder(), source, what="it")


def test_the_runtime_links_to_nothing_of_nvidias(prebuilt):
    if not shutil.which("ldd"):
        pytest.skip("ldd is not installed")
    path = registry.core.settings.GENERATED / prebuilt.runtime_file
    assert "libcu" not in subprocess.check_output(["ldd", path], text=True)
