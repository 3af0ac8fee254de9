"""Formulas with reductions, slices and lookups, beside NumPy and torch.compile."""

import argparse
import os
import tempfile
import time
from functools import partial
from typing import Any

import harness
import numpy as np
import torch
from array_cases import CASES, STEPPED, arguments

import registry
from registry import ops

SIZES, USUAL_SIZES = {"64Ki": 2**16, "512Ki": 2**19, "8Mi": 2**23}, ("64Ki", "8Mi")
#: For the cases named `rms_norm/WIDTH`, which look for cliffs. 0 is one row of every element.
WIDTHS = (3, 16, 64, 1000, 200_000, 0)
FORMULAS = {each.__name__: each for each in CASES}
CLIFFS = [*(f"rms_norm/{width}" for width in WIDTHS), "rms_norm/transposed"]


def formula_case(name: str, count: int) -> tuple[Any, Any]:
    formula, _, variant = name.partition("/")
    function = FORMULAS[formula]
    in_torch, shapes = CASES[function]
    if variant.isdecimal():
        shapes = [(-1, int(variant) or count), (int(variant) or count,)]
    args = arguments(shapes, count)
    if variant == "transposed":
        args[0] = np.asfortranarray(args[0])
    torch.compiler.reset()
    compiled = torch.compile(lambda *own: in_torch(*own), dynamic=False)
    contenders = {
        harness.OURS: partial(registry.transform(function), *args),
        "numpy": partial(function, *args),
        "torch.compile": partial(compiled, *map(torch.from_numpy, args)),
    }
    wide = [x.astype("f8") if x.dtype.kind == "f" and function not in STEPPED else x for x in args]
    return contenders, function(*wide)


def training_case(count: int) -> tuple[Any, Any]:
    """LayerNorm and its gradient, beside torch's own kernels with no autograd around them."""
    x, weight, bias, dout = arrays = arguments([(-1, 1024), (1024,), (1024,), (-1, 1024)], count)
    aten = torch.ops.aten

    def ours() -> Any:
        return ops.layer_norm(x, weight, bias), *ops.layer_norm.grad(x, weight, bias, dout)

    def theirs(x: Any, weight: Any, bias: Any, dout: Any) -> Any:
        y, *kept = aten.native_layer_norm(x, [1024], weight, bias, 1e-5)
        return y, *aten.native_layer_norm_backward(dout, x, [1024], *kept, weight, bias, [True] * 3)

    tensors = list(map(torch.from_numpy, arrays))
    exact = tuple(each.numpy() for each in theirs(*(each.double() for each in tensors)))
    return {harness.OURS: ours, "torch": partial(theirs, *tensors)}, exact


def time_first_calls(names: list[str]) -> None:
    """Print how long each formula takes to trace, compile and run, with an empty cache."""
    with tempfile.TemporaryDirectory() as os.environ["REGISTRY_CACHE_DIR"]:
        for function in map(FORMULAS.__getitem__, filter(FORMULAS.__contains__, names)):
            args, started = arguments(CASES[function][1], SIZES["64Ki"]), time.perf_counter()
            registry.transform(function)(*args)
            print(f"{function.__name__:20} {time.perf_counter() - started:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*FORMULAS, *CLIFFS, "training"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, len(harness.CORES)])
    parser.add_argument("--sizes", nargs="+", choices=SIZES)
    parser.add_argument("--first-calls", action="store_true", help="time compiling instead")
    chosen, results = parser.parse_args(), []
    if chosen.first_calls:
        return time_first_calls(chosen.names)
    for name in chosen.names:
        for size in chosen.sizes or (SIZES if name == "training" else USUAL_SIZES):
            kind = "formula" if name in FORMULAS else "cliff" if name in CLIFFS else "gradient"
            make = training_case if name == "training" else partial(formula_case, name)
            results += harness.measure(f"{kind} {name} {size}", *make(SIZES[size]), chosen.threads)
    kinds = "formula", "cliff", "gradient"
    harness.summarize(results, [f"{k} threads={count}" for k in kinds for count in chosen.threads])


if __name__ == "__main__":
    main()
