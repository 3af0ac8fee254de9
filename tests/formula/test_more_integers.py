"""int16, uint16, uint32 and uint64, whose kernels are compiled on first use."""

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.ufuncs import EXACT, defined, every_exact_ufunc

import registry
from registry import Place, ops
from registry._commands.build import select
from registry.core.dtypes import USUAL

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = ["uint16", "int16", "uint32", "uint64"]


def operands(dtype, count=500):
    """Half of the second operand is small, for the shifts."""
    x, y = (sample(count, dtype, seed, special=True) for seed in (0, 1))
    y[::2] %= 70
    x[:4] = y[2:6] = np.iinfo(dtype).max, np.iinfo(dtype).min, 0, 1
    return x, y


@pytest.mark.slow(but=["avx2-uint16", "avx512-uint16"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_exact_ufunc(find, dtype):
    x, y = operands(dtype)
    ufuncs = [ufunc for name in EXACT if defined(ufunc := getattr(np, name), x)]
    for part in ufuncs[:22], ufuncs[22:]:
        formula = every_exact_ufunc(part)
        for got, expected in zip(
            find(registry.transform(formula), dtype)(x, y), formula(x, y), strict=True
        ):
            assert_same(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", INTEGERS)
def test_conversions_and_mixed_signs(place, dtype):
    def formula(x, signed, real):
        kinds = ("f2", "f4", "f8", "i1", "i2", "u2", "u4", "i8", "u8", "?")
        return (*map(x.astype, kinds), x < signed, x == signed, x + signed, real.astype(x.dtype))

    x, signed = operands(dtype)[0], sample(500, "int64", 2, special=True)
    arrays = x, signed, (x >> 1).astype("f8") * 1.5
    results = registry.transform(formula)(*(registry.asarray(each, place) for each in arrays))
    for got, expected in zip(results, formula(*arrays), strict=True):
        assert_same(np.asarray(got.to("cpu")), expected)


@pytest.mark.parametrize(
    "dtype", ["uint16", *(pytest.param(each, marks=pytest.mark.slow) for each in INTEGERS[1:])]
)
def test_reductions_movement_and_lookups(place, dtype):
    def formula(image, table):
        return image.sum(0), image.max(), image.min(1), table[image % 7].T, image.mean()

    arrays = operands(dtype, 40 * 37)[0].reshape(40, 37), sample(7, dtype, 3)
    *results, mean = registry.transform(formula)(
        *(registry.asarray(each, place) for each in arrays)
    )
    for got, expected in zip(results, formula(*arrays), strict=False):
        assert_same(np.asarray(got.to("cpu")), expected)
    np.testing.assert_allclose(np.asarray(mean.to("cpu")), arrays[0].mean(), rtol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", INTEGERS)
def test_built_ins(place, dtype):
    x, y = (each.reshape(20, 25) for each in operands(dtype))
    a, b = (registry.asarray(each, place) for each in (x, y))
    pairs = [
        (ops.add(a, b), x + y),
        (ops.max(a, 0), x.max(0)),
        (ops.concat([a, b], 1), np.concatenate([x, y], 1)),
        (ops.cast(a, "float32"), x.astype("float32")),
    ]
    for got, expected in pairs:
        assert_same(np.asarray(got.to("cpu")), expected)


@pytest.mark.slow
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_template_tells_uint16_from_a_half(find, tmp_path, half):
    (tmp_path / "k.c.j2").write_text(
        "KR_EXPORT int {{ symbol }}(const arguments *args, const kr_context *context) {\n"
        "    for (int i = 0; i < args->n; i++)\n"
        "        store_one(args->y + i, load_one(args->x + i) * load_one(args->counts + i));\n"
        "    return KR_OK;\n}\n"
    )
    (tmp_path / "k.cu.j2").write_text(
        "static __global__ void run(arguments args) {\n"
        "    for (int i = 0; i < args.n; i++)\n"
        "        store(args.y + i, load(args.x + i) * load(args.counts + i));\n}\n"
        "KR_EXPORT int {{ symbol }}(const arguments *args, const kr_context *context) {\n"
        "    return kr_launch(run, 1, *args, context);\n}\n"
    )
    op = registry.template(
        cpu=tmp_path / "k.c.j2",
        cuda=tmp_path / "k.cu.j2",
        inputs={"x": ("n",), "counts": ("n",)},
        outputs={"y": ("n",)},
        fixed_dtypes={"counts": "uint16"},
    )(lambda x, counts: x * counts)
    x, counts = sample(9, half), np.arange(9, dtype=np.uint16) * 300
    assert_same(find(op, half)(x, counts), (x.astype("f4") * counts).astype(x.dtype))


def test_a_build_has_only_the_usual_dtypes_unless_told():
    assert {spec.key.dtype for spec in select(["add"])} == set(USUAL)
    asked = select(["add"], [Place.cpu], [registry.DType.uint16])
    assert {spec.key.dtype for spec in asked} == {"uint16"}


def dividends(dtype):
    """Every value of a narrow type; for a wide one, values of every size and both its ends."""
    info = np.iinfo(dtype)
    if info.bits <= 16:
        return np.arange(info.min, info.max + 1).astype(dtype)
    rng = np.random.default_rng(0)
    random = rng.integers(info.min, info.max, 3000, dtype) >> rng.integers(
        0, info.bits, 3000, dtype
    )
    return np.append(
        random, np.array([info.min, info.min + 1, 0, 1, info.max - 1, info.max], dtype)
    )


@pytest.mark.slow(but=[f"{isa}-int64" for isa in ("avx2", "avx512")])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "int64", "uint64"])
def test_division_by_arrays_numbers_and_constants(find, dtype):
    def formula(x, y):
        return x // y, x % y, x // 7, x // 16

    x, kernel = dividends(dtype), find(registry.transform(formula), dtype)
    small = np.arange(-3, 4).astype(dtype)
    y = np.concatenate([x[:: max(1, x.size // 256)][: 256 if x.size < 9999 else 20], x[-6:], small])
    multiples = x // np.resize(y, x.size) * np.resize(y, x.size)
    calls = [(x, y[:, None]), *((k, np.resize(y, x.size)) for k in (multiples, multiples - 1))]
    for args in calls:
        for got, expected in zip(kernel(*args), formula(*args), strict=True):
            assert_same(got, np.broadcast_to(expected, got.shape))
