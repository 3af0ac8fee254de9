"""Gives a wheel that Hatchling is building the tag that is true of all its binaries."""

import copy
import json
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from packaging.tags import platform_tags, sys_tags

from registry.core.errors import BuildError


def tag_wheel(hook: Any, version: str, build_data: dict[str, Any], pythons: str) -> None:
    """`pythons` is the start of the tag, as in "py3-none", unless other binaries need a narrower.

    A hook must choose the tag before the wheel exists, so it is read from a trial wheel.
    """
    running = "{0.interpreter}-{0.abi}".format(next(iter(sys_tags())))
    if "tag" in build_data:  # from an earlier hook, as is the request to infer one
        pythons = build_data["tag"].rpartition("-")[0]
    elif build_data["infer_tag"]:
        pythons = running
    platform = sysconfig.get_platform().replace("-", "_")
    build_data.update(pure_python=False, tag=f"{pythons}-{platform}")
    if version == "editable":
        return
    with tempfile.TemporaryDirectory() as folder:
        trial = _build_trial(hook.build_config, build_data, folder)
        with zipfile.ZipFile(trial) as archive:
            suffix = sysconfig.get_config_var("EXT_SUFFIX")
            if any(name.endswith(suffix) for name in archive.namelist()):
                pythons = running
        try:
            _require_last(hook)
            platform = _audited_platform(trial)
        except BuildError as error:
            hook.app.display_warning(
                f"The wheel is tagged {platform}, which no index takes: {error}"
            )
    build_data["tag"] = f"{pythons}-{platform}"


def _build_trial(config: Any, build_data: dict[str, Any], folder: str) -> Path:
    build = config.builder.get_version_api()["standard"]
    with config.set_build_data(own := copy.deepcopy(build_data)):
        return Path(build(folder, **own))


def _require_last(hook: Any) -> None:
    *_, last = hook.build_config.hook_config
    if last != hook.PLUGIN_NAME:
        raise BuildError(f"the {last} hook may add binaries; list {hook.PLUGIN_NAME} after it")


def _audited_platform(wheel: Path) -> str:
    """The widest manylinux or musllinux tag that the wheel can have as it is."""
    command = [sys.executable, "-P", "-m", "auditwheel", "show", "--json", str(wheel)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(f"auditwheel failed on it:\n{(done.stdout + done.stderr)[-2000:]}")
    report = json.loads(done.stdout)
    tag: str = report["overall_tag"]
    if tag.startswith("linux"):
        needs = ", ".join(report["external_libs"]) or "more than any policy allows"
        raise BuildError(f"it needs {needs}; see `auditwheel show` and `auditwheel repair`")
    if tag not in platform_tags():  # auditwheel has no policy for some versions of glibc
        raise BuildError(f"this machine could not install it as {tag}; run `auditwheel repair`")
    return tag
