"""ONNX's own node cases, for our operators and dtypes: each is right, or is refused clearly."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from registry import RegistryError
from registry.onnx import Backend
from registry.onnx.operators import DTYPES, OPERATORS

#: The names of the cases that are right and that are refused, in one release of onnx.
RECORDED = json.loads((Path(__file__).parents[1] / "data/onnx_cases.json").read_text())


def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases(None)
    for case in every:
        graph = case.model.graph
        codes = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
        ours = all(node.op_type in OPERATORS and not node.domain for node in graph.node)
        if (ours and codes <= DTYPES.keys()) or case.name.removeprefix("test_") in RECORDED[
            "right"
        ]:
            yield case


def as_array(given):
    return (
        onnx.numpy_helper.to_array(given)
        if isinstance(given, onnx.TensorProto)
        else np.asarray(given)
    )


def verdict(case):
    for inputs, outputs in case.data_sets:
        try:
            results = Backend.prepare(case.model).run(list(map(as_array, inputs)))
        except RegistryError as error:
            return f"refused: {error}"
        for got, expected in zip(results, map(as_array, outputs), strict=True):
            if (got.shape, got.dtype) != (expected.shape, expected.dtype):
                return f"wrong: {got.dtype}{got.shape} for {expected.dtype}{expected.shape}"
            rtol = (
                max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            )  # as ONNX's runner
            if not np.allclose(
                got.astype("f8"), expected.astype("f8"), rtol, case.atol, equal_nan=True
            ):
                return f"wrong: by {abs(got.astype('f8') - expected.astype('f8')).max():.1e}"
    return "right"


@pytest.mark.slow
def test_each_case_is_right_unless_it_is_listed_as_refused():
    verdicts = {case.name.removeprefix("test_"): verdict(case) for case in cases()}
    others = {name: text for name, text in verdicts.items() if text != "right"}
    print(f"{len(verdicts) - len(others)} of {len(verdicts)} are right")
    print(*(f"{name}: {text}" for name, text in others.items()), sep="\n")
    assert {name: text for name, text in others.items() if text.startswith("wrong")} == {}
    assert all("not supported" in text or "has no" in text for text in others.values())
    right, refused = (set(RECORDED[kind]) for kind in ("right", "refused"))
    assert others.keys() & (right | refused) == refused & verdicts.keys()
    # Another release of onnx has other cases. Only those that are not recorded may be refused too.
    if onnx.__version__ == RECORDED["onnx"]:
        assert verdicts.keys() == right | refused
    assert len(others) <= len(verdicts) / 10
    assert len(verdicts) > 400
