"""What can be shown about the CUDA kernels without a GPU: they compile, link and stay apart."""

import ctypes

import numpy as np
import pytest
from support import accuracy
from support.arrays import assert_close, sample, widened
from support.stand_ins import emulated_cuda

import registry
from registry import DType, Isa, Place, RegistryError, ops
from registry._commands.build import select
from registry.codegen import aot
from registry.codegen.manifest import Manifest
from registry.dispatch.engine import Engine
from registry.runtime.gpu import gpu_names


@pytest.mark.parametrize("order", [1, -1], ids=["cpu first", "cuda first"])
def test_each_place_resolves_to_its_own_code(order, nvcc, tmp_path):
    specs = select(["add"], list(Place), [DType.float32], [Isa.baseline])[::order]
    aot.build(specs, tmp_path)
    library = ctypes.CDLL(tmp_path / Manifest.read(tmp_path).library_file)

    def run(place, x):
        [symbol] = [spec.symbol for spec in specs if spec.key.place == place]
        engine = Engine(ops.add._definition, Place.cpu, Isa.baseline)
        engine._address = lambda _: ctypes.cast(library[symbol], ctypes.c_void_p).value
        return engine.call((x, x), {"out": x})

    x = np.ones(100, "f4")
    assert (run(Place.cpu, x) == 2).all()
    if gpu_names():
        pytest.skip("with a GPU, the CUDA half would launch on host memory")
    # Only the launcher can get an error from CUDA's runtime, and only the CPU body can change x.
    with pytest.raises(RegistryError, match=r"failed with CUDA error \d+"):
        run(Place.cuda, x)
    assert (x == 2).all()


def test_nvcc_compiles_the_gradients_into_the_same_library(nvcc, tmp_path):
    names = ["prelu_grad", "elementwise_add_grad"]
    specs = select(names, list(Place), [DType.float16], [Isa.baseline])
    aot.build(specs, tmp_path)
    library = ctypes.CDLL(tmp_path / Manifest.read(tmp_path).library_file)
    assert [bool(library[spec.symbol]) for spec in specs] == [True] * 4


def all_math(x, y):
    results = [function(*(x, y)[: function.nin]) for function in accuracy.FUNCTIONS.values()]
    return tuple(results)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_function_is_the_right_one_when_emulated(dtype, cxx):
    x, y = sample(300, dtype, special=True), sample(300, dtype, 1, special=True)
    got = emulated_cuda(registry.transform(all_math))(x, y)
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


def test_a_half_view_that_starts_at_an_odd_element_when_emulated(cxx):
    x, out = sample(100, "float16")[1:], np.zeros(102, "float16")[3:]
    np.testing.assert_array_equal(emulated_cuda(ops.add)(x, x, out=out), x + x)


def test_with_no_nvcc_a_cuda_lookup_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    op = registry.transform(lambda x: x * 31.5)
    assert {key.place for key in registry.kernels(op)} == {"cpu"}
    with pytest.raises(RegistryError, match=r"no nvcc.*install the CUDA toolkit"):
        registry.lookup(op, place="cuda")
