"""Times running totals, medians and searches of tables against NumPy, on one thread."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import registry


def cases() -> dict[str, tuple[Callable[..., Any], tuple[np.ndarray, ...]]]:
    rng = np.random.default_rng(0)
    line, knots = rng.random(10**6), np.sort(rng.random(1000))
    square, single = line.reshape(1000, 1000), line.astype("float32")
    return {
        "cumsum of float32": (lambda x: x.cumsum(), (single,)),
        "cumsum of float64": (lambda x: x.cumsum(), (line,)),
        "cumsum down the columns": (lambda x: x.cumsum(0), (square,)),
        "cumprod along the rows": (lambda x: x.cumprod(1), (square + 0.5,)),
        "median": (lambda x: np.median(x), (line,)),
        "searchsorted": (lambda x, xp: np.searchsorted(xp, x), (line, knots)),
        "interp": (lambda x, xp: np.interp(x, xp, xp), (line, knots)),
        "interp of sorted points": (lambda x, xp: np.interp(x, xp, xp), (np.sort(line), knots)),
    }


def seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main() -> None:
    registry.set_num_threads(1)
    for name, (function, arrays) in cases().items():
        ours, theirs = (partial(each, *arrays) for each in (registry.transform(function), function))
        assert np.allclose(ours(), function(*(each.astype(float) for each in arrays)))
        own, other = np.min([(seconds(ours), seconds(theirs)) for _ in range(9)], 0)
        print(f"{name:26} {own * 1e3:6.2f} ms {other / own:6.2f}x")


if __name__ == "__main__":
    main()
