"""Times contenders in turns, checks their results, and prints our ratio to the fastest peer."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numba
import numexpr
import numpy as np
import torch
from threadpoolctl import threadpool_limits

import registry

OURS = "registry"
CORES = sorted(os.sched_getaffinity(0))
Contenders = Mapping[str, Callable[[], Any]]


def use_threads(count: int) -> None:
    registry.set_num_threads(count)
    numba.set_num_threads(count)
    numexpr.set_num_threads(count)
    torch.set_num_threads(count)
    threadpool_limits(count, "blas")


def check(contenders: Contenders, expected: Any) -> None:
    """Every contender must get the float64 reference, to within float32's reach."""
    expected = expected if isinstance(expected, tuple) else (expected,)
    for name, run in contenders.items():
        got = run()
        for one, exact in zip(got if isinstance(got, tuple) else (got,), expected, strict=True):
            one = np.asarray(one).reshape(np.shape(exact))
            error = np.linalg.norm((one - exact).ravel()) / np.linalg.norm(np.ravel(exact))
            if not error <= (1e-5 if name == OURS else 1e-3):
                raise AssertionError(f"{name} is off by {error:.1e}")


def place_threads(apart: bool) -> None:
    """Keep workers off the caller's core. An OpenMP team that wakes on one core loses milliseconds.

    numexpr's caller sleeps while its workers run, so they get every core.
    """
    for thread in map(int, os.listdir("/proc/self/task")):
        own = CORES[:1] if thread == os.getpid() else CORES[1:]
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, own if apart and len(CORES) > 1 else CORES)


def timed(run: Callable[[], Any], seconds: float = 0.01) -> float:
    """The best time a call, over short batches that fill `seconds`."""
    started = time.perf_counter()
    run()
    best = time.perf_counter() - started
    batch = max(1, int(seconds / 16 / best))
    while (before := time.perf_counter()) - started < seconds:
        for _ in range(batch):
            run()
        best = min(best, (time.perf_counter() - before) / batch)
    return best


def race(contenders: Contenders, rounds: int = 12, seconds: float = 0.01) -> dict[str, float]:
    """Each contender's best time. A peer far behind the leading peer sits out the later rounds."""
    best = dict.fromkeys(contenders, float("inf"))
    for done in range(rounds):
        lead = min(value for name, value in best.items() if name != OURS)
        for name, run in contenders.items():
            close = best[name] <= (max(4 * lead, 0.02) if done < 3 else 1.5 * lead)
            if close or name == OURS:
                place_threads(apart=name not in (OURS, "numexpr"))
                time.sleep(0.01)  # lets the last contender's workers stop spinning
                best[name] = min(best[name], timed(run, seconds))
    place_threads(apart=False)
    return best


@dataclass(frozen=True)
class Result:
    label: str
    times: dict[str, float]

    @property
    def peer(self) -> str:
        return min((name for name in self.times if name != OURS), key=self.times.__getitem__)

    @property
    def ratio(self) -> float:
        return self.times[self.peer] / self.times[OURS]

    def __str__(self) -> str:
        others = "  ".join(f"{name} {value * 1e6:.1f}" for name, value in self.times.items())
        return f"{self.label:46} {self.ratio:5.2f}x {self.peer:14} µs: {others}"


def measure(
    label: str, contenders: Contenders, expected: Any, threads: Iterable[int]
) -> list[Result]:
    results = []
    for count in threads:
        use_threads(count)
        check(contenders, expected)
        results.append(Result(f"{label} threads={count}", race(contenders)))
        print(results[-1], flush=True)
    return results


def summarize(results: list[Result], groups: Iterable[str]) -> None:
    """One line for each group, which is words that a label must contain."""
    for group in groups:
        chosen = [each for each in results if set(group.split()) <= set(each.label.split())]
        if chosen:
            worst = min(chosen, key=lambda each: each.ratio)
            mean = statistics.geometric_mean(each.ratio for each in chosen)
            behind = sum(each.ratio < 0.95 for each in chosen)
            print(
                f"{group or 'all':20} geomean {mean:5.2f}x, {behind} of {len(chosen)} under 0.95x, "
                f"worst {worst.ratio:.2f}x ({worst.label})"
            )
