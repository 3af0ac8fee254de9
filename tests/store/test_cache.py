import argparse
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support.processes import ROOT, finish, run, start

import registry
from registry import RegistryError
from registry._commands import cache as command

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


def test_a_folder_whose_name_is_not_utf_8(tmp_path):
    assert "result 3.0" in run(USE.format(2), REGISTRY_CACHE_DIR=tmp_path / os.fsdecode(b"caf\xe9"))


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


@pytest.mark.slow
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
        ({"REGISTRY_CACHE_MB": "a lot"}, "REGISTRY_CACHE_MB is 'a lot'"),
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


@pytest.fixture
def root(tmp_path, monkeypatch, prebuilt):
    monkeypatch.setenv("REGISTRY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def cache_command(*words):
    parser = argparse.ArgumentParser()
    command.add_to(parser.add_subparsers())
    options = parser.parse_args(["cache", *words])
    options.run(options)


def filler(root, name, age):
    """A folder of a megabyte."""
    (root / name).mkdir(parents=True)
    (root / name / "data").write_bytes(bytes(10**6))
    os.utime(root / name, (time.time() - age,) * 2)
    return root / name


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)


def test_the_least_recently_used_entries_go_first_and_nothing_else_does(root, tmp_path):
    run(USE.format(2))
    [used] = root.glob("kr_*")
    os.utime(used, (0, 0))
    old = [filler(root, f"kr_old-{k:020}", age=100 - k) for k in range(4)]
    foreign = [filler(root, name, age=999) for name in ("photos", "kr_notes", f"a-{0:020}")]
    (root / f"kr_link-{0:020}").symlink_to(filler(tmp_path, "elsewhere", age=999))
    run(USE.format(2))
    run(USE.format(3), REGISTRY_CACHE_MB=2.5)
    assert [each.exists() for each in (used, *old)] == [True, False, False, True, True]
    cache_command("--clear")
    assert {*root.glob("*/data")} == {
        each / "data" for each in (*foreign, root / f"kr_link-{0:020}")
    }
    assert not list(root.glob("*/*.so"))


def test_the_command_shows_the_cache_and_clears_all_but_what_is_in_use(root, tmp_path, capsys):
    cache_command(), cache_command("--clear")
    assert "holds    0 entries" in capsys.readouterr().out
    assert not root.exists()
    ready = tmp_path / "ready"
    user = start(USE.format(2) + f"    open('{ready}', 'w'); import time; time.sleep(600)")
    try:
        wait_for(ready, user)
        filler(root, f"kr_old-{0:020}", age=0)
        cache_command(), cache_command("--clear")
        lines = capsys.readouterr().out.splitlines()
        assert lines[1:3] == ["holds    2 entries, 1.0 MB", "limit    500 MB (REGISTRY_CACHE_MB)"]
        assert lines[4] == "removed  1 entry, 1.0 MB"
        assert lines[5].startswith("kept     1 entry")
        run(USE.format(3), REGISTRY_CACHE_MB=0)
        assert len(list(root.glob("*/*.so"))) == 2
    finally:
        user.kill()
        user.communicate()
    cache_command("--clear")
    assert not list(root.glob("kr_*"))


def test_the_cache_is_private_whatever_the_umask(root):
    code = "\n    import os; os.umask(0)" + USE.format(2)
    run(code)
    [library] = root.glob("*/*.so")
    assert [each.stat().st_mode & 0o777 for each in library.parents[:2]] == [0o700, 0o700]
    for loose in library, library.parent:
        loose.chmod(0o777)
        assert ": compiled" in run(code, REGISTRY_VERBOSE=1)
        assert not loose.stat().st_mode & 0o022


def test_a_cache_that_others_can_change_is_refused(root):
    op = registry.transform(lambda x: x * 78.125)
    root.mkdir()
    root.chmod(0o777)
    with pytest.raises(RegistryError, match="can be written by other users"):
        op(np.ones(3))
    assert not list(root.iterdir())
    root.chmod(0o1777)
    assert op(np.ones(3))[0] == 78.125


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
def test_another_users_files_are_neither_loaded_nor_removed(root):
    run(USE.format(2))
    [library] = root.glob("*/*.so")
    for theirs in library.parent, root:
        os.chown(theirs, 12345, -1)
        output, _ = start(USE.format(2)).communicate()
        assert "BuildError" in output
        assert "belongs to another user" in output
        cache_command("--clear")
        assert library.exists()


def run_on_a_small_disk(folder, code):
    """The disk is a megabyte of memory, which only that process sees."""
    words = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none "$0" && exec "$@"',
        folder,
    ]
    folder.mkdir()
    if not shutil.which("unshare") or subprocess.run([*words, "true"]).returncode:
        pytest.skip("a full or read-only disk needs `unshare -rm` and mount")
    prelude = (
        "import os, subprocess, numpy as np, registry\nroot = os.environ['REGISTRY_CACHE_DIR']"
    )
    attempt = """
def attempt(factor):
    try:
        print(registry.transform(lambda x: x * factor, name="scaled")(np.ones(3))[0], flush=True)
    except registry.RegistryError as error:
        print(error, flush=True)
"""
    words += [sys.executable, "-c", prelude + attempt + code]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_full_disk_is_named_and_leaves_no_bad_library(root):
    code = """
for free in 0, 3 * 4096:  # too little for the source, and then for the library
    open(f"{root}/ballast", "wb").close()
    with open(f"{root}/ballast", "wb") as file:
        file.write(bytes(shutil.disk_usage(root).free - free))
    attempt(3)
os.remove(f"{root}/ballast")
attempt(3)
"""
    *failures, result = run_on_a_small_disk(root, "import shutil" + code)
    assert ["No space left on device); free some" in each for each in failures] == [True, True]
    assert result == "3.0"


def test_a_read_only_cache_serves_what_it_has(root):
    code = """
if os.fork() == 0:
    os._exit(attempt(3) or 0)
os.wait()
subprocess.run(["mount", "-o", "remount,bind,ro", root], check=True)
attempt(3), attempt(4)
"""
    first, again, other = run_on_a_small_disk(root, code)
    assert first == again == "3.0"
    assert "Read-only file system" in other
    assert "set REGISTRY_CACHE_DIR" in other


def hanging_once(tmp_path):
    """A compiler, and the folder that appears when its first compile starts to hang."""
    first = tmp_path / "first"
    hang = f'[ "$1" != --version ] && mkdir "{first}" 2>/dev/null && exec sleep 600'
    return script(tmp_path / "slow cc", f'{hang}\nexec cc "$@"'), first


def test_ctrl_c_stops_a_build_and_the_next_call_builds(root, tmp_path):
    compiler, first = hanging_once(tmp_path)
    code = """
        import glob, os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        op = registry.transform(lambda x: x * 2 + 1)
        try:
            op(np.ones(3))
        except KeyboardInterrupt:
            print("stopped", glob.glob(os.environ["REGISTRY_CACHE_DIR"] + "/*/*.partial"))
        print(op(np.ones(3))[0])
    """
    process = start(code, CC=compiler)
    wait_for(first, process)
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert finish(process) == "stopped []\n3.0\n"
    with pytest.raises(ProcessLookupError):  # no compiler is left
        os.killpg(process.pid, 0)


def test_a_child_forked_during_a_compile_does_not_inherit_its_lock(root, tmp_path):
    compiler, first = hanging_once(tmp_path)
    code = f"""
        import os, signal, threading, time
        op = registry.transform(lambda x: x * 2 + 1)
        threading.Thread(target=op, args=[np.ones(3)], daemon=True).start()
        while not os.path.exists("{first}"):
            time.sleep(0.01)
        if os.fork() == 0:
            signal.alarm(60)
            print("result", op(np.ones(3))[0], flush=True)
        os._exit(0)  # the parent's thread never unlocks
    """
    process = start(code, CC=compiler)
    try:
        assert "result 3.0" in finish(process)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
