"""registry.torch, against torch's own checkers and its own functions."""

import numpy as np
import pytest

import registry
from registry import ops

torch = pytest.importorskip("torch")
from registry.torch import custom_op  # noqa: E402


@registry.transform
def gated(x, y, *, beta=1.5, doubled=False):
    t = beta * x + y
    return (2 if doubled else 1) * t / (1 + np.exp(-t))


@registry.transform
def polar(x, y):
    return np.hypot(x, y), np.arctan2(y, x)


def tensors(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(each, generator=generator).to(dtype).requires_grad_() for each in shapes]


@pytest.mark.parametrize(
    ("op", "shapes", "scalars"),
    [
        (gated, [(3, 5), (3, 5)], {}),
        (gated, [(3, 1), (5,)], {"beta": 0.5, "doubled": True}),
        (polar, [(4,), ()], {}),
        (ops.leaky_relu, [(7,)], {"slope": 0.25}),
        (ops.prelu, [(2, 3, 4), (3,)], {"mode": "channel"}),
        (ops.prelu, [(2, 3), (1,)], {}),
    ],
    ids=["same", "broadcast", "two results", "built-in", "prelu by channel", "prelu"],
)
def test_opcheck_and_gradcheck(op, shapes, scalars):
    exported, args = custom_op(op), tensors(*shapes)
    assert set(torch.library.opcheck(exported, args, scalars).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(lambda *args: exported(*args, **scalars), args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_matches_torch_in_any_memory_format(dtype):
    x, alpha = tensors((2, 3, 4, 5), (3,), dtype=dtype)
    last = x.contiguous(memory_format=torch.channels_last)
    ours, theirs = custom_op("prelu")(last, alpha, "channel"), torch.prelu(last, alpha)
    torch.testing.assert_close(ours, theirs, check_stride=True)
    gradients = [torch.autograd.grad(each.sum(), (x, alpha)) for each in (ours, theirs)]
    torch.testing.assert_close(*gradients)


def test_an_integer_input_has_no_gradient():
    [x], counts = tensors((4,), dtype=torch.float32), torch.arange(4, dtype=torch.uint8)
    custom_op(ops.multiply)(counts, x).sum().backward()
    assert x.grad.tolist() == [0, 1, 2, 3]


def test_it_compiles_whole_with_dynamic_shapes():
    exported = custom_op(gated)
    compiled = torch.compile(
        lambda x, y: exported(x, y, beta=2.0).sum(),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    for rows in 3, 6:
        x, y = tensors((rows, 5), (5,))
        results = compiled(x, y), torch.nn.functional.silu(2 * x + y).sum()
        torch.testing.assert_close(
            *((each, *torch.autograd.grad(each, (x, y))) for each in results)
        )


def test_each_op_is_exported_once_and_namesakes_stay_apart():
    first = registry.transform(lambda x: 2 * x, name="exported")
    second = registry.transform(lambda x: 3 * x, name="exported")
    assert custom_op(gated) is custom_op(gated)
    assert [custom_op(op)(torch.ones(())).item() for op in (first, second)] == [2, 3]
