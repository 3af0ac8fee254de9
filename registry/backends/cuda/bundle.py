"""The file that holds compiled CUDA kernels: a zip archive, with a folder for each symbol.

A folder has a cubin for each architecture, as sm_90.cubin; PTX for later GPUs, as compute_80.ptx;
and launch.json. Kernel packs hold these, so every later release must read them.
"""

import io
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from registry.backends.cuda.runtime import Gpu
from registry.backends.native import native
from registry.core.errors import LaunchError

SUFFIX, _LAUNCH = ".zip", "launch.json"


class Launch(NamedTuple):
    """How native/kernel.c launches a kernel."""

    #: The names of its `__global__` functions, in the order of the source.
    functions: list[str]
    #: "planned" for a Grid, or one of native/schedules.c.
    schedule: str = "planned"
    #: For a kernel that takes a transform's arguments: the bytes of each operand's element, how
    #: many scalars follow, the elements of one access, and the accesses in flight.
    sizes: list[int] = []  # noqa: RUF012
    scalars: int = 0
    pack: int = 1
    in_flight: int = 1


def _write(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members:  # a ZipInfo has a fixed date, so builds repeat exactly
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def write(path: Path, symbol: str, launch: Launch, images: Mapping[str, bytes]) -> None:
    """Write a bundle of one kernel."""
    members = {_LAUNCH: json.dumps(launch._asdict()).encode(), **images}
    _write(path, ((f"{symbol}/{name}", content) for name, content in members.items()))


def merge(parts: Iterable[Path], path: Path) -> None:
    archives = (zipfile.ZipFile(io.BytesIO(part.read_bytes())) for part in parts)
    _write(path, ((name, each.read(name)) for each in archives for name in each.namelist()))


@cache
def _opened(path: Path) -> zipfile.ZipFile:
    """It is read whole, since a new build may delete it and a forked child would share its file."""
    return zipfile.ZipFile(io.BytesIO(path.read_bytes()))


def open_kernel(path: Path, symbol: str) -> int:
    """The address of a kernel, whose code goes to each GPU at its first launch there."""
    archive = _opened(path)
    launch = Launch(**json.loads(archive.read(f"{symbol}/{_LAUNCH}")))
    load = partial(_load, archive, symbol, launch.functions)
    address: int = native().cuda_kernel(load, launch.schedule, bytes(launch.sizes), *launch[3:])
    return address


def _image_for(capability: int, names: Iterable[str], symbol: str) -> str:
    """The newest cubin that a GPU runs, else the newest PTX that its driver can compile."""
    pattern = re.compile(rf"{symbol}/(?:sm|compute)_([0-9]+)\.(cubin|ptx)")
    found = [
        (each[2] == "cubin", int(each[1]), each[0]) for each in map(pattern.match, names) if each
    ]
    usable = [
        (is_cubin, arch, name)
        for is_cubin, arch, name in found
        if arch <= capability and (not is_cubin or arch // 10 == capability // 10)
    ]
    if not usable:
        built = ", ".join(f"sm_{arch}" for arch in sorted({arch for _, arch, _ in found}))
        raise LaunchError(
            f"{symbol} was compiled for {built}, and this GPU is sm_{capability}; add it to "
            "REGISTRY_CUDA_ARCHS and build again"
        )
    return max(usable)[2]


def _load(
    archive: zipfile.ZipFile, symbol: str, functions: list[str], gpu: Gpu
) -> list[tuple[int, int]]:
    """Each function's handle on a GPU, and the bytes of its job if the driver can say."""
    image = archive.read(_image_for(gpu.capability, archive.namelist(), symbol))
    status, module = native().cuda_call(gpu.context, "cuModuleLoadData", ..., image)
    gpu.check(status, f"loading {symbol} on an sm_{gpu.capability}")
    loaded = []
    for name in functions:
        [handle] = gpu.call("cuModuleGetFunction", ..., module, name.encode())
        status, _, size = native().cuda_call(gpu.context, "cuFuncGetParamInfo", handle, 0, ..., ...)
        loaded.append((handle, 0 if status else size))  # drivers before CUDA 12.4 lack it
    return loaded
