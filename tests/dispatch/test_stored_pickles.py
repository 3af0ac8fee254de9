"""The pickles in tests/data, which a released commit wrote. Every later release must load them."""

import importlib
import pickle
import sys

import numpy as np
import pytest
from support.processes import ROOT
from support.targets import assert_near

import registry

FOLDER = ROOT / "tests/data/pickles"
X, Y = np.float32([[-1, 0.5, 2], [3, -2, 1]]), np.float32([[2, 1, 0], [-1, 4, 0.25]])

#: For each pickle: from its object and the module `pickled` to a result and the right one.
USES = {
    "builtin": lambda op, m: (op(X), np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    "imported": lambda op, m: (op(X), 2 * X + 1),
    "formula": lambda op, m: (op(X, Y, beta=0.5), m.gated(X, Y, beta=0.5)),
    "gradient": lambda op, m: (op(X, Y), 2 * Y),
    "template": lambda op, m: (op(X, by=3), m.shifted(X, by=3)),
    "kernel": lambda kernel, m: (kernel(X), 2 * X + 1),
    "graph": lambda graph, m: (registry.compile(graph).run({"x": X})["y"], m.network(X)),
    "plan": lambda plan, m: (plan.run({"x": X})["y"], m.network(X)),
    "onnx_plan": lambda plan, m: (plan.run({"x": X})["y"], np.maximum(X, X / 2) * [1, 2, 3]),
}


@pytest.mark.parametrize("name", USES)
def test_a_released_pickle_loads_and_can_be_pickled_again(name, monkeypatch):
    if name == "formula" and sys.version_info[:2] != (3, 11):
        pytest.skip("the release put Python 3.11's bytecode in it")
    monkeypatch.syspath_prepend(FOLDER)
    loaded = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    for each in loaded, pickle.loads(pickle.dumps(loaded)):
        assert_near(*USES[name](each, importlib.import_module("pickled")))


def test_a_pickled_graph_keeps_attributes_that_its_user_gave_it():
    graph = registry.Graph()
    graph.author = "someone"
    assert pickle.loads(pickle.dumps(graph)).author == "someone"
