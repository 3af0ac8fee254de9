"""registry.check varies float scalars, and checks a formula's gradient."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support.errors import refused
from support.example import declare

import registry
from registry import DType, Key, Layout, Place
from registry.backends.cpu.features import usable_isas
from registry.checking.cases import Checker
from registry.dispatch import gradient
from registry.formula.rules import slopes
from registry.formula.rules.complex.arithmetic import RULES, Pair

EACH = """
    const real s = args->s;
    for (kr_i64 i = 0; i < args->n; i++) {
        const real x = load_one(args->x + i);
        store_one(args->y + i, %s);
    }
"""
MEANS = np.float32([1, 2, 3])


def run(op, kind, dtype="float32", place=Place.cpu):
    """Runs the cases of one kind in this process, and returns how many applied."""
    isa = usable_isas()[-1] if place == Place.cpu else None
    checker, key = Checker(op), Key(op.name, place, DType(dtype), Layout.plain, isa)
    return sum(checker.run(case) for case in checker.cases(key) if case.kind.startswith(kind))


@pytest.mark.parametrize(
    ("value", "reference"),
    [
        ("x", lambda x, *, s=1.0: x * s),
        ("x", lambda x, *, s=0.0: x + s),
        ("x * 1.5f", lambda x, *, s: x * s),
        ("x * (int)s", lambda x, *, s=2.0: x * s),
        ("x * (s < 0 ? -s : s)", lambda x, *, s=0.5: x * s),
        ("x + (s > 1000 ? 1000 : s)", lambda x, *, s=0.5: x + s),
        ("x * (s ? s : 1)", lambda x, *, s=0.5: x * s),
        ("x + s", lambda x, *, s=0.0, t=1.0: x + s * t),
    ],
    ids=["1", "0", "no default", "truncated", "negative", "large", "at 0", "hidden by a 0"],
)
def test_a_fault_at_another_scalar_value_is_caught(tmp_path, value, reference):
    op = declare(tmp_path, EACH % value, reference)
    assert run(op, "end")
    refused(AssertionError, "and should be", run, op, "scalars")


def positive_only(x, *, s=2.0):
    if s <= 0:
        raise ValueError("s must be positive")
    return x * s


@pytest.mark.parametrize(
    ("body", "reference", "details"),
    [
        (EACH % "x * (s < 0 ? -s : s)", positive_only, {}),
        (EACH % "s > 0 ? x / __builtin_sqrtf(s) : 0", lambda x, *, s=2.0: x / np.sqrt(s), {}),
        (EACH % "x * __builtin_sqrtf(s < 0 ? 0 : s)", lambda x, *, s=2.0: x * s**0.5, {}),
        ("if (args->s < 0) return 1;" + EACH % "x * s", lambda x, *, s=2.0: x * s, {}),
        (EACH % "(x + s) - s", lambda x, *, s=0.0: x, {}),
        (
            EACH % "x > s * x ? x : s * x",
            lambda x, *, s=0.1: np.where(x > 0, x, s * x),
            {"sample": lambda rng, x: {"s": rng.random()}},
        ),
    ],
    ids=["raises", "NaN", "complex", "status", "cancels", "sample"],
)
def test_a_scalar_outside_the_domain_is_no_failure(tmp_path, body, reference, details):
    assert run(declare(tmp_path, body, reference, **details), "scalars") > 10


def test_a_scalar_may_round_an_integer_either_way_and_set_a_size(tmp_path):
    body = """
        for (kr_i64 i = 0; i < args->y_0; i++)
            args->y[i] = __builtin_floorf(args->x[i] * (float)args->s);
    """

    def shortened(x, *, s=0.5, share=1.0):
        return np.floor(x[: int(len(x) * min(share, 1))] * s).astype("int32")

    details = {"outputs": {"y": (lambda n, share: int(n * min(share, 1)),)}, "dtypes": ["int8"]}
    op = declare(tmp_path, body, shortened, fixed_dtypes={"y": "int32"}, **details)
    assert run(op, "scalars", "int8") > 30


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_a_wrong_derivative_rule_is_caught(monkeypatch, dtype):
    error = {"float64": 1e-4, "float32": 1e-3, "float16": 1e-2}[dtype]
    monkeypatch.setitem(slopes.RULES, "sin", lambda g, y, x: g * np.cos(x) * (1 + error))
    op = registry.transform(lambda x, y: np.sin(x) * y)
    refused(AssertionError, "gradient of x .* differences of the", run, op, "grad", dtype)


@pytest.mark.parametrize(
    ("rule", "wrong", "formula"),
    [
        ("sin", lambda g, y, x: g * np.cos(np.minimum(x, 4)), lambda x: np.sin(x)),
        ("sin", lambda g, y, x: np.where(x < 0, np.nan, g * np.cos(x)), lambda x: np.sin(x)),
        ("arcsin", lambda g, y, x: g / (1 - x * x), lambda x: np.arcsin(x)),
        ("multiply", lambda g, y, a, b: (g, g), lambda x, *, s=1.0: x * s),
        ("sin", lambda g, y, x: g, lambda x: np.sin(x).astype("float16")),
    ],
    ids=["above 4", "NaN", "narrow domain", "another scalar", "rounded"],
)
def test_a_rule_that_is_wrong_only_somewhere_is_caught(monkeypatch, rule, wrong, formula):
    monkeypatch.setitem(slopes.RULES, rule, wrong)
    refused(AssertionError, "the gradient of x is", run, registry.transform(formula), "grad")


@pytest.mark.parametrize("position", [0, 1])
def test_a_wrong_sum_is_caught(monkeypatch, position):
    class Short(gradient.GradientRunner):
        def call(self, args, kwargs):
            results = super().call(args, kwargs)
            if args[position].size < args[-1].size:
                results[position][...] *= 0.99
            return results

    monkeypatch.setattr("registry.dispatch.op.GradientRunner", Short)
    op = registry.transform(lambda x, y: x * y)
    refused(AssertionError, f"gradient of {'xy'[position]} .* should be", run, op, "grad")


@pytest.mark.slow(but=["poles-float32", "steps-bfloat16"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.clip(x, -1, 1) + np.maximum(x - 1, 0) + np.minimum(x + 1, 0),
        lambda x, *, s=0.25: (np.floor(x / s) * x, np.round(x, 8), x % s, x * x > s),
        lambda x, *, w=1.0: (np.tan(w * x), np.sqrt(x * (x > 0))),
        lambda x: (1 - np.cos(x - MEANS)) / (x - MEANS) ** 2,
        lambda x: (x - x.astype("float16"), x.astype("float32") ** 2),
        lambda x, *, p=2.0: np.tanh(np.exp(x * x)) + x**p,
    ],
    ids=["kinks that cancel", "steps", "poles", "cancellation", "casts", "overflow"],
)
def test_a_right_formula_is_no_failure(formula, dtype):
    op = registry.transform(formula)
    assert run(op, "grad", dtype) > 10
    assert bool(run(op, "scalars", dtype)) == bool(formula.__kwdefaults__)


@pytest.mark.slow
def test_complex_values_and_gradients_are_checked_in_both_parts(monkeypatch):
    def formula(z):
        return z * z.conj() + np.square(z)

    assert run(registry.transform(formula), "special", "complex64") > 10
    assert run(registry.transform(formula), "grad", "complex64") > 10
    monkeypatch.setitem(slopes.RULES, "negative", lambda g, y, x: g)
    refused(AssertionError, "gradient of z", run, registry.transform(formula), "grad", "complex64")
    monkeypatch.setitem(RULES, "square", lambda z: Pair((z * z).re, z.re * z.im))
    refused(AssertionError, "and should be", run, registry.transform(formula), "end", "complex64")


def test_a_gradient_is_checked_on_cuda(cuda):
    op = registry.transform(lambda x, y: x * y, variants=[{"y": "uint8"}])
    checker, key = Checker(op.grad), Key(op.name, Place.cuda, DType.float32, Layout.plain, None)
    assert sum(checker.run(case) for case in checker.cases(key) if case.length == 33) > 5


def command(folder, *words, **environment):
    return subprocess.run(
        [sys.executable, *words],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=folder,
        capture_output=True,
        text=True,
    )


MODULE = """
import numpy as np
import registry
@registry.transform(dtypes="f4")
def wave(x, *, w=1.0):
    return np.sin(w * x)
"""


@pytest.mark.slow
def test_a_wrong_gradient_fails_the_command_and_replays(tmp_path):
    planted = "from registry.formula.rules.slopes import RULES\nRULES['sin'] = lambda g, y, x: g\n"
    (tmp_path / "mine.py").write_text(MODULE + planted)
    for chosen in [], ["--op", "wave.grad"]:
        done = command(tmp_path, "-m", "registry", "check", "mine", *chosen)
        assert (done.returncode, "the gradient of x is" in done.stdout) == (1, True)
        again = command(tmp_path, "-m", *shlex.split(re.search("replay: (.*)", done.stdout)[1]))
        assert again.returncode == 1
        assert done.stdout.startswith(again.stdout)


def test_a_gradient_has_keys_of_its_own():
    op = registry.transform(lambda x: x * x, dtypes=["float32", "int32"])
    found = {(key.op, key.dtype, key.layout) for key in registry.check(op.grad)}
    assert found == {(op.grad.name, DType.float32, layout) for layout in Layout}


@pytest.mark.slow
def test_a_pack_with_no_gradients_passes_with_no_compiler(prebuilt, tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    assert not command(tmp_path, "-m", "registry", "build", "mine", "--no-grad").returncode
    bare = {"CC": "absent", "CUDA_HOME": tmp_path, "REGISTRY_CACHE_DIR": tmp_path / "cache"}
    done = command(tmp_path, "-m", "registry", "check", "mine", **bare)
    assert (done.returncode, done.stderr) == (0, "")
    done = command(tmp_path, "-m", "registry", "check", "mine", "--op", "wave.grad", **bare)
    assert (done.returncode, "set CC to a C compiler" in done.stdout) == (1, True)
