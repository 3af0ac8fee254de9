"""What a place makes of an array formula's stages: kernels, and launches of them called walks.

Each place has a module `walks` with the functions of `Walker`.
"""

import importlib
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from registry.codegen.spec import Spec
from registry.codegen.stages import Buffer, Stage, StageKernel, SymbolicSchedule
from registry.codegen.sweeps import Sweep
from registry.core import forks
from registry.core.dtypes import NAMES, numpy_type
from registry.core.keys import Key, Place
from registry.core.tape import one_step
from registry.formula.recorder.numbers import Scalar
from registry.formula.recorder.operands import fitted


class LoadedKernel(NamedTuple):
    address: int
    symbol: str
    stages: tuple[Stage, ...]
    facts: Mapping[str, Any]


Kernels: TypeAlias = Mapping[Stage, LoadedKernel]


class Walk(NamedTuple):
    """A launch, but for the words that each call fills in."""

    words: list[int]
    #: Each word that holds an offset into a buffer. None stands for the walk's own memory.
    pointers: list[tuple[int, Buffer | None]]
    scalars: list[tuple[int, Scalar, str]]
    own_bytes: int
    #: That of its last stage.
    symbol: str
    #: The kernel to launch, or None for the place's helper.
    address: int | None = None


class Walker(Protocol):
    def kernels(self, made: SymbolicSchedule, key: Key) -> list[StageKernel]:
        """The kernels that hold a schedule's stages."""

    def helpers(self, key: Key) -> list[Spec]:
        """The kernel, if any, that runs the stages of every formula."""

    def walks(
        self, group: list[Sweep], private: Collection[Buffer], loaded: Kernels
    ) -> Iterator[Walk]:
        """The launches for a group. `private` has the temporaries that nothing outside it uses."""


@cache
@forks.postponed()
def walker_for(place: Place) -> Walker:
    found: Any = importlib.import_module(f"registry.backends.{place}.walks")
    return found  # type: ignore[no-any-return]


def append_scalars(sweep: Sweep, words: list[int], pending: list[tuple[int, Scalar, str]]) -> None:
    """Add a word for each of a sweep's scalars. Those that a call fills in also go in `pending`."""
    for port, given in zip(sweep.stage.program.scalars, sweep.box.scalars, strict=True):
        if isinstance(given, Scalar):
            pending.append((len(words), given, port.type))
        words.append(0 if isinstance(given, Scalar) else word_of(given, port.type))


@one_step
def word_of(number: Any, code: str) -> int:
    """The eight bytes of a kr_scalar that holds a number."""
    dtype = numpy_type(NAMES[code])
    return int.from_bytes(np.array(fitted(number, dtype), dtype).tobytes(), "little", signed=True)
