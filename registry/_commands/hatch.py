"""The Hatchling plugin that runs `registry build` when a user's wheel is built."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl

from registry._commands.wheel_tag import tag_wheel
from registry.store.pack_format import FOLDER

_LISTS = ("places", "dtypes", "isas", "cuda-archs")


class PackBuild(BuildHookInterface):  # type: ignore[type-arg]
    PLUGIN_NAME = "kernel-registry"

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel":
            return
        modules, root = self.config.get("modules"), Path(self.root)
        if not modules or not isinstance(modules, list):
            raise ValueError('the kernel-registry hook needs a list, as in modules = ["mypackage"]')
        flags = ["--no-grad"] * (not self.config.get("grad", True))
        for name in _LISTS:
            values = self.config.get(name, [])
            flags += [
                f"--{name}={each}" for each in ([values] if isinstance(values, str) else values)
            ]
        sources = [str(root / each) for each in (*self.build_config.sources, "")]
        path = os.pathsep.join([*sources, *filter(None, [os.environ.get("PYTHONPATH")])])
        for module in modules:
            command = [sys.executable, "-P", "-m", "registry", "build", module, *flags]
            subprocess.run(command, cwd=root, env={**os.environ, "PYTHONPATH": path}, check=True)
            for source in sources:  # a lone module's pack is in no package, so it is named here
                if (lone := Path(source, FOLDER, module)).is_dir():
                    build_data["force_include"][str(lone)] = f"{FOLDER}/{module}"
        build_data["artifacts"].append(f"**/{FOLDER}/")  # even if git ignores it
        tag_wheel(self, version, build_data, "py3-none")


@hookimpl
def hatch_register_build_hook() -> type[PackBuild]:
    return PackBuild
