"""A pack serves an array formula at any size, however a later release traces and schedules it.

Until format 2 is released, a change to a stage's arguments needs a new stored pack:

    cd tests/data/pack_format_2 && python -m registry build arrays --isas baseline
"""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.processes import ROOT, without_compiler

import registry
from registry.dispatch.op import definition_of

STORED = ROOT / "tests/data/pack_format_2"
#: A release with other rules, another derivative and another scheduler, whose kernels all differ.
LATER_RELEASE = """
from registry.codegen import bodies, fusion, schedule
from registry.formula.rules import adjoints
from registry.formula.recorder import primitives
from registry.formula.rules import reductions
fusion._FOR_BROADCAST, fusion._FOR_STAGES, schedule._MOST_TARGETS = 1, 2, 1
reductions.Terms.mean = lambda terms, dtype: terms.total(dtype) * (1 / terms.count(dtype))
adjoints.RULES["reduce"] = lambda g, y, x: [primitives.broadcast(-(-g), x.shape)]
bodies.Body._may_be_a_size = lambda *_: True
"""
CALLS = """
from arrays import *
rng = np.random.default_rng(0)

def check(op, *shapes, last=()):
    args = [rng.standard_normal(each, "f4") for each in shapes] + list(last)
    wide = [each.astype("f8") for each in args[: len(shapes)]] + list(last)
    np.testing.assert_allclose(y := op(*args), op.__wrapped__(*wide), 1e-4, 1e-4)
    if not last or type(last[0]) is np.ndarray:
        dout, step = rng.standard_normal(y.shape, "f4"), rng.standard_normal(shapes[0])
        dx = op.grad(*args, dout)
        above, below = (op.__wrapped__(wide[0] + k * step, *wide[1:]) for k in (1e-6, -1e-6))
        slope = ((dx[0] if type(dx) is tuple else dx) * step).sum()
        np.testing.assert_allclose(slope, ((above - below) * dout).sum() / 2e-6, 1e-3, 1e-3)

for a, b in [(7, 30), (1, 1), (0, 5), (2, 1), (1, 2), (3, 3), (300, 77)]:
    check(norm, (a, b), (b,)), check(norm, (2, a, 1, b), (b,)), check(norm, (b,), (b,))
    check(norm, (a, b), (b,), last=[2]), check(edges, (a, b))
    check(loss, (a, b), last=[rng.integers(0, b, a)]), check(gated, (a, b), (b, 2 * b))
kernel = registry.lookup(norm)
print(kernel.library.parent.name, kernel.key in registry.kernels(norm))
"""


@pytest.fixture
def stored(prebuilt, tmp_path):
    if os.uname().machine != "x86_64":
        pytest.skip("it is for x86-64")
    return shutil.copytree(STORED, tmp_path / "stored")


def test_a_stored_pack_serves_a_release_that_schedules_otherwise(stored):
    output = without_compiler(LATER_RELEASE + CALLS, stored, REGISTRY_ISA="baseline")
    assert output == "arrays True\n"


@pytest.mark.slow
def test_so_does_one_that_is_built_now(prebuilt, tmp_path):
    shutil.copy(STORED / "arrays.py", tmp_path)
    command = [sys.executable, "-m", "registry", "build", "arrays", "--isas", "baseline"]
    subprocess.run(command, cwd=tmp_path, check=True)
    output = without_compiler(LATER_RELEASE + CALLS, tmp_path, REGISTRY_ISA="baseline")
    assert output == "arrays True\n"


def test_a_corrected_schedule_is_the_last_resort(stored):
    code = """import warnings
from registry.formula import revisions
revisions._REVISIONS["scheduling"] = 1000
from arrays import norm
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    norm(np.ones((2, 3), "f4"), np.ones(3, "f4")), norm(np.ones((4, 2, 3), "f4"), np.ones(3, "f4"))
print([str(each.message).count("scheduling") for each in caught])
"""
    assert without_compiler(code, stored, REGISTRY_ISA="baseline") == "[1]\n"


def test_an_edited_formula_or_a_damaged_pack_is_not_served(stored):
    code = """from arrays import edges
try: edges(np.ones((4, 4), "f4"))
except registry.RegistryError as error: print(error)"""
    source = stored / "arrays.py"
    source.write_text(
        source.read_text()
        .replace("p[2:, 1:-1] - p[:-2, 1:-1]", "p[:-2, 1:-1] - p[2:, 1:-1]")
        .replace("[::-1]", "[:, ::-1] * 3")
    )
    assert "it is stale" in without_compiler(code, stored, REGISTRY_ISA="baseline")
    [archive] = stored.glob("__kernels__/*/schedules-*")
    archive.write_bytes(archive.read_bytes()[:-1])
    assert "damaged schedules" in without_compiler(code, stored, REGISTRY_ISA="baseline")


def origin_of(function, *shapes):
    formula = definition_of(registry.transform(function)).formula
    return formula.trace_symbolic((np.dtype("f4"),) * len(shapes), shapes)[0].origin


def assigning(key, value):
    def formula(x):
        y = x.copy()
        y.T[key] = value
        return y

    return formula


def test_formulas_that_differ_have_different_origins():
    formulas = [
        *(lambda x, k=k: x[k] for k in (0, 1, -1, np.s_[:2], np.s_[::2], np.s_[..., 0])),
        *(assigning(*each) for each in [(0, 1), (1, 1), (0, 2), (np.s_[:1], 1)]),
        *(lambda x, k=k: np.split(x, 2, k // 2)[k % 2] for k in range(4)),
        *(lambda x, k=k: x * x.shape[k] for k in (0, 1)),
        *(lambda x, k=k: x[: x.shape[0] // k] for k in (2, 3)),
        *(lambda x, k=k: np.flip(x, axis=k) for k in (0, 1, None)),
        *(lambda x, k=k: x.reshape(k, -1) for k in (2, 3)),
        *(lambda x, k=k: x.sum(k) for k in (0, 1)),
    ]
    origins = [origin_of(lambda x: each(x), (6, 6)) for each in formulas]  # noqa: B023
    assert len(set(origins)) == len(origins)
