"""A stage's loops for interleaved channels, and for results too large to cache, on each ISA."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, fenced, sample, widened

import registry
from registry.backends.cpu import streaming

WIDTHS = 1, 7, 16, 17, 64, 85, 333


def channels_formula(count):
    def mixed(x):
        parts = [x[..., k] for k in range(count)]
        return np.stack([np.maximum(parts[k - 1], -parts[k]) for k in range(count)], -1)

    return mixed


@pytest.mark.slow(but=["avx2-f4-3", "avx512-f4-3", "neon-f4-3"])
@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "u1", "i2"])
def test_channels_are_parted_and_joined_in_registers(isa, count, dtype):
    formula = channels_formula(count)
    kernel = registry.lookup(registry.transform(formula), dtype=dtype, isa=isa)
    assert "channel_in0(" in kernel.source
    assert "join_out0(" in kernel.source
    for width in WIDTHS:
        x = sample((3, width, count), dtype, width)
        wider, planes = sample((3, width, count + 1), dtype), np.moveaxis(x, -1, 0).copy()
        for each in fenced(x, True), fenced(x, False), x[:, ::2], wider, np.moveaxis(planes, 0, -1):
            assert_same(kernel(each), formula(each))


def test_pairs_beside_other_operands_and_a_sum(isa):
    def formula(x, scale, shift):
        even, odd = x[:, ::2] * scale, x[:, 1::2] + shift
        return even - odd, (even * odd).sum(-1), np.stack([odd, even], -1)

    kernel = registry.lookup(registry.transform(formula), isa=isa)
    for width in WIDTHS[1:]:
        args = fenced(sample((5, 2 * width)), True), sample((5, 1), seed=1), sample(width, seed=2)
        for got, exact in zip(kernel(*args), formula(*map(widened, args)), strict=True):
            assert_close(got, exact, scale=4 * np.abs(exact).max())


def stencil(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] - u[1:-1, :-2], u[1:-1, 2:] * 2


def with_column_sums(u):
    shifted = u - u.max(-1, keepdims=True)
    return shifted, shifted.min(0)


def pixels(u):
    return (np.stack([u, -u, u + 1], -1),)


@pytest.mark.slow(but=["avx2-stencil-f4", "avx512-stencil-f4"])
@pytest.mark.parametrize(
    ("formula", "dtype"),
    [(stencil, "f4"), (with_column_sums, "f4"), (pixels, "f4"), (stencil, "f2"), (stencil, "f8")],
)
def test_rows_of_any_alignment_are_written_past_the_cache(isa, formula, dtype, monkeypatch):
    monkeypatch.setattr(streaming, "_CACHED", 0)
    monkeypatch.setattr(streaming, "_CACHE_BYTES", 0)
    kernel = registry.lookup(registry.transform(lambda u: formula(u)), dtype=dtype, isa=isa)
    for width in 18, 19, 34, 66, 100, 273, 531:
        u = sample((70, width), dtype, width)
        expected = formula(widened(u))
        for skipped, gap in (0, 0), (1, 0), (6, 0), (0, 16), (2, 3):
            rooms = [_room(each.astype(dtype), skipped, gap) for each in expected]
            kernel(u, out=tuple(view for view, _ in rooms))
            for (view, memory), exact in zip(rooms, expected, strict=True):
                assert_close(view, exact, scale=32)
                view[...] = 77
                assert (memory == 77).all()


def _room(like, skipped, gap):
    """A view that starts some elements past a cache line, with gaps after its rows; its memory."""
    pitch = like[0].size + gap
    memory = np.full(len(like) * pitch + 128, 77, like.dtype)
    start = -memory.ctypes.data % 64 // like.itemsize + skipped
    rows = memory[start:][: len(like) * pitch].reshape(len(like), pitch)
    return rows[:, : like[0].size].reshape(like.shape), memory


def test_a_large_result_is_the_same_in_memory_that_an_earlier_one_gave_back():
    op, u = registry.transform(lambda u: u[2:, 1:] - u[:-2, :-1]), sample((4200, 1002))
    for _ in range(4):
        assert_same(op(u := -u), u[2:, 1:] - u[:-2, :-1])
