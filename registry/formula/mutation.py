"""A formula with `mutates`, as a pure one: the new values of those arrays are its last results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import Shape
from registry.core.errors import TraceError
from registry.formula.structures import Constant, Structure, flattened, items_of


class Returned(NamedTuple):
    """What the user's function returns, in terms of the pure formula's results."""

    #: How many results come before the new values.
    own: int
    #: The position of each returned array among the results. It may be a mutated array itself.
    picks: tuple[int, ...]
    #: The containers that those are returned in.
    structure: Structure | Constant

    def of(self, results: Sequence[Any]) -> Any:
        return self.structure.filled(results[k] for k in self.picks)


def _is_array(given: Any) -> bool:
    """Whether a part of what a formula returns is an array or a number."""
    is_option = given is None or issubclass(type(given), str | np.dtype | type)
    return not is_option and items_of(given) is None


class Mutation:
    """The parameters that a formula writes to, by name and by position."""

    def __init__(self, names: Sequence[str], parameters: Sequence[str]) -> None:
        self.names, self.positions = tuple(names), tuple(map(parameters.index, names))
        #: Known from the first run on.
        self.returned: Returned | None = None

    def fills(self, shapes: Sequence[Shape]) -> bool:
        """Whether all the arguments broadcast to each mutated array, as in an elementwise call."""
        whole = shapes[self.positions[0]]
        return all(shapes[k] == whole for k in self.positions) and all(
            len(each) <= len(whole)
            and all(n in (1, size) for n, size in zip(each[::-1], whole[::-1], strict=False))
            for each in shapes
        )

    def run(
        self, function: Callable[[list[Any]], Any], as_views: bool, values: Sequence[Any]
    ) -> tuple[Any, ...]:
        """Call the function, and give its results and then the new values.

        With `as_views` it gets views of the arrays, since a tracer of rank 0 may stand for a
        scalar, which nothing can change.
        """
        values = [x[...] if as_views and k in self.positions else x for k, x in enumerate(values)]
        mutated, returned = [values[k] for k in self.positions], function(values)
        given: list[Any] = []
        structure = flattened(returned, _is_array, given)
        own = [each for each in given if not any(each is x for x in mutated)]
        results = (*own, *mutated)
        where = {id(each): k for k, each in enumerate(results)}
        found = Returned(len(own), tuple(where[id(each)] for each in given), structure)
        if self.returned not in (None, found):
            raise TraceError(
                "a formula with `mutates` must return the same things in every call, "
                "and this call differs from an earlier one; make an op for each case"
            )
        self.returned = found
        return results
