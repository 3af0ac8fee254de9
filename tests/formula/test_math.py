import mpmath
import numpy as np
import pytest
from support import accuracy

import registry
from registry import ops


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", accuracy.FUNCTIONS)
def test_error_bound_over_the_whole_range(name, dtype, isa):
    [(error, where)] = accuracy.worst(name, dtype, [isa], count=20_000)
    assert error <= accuracy.BOUND, f"{name}{where}"


@pytest.mark.parametrize("name", ["exp", "log", "sin", "tan", "arctan", "tanh"])
def test_the_long_double_reference_agrees_with_mpmath(name):
    x = abs(accuracy.points(np.float64, 10, np.random.default_rng(0)))
    x = x[(x > 0) & ((x < 700) | (name != "exp"))]
    with mpmath.workprec(200):
        for point, value in zip(x, accuracy.reference(name, [x]), strict=True):
            exact = getattr(mpmath, name.replace("arc", "a"))(point)
            assert abs(mpmath.mpf(str(value)) - exact) <= abs(exact) * 2**-60


def test_ulps_notices_faults():
    exact = np.array([1, 1, 1, 0.0, np.inf])
    got = np.array([1, 1 + 5 * 2**-23, np.nan, -0.0, np.finfo("f4").max], "f4")
    assert accuracy.ulps(got, exact).tolist() == [0, 5, np.inf, np.inf, np.inf]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_results_come_out_whole(dtype, isa):
    def run(name, *args):
        kernel = registry.lookup(accuracy.formula(name), dtype=dtype, isa=isa)
        return kernel(*(np.array(arg, dtype) for arg in args)).tolist()

    n = np.arange(11)
    assert run("log10", 10**n) == run("log2", 2**n) == run("cbrt", n**3) == n.tolist()
    assert run("exp2", n) == run("power", 2, n) == (2**n).tolist()
    assert run("power", n, 2) == (n * n).tolist()
    assert [run(name, 0) for name in ("exp", "cos", "cosh", "expit")] == [1, 1, 1, 0.5]


def test_a_huge_angle_leaves_its_neighbours_alone(isa):
    kernel = registry.lookup(accuracy.formula("sin"), isa=isa)
    x = np.linspace(-9, 9, 300, dtype="f4")
    for position in (0, 37, 170, 299):
        mixed = x.copy()
        mixed[position] = 1e30
        expected = kernel(x)
        expected[position] = np.sin(float(np.float32(1e30)))
        np.testing.assert_array_equal(kernel(mixed, out=mixed), expected)


@pytest.mark.parametrize(("dtype", "reach"), [(np.float32, 12), (np.float64, 37)])
def test_gelu_keeps_its_digits_in_the_left_tail(dtype, reach):
    x = np.linspace(-reach, 6, 1500).astype(dtype)
    with mpmath.workprec(80):
        exact = [mpmath.nstr(value * mpmath.ncdf(value), 24) for value in x.tolist()]
    assert accuracy.ulps(ops.gelu(x), np.array(exact, np.longdouble)).max() <= 8


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_floor_divide_is_numpys_over_the_whole_range(dtype, isa):
    x, y = accuracy.arguments("fmod", dtype, 20_000)
    x = np.concatenate([x, y * np.rint(x / y)])  # quotients on the edge of a whole number
    y = np.concatenate([y, y])
    got = registry.lookup("floor_divide", dtype=dtype, isa=isa)(x, y)
    assert accuracy.ulps(got, (x // y).astype(np.longdouble)).max() == 0
