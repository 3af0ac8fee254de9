"""Render and compile the built-in kernels, and link them into one library."""

import argparse
import compileall
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from registry._commands import describe
from registry.backends import aot
from registry.backends.interface import HOST, backend_for, toolchain_for
from registry.backends.walk import walker_for
from registry.codegen import fingerprint
from registry.codegen.spec import Spec
from registry.core import settings
from registry.core.dtypes import DType
from registry.core.errors import MissError, NoCompilerError, RegistryError
from registry.core.keys import Isa, Place
from registry.dispatch import table
from registry.dispatch.op import definition_of
from registry.formula.expression import digest


def host_isas() -> str:
    return ", ".join(map(str, toolchain_for(HOST.place).isas))


def default_places() -> list[Place]:
    """The host, and each other place for which the machine has both a compiler and a device."""

    def is_ready(place: Place) -> bool:
        try:
            return bool(toolchain_for(place).find_compiler()) and backend_for(place).is_present()
        except NoCompilerError:
            return False

    return list(dict.fromkeys([HOST.place, *filter(is_ready, Place)]))


def targets_of(places: Sequence[Place], isas: Sequence[Isa]) -> list[tuple[Place, Isa | None]]:
    """Each place with the chosen ISAs that are its own, or if there are none, with all of its."""
    own = {place: toolchain_for(place).isas for place in Place}
    if foreign := set(isas).difference(*own.values()):
        raise MissError(f"cannot build for ISA {foreign.pop()} here; choose from {host_isas()}")
    return [
        (place, isa)
        for place in dict.fromkeys(places)
        for isa in [each for each in dict.fromkeys(isas) if each in own[place]] or own[place]
    ]


def select(
    ops: Sequence[str] = (),
    places: Sequence[Place] = (Place.cpu,),
    dtypes: Sequence[DType] = (),
    isas: Sequence[Isa] = (),
) -> list[Spec]:
    """An empty choice of ops or ISAs means all of them, and of dtypes, the usual ones."""
    targets = targets_of(places, isas)
    specs = [
        spec
        for op in dict.fromkeys(map(table.find, ops or table.builtins()))
        for dtype in definition_of(op).dtypes
        if dtype in (dtypes or definition_of(op).usual_dtypes)
        for place, isa in targets
        for spec in definition_of(op).specs(dtype, place, isa)
    ]
    if not specs:
        raise MissError("none of those ops has any of those dtypes; see `registry list`")
    staged = (each.key for each in specs if getattr(each.program, "template", "") == "stage")
    helpers = {own.symbol: own for key in staged for own in walker_for(key.place).helpers(key)}
    return [*specs, *helpers.values()]


def chosen(words: list[str], parse: Callable[[str], Any]) -> list[Any]:
    return [parse(part) for word in words for part in word.split(",") if part]


def _build(options: argparse.Namespace) -> tuple[int, int]:
    """Returns how many kernels there are, and how many had to be compiled."""
    places = chosen(options.places, Place) or default_places()
    choice = (
        chosen(options.ops, str),
        places,
        chosen(options.dtypes, DType),
        chosen(options.isas, Isa),
    )
    compilers = [
        toolchain_for(each).find_compiler(portable=True).identity for each in (HOST.place, *places)
    ]
    stamp = digest(fingerprint.of_package(), repr(choice), *compilers)
    folder = options.output.absolute()
    if manifest := aot.current_build(folder, stamp):
        return len(manifest.kernels), 0
    specs = select(*choice)
    describe.refresh()
    compileall.compile_dir(settings.PACKAGE, quiet=2)  # as pip does: it more than halves the import
    return len(specs), aot.build(specs, folder, options.jobs, stamp)


def _jobs(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("--jobs must be 1 or more")
    return int(text)


def add_options(parser: argparse.ArgumentParser, **lists: str) -> None:
    """`lists` gives each list's name, and its default in words."""
    for name, default in lists.items():
        text = f"separated by spaces or commas (default: {default})"
        parser.add_argument(f"--{name}", nargs="+", action="extend", default=[], help=text)
    parser.add_argument(
        "--cuda-archs",
        nargs="+",
        action="extend",
        metavar="ARCH",
        help="GPUs to compile for (default: REGISTRY_CUDA_ARCHS, else sm_80, sm_90 and yours)",
    )
    parser.add_argument("--jobs", "-j", type=_jobs, help="compilers at once (default: one a core)")


def apply_options(options: argparse.Namespace) -> None:
    if options.cuda_archs:
        os.environ["REGISTRY_CUDA_ARCHS"] = " ".join(options.cuda_archs)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="build.py", description=__doc__)
    places, isas = "cpu, and cuda if there is a GPU and NVRTC", host_isas()
    add_options(parser, ops="all", places=places, dtypes="the usual nine", isas=isas)
    parser.add_argument(
        "--output", type=Path, default=settings.GENERATED, help="the folder (default: generated/)"
    )
    apply_options(options := parser.parse_args(argv))
    started = time.perf_counter()
    try:
        count, compiled = _build(options)
    except (RegistryError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    seconds = time.perf_counter() - started
    print(f"{count} kernels in {options.output}: {compiled} compiled, {seconds:.1f} s")
    return 0
