"""Each pass, by its steps and its values, where it must fire and where it must not."""

import numpy as np
import pytest
from support import windows
from support.arrays import sample, widened
from support.graphs import Builder, assert_same_values, counts, random_graph
from support.targets import assert_near

import registry
from registry import ops
from registry.backends.cpu.features import usable_isas
from registry.graph.passes import PASSES
from registry.graph.plan import cache_of
from registry.graph.source import source_of

ONLY = ["conv_concat_activation"]
ACTIVATIONS = [
    *[(name, {}) for name in "abs sqrt relu relu6 sigmoid tanh swish mish hard_swish".split()],
    ("hard_sigmoid", {"slope": 0.3, "offset": 0.4}),
    ("leaky_relu", {"slope": 0.2}),
    ("gelu", {}),
    ("gelu", {"approximate": True}),
    ("clip", {"min": -0.25, "max": 0.5}),
]


@registry.transform
def bump(x, *, width=1.0):
    return 1 / (1 + (x / width) ** 2)


@pytest.mark.slow(but=["relu", "hard_sigmoid", "gelu0", "bump"])
@pytest.mark.parametrize(
    ("op", "options"),
    cases := [*ACTIVATIONS, (bump, {"width": 0.5})],
    ids=[getattr(op, "__name__", op) for op, _ in cases],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_activation_moves_into_the_convolutions(op, options):
    g, function = Builder(), getattr(ops, op) if isinstance(op, str) else op
    weights = [sample((n, 8, 1, 1), seed=n) / 16 for n in (5, 16)]
    joined = g.call("concat", [g.call("conv2d", g.x, each) for each in weights], 1)
    plan = g.finish(g.call(op, joined, **options), passes=ONLY)
    assert [step.op for step in plan.steps if step.op != "copy"] == ["conv2d"] * 2 + ["concat"] * 2
    exact = function.__wrapped__(windows.conv2d(g.feed["x"], np.concatenate(weights)), **options)
    assert_same_values(plan.run(g.feed)["y0"], exact)


def test_activations_that_an_exporter_spelled_out_move_too():
    for gate in (
        lambda g, x: g.call("sigmoid", x),
        lambda g, x: g.call("clip", g.call("add", x, 3), 0, 6),
    ):
        g = Builder()
        joined = g.call("concat", [g.conv(g.x, window=1), g.conv(g.x, window=1)], 1)
        y = g.call("divide", g.call("multiply", joined, gate(g, joined)), 6)
        assert counts(g.finish(y, passes=ONLY)).keys() <= {"conv2d", "concat", "copy"}


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -1, -3])
def test_one_to_eight_branches_on_every_axis(axis):
    for branches in range(1, 9):
        for passes in (ONLY, None):
            g = Builder((2, 8, 5, 6))
            joined = g.call("concat", [g.conv(g.x, 16, window=1) for _ in range(branches)], axis)
            found = counts(g.finish(g.call("relu", joined), passes=passes))
            assert (found["conv2d"], found["relu"]) == (branches, 0)
            assert found["concat"] == (branches if passes else 0)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("a conv is an output", "is a graph output"),
        ("a conv has another reader", "is also read by exp"),
        ("the concat is an output", "is a graph output"),
        ("the concat has another reader", "is also read by exp"),
        ("an input is no conv", "is not a convolution's result"),
        ("a bound is not constant", "a bound that is not constant"),
    ],
)
def test_where_the_concat_pass_must_not_fire(case, reason):
    g = Builder()
    g.feed["low"], low = np.float32(0.1), g.input("low", ())
    first, second = g.conv(g.x), g.x if "no conv" in case else g.conv(g.x)
    joined = g.call("concat", [first, second], 1)
    last = g.call("maximum", joined, low if "bound" in case else 0.1)
    needed = joined if "concat" in case else first
    extra = [needed] if "output" in case else [g.call("exp", needed)] if "reader" in case else []
    plan = g.finish(last, *extra, passes=ONLY)
    assert counts(plan)["maximum"] == 1
    assert any("refused" in line and reason in line for line in plan.explain().splitlines())


def test_an_activation_is_composed_with_the_convs_own_and_applied_once():
    g = Builder()
    twice = g.conv(g.x, activation="tanh")
    joined = g.call("concat", [twice, g.conv(g.x, activation="relu"), twice], 1)
    assert counts(g.finish(g.call("sigmoid", joined), passes=ONLY)).keys() <= {
        "conv2d",
        "concat",
        "copy",
    }


def test_scales_shifts_a_residual_and_an_activation_become_one_step():
    g, by_channel = Builder(), sample((8, 1, 1), seed=5)
    y = g.call("multiply", by_channel, g.call("subtract", 0.5, g.conv(g.x)))
    y = g.call("divide", g.call("elementwise_add", y, by_channel.ravel(), axis=1), 3)
    y = g.call("add", g.x, y)
    gate = g.call("clip", g.call("add", y, 3), 0, 6)
    plan = g.finish(g.call("divide", g.call("multiply", y, gate), 6))
    assert counts(plan) == {"conv2d": 1}
    assert "+residual +add+clip+multiply+divide" in plan.explain()


def test_scales_fold_into_transposed_convolutions_and_products():
    g = Builder()
    y = g.call("conv2d_transpose", g.x, sample((8, 3, 2, 2)), groups=2)
    y = g.reshape(g.call("multiply", y, sample((6, 1, 1))), (6, -1))
    y = g.call(
        "add", g.call("multiply", g.call("matmul", y, sample((49, 6))), sample(6)), sample(6)
    )
    y = g.call("multiply", y, sample((6, 1)))  # by row, so it is no bias
    assert counts(g.finish(y)) == {"conv2d_transpose": 1, "matmul": 1, "multiply": 1}


needs_vector_blocks = pytest.mark.skipif(
    usable_isas()[-1] not in ("avx2", "avx512"), reason="only AVX2 and AVX-512 scale as they read"
)


@needs_vector_blocks
@pytest.mark.parametrize("passes", [None, ["conv_input_scale"]])
@pytest.mark.parametrize("shape", [(1, 8, 6, 6), (3, 21, 2, 5), (2, 300, 13, 17), (1, 1, 3, 1)])
def test_a_gate_and_a_batch_norm_move_into_the_next_convolutions_load(shape, passes):
    g, channels = Builder(shape), shape[1]
    scale, shift = sample((channels, 1, 1), seed=1), sample((1, channels, 1, 1), seed=2)
    gated = g.call("multiply", g.call("mean", g.x, (2, 3), True), g.x)
    normed = g.call("relu6", g.call("add", g.call("multiply", g.x, scale), shift))
    first = g.conv(gated, channels, channels, 1, residual=g.x, activation="relu")
    plan = g.finish(first, g.conv(normed, 40, channels, 1), passes=passes)
    assert channels == 1 or counts(plan).keys() <= {"mean", "conv2d", "copy"}
    x = widened(g.feed["x"])
    weight, bias = source_of(g).calls[-1][1][1:]
    exact = windows.conv2d(np.clip(x * scale + shift, 0, 6), weight) + bias[:, None, None]
    assert_near(plan.run(g.feed)["y1"], exact)


@needs_vector_blocks
@pytest.mark.parametrize("case", ["output", "residual", "window", "padding", "stride", "pixels"])
def test_where_a_scale_must_stay_before_its_convolution(case):
    g = Builder()
    scaled = g.call("add", g.x, sample((1, 6, 6) if case == "pixels" else (8, 1, 1)))
    options = {"residual": scaled, "padding": 1, "stride": 2}
    weight = sample((8, 8, *[3 if case == "window" else 1] * 2))
    y = g.call(
        "conv2d", scaled, weight, **{name: options[name] for name in options.keys() & {case}}
    )
    assert counts(g.finish(y, *[scaled] * (case == "output")))["add"] == 1


def test_fusion_never_drops_a_needed_value():
    g = Builder()
    c = g.conv(g.x)
    plan = g.finish(
        g.call("add", g.call("relu", c), c), passes=["conv_residual", "conv_activation"]
    )
    assert counts(plan)["relu"] == counts(plan)["add"] == 1
    for second in (lambda g, c: c, lambda g, c: g.call("add", g.call("relu", c), c)):
        g = Builder()
        c = g.conv(g.x)
        assert counts(g.finish(g.call("relu", c), second(g, c)))["relu"] == 1


def test_folding_leaves_shared_weights_alone():
    g, weight = Builder(), sample((8, 8, 3, 3))
    scaled = g.call("multiply", g.call("conv2d", g.x, weight), sample((8, 1, 1)))
    plan = g.finish(scaled, g.call("conv2d", g.x, weight))
    assert counts(plan) == {"conv2d": 2}
    assert_near(plan.run(g.feed)["y1"], windows.conv2d(g.feed["x"], weight))


def test_a_conv_plus_its_own_input_leaves_that_intact():
    g, weight = Builder(), sample((8, 8, 3, 3))
    plan, x = (
        g.finish(g.call("add", g.call("conv2d", g.x, weight, padding=1), g.x)),
        sample((1, 8, 6, 6)),
    )
    exact = windows.conv2d(x, weight, margins=[(1, 1)] * 2) + widened(x)
    assert_near(plan.run(g.feed)["y0"], exact)
    assert np.array_equal(g.feed["x"], x)


def test_constants_are_folded_and_dead_code_dropped():
    g = Builder()
    g.conv(g.x)
    y = g.call("add", g.x, g.call("exp", g.call("transpose", sample((6, 6)))))
    assert counts(g.finish(y, passes=["constant_folding", "dead_code"])) == {"add": 1}


def test_a_call_on_numbers_alone():
    g = Builder()
    assert g.finish(g.call("add", 1, 2.5), passes=ONLY).run(g.feed)["y0"] == 3.5


def test_a_network_is_reordered_once_at_each_end_and_reuses_its_buffers():
    g = Builder((1, 16, 16, 16))
    y = g.x
    for _ in range(6):
        halves = g.call("split", g.conv(y, 32, 16), 2, axis=1)
        y = g.call("add", halves[0], g.call("max_pool2d", halves[1], 3, 1, 1))
    plan = g.finish(y)
    assert [step.op for step in plan.steps] == [
        "reorder",
        *["conv2d", "max_pool2d", "add"] * 6,
        "reorder",
    ]
    assert cache_of(plan).latest.arena_bytes <= 5 * g.feed["x"].nbytes


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [True, False])
def test_random_graphs_give_the_same_with_any_passes(compiles, prebuilt, monkeypatch):
    if not compiles:
        monkeypatch.setenv("REGISTRY_NO_COMPILE", "1")
    for rng in map(np.random.default_rng, range(30 if compiles else 300)):
        g, outputs = random_graph(rng)
        g.finish(
            *outputs,
            passes=None if rng.random() < 0.6 else [name for name in PASSES if rng.random() < 0.6],
        )


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("half", [6, 27, 48])
def test_channel_shuffles_become_picks(groups, half):
    for passes in (None, ["channel_shuffle"]):
        g = Builder((2, 8, 5, 6))
        y = g.conv(g.x, 2 * half, window=1)
        for _ in range(3):
            parts = g.call("split", y, 2, 1)
            y = g.call("concat", [parts[0], g.conv(parts[1], half, half, 1)], 1)
            y = g.call("transpose", g.reshape(y, (2, groups, -1, 5, 6)), (0, 2, 1, 3, 4))
            y = g.reshape(y, (2, -1, 5, 6))
        plan = g.finish(y, g.call("concat", [parts[0], parts[0]], 2), passes=passes)
        assert "transpose" not in counts(plan)
        assert sum(step.symbol.endswith("_channels") for step in plan.steps) == 4
