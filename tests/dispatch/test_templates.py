"""Ops that users write as templates."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_same, sample, scattered, widened
from support.errors import refused
from support.example import boxnorm, declare
from support.targets import assert_near

import registry
from registry import DType
from registry.backends.cuda.toolchain import NVCC
from registry.dispatch.lookup import spec_for
from registry.dispatch.op import definition_of

rms_norm, box_iou = boxnorm().rms_norm, boxnorm().box_iou
COPY = "for (kr_i64 i = 0; i < args->n; i++) args->y[i] = args->x[i];"


def exact_norm(x, weight, eps=1e-6):
    x = widened(x)
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps) * widened(weight)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rms_norm(find, dtype):
    for shape in (1,), (3, 7), (2, 3, 100), (40, 1031):
        x, weight = sample(shape, dtype), sample(shape[-1], dtype, 1)
        assert_near(find(rms_norm, dtype)(x, weight, eps=0.5), exact_norm(x, weight, 0.5))


def test_box_iou(find):
    a = np.float32([[0, 0, 2, 2], [1, 1, 3, 3], [5, 5, 5, 5]])
    expected = [[1, 1 / 7, 0], [1 / 7, 1, 0], [0, 0, 0]]
    got = find(box_iou)(np.tile(a, (12, 1)), np.tile(a, (180, 1)))
    np.testing.assert_allclose(got, np.tile(expected, (12, 180)), rtol=1e-6)
    assert find(box_iou)(a[:0], a).shape == (0, 3)


@pytest.mark.slow(but=["rms_norm"])
@pytest.mark.parametrize("op", [rms_norm, box_iou], ids=["rms_norm", "box_iou"])
def test_the_examples_compile_with_nvcc(nvcc, op, tmp_path):
    spec = spec_for(definition_of(op), registry.Place.cuda, DType.bfloat16, None)
    source = NVCC.write(spec, tmp_path)
    NVCC.compile_source(nvcc, None, source, tmp_path / "kernel.o")
    assert spec.symbol in subprocess.check_output(["nm", tmp_path / "kernel.o"], text=True)


def test_unusual_memory_gives_the_same():
    x, weight = sample((5, 19)), sample(19, seed=1)
    expected, rng = rms_norm(x, weight), np.random.default_rng(0)
    misaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view("f4").reshape(x.shape)
    misaligned[...] = x
    for given in scattered(x, rng)[0], np.asfortranarray(x), x.astype(">f4"), misaligned:
        assert_same(rms_norm(given, weight), expected)
    for out in scattered(x, rng)[0], misaligned, np.empty_like(x):
        assert rms_norm(x, weight=weight, out=out) is out
        assert_same(out, expected)
    assert_same(rms_norm(x, weight, out=x), expected)
    assert rms_norm([[3, 4.0]], [1, 1]).dtype == np.float64


@pytest.mark.parametrize("layout", list(registry.Layout))
def test_a_tensor_keeps_its_layout_and_place(layout, place):
    x, weight = sample((2, 11, 3, 5)), sample(5)
    got = rms_norm(registry.asarray(x, place, layout), registry.asarray(weight, place))
    assert (got.layout, got.place) == (layout, place)
    assert_near(got.numpy(), exact_norm(x, weight))


def test_it_binds_and_goes_in_a_graph():
    x, weight = sample((4, 9)), sample(9)
    call = registry.lookup(rms_norm).bind(x, weight)
    x += 1
    assert_near(call(), exact_norm(x, weight))
    graph = registry.Graph()
    normed = graph.call(rms_norm, graph.input("x", (None, 9)), weight, eps=0.25)
    graph.output("y", graph.call("relu", normed))
    got = registry.compile(graph).run({"x": x})["y"]
    assert_near(got, np.maximum(exact_norm(x, weight, 0.25), 0))


def test_wrong_arguments_are_named_cold_and_warm():
    x, weight = sample((4, 9)), sample(9)
    rms_norm(x, weight)
    refused(ValueError, r"weight has shape \(8,\).*n is 9", rms_norm, x, weight[:8])
    refused(ValueError, r"x has shape \(\), but must be \(\.\.\., n\)", rms_norm, x[0, 0], weight)
    refused(ValueError, r"a has shape \(4, 9\), but must be \(m, 4\)", box_iou, x, x)
    refused(TypeError, "no int32 kernel", rms_norm, x.astype("i4"), weight.astype("i4"))
    refused(TypeError, "eps must be one float", rms_norm, x, weight, eps="1")
    refused(TypeError, "epsilon", rms_norm, x, weight, epsilon=1)
    refused(ValueError, "out has shape", rms_norm, x, weight, out=np.empty(9, "f4"))
    refused(ValueError, "read-only", rms_norm, x, weight, out=np.broadcast_to(x + 1, x.shape))
    refused(TypeError, "float64 kernel", registry.lookup(rms_norm, dtype="f8"), x, weight)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64", "float64", "bfloat16"])
def test_computed_sizes_fixed_dtypes_and_the_lane_functions(tmp_path, dtype):
    def pooled(x, *, size=8, flip=False):
        rows = x[: len(x) // size * size].reshape(-1, size)
        return rows.min(1) if flip else rows.max(1), widened(rows).sum(1)

    body = """
        for (kr_i64 i = 0; i < args->best_0; i++) {
            const element *row = args->x + i * args->size;
            vector low = LOAD(row), high = low, sum = {0};
            for (kr_i64 j = 0; j < args->size; j += KR_LANES) {
                const vector v = LOAD(row + j);
                low = REAL(minimum)(low, v), high = REAL(maximum)(high, v), sum += v;
            }
            store_one(args->best + i, args->flip ? min_lanes(low) : max_lanes(high));
            args->total[i] = sum_lanes(sum);
        }
    """
    rows = (lambda n, size: n // size,)
    details = {"outputs": {"best": rows, "total": rows}, "fixed_dtypes": {"total": "float64"}}
    op = declare(tmp_path, body, pooled, dtypes=[dtype], **details)
    x = np.random.default_rng(0).integers(-100, 100, 100).astype(sample((), dtype).dtype)
    for flip in False, True:
        (best, total), expected = op(x, size=16, flip=flip), pooled(x, size=16, flip=flip)
        assert_same(best, expected[0])
        assert_same(total, expected[1].astype("f8"))
    refused(ValueError, "best_0 cannot be computed", op, x, size=0)
    refused(ValueError, "would have shape", op, x, size=-8)
    refused(TypeError, "size must be one int", op, x, size=8.0)
    refused(OverflowError, "size does not fit", op, x, size=2**70)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("args->y[0] = args->missing;", "has no member|no member named"),
        ("args->y[0] = no_such_function(1);", "no_such_function"),
        ("{{ undefined_name }}", "'undefined_name' is undefined"),
        ("{% if %}", "TemplateSyntaxError"),
        ('{% include "absent.j2" %}', "TemplateNotFound"),
    ],
)
def test_an_error_points_at_the_templates_line(tmp_path, fault, message):
    body = "{% for k in range(5) %}\n(void){{ k }};\n{% endfor %}\n{# a\ncomment #}\n" + fault
    with pytest.raises(registry.RegistryError, match=message) as caught:
        declare(tmp_path, body, lambda x: x)(sample(3))
    text = str(caught.value)
    assert f'File "{tmp_path}/the kernel.c.j2", line 7\n    {fault}' in text
    if "{" not in fault:
        assert fault in Path(re.search("failed on (.*), which is kept", text)[1]).read_text()


def test_an_nvcc_error_points_at_the_templates_line(nvcc, tmp_path):
    (tmp_path / "k.cu.j2").write_text("{# one #}\n\nint broken = nothing;\n")
    shapes = {"inputs": {"x": ()}, "outputs": {"y": ()}}
    op = registry.template(cuda=tmp_path / "k.cu.j2", **shapes)(lambda x: x)
    refused(RuntimeError, r'k.cu.j2", line 3\n    int broken', registry.lookup, op, "cuda")
    refused(LookupError, "no template for place cpu; it has cuda", op, sample(()))
    assert {key.place for key in registry.kernels(op)} == {"cuda"}


def test_editing_an_included_template_makes_a_new_kernel(tmp_path):
    made = []
    for factor in 2, 3:
        (tmp_path / "recipe.j2").write_text(str(factor))  # also the name of one of ours
        body = 'args->y[0] = args->x[0] * {% include "recipe.j2" %};'
        made.append(declare(tmp_path, body, lambda x: x))
    assert [op(np.float32([1]))[0] for op in made] == [2, 3]


@pytest.mark.parametrize(
    ("reference", "details", "message"),
    [
        (lambda a: a, {}, "must agree in order"),
        (lambda x, eps=1: x, {}, "scalars go after a"),
        (lambda x, *, mode="fast": x, {}, "mode must be a number"),
        (lambda x, *, n=1: x, {}, "'n' names two"),
        (lambda x: x, {"outputs": {"y": ("m",)}}, "uses 'm'"),
        (lambda x: x, {"outputs": {"y": (lambda k: k,)}}, "uses 'k'"),
        (lambda x: x, {"outputs": {"y": (..., "n")}}, "must come first, and be in an input"),
        (lambda x: x, {"outputs": {"double": ("n",)}}, "cannot name a member"),
        (lambda x: x, {"outputs": {"y; int z": ("n",)}}, "cannot name a member"),
        (lambda x: x, {"inputs": {"x": "n"}}, "must give each array's axes"),
        (lambda x: x, {"fixed_dtypes": {"z": "int32"}}, "which is no array"),
    ],
)
def test_a_wrong_declaration_is_refused(tmp_path, reference, details, message):
    refused(TypeError, message, declare, tmp_path, COPY, reference, **details)


def test_a_missing_template_is_named():
    made = registry.template(cpu="absent.c.j2", inputs={"x": ()}, outputs={"y": ()})
    refused(FileNotFoundError, "tests/dispatch/absent.c.j2", made, lambda x: x)
