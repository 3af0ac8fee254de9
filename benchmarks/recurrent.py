"""ONNX's LSTM and GRU, from NumPy input to NumPy output, beside ONNX Runtime."""

import argparse
import tempfile
from pathlib import Path

import harness
import numpy as np
import onnx
from models import with_onnx_runtime
from onnx import helper

import registry
import registry.onnx

#: Steps, batch, features, hidden size and directions.
SHAPES = [
    (100, 1, 40, 64, 1),
    (50, 1, 128, 128, 2),
    (50, 1, 256, 256, 1),
    (30, 1, 512, 512, 1),
    (40, 4, 100, 150, 2),
    (50, 16, 128, 256, 1),
    (20, 64, 64, 128, 2),
]


def layer(kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> onnx.ModelProto:
    *given, size, ways = shape
    rows, options = (4 * size, {}) if kind == "LSTM" else (3 * size, {"linear_before_reset": 1})
    shapes = {"w": (ways, rows, given[2]), "r": (ways, rows, size), "b": (ways, 2 * rows)}
    weights = [
        onnx.numpy_helper.from_array(rng.standard_normal(each, "f4") / each[-1] ** 0.5, name)
        for name, each in shapes.items()
    ]
    direction = "bidirectional" if ways == 2 else "forward"
    node = helper.make_node(
        kind, ["x", *shapes], ["y"], hidden_size=size, direction=direction, **options
    )
    x, y = helper.make_tensor_value_info("x", 1, given), helper.make_tensor_value_info("y", 1, None)
    graph = helper.make_graph([node], kind, [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def measure(kind: str, shape: tuple[int, ...], threads: int) -> harness.Result:
    rng = np.random.default_rng(0)
    model, inputs = layer(kind, shape, rng), {"x": rng.standard_normal(shape[:3], "f4")}
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        peer = with_onnx_runtime(Path(file.name), inputs, threads)
    plan = registry.compile(registry.onnx.load(model))
    contenders = {harness.OURS: lambda: plan.run(inputs)["y"], "onnxruntime": peer}
    return harness.measure(f"{kind} {shape}", contenders, peer(), [threads])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    counts = parser.parse_args().threads
    print("steps, batch, features, hidden size, directions")
    kinds = ["LSTM", "GRU"]
    results = [measure(kind, each, n) for n in counts for kind in kinds for each in SHAPES]
    harness.summarize(results, [f"{kind} threads={n}" for n in counts for kind in kinds])


if __name__ == "__main__":
    main()
