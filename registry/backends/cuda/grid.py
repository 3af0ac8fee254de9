"""How a template op's planner describes the launches of a CUDA kernel.

Every function of the kernel takes the same `job`: the op's argument struct, and then the words that
the planner adds. It may also take a pointer to the stream's scratch memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from registry.backends.native import native
from registry.core.tape import one_step

#: The threads of a block, and of a warp.
BLOCK, WARP = 256, 32
#: As KR_MOST_FUNCTIONS in native/kernel.h.
MOST_FUNCTIONS = 8


class Grid(NamedTuple):
    #: For each function, in the order of the source. One with none is not launched.
    blocks: Sequence[int]
    #: The members of the job after the arguments, each of 8 bytes.
    words: Sequence[int] = ()
    #: The shared memory that each block needs beyond what its functions declare.
    shared_bytes: int = 0
    #: Whether the call must wait, and raise if a lookup's index was out of bounds.
    looks_up: bool = False
    #: The threads in a block of each of the first functions. The others have BLOCK.
    threads: Sequence[int] = ()

    def header(self, job_bytes: int) -> list[int]:
        """The words that come before the job."""
        unused = [0] * (MOST_FUNCTIONS - len(self.blocks))
        threads = [*self.threads, *[BLOCK] * (MOST_FUNCTIONS - len(self.threads))]
        return [job_bytes, self.shared_bytes, int(self.looks_up), *self.blocks, *unused, *threads]


class Teams(NamedTuple):
    """A kr_teams of kr/cuda/reduce.cuh."""

    across: int
    along: int
    side_by_side: int
    parts: int


@one_step
def teams(results: int, terms: int, adjacent: bool, totals: int) -> Teams:
    """Teams for `results` of `terms` each. The scratch memory has 8 bytes a part for `totals`."""
    return Teams(*native().cuda_teams(results, terms, adjacent, totals))


def divisors(*numbers: int) -> list[int]:
    """The words of a kr_divisor (kr/cuda/walk.cuh) for each number."""
    return [word for each in numbers for word in _divisor(each)]


@one_step
def _divisor(number: int) -> tuple[int, ...]:
    return tuple(native().cuda_divisor(number))


def pieces(count: int, piece: int = BLOCK) -> int:
    """How many pieces cover `count`: by default, the blocks that have a thread for each."""
    return -(-count // piece)
