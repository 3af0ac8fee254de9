import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.processes import ROOT, run

from registry import DType, Isa, Place, RegistryError
from registry._commands.build import default_places, main, select
from registry.backends import aot
from registry.backends.interface import toolchain_for
from registry.codegen.compiler import compile_extension

SMALL = ["--ops", "exp,add", "--dtypes", "float32", "int8", "--isas", "baseline", "--places", "cpu"]


@pytest.fixture(scope="module")
def built_once(tmp_path_factory):
    copy = tmp_path_factory.mktemp("build") / "a checkout"
    for name in ("registry", "templates"):
        shutil.copytree(ROOT / name, copy / name)
    shutil.copy(ROOT / "build.py", copy)
    assert "3 kernels" in build(copy, *SMALL).stdout
    return copy


@pytest.fixture
def checkout(built_once, tmp_path):
    return shutil.copytree(built_once, tmp_path / "a checkout")


def build(folder, *flags):
    command = [sys.executable, "build.py", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def append(path, text):
    path.write_text(path.read_text() + text)


def test_flags_choose_the_sources_and_the_manifest_lists_them(checkout):
    symbols = {
        f"kr_{part}_plain_baseline" for part in ("exp__cpu_f32", "add__cpu_f32", "add__cpu_i8")
    }
    manifest = json.loads((checkout / "generated/manifest.json").read_text())
    assert {path.stem for path in checkout.glob("generated/cpu/*.c")} == symbols
    assert manifest["kernels"].keys() == symbols
    code = """
        kernel = registry.lookup("add", dtype="int8", isa="baseline")
        print(kernel.library.name, kernel(np.int8([127]), 1), len(registry.kernels("add")))
    """
    output = run(code, checkout, REGISTRY_NO_COMPILE=1, REGISTRY_CACHE_DIR=checkout / "empty")
    assert output == f"{manifest['library_file']} [-128] 8\n"


def test_only_what_changed_is_rebuilt(checkout):
    assert ": 0 compiled" in build(checkout, *SMALL).stdout
    append(checkout / "templates/cuda/map.cu.j2", "\n")
    assert ": 0 compiled" in build(checkout, *SMALL).stdout
    append(checkout / "templates/include/kr/integer.h", "\n")
    assert ": 1 compiled" in build(checkout, *SMALL).stdout
    assert "4 kernels" in (wider := build(checkout, *SMALL, "--ops", "sqrt").stdout)
    assert ": 1 compiled" in wider


def test_a_new_formula_op_is_one_file(checkout):
    (checkout / "registry/ops/_extra.py").write_text(
        "from registry.core.dtypes import FLOATS\n"
        "from registry.dispatch.declare import formula_op\n"
        "@formula_op(FLOATS)\ndef cube(x):\n    'x ** 3.'\n    return x * x * x\n"
    )
    assert "4 kernels" in build(checkout, *SMALL, "--ops", "cube").stdout
    code = "print(ops.cube(np.float32([2])))"
    assert run(code, checkout, REGISTRY_NO_COMPILE=1, REGISTRY_ISA="baseline") == "[8.]\n"


@pytest.mark.parametrize("linkage", ["", "__attribute__((weak))"])
def test_a_planted_clash_is_refused(checkout, linkage):
    """A linker takes any one of several weak bodies without a word."""
    manifest = (checkout / "generated/manifest.json").read_text()
    append(
        checkout / "templates/cpu/transform.c.j2",
        f"{linkage} int transform(void) {{ return 1; }}\n",
    )
    for _ in ("fresh", "again"):
        done = build(checkout, *SMALL)
        assert done.returncode == 1
        assert "symbol clash" in done.stderr
        assert "transform is defined by kr_exp__cpu_f32_plain_baseline, kr_add" in done.stderr
    assert (checkout / "generated/manifest.json").read_text() == manifest


def test_two_kernels_for_one_key_are_refused(tmp_path):
    specs = select(["exp"], dtypes=[DType.float32], isas=[Isa.baseline])
    with pytest.raises(RegistryError, match="two kernels are both kr_exp__cpu_f32_plain_baseline"):
        aot.build(specs * 2, tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--ops", "nope"], "no op 'nope'"), (["--ops", "exp", "--dtypes", "bool"], "none of those")],
)
def test_a_wrong_choice_is_one_line(checkout, flags, message):
    done = build(checkout, *flags)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr


def test_a_missing_nvrtc_matters_only_when_cuda_is_asked_for(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("registry.backends.cuda.nvrtc._folders", list)
    monkeypatch.setattr("registry.backends.cuda.gpu.gpu_names", lambda: ["a GPU"])
    assert default_places() == [Place.cpu]
    assert main([*SMALL, "--places", "cuda", "--output", str(tmp_path)]) == 1
    assert "no NVRTC" in capsys.readouterr().err


def test_cuda_is_the_default_with_a_gpu_and_nvrtc(nvrtc, monkeypatch):
    monkeypatch.setattr("registry.backends.cuda.gpu.gpu_names", lambda: ["a GPU"])
    assert default_places() == [Place.cpu, Place.cuda]


def test_the_extensions_use_none_of_the_headers_own_reference_counting(tmp_path, monkeypatch):
    """3.12's drop counts that 3.11 needs. Here each such macro is an error."""
    real = Path(sysconfig.get_path("include"), "Python.h")
    pattern = r"#\s*define (Py_(?:X?INCREF|X?DECREF|X?NewRef|RETURN_(?!RICH|INF|NAN)\w+))\b"
    macros = {*re.findall(pattern, "".join(map(Path.read_text, real.parent.glob("*.h"))))}
    assert {"Py_INCREF", "Py_RETURN_NONE"} <= macros
    lines = [f'#undef {each}\n#define {each} _Pragma("GCC error \\"{each}\\"")' for each in macros]
    (tmp_path / "Python.h").write_text("\n".join([f'#include "{real}"', *lines, ""]))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    (tmp_path / "all.c").write_text("".join(f"{each}(0);\n" for each in macros))
    compiler = toolchain_for(Place.cpu).find_compiler()
    compile_extension(compiler, [tmp_path / "all.c"], tmp_path / "all.i", "-E")
    expanded = (tmp_path / "all.i").read_text().splitlines()[-len(macros) :]
    assert all(re.search("Py_(IncRef|DecRef|X?NewRef)", line) for line in expanded)
