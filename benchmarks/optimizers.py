"""An AdamW step written with `mutates=`, beside torch's fused AdamW.

The peer is the two calls that `torch.optim.AdamW(fused=True)` makes, without its own Python.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import harness
import numpy as np
import torch
from options import normal

import registry

FLOAT32 = np.dtype("float32")
SETTINGS = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
#: The sizes of a model's parameters.
MODELS = {
    "1 of 4 Ki": [2**12],
    "1 of 256 Ki": [2**18],
    "1 of 8 Mi": [2**23],
    "a small transformer's 74": [256 * 384, 384, *[384, 384**2, 384, 4 * 384**2] * 18],
}


@registry.transform(mutates=("p", "m", "v"))
def adamw(p: Any, m: Any, v: Any, g: Any, *, step: int, lr, beta1, beta2, eps, weight_decay):
    p *= 1 - lr * weight_decay
    m += (1 - beta1) * (g - m)
    v *= beta2
    v += (1 - beta2) * g * g
    p -= lr / (1 - beta1**step) * m / (np.sqrt(v) * (1 - beta2**step) ** -0.5 + eps)


def states(sizes: list[int]) -> list[list[Any]]:
    """For each parameter: itself, its two moments and its gradient."""
    made = [[normal(size, FLOAT32, seed) for seed in range(4)] for size in sizes]
    return [[p, m, v * v, g] for p, m, v, g in made]


def step_each(function: Any, state: list[list[Any]], steps: Iterator[int]) -> Any:
    step = next(steps)
    for each in state:
        function(*each, step=step, **SETTINGS)
    return state[-1][0]


def step_fused(columns: list[Any], steps: list[Any]) -> Any:
    p, m, v, g = columns
    torch._foreach_add_(steps, 1)
    torch._fused_adamw_(p, g, m, v, [], steps, **SETTINGS, amsgrad=False, maximize=False)
    return p[-1]


def case(sizes: list[int]) -> tuple[harness.Contenders, Any]:
    ours, theirs = ([list(map(torch.tensor, each)) for each in states(sizes)] for _ in range(2))
    steps = [torch.tensor(9.0) for _ in sizes]
    contenders = {
        harness.OURS: partial(step_each, adamw, ours, itertools.count(10)),
        "torch fused": partial(step_fused, list(zip(*theirs, strict=True)), steps),
    }
    wide = [[x.astype(float) for x in states(sizes)[-1]]]
    return contenders, step_each(adamw.__wrapped__, wide, iter([10]))


if __name__ == "__main__":
    results = [
        each
        for threads in (1, 2)
        for label, sizes in MODELS.items()
        for each in harness.measure(label, *case(sizes), [threads])
    ]
    harness.summarize(results, ["threads=1", "threads=2"])
