"""Runs ONNX models here and in ONNX Runtime, at several sizes, and compares the results.

The inputs of `NAME.onnx` are the files `NAME.*.npz` beside it, which `export_models.py` writes.
With none, they are random, and each open axis takes several sizes.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

import registry
import registry.onnx
from registry.graph.source import source_of

#: The largest difference, as a share of the output's largest magnitude.
TOLERANCE = 1e-3
#: That magnitude counts as at least this, since ONNX Runtime's sigmoid is off by 1e-7 near zero.
SMALLEST = 1e-3
#: For each trial, the size of an open first axis, and then those of the others, from the last.
SIZES = [(1, 64, 96), (2, 160, 32), (3, 32, 64)]
TOKENS = [(1, 7), (2, 33), (3, 1)]
PEERS_ERRORS = tuple(
    getattr(runtime_errors, each)
    for each in "Fail InvalidArgument InvalidGraph NotImplemented RuntimeException".split()
)

Inputs = dict[str, Any]


def random_inputs(graph: registry.Graph, fixed: dict[int, int]) -> Iterator[Inputs]:
    """Normal floats, and integers that suit the usual inputs of a text model."""
    rng, declared = np.random.default_rng(0), source_of(graph).inputs
    is_text = all(each.dtype.kind in "iu" for each in declared.values())
    for batch, *others in (TOKENS if is_text else SIZES)[
        : 1 if source_of(graph).fixed_shapes() else 3
    ]:
        inputs = {}
        for name, (shape, dtype) in declared.items():
            sizes = list(shape or ())
            for axis in (k for k, size in enumerate(sizes) if size is None):
                chosen = others[(len(sizes) - 1 - axis) % len(others)] if axis else batch
                sizes[axis] = fixed.get(axis, chosen)
            if "mask" in name:  # each item has one more token of padding than the one before
                kept = np.maximum(sizes[-1] - np.arange(sizes[0]), 1)
                array = np.arange(sizes[-1]) < kept[:, None]
            elif dtype.kind in "iu":
                array = rng.integers(0, 2 if "type" in name else 100, sizes)
            else:
                array = rng.standard_normal(sizes)
            inputs[name] = array.astype(dtype)
        yield inputs


def difference(ours: Any, theirs: Any) -> float:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return np.inf
    ours, theirs = ours.astype(float), theirs.astype(float)
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if not differs.any():
        return 0.0
    largest = abs(theirs[np.isfinite(theirs)]).max(initial=SMALLEST)
    return float(np.nan_to_num(abs(ours[differs] - theirs[differs]), nan=np.inf).max() / largest)


def agrees(path: Path, place: str, fixed: dict[int, int]) -> bool:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names, start = [each.name for each in session.get_outputs()], time.perf_counter()
    graph = registry.onnx.load(path)
    plan, first, errors = registry.compile(graph, place), 0.0, []
    recorded = [dict(np.load(each)) for each in sorted(path.parent.glob(f"{path.stem}.*.npz"))]
    for inputs in recorded or random_inputs(graph, fixed):
        before = time.perf_counter()
        try:
            expected = dict(zip(names, session.run(names, inputs), strict=True))
        except PEERS_ERRORS:
            if errors:  # TorchScript's exporter may have fixed a size that is declared open
                continue
            raise
        start += time.perf_counter() - before
        results = plan.run(inputs)
        first = first or time.perf_counter() - start
        errors.append(max(difference(results[name], each) for name, each in expected.items()))
    verdict = "agrees" if max(errors) <= TOLERANCE else "DIFFERS"
    print(
        f"{path.stem:32} {verdict} to {max(errors):.0e} at {len(errors)} sizes; "
        f"{len(plan.steps)} steps; first result in {first:.1f} s",
        flush=True,
    )
    return max(errors) <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--place", default="cpu")
    parser.add_argument(
        "--axis",
        nargs=2,
        type=int,
        action="append",
        default=[],
        metavar=("AXIS", "SIZE"),
        help="give an open axis of random inputs one size",
    )
    args, failed = parser.parse_args(), 0
    for path in args.models:
        try:
            failed += not agrees(path, args.place, dict(args.axis))
        except registry.RegistryError as error:
            print(f"{path.stem:32} REFUSED: {error}", flush=True)
            failed += 1
        except PEERS_ERRORS as error:
            print(f"{path.stem:32} fails in ONNX Runtime: {str(error)[:200]!r}", flush=True)
            failed += 1
    print(f"{len(args.models) - failed} of {len(args.models)} agree")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
