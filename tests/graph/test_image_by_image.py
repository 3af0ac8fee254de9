"""A batch whose first layers run one image at a time gives what the whole batch gives."""

import numpy as np
import pytest
from support import windows
from support.arrays import sample
from support.graphs import Builder, counts, random_graph
from support.targets import assert_near, pick

import registry
from registry.graph.passes import PASSES, image_by_image
from registry.graph.plan import cache_of


@pytest.fixture
def eager(monkeypatch):
    """Every node that can goes image by image, however small."""
    monkeypatch.setattr(image_by_image, "_best_count", lambda net, nodes, images: len(nodes))


def test_large_tensors_go_by_image_and_large_weights_keep_the_batch():
    g, weights = registry.Graph(), [sample((64, 3, 3, 3)) / 9, sample((2048, 64, 4, 4)) / 99]
    y = g.call("conv2d", g.input("x", (None, 3, 96, 96)), weights[0], padding=1)
    g.output("y", g.call("conv2d", g.call("max_pool2d", y, 24), weights[1]))
    plan, arenas = registry.compile(g), []
    for images in 1, 6:
        x = sample((images, 3, 96, 96))[::-1]
        pooled = windows.conv2d(np.pad(x, [[0], [0], [1], [1]]), weights[0])
        pooled = pooled.reshape(images, 64, 4, 24, 4, 24)
        for _ in range(2):  # the second run skips the checks
            assert_near(plan.run({"x": x})["y"], windows.conv2d(pooled.max((3, 5)), weights[1]))
        assert (counts(plan)["max_pool2d"], counts(plan)["conv2d"]) == (images, images + 1)
        arenas.append(cache_of(plan).latest.arena_bytes)
    assert arenas[1] < 1.1 * arenas[0]
    assert "each of 6 images" in plan.explain()
    assert plan.run({"x": x[:1]})["y"].shape == (1, 2048, 1, 1)


def test_a_small_batch_stays_whole():
    g = Builder((4, 8, 6, 6))
    plan = g.finish(g.conv(g.conv(g.x)))
    assert counts(plan) == {"conv2d": 2}
    assert "refused: a batch of 4" in plan.explain()


CUBE = sample((4, 4, 4, 4), seed=9)
APART = [
    ("add", CUBE[:1]),
    ("add", CUBE[0]),
    ("mean", (-1, 2)),
    ("softmax", 1),
    ("transpose", (-4, 3, 1, 2)),
    ("pad", (0, 1, 0, 2, 0, 0, 1, 0)),
    ("resize", (4, 4, 7, 9)),
    ("resize", 6),
    ("resize", None, (1, 1, 2, 1.5), "linear"),
    ("matmul", CUBE[0, 0]),
    ("matmul", CUBE[0, 0, 0]),
    ("conv2d_transpose", CUBE, None, 2),
    ("avg_pool2d", 2),
]
#: Each keeps the size of the first axis.
MIXING = [
    ("add", CUBE),
    ("mean", 0),
    ("max", (-4, 1)),
    ("softmax", -4),
    ("transpose",),
    ("transpose", (1, 0, 2, 3)),
    ("pad", (1, 0, 0, 0, -1, 0, 0, 0)),
    ("resize", None, (1.2, 1, 1, 1), "linear"),
    ("matmul", CUBE),
    ("conv2d", CUBE[:, :, :1, :1], None, 1, 0, 1, 1, CUBE),
]


@pytest.mark.parametrize(
    ("call", "apart"), [*((each, True) for each in APART), *((each, False) for each in MIXING)]
)
def test_only_a_node_that_keeps_images_apart_goes_by_image(call, apart, eager):
    g, (op, *args) = Builder(CUBE.shape), call
    plan = g.finish(g.call(op, g.call("tanh", g.x), *args), passes=["image_by_image"])
    assert counts(plan)["tanh"] == 4
    assert (cache_of(plan).latest.launches[-1].node.op.name == "stack") == apart


def test_operands_that_hold_the_batch_on_another_axis_or_in_another_role(eager):
    g = Builder(CUBE.shape)
    rows = g.call("mean", g.x, (1, 2))  # its first axis meets x's third
    g.finish(
        g.call("add", g.x, rows),
        g.call("conv2d", g.x, g.x),
        g.call("conv2d", CUBE, g.x),
        g.call("matmul", rows, rows),
        g.call("matmul", g.call("sum", rows, 1), CUBE[0, 0]),
        g.call("concat", [g.x, CUBE], 1),
        g.x,
    )


def test_several_inputs_of_which_some_have_the_batch(eager):
    g = Builder((3, 8, 6, 6))
    g.feed |= {"z": sample((3, 8, 1, 1)), "k": sample((8, 1, 1)), "unread": sample((3, 2))}
    z, k, _ = (g.input(name, g.feed[name].shape) for name in ("z", "k", "unread"))
    y = g.conv(g.call("multiply", g.conv(g.x), z), window=1)
    plan = g.finish(g.call("subtract", g.call("max_pool2d", y, 2), k), g.reshape(z, (-1,)))
    assert (counts(plan)["conv2d"], counts(plan)["subtract"]) == (6, 1)


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [True, False])
def test_random_graphs_cut_anywhere(compiles, prebuilt, monkeypatch):
    if not compiles:
        monkeypatch.setenv("REGISTRY_NO_COMPILE", "1")
    looped, count = 0, 20 if compiles else 300
    for rng in map(np.random.default_rng, range(count)):
        monkeypatch.setattr(
            image_by_image, "_best_count", lambda _, nodes, n, r=rng: r.integers(len(nodes) + 3)
        )
        g, outputs = random_graph(rng, batches=(2, 3, 8))
        passes = pick(rng, [None, [name for name in PASSES if rng.random() < 0.7]])
        looped += cache_of(g.finish(*outputs, passes=passes)).latest.net.images > 1
    assert looped > count / 2
