"""Each kind of op in registry.torch, against torch's own checkers and its own functions."""

import numpy as np
import pytest
from support import example
from support.errors import refused

import registry
from registry import ops

torch = pytest.importorskip("torch")
from support.llama import CASES, adamw_by_torch, both_ways, kernels  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from registry.torch import custom_op  # noqa: E402


@registry.transform
def gated(x, y, *, beta=1.5, doubled=False):
    t = beta * x + y
    return (2 if doubled else 1) * t / (1 + np.exp(-t))


@registry.transform
def polar(x, y):
    return np.hypot(x, y), np.arctan2(y, x)


@registry.transform
def scaled_rows(x, weight=None, eps=0.5, over="rows"):
    y = x * ((x * x).sum(-1 if over == "rows" else 0, keepdims=True) + eps)
    return y if weight is None else y * weight


@registry.vectorize
def huber(x, delta):
    if abs(x) <= delta * delta:
        return x * x / 2
    return delta * delta * abs(x)


@registry.vectorize
def cube_root(x):
    root = 1.0
    while abs(root**3 - x) > 1e-14 * abs(x):
        root -= (root**3 - x) / (3 * root * root)
    return root


@registry.transform
def cube_root_slope(x, dout):
    return dout / (3 * np.cbrt(x) ** 2)


@registry.transform(mutates=("total",))
def accumulate(total, x, *, decay=0.5):
    total *= decay * x
    total += x * x
    return total + 1


def tensors(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(each, generator=generator).to(dtype).requires_grad_() for each in shapes]


def passes_opcheck(op, args, scalars=None):
    return set(torch.library.opcheck(op, args, scalars).values()) == {"SUCCESS"}


def passes_gradchecks(function, args):
    first = torch.autograd.gradcheck(function, args, check_forward_ad=True)
    return first and torch.autograd.gradgradcheck(function, args)


KINDS = {
    "elementwise": (gated, [(3, 1), (5,)], {"beta": 0.5, "doubled": True}),
    "two results": (polar, [(4,), ()], {}),
    "array formula": (scaled_rows, [(2, 3), (3,)], {}),
    "vectorize": (huber, [(7,), (7,)], {}),
    "supplied backward": (custom_op(cube_root, backward=cube_root_slope), [(4,)], {}),
    "template": (example.boxnorm().rms_norm, [(2, 3), (3,)], {"eps": 0.25}),
    "built-in": (ops.leaky_relu, [(7,)], {"slope": 0.25}),
    "prelu": (ops.prelu, [(2, 3, 4), (3,)], {"mode": "channel"}),
}


@pytest.mark.slow(but=["elementwise"])
@pytest.mark.parametrize(("op", "shapes", "scalars"), KINDS.values(), ids=KINDS)
def test_torch_s_checks(op, shapes, scalars):
    exported, args = custom_op(op), tensors(*shapes)
    assert passes_opcheck(exported, args, scalars)
    assert passes_gradchecks(lambda *args: exported(*args, **scalars), args)


@pytest.mark.slow
def test_torch_s_checks_on_a_mutating_op():
    op, (total, x) = custom_op(accumulate), tensors((4,), (4,))
    assert passes_opcheck(op, (total.detach().clone(), x.detach()))
    assert passes_gradchecks(lambda total, x: (op(own := total.clone(), x), own), (total, x))


@pytest.mark.slow(but=["cross_entropy"])
@pytest.mark.parametrize("name", CASES)
def test_the_example_s_kernels_match_torch(name):
    (reference, make), op = CASES[name], custom_op(getattr(kernels, name))
    for _ in range(3):  # the third is warm
        arrays = make("cpu", torch.float32)
        exact = both_ways(reference, [x.double() if x.is_floating_point() else x for x in arrays])
        assert_close(both_ways(op, arrays), exact, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_an_optimizer_step_writes_to_parameters_and_autograd_hears_of_it():
    op, ours = custom_op(kernels.adamw), [torch.nn.Parameter(torch.rand(33)), *torch.rand(3, 33)]
    theirs = [each.detach().double() for each in ours]
    for step in range(1, 5):
        pending = ours[0].square().sum()
        with torch.no_grad():
            assert op(*ours, step=step) is None
        adamw_by_torch(*theirs, step=step)
        assert_close(ours, theirs, check_dtype=False)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            pending.backward()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        op(*ours, step=5)
    assert_close(ours, theirs, check_dtype=False)


def test_defaults_optional_arrays_and_keywords_are_the_bare_op_s():
    op, (x, weight) = custom_op(scaled_rows), tensors((2, 3), (3,))
    for args, named in [
        ((x,), {}),
        ((x, None, 2, "columns"), {}),
        ((), {"weight": weight, "x": x}),
        ((x, weight), {"eps": 0.25}),
    ]:
        expected = scaled_rows.__wrapped__(*args, **named)
        assert_close(found := op(*args, **named), expected)
        assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)))
    refused(TypeError, "gamma", op, x, gamma=1)
    refused(ValueError, "broadcast", op, x, torch.ones(4))


def test_arguments_and_results_may_be_in_containers():
    def formula(x, parts, reduces=False, *, axes=(0,), shift=None):
        y = x * parts["gain"] + parts["offsets"][0] + (0 if shift is None else shift)
        return {"y": y.sum(axes) if reduces else y, "others": [x * x]}

    op, (x, gain) = custom_op(registry.transform(formula)), tensors((2, 3), (3,))
    parts = {"gain": gain, "offsets": (0.5, "unused")}
    compiled = torch.compile(
        lambda *args, **named: op(*args, **named), backend="eager", fullgraph=True
    )
    for function in op, compiled:
        results = [f(x, parts, True, axes=(0, 1), shift=gain) for f in (function, formula)]
        assert_close(*results)
        assert_close(*(torch.autograd.grad(each["y"], (x, gain)) for each in results))


def test_mixed_dtypes_are_the_bare_op_s():
    [x], counts = tensors((4,), dtype=torch.float32), torch.arange(4, dtype=torch.int32)
    y = custom_op(ops.multiply)(counts, x)
    assert y.dtype == torch.float64  # torch's own product is float32
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0, 1, 2, 3]
    assert custom_op(ops.multiply)(x, 2.5).dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_matches_torch_in_any_memory_format(dtype):
    x, alpha = tensors((2, 3, 4, 5), (3,), dtype=dtype)
    last = x.contiguous(memory_format=torch.channels_last)
    ours, theirs = custom_op("prelu")(last, alpha, "channel"), torch.prelu(last, alpha)
    assert_close(ours, theirs, check_stride=True)
    assert_close(*(torch.autograd.grad(each.sum(), (x, alpha)) for each in (ours, theirs)))


def test_a_template_whose_reference_cannot_be_traced_takes_a_backward_op(tmp_path):
    body = "for (kr_i64 i = 0; i < args->n; i++) args->y[i] = 2 * args->x[i];"
    op, [x] = (
        example.declare(tmp_path, body, lambda x: 2 * np.frombuffer(x.tobytes(), x.dtype)),
        tensors((4,), dtype=torch.float32),
    )
    refused(TypeError, "backward=", custom_op(op)(x).sum().backward)
    custom_op(op, backward=registry.transform(lambda x, dout: 2 * dout))(x).sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_each_op_is_exported_once_and_namesakes_stay_apart():
    first = registry.transform(lambda x: 2 * x, name="exported")
    second = registry.transform(lambda x: 3 * x, name="exported")
    assert custom_op(gated) is custom_op(gated)
    assert [custom_op(op)(torch.ones(())).item() for op in (first, second)] == [2, 3]
