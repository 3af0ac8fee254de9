"""The numbers that a call passes, as a recorded plan that serves any values of them needs them."""

from collections.abc import Callable, Iterable, Sequence
from inspect import Parameter
from operator import itemgetter
from typing import Any

import numpy as np

from registry.core.dtypes import NumPyType, is_complex
from registry.formula.recorder.numbers import Host
from registry.tensor.site import Site

_WORD = np.dtype("int64")


class CallNumbers:
    """Planning tells it where each number goes. It then derives the words for any later call."""

    def __init__(self, given: dict[int | str, Any], placeholder: Callable[[], int]) -> None:
        """`given` has each number by its position or name. `placeholder` takes the next slot."""
        self._given, self._placeholder = given, placeholder
        #: The formula's parameters as tracing takes them, or None until `follow` is called.
        self.parameters: list[Any] | None = None
        #: For each number: its parameter, and what converts it.
        self._targets: list[tuple[int, Callable[[Any], Any]]] = []
        self._guards: list[tuple[Host, Any]] = []
        self._words: dict[tuple[Host, NumPyType], int] = {}

    def follow(
        self, site: Site, declared: Sequence[Parameter], omitted: range, values: list[Any]
    ) -> list[Any]:
        """A formula's values, in which each run fills the arrays that were made of numbers.

        The call's positional arguments skip the `omitted` parameters.
        """
        values, names = list(values), [each.name for each in declared]
        self.parameters = [getattr(each, "shape", each) for each in values]
        by_position = [k for k in range(len(values)) if k not in omitted]
        for key, number in self._given.items():
            k = names.index(key) if isinstance(key, str) else by_position[key]
            own = values[k]
            if type(own) in (int, float) and type(declared[k].default) is not bool:
                self._targets.append((k, type(own)))
            elif isinstance(own, np.ndarray | np.generic) and not is_complex(own.dtype):
                self._targets.append((k, lambda number: number))
                cell = site.empty((1,), _WORD)
                site.copy(cell, np.int64(self.word(itemgetter(k), own.dtype)))
                values[k] = cell.view(own.dtype)[0, ...]
            else:  # only this very number will do
                self._targets.append((k, self._only(number, self.parameters[k])))
        return values

    @staticmethod
    def _only(number: Any, parameter: Any) -> Callable[[Any], Any]:
        """The conversion of a number whose value the plan depends on."""

        def convert(given: Any) -> Any:
            if repr(given) != repr(number):
                raise ValueError
            return parameter

        return convert

    def require(self, guards: Iterable[tuple[Host, Any]]) -> None:
        """Serve only the calls for which each host gives the value beside it."""
        self._guards += guards

    def word(self, host: Host, dtype: NumPyType) -> int:
        """A placeholder for the word of a struct that holds what a host gives."""
        if (host, dtype) not in self._words:
            self._words[host, dtype] = self._placeholder()
        return self._words[host, dtype]

    @property
    def dtypes(self) -> tuple[NumPyType, ...]:
        return tuple([dtype for _, dtype in self._words])

    def deriver(self) -> Callable[[Sequence[Any]], list[Any] | None]:
        """From a call's numbers to each word's. It gives None if the plan does not hold."""
        assert self.parameters is not None
        usual, targets, guards = self.parameters, self._targets, self._guards
        hosts = [host for host, _ in self._words]

        def derive(numbers: Sequence[Any]) -> list[Any] | None:
            parameters = usual.copy()
            try:
                for (k, convert), number in zip(targets, numbers, strict=True):
                    parameters[k] = convert(number)
                if guards and not all(host(parameters) == value for host, value in guards):
                    return None
                return [host(parameters) for host in hosts]
            except (ArithmeticError, TypeError, ValueError):  # planning will explain it
                return None

        return derive
