"""AVX-512 kernels as real machine code, in an emulator. Formulas must match AVX2 bit for bit."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import accuracy, bochs
from support.arrays import sample, widened
from support.sanitizers import SANITIZED
from support.stand_ins import wide_vectors
from support.targets import assert_near
from support.ufuncs import EXACT, TYPES, defined, every_exact_ufunc

import registry
from registry import DType, Isa, Place, ops
from registry.backends.cpu.features import hardware_isas
from registry.core.dtypes import USUAL
from registry.dispatch import table
from registry.dispatch.engine import Engine
from registry.dispatch.op import definition_of
from registry.dispatch.templated import TemplateDefinition

pytestmark = pytest.mark.skipif(SANITIZED, reason="the bare emulated machine cannot run ASan")
USES_FMOD = ("floor_divide", "remainder", "fmod", "divmod")


def case(op, *args, out=None):
    engine = Engine(definition_of(op), Place.cpu, Isa.avx2)
    expected = engine.call(args, {"out": out})
    formula = definition_of(op).formula
    parameters = [*args, *(each.default for each in formula.parameters[len(args) :])]
    outputs = list(expected) if isinstance(expected, tuple) else [expected]
    return (
        *definition_of(op).plan(engine._kinds(parameters), Place.cpu, Isa.avx512),
        parameters,
        outputs,
    )


def operands(dtype, count, width=300):
    return [sample((1, width), dtype, seed, special=True) for seed in range(count)]


def cases():
    for name, op in table.builtins().items():
        if isinstance(definition_of(op), TemplateDefinition):
            continue
        if definition_of(op).is_array_formula(DType.float32):
            continue
        formula = definition_of(op).formula
        for dtype in definition_of(op).usual_dtypes:
            args = operands(dtype, formula.arrays)
            if formula.summed:  # whole numbers, whose sum does not depend on its order
                args = [
                    np.rint(sample((7, 45), "f4", k)).astype(x.dtype) for k, x in enumerate(args)
                ]
                totals = np.zeros((1, 45) if name == "prelu_grad" else (7, 1), args[0].dtype)
                yield case(op, *args, out=(None, totals))
            elif dtype in ("float32", "float64", "uint8") and name not in ("cast", "power"):
                if name == "floor_divide":  # keep clear of the C library
                    args = [sample((1, 300), dtype, seed) for seed in (0, 1)]
                yield case(op, *args)
    for source in USUAL:
        formula = registry.transform(lambda x: tuple(x.astype(to) for to in [*TYPES, "bfloat16"]))
        yield case(formula, abs(sample((1, 300), source)))
        for target in ("float16", "bfloat16", "float32", "bool"):
            yield case(ops.cast, *operands(source, 1), target)
    for dtype in ("f4", "f8", "i1", "u1", "i4", "i8"):
        x, y = operands(dtype, 2)
        ufuncs = [ufunc for name in EXACT if defined(ufunc := getattr(np, name), x)]
        ufuncs = [each for each in ufuncs if each.__name__ not in USES_FMOD or x.dtype.kind != "f"]
        for start in range(0, len(ufuncs), 16):
            yield case(registry.transform(every_exact_ufunc(ufuncs[start : start + 16])), x, y)
    yield case(ops.power, *(abs(x) for x in (sample((1, 99), "i4"), sample((1, 99), "i4", 1))))
    for name in accuracy.FUNCTIONS:
        for dtype in (np.float32, np.float64):
            args = accuracy.arguments(name, dtype, 150)
            if dtype is np.float64:  # Bochs 2.7 doubles the result of vgetmantpd on a subnormal
                args[0][(args[0] != 0) & (abs(args[0]) < np.finfo(dtype).tiny)] = 1
            yield case(accuracy.formula(name), *(arg[None] for arg in args))


@pytest.fixture
def emulator():
    if hardware_isas()[-1] != Isa.avx2:
        pytest.skip("emulating AVX-512 is for a CPU whose best ISA is AVX2")
    if not shutil.which("bochs"):
        pytest.skip("bochs is not installed, so no AVX-512 instruction was run")


def template_op_calls():
    def image(*shape):
        return registry.asarray(sample(shape), layout="nChw16c")

    x, bias = image(1, 40, 9, 11), sample(90)
    for outputs in (16, 29, 48, 64, 90):
        weight = sample((outputs, 40, 1, 1), seed=1)
        options = {"residual": image(1, outputs, 9, 11), "activation": "relu"}
        yield ops.conv2d, (x, weight, bias[:outputs]), options
    yield ops.conv2d, (sample((1, 3, 14, 15)), sample((20, 3, 7, 7))), {"stride": 2, "padding": 3}
    for size in (2, 14):
        yield ops.conv2d, (image(3, 64, size, size), sample((70, 64, 3, 3))), {"padding": 1}
    yield ops.conv2d, (sample((1, 3, 50, 50)), sample((64, 3, 7, 7))), {"stride": 2, "padding": 3}
    yield ops.conv2d, (x, sample((40, 4, 3, 3))), {"groups": 10}
    for width in (3, 14, 23):
        for outputs in (16, 32, 48, 64):
            yield ops.conv2d, (image(1, 27, 1, width), sample((outputs, 27, 1, 1))), {}
    for window, stride in [(3, 1), (3, 2), (5, 1), (4, 3)]:
        yield ops.conv2d, (x, sample((40, 1, window, window)), bias[:40], stride, 1, 1, 40), {}
    yield ops.matmul, (sample((2, 70)), sample((70, 37))), {}
    yield ops.max_pool2d, (x, 3, 1, 1), {}
    yield ops.avg_pool2d, (x, 2), {}
    yield ops.resize, (x, None, 1.5, "linear"), {}
    yield ops.softmax, (sample((37, 150)),), {}


@pytest.mark.slow
def test_avx512_machine_code_of_template_ops_matches_their_portable_form(
    emulator, tmp_path, monkeypatch
):
    data, recorded = bochs.record_launches(monkeypatch)
    for op, args, kwargs in template_op_calls():
        wide_vectors(op)(*args, **kwargs)
    specs, calls, expected = zip(*recorded, strict=True)
    assert {tag for each in specs for tag in each.tags} >= {
        "winograd2",
        "winograd4",
        "winograd4_7x7s2",
        "pointwise",
        "depthwise",
        "depthwise_groups",
    }
    results = bochs.execute(list(set(specs)), calls, data, tmp_path)
    for spec, got, array in zip(specs, results, expected, strict=True):
        exact = array.ravel("K").astype(np.float64)
        assert_near(np.frombuffer(got, np.float32), exact, spec.symbol)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_avx512_machine_code_matches_avx2(emulator, tmp_path):
    chosen = list(cases())
    # Bochs 2.7 rounds float16 ties away from zero, so for those AVX2 runs in it too.
    twins = [
        (replace(spec, key=replace(spec.key, isa=Isa.avx2)), *rest)
        for spec, *rest in chosen
        if any(port.type == "f16" for port in spec.program.outputs)
    ]
    results = list(bochs.run(chosen + twins, tmp_path))
    emulated = {
        spec.program: got for (spec, *_), got in zip(twins, results[len(chosen) :], strict=True)
    }
    for (spec, _, _, native), got in zip(chosen, results, strict=False):
        expected = emulated.get(spec.program, native)
        for one, other in zip(map(widened, got), map(widened, expected), strict=True):
            own = one != bochs.MARK
            assert own.mean() > 0.5
            np.testing.assert_array_equal(one[own], other[own], spec.symbol)
            zeros = own & (one == 0)
            assert (np.signbit(one[zeros]) == np.signbit(other[zeros])).all(), spec.symbol
