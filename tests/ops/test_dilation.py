"""Widely dilated convolutions, which go tap by tap."""

import numpy as np
import pytest
from support import windows
from support.arrays import sample
from support.convolutions import cases, check_epilogue
from support.targets import assert_near, pick

import registry
from registry import ops
from registry.ops._convolution import taps


def test_random_convolutions(target, monkeypatch):
    if target.name == "cuda":
        pytest.skip("CUDA has one kernel for every dilation")
    split, real = [], taps.split
    monkeypatch.setattr(taps, "split", lambda *args: split.append(1) or real(*args))
    for rng in cases(target, "float32", 24):
        groups, window = pick(rng, [1, 1, 2]), rng.choice([1, 3, 3, 5], 2)
        inputs, outputs = rng.choice([35, 48, 64]), rng.choice([3, 16, 20])
        size, dilation = rng.integers(1, 15, 2), rng.integers(6, 20, 2)
        x = sample((pick(rng, [1, 2]), groups * inputs, *size))
        weight = sample((groups * outputs, inputs, *window), seed=1) / 16
        margins = np.repeat(window // 2 * dilation, 2).reshape(2, 2)
        sums = windows.conv2d(x, weight, (1, 1), margins, dilation, groups)
        options = {"padding": "same", "dilation": dilation, "groups": groups}
        check_epilogue(target, "conv2d", (x, weight), options, sums, rng)
    assert len(split) > 3


def test_a_graph_follows_the_taps_that_each_size_reaches():
    g, weight = registry.Graph(), sample((20, 64, 3, 3), seed=1)
    x = g.input("x", [1, 64, None, None])
    g.output("y", g.call(ops.conv2d, x, weight, padding="same", dilation=6, activation="relu"))
    plan = registry.compile(g)
    for size in (8, 9), (3, 3), (6, 7), (7, 6), (13, 5), (40, 41), (9, 8):
        given = sample((1, 64, *size))
        exact = windows.conv2d(given, weight, margins=[(6, 6)] * 2, dilation=(6, 6))
        assert_near(plan.run({"x": given})["y"], np.maximum(exact, 0))
