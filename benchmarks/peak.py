"""The float32 multiply-add rate of this CPU, on the ISA that the registry uses."""

import ctypes
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import harness

from registry import Place
from registry.backends.cpu.features import usable_isas
from registry.backends.interface import toolchain_for
from registry.core.keys import VECTOR_BYTES


@cache
def _spin() -> Any:
    isa, compiler = usable_isas()[-1], toolchain_for(Place.cpu).find_compiler()
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "peak.so")
        flags = [
            *toolchain_for(Place.cpu).flags(compiler, isa),
            f"-DBYTES={VECTOR_BYTES[isa]}",
            "-shared",
        ]
        compiler.run(*flags, source, "-o", library, what=source.name)
        spin = ctypes.CDLL(library).spin
    return partial(spin, ctypes.c_long(50_000))


def gflops() -> float:
    """Of one core, just now. A shared machine's varies, so measure it beside the work."""
    return float(_spin()() / harness.timed(_spin()) / 1e9)
