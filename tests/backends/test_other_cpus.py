"""The same built libraries on older CPUs, under qemu, which faults on instructions they lack."""

import os
import shutil
import subprocess
import sys

import pytest
from support.processes import ROOT
from support.sanitizers import SANITIZED

#: Prints the ISA that is chosen, after checking a sample of every family against NumPy.
CODE = """
import numpy as np, registry
from registry import ops

def check(got, exact, dtype):
    rtol = {"f2": 1e-2, "f4": 1e-4, "f8": 1e-10}[dtype]
    np.testing.assert_allclose(got, exact, rtol=0, atol=rtol * abs(exact).max())

rng, windows = np.random.default_rng(0), np.lib.stride_tricks.sliding_window_view
for dtype in "f2", "f4", "f8":
    x, w = (rng.normal(size=each).astype(dtype) for each in [(1, 32, 12, 13), (32, 32, 3, 3)])
    X, W = x.astype("f8"), w.astype("f8")
    taps = windows(X, (3, 3), (2, 3))
    check(ops.tanh(x), 1 - 2 / (np.exp(2 * X) + 1), dtype)  # qemu upsets some NumPys' tanh
    check(ops.exp(x.T[::2]), np.exp(X.T[::2]), dtype)
    check(ops.prelu_grad(x, 0.5, x)[1], (X * X)[X < 0].sum(), dtype)
    for winograd in True, False:
        check(ops.conv2d(x, w, winograd=winograd), np.einsum("nchwij,ocij->nohw", taps, W), dtype)
    check(ops.conv2d(x, w[:, :1], groups=32), np.einsum("nchwij,cij->nchw", taps, W[:, 0]), dtype)
    check(ops.matmul(x[0], x[0].mT), X[0] @ X[0].mT, dtype)
    check(ops.max_pool2d(x, 3, 1), taps.max((4, 5)), dtype)
    check(ops.sum(x, 1), X.sum(1), dtype)
    check(ops.softmax(x), np.exp(X) / np.exp(X).sum(-1, keepdims=True), dtype)
    check(ops.resize(x, scales=2), X.repeat(2, 2).repeat(2, 3), dtype)
    check(ops.transpose(x), X.T, dtype)
for dtype in "u1", "i4", "i8":
    n = np.arange(100, dtype=dtype)
    assert (ops.floor_divide(ops.multiply(n, n), n + 1) == n * n // (n + 1)).all()
print(registry.lookup("tanh").key.isa)
"""


@pytest.mark.slow(but=["Nehalem-baseline"])
@pytest.mark.skipif(SANITIZED, reason="qemu cannot map ASan's shadow memory")
@pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_the_built_kernels_run_on(cpu, isa, prebuilt):
    """One has no AVX, and the other AVX2 without AVX-512."""
    if os.uname().machine != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs x86-64, and qemu-x86_64 from Debian's qemu-user")
    env = os.environ | {"REGISTRY_NO_COMPILE": "1", "REGISTRY_ISA": ""}
    env.pop("OPENBLAS_CORETYPE", None)  # it would hold NumPy to the host's instructions
    words = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", CODE]
    done = subprocess.run(words, env=env, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.stdout == f"{isa}\n", done.stderr[-3000:]
