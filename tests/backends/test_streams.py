"""Ordering: across our streams, with other libraries through DLPack, and of staged uploads."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.cuda import is_emulated, keep_busy, put
from support.errors import refused
from support.foreign import Consumed, Disguised, ForeignArray, ForeignStream
from support.processes import run

import registry
from registry import Stream, TensorList, ops
from registry.backends.cuda import gpu, runtime, staging
from registry.backends.cuda.executor import default_executor
from registry.core.errors import LaunchError

pytestmark = pytest.mark.usefixtures("cuda")
X = sample(1000)


def busy(stream=None):
    stream = stream or Stream()
    keep_busy(stream)
    return stream


def test_an_op_sees_a_slow_fill_on_its_stream():
    t, stream = put(np.zeros_like(X)), busy()
    ops.add(t, put(X), out=t, stream=stream)
    assert_same(ops.negative(t, stream=stream).numpy(), -X)


def test_a_read_waits_for_a_write_on_another_stream():
    t = ops.negative(put(X), stream=busy())
    for stream in (Stream(), None):
        assert_same(ops.negative(t, stream=stream).numpy(), X)


def test_a_write_waits_for_reads_on_other_streams():
    t = put(X)
    early = [ops.negative(t, stream=busy()) for _ in range(2)]
    assert_same(ops.multiply(t, 0, out=t, stream=Stream()).numpy(), X * 0)
    for each in early:
        assert_same(each.numpy(), -X)


def test_memory_is_not_freed_under_another_streams_read():
    t = put(X)
    t.numpy()
    y = ops.negative(t, stream=busy())
    del t
    put(np.zeros_like(X)).numpy()
    assert_same(y.numpy(), -X)


def test_a_bound_call_is_ordered_at_every_run_and_keeps_its_arrays():
    t, other = put(X), Stream()
    call = registry.lookup("multiply", "cuda").bind(t, put(np.float32([2])), stream=Stream())
    gc.collect()
    results = []
    for _ in range(3):
        results.append(ops.negative(call(), stream=busy(other)))
        ops.multiply(t, 2, out=t, stream=other)
    for k, each in enumerate(results):
        assert_same(each.numpy(), X * -(2 ** (k + 1)))


def test_random_programs_on_several_streams_match_numpy():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        streams = [None, Stream(), busy()]
        host = [sample(40, "int32", k) for k in range(4)]
        device = [put(each, stream=streams[k % 3]) for k, each in enumerate(host)]
        for a, b, to, stream, fresh in rng.integers(0, [4, 4, 4, 3, 2], (25, 5)):
            out = None if fresh else device[to]
            device[to] = ops.subtract(device[a], device[b], out=out, stream=streams[stream])
            host[to] = host[a] - host[b]
        for k in rng.permutation(4):
            assert_same(device[k].numpy(), host[k])


def test_threads_may_share_a_stream():
    stream, batch = Stream(), TensorList([np.zeros(4, "f4")] * 2).to("cuda")

    def work(k):
        return ops.bb_flip(batch, horizontal=[k % 2, 0], stream=stream)[0].numpy()[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(200))) == [0, 1] * 100


def flips_queued_behind_slow_work():
    """Whether each of many queued launches saw its own batch and its own flags."""
    stream, flags, results = busy(), np.zeros(3, "i4"), []
    for k in range(300):  # more than there are staging slots
        flags[:] = [k & 1, k & 2, k & 4]
        batch = TensorList([np.float32([k, 0, 0, 0])] * 3).to("cuda", stream=stream)
        results.append(ops.bb_flip(batch, horizontal=flags, stream=stream))
    got = [[each.numpy()[0] for each in batch.to("cpu")] for batch in results]
    return got == [[1 - k if k & bit else k for bit in (1, 2, 4)] for k in range(300)]


def test_batches_and_per_sample_values_are_copied_on_the_callers_stream():
    assert flips_queued_behind_slow_work()


@pytest.mark.parametrize("nbytes", [12, 48, 32], ids=["ArgValue", "samples", "offsets"])
def test_that_test_fails_when_a_copy_is_moved_to_the_default_stream(nbytes, monkeypatch):
    if not is_emulated():
        pytest.skip("on a GPU the planted fault is a race, which may not show")
    upload, default = staging.upload, default_executor(0)

    def misplaced(queue, to, source, size):
        upload(default.queue if size == nbytes else queue, to, source, size)

    monkeypatch.setattr(staging, "upload", misplaced)
    passed = False
    with contextlib.suppress(LaunchError):  # the copy may come after its buffer was freed
        passed = flips_queued_behind_slow_work()
    with contextlib.suppress(LaunchError):
        runtime.gpu_at(0).finish()
    assert not passed


def test_a_producer_is_asked_to_order_the_stream_that_we_use():
    theirs, ours = ForeignStream(), Stream()
    array = ForeignArray(X, busy(theirs))
    for stream, number in [(ours, ours.__cuda_stream__()[1]), (None, 1)]:
        for scale in (2, 3):
            array.fill(X * scale)
            assert_same(ops.negative(array, stream=stream).numpy(), X * -scale)
            assert array.asked[-1] == number


def test_wrapped_and_bound_foreign_arrays_are_read_afresh():
    array = ForeignArray(X, ForeignStream())
    wrapped = registry.asarray(array)
    call = registry.lookup("negative", "cuda").bind(array, stream=Stream())
    for scale in (2, 3):
        busy(array.stream)
        array.fill(X * scale)
        assert_same(wrapped.numpy(), X * scale)
        array.fill(X * -scale)
        assert_same(call().numpy(), X * scale)


def test_foreign_memory_is_written_in_place_on_a_foreign_stream():
    theirs = ForeignStream()
    array = ForeignArray(X, theirs)
    for sign in (-1, 1):
        assert ops.negative(array, out=array, stream=theirs) is array
        assert_same(theirs.read(array.memory.address, X), X * sign)


def test_foreign_memory_is_held_until_our_work_is_done_and_no_longer():
    array, stream = ForeignArray(X, ForeignStream()), busy()
    freed = weakref.ref(array.memory)
    array.stream.call("cuStreamSynchronize")
    y = ops.negative(array, stream=stream)
    del array
    assert_same(y.numpy(), -X)
    runtime.gpu_at(0).finish()
    stream.synchronize()
    assert freed() is None


@pytest.mark.parametrize("default", [False, True])
def test_a_consumers_stream_waits_for_our_work_and_our_free_for_it(default):
    theirs = ForeignStream()
    if default:
        theirs.queue = default_executor(0).queue
    y = ops.negative(put(X), stream=busy())
    taken = Consumed(y, theirs.queue.handle or 1)
    del y
    assert_same(theirs.read(taken.address, X), -X)
    copied = ForeignArray(X, busy(theirs))
    theirs.call("cuMemcpyDtoDAsync_v2", copied.memory.address, taken.address, X.nbytes)
    del taken
    assert_same(theirs.read(copied.memory.address, X), -X)


def test_the_protocols_options():
    t = put(X)
    assert t.__dlpack_device__() == (2, 0)
    halves = put(sample(5, "bfloat16"))
    assert_same(registry.asarray(Disguised(halves)).numpy(), sample(5, "bfloat16"))
    assert_same(np.from_dlpack(put(X), device="cpu"), X)
    addresses = [Consumed(t, stream).address for stream in (None, 1, 2, -1)]
    assert len(set(addresses)) == 1
    for options in ({"dl_device": (1, 0), "copy": False}, {"stream": -2}):
        with pytest.raises(BufferError):
            t.__dlpack__(**options)


@pytest.mark.parametrize("answer", [(1, 0), (0, -1), (0, 2**64), (0, "0"), (0,), 7], ids=str)
def test_a_stream_must_speak_version_0_of_the_protocol(answer):
    stream = SimpleNamespace(__cuda_stream__=lambda: answer)
    refused(TypeError, "must give .0, a handle.", put, X, stream=stream)


def test_a_forked_child_is_refused_whatever_locks_were_held_and_frees_nothing():
    code = """
        import os, signal, sys, threading, warnings
        sys.path.insert(0, "tests")
        from registry.backends.cuda import staging
        from support import cuda
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        cuda.install()
        stream = registry.Stream()
        t = cuda.put(np.ones(4, "f4"), stream=stream)
        bound = registry.lookup("negative", "cuda").bind(t, stream=stream)
        held, done = threading.Event(), threading.Event()

        def hold():
            with stream._executor.lock, staging._ring(stream._queue.gpu, *staging._SMALL)._lock:
                held.set(), done.wait()

        threading.Thread(target=hold).start()
        held.wait()
        if os.fork() == 0:
            signal.alarm(60)
            upload = lambda: cuda.put([1.0], stream=stream)
            for call in (bound, lambda: ops.negative(t, stream=stream), upload, t.numpy):
                try:
                    call()
                except registry.RegistryError as error:
                    print(error, flush=True)
            del call, bound, t, stream
            os._exit(int(ops.add(np.ones(1), 6)[0]))
        status = os.waitstatus_to_exitcode(os.wait()[1])
        done.set()
        print(status, bound().numpy())
    """
    output = run(code)
    assert output.startswith(f"{gpu.AFTER_FORK}\n" * 4)
    assert output.endswith("7 [-1. -1. -1. -1.]\n")
    assert "Exception ignored" not in output


@pytest.fixture
def on_a_gpu():
    if is_emulated():
        pytest.skip("torch's and CuPy's CUDA arrays need a GPU")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_torch_both_ways(dtype, on_a_gpu):
    torch = pytest.importorskip("torch")
    side = torch.cuda.Stream()
    for stream in (None, Stream(), side):
        with torch.cuda.stream(side):
            keep_busy(side)
            x = torch.arange(-6, 6, device="cuda").reshape(3, 4).to(getattr(torch, dtype)).T
            y = torch.from_dlpack(ops.add(x, x, stream=stream))
            assert torch.equal(y, x + x)
            assert ops.multiply(x, x, out=y, stream=side) is y
            assert torch.equal(y, x * x)
            assert torch.from_dlpack(registry.asarray(x)).data_ptr() == x.data_ptr()


def test_cupy_both_ways(on_a_gpu):
    cupy = pytest.importorskip("cupy")
    side = cupy.cuda.Stream(non_blocking=True)
    for stream in (None, Stream(), side, cupy.cuda.Stream.null):
        with side:
            keep_busy(side)
            x = cupy.arange(-6, 6, dtype="f4").reshape(3, 4).T
            assert cupy.array_equal(cupy.from_dlpack(ops.relu(x, stream=stream)), x.clip(0))
            assert cupy.from_dlpack(registry.asarray(x)).data.ptr == x.data.ptr
