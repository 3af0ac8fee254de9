"""The stored form of a kernel pack, which docs/shipping.md describes.

Every later release must read these formats, and honour what their kernels were compiled against:
the digests of programs, origins and recipes, and the structs of kr/abi.h. The tests pin them all.
"""

import io
import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from registry.codegen.spec import Spec
from registry.core.errors import BuildError
from registry.core.keys import Key
from registry.formula import revisions
from registry.formula.expression import digest

FORMAT = 2
FOLDER, INDEX = "__kernels__", "pack.json"


class Entry(NamedTuple):
    """Where a kernel's code is."""

    library: Path
    symbol: str


class Stored(NamedTuple):
    """What a user's formula or template became when the pack was built. It serves every place."""

    program: str  # its digest
    rules: dict[str, int]
    #: The parameter or captured array behind each input, with the code of its type.
    inputs: list[tuple[int, str]]
    #: The origin of each scalar, with the code of its type.
    scalars: list[tuple[str, str]]
    outputs: list[str]


class Pack(NamedTuple):
    format: int
    #: By `identity`.
    kernels: dict[str, list[Entry]]
    #: By origin. Format 1 has none.
    programs: dict[str, Stored]
    #: It has a member for each `schedules_name`, which lists schedules. See schedule_format.py.
    schedules: zipfile.ZipFile | None
    #: Those of the traces that the schedules were made from.
    generalities: list[int]


def schedules_name(key: Key, origin: str) -> str:
    return f"{key.place}/{key.dtype}/{origin}.json"


def identity(key: Key, program: str) -> str:
    """Where a kernel runs, and the digest of its program."""
    return f"{key.place}/{key.dtype}/{key.isa or ''}/{program}"


def _stored(spec: Spec) -> Stored:
    rules = revisions.current(spec.rules)
    if (trace := spec.trace) is None:
        return Stored(spec.program.digest, rules, [], [], [])
    program = trace.program
    return Stored(
        program.digest,
        rules,
        [(k, port.type) for k, port in zip(trace.sources, program.inputs, strict=True)],
        [(s.origin, port.type) for s, port in zip(trace.scalars, program.scalars, strict=True)],
        [port.type for port in program.outputs],
    )


class Schedules(NamedTuple):
    """Encoded schedules by `schedules_name`, and the generality of each trace behind them."""

    encoded: Mapping[str, list[Any]]
    generalities: Iterable[int]


def _archived(encoded: Mapping[str, list[Any]]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, schedules in encoded.items():  # a ZipInfo has a fixed date, so builds repeat
            texts = dict.fromkeys(json.dumps(each, separators=(",", ":")) for each in schedules)
            archive.writestr(zipfile.ZipInfo(name), f"[{','.join(texts)}]", zipfile.ZIP_DEFLATED)
    return file.getvalue()


def write(
    folder: Path, libraries: dict[Path, list[Spec]], served: Iterable[Spec], schedules: Schedules
) -> None:
    """Write the index of libraries that are already in the folder, and remove any others.

    `served` may have several Specs for one kernel, as for an int and a float in one scalar.
    """
    from registry.codegen.symbols import code_digest

    index: dict[str, Any] = {
        "format": FORMAT,
        "machine": os.uname().machine,
        "libraries": {
            path.name: {
                "digest": digest(path.read_bytes()),
                "code": code_digest(path),
                "kernels": {spec.symbol: identity(spec.key, spec.program.digest) for spec in specs},
            }
            for path, specs in libraries.items()
        },
        "programs": {spec.origin: _stored(spec)._asdict() for spec in served},
    }
    kept = set(libraries)
    if schedules.encoded:
        archive = _archived(schedules.encoded)
        kept.add(path := folder / f"schedules-{digest(archive)}.zip")
        path.write_bytes(archive)
        index["schedules"] = {"file": path.name, "generalities": sorted({*schedules.generalities})}
    partial = folder / f"{INDEX}.partial"
    partial.write_text(json.dumps(index) + "\n")
    partial.replace(folder / INDEX)
    for path in {*folder.glob("*.so"), *folder.glob("*.zip")} - kept:
        path.unlink()


def _is_whole(path: Path, library: dict[str, Any]) -> bool:
    """Whether the code is as stored. `strip` and `auditwheel repair` change only the rest."""
    if digest(path.read_bytes()) == library["digest"]:
        return True
    from registry.codegen.symbols import code_digest

    return bool(library.get("code")) and code_digest(path) == library["code"]


def _parsed(fields: dict[str, Any]) -> Stored:
    return Stored(
        str(fields["program"]),
        {name: int(revision) for name, revision in fields["rules"].items()},
        [(int(source), str(code)) for source, code in fields["inputs"]],
        [(str(origin), str(code)) for origin, code in fields["scalars"]],
        list(fields["outputs"]),
    )


def read(folder: Path) -> Pack:
    """Read a pack's index. One that cannot be used at all raises, with the reason."""
    kernels: dict[str, list[Entry]] = {}
    try:
        index: Any = json.loads((folder / INDEX).read_bytes())
        if index["format"] not in (1, 2):
            raise BuildError(f"has format {index['format']!r}, which needs a later kernel-registry")
        if index["machine"] != os.uname().machine:
            raise BuildError(f"was built for {index['machine']!r}")
        for name, library in index["libraries"].items():
            path = folder / Path(name).name
            if not _is_whole(path, library):
                raise BuildError(f"has a damaged library, {path.name}")
            for symbol, own in library["kernels"].items():
                if not (symbol.isascii() and symbol.isidentifier()):
                    raise ValueError(f"{symbol!r} is no symbol")
                kernels.setdefault(own, []).append(Entry(path, symbol))
        programs = index["programs"] if index["format"] > 1 else {}
        stored = {origin: _parsed(each) for origin, each in programs.items()}
        if not (own := index.get("schedules")):
            return Pack(index["format"], kernels, stored, None, [])
        archive = (folder / Path(own["file"]).name).read_bytes()
        if own["file"] != f"schedules-{digest(archive)}.zip":
            raise BuildError(f"has damaged schedules, {own['file']}")
        schedules = zipfile.ZipFile(io.BytesIO(archive))
        return Pack(index["format"], kernels, stored, schedules, [*map(int, own["generalities"])])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BuildError(f"is damaged ({type(error).__name__}: {error})") from error
