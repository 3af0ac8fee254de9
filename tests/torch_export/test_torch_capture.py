"""What an exported op is named, and which outer values a captured program or a backward sees."""

import gc
import shutil
import textwrap
import weakref

import numpy as np
import pytest
from support.errors import refused
from support.processes import run

import registry
from registry.dispatch.op import dispatcher_of

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from registry.torch import custom_op  # noqa: E402

SOURCE = """
import collections, enum, functools, math, os, types
import numpy as np, registry

NUMBER, ZERO, TABLE = 2.0, 0.0, np.float32([1, 2, 3])
WORDS, SETTINGS = {"up", "down", "left"}, {"gain": 5}
Pair = collections.namedtuple("Pair", "low high", defaults=[6])
PAIR, BOX = Pair(1, 9), types.SimpleNamespace(width=7)

class Level(enum.Enum):
    HIGH = 8

LEVEL = Level.HIGH

class Scaler:
    factor = 11
    def __call__(self, x):
        return x * self.factor

def helper(x, up=1, down=1):
    return np.sin(x) * up / down

inner, scaler = registry.transform(lambda x: x + 12), Scaler()
fixed = functools.partial(helper, up=3)

@registry.transform(dtypes=["float32", "float64"])
def formula(x, *, beta=1.5, mode="plain"):
    if mode in {"rare", "odd", "strange"} or mode in WORDS:
        y = fixed(x) * NUMBER + TABLE + SETTINGS["gain"] + PAIR.low + Pair(0).high + BOX.width
        y = registry.ops.relu(inner(scaler(y))) + LEVEL.value + math.pi - 13
        return np.copysign(y, ZERO).astype(np.float32)
    return x * beta + float(os.getenv("NO_SUCH_VARIABLE", 0))
"""
EDITS = [
    ("x * beta", "x / beta"),
    ("beta=1.5", "beta=2.5"),
    ("np.sin", "np.cos"),
    ("- 13", "- 14"),
    ("astype(np.float32)", "astype(np.float64)"),
    ('"odd"', '"even"'),
    ('"left"', '"right"'),
    ("2.0, 0.0", "3.0, 0.0"),
    ("2.0, 0.0", "2.0, -0.0"),
    ("[1, 2, 3]", "[1, 2, 4]"),
    ("[1, 2, 3]", "[[1], [2], [3]]"),
    ('"gain": 5', '"gain": 6'),
    ('"low high"', '"high low"'),
    ("defaults=[6]", "defaults=[7]"),
    ("width=7", "width=8"),
    ("HIGH = 8", "HIGH = 9"),
    ("factor = 11", "factor = 12"),
    ("x + 12", "x + 13"),
    ("up=3", "down=3"),
    ("down=1", "down=2"),
    ("ops.relu", "ops.tanh"),
    ("math.pi", "math.e"),
    ('"float32", "float64"', '"float32"'),
]


def name_of(source, module="notebook"):
    exec(source, space := {"__name__": module})
    return custom_op(space["formula"])._qualname


def test_every_edit_that_can_change_a_result_changes_the_name(monkeypatch):
    names = [name_of(SOURCE), *(name_of(SOURCE.replace(*edit)) for edit in EDITS)]
    monkeypatch.setenv("NO_SUCH_VARIABLE", "1")
    names.append(name_of(SOURCE))
    assert len(set(names)) == len(EDITS) + 2


def test_comments_and_the_module_do_not_change_the_name():
    assert name_of(SOURCE) == name_of(f"# A comment.\n{SOURCE}", module="script")


class Model(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x) + 1


def scaled():
    """An exported `x * x * weights * number`, and a function that sets both."""
    weights, number = np.float32([1, 2, 3]), 2.0

    def change(new_weights, new_number=2.0):
        nonlocal number
        weights[:], number = new_weights, new_number

    return custom_op(registry.transform(lambda x: x * x * weights * number)), change


def value_and_gradient(function):
    x = torch.ones(3, requires_grad=True)
    y = function(x)
    return y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()


def expected(weights, number=2.0):
    product = np.multiply(weights, number)
    return (product + 1).tolist(), (2 * product).tolist()


CAPTURES = {
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "make_fx": lambda model, x: make_fx(model)(x),
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_a_captured_program_keeps_its_values_and_an_eager_call_follows(capture):
    op, change = scaled()
    states, programs = [([1, 2, 3], 2.0), ([4, 5, 6], 2.0), ([4, 5, 6], 3.0)], []
    for state in states:
        change(*state)
        programs.append(capture(Model(op), torch.ones(3)))
    change([7, 8, 9])
    assert value_and_gradient(Model(op)) == expected([7, 8, 9])
    gc.collect()
    assert list(map(value_and_gradient, programs)) == [expected(*each) for each in states]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore:Converting a tensor")
@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_a_captured_program_keeps_an_outer_tensor(capture):
    weights = torch.ones(3)
    op = custom_op(registry.transform(lambda x: x * x * weights.numpy()))
    weights.fill_(4)
    program = capture(Model(op), torch.ones(3))
    weights.fill_(5)
    assert value_and_gradient(program) == expected([4, 4, 4], 1)
    assert value_and_gradient(Model(op)) == expected([5, 5, 5], 1)


def test_a_compiled_function_equals_eager_in_values_and_types():
    weights = np.float32([1, 2, 3])
    op = custom_op(registry.transform(lambda x: x * x * weights))
    compiled = torch.compile(lambda x: op(x) + 1, backend="aot_eager", fullgraph=True)
    assert value_and_gradient(compiled) == expected([1, 2, 3], 1)
    weights[:] = 4
    assert value_and_gradient(compiled) == expected([4, 4, 4], 1)
    pending = compiled(x := torch.ones(3, requires_grad=True))
    weights = np.full((2, 3), 5.0)
    torch.testing.assert_close(compiled(x), torch.full((2, 3), 6.0, dtype=torch.float64))
    assert torch.autograd.grad(pending.sum(), x)[0].tolist() == [8, 8, 8]


def test_backward_uses_the_values_of_its_forward():
    (op, change), x, results = scaled(), torch.ones(3, requires_grad=True), []
    for weight, number in (1, 2.0), (4, 2.0), (4, 3.0):
        change(weight, number)
        results.append(op(x)[0])
    change(0)
    op(x)
    gc.collect()
    assert [torch.autograd.grad(each, x)[0][0].item() for each in results] == [4, 16, 24]


def test_equal_formulas_share_a_name_and_follow_their_own_values():
    (first, change), (second, _) = scaled(), scaled()
    assert first._qualname == second._qualname
    change(5)
    assert [op(torch.ones(3)).tolist() for op in (first, second)] == [[10, 10, 10], [2, 4, 6]]


def test_a_formula_with_outer_values_passes_torch_s_checks():
    op, change = scaled()
    x = torch.tensor([1.0, -2, 3], dtype=torch.float64, requires_grad=True)
    assert set(torch.library.opcheck(op, (x,)).values()) == {"SUCCESS"}
    change(5)
    assert torch.autograd.gradcheck(op, x)


def our_ops():
    """torch defines more of its own as it imports its parts."""
    return {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("registry")}


def test_a_training_loop_defines_no_ops_and_keeps_no_old_values():
    weights, copies = np.zeros(3, np.float32), []
    op = registry.transform(lambda x: x * weights)
    custom_op(op)
    before = our_ops()
    for step in range(1, 21):
        weights[:] = step
        assert value_and_gradient(custom_op(op)) == ([step] * 3, [step] * 3)
        copies.append(weakref.ref(dispatcher_of(op).frozen()))
    gc.collect()
    assert our_ops() == before
    assert [each() is not None for each in copies] == [False] * 19 + [True]


def test_a_parameter_is_followed_and_a_generator_advances():
    weights, generator = torch.nn.Parameter(torch.ones(3)), np.random.default_rng(0)
    op = custom_op(registry.transform(lambda x: x * weights.detach().numpy()))
    compiled = torch.compile(lambda x: op(x), backend="eager", fullgraph=True)
    for value in 1, 2:
        weights.data.fill_(value)
        assert op(torch.ones(3)).tolist() == compiled(torch.ones(3)).tolist() == [value] * 3
    noisy = custom_op(registry.transform(lambda x: x + generator.random(1)))
    drawn = [noisy(torch.zeros(1, dtype=torch.float64)).item() for _ in range(3)]
    assert drawn == np.random.default_rng(0).random(3).tolist()


def test_another_number_of_results_is_refused():
    twice = False
    op = custom_op(registry.transform(lambda x: (x + 1, x + 2) if twice else x + 1))
    twice = True
    refused(TypeError, "now has 2 results", op, torch.ones(3))


#: These spare inductor from compiling its probes of the CPU and its headers.
QUICKLY = {
    "ATEN_CPU_CAPABILITY": "default",
    "TORCHINDUCTOR_VEC_ISA_OK": 1,
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0,
}
PROCESS = """
import os, torch
from registry.torch import custom_op

second = os.environ["PYTHONHASHSEED"] == "2"
factors = [3, 2] if second else [2, 3]
exported = {k: custom_op(registry.transform(eval(f"lambda x: x * {k}"))) for k in factors}
edited = custom_op(registry.transform(
    (lambda x: (x + 5).astype(np.float64)) if second else (lambda x: x + 4), name="edited"
))
weights = np.float32([5, 5, 5] if second else [1, 2, 3])
weighted = custom_op(registry.transform(lambda x: x * weights))
x = torch.ones(3)

class Model(torch.nn.Module):
    def forward(self, x):
        return op(x)

result = torch.compile(lambda x: edited(x) * 2, fullgraph=True)(x)
assert (result.tolist(), result.dtype) == ((edited(x) * 2).tolist(), edited(x).dtype)
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs g++")
def test_another_process_runs_the_same_formula_or_none(tmp_path):
    def process(code, seed):
        naming = f"exec({SOURCE!r}, space := {{'__name__': 'other'}})\n"
        naming += "print(custom_op(space['formula'])._qualname)\n"
        code = PROCESS + naming + textwrap.dedent(code)
        cache = tmp_path / "cache"
        return run(code, tmp_path, PYTHONHASHSEED=seed, TORCHINDUCTOR_CACHE_DIR=cache, **QUICKLY)

    saving = """
        weights[:] = 7
        for name, op in {"double": exported[2], "edited": edited, "weighted": weighted}.items():
            torch.export.save(torch.export.export(Model(), (x,)), f"{name}.pt2")
    """
    loading = """
        import pytest
        def loaded(name):
            return torch.export.load(f"{name}.pt2").module()(x).tolist()
        assert loaded("double") == [2, 2, 2]
        with pytest.raises(Exception) as missing:
            loaded("edited")
        print(missing.value)
        with pytest.raises(LookupError, match="other outer values"):
            loaded("weighted")
        weights[:] = 7
        assert loaded("weighted") == [7, 7, 7]
    """
    name = name_of(SOURCE)
    assert name in process(saving, 1)
    output = process(loading, 2)
    assert name in output
    assert "op_edited_" in output  # torch names the missing op, in its error or its log


def test_a_compiled_loop_still_follows_past_the_limit_on_recompiling():
    op, change = scaled()
    compiled = torch.compile(lambda x: op(x) + 1, backend="eager")
    for step in range(1, 21):
        change(step)
        assert value_and_gradient(compiled) == expected([step] * 3)
