"""The packs in tests/data, which a released commit built. Every later release must serve them."""

import json
import os
import shutil

import numpy as np
import pytest
from support import cuda as cuda_support
from support.processes import ROOT, run, without_compiler

import registry
from registry.core.dtypes import USUAL, numpy_type
from registry.dispatch.op import definition_of
from registry.formula.expression import digest

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="they are for x86-64")

#: Calls each op of the wide pack on a place, and prints the warnings.
CALLS = """import warnings
from shipped import *
x, y = np.float32([[-1, 0.5, 2], [3, -2, 1]]), np.float32([0.5, 1.5, 2.5])

def called(op, *arrays, **scalars):
    made = op(*(registry.asarray(each, "{place}") for each in arrays), **scalars)
    return [each and each.numpy() for each in made] if type(made) is tuple else [made.numpy()]

def check(op, *arrays, **scalars):
    plain, wide = op.__wrapped__, [each.astype("f8") for each in np.broadcast_arrays(*arrays)]
    np.testing.assert_allclose(*called(op, *arrays, **scalars), plain(*wide, **scalars), 2e-3)
    for k, got in enumerate(called(op.grad, *arrays, np.ones_like(arrays[0]), **scalars)):
        moved = [[*wide[:k], wide[k] + step, *wide[k + 1:]] for step in (1e-6, -1e-6)]
        above, below = (plain(*each, **scalars) for each in moved)
        exact = (above - below) / 2e-6
        np.testing.assert_allclose(got, exact if got.ndim == 2 else exact.sum(0), 2e-3, 1e-6)

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    check(blend, x, y, weight=0.25, negate=True), check(standardized, x)
    assert called(blend, np.uint8([4, 4, 4]), y, weight=1.0)[0].tolist() == y.tolist()
    assert called(picked, y, np.int64([2, 3]), by=4)[0].tolist() == [10, 2]
    called(softplus, x), called(logistic, x, y)
    print(len(caught))
    check(softplus, x), check(logistic, x, y, rate=2, eps=0.1)
    check(above, x.astype("f2"), limit=0.75)
    print(called(softplus.grad, 0 * y, y / y)[0][0], *(each.message for each in caught))
"""


@pytest.fixture
def wide(prebuilt, tmp_path):
    return shutil.copytree(ROOT / "tests/data/pack_format_1_wide", tmp_path / "stored")


def test_a_pack_stored_in_format_1_still_runs(prebuilt, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/pack_format_1", tmp_path / "stored")
    code = """from stored import gated, scaled
x = np.linspace(-2, 2, 90000, dtype="f4").reshape(300, 300)
t = np.tanh(2 * x.astype("f8"))
np.testing.assert_allclose(gated(x, x.T, beta=2), x.T * t, 1e-5)
dx, dy = gated.grad(x, x[0], x, beta=2)
np.testing.assert_allclose(dx, 2 * x * x[0] * (1 - t * t), 1e-5)
np.testing.assert_allclose(dy, (x * t).sum(0), 1e-5)
print((scaled(x, by=4) == 4 * x).all())"""
    assert without_compiler(code, folder, REGISTRY_ISA="baseline") == "True\n"


def test_with_no_compiler_a_corrected_kernel_serves_with_one_warning(wide):
    output = without_compiler(CALLS.format(place="cpu"), wide, REGISTRY_ISA="baseline")
    assert output.startswith("0\n0.0 The pack ")
    assert output.count("The pack") == output.count("the gradient of logaddexp") == 1


def test_with_a_compiler_only_corrected_kernels_are_passed_over(wide):
    code = CALLS.format(place="cpu")
    code += "kernels = [registry.lookup(op.grad) for op in (blend, softplus)]\n"
    code += "print([each.library.parent.name == 'shipped' for each in kernels])"
    assert run(code, wide, REGISTRY_ISA="baseline") == "0\n0.5\n[True, False]\n"


def test_its_cuda_kernels_run(cuda, wide):
    if cuda_support.is_emulated():
        pytest.skip("stored CUDA code needs a GPU")
    output = without_compiler(CALLS.format(place="cuda"), wide, REGISTRY_NO_COMPILE=1)
    assert output.startswith("0\n0.0 The pack ")


@pytest.mark.parametrize("name", ["pack_format_1", "pack_format_1_wide"])
def test_every_stored_kernel_is_served(name, prebuilt, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data" / name, tmp_path / "stored")
    [index] = folder.glob("__kernels__/*/pack.json")
    code = f"""import warnings, {index.parent.name} as module
from registry._commands.modules import declared_in
from registry.backends import loader
from registry.dispatch.op import definition_of
from registry.store import packs
warnings.simplefilter("ignore")
ops = declared_in(module)
for op in [*ops, *(op.grad for op in ops if hasattr(op, "grad"))]:
    for dtype in definition_of(op).dtypes:
        for target in ("cpu", "baseline"), ("cuda", None):
            is_there = target[0] in definition_of(op).places
            for spec in definition_of(op).specs(dtype, *target) if is_there else ():
                if match := packs.find(spec):
                    assert loader.load(spec).library == match.entry.library
                    print(match.entry.symbol)"""
    libraries = json.loads(index.read_text())["libraries"].values()
    stored = {symbol for each in libraries for symbol in each["kernels"]}
    assert set(without_compiler(code, folder, REGISTRY_NO_COMPILE=1).split()) == stored


def test_formulas_keep_the_digests_that_packs_know_them_by():
    """Format 1 knows a kernel by what revision 1 of each rule recorded, so that must be kept."""
    special = pytest.importorskip("scipy.special")
    stored = json.loads((ROOT / "tests/data/pack_format_1/digests.json").read_text())
    found = {}
    for name in stored:
        ufunc, digests = getattr(np, name, None) or getattr(special, name), []
        op = registry.transform(lambda x, y: ufunc(*(x, y)[: ufunc.nin]), name="pinned")  # noqa: B023
        for dtype in USUAL:
            try:
                trace = definition_of(op).formula.trace((numpy_type(dtype),) * 2)
                digests.append(trace.as_released().program.digest)
                trace = next(definition_of(op.grad).specs(dtype, "cpu", "baseline")).trace
                digests.append(trace.as_released().program.digest)
            except registry.RegistryError:
                continue
        found[name] = digest(*digests)[:8]
    assert found == stored
