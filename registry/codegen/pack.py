"""The stored form of a kernel pack, which docs/shipping.md describes.

Every later release must read this format, and honour what its kernels were compiled against: the
digests of programs and recipes, and the structs of kr/abi.h. tests/test_packs.py pins all three.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from registry.codegen.expression import digest
from registry.codegen.spec import Spec
from registry.core.errors import BuildError

FORMAT = 1
FOLDER, INDEX = "__kernels__", "pack.json"


class Entry(NamedTuple):
    library: Path
    symbol: str


def identity(spec: Spec) -> str:
    """What a kernel computes and where. A changed formula or template has another."""
    key = spec.key
    return f"{key.place}/{key.dtype}/{key.isa or ''}/{spec.program.digest}"


def write(folder: Path, libraries: dict[Path, list[Spec]]) -> None:
    """The libraries are already in the folder. Any others there are removed."""
    index = {
        "format": FORMAT,
        "machine": os.uname().machine,
        "libraries": {
            path.name: {
                "digest": digest(path.read_bytes()),
                "kernels": {spec.symbol: identity(spec) for spec in specs},
            }
            for path, specs in libraries.items()
        },
    }
    partial = folder / f"{INDEX}.partial"
    partial.write_text(json.dumps(index, indent=1) + "\n")
    partial.replace(folder / INDEX)
    for path in set(folder.glob("*.so")) - set(libraries):
        path.unlink()


def read(folder: Path) -> dict[str, list[Entry]]:
    """The kernels by identity. A pack that cannot be used at all raises, with the reason."""
    entries: dict[str, list[Entry]] = {}
    try:
        index: Any = json.loads((folder / INDEX).read_bytes())
        if index["format"] != FORMAT:
            raise BuildError(f"has format {index['format']!r}, which needs a later kernel-registry")
        if index["machine"] != os.uname().machine:
            raise BuildError(f"was built for {index['machine']!r}")
        for name, library in index["libraries"].items():
            path = folder / Path(name).name
            if digest(path.read_bytes()) != library["digest"]:
                raise BuildError(f"has a damaged library, {path.name}")
            for symbol, own in library["kernels"].items():
                if not (symbol.isascii() and symbol.isidentifier()):
                    raise ValueError(f"{symbol!r} is no symbol")
                entries.setdefault(own, []).append(Entry(path, symbol))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BuildError(f"is damaged ({type(error).__name__}: {error})") from error
    return entries
