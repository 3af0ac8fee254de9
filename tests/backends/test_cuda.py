"""What the CUDA kernels compute, and what is said when there is no driver."""

import re

import numpy as np
import pytest
from support import accuracy
from support.arrays import assert_close, assert_same, sample, widened
from support.cuda import is_emulated, on_device, put
from support.processes import run

import registry
from registry import Place, ops
from registry.backends.interface import toolchain_for


def test_with_no_gpu_the_cpu_works_and_cuda_says_what_is_missing():
    code = """
    assert ops.relu(registry.asarray([-1.0, 2])).numpy().tolist() == [0, 2]
    batch = registry.TensorList([[1.0]])
    for call in (registry.Stream, lambda: registry.asarray(1, "cuda"), lambda: batch.to("cuda")):
        try:
            call()
        except registry.RegistryError as error:
            print(isinstance(error, RuntimeError), error)
    """
    lines = run(code, CUDA_VISIBLE_DEVICES="").splitlines()
    assert len(lines) == 3
    assert all(re.match("True .*NVIDIA's driver.*place='cpu'", line) for line in lines)


STAND_IN_DRIVER = """
    #include <stdio.h>
    int cuInit(unsigned flags) { return 3; }
    int cuGetErrorName(int status, char **name) { return 1; }
    __attribute__((destructor)) static void unload(void) { puts("unloaded"), fflush(stdout); }
"""


def test_the_driver_stays_loaded_and_its_refusal_after_a_fork_is_explained(tmp_path):
    source = tmp_path / "driver.c"
    source.write_text(STAND_IN_DRIVER)
    compiler = toolchain_for(Place.cpu).find_compiler()
    compiler.run("-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1", what="the stand-in")
    code = """
    import gc
    try:
        registry.Stream()
    except registry.RegistryError as error:
        print(error)
    gc.collect()
    print("collected", flush=True)
    """
    refusal, *rest = run(code, LD_LIBRARY_PATH=tmp_path).splitlines()
    assert "'spawn' method" in refusal
    assert rest == ["collected", "unloaded"]


def all_math(x, y):
    results = [function(*(x, y)[: function.nin]) for function in accuracy.FUNCTIONS.values()]
    return tuple(results)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_function_is_the_right_one(dtype, cuda):
    x, y = sample(300, dtype, special=True), sample(300, dtype, 1, special=True)
    got = on_device(registry.transform(all_math))(x, y)
    for one, exact in zip(got, all_math(widened(x), widened(y)), strict=True):
        assert_close(one, exact)


def test_a_half_view_that_starts_at_an_odd_element(cuda):
    x, out = sample(100, "float16")[1:], np.zeros(102, "float16")[3:]
    np.testing.assert_array_equal(on_device(ops.add)(x, x, out=out), x + x)


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8", "int64"])
@pytest.mark.parametrize("count", [2**16, 2**16 + 1, 100_015])
def test_large_flat_arrays(dtype, count, cuda):
    x, y = sample(count, dtype), sample(count, dtype, 1)
    for other in (y, 3, y[0], y[:1]):
        assert_same(on_device(ops.subtract)(x, other), x - other)
    assert_same(on_device(ops.subtract)(x[1:], y[:-1]), x[1:] - y[:-1])


def test_more_rows_than_a_grid_has(cuda):
    x, y = sample((70_000, 1, 3)), sample((2, 1))
    assert_same(on_device(ops.add)(x, y), x + y)


def test_more_than_two_to_the_31_elements(cuda):
    if is_emulated():
        pytest.skip("2^31 elements need a GPU")
    x = np.zeros(2**31 + 77, np.uint8)
    x[-1] = 5
    for view in (x, x[1:]):
        got = on_device(ops.add)(view, 2)
        assert (got[:-1].min(), got[:-1].max(), got[-1]) == (2, 2, 7)


def test_sums_repeat_exactly_on_any_stream(cuda):
    x, dout = put(sample((40, 3, 30, 90))), put(sample((40, 3, 30, 90), seed=1))
    for mode, size, axis in [("all", 1, 1), ("channel", 3, 1), ("channel", 90, -1)]:
        sums = [
            ops.prelu_grad(x, put(sample(size)), dout, mode, axis, stream=stream)[1].numpy()
            for stream in (None, registry.Stream(), registry.Stream())
        ]
        assert len({each.tobytes() for each in sums}) == 1


def test_numbers_lists_and_captured_arrays_join_device_arrays(cuda):
    mean, x = sample(3), sample((5, 3), "uint8")
    centred = registry.transform(lambda x: x - mean)
    for _ in ("cold", "warm"):
        assert_same(centred(put(x)).numpy(), x - mean)
        assert_same(ops.multiply(put(x), [1, 2, 3]).numpy(), x * [1, 2, 3])
        assert_same(ops.multiply(np.float32(0.5), put(x)).numpy(), np.float32(0.5) * x)
        assert_same(ops.add(put(x), True).numpy(), x + True)
        assert_same(ops.prelu(put(mean), 0.25).numpy(), np.where(mean > 0, mean, mean / 4))
        mean += 1
