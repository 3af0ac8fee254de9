"""The rest of a CNN's ops as bound calls, beside torch on plain and on channels-last tensors."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import harness
import numpy as np
import torch

import registry

F = torch.nn.functional
#: An op, its first array's shape, its other arguments (a tuple of ints in a list is an array's
#: shape), and torch's function of the same arrays.
CASES: list[tuple[str, tuple[int, ...], list[Any], Callable[..., Any]]] = [
    ("max_pool2d", (1, 64, 112, 112), [3, 2, 1], lambda x: F.max_pool2d(x, 3, 2, 1)),
    ("max_pool2d", (1, 480, 14, 14), [3, 1, 1], lambda x: F.max_pool2d(x, 3, 1, 1)),
    ("avg_pool2d", (1, 128, 56, 56), [2], lambda x: F.avg_pool2d(x, 2)),
    ("mean", (1, 2048, 7, 7), [range(2, 4), True], lambda x: x.mean((2, 3), True)),
    ("sum", (1000, 1000), [0], lambda x: x.sum(0)),
    ("sum", (1000, 1000), [], torch.sum),
    ("max", (1000, 1000), [1], lambda x: x.amax(1)),
    ("softmax", (64, 1000), [], lambda x: x.softmax(-1)),
    ("softmax", (21, 4096), [0], lambda x: x.softmax(0)),
    ("resize", (1, 64, 56, 56), [None, 2], partial(F.interpolate, scale_factor=2)),
    (
        "resize",
        (1, 64, 56, 56),
        [None, 2, "linear"],
        partial(F.interpolate, scale_factor=2, mode="bilinear"),
    ),
    ("pad", (1, 64, 56, 56), [[0, 0, 1, 1] * 2], lambda x: F.pad(x, [1] * 4)),
    ("transpose", (1000, 1000), [], lambda x: x.T.contiguous()),
    ("matmul", (512, 512), [(512, 512)], torch.matmul),
    ("matmul", (12, 128, 64), [(12, 64, 128)], torch.matmul),
    ("matmul", (1, 2048), [(2048, 1000)], torch.matmul),
    (
        "conv2d_transpose",
        (1, 64, 28, 28),
        [(64, 32, 4, 4), None, 2, 1],
        partial(F.conv_transpose2d, stride=2, padding=1),
    ),
]


def contenders() -> Iterator[tuple[str, dict[str, Callable[[], Any]], Any]]:
    normal = partial(np.random.default_rng(0).standard_normal, dtype="f4")
    blocked = "nChw16c" if registry.lookup("relu").key.isa == "avx512" else "nChw8c"
    for op, shape, others, in_torch in CASES:
        x, given = normal(shape), [normal(each) if type(each) is tuple else each for each in others]
        tensors = [torch.from_numpy(each) for each in (x, *given) if isinstance(each, np.ndarray)]
        layout = blocked if x.ndim == 4 else "plain"
        ours = registry.lookup(op, layout=layout).bind(registry.asarray(x, layout=layout), *given)
        calls = {harness.OURS: ours, "torch": partial(in_torch, *tensors)}
        if x.ndim == 4:
            last = tensors[0].contiguous(memory_format=torch.channels_last)
            calls["torch nhwc"] = partial(in_torch, last, *tensors[1:])
        label = f"{op} {'x'.join(map(str, shape))}"
        yield label, calls, in_torch(*(each.double() for each in tensors)).numpy()


if __name__ == "__main__":
    results = [each for case in contenders() for each in harness.measure(*case, threads=[1, 2])]
    harness.summarize(results, ["", "threads=1", "threads=2"])
