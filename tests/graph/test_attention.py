"""Attention in the forms that exporters write: one launch, and the unfused graph's result."""

import numpy as np
import pytest
from onnx import helper
from support.arrays import assert_same, sample
from support.graphs import assert_same_values, counts
from support.onnx_chains import Nodes

import registry
from registry.graph.plan import cache_of

LOWEST = np.finfo("f4").min


class Model(Nodes):
    """An ONNX model of q, k and v."""

    def __init__(self, batch=2, heads=3, queries=70, keys=110, depth=20, columns=24, groups=None):
        super().__init__()
        shapes = (
            (heads, queries, depth),
            (groups or heads, keys, depth),
            (groups or heads, keys, columns),
        )
        for seed, (name, shape) in enumerate(zip("qkv", shapes, strict=True)):
            self.inputs[name] = sample((batch, *shape), seed=seed) / 3
        self.rng = np.random.default_rng(0)

    def mask(self, *shape):
        return self.input(self.rng.random(shape) < 0.7)

    def scores(self):
        return self("MatMul", "q", self("Transpose", "k", perm=[0, 1, 3, 2]))

    def positions(self, name, axis):
        size = self("Gather", self("Shape", name), axis)
        return self("Range", 0, size, 1)

    def causal(self):
        return self(
            "LessOrEqual", self.positions("k", 2), self("Unsqueeze", self.positions("q", 2), [1])
        )

    def attended(self, scores, guard=False, v="v"):
        weights = self("Softmax", scores, axis=-1)
        if guard:
            weights = self("Where", self("IsNaN", weights), 0.0, weights)
        return self("MatMul", weights, v)

    def check(self, y, place="cpu", opset=20):
        plan = super().check(y, place, opset)
        assert counts(plan)["attention"] == 1
        assert not {"matmul", "softmax"} & counts(plan).keys()
        return plan


def rows_masked(m):
    """Some queries may see nothing at all."""
    return m("And", m.mask(2, 1, 70, 1), m.mask(110))


def scaled_before(m):
    k = m(
        "Reshape", m("Transpose", m("Reshape", "k", [6, 110, 20]), perm=[0, 2, 1]), [2, 3, 20, 110]
    )
    return m.attended(m("MatMul", m("Mul", "q", 0.4), m("Mul", m.input(np.float32([0.6])), k)))


def heads_in_the_batch(m):
    q, k, v = (m("Reshape", x, [6, *m.inputs[x].shape[2:]]) for x in "qkv")
    scores = m("Reshape", m("MatMul", q, m("Transpose", k, perm=[0, 2, 1])), [2, 3, 70, 110])
    masked = m("Add", scores, m.input(sample((2, 1, 1, 110))))
    return m.attended(m("Reshape", masked, [6, 70, 110]), v=v)


def like_gpt2(m):
    padding = m("Where", m("And", m.causal(), m.mask(2, 1, 1, 110)), 0.0, float(LOWEST))
    return m.attended(
        m("Add", m("Where", m.causal(), m("Div", m.scores(), 8.0), float(LOWEST)), padding)
    )


FORMS = {
    "bare": lambda m: m.attended(m.scores()),
    "scaled after": lambda m: m.attended(m("Mul", -3.0, m("Div", m.scores(), 4.5))),
    "scaled before": scaled_before,
    "a bias for each head": lambda m: m.attended(
        m("Add", m.input(sample((3, 70, 110))), m.scores())
    ),
    "a bias for each query": lambda m: m.attended(m("Add", m.scores(), m.input(sample((70, 1))))),
    "an expanded mask": lambda m: m.attended(
        m("Add", m.scores(), m("Expand", m.input(sample((2, 1, 1, 110))), [2, 3, 70, 110]))
    ),
    "a full mask of bools": lambda m: m.attended(
        m("Where", m.mask(2, 3, 70, 110), m.scores(), -np.inf)
    ),
    "filled where either": lambda m: m.attended(
        m("Where", m("Or", m("Not", m.causal()), m("Not", m.mask(110))), -1e4, m.scores())
    ),
    "masked rows give NaN": lambda m: m.attended(m("Where", rows_masked(m), m.scores(), -np.inf)),
    "guarded rows give zeros": lambda m: m.attended(
        m("Add", m.scores(), m("Where", rows_masked(m), 0.0, -np.inf)), guard=True
    ),
    "lowest rows give the mean": lambda m: m.attended(
        m("Where", rows_masked(m), m.scores(), float(LOWEST))
    ),
    "capped": lambda m: m.attended(m("Mul", m("Tanh", m("Div", m.scores(), 5.0)), 5.0)),
    "heads in the batch": heads_in_the_batch,
    "like GPT-2": like_gpt2,
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    m = Model()
    m.check(FORMS[form](m))


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("form", ["guarded rows give zeros", "like GPT-2", "capped"])
def test_forms_on_cuda(form, cuda):
    m = Model(columns=130 if form == "capped" else 24)
    m.check(FORMS[form](m), "cuda")


@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1), (1, 300, 64, 64), (3, 97, 7, 80), (17, 5, 300, 3), (200, 200, 32, 70)],
    ids=str,
)
def test_sizes_against_float64_on_any_threads(sizes, threads):
    m = Model(1, 2, *sizes)
    y = m.attended(m("Where", m.causal(), m("Mul", m.scores(), 0.25), -1.0))
    plan, (q, k, v) = m.check(y), (m.inputs[name].astype("f8") for name in "qkv")
    scores = np.where(np.tri(*sizes[:2], dtype=bool), q @ k.mT / 4, -1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    threads(1)
    alone = plan.run(m.inputs)[y]
    assert_same_values(alone, weights / weights.sum(-1, keepdims=True) @ v)
    threads(3)
    assert_same(plan.run(m.inputs)[y], alone)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize(("name", "value"), [("q", np.nan), ("k", np.inf), ("v", np.nan)])
def test_a_masked_nan_goes_where_it_would_unfused(name, value, guard):
    m = Model(1, 2, 200, 200)
    m.inputs[name][0, 1, 190, 3] = value
    m.check(m.attended(m("Add", m.scores(), m("Where", m.causal(), 0.0, -np.inf)), guard))


def test_the_lowest_float_on_every_score_gives_the_mean():
    m = Model(1, 1, 1, 4, 1, 1)
    m.inputs["v"][0, 0, :, 0] = 1, 2, 4, 8
    y = m.attended(m("Add", m.scores(), float(LOWEST)))
    assert m.check(y).run(m.inputs)[y].item() == 3.75


def test_grouped_heads_are_split_and_merged_with_no_copy():
    m = Model()
    m.inputs = {"x": sample((2, 50, 10 * 8)) / 3}
    split = helper.make_node("Split", ["x", m.constant([48, 16, 16])], ["q", "k", "v"], axis=2)
    m.nodes.append(split)
    q, k, v = (m("Transpose", m("Reshape", x, [2, 50, -1, 8]), perm=[0, 2, 1, 3]) for x in "qkv")
    k, v = (
        m("Reshape", m("Expand", m("Unsqueeze", x, [2]), [2, 2, 3, 50, 8]), [2, 6, 50, 8])
        for x in (k, v)
    )
    scores = m(
        "Add", m("MatMul", q, m("Transpose", k, perm=[0, 1, 3, 2])), m.constant(sample((6, 1, 50)))
    )
    y = m("Reshape", m("Transpose", m.attended(scores, v=v), perm=[0, 2, 1, 3]), [2, 50, 48])
    assert counts(m.check(y)) == {"attention": 1}


def test_onnxs_own_operator():
    m = Model(heads=4, groups=2)
    m.check(m("Attention", "q", "k", "v", m.mask(70, 110), is_causal=1, softcap=9.0), opset=23)


def test_weights_that_are_needed_elsewhere_stay():
    m = Model()
    weights = m("Softmax", m.scores(), axis=-1)
    y = m("Add", m("MatMul", weights, "v"), m("ReduceMax", weights))
    plan = registry.compile(m.graph(y))
    plan.run(m.inputs)
    assert "something else needs the weights" in plan.explain()
    assert counts(plan)["softmax"] == 1


def test_memory_grows_linearly_under_a_causal_mask():
    needed = []
    for length in 512, 5120:
        m = Model(1, 1, length, length, 16, 16)
        padding = m("Where", m("And", m.causal(), m.mask(1, 1, 1, length)), 0.0, float(LOWEST))
        plan = registry.compile(m.graph(m.attended(m("Add", m.scores(), padding))))
        plan.run(m.inputs)
        net = cache_of(plan).latest.net
        needed.append(sum({value: value.nbytes for node in net for value in node.inputs}.values()))
    assert needed[1] <= 10 * needed[0]
    assert needed[1] < 2**21
