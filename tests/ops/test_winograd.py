"""Each of Winograd's methods: its algebra, its kernel, its error and how far it spreads a NaN."""

import numpy as np
import pytest
from support import windows
from support.arrays import sample
from support.convolutions import cases, check_epilogue
from support.targets import LAYOUTS, Target, assert_near, pick

import registry
from registry.backends.cpu.features import usable_isas
from registry.ops._convolution import winograd
from registry.ops._convolution.toom_cook import algorithm

METHODS = {k: own for k, own in winograd._METHODS.items() if k not in winograd._PAIRED}


@pytest.fixture(params=METHODS)
def method(request, monkeypatch):
    """Its windows, strides and tile. Every convolution on a tuned ISA is made to use it."""
    monkeypatch.setattr(
        winograd, "choose", lambda job, _: job.key.isa != "baseline" and request.param
    )
    return request.param, *np.transpose(METHODS[request.param])[:3]


@pytest.fixture
def tuned(isa):
    if isa == "baseline":
        pytest.skip("the baseline ISA has no Winograd kernel")
    return registry.lookup("conv2d", isa=isa)


def applied(linear, sources):
    values = list(sources)
    for form in linear.steps:
        values.append(sum(c * values[k] for c, k in form))
    return np.array([values[k] for k in linear.results])


@pytest.mark.parametrize("axis", sorted({each for own in METHODS.values() for each in own}))
def test_the_maps_of_one_axis_give_its_convolution(axis):
    own, rng = algorithm(*axis), np.random.default_rng(0)
    x, taps = rng.normal(size=own.inputs.sources), rng.normal(size=axis[0])
    products = applied(own.inputs, x) * applied(own.weights, taps)
    points = map(np.sum, np.split(products, np.cumsum(own.terms)[:-1]))
    np.testing.assert_allclose(applied(own.outputs, points), np.correlate(x, taps)[:: axis[1]])


def test_random_convolutions(method, target, threads):
    if target.name in ("cuda", "baseline"):
        pytest.skip(f"{target.name} has no Winograd kernel")
    _, window, stride, _ = method
    threads(3)
    for rng in cases(target, "float32", 30):
        groups = pick(rng, [1, 1, 1, 3])
        inputs, outputs = rng.choice([16, 32] if groups > 1 else [1, 3, 3, 5, 16, 19, 40, 70], 2)
        size, margins = window + rng.choice([0, 1, 4, 11, 38], 2), rng.integers(0, 5, (2, 2))
        x = sample((pick(rng, [1, 1, 3]), groups * inputs, *size))
        weight = sample((groups * outputs, inputs, *window), seed=1) / 16
        fitting = (size + margins.sum(1) - 1) // np.maximum(window - 1, 1)
        dilation = (
            np.minimum(rng.choice([1, 1, 2, 3, 7], 2), fitting) if max(stride) == 1 else (1, 1)
        )
        sums = windows.conv2d(x, weight, stride, margins, dilation, groups)
        options = {"stride": stride, "padding": margins.ravel(), "groups": groups}
        options["dilation"] = dilation
        check_epilogue(target, "conv2d", (x, weight), options, sums, rng)


@pytest.mark.slow(but=["float16-4"])
@pytest.mark.parametrize("name", ["2", "4"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves(dtype, name, monkeypatch):
    if (target := Target(usable_isas()[-1])).name == "baseline":
        pytest.skip("the baseline ISA has no Winograd kernel")
    monkeypatch.setattr(winograd, "choose", lambda *_: name)
    for rng in map(np.random.default_rng, range(12)):
        x = sample((2, pick(rng, [3, 16, 21]), *rng.integers(3, 20, 2)), dtype)
        weight = sample((pick(rng, [5, 32]), x.shape[1], 3, 3), dtype, 1)
        sums = windows.conv2d(x, weight, margins=[(1, 1), (2, 2)], dilation=(1, 2))
        options = {"padding": (1, 2), "dilation": (1, 2)}
        check_epilogue(target, "conv2d", (x, weight), options, sums, rng)


def test_the_error_at_the_greatest_depth(method, tuned):
    name, window, stride, _ = method
    inputs = winograd._MOST_INPUTS.get(name, 2048)
    # Inputs that follow a relu are far from zero on average, which is the hard case.
    x, weight = abs(sample((1, inputs, 18, 18))) + 1, sample((32, inputs, *window), seed=1)
    assert_near(tuned(x, weight, stride=stride), windows.conv2d(x, weight, stride))


def test_nan_spreads_to_no_other_tile(method, tuned):
    _, window, stride, tile = method
    x, weight = sample((1, 19, 30, 30)), sample((8, 19, *window), seed=1)
    for row, column in [(8, 8), (7, 10), (11, 13), (0, 28)]:
        spoiled = x.copy()
        spoiled[0, 5, row, column] = np.nan
        reached = np.isnan(windows.conv2d(spoiled, weight, stride))[0, 0]
        found = np.isnan(tuned(spoiled, weight, stride=stride))[0]
        assert found[:, reached].all()
        for at in np.argwhere(found.any(0)):
            assert (abs(np.argwhere(reached) - at) < tile).all(1).any()
        exact = np.isnan(tuned(spoiled, weight, stride=stride, winograd=False))
        assert (exact == reached).all()


def test_results_do_not_depend_on_threads_or_layout(method, threads):
    _, window, stride, _ = method
    for inputs in (3, 24):
        x, weight, results = sample((1, inputs, 40, 45)), sample((40, inputs, *window)), set()
        for count, layout in zip((1, 2, 3, 5), LAYOUTS, strict=True):
            threads(count)
            y = registry.ops.conv2d(registry.asarray(x, layout=layout), weight, stride=stride)
            results.add(y.numpy().tobytes())
        assert len(results) == 1


@pytest.mark.parametrize(
    ("inputs", "size", "window", "stride", "tag"),
    [
        (64, 120, (3, 3), 1, "winograd4"),
        (256, 24, (3, 3), 1, "winograd4"),
        (512, 8, (3, 3), 1, "winograd2"),
        (64, 112, (3, 3), 2, "winograd4_3x3s2"),
        (3, 224, (7, 7), 2, "winograd4_7x7s2"),
        (64, 27, (5, 5), 1, "winograd3_5x5"),
        (160, 17, (7, 1), 1, "winograd5_7x1"),
        (3, 224, (3, 3), 2, ""),
    ],
)
def test_what_the_model_chooses_and_the_switch(
    inputs, size, window, stride, tag, tuned, monkeypatch
):
    args = np.ones((1, inputs, size, size), "f4"), np.ones((64, inputs, *window), "f4")
    assert tuned.bind(*args, None, stride, "same").symbol == f"{tuned.symbol}_{tag}".rstrip("_")
    monkeypatch.setenv("REGISTRY_NO_WINOGRAD", "1")
    assert tuned.bind(*args, None, stride, "same").symbol == tuned.symbol
