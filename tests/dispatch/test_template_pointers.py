"""A template's loads and stores convert by the type of their pointer."""

import numpy as np
import pytest
from support.arrays import assert_same
from support.errors import refused
from support.example import LOOP, declare

import registry
from registry import DType
from registry.backends.cuda.toolchain import NVCC
from registry.core.dtypes import USUAL, computed_as, is_float, numpy_type
from registry.dispatch.lookup import spec_for
from registry.dispatch.op import definition_of
from registry.formula import revisions

ON_CPU = """
    kr_i64 i = 0;
    for (; i + KR_LANES <= args->n; i += KR_LANES) STORE(args->%(to)s + i, LOAD(args->%(of)s + i));
    store_some(args->%(to)s + i, args->n - i, load_some(args->%(of)s + i, args->n - i));
    store_one(args->%(to)s + 1, load_one(args->%(of)s + 1));
"""
ON_CUDA = """
    KR_EACH_ITEM(i, args.n) {
        if (i %% 2) store_one(args.%(to)s + i, load_one(args.%(of)s + i));
        else store(args.%(to)s + i, load(args.%(of)s + i));
    }
"""
#: None is out of an integer's range. The first rounds wrongly to float16 by way of float32.
FRACTIONS = [1 + 2**-11 + 2**-30, 2.7, 0, 0.3, 100.9, 1, 126.5]


def real_of(dtype):
    kind = numpy_type(dtype)
    return np.dtype("i4") if kind.itemsize == 1 else computed_as(kind)


def values_of(dtype):
    kind = numpy_type(dtype)
    values = FRACTIONS if is_float(kind) else [3, 256, 0, -2, 200, 1, 1027]
    return np.resize(np.array(values).astype(kind), 35)


def on_both_places(folder, cpu, cuda, reference, **details):
    (folder / "k.c.j2").write_text(LOOP % cpu)
    (folder / "k.cu.j2").write_text(
        f"static __global__ void run(const arguments args) {{\n{cuda}\n}}\n"
        + LOOP % "return kr_launch(run, 1, *args, context);"
    )
    usual = {"inputs": {"x": ("n",)}, "outputs": {"y": ("n",)}}
    paths = {"cpu": folder / "k.c.j2", "cuda": folder / "k.cu.j2"}
    return registry.template(**paths, **usual | details)(reference)


def converter(folder, dtype):
    """An op that loads from each dtype that the kernel can hold, and stores to every dtype."""
    real = real_of(dtype)
    held = [each for each in USUAL if is_float(real) or np.can_cast(numpy_type(each), real)]
    copies = [(f"in_{each}", f"from_{each}", each, real.name) for each in held]
    copies += [("x", f"to_{each}", dtype, each) for each in USUAL]
    copies += [(f"in_{real}", "y", real.name, dtype)]
    inputs = {"x": dtype} | {f"in_{each}": each for each in held}
    fixed = inputs | {to: kind for _, to, _, kind in copies}
    op = on_both_places(
        folder,
        *(
            "".join(f"{{{text % {'of': of, 'to': to}}}}" for of, to, *_ in copies)
            for text in (ON_CPU, ON_CUDA)
        ),
        eval(f"lambda {', '.join(inputs)}: None"),
        inputs=dict.fromkeys(inputs, ("n",)),
        outputs={to: ("n",) for _, to, *_ in copies},
        dtypes=[dtype],
        fixed_dtypes={name: kind for name, kind in fixed.items() if name not in ("x", "y")},
    )
    return op, inputs.values(), copies


@pytest.mark.parametrize("dtype", USUAL, ids=str)
def test_every_pair_of_dtypes_converts(find, tmp_path, dtype):
    op, inputs, copies = converter(tmp_path, dtype)
    results = find(op, dtype)(*map(values_of, inputs))
    for got, (_, _, source, target) in zip(results, copies, strict=True):
        expected = values_of(source).astype(real_of(dtype)).astype(numpy_type(target))
        assert_same(got, expected)
        assert got.tobytes() == expected.tobytes()  # a bool is 0 or 1


def test_the_distinct_types_compile_with_nvcc(nvcc, tmp_path):
    op = converter(tmp_path, DType.float16)[0]
    spec = spec_for(definition_of(op), registry.Place.cuda, DType.float16, None)
    source = NVCC.write(spec, tmp_path)
    NVCC.compile_source(nvcc, None, source, tmp_path / "kernel.o")
    assert spec.symbol.encode() in (tmp_path / "kernel.o").read_bytes()


def test_one_value_is_stored_without_passing_through_real(find, tmp_path):
    body = "store_one(args%sindex, (kr_i64)16777217); store_one(args%stotal, 0.1);"
    op = on_both_places(
        tmp_path,
        body % ("->", "->"),
        body % (".", "."),
        lambda x: None,
        outputs={"index": (), "total": ()},
        fixed_dtypes={"index": "int64", "total": "float64"},
    )
    assert find(op)(np.ones(1, "f4")) == (2**24 + 1, 0.1)


@pytest.mark.parametrize(
    ("dtype", "fixed"), [("int32", "float32"), ("uint8", "int64"), ("int64", "bfloat16")]
)
def test_a_load_that_would_lose_values_does_not_compile(place, tmp_path, dtype, fixed):
    op = on_both_places(
        tmp_path,
        "STORE(args->y, LOAD(args->w));",
        "store_one(args.y, load_one(args.w));",
        lambda x, w: None,
        inputs={"x": ("n",), "w": ("n",)},
        dtypes=[dtype],
        fixed_dtypes={"w": fixed},
    )
    message = f'(?s)k.cu?.j2", line 2.*the {dtype} kernel computes in i.*; index th'
    refused(RuntimeError, message, registry.lookup, op, place, dtype)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8"])
def test_scratch_arrays_and_untyped_pointers(tmp_path, dtype):
    body = """
        element same[KR_LANES];
        real wide[KR_LANES];
        unsigned char raw[sizeof same];
        vector whole;
        for (kr_i64 i = 0; i < args->n; i += KR_LANES) {
            __builtin_memcpy(raw, args->x + i, sizeof raw);
            STORE(same, LOAD(raw));
            STORE(&whole, LOAD((const char *)same));
            for (int k = 0; k < KR_LANES; k++) wide[k] = whole[k] + load_one((void *)(same + k));
            STORE((void *)(args->y + i), LOAD(wide) + LOAD(&wide) - LOAD(&whole) + (vector){0, 0});
        }
    """
    x = np.arange(32).astype(dtype)
    assert_same(declare(tmp_path, body, lambda x: 3 * x, dtypes=[dtype])(x), 3 * x)


def test_a_bare_16_bit_pointer_is_refused_only_where_it_could_be_either_half(tmp_path):
    body = "const unsigned short *w = args->w;\nstore_one(args->y, %s);"
    details = {"inputs": {"x": ("n",), "w": ("n",)}, "fixed_dtypes": {"w": "float16"}}
    details["dtypes"] = ["float32", "bfloat16"]
    x, w = np.ones(1, numpy_type("bfloat16")), np.float16([-2])
    assert declare(tmp_path, body % "*w >> 14", lambda x, w: x, **details)(x, w) == 3
    op = declare(tmp_path, body % "load_one(w)", lambda x, w: x, **details)
    assert op(x.astype("f4"), w) == -2
    refused(RuntimeError, "both float16 and bfloat16 arrays; declare the pointer", op, x, w)


def test_an_output_changed_from_uint8_to_bool_gets_a_new_kernel(tmp_path):
    for fixed, byte in ("uint8", 2), ("bool", 1):
        body = "store_one(args->y, load_one(args->x));"
        op = declare(tmp_path, body, lambda x: x, fixed_dtypes={"y": fixed})
        assert op(np.float32([2])).tobytes() == bytes([byte])


@pytest.mark.parametrize(
    ("body", "is_affected"),
    [
        ("store_one(args->y, load_one(args->x));", True),
        ("args->y[0] = load_one(args->x);", False),
        ("*args->y = *args->x;", False),
    ],
)
def test_a_pack_is_passed_over_only_if_it_may_store_to_a_fixed_dtype(tmp_path, body, is_affected):
    op = declare(tmp_path, body, lambda x: x, fixed_dtypes={"y": "int32"})
    spec = next(definition_of(op).specs(DType.float32, "cpu", "baseline"))
    assert bool(revisions.corrected_since({}, spec.rules)) == is_affected
