"""Runs the build-time step for `pip install`, and puts its products inside the wheel."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        sys.path.insert(0, self.root)
        from registry._commands.wheel_tag import tag_wheel  # which refuses an unsupported Python

        subprocess.run([sys.executable, "build.py"], cwd=root, check=True)
        if version == "editable":
            return
        products = [
            root / "templates",
            root / "generated/manifest.json",
            *root.glob("generated/*.so"),
            *root.glob("generated/*.zip"),
        ]
        for path in products:
            build_data["force_include"][str(path)] = f"registry/{path.relative_to(root)}"
        tag_wheel(self, version, build_data, "cp311-abi3")
