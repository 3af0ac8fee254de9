import ctypes
import dataclasses
import gc
import inspect
import pydoc
import sys
import tracemalloc

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.processes import run

import registry
from registry import RegistryError, ops
from registry.backends.cpu.features import usable_isas


def test_a_kernel_describes_itself(isa):
    kernel = registry.lookup("prelu", place="cpu", dtype=np.float32, isa=isa)
    assert dataclasses.astuple(kernel.key) == ("prelu", "cpu", "float32", "plain", isa)
    assert kernel.key in set(registry.kernels("prelu"))
    assert kernel.symbol == f"kr_prelu__cpu_f32_plain_{isa}"
    assert kernel.symbol in kernel.source
    assert "templates/cpu/transform.c.j2" in kernel.source
    assert ctypes.CDLL(kernel.library)[kernel.symbol]
    with pytest.raises(dataclasses.FrozenInstanceError):
        kernel.key.op = "other"


def test_spellings_of_one_key_give_one_kernel():
    spellings = ["float64", "f8", float, np.float64, np.dtype(">f8"), registry.DType.float64]
    found = {registry.lookup("add", dtype=each) for each in spellings}
    assert found == {registry.lookup(ops.add, registry.Place.cpu, "double", isa=usable_isas()[-1])}


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("prelo", {}, "no op 'prelo'; did you mean prelu"),
        ("add", {"place": "tpu"}, "no place 'tpu'; choose from cpu, cuda"),
        ("add", {"dtype": "float128"}, "no dtype 'float128'; the dtypes are float32"),
        ("exp", {"dtype": "int32"}, "no kernel for dtype int32; it has float32, float64"),
        ("add", {"layout": "nChw4c"}, "no layout 'nChw4c'; choose from plain"),
        ("add", {"isa": "sse9"}, "no ISA 'sse9'"),
        ("add", {"isa": "neon"}, "ISA neon.*baseline"),
        ("add", {"place": "cuda", "isa": "avx2"}, "leave isa out"),
    ],
)
def test_a_miss_names_the_part_and_what_exists(name, key, message):
    with pytest.raises(LookupError, match=message) as caught:
        registry.lookup(name, **key)
    assert isinstance(caught.value, RegistryError)


def test_registry_isa_is_a_cap():
    output = run(
        """
        print({str(key.isa) for key in registry.kernels("add") if key.isa})
        ops.add(np.ones(3), 1.0)
        try:
            registry.lookup("add", isa="avx2")
        except LookupError as error:
            print(error)
        """,
        REGISTRY_ISA="baseline",
        REGISTRY_VERBOSE=1,
    )
    assert "{'baseline'}" in output
    assert "loaded kr_add__cpu_f64_plain_baseline" in output
    assert "no kernel for ISA avx2" in output


X = sample(4)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: registry.lookup("add")(X, X.astype("f8")), TypeError, "float32 kernel.*float64"),
        (lambda: registry.lookup("prelu")(X.astype("f8"), 1.0), TypeError, "float32 kernel"),
        (lambda: ops.add(X, X[:3]), ValueError, r"x \(4,\), y \(3,\)"),
        (lambda: ops.add(X), TypeError, "missing a required argument: 'y'"),
        (lambda: ops.add(X, X, X), TypeError, "too many"),
        (lambda: ops.add(X, X, x=X), TypeError, "multiple values"),
        (lambda: ops.relu(X, slope=1), TypeError, "slope"),
        (lambda: ops.prelu(X), TypeError, "alpha"),
        (lambda: ops.prelu(X.astype(int), 1), TypeError, "no int64 kernel"),
        (lambda: ops.negative(X > 0), TypeError, "no bool kernel"),
        (lambda: ops.add(X, X.astype("m8")), TypeError, "y has dtype timedelta64"),
        (lambda: ops.add(X, None), TypeError, "y has dtype object"),
        (lambda: ops.add(X, [[1], [1, 2]]), ValueError, "y cannot be read"),
        (lambda: ops.add(X, np.ma.masked_less(X, 0)), TypeError, "masked"),
        (lambda: ops.add(X.astype("u1"), -1), OverflowError, "-1"),
        (lambda: ops.leaky_relu(X, slope=X), TypeError, "must be one number"),
        (lambda: ops.cast(X, "float8"), TypeError, "no dtype 'float8'"),
        (lambda: ops.gelu(X, "none"), ValueError, "True"),
        (lambda: ops.add(X, X, stream=1), ValueError, "stream"),
        (lambda: registry.set_num_threads(0), ValueError, "from 1"),
        (lambda: registry.transform(np.add), TypeError, "lambda|rename"),
        (lambda: registry.transform(lambda x: x, dtypes=["f4", "float32"]), ValueError, "once"),
    ],
)
def test_wrong_arguments(call, kind, message):
    ops.add(X, X)
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, RegistryError)


def test_a_bound_call_reads_afresh_and_allocates_nothing():
    x, alpha, y = sample((8, 3)), np.ones(3, "f4"), np.empty((8, 3), "f4")
    call = registry.lookup("prelu").bind(x, alpha, mode="channel", out=y)
    alpha[:] = 0
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result is y, peak) == (True, 0)
    assert_same(y, np.maximum(x, 0))


def test_a_bound_call_refreshes_its_copies():
    x, swapped = np.arange(9.0).reshape(3, 3), np.zeros(3, ">f8")
    expected = x.copy()
    call = registry.lookup("add", dtype="f8").bind(x.T, swapped, out=x)
    for step in range(3):
        swapped[:] = step
        expected = expected.T + step
        assert_same(call(), expected.copy())


def test_warm_calls_leak_no_references():
    x, out, slope = sample(20), sample(20), np.float32(0.3)
    watched = [x, out, slope, x.dtype]

    def calls():
        ops.leaky_relu(x, slope=slope, out=out), ops.clip(x, max=slope), ops.add(x, slope)
        ops.prelu_grad(x, slope, x), registry.lookup("add").bind(x, 1, out=out)()

    def counts():
        gc.collect()  # earlier tests' garbage holds the dtype too
        return [sys.getrefcount(each) for each in watched]

    calls()
    before = counts()
    for _ in range(200):
        calls()
    assert counts() == before


def test_a_users_op_does_not_disturb_a_builtin():
    @registry.transform
    def gelu(x):
        return x + 1

    assert gelu.name == f"{__name__}.gelu"
    assert registry.lookup("gelu").key.op == "gelu"
    assert_same(registry.lookup(gelu.name)(X), X + 1)
    assert registry.transform(name="relu")(lambda x: x).name == f"{__name__}.relu"


def test_a_bare_name_finds_the_only_match():
    registry.transform(lambda x: x, name="first.twin")
    assert registry.lookup("twin").key.op == "first.twin"
    registry.transform(lambda x: x, name="second.twin")
    with pytest.raises(LookupError, match=r"first\.twin, second\.twin"):
        registry.lookup("twin")


def test_dtypes():
    only = registry.transform(lambda x, y: x * y, dtypes=["float32"])
    assert {key.dtype for key in registry.kernels(only)} == {"float32"}
    assert only(np.ones(2, "u1"), np.ones(2, "f4")).dtype == np.float32
    with pytest.raises(TypeError, match="no float64 kernel"):
        only(np.ones(2), np.ones(2))
    shift = registry.transform(lambda x: x << 1)
    with pytest.raises(LookupError, match=r"(?s)it has int32.*left_shift"):
        registry.lookup(shift, dtype="float32")


def test_an_op_follows_its_constants_until_it_is_defined_again():
    ops_made = []
    for factor in (2, 3):

        @registry.transform
        def redefined(x):
            return x * factor  # noqa: B023

        ops_made.append(redefined)
    old, new = ops_made
    assert_same(old(X), X * 2)
    kernel = registry.lookup("redefined")
    assert_same(new(X), X * 3)
    factor = 5
    assert_same(new(X), X * 5)
    assert_same(old(X.astype("f8")), X.astype("f8") * 2)
    assert_same(kernel(X), X * 3)
    assert kernel.symbol != registry.lookup("redefined").symbol


def test_a_users_text_never_becomes_c():
    def formula(größe, *, int=2.0):
        return größe * int

    op = registry.transform(formula, name='*/ "{{ 1 }}" ../$(x)\n#error')
    kernel = registry.lookup(op)
    assert_same(kernel(X), X * 2)
    assert kernel.symbol.isidentifier()
    assert "#error" not in kernel.source


def test_help_shows_real_signatures():
    text = "(x, alpha, mode='all', axis=1, *, out=None, stream=None)"
    assert str(inspect.signature(ops.prelu)) == text
    assert f"prelu{text}" in pydoc.render_doc(ops.prelu, renderer=pydoc.plaintext)
    assert str(inspect.signature(ops.leaky_relu)) == "(x, slope=0.01, *, out=None, stream=None)"
