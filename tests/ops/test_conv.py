"""conv2d, conv2d_transpose and matmul against float64, in every layout, between guard pages."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.special
from support import windows
from support.arrays import assert_same, sample, scattered, widened
from support.convolutions import cases, check_epilogue
from support.errors import refused
from support.processes import run
from support.targets import LAYOUTS, assert_near, logical, pick

import registry
from registry import ops

CHANNELS = [1, 2, 3, 7, 8, 9, 16, 17, 24, 32, 40, 67, 80]
PADDED = ((1, 1), (1, 1))


@registry.transform
def shifted_tanh(x, *, by=0.5):
    return np.tanh(x / 9) + by


def random_geometry(rng):
    window = [pick(rng, [1, 1, 2, 3, 3, 5, 7])] * 2 if rng.random() < 0.6 else rng.integers(1, 6, 2)
    stride, dilation = (rng.integers(1, top, 2) if rng.random() < 0.4 else (1, 1) for top in (5, 4))
    margins = rng.integers(0, 4, (2, 2)) * (rng.random() < 0.7)
    return tuple(window), tuple(stride), margins, tuple(dilation)


def random_channels(rng):
    """Groups, and a group's inputs and outputs."""
    kind = rng.random()
    if kind < 0.3:
        return pick(rng, CHANNELS), 1, 1
    if kind < 0.5:
        return pick(rng, [2, 3]), *rng.choice(CHANNELS[:9], 2)
    return 1, *rng.choice(CHANNELS, 2)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_random_convolutions(dtype, target, threads):
    threads(3)
    for rng in cases(target, dtype, 240):
        window, stride, margins, dilation = random_geometry(rng)
        groups, inputs, outputs = random_channels(rng)
        sizes = [
            (k - 1) * d + pick(rng, [1, 2, 7, 12, 23])
            for k, d in zip(window, dilation, strict=True)
        ]
        x = sample((pick(rng, [1, 1, 2]), groups * inputs, *sizes), dtype)
        weight = (sample((groups * outputs, inputs, *window), seed=1) / 16).astype(x.dtype)
        sums = windows.conv2d(x, weight, stride, margins, dilation, groups)
        options = {"stride": stride, "padding": margins.ravel(), "dilation": dilation}
        check_epilogue(target, "conv2d", (x, weight), {**options, "groups": groups}, sums, rng)


@pytest.mark.parametrize(
    ("shape", "weight", "stride", "groups"),
    [
        ((1, 600, 5, 5), (20, 600, 1, 1), 1, 1),  # several chunks of the depth
        ((1, 256, 9, 9), (72, 256, 3, 3), 2, 1),  # a padded pitch
        ((1, 3, 40, 300), (16, 3, 7, 7), 2, 1),  # bands across and down
        ((1, 20, 70, 150), (20, 1, 3, 3), 1, 20),
        ((2, 24, 30, 31), (24, 1, 5, 5), 2, 24),
        ((1, 9, 37, 41), (9, 9, 1, 1), 1, 1),
    ],
)
def test_sizes_that_are_cut_into_pieces(shape, weight, stride, groups, target, threads):
    threads(2)
    x, weight, margin = sample(shape), sample(weight, seed=1) / 16, weight[2] // 2
    sums = windows.conv2d(x, weight, (stride,) * 2, [(margin, margin)] * 2, groups=groups)
    for rng in map(np.random.default_rng, range(3)):
        options = {"stride": stride, "padding": margin, "groups": groups}
        check_epilogue(target, "conv2d", (x, weight), options, sums, rng)


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
def test_depthwise_on_blocks_skips_the_padding_at_every_edge(window, stride, target):
    layout = "nChw16c" if target.name in ("avx512", "wide") else "nChw8c"
    for rng in cases(target, "float32", 15):
        margins = rng.integers(0, window + 1, (2, 2))
        size = np.maximum(rng.integers(1, [6, pick(rng, [20, 600])]), window - margins.sum(1))
        x, weight = sample((1, 19, *size)), sample((19, 1, window, window), seed=1)
        exact = windows.conv2d(x, weight, (stride, stride), margins, (1, 1), 19)
        given = {"stride": stride, "padding": margins.ravel().tolist(), "groups": 19}
        got = target("conv2d", target.put(x, layout), target.put(weight), **given)
        assert_near(logical(got), exact, f"{x.shape} {given}")


def test_pointwise_on_blocks_at_the_edges_of_every_tile(target, threads):
    threads(3)
    layout = "nChw16c" if target.name in ("avx512", "wide") else "nChw8c"
    for rng in cases(target, "float32", 90):
        inputs, outputs = pick(rng, [*CHANNELS, 530]), pick(rng, CHANNELS)
        size = pick(rng, [(1, rng.integers(1, 30)), (7, 7), (11, 13), (3, 170)])
        x, weight = (
            sample((pick(rng, [1, 2]), inputs, *size)),
            sample((outputs, inputs, 1, 1), seed=1),
        )
        sums = windows.conv2d(x, weight / 16)
        check_epilogue(target, "conv2d", (x, weight / 16), {}, sums, rng, layout=layout)


@pytest.mark.parametrize("members", [2, 4, 8])
def test_groups_narrower_than_a_vector(members, target):
    for rng in cases(target, "float32", 18):
        window, stride, margins, dilation = random_geometry(rng)
        groups, sizes = rng.integers(2, 8), np.multiply(window, dilation) + rng.integers(0, 20, 2)
        x = sample((pick(rng, [1, 2]), groups * members, *sizes))
        weight = sample((groups * members, members, *window), seed=1) / 16
        sums = windows.conv2d(x, weight, stride, margins, dilation, groups)
        options = {"stride": stride, "padding": margins.ravel(), "dilation": dilation}
        check_epilogue(target, "conv2d", (x, weight), {**options, "groups": groups}, sums, rng)


def test_groups_that_start_inside_a_block(target, threads):
    threads(3)
    for rng in cases(target, "float32", 24):
        groups, window = rng.integers(2, 10), pick(rng, [1, 3])
        inputs, outputs = rng.choice([6, 9, 12, 20, 24, 30, 34], 2)
        x = sample((pick(rng, [1, 2]), groups * inputs, 5, 9))
        weight = sample((groups * outputs, inputs, window, window), seed=1) / 16
        sums, layout = windows.conv2d(x, weight, groups=groups), pick(rng, ["nChw8c", "nChw16c"])
        check_epilogue(target, "conv2d", (x, weight), {"groups": groups}, sums, rng, layout=layout)


def test_a_colour_image_at_every_width(target):
    weight = sample((9, 3, 3, 3), seed=1)
    for width in range(1, 15):
        x = sample((1, 3, 4, width))
        placed = target.put(weight)
        for _ in range(2):  # against each guard page
            got = target("conv2d", target.put(x), placed, padding=1)
            assert_near(logical(got), windows.conv2d(x, weight, margins=PADDED))


def test_results_do_not_depend_on_threads_or_layout(threads):
    for shape in [(40, 24, 1, 1), (40, 24, 3, 3), (40, 24, 5, 2), (24, 1, 3, 3)]:
        x, weight, results = sample((1, 24, 30, 35)), sample(shape, seed=1), set()
        for count, layout in zip((1, 2, 3, 5), LAYOUTS, strict=True):
            threads(count)
            y = ops.conv2d(registry.asarray(x, layout=layout), weight, groups=24 // shape[1])
            results.add(y.numpy().tobytes())
        assert len(results) == 1


@pytest.mark.slow(but=["cpu-shape0", "cuda-shape0"])
@pytest.mark.parametrize("shape", [(20, 24, 1, 1), (20, 24, 3, 3), (24, 1, 3, 3)])
def test_any_transform_is_fused_and_leaves_the_padding_zero(shape, place):
    x, weight = sample((1, 24, 14, 14))[:, :, :, :13], sample(shape, seed=1) / 16
    sums = windows.conv2d(x, weight, groups=24 // shape[1])
    residual = sample(sums.shape, seed=2)
    args = registry.asarray(x, place, "nChw16c"), registry.asarray(weight, place)
    options = {"groups": 24 // shape[1], "residual": registry.asarray(residual, place)}
    for activation, reference in [
        ("sigmoid", scipy.special.expit),
        (shifted_tanh, shifted_tanh.__wrapped__),
    ]:
        call = registry.lookup("conv2d", place, layout="nChw16c").bind(
            *args, **options, activation=activation
        )
        assert_near(logical(call()), reference(sums + residual))
        assert len(call.symbol.rpartition("_")[2]) == 8  # the formula's digest


@registry.transform
def gated(x, *, low=0.0, by=6.0):
    return x * np.clip(x + 3, low, 6) / by


@registry.transform
def steps(x, *, by=49.0):
    return np.floor(x / by)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("op", "options"),
    [
        (ops.sigmoid, {}),
        (ops.swish, {}),
        (gated, {}),
        (gated, {"low": np.nan}),
        (gated, {"by": 2.0**-133}),
        (steps, {}),
    ],
)
def test_an_epilogue_is_within_4_ulp_of_its_formula_at_the_extremes_too(op, options):
    x = np.float32([np.nan, np.inf, 0, 1e-9, 3, 49, 88, 88.5, 200, 1e30, *np.arange(0.1, 87, 0.37)])
    x = np.concatenate([x, -x]).reshape(1, 1, 1, -1)
    got = ops.conv2d(x, np.ones((8, 1, 1, 1), "f4"), activation=partial(op, **options))
    exact = op.__wrapped__(x.astype("f8"), **options).astype("f4")
    np.testing.assert_allclose(got[:, :1], exact, 4 * 2**-23, 1e-36)


def test_activations_that_cannot_be_inlined_run_as_a_pass():
    scale, x, weight = sample((4, 1, 1)), sample((1, 3, 5, 5)), sample((4, 3, 2, 2))
    for formula in (lambda y: y * scale, lambda y: (y.astype("f8") / 3).astype("f4")):
        got = ops.conv2d(x, weight, activation=registry.transform(formula))
        assert_near(got, formula(windows.conv2d(x, weight)).astype("f8"))


def test_with_no_compiler_built_in_activations_still_work(prebuilt, tmp_path):
    code = """
    x, w = np.ones((1, 12, 9, 9), "f4"), np.full((12, 12, 3, 3), 0.01, "f4")
    y = ops.conv2d(registry.asarray(x, layout="nChw16c"), w, activation="gelu")
    np.testing.assert_allclose(y.numpy(), ops.gelu(np.float32(1.08)), rtol=1e-5)
    """
    run(code, REGISTRY_NO_COMPILE=1, REGISTRY_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bounds", [(0, 16), (16, 40), (8, 13), (5, 30), (32, 43)])
def test_a_channel_range_of_a_larger_tensor(bounds, layout, target):
    (low, high), x = bounds, sample((2, 16, 9, 9))
    for weight in (sample((high - low, 16, k, k), seed=1) for k in (1, 3)):
        margin, whole = weight.shape[2] // 2, target.junk((2, 43, 9, 9), "f4", layout)
        target(
            "conv2d",
            target.put(x, layout),
            target.put(weight),
            padding=margin,
            out=whole[:, low:high],
        )
        got = logical(whole)
        assert_near(got[:, low:high], windows.conv2d(x, weight, margins=[(margin, margin)] * 2))
        assert (np.delete(got, range(low, high), axis=1) == 77).all()
        again = target("conv2d", whole[:, low:high], target.put(weight.swapaxes(0, 1)))
        assert_near(logical(again), windows.conv2d(got[:, low:high], weight.swapaxes(0, 1)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_output_may_be_the_input_and_the_residual(layout, target):
    x, weight = sample((1, 32, 12, 12)), sample((32, 32, 3, 3), seed=1)
    for winograd in (False, True):
        t = target.put(x, layout)
        target("conv2d", t, target.put(weight), padding=1, residual=t, winograd=winograd, out=t)
        assert_near(logical(t), windows.conv2d(x, weight, margins=PADDED) + x)


def test_bind_packs_the_weights_once_and_reads_the_rest_afresh(place):
    arrays = [sample(shape) for shape in ((1, 9, 6, 6), (5, 9, 3, 3), 5)]
    tensors = [registry.asarray(each.copy(), place) for each in arrays]
    call = registry.lookup("conv2d", place).bind(*tensors)
    for each in tensors:
        ops.multiply(each, 2, out=each)
    assert_near(call().numpy(), 2 * (windows.conv2d(*arrays[:2]) + arrays[2][:, None, None]))


def test_a_bound_call_allocates_nothing_and_scratch_is_small():
    x = registry.asarray(sample((1, 32, 300, 300)), layout="nChw16c")
    call = registry.lookup("conv2d", layout="nChw16c").bind(x, sample((32, 32, 3, 3)), stride=2)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak == 0
    code = """
    import resource
    x = registry.asarray(np.ones((1, 32, 600, 600), "f4"), layout="nChw16c")
    out, before = ops.relu(x), None
    for window in (3, 3, 5):
        ops.conv2d(x, np.ones((32, 32, window, window), "f4"), padding="same", out=out)
        before = before or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run(code)) < 4096  # KiB; the image alone is 45,000


def test_numpy_arrays_as_users_bring_them():
    rng, x, weight = np.random.default_rng(0), sample((2, 9, 7, 8)), sample((4, 9, 3, 2), seed=1)
    expected = ops.conv2d(x, weight, [1, 2, 3, 4.0])
    assert (type(expected), expected.dtype) == (np.ndarray, np.float64)
    for _ in range(8):
        disguised = (scattered(each, rng)[0] for each in (x, weight.astype(">f4")))
        out = scattered(expected * 0, rng)[0]
        assert_same(ops.conv2d(*disguised, np.arange(1.0, 5), out=out), expected)


def test_same_padding_and_empties(find):
    conv2d, x, weight = find("conv2d"), sample((1, 2, 6, 7)), sample((3, 2, 3, 2), seed=1)
    exact = windows.conv2d(x, weight, margins=[(2, 2), (1, 1)], dilation=(2, 2))
    assert_near(conv2d(x, weight, padding="same", dilation=2), exact)
    exact = windows.conv2d(x, weight, (2, 2), [(0, 1), (0, 1)])
    assert_near(conv2d(x, weight, padding="same", stride=2), exact)
    assert conv2d(x[:0], weight, padding="valid").shape == (0, 3, 4, 6)
    assert conv2d(x, weight[:0]).shape == (1, 0, 4, 6)
    assert (conv2d(x[:, :0], weight[:, :0], np.ones(3, "f4")) == np.ones((1, 3, 4, 6))).all()
    assert_same(find("matmul")(x[0, 0, :, :0], x[0, 0, :0]), np.zeros((6, 7), "f4"))


def test_nan_stays_in_its_group_and_survives_a_clamp(find):
    x = sample((1, 6, 3, 3))
    x[0, 2] = np.nan
    for groups in (3, 6):
        y = find("conv2d")(x, sample((6, 6 // groups, 1, 1)), groups=groups, activation="relu6")
        assert np.flatnonzero(np.isnan(y).all((0, 2, 3))).tolist() == [2, 3][: 6 // groups]
        assert np.isnan(y).sum() == 9 * 6 // groups


def test_nan_stays_in_a_group_that_shares_its_vector(find):
    x = sample((1, 32, 9, 9))
    x[0, 5] = np.nan
    y = find("conv2d")(x, sample((32, 4, 3, 3)), groups=8)
    assert np.flatnonzero(np.isnan(y).any((0, 2, 3))).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (
            {"x": np.ones((6, 5, 5))},
            ValueError,
            r"x must have the shape \(N, C, H, W\), not \(6, 5, 5\)",
        ),
        (
            {"x": np.ones((1, 5, 5, 5))},
            ValueError,
            r"5 channels.*\(4, 6, 3, 3\) with groups=1 takes 6",
        ),
        ({"x": np.ones((1, 6, 2, 5))}, ValueError, "spans 3 along the height, but x has 2"),
        ({"weight": np.ones((4, 6, 3))}, ValueError, r"not \(4, 6, 3\)"),
        ({"groups": 3}, ValueError, "4 outputs, which 3 groups do not divide"),
        ({"groups": 2}, ValueError, "6 channels.* takes 12"),
        ({"groups": 0}, ValueError, "at least 1, not 0"),
        ({"stride": (1, 0)}, ValueError, "stride must be at least 1"),
        ({"stride": 1.5}, TypeError, "ints"),
        ({"dilation": 3}, ValueError, "spans 7"),
        ({"padding": (1, 2, 3)}, ValueError, "top, bottom, left, right"),
        ({"padding": -1}, ValueError, "at least 0"),
        ({"padding": 2**39}, (ValueError, MemoryError), "limit|large|big|allocate"),
        ({"padding": "full"}, ValueError, "same, valid"),
        ({"bias": np.ones(5)}, ValueError, r"\(5,\), but there are 4 output"),
        ({"residual": np.ones((1, 4, 5, 5))}, ValueError, r"residual \(1, 4, 5, 5\)"),
        ({"activation": "rellu"}, LookupError, "did you mean relu"),
        ({"activation": "add"}, ValueError, "one array"),
        ({"activation": np.tanh}, TypeError, "registry.transform"),
        ({"activation": registry.transform(lambda x: x > 0)}, TypeError, "gives bool"),
        ({"out": np.ones((1, 4, 3, 2))}, ValueError, r"the result has shape \(1, 4, 3, 3\)"),
    ],
)
def test_what_conv2d_refuses(arguments, kind, message):
    usual = {"x": np.ones((1, 6, 5, 5)), "weight": np.ones((4, 6, 3, 3))}
    refused(kind, message, ops.conv2d, **usual | arguments)


def test_what_conv2d_transpose_refuses():
    x, weight = np.ones((1, 2, 3, 3)), np.ones((2, 4, 2, 2))
    refused(
        ValueError,
        "gives 4 along an axis, and padding crops 4",
        ops.conv2d_transpose,
        x,
        weight,
        padding=2,
    )
    refused(ValueError, "limit is 4096", ops.conv2d_transpose, x, weight, stride=(2**20, 1))
    refused(ValueError, "x has 1 channels", ops.conv2d_transpose, x[:, :1], weight)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_random_transposed_convolutions(dtype, target):
    for rng in cases(target, dtype, 100):
        window, _, margins, dilation = random_geometry(rng)
        stride, extra = tuple(rng.integers(1, 5, 2)), tuple(rng.integers(0, 2, 2))
        groups, inputs, outputs = random_channels(rng)
        x = sample((pick(rng, [1, 2]), groups * inputs, *rng.integers(7, 11, 2)), dtype)
        weight = (sample((groups * inputs, outputs, *window), seed=1) / 16).astype(x.dtype)
        sums = windows.conv2d_transpose(x, weight, stride, margins, extra, dilation, groups)
        options = {"stride": stride, "padding": margins.ravel(), "output_padding": extra}
        options |= {"dilation": dilation, "groups": groups}
        check_epilogue(target, "conv2d_transpose", (x, weight), options, sums, rng)


def test_transposed_convolutions_to_a_few_channels(target):
    for rng in cases(target, "float32", 45):
        stride, margins = rng.integers(1, 4, 2), rng.integers(0, 3, (2, 2))
        window, extra = stride * rng.integers(1, 3, 2), rng.integers(0, 2, 2)
        x = sample((pick(rng, [1, 2]), pick(rng, CHANNELS), *rng.integers(5, 30, 2)))
        weight = sample((x.shape[1], rng.integers(1, 5), *window), seed=1) / 16
        sums = windows.conv2d_transpose(x, weight, stride, margins, extra, (1, 1), 1)
        options = {"stride": stride, "padding": margins.ravel(), "output_padding": extra}
        check_epilogue(target, "conv2d_transpose", (x, weight), options, sums, rng)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_random_matmuls(dtype, target):
    batches = [((), ()), ((3,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (3,)), ((2, 3), (1, 3))]
    for rng in cases(target, dtype, 120):
        m, k, n = rng.choice([*CHANNELS, 300], 3)
        left, right = pick(rng, batches)
        a = sample(k if rng.random() < 0.1 else (*left, m, k), dtype)
        b = (sample((*right, k, n), seed=1) / 16).astype(a.dtype)
        check_epilogue(target, "matmul", (a, b), {}, widened(a) @ widened(b), rng, (-1,))


def test_matmul_of_vectors_and_strided_matrices_reads_both_afresh(find):
    rng, a, b = np.random.default_rng(0), sample((3, 20, 30)), sample((30, 17), seed=1)
    for left, right in [
        (a, b),
        (a, b[:, 0]),
        (a[0, 0], b[:, 0]),
        (b.T, a.swapaxes(1, 2)),
        (a[:, :2], a.swapaxes(1, 2)),
    ]:
        got = find("matmul")(scattered(left, rng)[0], scattered(right, rng)[0])
        assert_near(got, widened(left) @ widened(right))
        assert_near(find("matmul")(left, right), widened(left) @ widened(right))
    row, wide = sample((2, 150)), sample((1100, 150), seed=1)
    for right in (wide.T, wide.T.copy()):
        assert_near(find("matmul")(row, right), widened(row) @ widened(right))
    call = registry.lookup("matmul").bind(a, b)
    b *= 2
    assert_near(call(), widened(a) @ widened(b))
    refused(ValueError, r"\(30, 17\) and b has \(30, 17\)", ops.matmul, b, b)
    refused(ValueError, r"a's batch \(3,\), b's batch \(2,\)", ops.matmul, a, np.ones((2, 30, 1)))


@pytest.mark.parametrize("count", [2, 3, 7])
def test_threads_share_the_columns_of_a_classifier(count, threads):
    threads(count)
    for batch, rows, columns in (1, 1, 1000), (1, 3, 2077), (2, 2, 1025), (1, 1, 33):
        a = sample((batch, rows, 9001 if columns < 99 else 515))
        b, bias = sample((batch, a.shape[2], columns), seed=1), sample(columns)
        for laid in b, b.mT.copy().mT:
            assert_near(ops.matmul(a, laid, bias), a.astype("f8") @ b + bias)


def test_a_few_outputs_under_a_wide_window(target):
    for rng in cases(target, "float32", 18):
        window, margins = (rng.integers(1, 4), pick(rng, [6, 7, 9])), rng.integers(0, 5, (2, 2))
        x = sample((pick(rng, [1, 2]), pick(rng, [3, 20]), *(window + rng.integers(0, 14, 2))))
        weight = sample((rng.integers(1, 5), x.shape[1], *window), seed=1) / 8
        sums = windows.conv2d(x, weight, margins=margins)
        check_epilogue(target, "conv2d", (x, weight), {"padding": margins.ravel()}, sums, rng)
