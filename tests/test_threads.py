import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support.arrays import assert_same, sample
from support.processes import run

import registry
from registry import ops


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
