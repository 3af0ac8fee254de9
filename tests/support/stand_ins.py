"""Runs an op's AVX-512 sources on the portable primitives: 64-byte tiles on any CPU."""

import ctypes
import tempfile
from functools import cache
from pathlib import Path

from registry import Isa, Place
from registry.codegen import toolchain
from registry.codegen.fingerprint import INCLUDE
from registry.codegen.render import render
from registry.dispatch.op import dispatcher_of


@cache
def _load(spec):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, spec.file_name), Path(folder, "kernel.so")
        source.write_text(text := render(spec))
        compiler = toolchain.find_compiler(Place.cpu)
        # Optimizing vectors that are four registers wide takes most of a minute for a convolution.
        flags = [
            *toolchain.kernel_flags(compiler, Isa.baseline),
            "-O0" if "conv/" in text else "-O1",
        ]
        compiler.run(
            *flags, "-I", INCLUDE, source, "-shared", "-lm", "-o", library, what=spec.symbol
        )
        return ctypes.cast(ctypes.CDLL(library)[spec.symbol], ctypes.c_void_p).value


def wide_vectors(op, isa=Isa.avx512):
    engine = dispatcher_of(op).make_runner(Place.cpu, isa)
    engine.address = _load
    return lambda *args, **kwargs: engine.call(args, kwargs)
