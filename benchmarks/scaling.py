"""How a model's time and arena grow with its input: a larger batch, or more pixels."""

import argparse
import statistics
from functools import partial
from pathlib import Path
from timeit import timeit

import harness
import numpy as np
import onnx
from onnx import numpy_helper

import registry
import registry.onnx
from registry.graph.plan import cache_of


def planned(path: Path, shape: list[int]) -> tuple[registry.Plan, dict[str, np.ndarray]]:
    """A model that was exported for one image has that 1 at the head of its reshapes too."""
    model = onnx.load(path)
    graph = model.graph
    sizes = graph.input[0].type.tensor_type.shape.dim
    if sizes[0].dim_value == 1:
        targets = {node.input[1] for node in graph.node if node.op_type == "Reshape"}
        for each in (each for each in graph.initializer if each.name in targets):
            first, *rest = numpy_helper.to_array(each)
            target = np.array([shape[0] if first == 1 else first, *rest], "i8")
            each.CopyFrom(numpy_helper.from_array(target, each.name))
    for size, value in zip(sizes, shape, strict=True):
        size.dim_value = value
    inputs = {graph.input[0].name: np.random.default_rng(0).standard_normal(shape, "f4")}
    plan = registry.compile(registry.onnx.load(model))
    plan.run(inputs)
    return plan, inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="FILE.onnx for 1,3,224,224, or FILE.onnx@SHAPE")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--side", type=float, default=1, help="scales the height and the width")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for word in options.models:
        name, _, sizes = word.partition("@")
        small = [*map(int, (sizes or "1,3,224,224").split(","))]
        large = [options.batch, small[1], *(round(each * options.side) for each in small[2:])]
        growth = np.prod(large) / np.prod(small)
        for threads in options.threads:
            harness.use_threads(threads)
            plans = [planned(Path(name), shape) for shape in (small, large)]
            one, many = (partial(plan.run, inputs) for plan, inputs in plans)
            runs = round(growth)  # both fill the same time, and so meet the same noise
            ratios = [
                timeit(many, many, number=1) / timeit(one, one, number=runs) * runs
                for _ in range(options.rounds)
            ]
            before, after = (cache_of(plan).latest.arena_bytes for plan, _ in plans)
            print(
                f"{Path(name).stem[:24]:24} threads={threads}  {growth:.2f}x the input: "
                f"{statistics.median(ratios):5.2f}x the time, {after / before:5.2f}x the arena",
                flush=True,
            )


if __name__ == "__main__":
    main()
