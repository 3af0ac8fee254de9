"""registry.check must pass what is right, and catch what is planted."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support.errors import refused
from support.example import LOOP, boxnorm, declare

import registry
from registry import DType, Key, Layout, Place, ops
from registry.backends.cpu.features import usable_isas
from registry.checking import worker
from registry.checking.cases import Checker
from registry.dispatch import table
from registry.dispatch.op import definition_of

WHOLE = "kr_i64 i = 0;\nfor (; i + KR_LANES <= args->n; i += KR_LANES) STORE(args->y + i, LOAD(args->x + i) * 2);\n"  # noqa: E501
TAIL = "for (; i < args->n; i++) args->y[i] = args->x[i] * 2;\n"
SUM = "real sum = 0;\nfor (kr_i64 i = 0; i < args->n; i++) %s;\nstore_one(args->y, sum);"


def doubled(x):
    return 2 * x


def problems(op, *keys):
    """Without a process of its own."""
    notes = []
    worker.run(op, keys, None, lambda **note: notes.append(note))
    failures = [note for note in notes if "failed" in note]
    assert failures or any(note.get("applied") for note in notes)
    return failures


def test_a_right_op_passes_on_every_isa_and_layout(tmp_path):
    body = WHOLE.replace("args->n", "args->batch") + TAIL.replace("args->n", "args->batch")
    op = declare(tmp_path, body, doubled, inputs={"x": (...,)}, outputs={"y": (...,)})
    found = {(key.isa, key.layout) for key in registry.check(op) if key.isa}
    assert found == {(isa, layout) for isa in usable_isas() for layout in Layout}


@pytest.mark.slow(but=["tail", "unwritten"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (WHOLE + TAIL.replace("* 2", "* (args->n > 16 ? 1 : 2)"), r"at \[16\], and should be"),
        (WHOLE + TAIL + "if (args->n == 33) *(const volatile float *)(args->x + 33);", "SIGSEGV"),
        (WHOLE + TAIL + "if (args->n == 5) args->y[-1] = 0;", "SIGSEGV"),
        (
            WHOLE + TAIL.replace("args->y[i] =", "if (i != 64) args->y[i] ="),
            r"never written at \[64",
        ),
        (WHOLE + TAIL + "((float *)args->x)[0] = 1;", "an input was written"),
        (WHOLE + TAIL.replace("* 2", "== args->x[i] ? args->x[i] * 2 : 0"), "should be nan"),
        ("__builtin_trap();", "crashed with SIG"),
    ],
    ids=["tail", "past the end", "before the start", "unwritten", "input", "NaN", "trap"],
)
def test_a_planted_fault_is_caught_and_replayed(tmp_path, body, message):
    op = declare(tmp_path, body, doubled, name="planted")
    with pytest.raises(AssertionError, match=message) as caught:
        registry.check(op)
    line = re.search("replay: (.*)", str(caught.value))[1]
    refused(AssertionError, message, eval, line, {"registry": registry})


@pytest.mark.parametrize(
    ("step", "passes"),
    [
        ("sum += load_one(args->x + i)", True),
        ("store_one(args->y, sum + load_one(args->x + i)), sum = load_one(args->y)", False),
    ],
)
def test_a_float16_accumulator_is_caught(tmp_path, step, passes):
    op = declare(tmp_path, SUM % step, lambda x: x.sum(), outputs={"y": ()}, dtypes=["float16"])
    key = Key(op.name, Place.cpu, DType.float16, Layout.plain, usable_isas()[-1])
    assert (not problems(op, key)) == passes


def test_a_wrong_shape_rule_and_a_broken_template_are_reported(tmp_path):
    op = declare(tmp_path, WHOLE + TAIL, lambda x: x[1:])
    refused(AssertionError, r"gives shapes \[\(1,\)\], but the reference", registry.check, op)
    refused(AssertionError, "line 2\n    oops", registry.check, declare(tmp_path, "oops;", doubled))
    refused(ValueError, "is not a case", registry.check, op, case="cpu")


@pytest.mark.slow
def test_steps_and_cancellation_in_a_formula_are_no_failure():
    @registry.transform(dtypes=["float32", "bfloat16"], variants=[{"y": "uint8"}])
    def awkward(x, y, *, shift, stepped=False):
        t = np.exp(x / 4) - 1 + np.tan(x) * np.log(y + shift)
        return np.floor(t) if stepped else t, x > y

    checker = Checker(awkward)
    for dtype in definition_of(awkward).dtypes:
        cases = checker.cases(Key(awkward.name, Place.cpu, dtype, Layout.plain, usable_isas()[-1]))
        assert sum(checker.run(case) for case in cases if not case.is_gradient) > 400


@pytest.mark.slow(but=["add", "conv2d", "softmax", "concat"])
@pytest.mark.parametrize("name", table.builtins())
def test_each_built_in_passes(name):
    keys = [Key(name, Place.cpu, DType.float32, each, usable_isas()[-1]) for each in Layout]
    assert not problems(getattr(ops, name), keys[0], keys[-1])


def test_cuda_is_checked_with_sentinels(cuda, tmp_path):
    def key(op):
        return Key(op.name, Place.cuda, DType.float32, Layout.plain, None)

    (tmp_path / "k.cu.j2").write_text(
        "static __global__ void run(const arguments args) {\n"
        "    KR_EACH_ITEM(i, args.n + 1) args.y[i] = args.x[i] * 2;\n}\n"
        + LOOP
        % "return kr_launch(run, 1, *args, context);"
    )
    shapes = {"inputs": {"x": ("n",)}, "outputs": {"y": ("n",)}}
    op = registry.template(cuda=tmp_path / "k.cu.j2", **shapes)(doubled)
    assert problems(op, key(op))[0]["problem"] == "memory beside an output was written to"
    assert not problems(boxnorm().box_iou, key(boxnorm().box_iou))


@pytest.mark.slow
def test_the_command_prints_a_line_that_replays(tmp_path):
    folder = tmp_path / "my ops"
    folder.mkdir()
    (folder / "k.c.j2").write_text(LOOP % WHOLE)
    (folder / "mine.py").write_text(
        "import registry\n"
        "@registry.template(cpu='k.c.j2', inputs={'x': ['n']}, outputs={'y': ['n']}, dtypes='f4')\n"
        "def bad(x): return 2 * x\n"
        "@registry.transform(dtypes='f4')\n"
        "def good(x): return 2 * x\n"
    )

    def command(*words):
        return subprocess.run(
            [sys.executable, "-m", *words], cwd=folder, capture_output=True, text=True
        )

    done = command("registry", "check", str(folder / "mine.py"))
    assert (done.returncode, done.stderr) == (1, "error: 1 of 2 ops failed: mine.bad\n")
    assert re.search(r"mine.good: \d+ keys pass", done.stdout)
    again = command(*shlex.split(re.search("replay: (.*)", done.stdout)[1]))
    assert again.returncode == 1
    assert done.stdout.startswith(again.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rms_norm", "box_iou", "swiglu"])
def test_the_examples_pass(name):
    op = getattr(boxnorm(), name)
    keys = [
        Key(op.name, Place.cpu, each, Layout.plain, usable_isas()[-1])
        for each in definition_of(op).dtypes
    ]
    assert not problems(op, *keys)
