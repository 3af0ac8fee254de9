"""A share of ONNX's own node cases. `.ci/onnx_cases.py` runs them all."""

import json

import onnx
import pytest
from support import onnx_cases

RECORDED = json.loads(onnx_cases.RECORD.read_text())


@pytest.mark.slow
def test_the_quick_cases_and_one_for_each_operator_are_right_unless_listed_as_refused():
    cases, refused = onnx_cases.cases(), set(RECORDED["refused"])
    by_operator = {
        case.model.graph.node[0].op_type: name
        for name, case in sorted(cases.items(), reverse=True)
        if len(case.model.graph.node) == 1 and name not in refused
    }
    chosen = cases.keys() & {*RECORDED["quick"], *by_operator.values(), *refused}
    verdicts = {name: onnx_cases.verdict(cases[name]) for name in sorted(chosen)}
    others = {name: text for name, text in verdicts.items() if text != "right"}
    assert {name: text for name, text in others.items() if "not supported" not in text} == {}
    # Another release of onnx has other cases, of which some may be refused too.
    if onnx.__version__ == RECORDED["onnx"]:
        assert others.keys() == refused
    ours = {name for name, case in cases.items() if onnx_cases.has_our_dtypes(case)}
    assert len(ours & others.keys()) <= len(ours) / 20
    assert len(verdicts) > 500
