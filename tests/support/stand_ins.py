"""Runs an op's AVX-512 sources on the portable primitives: 64-byte tiles on any CPU."""

import ctypes
from functools import cache

from registry import Isa, Place
from registry.backends.interface import toolchain_for
from registry.codegen.fingerprint import INCLUDE
from registry.dispatch.op import dispatcher_of
from registry.formula.expression import digest
from registry.store.cache import fetch


@cache
def _load(spec):
    """It is compiled into the run's cache, which xdist's workers share."""
    toolchain = toolchain_for(Place.cpu)
    text = toolchain.render(spec)

    def build(compiler, library):
        # Optimizing vectors that are four registers wide takes most of a minute for a convolution.
        flags = [*toolchain.flags(compiler, Isa.baseline), "-O0" if "conv/" in text else "-O1"]
        source = toolchain.write(spec, library.parent)
        compiler.run(
            *flags, "-I", INCLUDE, source, "-shared", "-lm", "-o", library, what=spec.symbol
        )

    library = fetch("kr_wide", digest(text), toolchain.find_compiler, build)
    return ctypes.cast(ctypes.CDLL(library)[spec.symbol], ctypes.c_void_p).value


def wide_vectors(op, isa=Isa.avx512):
    engine = dispatcher_of(op).make_runner(Place.cpu, isa)
    engine.address = _load
    return lambda *args, **kwargs: engine.call(args, kwargs)
