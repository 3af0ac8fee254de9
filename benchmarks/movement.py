"""Aligned split, concat and reorders as bound calls, beside a memcpy of as many bytes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import harness
import numpy as np

import registry
from registry import Layout

#: In the second-level cache, in the third, and in memory.
SHAPES = [(1, 32, 28, 28), (1, 128, 56, 56), (16, 128, 56, 56)]


def cases(x: Any) -> Iterator[tuple[str, Callable[[], Any], Any]]:
    """A label, a call, and what it must give."""
    tensors = {layout: registry.asarray(x, layout=layout) for layout in Layout}
    halves = np.split(x, 2, axis=1)
    for layout, whole in tensors.items():
        parts = [registry.asarray(each.copy(), layout=layout) for each in halves]
        yield f"split {layout}", registry.lookup("split", layout=layout).bind(whole, 2, 1), halves
        yield f"concat {layout}", registry.lookup("concat", layout=layout).bind(parts, 1), [x]
    for start, end in itertools.permutations(Layout, 2):
        out = registry.asarray(np.zeros_like(x), layout=end)
        call = registry.lookup("concat", layout=start if start != "plain" else end)
        yield f"reorder {start}>{end}", call.bind([tensors[start]], out=out), [x]


def main() -> None:
    harness.use_threads(1)
    results = []
    for shape in SHAPES:
        x = np.random.default_rng(0).standard_normal(shape, "f4")
        to, source = memoryview(np.zeros_like(x)).cast("B"), memoryview(x).cast("B")

        def memcpy(to: Any = to, source: Any = source) -> None:
            to[:] = source

        for label, call, expected in cases(x):
            got = call()
            for one, exact in zip(got if isinstance(got, list) else [got], expected, strict=True):
                np.testing.assert_array_equal(one.numpy(), exact)
            times = harness.race({harness.OURS: call, "memcpy": memcpy}, 6)
            results.append(harness.Result(f"{label} {x.nbytes // 1024}KiB", times))
            print(results[-1], flush=True)
    sizes = [f"{4 * np.prod(shape) // 1024}KiB" for shape in SHAPES]
    kinds = ("split", "concat", "reorder")
    harness.summarize(results, [f"{kind} {size}" for kind in kinds for size in sizes])


if __name__ == "__main__":
    main()
