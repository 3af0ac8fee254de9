"""The kernels of examples/train.py, each beside torch's own way and a maker of its arguments."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.optim.adamw import adamw

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
kernels = SimpleNamespace(**runpy.run_path(EXAMPLES / "llama/llama_kernels/__init__.py"))


def _maker(*shapes, constant=(), labels=0):
    """Random tensors, which require a gradient unless their positions are in `constant`."""

    def make(device, dtype):
        arrays = [
            torch.randn(shape, device=device).to(dtype).requires_grad_(k not in constant)
            for k, shape in enumerate(shapes)
        ]
        return [*arrays, torch.randint(labels, shapes[0][:1], device=device)] if labels else arrays

    return make


def _rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def _rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


CASES = {
    "rms_norm": (_rms_norm, _maker((3, 50, 200), (200,))),
    "rope": (_rope, _maker((3, 50, 4, 24), (50, 1, 12), (50, 1, 12), constant=(1, 2))),
    "swiglu": (lambda gate, up: functional.silu(gate) * up, _maker((150, 77), (150, 77))),
    "cross_entropy": (functional.cross_entropy, _maker((150, 301), labels=301)),
}


def adamw_by_torch(p, m, v, g, *, step):
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
    steps = [torch.tensor(step - 1.0)]
    adamw([p], [g], [m], [v], [], steps, **settings, amsgrad=False, maximize=False)


def both_ways(function, arrays):
    """The result, and the gradients of half the sum of its squares."""
    y = function(*arrays)
    variables = [each for each in arrays if each.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, variables, y.detach())]
