import importlib.util
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.graphs import Builder
from support.processes import ROOT, run

import registry
from registry import ops
from registry.graph.source import source_of


def test_results_do_not_depend_on_the_thread_count(threads):
    x = sample(1_000_003)
    threads(1)
    expected = ops.gelu(x)
    for count in (2, 3, 16):
        threads(count)
        assert_same(ops.gelu(x), expected)


def test_workers_start_on_need_and_number_as_asked():
    code = """
        import os
        count = lambda: len(os.listdir("/proc/self/task"))
        before = count()
        ops.exp(np.ones(10))
        small = count()
        ops.exp(np.ones(3_000_000))
        print(small - before, count() - before)
    """
    assert run(code, REGISTRY_NUM_THREADS=4).split() == ["0", "3"]


def test_many_callers_at_once(threads):
    threads(3)
    op = registry.transform(lambda x, *, k=0.0: x * 3 + k)
    x = sample(200_000)

    def caller(k):
        return all(np.array_equal(op(x, k=k), x * 3 + k) for _ in range(30))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(caller, range(8)))


def test_the_gil_is_released():
    """With no forced switches, the other thread can only run while a kernel has let go."""
    x, ready, seen = sample(2_000_000), threading.Event(), []
    call = registry.lookup("tanh").bind(x)
    other = threading.Thread(target=lambda: seen.append(ready.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        ready.set()
        for _ in range(2000):
            if not seen:
                call()
        assert seen
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_forked_child_runs_threaded_ops_even_if_the_pool_was_busy():
    code = """
        import os, signal, threading
        x = np.zeros(1_000_000)
        ops.exp(x)

        def keep_busy():
            while True:
                ops.exp(x)

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                right = (ops.exp(x) == 1).all()
                os._exit(0 if right and len(os.listdir("/proc/self/task")) > 1 else 1)
            print("status", os.waitpid(child, 0)[1])
    """
    assert run(code, REGISTRY_NUM_THREADS=3).count("status 0\n") == 10


def test_many_threads_on_one_template_op_kernel_and_plan(threads):
    """More shapes than a plan keeps, and a switch of threads at almost every bytecode."""
    threads(2)
    g = Builder()
    source_of(g).inputs["x"] = source_of(g).inputs["x"]._replace(shape=(1, 8, None, 6))
    g.output("y", g.call(ops.add, g.call(ops.relu, g.conv(g.x)), g.x))
    plan, kernel, weight = registry.compile(g), registry.lookup("tanh"), sample((8, 8, 3, 3))
    images = [sample((1, 8, height, 6), seed=height) for height in range(3, 14)]

    def results(x):
        return plan.run({"x": x})["y"], kernel(x), kernel.bind(x)(), ops.conv2d(x, weight)

    expected, interval = list(map(results, images)), sys.getswitchinterval()
    order = np.random.default_rng(0).integers(len(images), size=400)
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            got = list(pool.map(results, [images[k] for k in order]))
    finally:
        sys.setswitchinterval(interval)
    for k, arrays in zip(order, got, strict=True):
        for array, exact in zip(arrays, expected[k], strict=True):
            assert_same(array, exact)


def test_threads_that_all_make_the_first_call_compile_once(tmp_path, prebuilt):
    code = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        op, line = registry.transform(lambda x: np.where(x > 0, x * 3, 1)), threading.Barrier(8)
        sys.setswitchinterval(1e-6)

        def first_call(k):
            line.wait()
            return int(op(ops.abs(np.full(40, k, "f4")))[-1])

        print(list(ThreadPoolExecutor(8).map(first_call, range(8))))
    """
    output = run(code, REGISTRY_CACHE_DIR=tmp_path, REGISTRY_VERBOSE=1)
    assert output.endswith("[1, 3, 6, 9, 12, 15, 18, 21]\n")
    assert output.count(": compiled") == 1


def test_a_child_runs_a_plan_that_another_thread_was_running():
    code = """
        import os, signal, threading
        from registry.graph.plan import cache_of
        g = registry.Graph()
        g.output("y", g.call(ops.exp, g.input("x", [9])))
        plan = registry.compile(g)
        cache_of(plan).workspace()
        holder = threading.Thread(target=cache_of(plan)._lock.acquire)
        holder.start(), holder.join()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(int(plan.run({"x": [0] * 9})["y"].sum()))
        print("sum", os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert "sum 9" in run(code)


def test_a_fork_waits_for_a_thread_that_holds_another_librarys_lock():
    code = """
        import os, threading, time
        from registry.core import forks
        theirs, inside = threading.Lock(), threading.Event()

        def hold():
            with forks.postponed(), theirs:
                inside.set()
                time.sleep(0.2)

        threading.Thread(target=hold).start()
        inside.wait()
        if os.fork() == 0:
            os._exit(theirs.locked())
        print("status", os.wait()[1])
    """
    assert "status 0" in run(code)


def test_idle_workers_sleep():
    code = """
        import os, pathlib, time
        before = set(os.listdir("/proc/self/task"))
        ops.exp(np.ones(3_000_000))
        workers = set(os.listdir("/proc/self/task")) - before

        def states():  # each one's state, and its user and system time
            lines = [pathlib.Path(f"/proc/self/task/{k}/stat").read_text() for k in workers]
            fields = [line.rpartition(")")[2].split() for line in lines]
            return [(each[0], *each[11:13]) for each in fields]

        while any(state != "S" for state, *_ in states()):
            time.sleep(0.05)
        asleep = states()
        time.sleep(0.5)
        print(len(workers), states() == asleep)
    """
    assert run(code, REGISTRY_NUM_THREADS=4) == "3 True\n"


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
@pytest.mark.parametrize("order", [("torch", "registry"), ("registry", "torch")], ids="-".join)
def test_beside_torch_in_either_import_order(order):
    """Each library has started its threads before the other is imported."""
    first_use = {
        "torch": "import torch; torch.set_num_threads(2); torch.ones(10**6).exp()",
        "registry": "import numpy as np, registry; registry.ops.exp(np.ones(10**6))",
    }
    code = """
x, op = torch.linspace(-3, 3, 10**6), registry.transform(lambda x: np.tanh(x) * 2)
for _ in range(5):
    torch.testing.assert_close(torch.from_dlpack(op(x)), x.tanh() * 2)
print(torch.get_num_threads(), registry.ops.multiply(np.float32([1e-40]), 1)[0] > 0)
"""
    words = [sys.executable, "-c", "\n".join([*map(first_use.get, order), code])]
    env = os.environ | {"REGISTRY_NUM_THREADS": "2"}
    done = subprocess.run(words, env=env, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.stdout == "2 True\n", done.stderr


def test_a_fork_at_any_point_of_another_threads_first_calls(tmp_path, prebuilt):
    """Those import, trace, render, compile and load. Each child makes the same calls."""
    code = """
        import faulthandler, os, sys, threading, time

        def first_calls():
            g = registry.Graph()
            op = registry.transform(lambda x: np.where(x > 0, x * 3, 1), name="first")
            g.output("y", g.call(ops.sum, g.call(op, g.input("x", [4]))))
            return registry.compile(g).run({"x": [1, 2, 0, 0]})["y"]

        sys.setswitchinterval(1e-5)
        thread, children, (gate, opener) = threading.Thread(target=first_calls), [], os.pipe()
        thread.start()
        while thread.is_alive() and len(children) < 20:
            if (child := os.fork()) == 0:
                os.close(opener), os.read(gate, 1)
                faulthandler.dump_traceback_later(60, exit=True)
                os._exit(int(first_calls()))
            children.append(child)
            time.sleep(0.002)
        thread.join(), os.close(opener)
        print("results", {os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in children})
    """
    assert run(code, REGISTRY_CACHE_DIR=tmp_path).endswith("results {11}\n")


def test_the_process_ends_cleanly_while_a_daemon_thread_is_in_a_compiled_kernel():
    code = """
        import threading
        op, x = registry.transform(lambda x: np.sin(np.exp(np.cos(x)))), np.ones(2**22)
        started = threading.Event()

        def work():
            while True:
                op(x, out=x), started.set()

        threading.Thread(target=work, daemon=True).start()
        print(started.wait())
    """
    assert run(code) == "True\n"


@pytest.mark.slow(but=["upward-inside", "upward-before"])
@pytest.mark.parametrize("started", ["before", "inside"])
@pytest.mark.parametrize("mode", ["flush", "upward"])
def test_every_thread_computes_in_the_callers_floating_point_mode(mode, started):
    """NumPy runs on the calling thread, so it follows the mode."""
    if mode == "flush" and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    switch = {
        "flush": "from torch import set_flush_denormal as switch",
        "upward": "switch = lambda on: ctypes.CDLL(None).fesetround(on * upward)",
    }
    code = f"""
        import ctypes, os
        upward = 0x800 if os.uname().machine == "x86_64" else 0x400000
        {switch[mode]}
        x = np.float32([1e-40, 1e-38, 0.7, 1.3]).repeat(64).reshape(1, -1).repeat(8000, 0)
        third = np.float32(1 / 3)
        diagonal, results = np.eye(256, dtype="f4") * third, []
        if {started == "before"}:
            ops.multiply(x, x)
        for on in (True, False, True):
            switch(on)
            results.append((x * third).view("u4"))
            for _ in range(3):
                assert (ops.multiply(x, third).view("u4") == results[-1]).all()
            assert (ops.matmul(x[:400], diagonal).view("u4") == results[-1][:400]).all()
        print((results[0] != results[1]).any())
    """
    assert run(code, REGISTRY_NUM_THREADS=4) == "True\n"
