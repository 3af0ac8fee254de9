"""Runs an op's AVX-512 sources on the portable primitives: 64-byte tiles on any CPU."""

import ctypes
import tempfile
from functools import cache
from pathlib import Path

from registry import Isa, Place
from registry.codegen import toolchain
from registry.codegen.render import render


@cache
def _load(spec):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, spec.file_name), Path(folder, "kernel.so")
        source.write_text(render(spec))
        toolchain.compile_kernel(toolchain.find_compiler(Place.cpu), Isa.baseline, source, library)
        return ctypes.cast(ctypes.CDLL(library)[spec.symbol], ctypes.c_void_p).value


def wide_vectors(op):
    engine = op._make_engine(Place.cpu, Isa.avx512)
    engine._address = _load
    return lambda *args, **kwargs: engine.call(args, kwargs)
