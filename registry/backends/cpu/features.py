"""The CPU's instruction sets, and the size of the thread pool."""

from numbers import Integral

from registry.backends.native import native
from registry.core import settings
from registry.core.errors import ArgumentError, SignatureError
from registry.core.keys import Isa

MAX_THREADS = 1024  # KR_MAX_THREADS
_WIDTH = {Isa.baseline: 0, Isa.neon: 0, Isa.avx2: 1, Isa.avx512: 2}


def hardware_isas() -> list[Isa]:
    """The ISAs that this CPU has, best last."""
    return [Isa(name) for name in native().isas()]


def usable_isas() -> list[Isa]:
    """The CPU's ISAs that REGISTRY_ISA allows, best last."""
    cap = settings.isa_cap()
    kept = (Isa.baseline, cap)
    return [isa for isa in hardware_isas() if not cap or isa in kept or _WIDTH[isa] < _WIDTH[cap]]


def multiplies_bfloat16() -> bool:
    """Whether kernels may use instructions that multiply bfloat16 and add in float32."""
    return Isa.avx512 in usable_isas() and native().has_bfloat16()


def set_num_threads(n: int) -> None:
    """Let CPU kernels use up to `n` threads, the caller's included. Results do not depend on it."""
    if not isinstance(n, Integral):
        raise SignatureError(f"the number of threads must be an int, not {n!r}")
    if not 1 <= n <= MAX_THREADS:
        raise ArgumentError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    native().set_threads(int(n))
