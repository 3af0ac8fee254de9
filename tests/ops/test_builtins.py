"""Every declared transform, in every dtype and on every ISA, against a float64 reference."""

import numpy as np
import pytest
import scipy.special
from support.arrays import assert_close, assert_same, fenced, sample, widened

import registry
from registry import ops
from registry.core.dtypes import FLOATS, USUAL, is_float, numpy_type
from registry.dispatch import table
from registry.dispatch.op import definition_of, traits_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TRANSFORMS = {name: op for name, op in table.builtins().items() if traits_of(op).elementwise}
KEYS = [
    (name, dtype) for name, op in TRANSFORMS.items() for dtype in definition_of(op).usual_dtypes
]


def gated(gate):
    return lambda x: np.where(x == -np.inf, 0, x * gate(x))


#: Written apart from the formulas. An op that is in neither this nor NumPy is held to its formula.
REFERENCES = {
    "erf": scipy.special.erf,
    "sigmoid": scipy.special.expit,
    "relu": lambda x: np.where(x < 0, 0, x),
    "relu6": lambda x: np.where(x < 0, 0, np.where(x > 6, 6, x)),
    "clip": lambda x: x,
    "leaky_relu": lambda x: np.where(x > 0, x, x / 100),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_swish": gated(lambda x: np.clip(x + 3, 0, 6) / 6),
    "swish": gated(scipy.special.expit),
    "mish": gated(lambda x: np.tanh(np.logaddexp(0, x))),
    "gelu": gated(scipy.special.ndtr),
}
#: The size of the terms that cancel in an op's result.
SCALES = {"hard_sigmoid": 0.5, "gelu": 0.01}


def inputs(name, dtype, count):
    arrays = definition_of(TRANSFORMS[name]).formula.arrays
    args = [sample(count, dtype, seed, special=True) for seed in range(arrays)]
    if name == "power" and not is_float(args[1].dtype):
        args[1] &= 0x7F
    return args


@pytest.mark.parametrize(("name", "dtype"), [key for key in KEYS if key[0] != "cast"])
def test_matches_reference_at_every_position(name, dtype, find):
    kernel, args = find(name, dtype), inputs(name, dtype, 700)
    reference = REFERENCES.get(name) or getattr(np, name, TRANSFORMS[name].__wrapped__)
    whole = kernel(*args)
    assert whole.dtype == (args[0].dtype if is_float(args[0].dtype) else reference(*args).dtype)
    assert_close(whole, reference(*map(widened, args)), SCALES.get(name, 0))
    for count in [*range(1, 66), 127, 128, 129, 255, 256, 257, 321]:
        at_end = count % 2 == 1 or count > 32
        part = [fenced(arg[count : 2 * count], at_end) for arg in args]
        out = fenced(np.zeros(count, whole.dtype), at_end)
        assert_same(kernel(*part, out=out), whole[count : 2 * count])


@pytest.mark.parametrize("dtype", USUAL)
@pytest.mark.parametrize("to", USUAL)
def test_cast(dtype, to, find):
    to_float = is_float(numpy_type(to)) or to == "bool"
    x = sample(1001, dtype, special=to_float or dtype not in FLOATS)
    x = abs(x) if to == "uint8" and dtype in FLOATS else x
    assert_same(find("cast", dtype)(x, to), x.astype(numpy_type(to)))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_every_half_widens_and_every_tie_rounds_once_to_even(half, find):
    halves = np.arange(2**16, dtype=np.uint16).view(numpy_type(half))
    assert_same(find("cast", half)(halves, "f4"), halves.astype("f4"))
    lower = np.flatnonzero(np.isfinite(widened(halves)))
    step = widened(halves[lower + 1]) - widened(halves[lower])
    step = np.where(np.isinf(step), np.roll(step, 1), step)  # the tie that overflows
    expected = halves[np.concatenate([lower, lower + lower % 2, lower + 1])]
    for wide in (np.float32, np.float64):
        ties = (widened(halves[lower]) + step / 2).astype(wide)
        x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, ties * np.inf)])
        assert_same(find("cast", wide)(x, half), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("exponent", [2, 2.0, 3, 0.5, -0.5, -1, -2.0, 2.5, 0, 7])
def test_power_of_a_python_number(dtype, exponent, find):
    x = sample(300, dtype, special=True)
    for _ in ("cold", "warm"):
        assert_close(find("power", dtype)(x, exponent), widened(x) ** exponent)


def test_options(find):
    gelu, leaky_relu, hard_sigmoid = map(find, ("gelu", "leaky_relu", "hard_sigmoid"))
    x = sample(500)
    wide = widened(x)
    tanh_form = wide * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3))) / 2
    assert_close(gelu(x, approximate=True), tanh_form, scale=0.1)
    assert_same(gelu(x, 1), gelu(x, approximate=np.True_))
    assert_close(leaky_relu(x, -2), np.where(x > 0, wide, -2 * wide))
    assert_close(hard_sigmoid(x, slope=0.2, offset=0.25), np.clip(wide / 5 + 0.25, 0, 1), 0.25)
    assert leaky_relu(x, slope=np.float64(0.1)).dtype == np.float32


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
@pytest.mark.parametrize(
    "bounds", [(1, 5), (None, 5), (1, None), (5, 1), (-300, 300), (0.5, 2.5), (np.nan, 1)]
)
def test_clip(dtype, bounds, find):
    x = sample(200, dtype, special=True)
    assert_same(find("clip", dtype)(x, min=bounds[0], max=bounds[1]), np.clip(x, *bounds))


@pytest.mark.parametrize("first", [dtype for dtype in USUAL if dtype != "bfloat16"])
@pytest.mark.parametrize("second", ["float16", "int32", "int8", 2, 2.5, True, np.float64(2)])
def test_promotion_follows_numpy(first, second):
    x, y = sample(70, first), sample(70, second, 1) if isinstance(second, str) else second
    assert_same(ops.add(x, y), x + y)
    assert_same(ops.add(y, x), y + x)


def test_bfloat16_promotes_like_float16():
    x = sample(9, "bfloat16")
    others = {0.5: "bfloat16", np.int8(1): "bfloat16", np.float16(2): "float32", np.int32(3): "f8"}
    for other, dtype in others.items():
        assert ops.multiply(x, other).dtype == numpy_type(dtype)


def test_float_ops_convert_integers_as_numpy_does():
    for dtype in ("uint8", "int32"):
        x = np.arange(9, dtype=dtype)
        assert ops.sqrt(x).dtype == ops.sigmoid(x).dtype == np.sqrt(x).dtype
        assert_close(ops.sigmoid(x), scipy.special.expit(x.astype(float)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "bool"])
@pytest.mark.parametrize("exponent", [2, 3, 2.0, 5])
def test_integers_to_the_power_of_a_python_number(dtype, exponent):
    x = sample(300, dtype, special=True)
    for _ in ("cold", "warm"):
        got = ops.power(x, exponent)
        assert got.dtype == np.power(x, exponent).dtype
        assert_close(got, np.power(x, exponent))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_integer_division_on_and_beside_every_kind_of_multiple(dtype, find):
    def formula(x, y):
        return (
            *divmod(x.astype(dtype), y.astype(dtype)),
            np.fmod(x.astype(dtype), y.astype(dtype)),
        )

    y = np.concatenate([np.arange(-128, 256), sample(600, dtype, special=True)])[:, None]
    x = sample((len(y), 300), dtype, 1, special=True) // y * y + np.tile([-1, 0, 1], 100)
    kernel = find(registry.transform(formula), "int64")
    for got, expected in zip(kernel(x, y), formula(x, y), strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize("bound", [{"min": 1234.7}, {"max": -1234.7}, {"min": 0.5}])
def test_a_float_bound_may_lie_past_an_integer_dtype(bound):
    x = np.int8([-128, 0, 127])
    np.testing.assert_array_equal(ops.clip(x, **bound), np.clip(x, **bound))
