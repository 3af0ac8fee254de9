"""Kernel packs: built by `registry build`, and used where there is no compiler."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import entry_points

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from support.example import LOOP
from support.processes import run, without_compiler
from support.sanitizers import SANITIZED

import registry
from registry.dispatch.op import definition_of

OPS = """
import numpy as np, registry
FACTOR = {factor}

@registry.transform(name="scale", dtypes=["float32"], variants=[{{"x": "uint8"}}])
def scale(x, y, *, negate=False):
    return (-FACTOR if negate else FACTOR) * y * x

@registry.template(cpu="k.c.j2", inputs={{"x": ["n"]}}, outputs={{"y": [1]}}, dtypes=["float32"])
def head(x):
    return x[:1] * FACTOR
"""


def write_package(folder, name, factor):
    (folder / name / "inner").mkdir(parents=True)
    (folder / name / "__init__.py").write_text(f"from {name}.inner.ops import head, scale\n")
    (folder / name / "inner/__init__.py").touch()
    (folder / name / "inner/ops.py").write_text(OPS.format(factor=factor))
    (folder / name / "inner/k.c.j2").write_text(LOOP % f"args->y[0] = args->x[0] * {factor};")


def build(folder, *words):
    command = [sys.executable, "-m", "registry", "build", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def failure(call, folder):
    code = f"import two\ntry: {call}\nexcept registry.RegistryError as error: print(error)"
    return without_compiler(code, folder)


@pytest.fixture(scope="module")
def built_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs") / "a project"
    for name, factor, flags in ("two", 2, []), ("three", 3, ["--no-grad"]):
        write_package(folder, name, factor)
        assert (done := build(folder, name, *flags)).returncode == 0, done.stderr
    return folder


@pytest.fixture
def project(built_once, prebuilt, tmp_path):
    return shutil.copytree(built_once, tmp_path / "moved", ignore=shutil.ignore_patterns("*.pyc"))


def test_a_pack_serves_each_isa_variant_and_gradient(project, isa):
    code = """import two
print(two.scale(x, 3), two.scale(np.uint8([4]), x, negate=True), two.head(x))
print(*two.scale.grad(x, np.float32([1, 2]), 1.0))
kernel = registry.lookup(two.scale)
print(kernel.key.isa, kernel.library.parent.name, kernel.key in registry.kernels(two.scale))"""
    output = without_compiler(code, project, REGISTRY_ISA=isa)
    assert output == f"[6.] [-8.] [2.]\n[6.] [2. 2.]\n{isa} two True\n"


def test_two_packs_hold_ops_of_one_name(project):
    code = "import two, three\nprint(*(p.scale(x, x) + p.head(x) for p in (two, three, two)))"
    assert without_compiler(code, project) == "[4.] [6.] [4.]\n"


@pytest.mark.parametrize(
    ("file", "call"), [("ops.py", "two.scale(x, x)"), ("k.c.j2", "two.head(x)")]
)
def test_a_stale_pack_is_never_used(project, file, call):
    path = project / "two/inner" / file
    path.write_text(path.read_text().replace("= 2", "= 5").replace("* 2", "* 5"))
    assert "it is stale" in failure(call, project)
    assert run(f"import two\nx = np.float32([1])\nprint({call})", project) == "[5.]\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "has format 99, which needs a later"),
        ({"machine": "riscv64"}, "was built for 'riscv64'"),
        ({"libraries": 3}, "is damaged"),
        ({}, "has a damaged library"),
    ],
)
def test_an_unusable_pack_says_why(project, change, message):
    index = project / "two/__kernels__/two/pack.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    if not change:
        os.truncate(next(index.parent.glob("*.so")), 5000)
    assert message in failure("two.head(x)", project)


@pytest.mark.slow
def test_a_rebuild_replaces_the_pack_and_a_failed_one_leaves_it(project):
    pack, flags = project / "three/__kernels__/three", ["--isas", "baseline", "--no-grad"]
    assert build(project, "./three", *flags).stdout.count("5 kernels") == 1
    assert ": 0 compiled" in build(project, "three", *flags).stdout
    before = {path.name: path.read_bytes() for path in pack.iterdir()}
    assert len(before) == 2
    (project / "three/inner/k.c.j2").write_text("\nint x = y;\n")
    done = build(project, "three", *flags)
    assert (done.returncode, 'k.c.j2", line 2' in done.stderr) == (1, True)
    assert {path.name: path.read_bytes() for path in pack.iterdir()} == before
    assert "declares no op" in build(project, "json").stderr


@pytest.mark.slow
def test_a_script_uses_its_pack(prebuilt, tmp_path):
    script = tmp_path / "tool.py"
    script.write_text(
        "import numpy as np, registry\ncube = registry.transform(lambda x: x * x * x)\n"
        "if __name__ == '__main__': print(cube(np.int8([3])))\n"
    )
    assert build(tmp_path, "tool.py", "--dtypes", "int8").returncode == 0
    code = "import runpy\nrunpy.run_path('tool.py', run_name='__main__')"
    assert without_compiler(code, tmp_path) == "[27]\n"


@pytest.mark.slow
def test_a_pack_holds_cuda_in_a_library_of_its_own(nvrtc, nvcc, project):
    flags = ["--places", "cpu,cuda", "--isas", "baseline", "--cuda-archs", "80", "--no-grad"]
    assert build(project, "three", *flags).returncode == 0
    code = "import three\nprint(registry.lookup(three.scale, 'cuda').library.name[:5])"
    assert without_compiler(code, project) == "cuda-\n"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["", "src"])
def test_a_wheel_gets_its_pack_from_pyproject(prebuilt, tmp_path, source):
    pytest.importorskip("hatchling")
    write_package(tmp_path / source, "two", 2)
    (tmp_path / ".gitignore").write_text("*.so\n__kernels__/\n")
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "two"\nversion = "1"\n'
        "[tool.hatch.build.targets.wheel.hooks.kernel-registry]\n"
        'modules = ["two"]\nisas = ["baseline"]\ngrad = false\n'
    )
    if not any(each.value.startswith("registry.") for each in entry_points(group="hatch")):
        pytest.skip("the package is not installed, so Hatchling cannot find its plugin")
    run("from hatchling.build import build_wheel\nbuild_wheel('dist')", tmp_path)
    [wheel] = tmp_path.glob("dist/two-1-py3-none-*linux_*.whl")
    assert SANITIZED or "-manylinux_" in wheel.name
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    code = "import two\nprint(two.scale(x, x), two.head(x))"
    assert without_compiler(code, site, REGISTRY_ISA="baseline") == "[2.] [2.]\n"


MIXED = """
import numpy as np, registry

@registry.transform(variants=[{"x": "float16"}, {"x": "uint8"}, {"weight": "float64"}])
def mixed(x, weight, eps=0.25, *, low=0.0, gain=2):
    return (np.where(x > 1, low, 0) * x + gain * x * weight / np.sqrt(eps)).astype(weight.dtype)
"""


@pytest.mark.slow
def test_a_pack_serves_ints_for_floats_and_the_listed_mixes(prebuilt, tmp_path):
    (tmp_path / "mix.py").write_text(MIXED.replace(", eps=0.25", "").replace("np.sqrt(eps)", "4"))
    (tmp_path / "eps.py").write_text(MIXED.replace("variants=", "name='eps', dtypes=None) #"))
    for words in ["mix"], ["eps", "--no-grad"]:
        done = build(tmp_path, *words, "--dtypes", "float32", "--isas", "baseline")
        assert done.returncode == 0, done.stderr
    code = """import eps, mix
x = np.float32([[1, 2], [3, 4]])
assert (eps.mixed(x, x, low=3) == eps.mixed.__wrapped__(x, x, low=3)).all()
for dtype, weight in ("f4", x[0]), ("f2", x[0]), ("u1", x[0]), ("f4", x[0].astype("f8")):
    for scalars in {}, {"low": 3}, {"low": 3.0, "gain": 2.0}, {"low": 3, "gain": 2.0}:
        y = mix.mixed(own := x.astype(dtype), weight, **scalars)
        assert (y == mix.mixed.__wrapped__(own, weight, **scalars)).all()
        dweight = mix.mixed.grad(own, weight, np.ones_like(y), **scalars)[1]
        assert (dweight == x.sum(0) / 2).all()"""
    assert without_compiler(code, tmp_path, REGISTRY_ISA="baseline") == ""


def test_a_stripped_library_serves_and_a_changed_one_does_not(project):
    [library] = project.glob("two/__kernels__/two/*.so")
    subprocess.run(["strip", library], check=True)
    assert without_compiler("import two\nprint(two.scale(x, x))", project) == "[2.]\n"
    with library.open("r+b") as file:
        file.seek(ELFFile(file).get_section_by_name(".text")["sh_offset"] + 500)
        file.write(b"damage")
    assert "has a damaged library" in failure("two.head(x)", project)


#: A later release, whose `subtract` records other nodes, and meets the scalars in another order.
ANOTHER_RULE = """import warnings
from registry.formula import revisions
from registry.formula.rules import ufunc_rules
ufunc_rules.RULES["subtract"] = lambda a, b: (-b).then("add", a)
revisions._REVISIONS["subtract"] = {revision}
import later
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(later.op(x, a=5, b=2.0), later.op.grad(x, x, a=5.0, b=2.0))
print(registry.lookup(later.op).library.parent.name[:5], *(each.message for each in caught))"""


@pytest.mark.slow
def test_a_pack_outlives_a_change_to_the_rules(prebuilt, tmp_path):
    formula = "lambda x, *, a=1.0, b=1.0: (a + 1) * x - x * x / b"
    (tmp_path / "later.py").write_text(f"import registry\nop = registry.transform({formula})")
    assert build(tmp_path, "later", "--dtypes", "float32", "--isas", "baseline").returncode == 0
    same, corrected = (ANOTHER_RULE.format(revision=each) for each in (1, 2))
    assert without_compiler(same, tmp_path, REGISTRY_ISA="baseline") == "[5.5] [5.]\nlater\n"
    output = without_compiler(corrected, tmp_path, REGISTRY_ISA="baseline")
    assert output.startswith("[5.5] [5.]\nlater The pack ")
    assert output.count("before a correction to subtract") == 1
    output = run(f"x = np.float32([1])\n{corrected}", tmp_path, REGISTRY_ISA="baseline")
    assert output == "[5.5] [5.]\nkr_la\n"


def test_origins_are_as_packs_store_them():
    table = np.ones(3, "f4")

    def formula(x, y, *, k=1.0):
        t = np.clip(registry.ops.relu(x), None, 1 - k) * table + np.float32(0.1)
        t += y.astype("int8")
        return np.polyval([1, 2], t), divmod(t, np.sqrt(k))[1]

    op = registry.transform(formula)
    specs = [
        next(definition_of(each).specs("float32", "cpu", "baseline")) for each in (op, op.grad)
    ]
    assert [each.origin for each in specs] == ["09548ba5d8c919c807f7", "45a9777cf41250a1e91a"]
