"""Warm calls on a GPU, other libraries' streams, contexts, forks and the memory pool."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import libraries
from support.arrays import assert_close, assert_same, sample
from support.cuda import devices, driver_calls, is_emulated, keep_busy, put
from support.errors import refused
from support.foreign import ForeignArray, ForeignStream
from support.processes import run

import registry
from registry import DType, Place, RegistryError, Stream, ops
from registry._commands.build import select
from registry.backends import aot
from registry.backends.cuda import gpu, runtime
from registry.backends.interface import backend_for
from registry.backends.native import native
from registry.dispatch.op import dispatcher_of
from registry.store.pack_format import Schedules

pytestmark = pytest.mark.usefixtures("cuda")
#: In sixteenths, so that its sums are exact in any order.
X, IMAGE = np.round(sample((8, 125)) * 16) / 16, sample((1, 3, 6, 6))
INSTALL = """
import os, sys
sys.path.insert(0, "tests")
from support import cuda
"""


@contextlib.contextmanager
def python_calls():
    """A list that gets the package's Python functions that run inside the block."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("registry"):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


WARM = {
    "a formula": (lambda x, **k: ops.add(x, 2, **k), X, X + 2),
    "transposed": (lambda x, **k: ops.add(x, x, **k), X.T, 2 * X.T),
    "a shape rule": (lambda x, **k: ops.prelu(x, 0.5, **k), X, np.where(X > 0, X, X / 2)),
    "a template": (lambda x, **k: ops.sum(x, 1, **k), X, X.sum(1)),
    "constants": (
        lambda x, **k: ops.resize(x, (12, 12), mode="nearest", **k),
        IMAGE,
        IMAGE.repeat(2, 2).repeat(2, 3),
    ),
    "several copies": (lambda x, **k: ops.concat([x, x], 1, **k), X, np.hstack([X, X])),
}


@pytest.mark.parametrize("on_a_stream", [False, True])
@pytest.mark.parametrize("case", WARM)
def test_a_warm_call_runs_no_python(case, on_a_stream):
    call, given, expected = WARM[case]
    where = {"stream": Stream()} if on_a_stream else {}
    x, out = put(given), put(np.zeros_like(expected))
    for _ in range(2):
        call(x, **where), call(x, out=out, **where)
    x, out = put(given), put(np.zeros_like(expected))
    with python_calls() as names:
        call(x, **where)
        made, same = call(x, **where), call(x, out=out, **where)
    assert names == []
    assert same is out
    assert made.numpy().strides == expected.strides
    for each in (made, out):
        np.testing.assert_allclose(each.numpy(), expected, 1e-5, 1e-5)


def test_a_warm_gradient_runs_no_python():
    scaled, row = registry.transform(lambda x, y, *, k=1.0: k * x * y), X[0]
    for k in (2.0, 3.0):
        for turn in range(3):
            given = put(X + turn), put(row), put(X)
            with python_calls() as names:
                dx, dy = scaled.grad(*given, k=k)
            np.testing.assert_allclose(dx.numpy(), k * row * X, 1e-5)
            np.testing.assert_allclose(dy.numpy(), (k * (X + turn) * X).sum(0), 1e-4, 1e-4)
        assert names == []
    whole = put(np.arange(125, dtype="i1"))
    assert all(scaled.grad(put(X), whole, put(X))[1] is None for _ in range(3))


def test_a_warm_call_only_allocates_launches_and_frees():
    x, out = put(sample(99)), put(sample(99))
    bound = registry.lookup("add", "cuda").bind(x, x, out=out)
    bound()
    with driver_calls() as calls, python_calls() as names:
        assert bound() is ops.add(x, x, out=out) is out
        ops.add(x, x)
    assert calls == [
        *["cuLaunchKernel"] * 2,
        *("cuMemAllocFromPoolAsync", "cuLaunchKernel", "cuMemFreeAsync"),
    ]
    assert (names, bound.symbol) == ([], "kr_add__cuda_f32_plain")


def test_a_warm_call_still_refuses_mixed_places_and_orders_streams():
    x, side = put(X), Stream()
    for _ in range(3):
        keep_busy(side)
        assert_close(ops.sum(ops.add(x, x, stream=side), 1).numpy(), (2 * X).sum(1, "f8"))
    for call in (lambda: ops.add(x, X), lambda: ops.add(x, x, out=X.copy())):
        refused(ValueError, "mixed places", call)


@pytest.fixture(params=["torch", "cupy"])
def library(request, monkeypatch):
    made = {"torch": libraries.Torch, "cupy": libraries.CuPy}[request.param]()
    monkeypatch.setitem(sys.modules, request.param, made)
    yield made
    native().producers.pop(made.asarray, None)


def test_a_call_runs_on_the_librarys_current_stream(library):
    for stream in (library.current, ForeignStream(), ForeignStream()):
        with library.using(stream):
            x, out = library.asarray(X), library.asarray(X)
            for k in range(4):
                keep_busy(stream)
                x.fill(X * k)
                with python_calls() as names:
                    assert ops.add(x, x, out=out) is out
                    made = ops.sum(x, 1, stream=stream)
                assert_same(out.get(), X * k * 2)
                assert_close(made.numpy(), (X * k).sum(1, "f8"))
            assert names == []
    assert len(getattr(library, "written", [out] * 12)) == 12


def test_a_bound_call_needs_a_handshake_only_off_the_librarys_current_stream(library):
    with library.using(ForeignStream()):
        x = library.asarray(X)
        call = registry.lookup("negative", "cuda").bind(x)
        call()
        with python_calls() as names:
            call()
        assert names == []
        runtime.gpu_at(0).finish()
    with library.using(ForeignStream()) as other:
        keep_busy(other)
        x.fill(X * 2)
        assert_same(call().numpy(), X * -2)


def test_another_stream_than_the_librarys_still_gets_the_handshake(library):
    ours = Stream()
    with library.using(ForeignStream()):
        x = library.asarray(X)
        for k in range(3):
            ops.negative(x)
            x.fill(X * k)
            assert_same(ops.negative(x, stream=ours).numpy(), -(X * k))


def interface_of(array, **fields):
    own = {"shape": X.shape, "typestr": "<f4", "data": (array.memory.address, False), "version": 3}
    fields = {**own, "stream": array.stream.queue.handle, **fields}
    members = {"__cuda_array_interface__": fields, "owner": array, "__array_ufunc__": print}
    return type("Array", (), members)()


def test_the_cuda_array_interface_is_taken():
    array = ForeignArray(X, theirs := ForeignStream(devices() - 1))
    for k in range(3):
        keep_busy(theirs)
        array.fill(X * k)
        made = ops.negative(interface_of(array))
        assert made.device == devices() - 1
        assert_same(made.numpy(), -(X * k))
    turned = interface_of(array, shape=X.T.shape, strides=X.T.strides)
    assert_same(registry.asarray(turned).numpy(), 2 * X.T)
    out = interface_of(array)
    assert ops.negative(out, out=out, stream=theirs) is out
    assert_same(theirs.read(array.memory.address, X), -2 * X)
    assert ops.negative(interface_of(array, shape=(0,), data=(0, False))).shape == (0,)


def test_a_cuda_array_interface_that_cannot_be_used_is_refused():
    array = ForeignArray(X, ForeignStream())
    read_only = interface_of(array, data=(array.memory.address, True))
    refused(ValueError, "read-only", ops.negative, read_only, out=read_only)
    refused(TypeError, "mask", ops.negative, interface_of(array, mask=read_only))
    refused(TypeError, "no GPU's memory", ops.negative, interface_of(array, data=(4096, False)))


def current_context():
    return native().cuda_call(0, "cuCtxGetCurrent", ...)[1]


def test_a_new_thread_needs_no_context_and_is_left_with_none():
    x = put(X)

    def first_work():
        return ops.sum(ops.multiply(x, 3), 0).numpy(), current_context()

    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            got, context = pool.submit(first_work).result()
        assert_close(got, (3 * X).sum(0, "f8"))
        assert context == 0


def test_one_kernel_runs_on_each_gpu_in_turn_and_leaves_the_current_one():
    if devices() < 2:
        pytest.skip("this needs two GPUs")
    for current in (0, 1):
        with runtime.gpu_at(current).current():
            assert put(X).device == current
            for device in (0, 1, 0) * 2:
                made = ops.resize(ops.exp(put(IMAGE, device=device)), (12, 12), mode="nearest")
                assert made.device == device
                assert_close(made.numpy()[..., ::2, ::2], np.exp(IMAGE, dtype="f8"))
                assert runtime.current_device() == current


def test_a_child_can_use_the_gpu_unless_its_parent_has():
    code = f"""{INSTALL}
cuda.is_emulated = lambda: {is_emulated()}  # finding out would start the driver
cuda.install()

def in_a_child():
    if os.fork() == 0:
        try:
            print(ops.negative(cuda.put([1.0])).numpy(), flush=True)
        except registry.RegistryError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

ops.negative(np.ones(1)), registry.lookup("negative", "cuda", "float64")
in_a_child()
ops.negative(cuda.put([1.0]))
in_a_child()
"""
    assert run(code, PYTHONWARNINGS="ignore") == f"[-1.]\n{gpu.AFTER_FORK}\n"


def test_a_driver_that_refuses_ptx_gets_a_cubin_or_advice(monkeypatch):
    if not is_emulated():
        pytest.skip("only the stand-in driver refuses all PTX")
    assert registry.transform(lambda x: x * 91.5)(put([2.0])).numpy() == 183
    monkeypatch.setenv("EMULATED_ARCHITECTURE", "sm_80")
    op = registry.transform(lambda x: x * 92.5)
    refused(RegistryError, "on an sm_90 .*PTX.*REGISTRY_CUDA_ARCHS", op, put([2.0]))


def test_kernels_run_from_the_archive_of_a_build(tmp_path):
    specs = select(["negative", "relu"], [Place.cuda], [DType.float32])
    (pack := tmp_path / "pack").mkdir()
    aot.build_pack(specs, Schedules({}, ()), pack, tmp_path, None)
    [archive] = pack.glob("cuda-*.zip")
    for op, expected in (ops.negative, -X), (ops.relu, X.clip(0)):
        runner = dispatcher_of(op).make_runner(Place.cuda, None)
        runner.address = lambda spec: backend_for(Place.cuda).kernel_in(archive, spec.symbol)
        assert_same(runner.call((put(X),), {}).numpy(), expected)


def test_the_pool_gives_memory_back_on_request_and_when_an_allocation_fails():
    if not is_emulated():
        pytest.skip("other processes change how much of a GPU is free")
    own, side = runtime.gpu_at(0), Stream()

    def available():
        return own.call("cuMemGetInfo_v2", ..., ...)[0]

    registry.empty_cache()
    at_first, empty = available(), side._executor.empty
    most = (at_first * 3 // 4,), np.dtype("u1")
    empty(*most)
    side.synchronize()
    assert available() < at_first / 2
    registry.empty_cache()
    assert available() == at_first
    ops.negative(put(X), stream=side)  # so that the next free waits in the stream
    empty(*most)
    held = Stream()._executor.empty(*most)
    refused(MemoryError, "GPU 0 is out of memory: .* are free", empty, *most)
    del held
    registry.empty_cache()
