"""Whole ONNX models, from NumPy input to NumPy output, beside ONNX Runtime and OpenVINO."""

import argparse
import statistics
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnxruntime
import openvino
import peak

import registry
import registry.onnx
from registry.graph import explaining
from registry.graph.plan import cache_of
from registry.graph.source import source_of


def with_onnx_runtime(path: Path, inputs: dict[str, Any], threads: int) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs only
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: tuple(session.run(None, inputs))


def with_openvino(
    path: Path, inputs: dict[str, Any], threads: int, hint: str = "f32"
) -> Callable[[], Any]:
    core = openvino.Core()
    model = core.read_model(path)
    try:
        model.reshape({name: list(each.shape) for name, each in inputs.items()})
    except RuntimeError:  # its shape inference fails on some models, which run with open sizes
        model = core.read_model(path)
    settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": threads}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True).to_tuple()


def print_steps(plan: registry.Plan, inputs: dict[str, Any], threads: int) -> None:
    """A step's roofline is its arithmetic at FMA peak or its bytes at memcpy's rate, if slower.

    The arithmetic is a direct convolution's, so Winograd can pass 100%.
    """
    to, source = np.ones((2, 2**20), "f4")
    rate = threads * 2 * to.nbytes / harness.timed(lambda: np.copyto(to, source))
    limit = threads * peak.gflops() * 1e9
    times = explaining.step_times(cache_of(plan).latest, inputs)
    timed = zip(cache_of(plan).latest.launches, times, strict=True)
    for node, own in groupby(timed, lambda pair: pair[0].node):
        seconds, operations = sum(each for _, each in own), 2 * node.traits.multiply_adds(node)
        moved = sum(each.nbytes for each in (*node.inputs, *node.outputs))
        reached = max(operations / limit, moved / rate) / seconds
        print(f"  {seconds / sum(times):6.1%} of the time, {reached:4.0%} of its roofline: {node}")


def draw(results: list[harness.Result], threads: list[int], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(threads)
    for k, count in enumerate(threads):
        own = results[k :: len(threads)]
        rows = np.arange(len(own)) + k * height
        bars = axes.barh(rows, [each.ratio for each in own], height, label=f"threads: {count}")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(rows - 0.4 + height / 2, [each.label.split()[0] for each in own])
    axes.set_xlabel("Speed over the faster of ONNX Runtime and OpenVINO")
    axes.margins(x=0.1)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=100)


def random_input(name: str, shape: Any, dtype: np.dtype) -> Any:
    """Integers are taken for a language model's: a mask of ones, one type of token, or tokens."""
    rng = np.random.default_rng(0)
    if dtype.kind == "f":
        return rng.standard_normal(shape, dtype)
    if "mask" in name or "type" in name:
        return np.full(shape, "mask" in name, dtype)
    return rng.integers(1000, size=shape).astype(dtype)


def worst_error(outputs: Any, exact: Any) -> float:
    """The largest difference, as a share of an output's largest value."""
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(outputs, exact, strict=True))


def measure(word: str, threads: int, options: argparse.Namespace) -> harness.Result:
    name, _, sizes = word.partition("@")
    path = Path(name)
    graph = registry.onnx.load(path)
    inputs = {
        name: random_input(name, [*map(int, sizes.split(","))] if sizes else kind.shape, kind.dtype)
        for name, kind in source_of(graph).inputs.items()
    }
    harness.use_threads(threads)
    plan = registry.compile(graph, passes=options.passes, precision=options.precision)
    is_exact = options.precision == "exact"
    contenders = {
        harness.OURS: lambda: tuple(plan.run(inputs).values()),
        "onnxruntime": with_onnx_runtime(path, inputs, threads),
        "openvino": with_openvino(path, inputs, threads, "f32" if is_exact else "bf16"),
    }
    pairs = zip(contenders[harness.OURS](), contenders["onnxruntime"](), strict=True)
    error = max(np.linalg.norm((a - b).ravel()) / np.linalg.norm(b.ravel()) for a, b in pairs)
    bound = 1e-4
    if not is_exact:
        exact = contenders["onnxruntime"]()
        error, theirs = (worst_error(contenders[k](), exact) for k in (harness.OURS, "openvino"))
        bound = max(2 * theirs, 2e-2)
    if not error <= bound:
        raise AssertionError(f"{path.name} is off by {error:.1e}")
    turns = [harness.race(contenders, 1, seconds=0.03) for _ in range(options.rounds)]
    times = {name: statistics.median(each[name] for each in turns) for name in contenders}
    if options.steps:
        print_steps(plan, inputs, threads)
    return harness.Result(f"{path.stem[:24]} {error:.0e} threads={threads}", times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", help="FILE.onnx, or FILE.onnx@1,3,48,320 to give a shape"
    )
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--passes", nargs="*", help="run only these")
    parser.add_argument("--precision", choices=["exact", "bfloat16"], default="exact")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", action="store_true", help="print each step against its roofline")
    parser.add_argument("--chart", type=Path, help="draw the ratios into this image file")
    options, results = parser.parse_args(), []
    print("model, its error against ONNX Runtime, and our speed over the faster peer's")
    for word in options.models:
        for threads in options.threads:
            results.append(measure(word, threads, options))
            print(results[-1], flush=True)
    harness.summarize(results, ["", *(f"threads={each}" for each in options.threads)])
    if options.chart:
        draw(results, options.threads, options.chart)


if __name__ == "__main__":
    main()
