"""LSTM, GRU and RNN, beside ONNX Runtime."""

import numpy as np
import pytest
from support.arrays import sample
from support.onnx_nodes import Given, assert_agrees, one_node, onnxs_own, ours

import registry

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(kind, steps, batch, size, lengths=None, peepholes=False, dtype="f4", **attributes):
    ways, rng = 1 + (attributes.get("direction") == "bidirectional"), np.random.default_rng(0)
    rows, states = GATES[kind] * size, 1 + (kind == "LSTM")

    def draw(*shape):
        return (rng.standard_normal(shape) / shape[-1] ** 0.5).astype(dtype)

    operands = [draw(ways, rows, 5), draw(ways, rows, size), draw(ways, 2 * rows)]
    operands += [lengths and Given(np.int32(lengths))]
    operands += [Given(draw(ways, batch, size)) for _ in range(states)]
    operands += [draw(ways, 3 * size)] * peepholes
    x = 3 * draw(steps, batch, 5)
    return one_node(kind, x, *operands, outputs=1 + states, hidden_size=size, **attributes)


def test_a_reverse_lstm_starts_each_item_at_its_own_end(place):
    proto, inputs = layer("LSTM", 3, 2, 4, [3, 2], direction="bidirectional")
    assert_agrees(proto, inputs, place)
    y = ours(proto, inputs, place)[0]
    inputs["c0"][2, 1] = np.nan  # the padding
    assert np.array_equal(ours(proto, inputs, place)[0], y)
    assert not y[2, :, 1].any()


@pytest.mark.slow(but=["LSTM-0"])
@pytest.mark.parametrize(("kind", "linear"), [("LSTM", 0), ("GRU", 0), ("GRU", 1), ("RNN", 0)])
def test_every_tile_of_the_batch_and_the_hidden_units(kind, linear):
    options = {"linear_before_reset": linear} if kind == "GRU" else {}
    for batch, size in zip(range(1, 10), [1, 7, 15, 16, 17, 33, 8, 50, 3], strict=True):
        lengths = [1 + k % 4 for k in range(batch)] if batch % 2 else None
        assert_agrees(*layer(kind, 4, batch, size, lengths, direction="bidirectional", **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"peepholes": True, "clip": 0.7, "input_forget": 1, "direction": "reverse"}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3]}),
    ],
)
def test_options(kind, options, place):
    if "activations" in options:
        options = options | {"activation_beta": [0.4]}
    assert_agrees(*layer(kind, 5, 3, 37, [5, 1, 4], **options), place)


@pytest.mark.slow
def test_float64():
    assert_agrees(*layer("LSTM", 3, 2, 9, dtype="f8"), reference=onnxs_own)


def test_threads_give_the_same_bits(threads):
    case, results = layer("LSTM", 3, 13, 130), []
    for count in 1, 3:
        threads(count)
        results.append(ours(*case))
    assert all(map(np.array_equal, *results))


def test_no_steps_leave_the_states_as_they_were():
    proto, inputs = layer("LSTM", 0, 2, 4)
    y, hidden, state = ours(proto, inputs)
    assert y.shape == (0, 1, 2, 4)
    assert np.array_equal(hidden, inputs["c5"])
    assert np.array_equal(state, inputs["c6"])


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ([sample((1, 8, 4)), sample((1, 8, 2))], "do not fit"),
        ([sample((1, 8, 5)), sample((1, 8, 2)), None, np.int32([3])], "length for each of 2"),
        ([sample((1, 8, 5)), sample((1, 8, 2)), None, None, sample((1, 1, 2))], "first states"),
    ],
)
def test_operands_that_do_not_fit_are_refused(operands, message):
    with pytest.raises(registry.RegistryError, match=message):
        ours(*one_node("LSTM", sample((3, 2, 5)), *operands))
