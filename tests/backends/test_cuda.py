"""The CUDA kernels: what nvcc makes of them, and what they compute."""

import ctypes
import re
from functools import cache

import numpy as np
import pytest
from support import accuracy
from support.arrays import assert_close, assert_same, sample, widened
from support.cuda import Counted, is_emulated, on_device, put
from support.processes import run

import registry
from registry import DType, Isa, Place, RegistryError, ops
from registry._commands.build import select
from registry.backends import aot
from registry.backends.cuda.gpu import gpu_names
from registry.backends.cuda.runtime import Runtime
from registry.backends.interface import toolchain_for
from registry.codegen import fingerprint
from registry.dispatch.engine import Engine
from registry.dispatch.op import definition_of
from registry.store.manifest import Manifest


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["cpu first", "cuda first"])
def test_each_place_resolves_to_its_own_code(order, nvcc, tmp_path):
    specs = select(["add"], list(Place), [DType.float32], [Isa.baseline])[::order]
    aot.build(specs, tmp_path)
    library = ctypes.CDLL(tmp_path / Manifest.read(tmp_path).library_file)

    def launch(place, x):
        [symbol] = [spec.symbol for spec in specs if spec.key.place == place]
        engine = Engine(definition_of(ops.add), Place.cpu, Isa.baseline)
        engine.address = lambda _: ctypes.cast(library[symbol], ctypes.c_void_p).value
        return engine.call((x, x), {"out": x})

    x = np.ones(100, "f4")
    assert (launch(Place.cpu, x) == 2).all()
    if gpu_names():
        pytest.skip("with a GPU, the CUDA half would launch on host memory")
    # Only the launcher can get an error from CUDA's runtime, and only the CPU body can change x.
    with pytest.raises(RegistryError, match=r"failed with status \d+"):
        launch(Place.cuda, x)
    assert (x == 2).all()


PARTS = 6


@cache
def distinct_kernels():
    """Some ops' kernels differ from another's only in their names."""
    every = select(places=[Place.cuda])
    return list({(spec.program, spec.key.dtype): spec for spec in every}.values())


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_nvcc_compiles_every_kernel_with_no_spills(part, nvcc, tmp_path):
    """Many kernels share a file, since nvcc takes most of a second over its own headers."""
    specs, source = distinct_kernels()[part::PARTS], tmp_path / "all.cu"
    # nvcc cannot resolve an alias inside a namespace, and those hold no code.
    texts = [
        re.sub(r".*__attribute__\(\(alias.*", "", toolchain_for(spec.key.place).render(spec))
        for spec in specs
    ]
    headers = {line for text in texts for line in re.findall(r'#include "kr/cuda/.*', text)}
    parts = [f"namespace k{k} {{\n{text}}}" for k, text in enumerate(texts)]
    source.write_text("\n".join([*sorted(headers), *parts]))
    flags = [
        *toolchain_for(Place.cuda).flags(nvcc, None),
        "-I",
        fingerprint.INCLUDE,
        "-Xptxas=-v",
        "-fatbin",
    ]
    report = nvcc.run(*flags, source, "-o", tmp_path / "all.fatbin", what=str(source))
    assert "warning" not in report
    assert all(spec.symbol in report for spec in specs)
    functions = re.findall(
        r"properties for (\S+)\n.* (\d+) bytes spill stores, (\d+) bytes", report
    )
    assert len(functions) >= 2 * len(specs)  # for sm_80 and sm_90
    assert [each for each in functions if each[1:] != ("0", "0")] == []


def test_the_architectures_can_be_chosen(nvcc, monkeypatch):
    monkeypatch.setenv("REGISTRY_CUDA_ARCHS", "8.9, sm_86")
    kernel = registry.lookup(registry.transform(lambda x: x * 86.5), place="cuda")
    assert set(re.findall(rb"-arch (sm_\d+)", kernel.library.read_bytes())) == {b"sm_86", b"sm_89"}
    monkeypatch.setenv("REGISTRY_CUDA_ARCHS", "hopper")
    with pytest.raises(ValueError, match="'hopper'; give them as in"):
        registry.lookup(registry.transform(lambda x: x * 87.5), place="cuda")


@pytest.mark.slow
def test_the_device_library_links_with_nvidias_runtime(nvcc, tmp_path):
    toolchain_for(Place.cuda).compile_runtime(nvcc, tmp_path / "device.so")
    with pytest.raises(MemoryError, match="cudaErrorMemoryAllocation: out of memory"):
        Runtime(tmp_path / "device.so").check(2, "a test")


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


def test_a_formula_compiles_for_cuda_on_first_use(nvcc):
    def formula(x, y, *, k=2.0):
        whole = x.astype("i8") // 3 ** y.astype("u1") << 2
        return sum(all_math(x, y)) * k + whole, ops.gelu(x.astype("f8")).astype("f2"), x > y

    kernel = registry.lookup(registry.transform(formula), place="cuda", dtype="bfloat16")
    assert (kernel.key.place, kernel.key.isa) == ("cuda", None)
    assert "__global__" in kernel.source
    assert b"sm_90" in kernel.library.read_bytes()
    x = sample(4, "bfloat16")
    with pytest.raises(ValueError, match="cuda kernel, but the arrays are on the CPU"):
        kernel(x, x)


def test_a_half_view_that_starts_at_an_odd_element(cuda):
    x, out = sample(100, "float16")[1:], np.zeros(102, "float16")[3:]
    np.testing.assert_array_equal(on_device(ops.add)(x, x, out=out), x + x)


def test_with_no_nvcc_a_cuda_lookup_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    op = registry.transform(lambda x: x * 31.5)
    assert {key.place for key in registry.kernels(op)} == {"cpu"}
    with pytest.raises(RegistryError, match=r"no nvcc.*install the CUDA toolkit"):
        registry.lookup(op, place="cuda")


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


def test_a_warm_transform_is_one_launch_and_nothing_else(cuda, monkeypatch):
    x, out = put(sample(99)), put(sample(99))
    bound = registry.lookup("add", "cuda").bind(x, x, out=out)
    bound()
    counted = Counted(monkeypatch)
    assert bound() is ops.add(x, x, out=out) is out
    assert counted.calls == ["launch"] * 2
    assert bound.symbol == "kr_add__cuda_f32_plain"
