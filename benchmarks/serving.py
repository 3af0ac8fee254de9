"""A model served on requests of many sizes: total time, throughput of threads, and memory.

Give each open axis a size or a range, as in `--shape x=1,3,48,64:640`. Inputs that share a shape
are listed together, as in `--shape input_ids+attention_mask=1:4,8:128`. Integer inputs are ones.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import registry
import registry.onnx
from registry.backends import loader
from registry.graph.source import source_of

Shapes = dict[str, tuple[int, ...]]
Request = dict[str, Any]


def drawn(words: list[str], count: int) -> list[Shapes]:
    """Up to `count` different sets of shapes. The first is the largest."""
    rng, found = np.random.default_rng(0), {}
    for turn in range(20 * count):
        shapes: Shapes = {}
        for names, _, axes in (word.partition("=") for word in words):
            ranges = [[int(n) for n in axis.split(":")] for axis in axes.split(",")]
            sizes = [rng.choice(range(k[0], k[1] + 1, *k[2:])) if k[1:] else k[0] for k in ranges]
            sizes = sizes if turn else [max(k[:2]) for k in ranges]
            shapes |= dict.fromkeys(names.split("+"), tuple(map(int, sizes)))
        found[tuple(shapes.values())] = shapes
    return list(found.values())[:count]


def request(graph: registry.Graph, shapes: Shapes) -> Request:
    dtypes, rng = source_of(graph).inputs, np.random.default_rng(1)
    return {
        name: rng.random(shape, "f4").astype(dtype) if dtype.kind == "f" else np.ones(shape, dtype)
        for name, shape in shapes.items()
        for dtype in [dtypes[name].dtype]
    }


def timed(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*args)
    return (time.perf_counter() - started) * 1e3, result


def peer_session(path: Path) -> Any:
    import onnxruntime  # not in the processes whose memory is measured

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def latency(path: Path, words: list[str], count: int, rounds: int) -> None:
    """Each round loads the model afresh. A request's time is its best over the rounds."""
    shapes = drawn(words, count + 1)[1:]
    times = np.full((3, 1 + len(shapes)), np.inf)  # ours, ours again, and the peer's
    for _ in range(rounds):
        loading, plan = timed(lambda: registry.compile(registry.onnx.load(path)))
        peer, session = timed(peer_session, path)
        rows, graph, kernels = [(loading, loading, peer)], registry.onnx.load(path), set()
        for each in shapes:
            inputs = request(graph, each)
            (ours, got), (peer, exact) = timed(plan.run, inputs), timed(session.run, None, inputs)
            for one, other in zip(got.values(), exact, strict=True):
                np.testing.assert_allclose(one, other, atol=1e-3 * max(abs(other).max(), 1))
            rows.append((ours, timed(plan.run, inputs)[0], peer))
            kernels = kernels or set(loader._loaded)
        times = np.minimum(times, np.transpose(rows))
        added = len(set(loader._loaded) - kernels)
    for label, taken in {
        "loading": slice(1),
        "the first request": slice(1, 2),
        f"the next {len(shapes) - 1}": slice(2, None),
        f"all {len(shapes)} requests": slice(1, None),
        "those and loading": slice(None),
    }.items():
        ours, _, peer = times[:, taken].sum(axis=1)
        print(f"{label:20} {ours:8.1f} ms, ONNX Runtime {peer:8.1f} ms: {peer / ours:5.2f}x")
    extra = statistics.median(times[0, 2:] - times[1, 2:])
    print(f"a new size takes {extra:.2f} ms more than a known one, and they loaded {added} kernels")


def throughput(path: Path, words: list[str], count: int, rounds: int) -> None:
    """The peer's gain from a second thread shows what this machine allows."""
    graph, session = registry.onnx.load(path), peer_session(path)
    plan, requests = registry.compile(graph), [request(graph, k) for k in drawn(words, count)]
    runs = {"registry": plan.run, "ONNX Runtime": partial(session.run, None)}
    best = dict.fromkeys(product(runs, (1, 2)), np.inf)
    for _, (name, threads) in product(range(rounds + 1), best):
        with ThreadPoolExecutor(threads) as pool:
            own, _ = timed(lambda pool=pool, run=runs[name]: sum(map(len, pool.map(run, requests))))
        best[name, threads] = min(best[name, threads], own)
    for name in runs:
        one, two = (len(requests) / best[name, threads] * 1e3 for threads in (1, 2))
        print(
            f"{name}: {one:.1f} requests a second, and {two:.1f} on two threads: {two / one:.2f}x"
        )


def _resident(path: Path, shapes: list[Shapes]) -> tuple[float, float]:
    """The MiB that a process has gained by loading and serving, and its peak in all."""

    def now() -> float:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20

    registry.set_num_threads(1)
    before, graph = now(), registry.onnx.load(path)
    plan = registry.compile(graph)
    for each in shapes:
        plan.run(request(graph, each))
    [peak] = [k for k in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in k]
    return now() - before, int(peak.split()[1]) / 2**10


def memory(path: Path, words: list[str], count: int) -> None:
    largest, *others = drawn(words, count)
    others.insert(len(others) // 2, largest)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        alone, after = pool.map(_resident, [path] * 2, [[largest], others])
    for label, one, many in zip(("held", "at the peak"), alone, after, strict=True):
        print(
            f"{label}: {one:.0f} MiB for the largest alone, "
            f"and {many:.0f} after {len(others)} shapes: {many / one:.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "--shape", action="append", required=True, help="ranges are low:high[:step]"
    )
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", choices=["latency", "throughput", "memory"], default="latency")
    options = parser.parse_args()
    registry.set_num_threads(1)
    if options.measure == "memory":
        memory(options.model, options.shape, options.requests)
    else:
        measure = latency if options.measure == "latency" else throughput
        measure(options.model, options.shape, options.requests, options.rounds)


if __name__ == "__main__":
    main()
