"""`registry check` and `registry build`, which work on the ops that a user's module declares."""

import argparse
import importlib
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from registry._commands import build, coverage
from registry.backends import aot
from registry.codegen.spec import Spec
from registry.core.dtypes import INEXACT, DType
from registry.core.errors import ArgumentError, CheckError, MissError
from registry.core.keys import Isa, Place
from registry.dispatch import table
from registry.dispatch.lookup import served_dtypes, spec_for
from registry.dispatch.op import Op, definition_of, dispatcher_of, gradient_of, has_gradient
from registry.formula.expression import digest
from registry.store import cache, pack_format


def imported(word: str) -> ModuleType:
    """A module's name, which may be in the current folder, or the path of its file or folder."""
    path, folder = Path(word), Path.cwd()
    if path.exists() and (path.suffix == ".py" or os.sep in word):
        path = path.resolve()
        parts = [] if path.name == "__init__.py" else [path.stem if path.is_file() else path.name]
        folder = path.parent
        while (folder / "__init__.py").exists():
            parts, folder = [folder.name, *parts], folder.parent
        word = ".".join(parts)
    elif not all(part.isidentifier() for part in word.split(".")) or path.suffix == ".py":
        raise ArgumentError(f"{word!r} is neither a module's name nor the path of one")
    sys.path.insert(0, str(folder))
    return importlib.import_module(word)


def declared_in(module: ModuleType) -> list[Op]:
    """The ops of it, and of those of its submodules that it imports."""

    def inside(name: str) -> bool:
        return f"{name}.".startswith(f"{module.__name__}.")

    spaces = [vars(each) for name, each in list(sys.modules.items()) if each and inside(name)]
    held = [each for space in spaces for each in space.values() if isinstance(each, Op)]
    ops = [
        op
        for op in dict.fromkeys([*table.all_ops(), *held])
        if inside(table.home_of(op)) and (definition_of(op).builtin or hasattr(op, "__wrapped__"))
    ]
    if not ops:
        raise MissError(f"importing {module.__name__} declares no op")
    return ops


def _check(options: argparse.Namespace) -> None:
    from registry.checking.check import check

    ops = declared_in(imported(options.target))
    chosen = [table.find(name) for name in options.op] or ops
    failed = []
    for op in chosen:
        try:
            keys = check(op, case=options.case)
        except CheckError as error:
            failed.append(op.name)
            print(error, flush=True)
            continue
        targets = ", ".join(dict.fromkeys(key.isa or key.place for key in keys))
        print(f"{op.name}: {len(keys)} keys pass, on {targets}", flush=True)
    if failed:
        raise CheckError(f"{len(failed)} of {len(chosen)} ops failed: {', '.join(failed)}")


def _specs(op: Op, targets: list[tuple[Place, Isa | None]], wanted: list[DType]) -> list[Spec]:
    definition = dispatcher_of(op).current()
    if not served_dtypes(definition):
        spec_for(definition, Place.cpu, definition.dtypes[0], Isa.baseline)  # raises the reason
    return [
        spec
        for dtype in served_dtypes(definition, wanted)
        for place, isa in targets
        if place in definition.places
        for spec in definition.specs(dtype, place, isa)
    ]


def _build(options: argparse.Namespace) -> None:
    started, module = time.perf_counter(), imported(options.target)
    ops = declared_in(module)
    if not module.__file__ or any(definition_of(op).builtin for op in ops):
        raise ArgumentError(f"{module.__name__} must be a module or package of your own")
    build.apply_options(options)
    places = build.chosen(options.places, Place) or [Place.cpu]
    targets = build.targets_of(places, build.chosen(options.isas, Isa))
    if not options.no_grad:
        ops += [
            gradient_of(op)
            for op in filter(has_gradient, ops)
            if set(served_dtypes(dispatcher_of(op).current())) & set(INEXACT)
        ]
    dtypes = build.chosen(options.dtypes, DType)
    specs = [spec for op in ops for spec in _specs(op, targets, dtypes)]
    schedules = coverage.packed(ops, dtypes, targets, specs)
    if not specs:
        raise MissError(f"no op of {module.__name__} has any of those places and dtypes")
    folder = Path(module.__file__).absolute().parent / pack_format.FOLDER / module.__name__
    folder.mkdir(parents=True, exist_ok=True)
    with cache.entry("kr_pack", digest(str(folder))) as work:
        compiled = aot.build_pack(specs, schedules, folder, work, options.jobs)
    count, seconds = len({spec.symbol for spec in specs}), time.perf_counter() - started
    print(f"{count} kernels in {folder}: {compiled} compiled, {seconds:.1f} s")


def add_to(commands: Any) -> None:
    checking = commands.add_parser("check", help="compare a module's ops with their references")
    building = commands.add_parser("build", help="compile a module's ops into a pack beside it")
    for command, function in (checking, _check), (building, _build):
        command.set_defaults(run=function)
        command.add_argument("target", metavar="MODULE", help="its name, file or folder")
    checking.add_argument("--op", action="append", default=[], help="only this op")
    checking.add_argument("--case", help="only this case, as a failure prints it")
    build.add_options(
        building,
        places="cpu",
        dtypes="an op's own list, or else the usual nine",
        isas=build.host_isas(),
    )
    building.add_argument("--no-grad", action="store_true", help="leave transforms' gradients out")
