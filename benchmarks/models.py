"""Whole ONNX models, from NumPy input to NumPy output, beside ONNX Runtime and OpenVINO."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnxruntime
import openvino

import registry
import registry.onnx


def with_onnx_runtime(path: Path, inputs: dict[str, Any], threads: int) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs only
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: tuple(session.run(None, inputs))


def with_openvino(path: Path, inputs: dict[str, Any], threads: int) -> Callable[[], Any]:
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(each.shape) for name, each in inputs.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True).to_tuple()


def measure(word: str, threads: int, options: argparse.Namespace) -> harness.Result:
    name, _, sizes = word.partition("@")
    path, rng = Path(name), np.random.default_rng(0)
    graph = registry.onnx.load(path)
    inputs = {
        name: rng.standard_normal(
            [*map(int, sizes.split(","))] if sizes else kind.shape, kind.dtype
        )
        for name, kind in graph._inputs.items()
    }
    harness.use_threads(threads)
    plan = registry.compile(graph, passes=options.passes)
    contenders = {
        harness.OURS: lambda: tuple(plan.run(inputs).values()),
        "onnxruntime": with_onnx_runtime(path, inputs, threads),
        "openvino": with_openvino(path, inputs, threads),
    }
    pairs = zip(contenders[harness.OURS](), contenders["onnxruntime"](), strict=True)
    error = max(np.linalg.norm((a - b).ravel()) / np.linalg.norm(b.ravel()) for a, b in pairs)
    if not error <= 1e-4:
        raise AssertionError(f"{path.name} is off by {error:.1e}")
    times = harness.race(contenders, options.rounds, seconds=0.1)
    return harness.Result(f"{path.stem[:24]} {error:.0e} threads={threads}", times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", help="FILE.onnx, or FILE.onnx@1,3,48,320 to give a shape"
    )
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--passes", nargs="*", help="run only these")
    parser.add_argument("--rounds", type=int, default=8)
    options, results = parser.parse_args(), []
    print("model, its relative L2 error against ONNX Runtime, and our speed over the faster peer's")
    for word in options.models:
        for threads in options.threads:
            results.append(measure(word, threads, options))
            print(results[-1], flush=True)
    harness.summarize(results, ["", *(f"threads={each}" for each in options.threads)])


if __name__ == "__main__":
    main()
