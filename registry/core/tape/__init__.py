"""Repeats a planner's arithmetic for other sizes, without running the planner.

The planner is run on stand-ins for the ints that vary. A *tape* records each operation on them, and
the outcome of each branch. For other ints that take the same branches, playing the tape gives just
what the planner would. So code that is written for ints stays right on a tape. To be general as
well, it must not ask what it need not know: `same`, `present`, `greatest` and `one_step` take no
branch, while `int(n)` and `range(n)` hold the tape to that one value.
"""

from registry.core.tape.calls import call_on_tape, one_step
from registry.core.tape.numbers import (
    CannotTape,
    Taped,
    pinned,
    present,
    simplest,
    varying,
    with_taped,
)
from registry.core.tape.planning import (
    greatest,
    hold_magnitude,
    least,
    refuse_if,
    same,
    stays_equal,
    total,
)
from registry.core.tape.steps import Refusal, Tape

__all__ = [
    "CannotTape",
    "Refusal",
    "Tape",
    "Taped",
    "call_on_tape",
    "greatest",
    "hold_magnitude",
    "least",
    "one_step",
    "pinned",
    "present",
    "refuse_if",
    "same",
    "simplest",
    "stays_equal",
    "total",
    "varying",
    "with_taped",
]
