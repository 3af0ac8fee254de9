import numpy as np
import pytest
from support.arrays import assert_close, assert_same, sample, summed_to, widened

from registry import RegistryError, ops
from registry.core.dtypes import FLOATS, USUAL

SHAPE = (4, 3, 5, 7)
MODES = [
    ("all", 1, (1,), ()),
    ("all", 1, (), ()),
    ("channel", 1, (3,), (3, 1, 1)),
    ("channel", 1, (1, 3, 1, 1), (3, 1, 1)),
    ("channel", -1, (7,), (7,)),
    ("channel", 0, (4,), (4, 1, 1, 1)),
    ("element", 1, (1, 3, 5, 7), (3, 5, 7)),
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("mode", "axis", "stored", "placed"), MODES)
def test_prelu_and_its_gradient(dtype, mode, axis, stored, placed, find):
    x, alpha, dout = sample(SHAPE, dtype), sample(stored, dtype, 1), sample(SHAPE, dtype, 2)
    x.flat[::9] = 0
    wide, slope, upstream = widened(x), widened(alpha).reshape(placed), widened(dout)
    y = find("prelu", dtype)(x, alpha, mode, axis)
    dx, dalpha = find("prelu_grad", dtype)(x, alpha, dout, mode, axis)
    assert y.dtype == dx.dtype == dalpha.dtype == x.dtype
    assert_close(y, np.where(wide > 0, wide, slope * wide))
    assert_close(dx, np.where(wide > 0, upstream, slope * upstream))
    terms = np.where(wide <= 0, wide * upstream, 0)
    assert_close(dalpha, summed_to(terms, placed).reshape(stored), scale=abs(terms).max())


def test_alpha_may_be_a_python_number():
    x = np.array([-2, 0, 3], np.float32)
    assert_same(ops.prelu(x, -0.5), np.float32([1, 0, 3]))
    dx, dalpha = ops.prelu_grad(x, -0.5, np.ones_like(x))
    assert_same(dx, np.float32([-0.5, -0.5, 1]))
    assert_same(dalpha, np.float32(-2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(3),), "one alpha"),
        ((np.ones(5), "channel"), "3 indices of axis 1"),
        ((np.ones(3), "channel", 4), "axis 4 is out of range"),
        ((np.ones(SHAPE), "element"), r"\(1, 3, 5, 7\)"),
        ((np.ones(1), "chanel"), "'all', 'channel' or 'element'"),
    ],
)
def test_prelu_refuses(arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        ops.prelu(np.ones(SHAPE), *arguments)
    assert isinstance(caught.value, RegistryError)


ALIGNMENTS = [
    ((2, 3, 4, 5), (3, 4), 1, (1, 3, 4, 1)),
    ((2, 3, 4, 5), (2, 1), 0, (2, 1, 1, 1)),
    ((2, 3, 4, 5), (4, 5), -1, (4, 5)),
    ((2, 3, 4), (4, 1, 1), 2, (4,)),
    ((2, 1, 4), (3, 1), -1, (3, 1)),
    ((2, 3), (2, 3), 0, (2, 3)),
    ((2, 3), (), -1, ()),
]


@pytest.mark.parametrize("dtype", USUAL)
@pytest.mark.parametrize(("large", "small", "axis", "placed"), ALIGNMENTS)
def test_elementwise_add(dtype, large, small, axis, placed, find):
    add = find("elementwise_add", dtype)
    x, y = sample(large, dtype), sample(small, dtype, 1)
    assert_same(add(x, y, axis), x + y.reshape(placed))
    if len(small) < len(large):
        assert_same(add(y, x, axis=axis), x + y.reshape(placed))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("large", "small", "axis", "placed"), ALIGNMENTS)
def test_elementwise_add_grad(dtype, large, small, axis, placed, find):
    x, y = sample(large, dtype), sample(small, dtype)
    dout = sample(np.broadcast_shapes(large, placed), dtype)
    kernel = find("elementwise_add_grad", dtype)
    for dx, dy in [kernel(x, y, dout, axis) for _ in ("bound", "warm")]:
        assert_close(dx, summed_to(dout, large), scale=9)
        assert_close(dy, summed_to(dout, placed).reshape(small), scale=9)
        assert not np.shares_memory(dx, dout)


@pytest.mark.parametrize(("small", "axis"), [((4, 1), -1), ((3, 4), 2), ((3,), 7), ((3,), -2)])
def test_elementwise_add_refuses(small, axis):
    with pytest.raises(ValueError, match=r"\(2, 3, 4\)"):
        ops.elementwise_add(np.ones((2, 3, 4)), np.ones(small), axis)


def test_gradients_refuse_a_wrong_dout_or_out_and_write_nothing():
    x, y, dout = np.ones((3, 1)), np.ones(4), np.ones((3, 4))
    with pytest.raises(ValueError, match="dout has shape"):
        ops.elementwise_add_grad(x, y, dout[:1])
    dx = np.full((3, 1), 7.0)
    for dy in (np.empty(1), np.empty(4, "f4"), np.broadcast_to(y, 4)):
        with pytest.raises(RegistryError, match=r"out\[1\]"):
            ops.elementwise_add_grad(x, y, dout, out=(dx, dy))
    assert (dx == 7).all()


def test_gradients_may_overwrite_their_inputs(find):
    dout = sample((30, 40), "float64")
    rows, columns = dout.sum(1, keepdims=True), dout.sum(0)
    dx, dy = find("elementwise_add_grad", "float64")(rows, columns, dout, out=(dout[:, :1], None))
    assert_close(dx, rows, scale=9)
    assert_close(dy, columns, scale=9)

    x, alpha = sample((9000, 5)), sample(5)
    dout = sample(x.shape, seed=1)
    expected = find("prelu_grad")(x, alpha, dout, "channel")
    find("prelu_grad")(x, alpha, dout, "channel", out=(dout, alpha))
    assert_same(dout, expected[0])
    assert_same(alpha, expected[1])


def test_the_gradient_of_empty_addends_of_one_shape():
    empty = np.ones((0, 3), "f4")
    assert [each.shape for each in ops.elementwise_add_grad(empty, empty, empty)] == [(0, 3)] * 2
