"""The example package's RMSNorm and box IoU, and a fused activation's forward plus backward,
against torch eager."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import torch
from options import normal
from torch.nn import functional

from registry.torch import custom_op

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples/package"))
from boxnorm import box_iou, rms_norm, swiglu

FLOAT32 = np.dtype("float32")
SHAPES = [(1, 4096), (64, 768), (512, 1024), (2048, 4096)]


def torch_iou(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
    sides = sides.clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    first, second = ((each[:, 2] - each[:, 0]) * (each[:, 3] - each[:, 1]) for each in (a, b))
    return shared / (first[:, None] + second - shared)


def torch_swiglu(gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate) * x


def both_ways(function: Any, gate: torch.Tensor, x: torch.Tensor, dout: torch.Tensor) -> Any:
    y = function(gate, x)
    return y.detach(), *torch.autograd.grad(y, (gate, x), dout)


def on_arrays(gate: Any, x: Any, dout: Any) -> Any:
    return swiglu(gate, x), *swiglu.grad(gate, x, dout)


def contenders() -> Iterator[tuple[str, harness.Contenders, Any]]:
    for shape in SHAPES:
        size = "x".join(map(str, shape))
        arrays = [normal(shape, FLOAT32, seed) for seed in range(3)]
        x, weight = arrays[0], arrays[1][0]
        peer = partial(functional.rms_norm, torch.tensor(x), shape[1:], torch.tensor(weight), 1e-6)
        exact = rms_norm.__wrapped__(x.astype(float), weight)
        yield f"rms_norm {size}", {harness.OURS: partial(rms_norm, x, weight), "torch": peer}, exact

        tensors = [torch.from_numpy(each).requires_grad_(k < 2) for k, each in enumerate(arrays)]
        exact = tuple(
            map(np.asarray, both_ways(torch_swiglu, *(each.double() for each in tensors)))
        )
        peer = partial(both_ways, torch_swiglu, *tensors)
        yield (
            f"swiglu arrays {size}",
            {harness.OURS: partial(on_arrays, *arrays), "torch": peer},
            exact,
        )
        ours = partial(both_ways, custom_op(swiglu), *tensors)
        yield f"swiglu autograd {size}", {harness.OURS: ours, "torch": peer}, exact
    for count in 100, 2000:
        boxes = np.sort(normal((count, 2, 2), FLOAT32, 0), 1).reshape(-1, 4)
        calls = {
            harness.OURS: partial(box_iou, boxes, boxes),
            "torch": partial(torch_iou, *[torch.from_numpy(boxes)] * 2),
        }
        yield f"box_iou {count}", calls, box_iou.__wrapped__(*[boxes.astype(float)] * 2)


if __name__ == "__main__":
    results = [each for case in contenders() for each in harness.measure(*case, threads=[1, 2])]
    harness.summarize(results, ["rms_norm", "swiglu arrays", "swiglu autograd", "box_iou"])
