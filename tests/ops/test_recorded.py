"""Outputs that PaddlePaddle 3.3.1 and NVIDIA DALI 2.4.0 computed."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.stand_ins import wide_vectors
from support.targets import LAYOUTS, logical

import registry
from registry import ops

with np.load(Path(__file__).parents[1] / "data/recorded.npz") as file:
    DATA = dict(file)
CASES = json.loads(str(DATA["cases"]))
#: DALI's xywh results carry a rounding in the width and height.
TOLERANCES = {"bb_flip": (0, 3e-7), "split": (0, 0), "concat": (0, 0)}
each_case = pytest.mark.parametrize("case", CASES, ids=[case["op"] for case in CASES])


def value(item):
    if not isinstance(item, dict):
        return item
    [(kind, content)] = item.items()
    if kind == "array":
        return DATA[content]
    return {"list": list, "batch": registry.TensorList}[kind](map(value, content))


def check(function, case):
    got = function(*map(value, case["args"]), **{k: value(v) for k, v in case["kwargs"].items()})
    rtol, atol = TOLERANCES.get(case["op"], (1e-4, 5e-5))
    for one, expected in zip([got] if hasattr(got, "shape") else got, case["expect"], strict=True):
        np.testing.assert_allclose(np.asarray(one), value(expected), rtol, atol, strict=True)


@each_case
def test_on_each_isa_and_cuda(case, find):
    check(find(case["op"], value(case["expect"][0]).dtype), case)


@pytest.mark.slow
@each_case
def test_avx512_source_on_portable_primitives(case):
    check(wide_vectors(getattr(ops, case["op"])), case)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_in_every_layout(layout, target):
    def placed(given):
        if isinstance(given, list) and isinstance(given[0], np.ndarray):
            return list(map(placed, given))
        return target.put(given, layout) if isinstance(given, np.ndarray) else given

    def run(op, *args, **kwargs):
        got = target(op, *map(placed, args), **kwargs)
        return logical(got) if hasattr(got, "shape") else list(map(logical, got))

    images = [case for case in CASES if value(case["expect"][0]).ndim == 4]
    assert {case["op"] for case in images} >= {"conv2d", "split", "concat", "prelu"}
    for case in images:
        check(partial(run, case["op"]), case)
