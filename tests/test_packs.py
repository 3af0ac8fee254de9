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
from support.example import LOOP
from support.processes import ROOT, run

import registry
from registry.codegen.expression import digest
from registry.codegen.rules import RULES
from registry.core.dtypes import numpy_type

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


def without_compiler(code, folder, **env):
    nowhere = folder / "nowhere"
    bare = {"PATH": nowhere, "CC": "", "REGISTRY_CACHE_DIR": nowhere, "PYTHONDONTWRITEBYTECODE": 1}
    output = run(f"x = np.float32([1])\n{code}", folder, **bare, **env)
    assert not nowhere.exists()
    return output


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


def test_a_script_uses_its_pack(prebuilt, tmp_path):
    script = tmp_path / "tool.py"
    script.write_text(
        "import numpy as np, registry\ncube = registry.transform(lambda x: x * x * x)\n"
        "if __name__ == '__main__': print(cube(np.int8([3])))\n"
    )
    assert build(tmp_path, "tool.py", "--dtypes", "int8").returncode == 0
    code = "import runpy\nrunpy.run_path('tool.py', run_name='__main__')"
    assert without_compiler(code, tmp_path) == "[27]\n"


def test_a_pack_holds_cuda_in_a_library_of_its_own(nvcc, project):
    flags = ["--places", "cpu,cuda", "--isas", "baseline", "--cuda-archs", "80", "--no-grad"]
    assert build(project, "three", *flags).returncode == 0
    code = "import three\nprint(registry.lookup(three.scale, 'cuda').library.name[:5])"
    assert without_compiler(code, project) == "cuda-\n"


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
    [wheel] = tmp_path.glob("dist/two-1-py3-none-linux_*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    code = "import two\nprint(two.scale(x, x), two.head(x))"
    assert without_compiler(code, site, REGISTRY_ISA="baseline") == "[2.] [2.]\n"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the stored pack is for x86-64")
def test_a_pack_stored_in_format_1_still_runs(prebuilt, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/pack_format_1", tmp_path / "stored")
    code = """from stored import gated, scaled
x = np.linspace(-2, 2, 90000, dtype="f4").reshape(300, 300)
t = np.tanh(2 * x.astype("f8"))
np.testing.assert_allclose(gated(x, x.T, beta=2), x.T * t, 1e-5)
dx, dy = gated.grad(x, x[0], x, beta=2)
np.testing.assert_allclose(dx, 2 * x * x[0] * (1 - t * t), 1e-5)
np.testing.assert_allclose(dy, (x * t).sum(0), 1e-5)
print((scaled(x, by=4) == 4 * x).all())"""
    assert without_compiler(code, folder, REGISTRY_ISA="baseline") == "True\n"


def test_formulas_keep_the_digests_that_packs_know_them_by():
    """A rule that records something else strands every stored pack that uses it.

    To change one, keep the old rule too, and look packs up by both digests.
    """
    special = pytest.importorskip("scipy.special")
    found = {}
    for name in sorted(RULES):
        ufunc, digests = getattr(np, name, None) or getattr(special, name), []
        op = registry.transform(lambda x, y: ufunc(*(x, y)[: ufunc.nin]), name="pinned")  # noqa: B023
        for dtype in registry.DType:
            try:
                digests.append(
                    op._definition.formula.trace((numpy_type(dtype),) * 2).program.digest
                )
                digests.append(
                    next(op.grad._definition.specs(dtype, "cpu", "baseline")).program.digest
                )
            except registry.RegistryError:
                continue
        found[name] = digest(*digests)[:8]
    stored = json.loads((ROOT / "tests/data/pack_format_1/digests.json").read_text())
    assert {name: found[name] for name in stored} == stored
