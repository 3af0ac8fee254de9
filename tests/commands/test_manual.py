"""The manual's samples run as they are printed."""

import re
import shlex
import subprocess
import sys

import pytest
from support.processes import ROOT, run

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
#: Their samples need a template beside them.
WITH_FILES = {"templates.md", "migrating.md"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.slow(but=["README.md", "graphs.md", "tensors.md"])
@pytest.mark.parametrize(
    "page", sorted({page for page in PAGES if blocks(page, "python")} - WITH_FILES)
)
def test_the_python_samples(page):
    code = "\n".join(blocks(page, "python"))
    if "import torch" in code:
        pytest.importorskip("torch")
    if page == "cuda.md":
        code = "from support import cuda\ncuda.install()\n" + code
    run(code, PYTHONPATH=ROOT / "tests")


@pytest.mark.slow
def test_the_walk_from_an_empty_folder(prebuilt, tmp_path):
    (tmp_path / "ranges.py").write_text(*blocks("templates.md", "python"))
    (tmp_path / "spread.c.j2").write_text(*blocks("templates.md", "c"))
    for line in blocks("templates.md", "sh")[0].splitlines():
        subprocess.run([sys.executable, "-m", *shlex.split(line)], cwd=tmp_path, check=True)
    code = "from ranges import spread\nprint(spread([[3, 1, 8.0]], scale=2))"
    assert run(code, tmp_path, REGISTRY_NO_COMPILE=1, REGISTRY_CACHE_DIR=tmp_path) == "[14.]\n"


@pytest.mark.slow
def test_coming_from_other_libraries(cuda, tmp_path, monkeypatch):
    (tmp_path / "decay.cu.j2").write_text(*blocks("migrating.md", "cuda"))
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("migrating.md", "python")), {"__name__": "migrating"})


def test_links_lead_to_files():
    for page, text in PAGES.items():
        folder = ROOT if page == "README.md" else ROOT / "docs"
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text):
            assert (folder / target).exists(), (page, target)
