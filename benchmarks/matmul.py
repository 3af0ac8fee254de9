"""matmul beside NumPy, and with constant weights against the FMA peak."""

import argparse
from collections.abc import Iterator
from typing import Any

import harness
import numpy as np
import peak

import registry
from registry import ops
from registry.graph.plan import cache_of

#: The two shapes, each with any of T for a transposed operand and S for every other column.
CASES = {
    "square": ["32,32 32,32", "100,100 100,100", "256,256 256,256", "1024,1024 1024,1024"],
    "transformer": ["128,384 384,1536", "128,1536 1536,384", "197,192 192,576", "1500,384 384,384"],
    "batched": [
        *("12,128,64 12,64,128", "12,128,64 12,64,128T", "4096,4,4 4096,4,4"),
        *("1024,3,3 1024,3,1", "512,16,16 512,16,16", "64,50,50 64,50,50", "64,1,64 64,64,256T"),
    ],
    "few-rows": [
        *("2,1024 1024,1024", "4,2048 2048,2048", "8,768 768,3072", "16,1024 1024,1024"),
        *("32,1024 1024,1024", "4,1024 1024,1024T", "16,1024 1024,1024T"),
    ],
    "few-columns": ["4096,512 512,4", "100000,3 3,3", "2000,300 300,10", "8,20000T 20000,8"],
    "vector": [
        *("256,256 256", "2048,2048 2048", "2048,2048T 2048", "20000,24 24"),
        *("256 256,256", "2048 2048,2048", "2048 2048,2048T", "20000 20000,24"),
    ],
    "dot": ["1000 1000", "100000 100000", "4000000 4000000", "100000S 100000S"],
    "outer": ["256,1 1,256", "2000,1 1,2000", "1000,8 8,1000"],
    "transposed": ["512,512T 512,512", "512,512 512,512T", "512,512T 512,512T"],
    "strided": ["300,300S 300,300", "300,300 300,300S", "1000,1000S 1000"],
}
#: Rows, depth and columns.
LAYERS = [
    *((128, 384, 384), (128, 384, 1536), (128, 1536, 384), (197, 192, 576), (197, 768, 192)),
    *((512, 768, 3072), (512, 3072, 768), (1500, 384, 1536)),
]


def operand(word: str, dtype: str, rng: np.random.Generator) -> Any:
    *outer, last = map(int, word.rstrip("TS").split(","))
    array = rng.random((*outer, last * (1 + ("S" in word))), dtype)
    return array.mT.copy().mT if "T" in word else array[..., :: 1 + ("S" in word)]


def against_numpy(options: argparse.Namespace) -> Iterator[harness.Result]:
    rng = np.random.default_rng(0)
    for group in options.groups:
        for case in CASES[group]:
            for dtype in options.dtypes:
                a, b = (operand(word, dtype, rng) for word in case.split())
                contenders = {
                    harness.OURS: lambda a=a, b=b: ops.matmul(a, b),
                    "numpy": lambda a=a, b=b: a @ b,
                }
                harness.check(contenders, a.astype("f8") @ b.astype("f8"))
                for threads in options.threads:
                    harness.use_threads(threads)
                    # OpenBLAS's workers spin for a while, on the cores that ours need.
                    times = harness.race(contenders, options.rounds, 0.01 if threads == 1 else 0.1)
                    yield harness.Result(f"{group} {case} {dtype} threads={threads}", times)


def against_peak(rounds: int) -> None:
    """A layer of a compiled graph, whose weights are packed once, with its bias."""
    harness.use_threads(1)
    rng = np.random.default_rng(0)
    for rows, depth, columns in LAYERS:
        x, weights = (rng.standard_normal(k, "f4") for k in ((rows, depth), (depth, columns)))
        g = registry.Graph()
        g.output("y", g.call(ops.matmul, g.input("x", x.shape), weights, weights[0]))
        plan = registry.compile(g)
        expected = x.astype("f8") @ weights + weights[0]
        harness.check({harness.OURS: lambda plan=plan, x=x: plan.run({"x": x})["y"]}, expected)
        [launch] = cache_of(plan).latest.launches
        turns = [(harness.timed(launch.run), peak.gflops()) for _ in range(rounds)]
        rate = 2e-9 * rows * depth * columns / min(seconds for seconds, _ in turns)
        share = rate / max(limit for _, limit in turns)
        print(f"{rows} x {depth} x {columns}: {rate:.0f} GFLOP/s, {share:.0%} of the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--peak", action="store_true", help="time constant weights instead")
    options, results = parser.parse_args(), []
    if options.peak:
        return against_peak(options.rounds)
    for result in against_numpy(options):
        print(result, flush=True)
        results.append(result)
    harness.summarize(results, [*options.groups, *(f"threads={each}" for each in options.threads)])


if __name__ == "__main__":
    main()
