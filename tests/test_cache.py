import os
import shutil
import signal
import time

import numpy as np
import pytest
from support.processes import ROOT, finish, run, start

import registry
from registry import RegistryError

USE = """
    op = registry.transform(lambda x: x * FACTOR + 1, name="cached")
    FACTOR = {}
    print("result", op(np.ones(40))[-1])
"""


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_a_kernel_is_compiled_once_and_again_when_its_constant_changes(tmp_path, prebuilt):
    env = {"REGISTRY_CACHE_DIR": tmp_path / "my cache", "REGISTRY_VERBOSE": 1}
    first, second, changed = (run(USE.format(factor), **env) for factor in (2, 2, 5))
    assert (": compiled" in first, ": compiled" in second, ": compiled" in changed) == (
        True,
        False,
        True,
    )
    assert "result 3.0" in second
    assert "result 6.0" in changed
    assert "result 3.0" in run(USE.format(2), PATH="", CC="", **env)


@pytest.mark.parametrize("keep", [0, 5000])
def test_a_damaged_entry_is_a_miss(tmp_path, keep):
    run(USE.format(2), REGISTRY_CACHE_DIR=tmp_path)
    [library] = tmp_path.glob("kr_cached*/*.so")
    library.write_bytes(library.read_bytes()[:keep])
    assert "result 3.0" in run(USE.format(2), REGISTRY_CACHE_DIR=tmp_path)


def test_an_edited_header_makes_a_new_kernel(tmp_path, prebuilt):
    copy = tmp_path / "a checkout"
    for name in ("registry", "templates", "generated"):
        shutil.copytree(
            ROOT / name, copy / name, ignore=shutil.ignore_patterns("objects", "kr_*.c")
        )
    code = (
        "print(ops.abs(np.array([-2.0])), registry.transform(lambda x: abs(x))(np.array([-2.0])))"
    )
    assert run(code, copy) == "[2.] [2.]\n"
    header = copy / "templates/include/kr/real.h"
    header.write_text(header.read_text().replace("(B)x & ~SIGN", "(B)x"))
    assert run(code, copy) == "[-2.] [-2.]\n"


def test_sixteen_processes_race_and_the_builder_is_killed(tmp_path, prebuilt):
    cache, first = tmp_path / "cache", tmp_path / "first"
    hang_once = f'[ "$1" != --version ] && mkdir "{first}" 2>/dev/null && sleep 600'
    env = {"CC": script(tmp_path / "slow cc", f'{hang_once}\nexec cc "$@"')}
    env.update(REGISTRY_CACHE_DIR=cache, REGISTRY_VERBOSE=1)
    victim = start(USE.format(2), **env)
    try:
        while not first.exists():
            assert victim.poll() is None
            time.sleep(0.05)
        others = [start(USE.format(2), **env) for _ in range(15)]
        time.sleep(3)
        victim.kill()  # its compiler lives on, as after a real kill
        outputs = [finish(each) for each in others]
    finally:
        os.killpg(victim.pid, signal.SIGKILL)
        victim.communicate()
    assert all("result 3.0" in output for output in outputs)
    assert sum(": compiled" in output for output in outputs) == 1
    assert not list(cache.glob("*/*.partial"))


def test_prebuilt_kernels_need_no_compiler_and_write_nothing(tmp_path, prebuilt):
    code = """
        import sys
        x = np.arange(-3, 3, dtype="f4")
        print(ops.gelu(x, approximate=True)[3], ops.clip(x, min=1)[0], ops.multiply(x, 2)[0])
        print(ops.add(x, np.arange(6))[5], ops.exp([0])[0], ops.divide([7], 2)[0])
        print(ops.power(x, 2)[0])
        print(ops.prelu_grad(x, 0.5, x)[1], ops.cast(x, int)[0], ops.clip([5], 0.5, 1.5)[0])
        print([name for name in ("jinja2", "cffi", "filelock", "ml_dtypes") if name in sys.modules])
    """
    home = tmp_path / "home"
    home.mkdir(mode=0o555)
    env = {"HOME": home, "XDG_CACHE_HOME": home, "REGISTRY_CACHE_DIR": "", "PATH": "", "CC": ""}
    lines = run(code, **env).splitlines()
    assert lines == ["0.0 1.0 -6.0", "7.0 1.0 3.5", "9.0", "14.0 -3 1.5", "[]"]
    assert not list(home.iterdir())


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"PATH": "", "CC": ""}, "no C compiler on PATH; install gcc or clang"),
        ({"CC": "no-such-cc"}, "CC is 'no-such-cc'"),
        ({"REGISTRY_NO_COMPILE": "1"}, "REGISTRY_NO_COMPILE"),
        ({"REGISTRY_CACHE_DIR": "/dev/null/cache"}, "set REGISTRY_CACHE_DIR"),
        ({"CC": "cc -include no-such-header.h"}, r"(?s)failed on .*\.c, which is kept.*no-such"),
        ({"CC": "true"}, "wrote nothing"),
    ],
)
def test_a_kernel_that_cannot_be_compiled_says_why(env, message, monkeypatch):
    op, out = registry.transform(lambda x: x * 77.125), np.zeros(3)
    registry.ops.add(out, out)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RegistryError, match=message):
        op(np.ones(3), out=out)
    assert not out.any()
