"""The manifest: what a build holds, and what it was built from."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FORMAT = 1
FILE_NAME = "manifest.json"
#: The module names of the two extensions.
KERNELS_MODULE, RUNTIME_MODULE = "kr_kernels", "kr_runtime"
#: The library that holds NVIDIA's runtime, in a build with CUDA.
DEVICE_LIBRARY = "kr_device"


@dataclass(frozen=True)
class Manifest:
    generator: str  # fingerprint.of_generator()
    runtime: str  # fingerprint.of_runtime()
    stamp: str  # everything that the build depended on
    library_file: str
    runtime_file: str
    #: symbol -> its key's fields, its program's digest and its index in the library's table
    kernels: dict[str, dict[str, Any]]
    device_file: str = ""

    def write(self, folder: Path) -> None:
        partial = folder / f"{FILE_NAME}.partial"
        partial.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1))
        partial.replace(folder / FILE_NAME)

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        """None unless the folder holds a whole build in this format."""
        try:
            fields = json.loads((folder / FILE_NAME).read_bytes())
            manifest = cls(**fields) if fields.pop("format") == FORMAT else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        files = (
            (manifest.library_file, manifest.runtime_file, manifest.device_file) if manifest else ()
        )
        return manifest if all((folder / name).is_file() for name in files if name) else None
