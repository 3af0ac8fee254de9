"""Reorders, and the formula ops on Tensors that are not plain."""

import itertools
import pickle

import numpy as np
import pytest
from support import windows
from support.arrays import assert_close, assert_same, sample, summed_to, widened
from support.errors import refused
from support.processes import run
from support.targets import LAYOUTS, assert_near, logical, physical, pick

import registry
from registry import DType, ops


@pytest.mark.parametrize("dtype", DType)
def test_reorders_follow_the_definition(dtype, place, threads):
    threads(3)
    shapes = [
        (2, 1, 3, 2),
        (1, 3, 9, 20),
        (2, 12, 1, 1),
        (1, 24, 5, 7),
        (2, 41, 37, 30),
        (0, 5, 1, 2),
    ]
    for shape, (start, end) in itertools.product(shapes, itertools.permutations(LAYOUTS, 2)):
        x = sample(shape, dtype, special=True)
        t = registry.asarray(registry.asarray(x, place, start), layout=end)
        assert (t.shape, t.layout, t.place, t.nbytes) == (
            shape,
            end,
            place,
            physical(x, end).nbytes,
        )
        assert_same(logical(t), x)
        assert_same(t.numpy(), x)


@pytest.mark.parametrize("channels", [12, 24, 72])
def test_elementwise_add_allocates_the_padded_size(channels, place):
    x, y = sample((2, channels, 3, 5)), sample((2, channels, 3, 5), seed=1)
    a, b = (registry.asarray(each, place, "nChw16c") for each in (x, y))
    total = ops.elementwise_add(a, b)
    assert total.nbytes == 2 * {12: 16, 24: 32, 72: 80}[channels] * 15 * 4
    assert_same(logical(total), x + y)
    small = registry.asarray(np.full((2, channels - 8, 3, 5), 7, "f4"), place, "nChw16c")
    refused(ValueError, "out has shape", ops.elementwise_add, a, b, out=small)
    assert (logical(small) == 7).all()
    logical_size = registry.asarray(
        np.zeros_like(x), place
    )  # it is filled as the plain array it is
    assert_same(ops.elementwise_add(a, b, out=logical_size).numpy(), x + y)


def test_under_avx2_a_27_channel_conv_output_splits():
    code = """
    x = registry.asarray(np.ones((1, 3, 4, 4), "f4"), layout="nChw8c")
    y = ops.conv2d(x, np.arange(27, dtype="f4").repeat(3).reshape(27, 3, 1, 1))
    for part in ops.split(y, [18, 9], axis=1):
        print(part.layout, part.numpy()[0, :, 3, 3].astype(int).tolist())
    """
    lines = run(code, REGISTRY_ISA="avx2").splitlines()
    assert lines == [f"nChw8c {list(each)}" for each in (range(0, 54, 3), range(54, 81, 3))]


def test_random_operands_in_mixed_layouts(target):
    for rng in map(np.random.default_rng, range(150)):
        shape = (pick(rng, [1, 2]), pick(rng, [1, 3, 8, 12, 24, 33]), *rng.integers(1, 7, 2))
        own = tuple(size if rng.random() < 0.6 else 1 for size in shape)[pick(rng, [0, 0, 1, 3]) :]
        x, y = sample(shape), sample(own, seed=1)
        first, second = target.put(x, pick(rng, LAYOUTS)), target.put(y, pick(rng, LAYOUTS))
        assert_same(target.check("divide", (first, second), {}, x, rng), x / y)  # 0 / 0 is NaN
        assert_same(target.check("elementwise_add", (first, second), {}, x, rng), x + y)
        assert_close(target.check("exp", (first,), {}, x, rng), np.exp(widened(x)))
        alpha = sample(shape[1], seed=2)
        got = target.check("prelu", (first, target.put(alpha), "channel"), {}, x, rng)
        assert_same(got, np.where(x > 0, x, x * alpha[:, None, None]))
        if own != shape:
            flipped = ops.subtract(second, first)
            assert flipped.layout == first.layout or np.broadcast_shapes(own) == shape
            assert_same(logical(flipped), y - x)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_users_formulas_gradients_and_views(layout, place):
    x, mean = sample((2, 12, 4, 4), "uint8"), sample((12, 1, 1))
    t = registry.asarray(x, place, layout)
    results = registry.transform(lambda x, *, k=1: (x * 0.5 + k, x < 9))(t, k=2)
    results += (
        registry.transform(lambda x: x - mean)(t),
        ops.cast(t, "f2"),
        ops.add(t, np.int8(1)),
    )
    expected = x * 0.5 + 2, x < 9, x - mean, x.astype("f2"), x + np.int8(1)
    for got, exact in zip(results, expected, strict=True):
        assert got.layout == layout
        assert_same(got.numpy(), exact)
        assert_same(logical(got), exact)

    real, bias = results[2], registry.asarray(mean, place)
    dx, dy = ops.elementwise_add_grad(real, bias, real)
    assert (dx.layout, dy.layout) == (layout, "plain")
    assert_same(logical(dx), x - mean)
    assert_close(dy.numpy(), summed_to(x - mean, mean.shape), scale=255)
    assert ops.prelu_grad(real, 0.5, real, out=(dx, None))[0] is dx
    assert_same(logical(dx), np.where(x > mean, x - mean, (x - mean) / 2))
    assert_same(logical(ops.bb_flip(real)), ops.bb_flip(x - mean))

    ops.add(t[:, 3:9, 1:], 1, out=t[:, 5:11, :3])
    x = x.copy() if place == "cpu" else x
    x[:, 5:11, :3] = x[:, 3:9, 1:] + 1
    assert_same(logical(pickle.loads(pickle.dumps(t))), x)


def test_sigmoid_then_conv_on_12_channels(place):
    x, weight = sample((1, 12, 5, 5)), sample((12, 12, 3, 3), seed=1)
    y = ops.conv2d(
        ops.sigmoid(registry.asarray(x, place, "nChw16c")), registry.asarray(weight, place)
    )
    assert_near(logical(y), windows.conv2d(1 / (1 + np.exp(-widened(x))), weight))


def test_verbose_tells_of_reorders_and_only_of_them(monkeypatch, capsys):
    t = registry.asarray(sample((1, 24, 3, 3)), layout="nChw16c")
    monkeypatch.setenv("REGISTRY_VERBOSE", "1")
    ops.concat(ops.split(ops.prelu(ops.add(t, t), np.ones(24, "f4"), "channel"), [5, -1], 1), 1)
    ops.mean(ops.max_pool2d(ops.conv2d(t, sample((8, 24, 1, 1))), 2), (2, 3), keepdims=True)
    assert "reorders" not in capsys.readouterr().err
    ops.softmax(t, axis=1)
    assert "softmax reorders x (1, 24, 3, 3) from nChw16c to plain" in capsys.readouterr().err


def test_a_layout_is_part_of_the_key():
    x = sample((1, 3, 2, 2))
    t, kernel = registry.asarray(x, layout="nChw8c"), registry.lookup("relu", layout="nChw8c")
    assert (kernel.key.layout, kernel.key in registry.kernels("relu")) == ("nChw8c", True)
    assert kernel.symbol == kernel.bind(t).symbol
    assert "_nChw8c_" in kernel.symbol
    assert kernel.symbol in kernel.source
    for _ in ("cold", "warm"):
        refused(ValueError, "nChw8c kernel of relu, but the arguments are plain", kernel, x)
        refused(ValueError, "look up layout='nChw8c'", registry.lookup("relu"), t)
        kernel(t)
    refused(ValueError, r"for \(N, C, H, W\)", registry.asarray, x[0], layout="nhwc")
    refused(BufferError, "layout='plain'", t.__dlpack__)
    refused(ValueError, "steps of 2", t.__getitem__, np.s_[:, ::2])
    refused(TypeError, "a slice for each axis", t.__getitem__, 0)
