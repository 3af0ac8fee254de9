"""Unbound calls on small arrays, where the time is all overhead: warm, and first at a new shape."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
import torch
from torch.nn import functional

from registry import ops

RNG = np.random.default_rng(0)
NEW_SHAPES = range(9, 209)


def normal(*shape: int) -> Any:
    return RNG.standard_normal(shape, np.float32)


#: Our op, torch's, and arrays for a size. At size 8, most have 64 elements.
CASES: dict[str, tuple[Callable[..., Any], Callable[..., Any], Callable[[int], list[Any]]]] = {
    "add": (ops.add, torch.add, lambda n: [normal(n, 8), normal(n, 8)]),
    "sum": (ops.sum, torch.sum, lambda n: [normal(n, 8)]),
    "softmax": (ops.softmax, torch.softmax, lambda n: [normal(n, 8), -1]),
    "matmul": (ops.matmul, torch.matmul, lambda n: [normal(n, 8), normal(8, 8)]),
    "concat": (ops.concat, torch.cat, lambda n: [[normal(n, 8), normal(n, 8)]]),
    "pad": (ops.pad, functional.pad, lambda n: [normal(n, 8), (1, 1, 1, 1)]),
    "max_pool2d": (ops.max_pool2d, functional.max_pool2d, lambda n: [normal(1, 4, n, 4), 2]),
}


def in_torch(value: Any, dtype: torch.dtype = torch.float32) -> Any:
    if isinstance(value, list):
        return [in_torch(each, dtype) for each in value]
    return torch.from_numpy(value).to(dtype) if isinstance(value, np.ndarray) else value


def warm() -> None:
    results = []
    for name, (ours, theirs, draw) in CASES.items():
        args = draw(8)
        exact, tensors = theirs(*in_torch(args, torch.float64)).numpy(), in_torch(args)
        for kind, own in ("arrays", args), ("tensors", tensors):
            contenders = {harness.OURS: partial(ours, *own), "torch": partial(theirs, *tensors)}
            results += harness.measure(f"{name} of {kind}", contenders, exact, [1])
    harness.summarize(results, ["arrays", "tensors"])

    parts = [normal(1 + k % 4, 8) for k in range(2000)]
    contenders = {harness.OURS: partial(ops.concat, parts), "numpy": partial(np.concatenate, parts)}
    harness.measure("concat of 2,000", contenders, np.concatenate(parts), [1])


def seconds(op: Callable[..., Any], args: list[Any]) -> float:
    started = time.perf_counter()
    op(*args)
    return time.perf_counter() - started


def new_shapes() -> None:
    """The second call with a signature also records its plan."""
    for name, (op, _, draw) in CASES.items():
        calls = [draw(n) for n in NEW_SHAPES]
        first, second = (statistics.median(seconds(op, each) for each in calls) for _ in range(2))
        print(f"{name} at a new shape: {first * 1e6:.0f} µs, then {second * 1e6:.0f} µs")


if __name__ == "__main__":
    warm()
    new_shapes()
