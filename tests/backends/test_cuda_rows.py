"""On CUDA a norm is one launch that holds its row in registers, and its gradient is two."""

import re

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, sample, scattered, widened
from support.cuda import driver_calls, launches, on_device, put

import registry
from registry import DType, ops
from registry.backends import loader
from registry.backends.cuda.toolchain import TOOLCHAIN
from registry.codegen import fingerprint
from registry.dispatch.op import definition_of


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def cross_entropy(logits, labels):
    shifted = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(labels)), labels]


def group_norm(x, weight):
    y = x.reshape(len(x), 2, -1)
    y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5)
    return y.reshape(x.shape) * weight[:, None, None]


def quantize(x, limit):
    scale = abs(x).max(-1, keepdims=True) / limit
    return np.floor(x / scale * 0.999 + 0.5).astype(np.int8), scale, x.argmax(-1)


rms_norm, layer_norm = ops.rms_norm.__wrapped__, ops.layer_norm.__wrapped__
WEIGHTS = {rms_norm: 1, layer_norm: 2, softmax: 0}


def arguments(function, shape, dtype="f4"):
    return [sample(shape if not k else shape[-1], dtype, k) for k in range(1 + WEIGHTS[function])]


def planned(monkeypatch, function, *args):
    """The names of the functions that a call launches, having checked its results."""
    with launches(monkeypatch) as made:
        results = on_device(registry.transform(function))(*args)
    expected = function(*map(widened, args))
    pairs = zip(results, expected, strict=True) if type(results) is tuple else [(results, expected)]
    for got, exact in pairs:
        assert_close(got, exact, scale=4 * np.abs(exact * 1.0).max(initial=1))
    return [name for each in made for name in each]


@pytest.mark.slow(but=["softmax-bfloat16", "layer_norm-f4"])
@pytest.mark.parametrize(
    ("function", "dtype"), [(each, dtype) for each in WEIGHTS for dtype in ("f4", "bfloat16")]
)
def test_a_norm_is_one_launch_at_every_size_of_team(cuda, monkeypatch, function, dtype):
    shapes = [(300, 3), (70, 8), (2, 33, 64), (19, 197), (9, 768), (5, 1001), (2, 4096), (8192,)]
    for shape in shapes:
        assert planned(monkeypatch, function, *arguments(function, shape, dtype)) == ["rows"]


def test_a_row_too_long_for_registers_goes_through_memory(cuda, monkeypatch):
    assert planned(monkeypatch, softmax, sample((2, 16384))) == ["rows"]
    assert "rows" not in planned(monkeypatch, softmax, sample((2, 16385)))


def test_rows_of_any_strides_and_alignment_are_held(cuda, monkeypatch):
    x, weight, bias = arguments(layer_norm, (4, 6, 136))
    for rows in x[::-1, 1:4, :128], x[:, :, 1:129], x[..., ::-1][..., :128], x[:1, :1, :128]:
        assert planned(monkeypatch, layer_norm, rows, weight[:128], bias[1:129]) == ["rows"]
    planned(monkeypatch, layer_norm, scattered(x, np.random.default_rng(0))[0], weight, bias)


@pytest.mark.slow
def test_lookups_counters_and_weights_for_lines_leave_a_row_in_registers(cuda, monkeypatch):
    for width in 80, 81:
        x, labels = sample((37, width)), np.arange(37) * 5 % width
        assert planned(monkeypatch, cross_entropy, x, labels) == ["rows"]
        assert "rows" in planned(monkeypatch, quantize, x, np.full((37, 1), 127, "f4"))
    for side in 6, 7:
        assert planned(monkeypatch, group_norm, sample((3, 8, side, side)), sample(8)) == ["rows"]


def test_a_row_that_is_read_again_in_another_order_is_not_taken_from_registers(cuda, monkeypatch):
    def flipped(x):
        return x[:, ::-1] - x.mean(-1, keepdims=True)

    assert planned(monkeypatch, flipped, sample((5, 40))) == ["general"]


def test_a_norm_may_write_over_its_input(cuda):
    x = sample((9, 1000))
    own = put(x)
    registry.transform(softmax)(own, out=own)
    assert_close(own.numpy(), softmax(widened(x)), scale=4)


@pytest.mark.parametrize("dtype", ["f4", "bfloat16"])
def test_a_norms_gradient_sums_its_weights_in_the_pass_that_writes_dx(cuda, monkeypatch, dtype):
    op = registry.transform(layer_norm)
    for shape in (700, 3), (3, 50, 64), (45, 197), (37, 768), (18, 4096), (1, 100):
        x, weight, bias = arguments(layer_norm, shape, dtype)
        dout = sample(shape, dtype, 7)
        with launches(monkeypatch) as made:
            got = on_device(op.grad)(x, weight, bias, dout)
        casts = [["general"]] * (dtype != "f4")
        assert list(map(list, made)) == [["rows", "columns"], *casts]
        for again, first in zip(on_device(op.grad)(x, weight, bias, dout), got, strict=True):
            assert_same(again, first)
        x, weight, dout = (widened(each).reshape(-1, shape[-1]) for each in (x, weight, dout))
        inverse = 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        normed, g = (x - x.mean(-1, keepdims=True)) * inverse, dout * weight
        dx = g - g.mean(-1, keepdims=True) - normed * (g * normed).mean(-1, keepdims=True)
        expected = (dx * inverse).reshape(shape), (dout * normed).sum(0), dout.sum(0)
        for own, exact in zip(got, expected, strict=True):
            assert_close(own, exact, scale=16 * np.abs(exact).max())


@pytest.mark.parametrize("function", [layer_norm, softmax])
def test_a_norm_allocates_only_its_result(cuda, function):
    op, args = registry.transform(function), list(map(put, arguments(function, (63, 1000))))
    with driver_calls() as calls:
        op(*args)
    assert (calls.count("cuLaunchKernel"), calls.count("cuMemFreeAsync")) == (1, 1)


def test_a_new_size_or_rank_compiles_nothing(cuda):
    op, loaded = registry.transform(layer_norm), None
    for shape in (1, 1), (5, 5), (3, 1), (2, 1, 9), (1, 40), (9,):
        args = list(map(put, arguments(layer_norm, shape)))
        op(*args)
        if len(shape) > 1:
            op.grad(*args, args[0])
        loaded = loaded or set(loader._loaded)
        assert set(loader._loaded) == loaded, shape


@pytest.mark.slow(but=["layer_norm-bfloat16"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in ("layer_norm", "rms_norm") for dtype in ("float32", "bfloat16")],
)
def test_a_norm_compiles_to_wide_accesses_and_spills_nothing(nvrtc, tmp_path, name, dtype):
    flags = [*TOOLCHAIN.flags(nvrtc, None), f"-I{fingerprint.INCLUDE}", "--ptxas-options=-v"]
    [spec] = definition_of(getattr(ops, name)).specs(DType(dtype), registry.Place.cuda, None)
    made = nvrtc.compile(TOOLCHAIN.write(spec, tmp_path), 90, flags)
    assert "warning" not in made.log
    assert set(re.findall(r"(\d+) bytes spill", made.log)) == {"0"}
    rows = made.ptx.decode().partition(f".entry {spec.symbol}_rows")[2]
    wide = re.findall(r"\b(ld|st)(?:\.global)?\.(?:v4\.[usfb]32|v2\.[usfb]64)", rows)
    arrays = len(definition_of(getattr(ops, name)).traits.arrays)
    assert (wide.count("ld"), wide.count("st")) == (4 * arrays, 4)  # each is read once
