"""The key that names one kernel."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NoReturn

from registry.core.dtypes import DType
from registry.core.errors import UnknownNameError


class _Choice(StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        what = "ISA" if cls is Isa else cls.__name__.lower()
        raise UnknownNameError(f"there is no {what} {value!r}; choose from {', '.join(cls)}")


class Place(_Choice):
    """Where a kernel runs."""

    cpu = "cpu"
    cuda = "cuda"


class Layout(_Choice):
    """How a tensor's elements are ordered in memory. `plain` is any strided array."""

    plain = "plain"
    nhwc = "nhwc"
    nChw8c = "nChw8c"
    nChw16c = "nChw16c"


class Precision(_Choice):
    """What a graph's products and convolutions may round their factors to."""

    exact = "exact"
    bfloat16 = "bfloat16"


class Isa(_Choice):
    """The instructions that a CPU kernel uses."""

    baseline = "baseline"
    avx2 = "avx2"
    avx512 = "avx512"
    neon = "neon"


VECTOR_BYTES = {Isa.baseline: 16, Isa.neon: 16, Isa.avx2: 32, Isa.avx512: 64}


@dataclass(frozen=True, slots=True)
class Key:
    """What a kernel computes, where, and on what. `isa` is None away from the CPU."""

    op: str
    place: Place
    dtype: DType
    layout: Layout
    isa: Isa | None

    def __str__(self) -> str:
        parts = ", ".join(filter(None, (self.place, self.dtype, self.layout, self.isa)))
        return f"{self.op}({parts})"
