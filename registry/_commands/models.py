"""`registry run` and `registry explain`."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from registry.core.dtypes import Array
from registry.core.errors import ArgumentError
from registry.graph import explaining
from registry.graph.outline import assembled
from registry.graph.plan import Plan, cache_of, compile


def _plan(options: argparse.Namespace) -> Plan:
    import registry.onnx

    names = None if options.passes is None else options.passes.replace(",", " ").split()
    return compile(
        registry.onnx.load(options.model), options.place, names, precision=options.precision
    )


def _read(plan: Plan, words: list[str]) -> dict[str, Array]:
    """A bare .npy file is the next input, and a .npz file names its own."""
    arrays: dict[str, Array] = {}
    for word in words:
        names = list(cache_of(plan).source.inputs)
        name = next((each for each in names if word.startswith(f"{each}=")), None)
        path = word if name is None else word[len(name) + 1 :]
        try:
            loaded = np.load(path)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise ArgumentError(f"{path!r} cannot be read as .npy or .npz: {error}") from error
        if isinstance(loaded, np.ndarray):
            arrays[name or next((each for each in names if each not in arrays), path)] = loaded
        else:
            with loaded:
                arrays.update(loaded)
    return arrays


def _samples(plan: Plan, shapes: list[str]) -> dict[str, Array]:
    """Seeded values for each input."""
    declared, arrays = cache_of(plan).source.inputs, {}
    chosen: dict[str, Any] = {name: each.shape for name, each in declared.items()}
    for word in shapes:
        name, _, sizes = word.rpartition("=")
        if not all(each.isdecimal() for each in sizes.replace("x", ",").split(",")):
            raise ArgumentError(f"a shape is given as in x=1,3,224,224, not {word!r}")
        chosen[name or next(iter(declared), "")] = tuple(
            map(int, sizes.replace("x", ",").split(","))
        )
    for name, shape in chosen.items():
        if shape is None or None in shape:
            raise ArgumentError(f"input {name!r} has shape {shape}; give an input file or --shape")
        dtype = declared[name].dtype if name in declared else float
        arrays[name] = np.random.default_rng(0).random(shape).astype(dtype)
    return arrays


def _write(path: Path, results: dict[str, Array]) -> None:
    if path.suffix == ".npy":
        np.save(path, next(iter(results.values())))
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take some names as its own options
        for name, array in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def _run(options: argparse.Namespace) -> None:
    plan, path = _plan(options), options.output
    count = len(cache_of(plan).source.outputs)
    if path and path.suffix not in [".npz", *[".npy"] * (count == 1)]:
        raise ArgumentError(f"the model has {count} outputs; give a .npz file, or .npy for one")
    given = [*options.inputs, *options.input]
    if not given and not options.profile and cache_of(plan).source.inputs:
        raise ArgumentError(
            f"give .npy or .npz files for the inputs {list(cache_of(plan).source.inputs)}"
        )
    results = plan.run(arrays := _read(plan, given) if given else _samples(plan, options.shape))
    if path:
        _write(path, results)
    for name, array in results.items():
        print(f"{name!r}: {array.dtype}{list(array.shape)}")
    if options.profile and (latest := cache_of(plan).latest):
        print(explaining.profile(latest, arrays), end="")


def _explain(options: argparse.Namespace) -> None:
    plan, given = _plan(options), [*options.inputs, *options.input]
    arrays = _read(plan, given) if given else _samples(plan, options.shape)
    plan.run(arrays)
    print(plan.explain(), end="")
    if options.dot and (latest := cache_of(plan).latest):
        shapes = {name: each.shape for name, each in arrays.items()}
        before, _ = assembled(cache_of(plan).source, cache_of(plan).device, shapes, arrays)
        options.dot.write_text(explaining.drawing({"before": before, "after": latest.net}))


def add_to(commands: Any) -> None:
    run = commands.add_parser("run", help="run an ONNX model")
    explain = commands.add_parser("explain", help="an ONNX model's steps, fusions and memory")
    for command, function in (run, _run), (explain, _explain):
        command.set_defaults(run=function)
        command.add_argument("model", metavar="MODEL.onnx")
        text = "a .npz file, a .npy file for the next input, or NAME=FILE.npy"
        command.add_argument("inputs", nargs="*", metavar="INPUT", help=text)
        command.add_argument("--input", "-i", action="append", default=[], help="as INPUT")
        command.add_argument(
            "--shape", action="append", default=[], help="with no INPUT: as in x=1,3,224,224"
        )
        command.add_argument("--place", default="cpu", help="cpu (the default) or cuda")
        command.add_argument("--precision", default="exact", help="exact (the default) or bfloat16")
        command.add_argument("--passes", help="names, separated by commas (default: all)")
    run.add_argument("--output", "-o", type=Path, help="a .npz file, or .npy for one output")
    run.add_argument("--profile", action="store_true", help="print the time of each step")
    explain.add_argument("--dot", type=Path, help="draw the graph before and after the passes")
