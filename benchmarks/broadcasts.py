"""prelu, elementwise_add and their gradients, with one value a channel, beside every peer.

Each case is a (batch, channels, pixels) array. With one pixel, the channels are the last axis.
"""

from functools import cache, partial
from typing import Any

import harness
import numba
import numexpr
import numpy as np
import options
import peers
import torch

from registry import ops

SHAPES = {"32x32": (16, 1024), "7x7": (64, 49), "last-256": (256, 1), "last-3": (3, 1)}
OPS = ("prelu", "prelu_grad", "elementwise_add", "elementwise_add_grad")

#: For NumPy and torch: x, the channel values as a column, and dout. Gradients are fresh arrays.
FORMULAS = {
    "prelu": lambda xp, x, a, d: xp.where(x > 0, x, a * x),
    "prelu_grad": lambda xp, x, a, d: (
        xp.where(x > 0, d, a * d),
        xp.where(x > 0, 0, x * d).sum((0, 2)),
    ),
    "elementwise_add": lambda xp, x, a, d: x + a,
    "elementwise_add_grad": lambda xp, x, a, d: (xp.asarray(d, copy=True), d.sum((0, 2))),
}
#: For Numba: the full-size result and the summed term, from one element of each.
ELEMENTS = {
    "prelu": lambda x, a, d: (x if x > 0 else a * x, d),
    "prelu_grad": lambda x, a, d: (d if x > 0 else a * d, d - d if x > 0 else x * d),
    "elementwise_add": lambda x, a, d: (x + a, d),
    "elementwise_add_grad": lambda x, a, d: (d, d),
}


@cache
def numba_loop(name: str, last_axis: bool, parallel: bool) -> Any:
    element, sums = numba.njit(ELEMENTS[name], inline="always"), name.endswith("grad")

    def over_pixels(out: Any, totals: Any, x: Any, a: Any, d: Any) -> None:
        for row in numba.prange(x.shape[0] * x.shape[1]):
            n, c = divmod(np.int64(row), x.shape[1])
            total, value = a[c] - a[c], a[c]
            for i in range(x.shape[2]):
                out[n, c, i], term = element(x[n, c, i], value, d[n, c, i])
                total += term
            if sums:
                totals[numba.get_thread_id() * 16, c] += total

    def over_channels(out: Any, totals: Any, x: Any, a: Any, d: Any) -> None:
        for part in numba.prange(2):
            own = totals[part * 16]
            for n in range(len(x) * part // 2, len(x) * (part + 1) // 2):
                for c in range(x.shape[1]):
                    out[n, c], term = element(x[n, c], a[c], d[n, c])
                    if sums:
                        own[c] += term

    return numba.njit(over_channels if last_axis else over_pixels, parallel=parallel, fastmath=True)


def with_numba(name: str, x: Any, a: Any, d: Any) -> Any:
    last_axis = x.shape[2] == 1
    x, d = (x[..., 0], d[..., 0]) if last_axis else (x, d)
    out, totals = np.empty_like(x), np.zeros((16 * numba.get_num_threads() + 1, a.size))
    numba_loop(name, last_axis, peers.threaded())(out, totals, x, a, d)
    return (out, totals[::16].sum(0)) if name.endswith("grad") else out


def contenders(name: str, x: Any, a: Any, d: Any) -> dict[str, Any]:
    column = a[:, None]
    tensors = [torch.from_numpy(each) for each in (x, column, d)]
    ours = {
        "prelu": partial(ops.prelu, x, a, "channel"),
        "prelu_grad": partial(ops.prelu_grad, x, a, d, "channel"),
        "elementwise_add": partial(ops.elementwise_add, x, a, 1),
        "elementwise_add_grad": partial(ops.elementwise_add_grad, x, a, d, 1),
    }
    formula = FORMULAS[name]
    found = {
        harness.OURS: ours[name],
        "numpy": partial(formula, np, x, column, d),
        "torch": partial(formula, torch, *tensors),
        "torch.compile": partial(torch.compile(formula, dynamic=False), torch, *tensors),
        "numba": partial(with_numba, name, x, a, d),
    }
    if name == "prelu":
        found["torch"] = partial(torch.prelu, tensors[0], torch.from_numpy(a))
    if name == "prelu_grad":

        def backward() -> Any:
            dx, terms = torch.ops.aten._prelu_kernel_backward(tensors[2], tensors[0], tensors[1])
            return dx, terms.sum((0, 2))

        found["torch"] = backward
    if text := {"prelu": "where(x > 0, x, a * x)", "elementwise_add": "x + a"}.get(name):
        found["numexpr"] = partial(numexpr.evaluate, text, {"x": x, "a": column})
    return found


def main() -> None:
    chosen, results = options.parse(__doc__), []
    names = [f"{op}:{shape}" for op in OPS for shape in SHAPES]
    for label, name, dtype, count in options.cases(chosen, names):
        op, shape = name.split(":")
        full = (max(1, round(count / np.prod(SHAPES[shape]))), *SHAPES[shape])
        x, a, d = (
            options.normal(size, dtype, seed) for seed, size in enumerate([full, full[1], full])
        )
        expected = FORMULAS[op](np, *(each.astype(np.float64) for each in (x, a[:, None], d)))
        label = label.replace(":", " ")
        entered = options.entered(chosen, contenders(op, x, a, d))
        results += harness.measure(label, entered, expected, chosen.threads)
    harness.summarize(results, [*options.GROUPS, *OPS])
    narrow = [each.times for each in results if "last-3" in each.label.split()]
    if narrow and "numpy" in narrow[0]:
        least = min(times["numpy"] / times[harness.OURS] for times in narrow)
        print(f"along a 3-wide last axis: at least {least:.1f}x NumPy")


if __name__ == "__main__":
    main()
