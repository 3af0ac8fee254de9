"""The manifest: what a build holds, and what it was built from."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FORMAT = 3
FILE_NAME = "manifest.json"
#: The module names of the two extensions.
KERNELS_MODULE, RUNTIME_MODULE = "kr_kernels", "kr_runtime"


@dataclass(frozen=True)
class Manifest:
    generator: str  # fingerprint.of_generator()
    runtime: str  # fingerprint.of_runtime()
    stamp: str  # everything that the build depended on
    #: The extension that holds the host's kernels.
    library_file: str
    runtime_file: str
    #: For each other place that was built, the file that holds its kernels.
    device_files: dict[str, str]
    #: symbol -> its key's fields, its program's digest and on the host its index in the table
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
            files = manifest.library_file, manifest.runtime_file, *manifest.device_files.values()
            return manifest if all((folder / name).is_file() for name in files) else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
