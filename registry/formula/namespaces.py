"""What an array formula gets in the place of its outer names.

NumPy hands a tracer only the calls that have one among their arrays. It would not see
`np.zeros(x.shape)`, `table[x]` or SciPy's `softmax(x)`. So the formula that is traced is a copy, in
which those functions, their modules and the outer arrays are the stand-ins here.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from registry.core.dtypes import code_of
from registry.formula import reductions
from registry.formula.functions import as_value, fixed
from registry.formula.operands import FUNCTIONS, Recording
from registry.formula.primitives import broadcast
from registry.formula.sealed import looked_up_by_tracer
from registry.formula.tracers import Tracer
from registry.formula.transcript import Transcript

_MODULES = ("numpy", "scipy", "scipy.special")
#: Their results are constants, which a formula may index by an argument.
_TABLE_MAKERS = "array asarray asanyarray arange linspace eye identity tri".split()
#: NumPy does not look for tracers in a list that is given to these.
_OF_LISTS = np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.any, np.all, np.argmax


class Table(np.ndarray[Any, Any]):
    """An array that a tracer may index."""

    def __getitem__(self, key: Any) -> Any:
        made = looked_up_by_tracer(self, key)
        return super().__getitem__(key) if made is None else made

    def take(self, indices: Any, *args: Any, **named: Any) -> Any:
        if not issubclass(type(indices), Tracer):
            return super().take(indices, *args, **named)
        return indices.__array_function__(np.take, (), (self, indices, *args), named)


class _Module:
    def __init__(self, module: ModuleType, substitute: Callable[[Any], Any]) -> None:
        self._module, self._substitute = module, substitute

    def __getattr__(self, name: str) -> Any:
        return self._substitute(getattr(self._module, name))


def _full(recording: Recording, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    fill = as_value(recording, fill_value) if dtype is None else recording.operand(fill_value)
    fill = recording.lift(fill, fill.dtype if dtype is None else np.dtype(dtype))
    return broadcast(fill, np.broadcast_to(0, fixed(shape)).shape)


def _has_tracer(given: Any) -> bool:
    if type(given) in (list, tuple):
        return any(map(_has_tracer, given))
    return issubclass(type(given), Tracer)


class Namespace:
    """The stand-ins for one run of a formula."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._functions: dict[int, Callable[..., Any]] = {
            **{id(getattr(np, k)): partial(self._table, getattr(np, k)) for k in _TABLE_MAKERS},
            id(np.zeros): partial(self._local, 0),
            id(np.empty): partial(self._local, 0),
            id(np.ones): partial(self._local, 1),
            id(np.full): self._full,
            id(np.take): partial(self._rule, np.take, FUNCTIONS[np.take]),
        }
        for function in _OF_LISTS:
            self._functions[id(function)] = partial(self._of_list, function)
        for name, rule in reductions.SCIPY.items():
            if special := getattr(sys.modules.get("scipy.special"), name, None):
                self._functions[id(special)] = partial(self._rule, special, rule)

    def substitute(self, value: Any) -> Any:
        """The stand-in for a module or a function, or else the value itself."""
        if inspect.ismodule(value) and value.__name__ in _MODULES:
            return _Module(value, self.substitute)
        return self._functions.get(id(value), value)

    def outer(self, value: Any) -> Any:
        """The stand-in for an outer array, which kernels read afresh at each call."""
        if isinstance(value, np.ndarray):
            self._transcript.recording.outer.append(value)
        return value.view(Table) if type(value) is np.ndarray else value

    def _rule(self, function: Any, rule: Any, *args: Any, **named: Any) -> Any:
        if not _has_tracer([*args, *named.values()]):
            return function(*args, **named)
        return self._transcript.call(function.__name__, rule, *args, **named)

    def _of_list(self, function: Any, *args: Any, **named: Any) -> Any:
        if args and type(args[0]) in (list, tuple) and _has_tracer(args[0]):
            args = self._gathered(False, args[0]), *args[1:]
        return function(*args, **named)

    def _local(self, number: int, shape: Any, dtype: Any = None, order: str = "C") -> Any:
        return self._full(shape, number, float if dtype is None else dtype)

    def _full(self, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
        if dtype is not None and not code_of(np.dtype(dtype)):
            return np.full(shape, fill_value, dtype)
        return self._transcript.call("full", _full, shape, fill_value, dtype)

    def _table(self, function: Any, *args: Any, **named: Any) -> Any:
        if function in (np.array, np.asarray, np.asanyarray) and args and _has_tracer(args[0]):
            return self._gathered(function is np.array, *args, **named)
        if function is np.arange:
            args = tuple(map(self._transcript.known, args))
        made = function(*args, **named)
        if type(made) is not np.ndarray:
            return made
        table = made.view(Table)
        if function is np.arange:
            self._transcript.recording.ranges += made, table
        return table

    def _gathered(self, copies: bool, given: Any, dtype: Any = None) -> Any:
        """`np.array` or `np.asarray` of a tracer, or of a list with some in it."""
        if type(given) in (list, tuple):
            parts = [self._gathered(False, x) if _has_tracer(x) else x for x in given]
            return self._transcript.call("stack", FUNCTIONS[np.stack], parts, dtype=dtype)
        if not hasattr(type(given), "astype"):  # a number
            given = self._transcript.call("asarray", as_value, given)
        return given.astype(given.dtype if dtype is None else dtype, copy=copies)
