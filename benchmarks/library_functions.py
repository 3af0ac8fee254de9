"""Runs other projects' functions unchanged under `registry.transform`, beside the functions alone.

It needs the `libraries` extra. Both get one thread, and arrays of a million elements.
"""

import argparse
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import threadpoolctl
from library_cases import CASES, Case

import registry

AGREES, REFUSED, DIFFERS = "runs and agrees", "refused", "different answer"


def difference(got: Any, expected: Any) -> str:
    """How two results differ in containers, dtypes, shapes or values. Empty if they agree."""
    if isinstance(expected, dict | tuple | list):
        keys = list(expected) if isinstance(expected, dict) else range(len(expected))
        if type(got) is not type(expected) or len(got) != len(expected):
            return f"a {type(got).__name__} for a {type(expected).__name__}"
        return next(filter(None, (difference(got[key], expected[key]) for key in keys)), "")
    got, expected = np.asarray(got), np.asarray(expected)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype} {got.shape} for {expected.dtype} {expected.shape}"
    if expected.dtype.kind not in "fc":
        return "" if np.array_equal(got, expected) else "other values"
    error = 1e-9 if np.finfo(expected.dtype).bits == 64 else 1e-5
    typical = np.median(abs(expected[np.isfinite(expected)])) if np.isfinite(expected).any() else 0
    close = np.isclose(got, expected, rtol=error, atol=error * typical, equal_nan=True)
    return "" if close.all() else f"{got[~close][0]} for {expected[~close][0]}"


def speedup(ours: Callable[[], Any], theirs: Callable[[], Any], seconds: float) -> float:
    """The ratio of the best times, taken in turns."""
    best, started = [float("inf")] * 2, time.perf_counter()
    while best[1] == float("inf") or time.perf_counter() - started < seconds:
        for k in (0, 0, 0, 1):
            before = time.perf_counter()
            (ours, theirs)[k]()
            best[k] = min(best[k], time.perf_counter() - before)
    return best[1] / best[0]


def tried(case: Case, count: int, seconds: float) -> tuple[str, Any]:
    """The verdict, and the speedup or the reason."""
    args, named = case.arguments(count)
    expected = case.function(*args, **named)
    args, named = case.arguments(count)
    try:
        op = registry.transform(case.function)
        got = op(*args, **named)
    except registry.RegistryError as error:
        return REFUSED, str(error)
    if how := difference(got, expected):
        return DIFFERS, how
    ours, theirs = (lambda own=own: own(*args, **named) for own in (op, case.function))
    return AGREES, speedup(ours, theirs, seconds)


def run(cases: Iterable[Case], count: int, seconds: float) -> None:
    verdicts, ratios = Counter[str](), []
    for case in cases:
        verdict, detail = tried(case, count, seconds)
        verdicts[verdict] += 1
        ratios += [detail] * (verdict == AGREES)
        shown = f"{detail:6.2f}x" if verdict == AGREES else detail
        print(f"{case.name:44} {verdict:16} {shown}", flush=True)
    print(", ".join(f"{name}: {verdicts[name]}" for name in (AGREES, REFUSED, DIFFERS)))
    print(f"geomean {statistics.geometric_mean(ratios or [1]):.2f}x the plain functions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the functions to run")
    parser.add_argument("--elements", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=0.3, help="to time each function for")
    chosen = parser.parse_args()
    warnings.simplefilter("ignore")
    registry.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    cases = [each for each in CASES if any(part in each.name for part in chosen.names or [""])]
    run(cases, chosen.elements, chosen.seconds)


if __name__ == "__main__":
    main()
