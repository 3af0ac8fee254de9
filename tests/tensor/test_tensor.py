"""Tensor and TensorList on both places, and their errors."""

import copy
import ctypes
import pickle

import numpy as np
import pytest
from support.arrays import assert_same, sample, scattered
from support.cuda import devices, on_device, put
from support.errors import refused

import registry
from registry import DType, TensorList, ops
from registry.core.dtypes import numpy_type


@pytest.mark.parametrize("dtype", DType)
def test_a_round_trip_keeps_any_array(dtype, place):
    rng = np.random.default_rng(0)
    for shape in [(), (0, 3), (7,), (2, 3, 4), (3, 1, 5, 2)] * 3:
        x = sample(shape, dtype, special=True)
        t = registry.asarray(scattered(x, rng)[0], place=place)
        assert (t.shape, t.dtype, t.place, t.layout) == (shape, dtype, place, "plain")
        assert (t.nbytes, t.dtype == numpy_type(dtype).type) == (x.nbytes, True)
        assert_same(t.numpy(), x)
        assert_same(t.to("cpu").numpy(), x)
        assert t.to(place) is registry.asarray(t) is t


def test_lists_numbers_and_swapped_bytes(place):
    for x in ([[1, 2]], 2.5, np.arange(4, dtype=">f4"), np.arange(6, dtype=">i4")[::2]):
        assert registry.asarray(x, place).numpy().tolist() == np.asarray(x).tolist()


def test_a_tensor_in_gives_a_tensor_out(place):
    x = sample((4, 3))
    t, alpha = registry.asarray(x, place), registry.asarray(x[0], place)
    for _ in ("cold", "warm"):
        for y in (ops.relu(t), ops.add(1, y=t), *ops.prelu_grad(t, alpha, t, "channel")):
            assert (type(y), y.place) == (registry.Tensor, place)
        assert_same(ops.negative(t).numpy(), -x)
        out = registry.asarray(np.zeros_like(x), place)
        assert registry.lookup("negative", place)(t, out=out) is out
        assert_same(out.numpy(), -x)


def test_a_cpu_tensor_shares_its_memory():
    x = sample(5)
    t = registry.asarray(x)
    for view in (t.numpy(), np.asarray(t), np.from_dlpack(t)):
        assert np.shares_memory(view, x)
    assert not np.shares_memory(np.from_dlpack(t, copy=True), x)
    assert type(ops.add(x, t)) is registry.Tensor


def is_marked_as_a_copy(capsule):
    """Bit 1 of the flags, which follow a DLManagedTensorVersioned's version, owner and deleter."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return bool(ctypes.c_uint64.from_address(start + 24).value & 2)


def test_an_export_says_whether_it_is_a_copy(place):
    t = registry.asarray(sample(5), place)
    for options, copied in [
        ({}, False),
        ({"copy": False}, False),
        ({"copy": True}, True),
        ({"dl_device": (1, 0)}, place == "cuda"),
        ({"dl_device": (1, 0), "copy": True}, True),
    ]:
        assert is_marked_as_a_copy(t.__dlpack__(max_version=(1, 0), **options)) == copied, options
    assert "versioned" not in repr(t.__dlpack__(copy=True))
    with pytest.raises(BufferError):
        t.__dlpack__(dl_device=(1, 1), copy=True)


def test_large_transfers_cross_every_staging_slot(cuda):
    x = np.arange(9 * 2**20 + 3, dtype="i4")
    t = put(x)
    x += 1  # the source was read before `asarray` returned
    assert np.array_equal(t.numpy() + 1, x)


def test_results_follow_the_memory_order_of_device_inputs(cuda):
    x = sample((2, 5, 6, 3)).transpose(0, 3, 1, 2)
    for _ in ("cold", "warm"):
        assert ops.negative(put(x)).numpy().strides == x.strides


def test_a_strided_device_tensor_comes_back(cuda):
    x = sample((9, 8))[::-2, 1::3]
    assert_same(on_device(lambda t: t.to("cpu").to("cuda"))(x), x)


def test_copies_pickles_and_prints(place):
    t, batch = registry.asarray(sample(3), place), TensorList([sample(2), sample(0)]).to(place)
    for duplicate in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert (duplicate(t).place, duplicate(batch).place) == (place, place)
        assert_same(duplicate(t).numpy(), sample(3))
        assert_same(duplicate(batch)[0].numpy(), sample(2))
    assert "float32[3]" in repr(t)
    assert "2 float32 samples" in repr(batch)


def test_a_tensor_list_holds_its_samples_in_one_buffer(place):
    rng = np.random.default_rng(0)
    samples = [sample(shape, "int32", k) for k, shape in enumerate([(2, 3), (0, 4), (5, 1)])]
    built_here = TensorList(registry.asarray(each, place) for each in samples)
    moved_here = TensorList([scattered(each, rng)[0] for each in samples]).to(place)
    for batch in (built_here, moved_here):
        assert (len(batch), batch.dtype, batch.place, batch.nbytes) == (3, "int32", place, 44)
        assert batch.shapes == ((2, 3), (0, 4), (5, 1))
        assert_same(batch[-1].numpy(), samples[2])
        for got, expected in zip(batch.to("cpu"), samples, strict=True):
            assert_same(got.numpy(), expected)
        ops.negative(batch[0], out=batch[0])
        assert_same(batch[0].numpy(), -samples[0])
    assert len(TensorList([]).to(place)) == 0


def test_what_a_tensor_list_refuses():
    batch = TensorList([np.ones(4)])
    refused(TypeError, "sample 1 has dtype float32", TensorList, [np.ones(4), np.ones(4, "f4")])
    refused(ValueError, r"sample 1 has shape \(0,\).*one rank", TensorList, [np.ones((2, 4)), []])
    refused(TypeError, "list of arrays", TensorList, 3)
    refused(IndexError, "no sample 1 among 1", batch.__getitem__, 1)
    refused(TypeError, "must be an int", batch.__getitem__, slice(1))
    refused(TypeError, "x is a TensorList", ops.relu, batch)
    refused(ValueError, "stream= is for CUDA", batch.to, "cpu", stream=object())


def test_mixed_places_are_refused(cuda):
    x = sample(4)
    t, out = put(x), np.full(4, 7, "f4")
    for _ in ("cold", "warm"):
        refused(ValueError, "mixed places: y is on the CPU.*GPU 0", ops.add, t, x)
        refused(ValueError, "mixed places: x is on the CPU", ops.add, registry.asarray(x), t)
        refused(ValueError, "mixed places: out is on the CPU", ops.add, t, t, out=out)
        refused(ValueError, "mixed places: x is on the CPU", ops.add, x, x, out=t)
        refused(ValueError, "mixed places: alpha", ops.prelu, t, x[:1])
        refused(ValueError, "cpu kernel, but the arrays are on GPU 0", registry.lookup("abs"), t)
        ops.add(t, t), ops.add(x, x), ops.prelu(t, put(x[:1]))
    refused(ValueError, "mixed places: sample 0", TensorList, [x, t])
    refused(TypeError, r"\.numpy\(\)", np.asarray, t)
    refused(TypeError, "must be one number", ops.leaky_relu, t, put(np.float32(1)))
    refused(TypeError, "stream must be a registry.Stream", ops.relu, t, stream=7)
    refused(ValueError, "no GPU 99", put, x, device=99)
    assert (out == 7).all()
    assert_same(t.numpy(), x)


def test_exhausted_device_memory_is_a_clear_error_and_passes(cuda):
    x = sample(2**20)
    column, row = put(x[:, None]), put(x)
    ops.add(row, row)
    refused(MemoryError, "GPU 0 is out of memory: 4,398,046,511,104 bytes", ops.add, column, row)
    assert_same(ops.negative(row).numpy(), -x)


def test_work_runs_on_the_device_of_its_arrays(cuda):
    if devices() < 2:
        pytest.skip("this machine has one GPU")
    x, there = sample((70, 4)), registry.Stream(device=1)
    t = put(x, stream=there)
    for y in (ops.negative(t), ops.negative(t, stream=there), ops.negative(put(x).to(device=1))):
        assert (y.device, y.__dlpack_device__()) == (1, (2, 1))
        assert_same(y.to(device=0).numpy(), -x)
    assert ops.bb_flip(TensorList([x]).to(stream=there, place="cuda"), vertical=[1]).device == 1
    assert put(x).device == registry.Stream().device == 0
    refused(ValueError, "y is on GPU 0, but other arguments are on GPU 1", ops.add, t, put(x))
    refused(ValueError, "stream is on GPU 1", ops.relu, put(x), stream=there)
