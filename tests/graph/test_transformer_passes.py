"""Norms, reshapes around products and the forms of GELU, as exporters write them."""

import math

import numpy as np
import pytest
import scipy.special
from support.arrays import sample
from support.graphs import counts
from support.onnx_chains import Nodes

from registry import ops

TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def spelled_norm(m, x, axis, is_centred=True, by_reciprocal=False):
    if is_centred:
        x = m("Sub", x, m("ReduceMean", x, [axis]))
    square = m("Mul", x, x) if by_reciprocal else m("Pow", x, 2.0)
    root = m("Sqrt", m("Add", m("ReduceMean", square, [axis]), 1e-3))
    return m("Mul", m("Reciprocal", root), x) if by_reciprocal else m("Div", x, root)


def test_spelled_out_norms_are_one_node():
    m = Nodes()
    x = m.input(sample((2, 5, 40)) + 100)
    y = m("Add", m("Mul", spelled_norm(m, x, -1), sample(40, seed=1)), sample(40, seed=2))
    y = m("Mul", sample(40, seed=3), spelled_norm(m, y, 2, is_centred=False, by_reciprocal=True))
    assert counts(m.check(y)) == {"layer_norm": 1, "rms_norm": 1}


def test_a_norm_along_another_axis_is_left():
    m = Nodes()
    assert counts(m.check(spelled_norm(m, m.input(sample((2, 5, 5))), 1)))["mean"] == 2


@pytest.mark.parametrize("shape", [(1, 40, 7, 5), (2, 3, 1, 33), (1, 64, 4, 4)], ids=str)
def test_norms_of_channels_stay_in_blocks(shape):
    m, channels = Nodes(), shape[1]
    last = m("Transpose", m.input(sample(shape) + 9), perm=TO_LAST)
    y = m("LayerNormalization", last, sample(channels, seed=1), sample(channels, seed=2))
    y = spelled_norm(m, m("Transpose", y, perm=TO_FIRST), 1)
    y = m("Mul", sample((channels, 1, 1), seed=3), y)
    assert counts(m.check(y)) == {"channel_norm": 2}


def test_a_transpose_to_channels_last_reads_blocks():
    m = Nodes()
    x = m("Conv", m.input(sample((2, 32, 5, 3))), sample((32, 32, 1, 1), seed=1))
    y = m("MatMul", m("Transpose", x, perm=TO_LAST), sample((32, 32), seed=2))
    plan = m.check(m("Add", m("Transpose", y, perm=TO_FIRST), x))
    assert [step.op for step in plan.steps].count("reorder") == 2  # the input and the output


def test_an_epilogue_passes_through_reshapes():
    m = Nodes()
    x = m.input(sample((2, 7, 20)))
    y = m("Gemm", m("Reshape", x, [-1, 20]), sample((20, 20), seed=1), sample(20, seed=2))
    y = m("Relu", m("Add", m("Reshape", y, m("Shape", x)), x))
    assert counts(m.check(y)) == {"matmul": 1}


GELUS = {
    "op": lambda m, x: m("Gelu", x),
    "erf": lambda m, x: m("Mul", m("Mul", x, m("Add", m("Erf", m("Div", x, 2**0.5)), 1.0)), 0.5),
    "tanh": lambda m, x: m(
        "Mul",
        m("Mul", x, 0.5),
        m(
            "Add",
            m(
                "Tanh",
                m("Mul", m("Add", x, m("Mul", m("Pow", x, 3.0), 0.044715)), math.sqrt(2 / math.pi)),
            ),
            1.0,
        ),
    ),
}


@pytest.mark.parametrize("form", GELUS)
def test_gelu_in_an_epilogue_is_within_a_few_roundings(form):
    m, x = Nodes(), np.float32([*np.linspace(-9, 9, 20_001), -1e4, 1e4, 1e-20, np.nan])[:, None]
    y = GELUS[form](m, m("MatMul", m.input(x), np.ones((1, 1), "f4")))
    plan, x = m.check(y), x.astype("f8")
    gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    exact = x * (gate if form == "tanh" else scipy.special.ndtr(x))
    assert counts(plan) == {"matmul": 1}
    assert (abs(plan.run(m.inputs)[y] - exact) <= 4e-7 * abs(x))[:-1].all()


def test_gelu_in_an_epilogue_reaches_its_limits():
    x = np.float32([[-np.inf], [np.inf]])
    assert ops.matmul(x, np.ones((1, 1), "f4"), activation="gelu").tolist() == [[0], [np.inf]]
