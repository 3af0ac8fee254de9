"""The `registry` command, the main job, the type stub and the manual's examples."""

import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support.processes import ROOT

import registry
from registry import ops
from registry._commands import describe
from registry._commands.cli import main


def test_list(capsys):
    registry.transform(lambda x: x[x > 0], name="listed.broken")
    assert main(["list"]) == 0
    output = capsys.readouterr().out
    assert re.search(
        r"^prelu\(x, alpha, mode, axis\) +float32 float64 float16 bfloat16$", output, re.M
    )
    assert re.search(r"^listed\.broken\(x\) +cannot be traced", output, re.M)
    assert all(f"{name}(" in output for name in ops.__all__)


@pytest.mark.parametrize(
    ("flags", "symbol", "text"),
    [
        (["--isa", "avx512"], "kr_gelu__cpu_f32_plain_avx512", "kr_ndtr_f32"),
        (["--place", "cuda", "--dtype", "float16"], "kr_gelu__cuda_f16_plain", "__global__"),
    ],
)
def test_show(flags, symbol, text, capsys):
    assert main(["show", "gelu", *flags]) == 0
    output = capsys.readouterr().out
    assert output.startswith(f"// symbol: {symbol}\n")
    assert text in output


def test_show_a_users_op(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import registry\n@registry.transform\ndef twice(x): return x + x"
    )
    command = [sys.executable, "-m", "registry", "show", "twice", "--module", "mine"]
    assert "t0 + t0" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_show_a_miss(capsys):
    assert main(["show", "exp", "--dtype", "bool"]) == 1
    assert "error: exp has no kernel for dtype bool" in capsys.readouterr().err


def test_info(capsys, monkeypatch):
    assert main(["info"]) == 0
    monkeypatch.setenv("CC", "no-such-cc")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert all(re.search(f"^{row} ", output, re.M) for row in ("ISA", "nvcc", "GPU", "cache"))
    assert "none: CC is 'no-such-cc'" in output


def photo(*arguments):
    command = [sys.executable, ROOT / "examples/photo.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("mode", [None, "RGBA", "L"])
def test_the_main_job(mode, tmp_path):
    path = tmp_path / "my photo.png"
    pixels = np.random.default_rng(0).integers(0, 256, (31, 17, 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(path)
    output = photo(*([path] if mode else [])).stdout
    assert ("(31, 17, 3)" if mode else "(512, 512, 3)") in output
    assert len(re.findall(r"symbol +kr_\w+__cpu_f32", output)) == 3
    assert max(map(float, re.findall(r"max error +(\S+)", output))) < 1e-6


def test_the_main_job_on_a_file_that_is_no_image():
    done = photo(__file__)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "cannot read" in done.stderr


def test_the_stub_and_the_op_table_are_current():
    for path, text in describe.expected_files().items():
        assert path.read_text() == text, "run `python build.py`"


TYPED = """
import numpy as np, registry
from registry import ops

@registry.transform
def scale(x: object, *, by: float = 1.0) -> object:
    return x

x = np.ones(3)
dx, dalpha = ops.prelu_grad(x, 0.5, ops.clip(x, max=1), mode="channel")
scale(x, by=2.0), scale(x, out=x)
name: str = registry.lookup("add", dtype=np.float32).bind(x, x).symbol
ops.prelu(x, x, mode="chanel")
ops.relu(x, slope=1)
scale(x, by="twice")
"""


@pytest.mark.slow
def test_a_type_checker_sees_real_signatures(tmp_path):
    command = [sys.executable, "-m", "mypy", "--config-file=", f"--cache-dir={tmp_path}"]
    command += ["--follow-imports=silent", "-c", TYPED]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert set(re.findall(r":(\d+): error", output)) == {"13", "14", "15"}, output
