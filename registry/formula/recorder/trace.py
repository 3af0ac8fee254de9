"""What tracing a formula gives: a program, how a call feeds it, and what a pack knows it by."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from registry.core.dtypes import Array
from registry.core.errors import TraceError
from registry.formula.expression import Program
from registry.formula.recorder.numbers import Host, Scalar
from registry.formula.structures import Structure


@dataclass(frozen=True, eq=False)
class Trace:
    """A program, and how one call's parameters feed it."""

    program: Program
    sources: tuple[int, ...]  # the parameter behind each input; captured arrays follow the last
    captured: tuple[Array, ...]
    scalars: tuple[Scalar, ...]
    checks: tuple[Host, ...]
    returns_tuple: bool
    #: For each array whose type the formula asked for: its sources, and whether it is one of them.
    questioned: tuple[tuple[tuple[int, ...], bool], ...]
    #: The digest of the argument types and of the calls that the user wrote.
    origin: str
    #: The names of the rules that turned those calls into the program.
    rules: frozenset[str]
    #: Every Scalar that the formula or a rule made, by its origin.
    numbers: Mapping[str, Scalar]
    #: Traces again, with every rule at revision 1.
    as_released: Callable[[], "Trace"]
    #: The containers that the results are in, unless there is none or one tuple.
    structure: Structure | None = None

    def check_answers(self, parameters: Sequence[Any]) -> None:
        """Refuse a call in which something that was said to be an array is a scalar to NumPy."""
        values = [*parameters, *self.captured]
        for sources, is_input in self.questioned:
            given = [values[k] for k in sources]
            is_scalar = all(isinstance(each, np.generic | int | float) for each in given)
            if is_scalar or not (is_input or any(getattr(each, "ndim", 0) for each in given)):
                raise TraceError(
                    "the formula asks whether a value is an array, and in this call it is a "
                    "scalar; pass an array of rank 1 or more, or a Python number beside one"
                )


#: From today's trace to the one that feeds a kernel which earlier rules made of the same formula.
Adapter: TypeAlias = Callable[[Trace], Trace]
