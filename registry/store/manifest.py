"""The manifest: what a build holds, and what it was built from."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FORMAT = 2
FILE_NAME = "manifest.json"
#: The module names of the two extensions.
KERNELS_MODULE, RUNTIME_MODULE = "kr_kernels", "kr_runtime"


@dataclass(frozen=True)
class Manifest:
    generator: str  # fingerprint.of_generator()
    runtime: str  # fingerprint.of_runtime()
    stamp: str  # everything that the build depended on
    library_file: str
    #: place -> the library that its backend calls
    runtime_files: dict[str, str]
    #: symbol -> its key's fields, its program's digest and its index in the library's table
    kernels: dict[str, dict[str, Any]]

    def write(self, folder: Path) -> None:
        partial = folder / f"{FILE_NAME}.partial"
        partial.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1))
        partial.replace(folder / FILE_NAME)

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        """The folder's manifest, or None unless it holds a whole build in this format."""
        try:
            fields = json.loads((folder / FILE_NAME).read_bytes())
            if fields.pop("format") != FORMAT:
                return None
            manifest = cls(**fields)
            files = manifest.library_file, *manifest.runtime_files.values()
            return manifest if all((folder / name).is_file() for name in files) else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
