"""bb_flip on a ragged batch of 256 samples, beside a NumPy loop over the samples."""

from typing import Any

import harness
import numpy as np

import registry
from registry import ops


def numpy_loop(samples: list[Any], outs: list[Any], horizontal: Any, vertical: Any) -> list[Any]:
    for boxes, out, h, v in zip(samples, outs, horizontal, vertical, strict=True):
        out[...] = boxes
        if h:
            out[:, 0] = 1 - (boxes[:, 0] + boxes[:, 2])
        if v:
            out[:, 1] = 1 - (boxes[:, 1] + boxes[:, 3])
    return outs


def run(most: int) -> None:
    rng = np.random.default_rng(0)
    samples = [rng.random((count, 4), "f4") for count in rng.integers(0, most + 1, 256)]
    outs, flags = [np.empty_like(each) for each in samples], rng.integers(0, 2, (2, 256))
    batch, out = registry.TensorList(samples), registry.TensorList(outs)
    bound = registry.lookup("bb_flip").bind(batch, False, *flags, out=out)
    for name, ours in {
        "bound": bound,
        "eager": lambda: ops.bb_flip(batch, False, *flags, out=out),
    }.items():
        for got, expected in zip(ours(), numpy_loop(samples, outs, *flags), strict=True):
            np.testing.assert_array_equal(got.numpy(), expected)
        times = harness.race(
            {harness.OURS: ours, "numpy": lambda: numpy_loop(samples, outs, *flags)}
        )
        print(harness.Result(f"{name}, 0 to {most} boxes a sample", times))


if __name__ == "__main__":
    harness.use_threads(1)
    for most in (15, 100, 1000):
        run(most)
