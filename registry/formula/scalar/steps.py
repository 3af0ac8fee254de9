"""What each step of a function (bytecode.py) does to the stack and the variables."""

import builtins
import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.formula.outer.outer_values import UNSET, cell_contents
from registry.formula.scalar import arithmetic, calls, objects, sequences
from registry.formula.scalar.bytecode import NULL
from registry.formula.scalar.masks import ALL, NONE, Mask
from registry.formula.scalar.merging import distributed, is_constant
from registry.formula.scalar.opaque import Message, VaryingSet
from registry.formula.scalar.sequences import Cursor, List

if TYPE_CHECKING:
    from registry.formula.scalar.interpreter import Interpreter


class Cell:
    """Names a variable that an inner function shares."""


@dataclass(frozen=True, eq=False)
class Function:
    """A Python function, which may have been defined while tracing."""

    code: CodeType
    space: dict[str, Any]
    #: Python's own cells, or ours.
    cells: Sequence[Any] = ()
    defaults: tuple[Any, ...] = ()
    keyword_defaults: dict[str, Any] | None = None

    def arguments(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        blank = tuple(CellType() for _ in self.cells)
        stand_in = FunctionType(self.code, {}, None, self.defaults, blank)
        stand_in.__kwdefaults__ = self.keyword_defaults
        (bound := inspect.signature(stand_in).bind(*args, **named)).apply_defaults()
        return {  # `inspect` has another name for a comprehension's parameter
            ".0" if name == "implicit0" else name: each for name, each in bound.arguments.items()
        }


class StackMachine:
    """Does single steps of one call. For a generator, `fold` takes in each item."""

    def __init__(self, interpreter: "Interpreter", function: Function, fold: objects.Fold | None):
        self._interpreter, self._lanes = interpreter, interpreter.lanes
        self._function, self._fold, code = function, fold, function.code
        self._cells = {name: Cell() for name in code.co_cellvars}
        self._cells.update(zip(code.co_freevars, function.cells, strict=True))
        self._total = Cell()
        self._stack: list[Any] = []

    def _key(self, name: str) -> Any:
        return self._cells.get(name, name)

    def _global(self, name: str) -> Any:
        return self._function.space.get(name, vars(builtins).get(name, UNSET))

    def _popped(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _apply(self, function: Callable[..., Any], count: int) -> None:
        """Replace some entries of the stack by a function of them, for each of their cases."""
        guarded = partial(objects.guarded, self._lanes, function)
        self._stack.append(distributed(self._lanes, guarded, *self._popped(count)))

    def _truth(self, given: Any) -> Mask:
        return objects.truth(self._lanes, given)

    # Each of these does one kind of step. One that does not just go on gives, for each way that it
    # may go: the way's position in `Step.then` or None to return, who takes it, and the stack.

    def _do_nothing(self, _: None) -> None:
        pass

    def _do_refuse(self, message: str) -> None:
        self._lanes.refuse(message)

    def _do_constant(self, value: Any) -> None:
        self._stack.append(value)

    def _do_pop(self, _: None) -> None:
        self._stack.pop()

    def _do_copy(self, depth: int) -> None:
        self._stack.append(self._stack[-depth])

    def _do_swap(self, depth: int) -> None:
        self._stack[-1], self._stack[-depth] = self._stack[-depth], self._stack[-1]

    def _do_cell(self, name: str) -> None:
        self._stack.append(self._cells[name])

    def _do_set_aside(self, name: str) -> None:
        self._stack.append(self._interpreter.variables.pop(self._key(name), UNSET))

    def _do_load(self, name: str) -> None:
        key, variables = self._key(name), self._interpreter.variables
        is_ours = isinstance(key, str | Cell)
        self._stack.append(variables.get(key, UNSET) if is_ours else cell_contents(key))
        message = f"cannot access local variable {name!r} where it is not associated with a value"
        self._apply(lambda x: self._lanes.throw(UnboundLocalError, message) if x is UNSET else x, 1)

    def _do_store(self, name: str) -> None:
        if not isinstance(key := self._key(name), str | Cell):
            self._lanes.refuse(f"the outer variable {name} is assigned; return the value instead")
        self._interpreter.variables[key] = self._stack.pop()

    def _do_delete(self, name: str) -> None:
        self._stack.append(UNSET)
        self._do_store(name)

    def _do_global(self, name: str) -> None:
        if (value := self._global(name)) is UNSET:
            self._lanes.refuse(f"the name {name!r} is not defined")
        self._stack.append(value)

    def _do_import(self, name: str) -> None:
        level, wanted = self._popped(2)
        self._stack.append(
            importlib.__import__(name, self._function.space, None, wanted or (), level)
        )

    def _do_import_from(self, name: str) -> None:
        self._do_copy(1)
        self._do_attribute(name)

    def _do_attribute(self, name: str) -> None:
        self._apply(lambda x: calls.attribute(self._interpreter, x, name), 1)

    def _do_unary(self, symbol: str) -> None:
        lanes = self._lanes
        if symbol == "not":
            self._stack.append(
                lanes.as_bool(lanes.masks.without(ALL, self._truth(self._stack.pop())))
            )
        else:
            self._apply(partial(arithmetic.unary, lanes, symbol), 1)

    def _do_binary(self, symbol: str) -> None:
        self._apply(partial(objects.binary, self._lanes, symbol), 2)

    def _do_augmented(self, symbol: str) -> None:
        def applied(a: Any, b: Any) -> Any:
            if isinstance(a, List | list | np.ndarray):  # any other name for it would see that
                self._lanes.refuse(f"{symbol}= changes a list or an array; write a = a {symbol} b")
            return objects.binary(self._lanes, symbol, a, b)

        self._apply(applied, 2)

    def _do_set(self, count: int) -> None:
        members = tuple(self._popped(count))
        self._stack.append(frozenset(members) if is_constant(members) else VaryingSet(members))

    def _do_tuple(self, count: int) -> None:
        self._stack.append(tuple(self._popped(count)))

    def _do_list(self, count: int) -> None:
        self._stack.append(List(self._popped(count)))

    def _do_as_tuple(self, _: None) -> None:
        self._apply(tuple, 1)

    def _do_append(self, depth: int) -> None:
        self._do_tuple(1)
        self._do_extend(depth)

    def _do_extend(self, depth: int) -> None:
        self._stack.append(self._stack[-depth - 1])
        self._apply(lambda more, own: List((*own, *objects.items(self._interpreter, more))), 2)
        self._stack[-depth] = self._stack.pop()

    def _do_slice(self, count: int) -> None:
        if not is_constant(tuple(self._stack[-count:])):
            self._lanes.refuse("a slice whose ends vary cannot be vectorized; loop over a range")
        self._apply(slice, count)

    def _do_format(self, how: tuple[Callable[..., str], int]) -> None:
        """Turn one field of an f-string into text, by a function of so many stack entries."""
        function, count = how
        self._stack.append(self._interpreter.call(function, self._popped(count), {}))

    def _do_join(self, count: int) -> None:
        parts = self._popped(count)
        text = "".join(str(each) if is_constant(each) else "..." for each in parts)
        self._stack.append(text if all(type(each) is str for each in parts) else Message(text))

    def _do_unpack(self, count: int) -> None:
        def unpacked(given: Any) -> Any:
            if len(found := objects.items(self._interpreter, given)) != count:
                self._lanes.throw(
                    ValueError, f"expected {count} values to unpack, got {len(found)}"
                )
            return found

        self._apply(unpacked, 1)
        self._stack += self._stack.pop()[::-1]

    def _do_function(self, _: None) -> None:
        self._stack.append(Function(self._stack.pop(), self._function.space))

    def _do_equip(self, flag: int) -> None:
        value, function = self._popped(2)
        field = {1: "defaults", 2: "keyword_defaults", 8: "cells"}.get(flag)
        self._stack.append(replace(function, **{field: value}) if field else function)

    def _do_call(self, count: int) -> None:
        names = self._stack.pop()
        given = [each for each in self._popped(count + 2) if each is not NULL]
        self._call(given[0], given[1:], names)

    def _do_call_with_tuple(self, _: None) -> None:
        *before, packed, named = self._popped(4)
        function, named = next(k for k in before if k is not NULL), {} if named is NULL else named
        self._stack.append(packed)
        self._apply(partial(objects.items, self._interpreter), 1)
        args = self._stack.pop()
        if not isinstance(args, tuple):
            self._lanes.refuse("the number of arguments varies; name each one")
        self._call(function, [*args, *named.values()], tuple(named))

    def _call(self, function: Any, given: list[Any], names: tuple[str, ...]) -> None:
        count = len(given) - len(names)
        named = dict(zip(names, given[count:], strict=True))
        self._stack.append(function)
        self._apply(lambda own: self._interpreter.call(own, given[:count], named), 1)

    def _do_branch(self, _: None) -> Any:
        true = self._truth(self._stack.pop())
        return [(0, true, self._stack), (1, self._lanes.masks.without(ALL, true), self._stack)]

    def _do_iterate(self, _: None) -> None:
        self._apply(lambda x: x if type(x) is Cursor else objects.iterable(self._interpreter, x), 1)
        self._apply(lambda x: x if type(x) is Cursor else Cursor(x, 0), 1)

    def _do_next(self, _: None) -> Any:
        lanes, (sequence, position) = self._lanes, self._stack[-1]
        going_on = sequences.has_item(lanes, sequence, position)
        routes, path = [(1, lanes.masks.without(ALL, going_on), self._stack)], lanes.path
        if (own := lanes.masks.both(path, going_on)) != NONE:
            lanes.path = own
            cursor = Cursor(sequence, arithmetic.binary(lanes, "+", position, 1))
            item = sequences.item(lanes, sequence, position)
            routes.append((0, going_on, [*self._stack[:-1], cursor, item]))
        lanes.path = path
        return routes

    def _do_return(self, _: None) -> Any:
        result = self._interpreter.variables[self._total] if self._fold else self._stack[-1]
        return [(None, ALL, [result])]

    def _do_yield(self, _: None) -> Any:
        assert self._fold
        lanes, variables = self._lanes, self._interpreter.variables
        total = variables[self._total] = self._fold.add(variables[self._total], self._stack.pop())
        done = self._truth(self._fold.is_done(total))
        return [(None, done, [total]), (0, lanes.masks.without(ALL, done), [*self._stack, None])]

    def _do_raise(self, count: int) -> None:
        def throw(error: Any) -> None:
            error = error() if isinstance(error, type) else error
            self._lanes.throw(type(error), " ".join(map(str, error.args)))

        self._stack += self._popped(count)[:1] or [RuntimeError("no exception to raise again")]
        self._apply(throw, 1)
