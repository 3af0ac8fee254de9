"""A user's template and those that it includes, read once so that an op never changes."""

import re
from pathlib import Path
from typing import NamedTuple

from registry.core.errors import ArgumentError, MissingFileError

_NAMED = re.compile(r"""\{%[-+]?\s*(?:include|import|from|extends)\s+(["'])(.+?)\1""")


class TemplateFile(NamedTuple):
    name: str  # as a template includes it
    path: str  # for messages only
    text: str


def read(path: Path) -> tuple[TemplateFile, ...]:
    """Read a template, and then those that it names, relative to its folder."""
    if not path.is_file():
        raise MissingFileError(f"there is no template {str(path)!r}")
    found: dict[str, TemplateFile] = {}
    pending = [path.name]
    while pending:
        name = pending.pop()
        if name in found or not (own := path.parent / name).is_file():
            continue
        try:
            found[name] = TemplateFile(name, str(own), own.read_text("utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise ArgumentError(f"{str(own)!r} cannot be read as UTF-8 text: {error}") from error
        pending += [name for _, name in _NAMED.findall(found[name].text)]
    return tuple(found.values())
