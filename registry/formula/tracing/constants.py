"""The real arrays that a formula makes, such as `np.array([1, 2])`, and may then write to.

A real array cannot hold traced values. When the formula tries that, it is run again, and the call
that made the array gives a tracer instead.
"""

import weakref
from types import CodeType
from typing import Any, TypeAlias

import numpy as np

#: A call in the code: the code object, and the offset of the instruction.
CallSite: TypeAlias = tuple[CodeType, int]


class MadeArrays:
    """The real arrays that one trace's formula has made, and which of them it writes to."""

    def __init__(self) -> None:
        #: The calls whose arrays are written to.
        self.written: set[CallSite] = set()
        self._made: dict[int, tuple[weakref.ref[Any], CallSite]] = {}

    def note_made(self, array: Any, site: CallSite) -> None:
        """Note a new array, which nothing else refers to."""
        self._made[id(array)] = weakref.ref(array), site

    def note_write(self, target: Any) -> None:
        """Note that traced values are wanted in a real array, or in a view of one."""
        if type(target) is np.ndarray:
            owner = target if target.base is None else target.base
            found, site = self._made.get(id(owner), (None, None))
            if found and site and found() is owner:
                self.written.add(site)
