"""Runs generated code that this machine has no hardware for, on host arrays."""

import ctypes
import subprocess
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from registry import Isa, Place
from registry.codegen import fingerprint, toolchain
from registry.codegen.render import render

EMULATOR = Path(__file__).with_name("emulated_cuda")


def _emulate_cuda(spec, source, library):
    defines = [f'-DSOURCE="{source}"', f"-DSYMBOL={spec.symbol}"]
    flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", *defines]
    # A misaligned vector access faults on a GPU, so it must here.
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    paths = ["-I", EMULATOR, "-I", fingerprint.INCLUDE, EMULATOR / "entry.cpp", "-o", library]
    subprocess.run(["c++", *flags, *paths], check=True)
    return "emulated"


def _split_wide_vectors(spec, source, library):
    toolchain.compile_kernel(toolchain.find_compiler(Place.cpu), Isa.baseline, source, library)
    return spec.symbol


@cache
def _load(spec, compile_):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, spec.file_name), Path(folder, "kernel.so")
        source.write_text(render(spec))
        symbol = compile_(spec, source, library)
        return ctypes.cast(ctypes.CDLL(library)[symbol], ctypes.c_void_p).value


def _running(op, compile_, **target):
    engine = op._make_engine(Place.cpu, Isa.baseline)
    engine._address = lambda spec: _load(replace(spec, key=replace(spec.key, **target)), compile_)
    return lambda *args, **kwargs: engine.call(args, kwargs)


#: The op, with its .cu files compiled for the host. This is not a GPU run.
emulated_cuda = partial(_running, compile_=_emulate_cuda, place=Place.cuda, isa=None)
#: The op, with its AVX-512 sources on the portable primitives: 64-byte tiles on any CPU.
wide_vectors = partial(_running, compile_=_split_wide_vectors, place=Place.cpu, isa=Isa.avx512)
