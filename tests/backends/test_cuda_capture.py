"""Capturing eager calls, bound calls and compiled graphs into CUDA graphs."""

import gc
import sys

import numpy as np
import pytest
from support import libraries
from support.arrays import assert_close, assert_same, sample
from support.cuda import CudaGraph, driver_calls, is_emulated, put
from support.errors import refused
from support.foreign import ForeignStream

import registry
from registry import RegistryError, Stream, TensorList, ops
from registry.backends.cuda import runtime
from registry.backends.native import native

pytestmark = pytest.mark.usefixtures("cuda")
X, LONG = sample((8, 125)), sample(40_000)


def ready(array):
    """A graph does not wait for work from before its capture."""
    tensor = put(array)
    runtime.gpu_at(0).finish()
    return tensor


def fill(tensor, values):
    ops.add(put(values), 0, out=tensor)


@pytest.mark.parametrize("warm_ups", [0, 3])
def test_a_large_sum_replays_on_new_values_with_an_eager_sum_between(warm_ups):
    stream, x, other = Stream(), ready(LONG), put(np.ones_like(LONG))
    scaled = registry.transform(lambda x: x * (warm_ups + 2.5))
    for _ in range(warm_ups):
        ops.sum(scaled(x, stream=stream), stream=stream)
    stream.synchronize()
    with CudaGraph(stream) as graph:
        total = ops.sum(scaled(x, stream=stream), stream=stream)
    for k in range(1, 4):
        fill(x, LONG + k)
        graph.replay()
        assert ops.sum(other, stream=stream).numpy() == len(LONG)
        np.testing.assert_allclose(
            total.numpy(), (LONG + k).sum(dtype="f8") * (warm_ups + 2.5), 1e-5
        )


@pytest.mark.parametrize("warm_ups", [0, 3])
def test_a_lookup_replays_on_new_indices(warm_ups):
    stream, x, rows = Stream(), ready(X), ready(np.array([0, 7, -1]))
    picked = registry.transform(lambda x, rows: x[rows] + warm_ups)
    for _ in range(warm_ups):
        picked(x, rows, stream=stream).numpy()
    with CudaGraph(stream) as graph:
        y = picked(x, rows, stream=stream)
    fill(rows, np.array([3, 3, -8]))
    graph.replay()
    assert_same(y.numpy(), X[[3, 3, -8]] + warm_ups)


def test_later_calls_on_captured_tensors_join_the_capture():
    stream, x = Stream(), ready(X)
    for _ in ("cold", "warm", "recorded"):
        with CudaGraph(stream) as graph:
            y = ops.max(ops.relu(ops.negative(x, stream=stream)), 1)
        fill(x, X * 2)
        graph.replay()
        assert_same(y.numpy(), (-2 * X).max(1))
        ops.max(x, 1).numpy()


def test_a_capture_can_fork_to_a_second_stream():
    first, second, x = Stream(), Stream(), ready(X)
    with CudaGraph(first) as graph:
        event = runtime.Event.after(first._queue)
        runtime.gpu_at(0).call("cuStreamWaitEvent", second._queue.handle, event.handle, 0)
        y = ops.add(ops.negative(ops.add(x, x, stream=first), stream=second), x, stream=first)
    graph.replay()
    assert_same(y.numpy(), -X)


def test_host_values_are_fixed_at_the_capture():
    stream, flags = Stream(), np.int32([1, 0])
    batch, image = TensorList([np.zeros(4, "f4")] * 2).to("cuda"), ready(sample((1, 1, 3, 3)))
    with CudaGraph(stream) as graph:
        flipped = ops.bb_flip(batch, horizontal=flags, stream=stream)
        larger = ops.resize(image, (6, 6), mode="nearest", stream=stream)
    flags[:] = 0, 1
    for _ in range(300):  # more than there are staging slots
        put(flags)
    graph.replay()
    assert [each.numpy()[0] for each in flipped.to("cpu")] == [1, 0]
    assert_same(larger.numpy()[..., ::2, ::2], image.numpy())


def test_a_bound_call_is_captured_but_not_bound_in_a_capture():
    stream, x, kernel = Stream(), ready(X), registry.lookup("negative", "cuda")
    call = kernel.bind(x, stream=stream)
    with CudaGraph(stream) as graph:
        y = call()
        refused(RegistryError, "as a warm-up", kernel.bind, x, stream=stream)
    stream.synchronize()
    del call
    fill(x, X * 3)
    graph.replay()
    assert_same(y.numpy(), X * -3)


def test_a_compiled_graph_is_captured_for_shapes_that_it_has_met():
    g, weights = registry.Graph(), sample((125, 4), seed=1)
    g.output("y", g.call(ops.relu, g.call(ops.matmul, g.input("x", [None, 125]), weights)))
    plan, stream, x, short = registry.compile(g, "cuda"), Stream(), ready(X), ready(X[:2])
    plan.run({"x": x})["y"].numpy()
    with CudaGraph(stream) as graph:
        y = plan.run({"x": x}, stream=stream)["y"]
        refused(RegistryError, "as a warm-up", plan.run, {"x": short}, stream=stream)
    del plan
    gc.collect()
    fill(x, -X)
    graph.replay()
    np.testing.assert_allclose(y.numpy(), np.maximum(-X @ weights, 0), 1e-4, 1e-4)


def test_a_graph_holds_its_memory_until_it_is_destroyed():
    stream, x = Stream(), ready(X)
    with CudaGraph(stream) as graph:
        y = ops.add(ops.add(x, x, stream=stream), x, stream=stream)
    del x
    graph.replay()
    assert_close(y.numpy(), 3 * X.astype("f8"))
    with driver_calls() as calls:
        graph.destroy()
        native().cuda_sweep()
    assert calls.count("cuMemFreeAsync") == 3  # x, the temporary and the scratch


@pytest.mark.parametrize("is_blocking", [False, True])
def test_frees_and_refused_reads_do_not_spoil_a_capture(is_blocking):
    stream, x, own = ForeignStream(), ready(X), runtime.gpu_at(0)
    stream.queue = own.queue(*own.call("cuStreamCreate", ..., int(not is_blocking)))
    garbage = [put(X), put(X, stream=stream), ops.negative(put(X), stream=stream)]
    own.finish()
    with CudaGraph(stream) as graph:
        garbage.clear()
        y = ops.negative(x, stream=stream)
        refused(RegistryError, "after the graph has run", y.numpy)
    graph.replay()
    assert_same(y.numpy(), -X)


@pytest.mark.parametrize("warm_ups", [0, 3])
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_librarys_capture_takes_in_calls_on_its_arrays(name, warm_ups, monkeypatch):
    library = {"torch": libraries.Torch, "cupy": libraries.CuPy}[name]()
    monkeypatch.setitem(sys.modules, name, library)
    with library.using(ForeignStream()) as stream:
        x, out = library.asarray(X), library.asarray(X[:, 0].copy())
        for _ in range(warm_ups):
            ops.max(ops.negative(x), 1, out=out)
        runtime.gpu_at(0).finish()
        with CudaGraph(stream) as graph:
            ops.max(ops.negative(x), 1, out=out)
        x.fill(X * 2)
        graph.replay(stream)
        assert_same(out.get(), (X * -2).max(1))
    native().producers.pop(library.asarray, None)


def test_torchs_own_capture():
    if is_emulated():
        pytest.skip("torch's CUDA graphs need a GPU")
    torch = pytest.importorskip("torch")
    x, graph = torch.zeros(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = torch.from_dlpack(ops.sum(ops.add(x * 2, 1), keepdims=True)) + 1
    for k in range(3):
        x.fill_(k)
        graph.replay()
        assert y.item() == (2 * k + 1) * len(x) + 1


def test_cupys_own_capture():
    if is_emulated():
        pytest.skip("CuPy's CUDA graphs need a GPU")
    cupy = pytest.importorskip("cupy")
    x, out = cupy.zeros(1 << 20, "f4"), cupy.zeros((), "f4")
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        ops.sum(ops.add(x, 1), out=out)
        graph = stream.end_capture()
        for k in range(3):
            x.fill(k)
            graph.launch(stream)
            assert out.item() == (k + 1) * len(x)
