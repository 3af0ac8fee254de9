"""Convolutions of every geometry, among the neighbours that passes fuse into them."""

import numpy as np
import pytest
from support import windows
from support.arrays import sample
from support.graphs import Builder, counts
from support.targets import assert_near, pick

from registry.backends import loader
from registry.graph.passes import image_by_image, row_bands


@pytest.mark.parametrize("dilation", [2, (1, 3)], ids=str)
def test_a_dilated_1x1_convolution_after_a_channel_gate(dilation, place):
    g, gate, weight = Builder((1, 16, 14, 14)), sample((1, 16, 1, 1)), sample((16, 16, 1, 1))
    g.feed["s"] = gate
    gated = g.call("multiply", g.x, g.input("s", gate.shape))
    plan = g.finish(g.call("conv2d", gated, weight, dilation=dilation), place=place)
    assert_near(plan.run(g.feed)["y0"], windows.conv2d(g.feed["x"] * gate, weight))
    assert counts(plan)["conv2d"] == 1


def by_channel(g, rng, shape):
    """A constant or an input that broadcasts to the shape, mostly along its channels."""
    n, c, h, w = shape
    own = pick(rng, [(c, 1, 1), (1, c, 1, 1), (1, c, 1, 1), (n, c, 1, 1), (), (w,), (h, 1), shape])
    array = sample(own, seed=int(rng.integers(99))) / 3
    if rng.random() < 0.5:
        return array
    g.feed[name := f"s{len(g.feed)}"] = array
    return g.input(name, own)


def neighbours(g, rng, x, shape):
    for op in "multiply", "add", "relu":
        if rng.random() < 0.6:
            x = g.call(op, x, *([] if op == "relu" else [by_channel(g, rng, shape)]))
    return x


def convolution(g, rng, x, shape):
    """With windows of one tap in most axes, since those are what passes make assumptions about."""
    n, channels, *sizes = shape
    groups = pick(rng, [1, 1, 1, channels, 2 - channels % 2])
    outputs = groups * pick(rng, [1, 3, 16] if groups < 3 else [1, 2])
    window, stride, dilation = (
        np.array([pick(rng, choices) for _ in "hw"])
        for choices in ([1, 1, 1, 1, 2, 3], [1, 1, 1, 1, 2, 3], [1, 1, 2, 3])
    )
    span = (window - 1) * dilation + 1
    margins = rng.integers(0, 3, (2, 2)) * (rng.random() < 0.3)
    options = {"stride": tuple(stride), "dilation": tuple(dilation), "groups": groups}
    if rng.random() < 0.2:
        op, weight = "conv2d_transpose", (channels, outputs // groups, *window)
        margins, sizes = margins * 0, (np.array(sizes) - 1) * stride + span
    else:
        op, weight = "conv2d", (outputs, channels // groups, *window)
        margins[:, 1] += np.maximum(span - sizes - margins.sum(1), 0)
        sizes = (sizes + margins.sum(1) - span) // stride + 1
    bias = sample(outputs) if rng.random() < 0.5 else None
    y = g.call(op, x, sample(weight) / 9, bias, padding=margins.ravel().tolist(), **options)
    return y, (n, outputs, *map(int, sizes))


@pytest.mark.parametrize("in_pieces", [False, True])
def test_fused_graphs_agree_with_unfused_ones(in_pieces, monkeypatch):
    monkeypatch.setattr(loader, "can_compile", lambda place: False)  # or each graph would compile
    if in_pieces:  # even these small images then run one at a time, and in bands
        for module, name, value in [
            (image_by_image, "CACHE_BYTES", 0),
            (image_by_image, "LAUNCH_BYTES", 0),
            (row_bands, "LARGE_BYTES", 0),
            (row_bands, "BAND_BYTES", 1024),
            (row_bands, "LAUNCH_BYTES", 0),
            (row_bands, "_WEIGHT_COST", 0),
        ]:
            monkeypatch.setattr(module, name, value)
    for rng in map(np.random.default_rng, range(60)):
        shape = tuple(pick(rng, each) for each in ([1, 2], [1, 5, 16, 24], [1, 5, 17], [1, 5, 30]))
        x = (g := Builder(shape)).x
        for _ in range(2):
            x, shape = convolution(g, rng, neighbours(g, rng, x, shape), shape)
        g.finish(neighbours(g, rng, x, shape))
