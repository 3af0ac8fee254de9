"""The outside names that a formula reads. Their values become constants in its kernels."""

import dis
import functools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_UNSET = object()


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


class Closure:
    """What a function's outside names, and those of the functions that it calls, were bound to."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self._globals: dict[FunctionType, dict[str, Any]] = {}
        self._cells: dict[FunctionType, list[Any]] = {}
        self._visit(function)

    def _visit(self, function: Any) -> None:
        if isinstance(function, functools.partial):
            function = function.func
        elif callable(function) and not isinstance(function, FunctionType):
            function = getattr(function, "__wrapped__", None)  # another transform
        if not isinstance(function, FunctionType) or function in self._globals:
            return
        if (function.__module__ or "").partition(".")[0] in ("numpy", "scipy", "registry"):
            return
        space = function.__globals__
        found = self._globals[function] = {}
        for name in set(_global_names(function.__code__)):
            if name in space or name not in function.__builtins__:
                found[name] = self._watch(functools.partial(space.get, name, _UNSET))
        self._cells[function] = [
            self._watch(functools.partial(_contents, cell)) for cell in function.__closure__ or ()
        ]

    def _watch(self, read: Callable[[], Any]) -> Any:
        value = read()
        if not isinstance(value, ModuleType | np.ufunc):
            self._watched.append((read, value))
            self._visit(value)
        return value

    def __bool__(self) -> bool:
        return bool(self._watched)

    def changed(self) -> bool:
        for read, value in self._watched:  # noqa: SIM110 - on every call; any() takes twice as long
            if read() is not value:
                return True
        return False

    def as_it_was(self) -> Callable[..., Any]:
        """The function, reading the values that were noted."""
        return self._rebuilt(self._function, {}) if self.changed() else self._function

    def _rebuilt(self, function: Any, done: dict[FunctionType, FunctionType]) -> Any:
        if not isinstance(function, FunctionType) or function not in self._globals:
            return function
        if function not in done:
            space = dict(function.__globals__)
            cells = tuple(CellType() for _ in self._cells[function])
            copy = FunctionType(function.__code__, space, None, function.__defaults__, cells)
            copy.__kwdefaults__ = function.__kwdefaults__
            done[function] = copy
            for name, value in self._globals[function].items():
                if value is not _UNSET:
                    space[name] = self._rebuilt(value, done)
            for cell, value in zip(cells, self._cells[function], strict=True):
                if value is not _UNSET:
                    cell.cell_contents = self._rebuilt(value, done)
        return done[function]
