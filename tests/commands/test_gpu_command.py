""".ci/gpu.py, as far as it goes without a GPU."""

import os
import re
import subprocess
import sys

import pytest
from support.processes import ROOT

SANITIZER = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
"$@" && echo "========= ERROR SUMMARY: 1 error" && exit 1
"""


def command(*options, **env):
    return subprocess.run(
        [sys.executable, ROOT / ".ci/gpu.py", *options],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_a_rehearsal_runs_every_step_and_reports_the_one_that_fails(nvrtc, cxx, tmp_path):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    done = command("--rehearse", "--logs", tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}")
    table = dict(re.split(r"  +", line, maxsplit=1) for line in done.stdout.splitlines())
    assert done.returncode == 1
    assert "not GPU results" in table["GPU"]
    assert all(table[step].startswith("passed") for step in ("build", "tests", "benchmark")), table
    assert re.fullmatch(r"FAILED in \d+ s: ERROR SUMMARY: 1 error", table["memcheck"])
    assert table["launch of add: registry on Tensors"].endswith(" us")
    assert re.match(r"\d+ GB/s, \d+% of copy, ", table["prelu float16"])


def test_with_no_gpu_it_says_so():
    done = command(CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, "NVIDIA's driver" in done.stderr) == (1, True)
