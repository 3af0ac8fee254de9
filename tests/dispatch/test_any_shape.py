"""A built-in's first call at a new shape comes from a template, and is what its planner gives."""

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.errors import refused

from registry import ops
from registry.core.keys import Place
from registry.dispatch.op import dispatcher_of
from registry.dispatch.runner import Runner

CALLS = {
    "sum": lambda m, n: (sample((m, 3, n)), (0, 2)),
    "softmax": lambda m, n: (sample((m, n)), 0),
    "matmul": lambda m, n: (sample((m, n)), sample((n, 20)), sample(20), None, "relu"),
    "concat": lambda m, n: ([sample((m, n)), sample((m, 3), "f8")], 1),
    "split": lambda m, n: (sample((m + 2, n)), [2, -1]),
    "pad": lambda m, n: (sample((m + 2, n + 2)), (1, 2, 0, 1), "reflect"),
    "conv2d": lambda m, n: (sample((1, 9, m, n)), sample((5, 9, 3, 3)), None, 1, 1),
    "resize": lambda m, n: (sample((2, 3, m, n)), None, 1.5, "linear"),
    "rms_norm": lambda m, n: (sample((m, n)), sample(n)),
}


@pytest.mark.parametrize("name", CALLS)
def test_new_shapes_need_no_planner_and_give_the_same_bits(name, monkeypatch):
    op, plan, planned = getattr(ops, name), Runner.bind_at, []
    sizes = [(m, n) for m in (*range(12, 24), 1) for n in (41, 44, 47)]
    calls = [CALLS[name](*each) for each in sizes]
    expected = [dispatcher_of(op).runner(Place.cpu).bind(each, {})() for each in calls]
    monkeypatch.setattr(Runner, "bind_at", lambda *args: planned.append(name) or plan(*args))
    for args, exact in zip(calls, expected, strict=True):
        got = op(*args)
        assert type(got) is type(exact)
        for one, other in zip(got, exact, strict=True) if name == "split" else [(got, exact)]:
            assert_same(one, other)
            assert (one.flags.c_contiguous, one.flags.writeable) == (True, True)
    assert len(planned) < len(calls) / 2


def test_a_template_leaves_faults_and_other_strides_to_the_planner():
    for n in range(2, 20):
        ops.matmul(sample((n, n + 1)), sample((n + 1, 7)))
    refused(ValueError, "must match", ops.matmul, sample((5, 6)), sample((7, 7)))
    a, b = np.arange(42.0, dtype="f4").reshape(7, 6).T, np.ones((7, 7), ">f4")
    assert_same(ops.matmul(a, b), a @ b)
    assert ops.matmul(sample((0, 6)), sample((6, 7))).shape == (0, 7)
    assert_same(ops.matmul(sample((3, 0)), sample((0, 7))), np.zeros((3, 7), "f4"))
