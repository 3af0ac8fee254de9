"""The 8-bit floats, against ml_dtypes."""

import numpy as np
import pytest
from support.arrays import assert_same, sample

import registry
from registry import ops
from registry.core.dtypes import numpy_type

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]


@pytest.mark.slow(but=[f"{isa}-float8_e4m3fn" for isa in ("avx2", "avx512")])
@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_value_widens_and_every_half_rounds(find, dtype):
    kind = numpy_type(dtype)
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype("f8")  # with every tie
    x = np.concatenate([halves, np.nextafter(halves, 0), halves * (1 + 2.0**-40), halves * 2.0**30])
    codes = np.resize(np.arange(256, dtype=np.uint8), x.size).view(kind)
    op = registry.transform(lambda x, codes: (x.astype(kind), codes.astype("f4"), -codes))
    rounded, widened, negated = find(op, "f8")(x, codes)
    assert_same(widened, codes.astype("f4"))
    assert_same(negated, -codes)

    # ml_dtypes goes through float32, so the values beside a tie are first moved clear of it.
    beside = np.concatenate(
        [halves * (1 + step) for step in (0, -(2.0**-20), 2.0**-20, 2.0**30 - 1)]
    )
    assert_same(rounded, beside.astype(kind))
    assert (np.signbit(rounded.astype("f4")) == np.signbit(x))[x == x].all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOAT8)
def test_promotion_is_that_of_ml_dtypes(dtype):
    x = sample(40, dtype)
    for other in [*FLOAT8, "float16", "bfloat16", "int8", "int16"]:
        y = (sample(40, seed=1)).astype(numpy_type(other))
        assert_same(ops.add(x, y), x + y)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOAT8)
def test_quantizing_rows_and_back(place, dtype):
    kind = numpy_type(dtype)

    def quantize(x):
        scale = abs(x).max(-1, keepdims=True) / 448
        return (x / scale).astype(kind), scale

    def restore(codes, scale):
        return (np.pad(codes, ((0, 0), (1, 1)))[:, ::-1] * scale).T

    x = sample((7, 45))
    placed = registry.transform(quantize)(registry.asarray(x, place))
    for got, own in zip(placed, quantize(x), strict=True):
        assert_same(np.asarray(got.to("cpu")), own)
    assert_same(np.asarray(registry.transform(restore)(*placed).to("cpu")), restore(*quantize(x)))
