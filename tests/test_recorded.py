"""Outputs that PaddlePaddle 3.3.1 and NVIDIA DALI 2.4.0 computed, for the ops that exist here."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.stand_ins import emulated_cuda, wide_vectors

import registry
from registry import ops

with np.load(Path(__file__).parent / "data/recorded.npz") as file:
    DATA = dict(file)
CASES = [case for case in json.loads(str(DATA["cases"])) if case["op"] in ops.__all__]
each_case = pytest.mark.parametrize("case", CASES, ids=[case["op"] for case in CASES])


def value(item):
    return DATA[item["array"]] if isinstance(item, dict) else item


def check(function, case):
    got = function(*map(value, case["args"]), **{k: value(v) for k, v in case["kwargs"].items()})
    for one, expected in zip(got if isinstance(got, tuple) else [got], case["expect"], strict=True):
        np.testing.assert_allclose(one, value(expected), rtol=1e-4, atol=5e-5, strict=True)


@each_case
def test_on_each_isa(case, isa):
    check(registry.lookup(case["op"], dtype=value(case["args"][0]).dtype, isa=isa), case)


@each_case
def test_avx512_source_on_portable_primitives(case):
    check(wide_vectors(getattr(ops, case["op"])), case)


@each_case
def test_cuda_source_emulated_on_the_host(case, cxx):
    check(emulated_cuda(getattr(ops, case["op"])), case)
