"""A graph's kernels compile side by side."""

import os
import threading

import numpy as np
import pytest
from support.arrays import sample

import registry
from registry.backends import on_demand
from registry.core.errors import BuildError


def graph_of_new_kernels(monkeypatch, tmp_path, salt):
    monkeypatch.setenv("REGISTRY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    g = registry.Graph()
    x = g.input("x", (4,))
    g.output("y", g.call(registry.transform(name="first")(lambda x: x * salt), x))
    g.output("z", g.call(registry.transform(name="second")(lambda x: x + salt), x))
    return g


def test_two_nodes_compile_at_once(monkeypatch, tmp_path):
    g, x = graph_of_new_kernels(monkeypatch, tmp_path, 1.625), sample(4)
    both, from_cache = threading.Barrier(2, timeout=60), on_demand.from_cache

    def together(spec):
        both.wait()
        return from_cache(spec)

    monkeypatch.setattr(on_demand, "from_cache", together)
    results = registry.compile(g).run({"x": x})
    assert not both.broken
    assert np.array_equal([results["y"], results["z"]], [x * 1.625, x + 1.625])


def test_a_compile_that_fails_is_reported_with_its_node(monkeypatch, tmp_path):
    def failing(spec):
        raise BuildError("the disk is full")

    g = graph_of_new_kernels(monkeypatch, tmp_path, 1.875)
    monkeypatch.setattr(on_demand, "from_cache", failing)
    with pytest.raises(BuildError, match=r"first.*the disk is full"):
        registry.compile(g)
