"""Layers that run band by band give what they give on the whole image."""

import numpy as np
import pytest
from support import windows
from support.arrays import sample
from support.graphs import Builder, counts, random_graph
from support.targets import assert_near, pick

import registry
from registry.core.errors import ArgumentError
from registry.graph.passes import PASSES, row_bands
from registry.graph.plan import cache_of


@pytest.fixture
def eager(monkeypatch):
    """Bands cost nothing, and are single rows."""
    for name in "LARGE_BYTES", "LAUNCH_BYTES", "_WEIGHT_COST":
        monkeypatch.setattr(row_bands, name, 0)
    monkeypatch.setattr(row_bands, "_work", lambda node: 0)
    monkeypatch.setattr(row_bands, "BAND_BYTES", 1)
    monkeypatch.setattr(row_bands, "_ROWS_AT_ONCE", 1)


def test_a_wide_tensor_of_a_large_image_is_never_whole():
    g, wide, narrow = registry.Graph(), sample((64, 3, 3, 3)) / 9, sample((4, 64, 3, 3)) / 9
    y = g.call("relu", g.call("conv2d", g.input("x", (1, 3, None, None)), wide))
    g.output("y", g.call("conv2d", y, narrow, stride=2))
    plan = registry.compile(g)
    for side, is_banded in (40, False), (341, True):
        x = sample((1, 3, side, side))
        between = np.maximum(windows.conv2d(x, wide), 0)
        assert_near(plan.run({"x": x})["y"], windows.conv2d(between, narrow, (2, 2)))
        assert ("bands of rows" in plan.explain()) == is_banded
    assert cache_of(plan).latest.arena_bytes < between.size * 4 / 2


IMAGE, WEIGHT = sample((1, 8, 7, 7), seed=9), sample((8, 8, 3, 3), seed=8)
LOCAL = [
    ("add", IMAGE[0, 0, 0]),
    ("add", IMAGE[:, :, :1]),
    ("prelu", IMAGE[0, :, 0, 0], "channel"),
    ("conv2d", WEIGHT, None, 2, "same"),
    ("conv2d", WEIGHT, None, 1, (4, 3, 0, 1), 2),
    ("conv2d_transpose", WEIGHT, None, 3),
    ("max_pool2d", 2, 2, 0, 1, True),
    ("max_pool2d", 2, 2, "valid", 1, True),
    ("avg_pool2d", 4, 2, 1, 1, True, True),
    ("avg_pool2d", 4, 2, "same", 1, False, True),
    ("resize", None, 2),
    ("resize", (1, 8, 21, 7)),
]
#: These read far rows, or cannot be told which rows they are given.
WHOLE = [
    ("add", IMAGE),
    ("add", IMAGE[0, 0, :, :1]),
    ("elementwise_add", IMAGE[0, 0, 0], 2),
    ("prelu", IMAGE[0, 0, 0], "channel", 2),
    ("conv2d", WEIGHT, None, 1, 3),
    ("conv2d_transpose", WEIGHT, None, 2),
    ("conv2d_transpose", WEIGHT, None, 3, (1, 0, 0, 0), (1, 0)),
    ("resize", None, 1.5),
    ("resize", None, 2, "linear"),
    ("resize", None, 2, "nearest", "asymmetric", "ceil"),
    ("softmax", 2),
    ("transpose", (0, 1, 3, 2)),
]


@pytest.mark.parametrize(
    ("call", "local"), [*((each, True) for each in LOCAL), *((each, False) for each in WHOLE)]
)
def test_only_a_node_that_reads_nearby_rows_goes_by_band(call, local, eager):
    g, (op, *args) = Builder(IMAGE.shape), call
    plan = g.finish(g.call(op, g.call("tanh", g.x), *args), passes=["row_bands"])
    assert (counts(plan)["tanh"] > 1) == local


def test_a_tensor_that_is_also_needed_whole_ends_a_run(eager):
    g = Builder(IMAGE.shape)
    first, second, third = (g.conv(g.conv(g.x)) for _ in range(3))
    gated = g.call("multiply", g.conv(second), g.call("mean", second, (2, 3), True))
    plan = g.finish(first, g.conv(first), gated, g.call("conv2d", third, third, padding=3))
    assert cache_of(plan).latest.net.has_bands


def random_layer(rng, g, x):
    window, gap, stride = (tuple(rng.integers(1, most, 2)) for most in (5, 3, 4))
    padding = pick(rng, [0, "same", "valid", tuple(rng.integers(3, size=4))])
    groups, flags = pick(rng, [1, 2, 16]), [*map(bool, rng.integers(2, size=3))]
    weight = sample((16, 16 // groups, *window), seed=rng.integers(99)) / 30
    kind = rng.integers(9)
    if kind == 0:
        return g.call("add", x, g.conv(g.conv(x, 24, 16), 16, 24, pick(rng, [1, 3, 5])))
    if kind == 1:
        return g.call("concat", [g.conv(x, 8, 16, 1), g.conv(x, 8, 16)], 1)
    choices = [
        ("conv2d", x, weight, None, stride, padding, gap, groups),
        ("conv2d_transpose", x, weight, None, window, 0, 0, 1, groups),
        ("max_pool2d", x, window, stride, pick(rng, ["same", 0]), 1, flags[0]),
        ("avg_pool2d", x, 3, stride, pick(rng, ["same", 0, 1]), 1, *flags[1:]),
        ("resize", x, None, tuple(rng.integers(1, 3, 2))),
    ]
    return g.call(*pick(rng, choices))


@pytest.mark.slow
def test_random_windows_in_bands_of_any_height(eager, prebuilt, monkeypatch):
    banded = 0
    for rng in map(np.random.default_rng, range(200)):
        monkeypatch.setattr(row_bands, "_ROWS_AT_ONCE", pick(rng, [1, 2, 4]))
        monkeypatch.setattr(row_bands, "_MOST_BANDS", int(rng.integers(2, 7)))
        g = Builder((pick(rng, [1, 1, 2]), 16, rng.integers(9, 40), rng.integers(9, 20)))
        y = g.x
        for _ in range(rng.integers(2, 5)):
            y = random_layer(rng, g, y)
        try:
            g.output("whole", y)
            registry.compile(g, passes=[]).run(g.feed)
        except ArgumentError:  # the image ran out
            continue
        banded += cache_of(g.finish()).latest.net.has_bands
    assert banded > 120


@pytest.mark.slow
def test_random_graphs_with_any_other_passes(eager, prebuilt, monkeypatch):
    monkeypatch.setenv("REGISTRY_NO_COMPILE", "1")
    banded = 0
    for rng in map(np.random.default_rng, range(200)):
        g, outputs = random_graph(rng)
        passes = [name for name in PASSES if name == "row_bands" or rng.random() < 0.7]
        banded += cache_of(g.finish(*outputs, passes=passes)).latest.net.has_bands
    assert banded > 80
