"""A sample of the NEON kernels, cross-compiled and run under qemu. `.ci/aarch64` runs far more."""

import shutil
import subprocess

import numpy as np
import pytest
from support import bochs
from support.arrays import assert_close, sample, widened
from support.sanitizers import SANITIZED
from support.stand_ins import wide_vectors
from support.targets import assert_near

import registry
from registry import Isa, Place, ops
from registry.backends.interface import toolchain_for
from registry.codegen import fingerprint
from registry.codegen.compiler import Compiler
from registry.core import settings
from registry.dispatch.engine import Engine
from registry.dispatch.op import definition_of

CC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = [
    pytest.mark.skipif(
        not (shutil.which(CC) and shutil.which(QEMU)),
        reason="needs Debian's gcc-aarch64-linux-gnu and qemu-user",
    ),
    pytest.mark.skipif(SANITIZED, reason="qemu cannot map ASan's shadow memory"),
]


def execute(specs, calls, data, folder):
    compiler, runtime = Compiler((CC,)), settings.NATIVE
    for spec in set(specs):
        source = toolchain_for(spec.key.place).write(spec, folder)
        toolchain_for(Place.cpu).compile_source(
            compiler, Isa.neon, source, source.with_suffix(".o")
        )
    bochs.write_program(calls, data, folder, hosted=True)
    names = ("tiling", "sum", "copy", "pool", "openmp", "scratch")
    sources = [runtime / f"{name}.c" for name in names]
    flags = ["-O1", "-static", "-pthread", "-I", fingerprint.INCLUDE, "-I", runtime]
    command = [CC, *flags, "program.c", *sources, *folder.glob("*.o"), "-lm", "-o", "program"]
    subprocess.run(command, cwd=folder, check=True)
    return bochs.printed(subprocess.check_output([QEMU, "-cpu", "cortex-a72", folder / "program"]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_formulas_agree_with_numpy(tmp_path):
    def real(x, y):
        return np.exp(x), np.log(x), np.tanh(x), np.sin(x), np.sqrt(x), np.maximum(x, y), x / y

    def whole(x, y):
        return x // y, x * y, abs(x), x >> 3

    cases, expected = [], []
    for formula, dtypes in (real, ["f2", "f4", "f8"]), (whole, ["i1", "i4"]):
        definition = definition_of(registry.transform(formula))
        for dtype in dtypes:
            args = [sample((1, 301), dtype, seed, special=True) for seed in range(2)]
            kinds = Engine(definition, Place.cpu, Isa.baseline)._kinds(args)
            cases.append((*definition.plan(kinds, Place.cpu, Isa.neon), args, formula(*args)))
            expected.append(formula(*(map(widened, args) if formula is real else args)))
    for results, exact in zip(bochs.run(cases, tmp_path, execute), expected, strict=True):
        for got, each in zip(results, exact, strict=True):
            assert_close(got, each)


@pytest.mark.slow
def test_template_ops_agree_with_the_same_sources_on_this_cpu(tmp_path, monkeypatch):
    data, recorded = bochs.record_launches(monkeypatch)
    x = registry.asarray(sample((1, 16, 9, 11)), layout="nChw8c")
    for op, *args in [
        (ops.conv2d, x, sample((16, 1, 3, 3)), None, 1, 1, 1, 16),
        (ops.matmul, sample((2, 70)), sample((70, 37))),
        (ops.max_pool2d, x, 3, 1, 1),
        (ops.softmax, sample((5, 150))),
    ]:
        wide_vectors(op, Isa.neon)(*args)
    specs, calls, expected = zip(*recorded, strict=True)
    assert len(set(specs)) >= 4
    for spec, got, array in zip(
        specs, execute(specs, calls, data, tmp_path), expected, strict=True
    ):
        assert_near(np.frombuffer(got, np.float32), widened(array.ravel("K")), spec.symbol)
