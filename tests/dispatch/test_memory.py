"""Calls and plans that are dropped give all their memory back."""

import ctypes

import pytest
from support.processes import run
from support.sanitizers import SANITIZED

pytestmark = pytest.mark.skipif(
    SANITIZED or not hasattr(ctypes.CDLL(None), "mallinfo2"),
    reason="needs mallinfo2, from glibc 2.33, which does not see ASan's heap",
)

#: With PYTHONMALLOC=malloc, this counts Python's objects, NumPy's buffers and our C alike.
GROWTH = """
        import ctypes, gc, os, sys

        class Usage(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_size_t * 10)]

        mallinfo2 = ctypes.CDLL(None).mallinfo2
        mallinfo2.restype = Usage

        def in_use():
            gc.collect(), sys._clear_type_cache()
            counts = mallinfo2().counts
            return counts[4] + counts[7]  # mapped, and on the heap

        def report(function, times):
            # A leak shows in every fifth of the calls, and a table that is resized in only one.
            marks = []
            for k in range(times + 1):
                function(k)
                if k % (times // 5) == 0:
                    marks.append((in_use(), len(os.listdir("/proc/self/fd"))))
            print(*np.sort(np.diff(marks, axis=0), axis=0)[2] * 5)
"""


def growth(code):
    env = {"PYTHONMALLOC": "malloc", "PYTHONWARNINGS": "ignore", "REGISTRY_NUM_THREADS": 1}
    env["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0"  # its free blocks would count as in use
    return map(int, run(GROWTH + code, **env).split())


@pytest.mark.slow
def test_a_hundred_thousand_eager_calls():
    """A leak of the smallest allocation in any one of the rarer calls would be 64,000 bytes."""
    nbytes, files = growth("""
        mine = registry.transform(lambda x, *, k=0.0: (x + k, x * k))
        kernel, weight = registry.lookup("add"), np.ones((8, 8, 3, 3), "f4")

        def fails(*args, **kwargs):
            try:
                ops.add(*args, **kwargs)
            except registry.RegistryError:
                return
            raise AssertionError

        def fifty_calls(k):
            x = np.ones((1, 8, 4, 4), "f4")
            for _ in range(7):
                ops.relu(x), ops.add(x, x[0].T[:1, :1, :4]), ops.exp(x, out=x.copy())
                mine(x, k=k + 0.5), kernel(x, x), ops.prelu(x, 0.5)
            kernel.bind(x, x)(), ops.add([1, k], 2), ops.conv2d(x, weight), ops.sum(x, 1)
            np.from_dlpack(ops.relu(registry.asarray(x))), ops.prelu_grad(x, 0.5, x)
            fails(x, x.T), fails(x, x, out=weight)

        report(fifty_calls, 2000)
    """)
    assert (nbytes < 8000, files) == (True, 0), nbytes


@pytest.mark.slow
def test_a_thousand_plans():
    """A leak of the smallest allocation in each would be 32,000 bytes."""
    nbytes, files = growth("""
        def one_plan(k):
            g = registry.Graph()
            x = g.input("x", (1, 8, 6, 6))
            y = g.call(ops.relu, g.call(ops.conv2d, x, np.full((8, 8, 3, 3), k, "f4"), padding=1))
            y = g.call(ops.multiply, g.call(ops.concat, [x, y], 1), k + 2.5)
            g.output("y", g.call(ops.tanh, y))
            registry.compile(g).run({"x": np.ones((1, 8, 6, 6), "f4")})

        report(one_plan, 1000)
    """)
    assert (nbytes < 8000, files) == (True, 0), nbytes


def test_large_results_reuse_memory_within_their_peak_until_it_is_given_back():
    printed = growth("""
        import numpy as np, registry
        x = np.ones(2**22, "f4")
        op = registry.transform(lambda x: x + 1)
        op(x[:8]), op(x[:8])
        start, first = in_use(), op(x).ctypes.data
        held = op(x)
        assert held.ctypes.data == first and held.flags.owndata and op(x).ctypes.data != first
        for size in range(2**16, 2**22, 2**16):
            assert (op(x[:size]) == 2).all()
        held.resize(2**22 + 5, refcheck=False)
        assert (held[:-5] == 2).all() and not held[-5:].any()
        del held
        kept = in_use() - start
        registry.empty_cache()
        print(round(kept / x.nbytes), round((in_use() - start) / x.nbytes))
    """)
    assert list(printed) == [2, 0]
