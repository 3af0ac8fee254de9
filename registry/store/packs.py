"""Finds kernels in the packs that lie beside the modules where ops were declared."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from registry.codegen.spec import Spec
from registry.core import settings
from registry.core.dtypes import NAMES
from registry.core.errors import BuildError, RegistryError
from registry.core.keys import Key
from registry.formula import revisions
from registry.formula.expression import Port
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.recorder.trace import Adapter, Trace
from registry.store import pack_format

if TYPE_CHECKING:
    from registry.store.schedule_format import Decoder

#: For each op's name, the folders that may hold its packs. Later declarations come first.
_folders: dict[str, list[Path]] = {}
_warned_of: set[Path] = set()


def watch(op: str, module: str) -> None:
    """Note where an op's packs may be: beside its module, or any package above that."""
    parts = module.split(".")
    modules = [sys.modules.get(".".join(parts[:end])) for end in range(len(parts), 0, -1)]
    files = filter(None, (getattr(each, "__file__", None) for each in modules))
    found = [Path(file).absolute().parent / pack_format.FOLDER for file in files]
    for name in (op, f"{op}.grad"):
        _folders[name] = list(dict.fromkeys([*found, *_folders.get(name, ())]))


@cache
def _opened(folder: Path, stamp: int) -> pack_format.Pack | str:
    """The pack, or what is wrong with it."""
    try:
        return pack_format.read(folder)
    except BuildError as error:
        settings.log(f"the pack {folder} {error}")
        return str(error)


def _packs(op: str) -> dict[Path, pack_format.Pack | str]:
    indexes = [
        path
        for each in _folders.get(op, ())
        for path in sorted(each.glob(f"*/{pack_format.INDEX}"))
    ]
    return {path.parent: _opened(path.parent, path.stat().st_mtime_ns) for path in indexes}


class Match(NamedTuple):
    """A stored kernel that was built from what the user has written."""

    entry: pack_format.Entry
    #: None if it is the program that we would compile today.
    adapt: Adapter | None
    #: The rules behind it that have been corrected since.
    corrected: list[str]


def find(spec: Spec) -> Match | None:
    """The best stored kernel. Another symbol will do, since a script's op is `__main__.f`."""
    found = [
        Match(entry, adapt, corrected)
        for each in _packs(spec.key.op).values()
        if isinstance(each, pack_format.Pack)
        for program, adapt, corrected in _programs(spec, each)
        for entry in each.kernels.get(pack_format.identity(spec.key, program), ())
        # A template's tags also tell a bool output from a uint8 one. Format 1 had no such tags.
        if spec.trace or each.format == 1 or entry.symbol.endswith("_".join(spec.tags))
    ]
    return min(
        found, key=lambda each: (each.corrected, each.entry.symbol != spec.symbol), default=None
    )


def _programs(
    spec: Spec, held: pack_format.Pack
) -> Iterator[tuple[str, Adapter | None, list[str]]]:
    """The digest that the pack would have for this kernel, with the other fields of a Match."""
    trace, today = spec.trace, spec.program.digest
    if trace is None or pack_format.identity(spec.key, today) in held.kernels:
        # It is today's program, so only the C behind that can have been corrected.
        rules = {node.op for node in trace.program.nodes} if trace else spec.rules
        stored = [each.rules for each in held.programs.values() if each.program == today]
        yield today, None, revisions.corrected_since(next(iter(stored), {}), rules)
    elif held.format == 1:
        with suppress(RegistryError):  # it could not be traced then
            corrected = revisions.corrected_since({}, trace.rules)
            yield trace.as_released().program.digest, lambda each: each.as_released(), corrected
    elif (own := held.programs.get(trace.origin)) and _can_feed(trace, own):
        corrected = revisions.corrected_since(own.rules, trace.rules)
        yield own.program, partial(_as_stored, own), corrected


def _can_feed(trace: Trace, stored: pack_format.Stored) -> bool:
    """Whether a call still has all that a stored kernel takes, and expects what it gives."""
    return (
        stored.outputs == [port.type for port in trace.program.outputs]
        and all(source in trace.sources and code in NAMES for source, code in stored.inputs)
        and all(origin in trace.numbers and code in NAMES for origin, code in stored.scalars)
    )


def _as_stored(stored: pack_format.Stored, trace: Trace) -> Trace:
    """The trace, with the arguments of a stored kernel."""
    inputs, scalars = (
        tuple(Port("", code, code) for _, code in ports)
        for ports in (stored.inputs, stored.scalars)
    )
    return replace(
        trace,
        program=replace(trace.program, inputs=inputs, scalars=scalars),
        sources=tuple(source for source, _ in stored.inputs),
        scalars=tuple(trace.numbers[origin] for origin, _ in stored.scalars),
    )


class ScheduleMatch(NamedTuple):
    """A stored schedule of the array formula that the user has written, for some of its calls."""

    decoder: "Decoder"
    folder: Path


def schedules(key: Key, trace: ArrayTrace) -> list[ScheduleMatch]:
    """Those whose kernels a pack has for this key, starting with any that need no correction."""
    from registry.store.schedule_format import Decoder

    found = []
    for folder, held in _packs(key.op).items():
        if isinstance(held, pack_format.Pack) and held.schedules:
            with suppress(KeyError):
                name = pack_format.schedules_name(key, trace.origin)
                for fields in json.loads(held.schedules.read(name)):
                    needed = (pack_format.identity(key, each[0]) for each in fields["kernels"])
                    if all(each in held.kernels for each in needed):
                        with suppress(LookupError):
                            found.append(ScheduleMatch(Decoder(fields, trace), folder))
    return sorted(found, key=lambda each: each.decoder.corrected)


def generalities(op: str) -> set[int]:
    packs = (each for each in _packs(op).values() if isinstance(each, pack_format.Pack))
    return {own for each in packs for own in each.generalities}


def warn_once(op: str, folder: Path, corrected: list[str]) -> None:
    """Say that a pack holds a kernel which we would now compile differently."""
    if folder not in _warned_of:
        warnings.warn(
            f"The pack {folder} was built before a correction to {', '.join(corrected)}, so "
            f"{op} may give a wrong result. It is used because nothing can be compiled here. "
            "Rebuild it with `registry build`.",
            stacklevel=1,
        )
        _warned_of.add(folder)


def why_not(spec: Spec) -> str:
    """Why each pack does not serve a kernel, for the message when it cannot be compiled."""
    lacks = (
        "lacks this kernel: it is stale, or these dtypes or options are not among the op's "
        "variants; run `registry build` again"
    )
    return "".join(
        f". The pack {folder} {each if isinstance(each, str) else lacks}"
        for folder, each in _packs(spec.key.op).items()
    )
