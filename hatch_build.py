"""Runs the build-time step for `pip install`, and puts its products inside the wheel."""

import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        subprocess.run([sys.executable, "build.py"], cwd=root, check=True)
        if version == "editable":
            return
        products = [
            root / "templates",
            root / "generated/manifest.json",
            *root.glob("generated/*.so"),
        ]
        for path in products:
            build_data["force_include"][str(path)] = f"registry/{path.relative_to(root)}"
        platform = sysconfig.get_platform().replace("-", "_")
        build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
