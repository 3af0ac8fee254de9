"""The tag of a user's wheel, beside what auditwheel says of the finished file."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from importlib.metadata import entry_points

import pytest
from support.processes import ROOT, run
from support.sanitizers import SANITIZED

from registry import Place
from registry.backends.interface import toolchain_for

PLAIN = sysconfig.get_platform().replace("-", "_")
RUNNING = "cp{0}{1}-cp{0}{1}".format(*sys.version_info)
OURS = """[tool.hatch.build.targets.wheel.hooks.kernel-registry]
modules = ["twice"]
isas = ["baseline"]
grad = false
"""
THEIRS = "[tool.hatch.build.targets.wheel.hooks.custom]\n"
HOOK = """from hatchling.builders.hooks.plugin.interface import BuildHookInterface
class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        build_data["infer_tag"] = True
"""
#: C that needs a later glibc than a kernel does.
RECENT = "int getentropy(void *, unsigned long); int f(void *p) { return getentropy(p, 1); }"


@pytest.fixture
def project(tmp_path):
    if SANITIZED:
        pytest.skip("a sanitized pack needs libraries that no manylinux policy allows")
    pytest.importorskip("hatchling")
    pytest.importorskip("auditwheel")
    if not any(each.value.startswith("registry.") for each in entry_points(group="hatch")):
        pytest.skip("the package is not installed, so Hatchling cannot find its plugin")
    (tmp_path / "twice").mkdir()
    (tmp_path / "twice/__init__.py").write_text(
        "import registry\ntwice = registry.transform(lambda x: 2 * x, name='twice', dtypes=['f4'])"
    )
    (tmp_path / "hatch_build.py").write_text(HOOK)
    return tmp_path


def add_library(path, text, *flags):
    (source := path.with_name("library.c")).write_text(text)
    toolchain_for(Place.cpu).find_compiler().run(
        "-shared", "-fPIC", source, *flags, "-o", path, what=""
    )


def build(project, hooks=OURS):
    """The wheel's tag, auditwheel's platform for it, and what the build printed."""
    (project / "pyproject.toml").write_text(f'[project]\nname = "twice"\nversion = "1"\n{hooks}')
    output = run("from hatchling.build import build_wheel\nprint(build_wheel('dist'))", project)
    [wheel] = project.glob("dist/*")
    tag = wheel.stem.removeprefix("twice-1-")
    assert wheel.name in output
    assert f"Tag: {tag}\n" in zipfile.ZipFile(wheel).read("twice-1.dist-info/WHEEL").decode()
    command = [sys.executable, "-m", "auditwheel", "show", "--json", wheel]
    return tag, json.loads(subprocess.check_output(command))["overall_tag"], output


def test_the_tag_is_auditwheels_and_covers_the_projects_other_binaries(project):
    tag, audited, _ = build(project)
    assert tag == f"py3-none-{audited}" != f"py3-none-{PLAIN}"
    shutil.rmtree(project / "dist")
    add_library(project / f"twice/own{sysconfig.get_config_var('EXT_SUFFIX')}", RECENT)
    tag, narrower, _ = build(project)
    assert tag == f"{RUNNING}-{narrower}"
    assert narrower not in (audited, PLAIN)


@pytest.mark.slow
def test_a_wheel_that_needs_an_outside_library_keeps_the_plain_tag(project):
    add_library(project / "liboutside.so", "int f(void) { return 1; }")
    text = "int f(void); int g(void) { return f(); }"
    add_library(project / "twice/own.so", text, f"-L{project}", "-loutside")
    tag, audited, output = build(project)
    assert (tag, audited) == (f"py3-none-{PLAIN}", PLAIN)
    assert "it needs liboutside.so" in output


@pytest.mark.slow
def test_an_earlier_hook_chooses_the_pythons(project):
    tag, audited, _ = build(project, THEIRS + OURS)
    assert tag == f"{RUNNING}-{audited}"


@pytest.mark.slow
def test_nothing_is_promised_of_a_later_hooks_binaries(project):
    tag, _, output = build(project, OURS + THEIRS)
    assert tag.endswith(f"-{PLAIN}")
    assert "list kernel-registry after it" in output


def test_the_build_requires_all_that_the_package_does():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(settings["build-system"]["requires"]) >= set(settings["project"]["dependencies"])


def test_a_build_on_free_threaded_python_is_refused(tmp_path):
    pytest.importorskip("hatchling")
    code = (
        "import sys, hatchling.build\nsys.abiflags = 't'\n"
        "hatchling.build.build_editable(sys.argv[1])"
    )
    command = [
        sys.executable,
        "-c",
        f"import sysconfig; sysconfig.get_config_vars()\n{code}",
        tmp_path,
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "does not support free-threaded Python" in done.stderr.splitlines()[-1]
