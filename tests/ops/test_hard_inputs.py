"""Kinds of fault that other kernel libraries have shipped."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.cuda import on_device, put
from support.errors import refused
from support.foreign import Disguised

import registry
from registry import RegistryError, ops
from registry.backends.interface import HOST
from registry.core.dtypes import FLOATS, numpy_type
from registry.tensor.layout import as_laid

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_in_every_lane(dtype, find):
    relu = find("relu", dtype)
    for count in range(1, 66):
        x, y = (
            np.resize(v, count).astype(numpy_type(dtype)) for v in ([NAN, INF, -INF], [NAN, INF, 0])
        )
        assert_same(relu(x), y)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_approximations_far_from_zero(dtype, find):
    def run(name, *values, **options):
        return find(name, dtype)(np.array(values, dtype), **options).tolist()

    largest = float(np.finfo(dtype).max)
    x, y = [INF, -INF, 800, -800, largest, -largest], [INF, 0, 800, 0, largest, 0]
    for name in ("gelu", "swish", "mish", "hard_swish"):
        assert run(name, *x) == y
    assert run("gelu", *x, approximate=True) == y
    assert run("tanh", 400, -400) == run("erf", 400, -400) == [1, -1]
    assert run("sigmoid", -18) == pytest.approx([1.523e-8], rel=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_accumulate_in_float32(dtype, find):
    ones = np.ones((4096, 2), numpy_type(dtype))
    assert find("elementwise_add_grad", dtype)(ones, ones[0], ones)[1].tolist() == [4096, 4096]
    assert find("prelu_grad", dtype)(-ones, ones[0, :1], ones)[1].tolist() == [-8192]


def test_halves_compute_in_float32():
    x = np.float16([300, 1000])
    assert_same(registry.transform(lambda x: x * x / x)(x), x)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_traps(dtype, find):
    low = np.iinfo(dtype).min
    x, y = np.array([low, 1, low, -7, 7] * 20, dtype), np.array([-1, 0, 0, 2, -2] * 20, dtype)
    got = find("floor_divide", dtype)(x, y)
    assert got.tolist() == [low, 0, 0, -4, -4] * 20


def test_negative_integer_powers_are_refused_as_in_numpy(find):
    power, x, out = find("power", "int64"), np.arange(5), np.full(5, 7)
    power(x, x)
    for exponent in (-1, x - 1):
        with pytest.raises(ValueError, match="negative integer powers"):
            power(x, exponent, out=out)
    assert (out == 7).all()


def test_an_exponent_is_checked_only_once_it_is_reordered(monkeypatch):
    aligned = HOST.executor().aligned

    def dirty(*args):
        (made := aligned(*args)).fill(-1)
        return made

    monkeypatch.setattr(HOST.executor(), "aligned", dirty)
    base = registry.asarray(np.full((1, 8, 2, 2), 2, "i4"), layout="nChw8c")
    assert (ops.power(base, np.full((8, 2, 2), 3, "i4")).numpy() == 8).all()
    with pytest.raises(ValueError, match="negative integer powers"):
        ops.power(base, np.full((8, 2, 2), -3, "i4"))


def test_equal_axes_are_not_confused(find):
    prelu, x, slope = find("prelu", "f8"), -np.ones((1, 3, 2, 3)), np.array([0.5, 1.5, 2.5])
    assert_same(prelu(x, slope, "channel", axis=-1), x * slope)
    assert_same(prelu(x, slope, "channel"), x * slope[:, None, None])


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m, m.T, m),
        lambda m: (m[:-1], m[1:], m[1:]),
        lambda m: (m[:, 1:], 1, m[:, :-1]),
        lambda m: (m[:, :-1], 1, m[:, 1:]),
        lambda m: (m, m[0], m),
        lambda m: (m[::-1], m[0, 0, ...], m),
        lambda m: (m[:, ::2], m[:, 1::2], m[:, ::2]),
        lambda m: (m.view("u1")[:, :70], m[:, :1], m),
    ],
)
def test_output_overlaps_input(views, find):
    for _ in ("cold", "warm"):
        x, y, out = views(sample((70, 70)))
        expected = x + y
        assert_same(find("add")(x, y, out=out), expected)


def misaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


STRIDED = [
    lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    lambda x: np.broadcast_to(x[:1], x.shape),
    np.asfortranarray,
]
UNUSUAL = [*STRIDED, misaligned, lambda x: x.astype(">f4"), np.matrix, memoryview, Disguised]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("disguise", UNUSUAL)
def test_unusual_memory(disguise):
    x, alpha = np.tile(sample(37), (5, 1)), sample(37, seed=1)
    assert_same(ops.exp(disguise(x)), ops.exp(x))
    assert_same(ops.prelu(disguise(x), alpha, "channel"), ops.prelu(x, alpha, "channel"))
    got, expected = ops.prelu_grad(disguise(x), 0.5, disguise(x)), ops.prelu_grad(x, 0.5, x)
    assert_same(got[0], expected[0])
    assert got[1] == pytest.approx(expected[1], rel=1e-6)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_unusual_memory_on_cuda(cuda):
    x = np.tile(sample(37), (5, 1))
    for disguise in STRIDED:
        assert_same(on_device(ops.negative)(disguise(x)), -x)
    for disguise in UNUSUAL:
        assert_same(ops.negative(put(disguise(x))).numpy(), -x)
    assert_same(ops.add(put(np.array(2.0)), [[1, 2]]).numpy(), np.array([[3.0, 4.0]]))
    assert_same(ops.negative(put(np.array(2, "f4"))).numpy(), np.array(-2, "f4"))


def test_lists_numbers_and_zero_dimensions():
    assert_same(ops.add([[1, 2]], [0.5]), np.array([[1.5, 2.5]]))
    assert_same(ops.add(1, 2), np.array(3))
    assert_same(ops.negative(np.float32(2)), np.float32(-2))
    assert_same(ops.multiply(np.array(3, "i1"), 2), np.int8(6))


def test_other_kinds_of_out_are_written_and_returned():
    x = sample(50)
    for wrap in (Disguised, lambda array: array.view(np.recarray), lambda array: array):
        memory = misaligned(x) if wrap is not Disguised else x.copy()
        out = wrap(memory)
        assert ops.negative(x, out=out) is out
        assert_same(memory, -x)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: read_only(np.full(4, 7, "f4")), "read-only"),
        (lambda: np.full(5, 7, "f4"), r"shape \(5,\)"),
        (lambda: np.full((2, 4), 7, "f4"), r"shape \(2, 4\)"),
        (lambda: np.full(4, 7, "f8"), "dtype float64"),
        (lambda: np.full(4, 7, ">f4"), "dtype >f4"),
        (lambda: np.lib.stride_tricks.as_strided(np.full(4, 7, "f4"), strides=[0]), "itself"),
        (lambda: [7] * 4, "must be an array"),
    ],
)
def test_bad_out(make, message):
    x, out = sample(4), make()
    for op in (ops.add, ops.elementwise_add):
        op(x, x)
        with pytest.raises(ValueError, match=message) as caught:
            op(x, x, out=out)
        assert isinstance(caught.value, RegistryError)
        assert (np.asarray(out) == 7).all()


def test_bad_out_on_cuda(cuda):
    x, shared = put(sample(4)), put(np.full(4, 7, "f4"))
    for out, message in [
        (registry.Tensor(as_laid(read_only(shared._array.view()))), "read-only"),
        (put(np.full(5, 7, "f4")), r"shape \(5,\)"),
        (put(np.full(4, 7, "f8")), "dtype float64"),
    ]:
        for op in (ops.add, ops.elementwise_add):
            op(x, x)
            refused(ValueError, message, op, x, x, out=out)
            assert (out.numpy() == 7).all()


def test_a_bound_call_keeps_its_arrays_alive_and_then_lets_go():
    x, alpha = np.full(100_000, -2.0), np.array([0.25])
    call, alive = registry.lookup("prelu", dtype="float64").bind(x, alpha), weakref.ref(x)
    del x, alpha
    gc.collect()
    assert alive() is not None
    assert (call() == -0.5).all()
    del call
    assert alive() is None


def test_a_zero_batch(find):
    x, alpha = np.empty((0, 3, 4), "f4"), np.ones(3, "f4")
    for _ in ("cold", "warm"):
        assert find("exp")(x).shape == find("prelu")(x, alpha, "channel").shape == x.shape
        dalpha = np.full(3, NAN, "f4")
        find("prelu_grad")(x, alpha, x, "channel", out=(None, dalpha))
        assert dalpha.tolist() == [0, 0, 0]
        assert find("elementwise_add_grad")(x, alpha, x, axis=1)[1].tolist() == [0, 0, 0]


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    x = np.zeros(2**31 + 77, np.uint8)
    x[-1] = 5
    ops.add(x, 2, out=x)
    assert (x[:-1].min(), x[:-1].max(), x[-1]) == (2, 2, 7)


def test_many_axes(find):
    x = sample((2,) * 14 + (1,) * 45)
    assert_same(find("subtract")(x.squeeze(), x.squeeze().T), x.squeeze() - x.squeeze().T)
    assert_same(find("negative")(x), -x)


def test_a_result_too_large_for_memory_is_refused():
    for size in (2**25, 2**40):
        x = np.broadcast_to(np.float32(1), size)
        with pytest.raises(RegistryError):
            ops.add(x, x[:, None])


@pytest.mark.parametrize(
    "view", [lambda x: x, np.transpose, lambda x: x[::2, ::-1], lambda x: x[:, :3]]
)
def test_peak_memory_is_the_output(view):
    op = registry.transform(lambda x, mean: np.exp((x / np.float32(255) - mean) ** 2))
    x = view(sample((2000, 2000), "uint8"))
    mean = sample(x.shape[-1])
    op(x[:1], mean)
    tracemalloc.start()
    try:
        y = op(x, mean)
        assert tracemalloc.get_traced_memory()[1] < y.nbytes + 4096
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_tensors_are_read_and_written_in_place(dtype):
    torch = pytest.importorskip("torch")
    x = torch.arange(-6, 6).reshape(3, 4).to(getattr(torch, dtype)).T
    out = torch.empty_like(x)
    assert ops.relu(x, out=out) is out
    assert torch.equal(out, x.relu())
    assert ops.relu(x).dtype == numpy_type(dtype)
    with pytest.raises(RegistryError, match="detach"):
        ops.relu(x.requires_grad_())


def test_a_negated_torch_view_keeps_its_sign():
    torch = pytest.importorskip("torch")
    x = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    assert ops.add(x, 0).tolist() == [-2, -4]
    with pytest.raises(ValueError, match="out is a negated view"):
        ops.add(x, 0, out=x)


def test_a_producer_that_can_only_copy_is_read_but_is_no_out():
    class Copying:
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, *, copy=None, **options):
            if copy is False:
                raise BufferError("this needs a copy")
            return np.ones(2, "f4").__dlpack__(copy=True, **options)

    assert ops.add(Copying(), 1).tolist() == [2, 2]
    with pytest.raises(registry.RegistryError, match="this needs a copy"):
        ops.add(np.ones(2, "f4"), 1, out=Copying())
