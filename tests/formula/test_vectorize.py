"""`registry.vectorize` against calling the function on each element."""

import dataclasses
import logging
import math
import pickle
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest
from support import random_scalar_programs
from support.errors import refused
from support.processes import without_compiler
from support.scalar_functions import (
    COUNTS,
    EXAMPLES,
    OTHER_REALS,
    REALS,
    collatz_steps,
    curve,
    kepler,
    reference,
)
from support.signals import signalled

import registry
from registry.dispatch.engine import kinds_of
from registry.dispatch.op import formula_of


def assert_same(got, function, *arrays, rtol=1e-12, **named):
    got = got if isinstance(got, tuple) else (got,)
    for own, exact in zip(got, reference(function, *arrays, **named), strict=True):
        if exact.dtype.kind in "fc":
            np.testing.assert_allclose(own, exact, rtol=rtol, atol=rtol)
        else:
            np.testing.assert_array_equal(own, exact, strict=True)


def run(function, *arrays, **named):
    """The op's results, after comparing them with the function's."""
    got = registry.vectorize(function)(*arrays, **named)
    assert_same(got, function, *arrays, **named)
    return got


@pytest.mark.slow(but=["collatz_steps", "mandelbrot", "curve", "loops_with_exits", "tables"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_kind_of_control_flow(name):
    function, arrays = EXAMPLES[name]
    run(function, *arrays)


@pytest.mark.slow
def test_each_place_and_isa(find):
    def together(x, y, n):
        looped = EXAMPLES["loops_with_exits"][0](n, n // 2 + 1)
        return curve(x, y), kepler(x, abs(y) / 4), *looped, *EXAMPLES["tables"][0](x, n)

    kernel = find(registry.vectorize(together), "f8")
    for count in 1, 5, 101:
        arrays = REALS[:count], OTHER_REALS[:count], COUNTS[:count]
        assert_same(kernel(*arrays), together, *arrays)
    with pytest.raises(IndexError, match=r"scalar_functions.py.*\n.*WEIGHTS\[int\(x\)\]"):
        kernel(np.where(np.arange(101) == 77, 4.5, REALS), OTHER_REALS, COUNTS)


@pytest.mark.slow(but=["2"])
@pytest.mark.parametrize("seed", range(2, 10))
def test_random_programs_equal_python(seed):
    random_scalar_programs.check(seed)


@pytest.mark.slow
def test_a_random_program_on_each_place_and_isa(find):
    random_scalar_programs.check(13, lambda op: find(op, "f8"))


@pytest.mark.slow
def test_nvrtc_compiles_loops_tables_and_errors(nvrtc, monkeypatch):
    def together(x, y):
        z = EXAMPLES["complex_numbers"][0](x, complex(x, y))
        return curve(x, y), kepler(x, y), *z, *EXAMPLES["tables"][0](x, int(y))

    monkeypatch.setenv("REGISTRY_CUDA_ARCHS", "sm_90")
    kernel = registry.lookup(registry.vectorize(together), "cuda")
    with zipfile.ZipFile(kernel.library) as archive:
        assert any(name.endswith("sm_90.cubin") for name in archive.namelist())


def test_range_and_or_and_max_are_pythons(find):
    table = (5, 0, 7)

    def hard(start, stop, step, far, a, b):
        i = -1
        for i in range(start, stop, step):  # noqa: B007
            pass
        return i, stop and 3, far < 3 and table[far], max(a, b), min(a, b)

    ends = np.array([[0, 7, 2], [9, 2, -3], [4, 4, 1]]).T
    got = find(registry.vectorize(hard), "f8")(
        *ends, np.array([10**9, 2, -1]), np.array([np.nan, 3, 1]), np.array([3, np.nan, 2])
    )
    expected = [6, 3, -1], [3, 3, 3], [0, 7, 7], [np.nan, 3, 2], [np.nan, 3, 1]
    np.testing.assert_array_equal(got, expected)


def test_types_that_meet_after_a_branch(place):
    def large(x):
        v = 0
        if x > 5:
            v = x
        return v

    def or_float(x):
        return x if x > 5 else 0.5

    def wraps_on_one_path(x):
        v = x if x > 5 else 0
        return v - 10

    def call(function, x):
        return registry.vectorize(function)(registry.asarray(x, place)).numpy().tolist()

    x = np.array([2**53 + 1, 3], np.uint64)
    assert call(large, x) == [2**53 + 1, 0]
    with pytest.raises(OverflowError, match="does not fit in float64"):
        call(or_float, x)
    assert call(wraps_on_one_path, np.uint8([7, 3])) == [253, -10]


def test_spare_lanes_neither_loop_nor_raise():
    def steps_to_one(n):
        assert n > 0
        steps = 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return steps

    op = registry.vectorize(steps_to_one)
    for count in range(34):
        for n in COUNTS[:count], COUNTS[: 2 * count : 2]:
            assert op(n).tolist() == list(map(collatz_steps, n))
    image = COUNTS[:30].reshape(1, 5, 2, 3)
    blocked = op(registry.asarray(image, layout="nChw16c"))
    assert_same(np.asarray(registry.asarray(blocked, layout="plain")), collatz_steps, image)


class Overheated(Exception):
    def __init__(self, degrees):
        super().__init__(f"{degrees} is too hot")


def faulty(x, kind):
    if kind == 1:
        raise ValueError(f"x must be small, not {x}")
    assert kind != 2, "not two"
    if kind != 3:
        y = x
    while kind == 4:
        x += 1
        if x > 10:
            raise Overheated(x)
    if kind == 5:
        return None
    factorial = 1
    for k in range(1, 30 if kind == 6 else 20):
        factorial *= k
    return (
        y
        + (1.0, 2.0, 3.0)[kind - 10 if kind == 7 else 0] * 0
        + (factorial > 0)
        + (1, 2, 3)[4 * (kind == 8)]
        + int(x)
    )


@pytest.mark.slow(but=["cpu"])
def test_errors_are_raised_with_their_line(place):
    op = registry.vectorize(faulty)

    def call(x, kind):
        kinds = np.where(np.arange(50) == 41, kind, 0)
        return op(*(registry.asarray(each, place=place) for each in (np.full(50, x), kinds)))

    for kind, error, message in (
        (1, ValueError, r"x must be small, not \.\.\.\n.*test_vectorize.py\", line \d+\n +raise"),
        (2, AssertionError, "not two"),
        (3, UnboundLocalError, "'y'"),
        (4, Overheated, "too hot"),
        (5, TypeError, "without returning a value"),
        (6, OverflowError, r"64 bits.*\n.*\n +factorial \*= k"),
        (8, IndexError, "out of range"),
    ):
        with pytest.raises(error, match=message) as caught:
            call(1.5, kind)
        assert isinstance(caught.value, registry.RegistryError)
    with pytest.raises(ValueError, match="cannot convert NaN"):
        call(math.nan, 0)
    assert np.asarray(call(1.5, 7).to("cpu")).tolist() == [4.5] * 50


def test_gradients_go_through_branches_and_loops():
    mean, eccentricity = REALS, abs(OTHER_REALS) / 4
    op = registry.vectorize(kepler)
    angle = op(mean, eccentricity)
    slope = 1 / (1 - eccentricity * np.cos(angle))
    found = op.grad(mean, eccentricity, OTHER_REALS)
    np.testing.assert_allclose(found, OTHER_REALS * [slope, slope * np.sin(angle)], rtol=1e-9)


def test_options_may_come_by_position():
    @registry.vectorize
    def shrunk(x, limit, mode="halve", signed=True):
        if mode == "limit":
            return limit
        while abs(x) > limit:
            x /= 2
        return x if signed else abs(x)

    x, limit = np.array([[-8.0], [3.0]]), np.array([1.0, 4.0])
    assert shrunk(x, limit).tolist() == [[-1, -4], [0.75, 3]]
    assert shrunk(x, 4, "halve", False).tolist() == [[4], [3]]
    assert shrunk(x, limit, "limit").tolist() == [[1, 4], [1, 4]]


class Wrapped:
    def __init__(self, x):
        self.is_set = bool(x)


def _factorial(n):
    return 1 if n < 2 else n * _factorial(n - 1)


def _with_try(x):
    try:
        return 1 / x
    except ZeroDivisionError:
        return 0.0


def _through_another_name(x):
    first = second = [x]
    second += [x]
    return len(first)


@dataclasses.dataclass(frozen=True)
class Pair:
    low: int
    high: int


def test_objects_that_leave_a_loop_hold_their_last_values():
    names = {"k'0'": 10, "k 1": 20}

    def last_turn(n):
        while True:
            pair, later, seen = Pair(n, n + 1), lambda k=n: k, {n, 5}
            if (n := n // 2) < 3:
                break
        constant = names[f"k{'0'!r}"] + names[f"k{1!s:>2}"]
        return pair.high + 100 * later() + (4 in seen) + constant, complex(n, math.inf).real

    run(last_turn, np.array([1, 7, 100, 1000, 17]))


def test_an_error_keeps_a_class_that_is_laid_out_in_c():
    def missing(x):
        if x > 0:
            raise FileNotFoundError("no table")
        return x

    for op in registry.vectorize(missing), registry.transform(missing):
        with pytest.raises(FileNotFoundError, match="no table"):
            op(np.ones(1))


def test_isqrt_refuses_what_a_python_int_cannot_hold():
    with pytest.raises(OverflowError, match="outgrown 64 bits"):
        registry.vectorize(lambda n: math.isqrt(n))(np.uint64([4, 2**64 - 1]))


def test_refusals_name_the_cause_and_one_line():
    signs = np.vectorize(math.copysign)
    for function, message in (
        (_with_try, "`try` or `with`"),
        (lambda x: _factorial(int(x)), "recursion whose depth varies"),
        (lambda x: print(x) or x, r"print\(\) may have an effect"),
        (lambda x: x > 9 and warnings.warn("large", stacklevel=1), "may have an effect"),
        (lambda x: x > 9 and logging.error("large"), "may have an effect"),
        (lambda x: np.random.rand() * x, "another result each time"),
        (lambda x: Wrapped(x).is_set, "a Wrapped cannot be made of values that vary"),
        (lambda x: signs(x, x), "use copysign.pyfunc"),
        (lambda x: x[0], "each argument here is one element"),
        (lambda x: math.sqrt(x, 2), "takes 1 arguments, not 2"),
        (lambda x: len(str(x)), "can only be an error's message"),
        (lambda x: "7" in f"{x:.1f}", "can only be an error's message"),
        (lambda x: "%d" % x == "1", "can only be an error's message"),  # noqa: UP031
        (lambda x: len({x, 1}), "can only be tested with `in`"),
        (_through_another_name, r"\+= changes a list"),
        (lambda x: math.gcd(x, 4), "must be an integer"),
        (lambda x: (x, x) if x > 0 else x, "the number of results differs"),
    ):
        with pytest.raises(registry.RegistryError, match=message) as caught:
            registry.vectorize(function)(REALS)
        assert str(caught.value).count("test_vectorize.py") == 1
    refused(TypeError, "use copysign.pyfunc", registry.vectorize, signs)


def test_it_pickles_and_follows_outer_values():
    limit = 5

    @registry.vectorize
    def halvings(n):
        count = 0
        while n > limit:
            n, count = n // 2, count + 1
        return count

    copies = [
        pickle.loads(pickle.dumps(k)) for k in (halvings, registry.lookup(halvings, dtype="i8"))
    ]
    for op in halvings, *copies:
        assert op(np.array([5, 6, 48])).tolist() == [0, 1, 4]
    limit = 0
    assert halvings(np.array([5, 6, 48])).tolist() == [3, 3, 6]


PACKED = """
import registry

@registry.vectorize(dtypes=["float32"])
def root(a, *, tolerance=1e-6):
    if a < 0:
        raise ValueError("negative")
    x = a + 1
    while x * x - a > tolerance * a:
        x = (x + a / x) / 2
    return x
"""


@pytest.mark.slow
def test_it_ships_in_a_pack_with_its_gradient_and_its_errors(prebuilt, tmp_path):
    (tmp_path / "roots.py").write_text(PACKED)
    command = [sys.executable, "-m", "registry", "build", "roots", "--isas", "baseline"]
    subprocess.run(command, cwd=tmp_path, check=True)
    (tmp_path / "roots.py").write_text(f"# Lines and names play no part.\n{PACKED}")
    code = """from roots import root
print(root(9 * x).round(4), root.grad(4 * x, x, tolerance=1e-7).round(4))
try: root(-x)
except ValueError as error: print(error)"""
    output = without_compiler(code, tmp_path, REGISTRY_ISA="baseline")
    assert output.startswith("[3.] [0.25]\nnegative\n")
    assert 'roots.py", line 8' in output


def test_a_pack_knows_a_function_by_one_digest_on_each_python():
    def origin(name):
        function, arrays = EXAMPLES[name]
        return formula_of(registry.vectorize(function)).formula.trace(kinds_of(arrays)).origin

    assert [origin(k) for k in ("collatz_steps", "loops_with_exits", "generators")] == [
        "13efdeea021c7a594954",
        "2a836802893cf5e20b87",
        "f421db3e600c866b36ee",
    ]


def test_ctrl_c_ends_an_endless_loop():
    @registry.vectorize
    def endless(x):
        while x > 0:
            x = x * 0.5 + 1
        return x

    bound = registry.lookup(endless, dtype="f8").bind(x := np.zeros(3))
    for _ in range(3):
        bound()
    x[1] = 1
    for call in bound, lambda: endless(x), lambda: endless(np.r_[np.zeros(10**5), 1]):
        with pytest.raises(KeyboardInterrupt), signalled():
            call()
