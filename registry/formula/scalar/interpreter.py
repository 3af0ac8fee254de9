"""Runs a function's steps for all elements at once, following every path that any may take."""

import importlib
import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from registry.core.errors import RegistryError
from registry.core.settings import PACKAGE
from registry.formula.outer_values import UNSET, cell_contents, is_library_module
from registry.formula.scalar import arithmetic, in_python, library, sequences
from registry.formula.scalar.bytecode import NULL, RETURN, Step, flow_of
from registry.formula.scalar.carrying import Edge, traced_loop
from registry.formula.scalar.lanes import DeadEnd, Lanes, Location
from registry.formula.scalar.masks import ALL, NONE, Mask
from registry.formula.scalar.merging import Choice, cases_of, distributed, is_constant, merge
from registry.formula.scalar.sequences import Cursor, List

_DEEPEST_CALLS = 24
_CACHED: Any = type(cache(abs))


class _Cell:
    """Names a variable that an inner function shares."""


@dataclass(frozen=True, eq=False)
class _Function:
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


class _State(NamedTuple):
    """Some elements at one step."""

    path: Mask
    stack: tuple[Any, ...]
    #: The frame's own variables by name, and those of any frame by _Cell.
    variables: dict[Hashable, Any]


class Interpreter:
    """Calls functions on numbers that vary."""

    def __init__(self, lanes: Lanes, unwrap: Callable[[Any], Any]) -> None:
        """`unwrap` gives the Python function inside an op, or else what it is given."""
        self.lanes, self._unwrap = lanes, unwrap
        self.variables: dict[Hashable, Any] = {}
        self.calls = self.loops = 0

    def call(self, function: Any, args: Sequence[Any], named: dict[str, Any]) -> Any:
        function = self._unwrap(function)
        if isinstance(function, _CACHED):
            return self.call(function.__wrapped__, args, named)
        if isinstance(function, partial):
            return self.call(function.func, (*function.args, *args), function.keywords | named)
        if isinstance(function, MethodType) and _is_followed(function.__func__):
            return self.call(function.__func__, (function.__self__, *args), named)
        if not isinstance(function, type) and _is_followed(type(function).__call__):
            return self.call(type(function).__call__, (function, *args), named)
        if _is_followed(function):
            function = _Function(
                function.__code__,
                function.__globals__,
                function.__closure__ or (),
                function.__defaults__ or (),
                function.__kwdefaults__,
            )
        if not isinstance(function, _Function):
            return library.call(self, function, args, named)
        frame = partial(self._run, function, function.arguments(args, named))
        if function.code.co_flags & inspect.CO_GENERATOR:
            return library.Generator(frame)
        return frame()

    def _run(self, function: _Function, arguments: dict[str, Any], fold: Any = None) -> Any:
        if self.calls >= _DEEPEST_CALLS:
            self.lanes.refuse("recursion whose depth varies cannot be vectorized; write a loop")
        own, location = self.variables, self.lanes.location
        self.calls += 1
        try:
            frame = _Frame(self, function, fold)
            state = frame.result(arguments, {k: v for k, v in own.items() if type(k) is _Cell})
        finally:
            self.variables, self.lanes.location, self.calls = own, location, self.calls - 1
        changed = {k: v for k, v in state.variables.items() if own.get(k, UNSET) is not v}
        for cell, value in changed.items():  # the caller may be working on several cases
            others = self.lanes.masks.without(ALL, state.path)
            own[cell] = (
                merge(self.lanes, [(state.path, value), (others, own[cell])])
                if cell in own
                else value
            )
        self.lanes.path = state.path
        return state.stack[0]


def _is_followed(function: Any) -> bool:
    """Whether it is a function to trace step by step: a user's, or one of ours in Python."""
    if not isinstance(function, FunctionType):
        return False
    module = function.__globals__.get("__name__")
    return module == in_python.__name__ or not is_library_module(module)


class _Frame:
    """One call of a function. For a generator, `fold` takes in each item."""

    def __init__(self, interpreter: Interpreter, function: _Function, fold: library.Fold | None):
        self._interpreter, self._lanes = interpreter, interpreter.lanes
        self._function, self._fold, code = function, fold, function.code
        self._steps, self._loops, self._live, self._doomed = flow_of(code)
        self._cells = {name: _Cell() for name in code.co_cellvars}
        self._cells.update(zip(code.co_freevars, function.cells, strict=True))
        self._total = _Cell()
        self._stack: list[Any] = []

    def result(self, arguments: dict[str, Any], variables: dict[Hashable, Any]) -> _State:
        """The state of the elements that return, with the result as its stack."""
        variables |= dict.fromkeys(map(self._key, self._function.code.co_cellvars), UNSET)
        variables |= {self._key(name): each for name, each in arguments.items()}
        variables |= {self._total: self._fold.start} if self._fold else {}
        leaving = self._region(0, _State(self._lanes.path, (), variables), None)
        if not leaving:
            self._lanes.path = NONE
            raise DeadEnd
        state = self._joined(RETURN, leaving[RETURN])
        state.variables.pop(self._total, None)
        return state

    def _key(self, name: str) -> Any:
        return self._cells.get(name, name)

    def _region(self, first: int, state: _State, loop: int | None) -> dict[int, list[_State]]:
        """Run the function, or one turn of a loop. It gives the edges that leave, by target."""
        inside = range(len(self._steps)) if loop is None else self._loops[loop] - {loop}
        pending, leaving = {first: [state]}, dict[int, list[_State]]()
        while pending:
            state = self._joined(at := min(pending), pending.pop(at))
            is_loop = at in self._loops and at != loop
            for target, each in (self._loop if is_loop else self._step)(at, state):
                if each.path != NONE:
                    (pending if target in inside else leaving).setdefault(target, []).append(each)
        return leaving

    def _kept(self, at: int, state: _State) -> dict[Hashable, Any]:
        live = self._live[at] if at != RETURN else ()
        return {k: v for k, v in state.variables.items() if k in live or type(k) is _Cell}

    def _joined(self, at: int, states: list[_State]) -> _State:
        if len(states) == 1 and at != RETURN:
            return states[0]
        lanes, paths = self._lanes, [each.path for each in states]
        stack = [
            merge(lanes, list(zip(paths, values, strict=True)))
            for values in zip(*(each.stack for each in states), strict=True)
        ]
        variables = {
            key: merge(lanes, [(each.path, each.variables.get(key, UNSET)) for each in states])
            for key in {key: None for each in states for key in self._kept(at, each)}
        }
        return _State(lanes.masks.union(*paths), tuple(stack), variables)

    def _loop(self, first: int, state: _State) -> list[tuple[int, _State]]:
        lanes, step = self._lanes, self._steps[first]
        cursor = state.stack[-1] if step.op == "next" else None
        if type(cursor) is Choice:  # each sequence gets a loop of its own
            cases = cases_of(lanes, cursor, state.path)
            states = [
                _State(mask, (*state.stack[:-1], own), state.variables) for mask, own in cases
            ]
            return [edge for each in states for edge in self._loop(first, each)]
        if type(cursor) is not Cursor or not sequences.is_unrolled(lanes, cursor.sequence):
            return self._traced_loop(first, state)
        edges: list[tuple[int, _State]] = []
        while True:
            leaving = self._region(first, state, first)
            back = leaving.pop(first, None)
            edges += [(target, each) for target, states in leaving.items() for each in states]
            if not back:
                return edges
            state = self._joined(first, back)

    def _traced_loop(self, first: int, state: _State) -> list[tuple[int, _State]]:
        lanes, interpreter = self._lanes, self._interpreter
        cells = [key for key in state.variables if type(key) is _Cell]

        def keys_at(at: int) -> list[Hashable]:
            names = self._live[at] - self._cells.keys() if at != RETURN else ()
            return [*sorted(names), *cells]

        def as_edge(at: int, own: _State) -> Edge:
            return own.path, [*(own.variables.get(k, UNSET) for k in keys_at(at)), *own.stack]

        def as_state(at: int, edge: Edge) -> _State:
            (path, values), keys = edge, keys_at(at)
            return _State(path, tuple(values[len(keys) :]), dict(zip(keys, values, strict=False)))

        def turn(values: Sequence[Any]) -> tuple[Edge | None, dict[int, Edge]]:
            leaving = self._region(first, as_state(first, (lanes.path, values)), first)
            edges = {at: as_edge(at, self._joined(at, own)) for at, own in leaving.items()}
            self._locate(self._steps[first])
            return edges.pop(first, None), edges

        lanes.path, interpreter.loops = state.path, interpreter.loops + 1
        edges = traced_loop(lanes, as_edge(first, state)[1], turn, interpreter.loops)
        interpreter.loops -= 1
        return [(at, as_state(at, edge)) for at, edge in edges.items()]

    def _locate(self, step: Step) -> None:
        code = self._function.code
        if not code.co_filename.startswith(f"{PACKAGE}/"):
            self._lanes.location = Location(code.co_name, code.co_filename, step.line)

    def _step(self, at: int, state: _State) -> list[tuple[int, _State]]:
        lanes, step = self._lanes, self._steps[at]
        lanes.path, self._stack = state.path, list(state.stack)
        self._interpreter.variables = variables = dict(state.variables)
        self._locate(step)
        with suppress(DeadEnd):
            try:
                routes = getattr(self, f"_do_{step.op}")(step.argument)
            except RegistryError as error:
                lanes.path = state.path
                if at in self._doomed and (raised := self._error_ahead(at, state)):
                    lanes.throw(raised, "")  # only its message cannot be traced
                lanes.refuse(str(error), type(error))
            routes = routes or [(0, ALL, self._stack)]
            return [
                (
                    RETURN if way is None else step.then[way],
                    _State(lanes.masks.both(lanes.path, mask), tuple(stack), variables),
                )
                for way, mask, stack in routes
            ]
        return []

    def _error_ahead(self, at: int, state: _State) -> type[BaseException] | None:
        """The class that a step which must lead to a `raise` has loaded, or will."""
        loaded = list(state.stack)
        while (step := self._steps[at]).then:
            loaded += [self._global(step.argument)] if step.op == "global" else []
            at = step.then[0]
        classes = (each for each in loaded if isinstance(each, type))
        return next((each for each in classes if issubclass(each, BaseException)), None)

    def _global(self, name: str) -> Any:
        return self._function.space.get(name, library.BUILT_INS.get(name, UNSET))

    def _popped(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _apply(self, function: Callable[..., Any], count: int) -> None:
        """Replace some entries of the stack by a function of them, for each of their cases."""
        guarded = partial(library.guarded, self._lanes, function)
        self._stack.append(distributed(self._lanes, guarded, *self._popped(count)))

    def _truth(self, given: Any) -> Mask:
        return library.truth(self._lanes, given)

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
        is_ours = isinstance(key, str | _Cell)
        self._stack.append(variables.get(key, UNSET) if is_ours else cell_contents(key))
        message = f"cannot access local variable {name!r} where it is not associated with a value"
        self._apply(lambda x: self._lanes.throw(UnboundLocalError, message) if x is UNSET else x, 1)

    def _do_store(self, name: str) -> None:
        if not isinstance(key := self._key(name), str | _Cell):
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
        self._apply(lambda x: library.attribute(self._interpreter, x, name), 1)

    def _do_unary(self, symbol: str) -> None:
        lanes = self._lanes
        if symbol == "not":
            self._stack.append(
                lanes.as_bool(lanes.masks.without(ALL, self._truth(self._stack.pop())))
            )
        else:
            self._apply(partial(arithmetic.unary, lanes, symbol), 1)

    def _do_binary(self, symbol: str) -> None:
        self._apply(partial(library.binary, self._lanes, symbol), 2)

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
        self._apply(lambda more, own: List((*own, *library.items(self._interpreter, more))), 2)
        self._stack[-depth] = self._stack.pop()

    def _do_slice(self, count: int) -> None:
        if not is_constant(tuple(self._stack[-count:])):
            self._lanes.refuse("a slice whose ends vary cannot be vectorized; loop over a range")
        self._apply(slice, count)

    def _do_text(self, count: int) -> None:
        """A formatted value, or several joined. One that varies is left as a gap."""
        parts = self._popped(count)
        is_text = all(isinstance(each, str) for each in parts)
        shown = str(parts[0]) if is_constant(parts[0]) else "..."
        self._stack.append("".join(parts) if is_text else shown)

    def _do_unpack(self, count: int) -> None:
        def unpacked(given: Any) -> Any:
            if len(found := library.items(self._interpreter, given)) != count:
                self._lanes.throw(
                    ValueError, f"expected {count} values to unpack, got {len(found)}"
                )
            return found

        self._apply(unpacked, 1)
        self._stack += self._stack.pop()[::-1]

    def _do_function(self, _: None) -> None:
        self._stack.append(_Function(self._stack.pop(), self._function.space))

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
        self._apply(partial(library.items, self._interpreter), 1)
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
        self._apply(lambda x: x if type(x) is Cursor else library.iterable(self._interpreter, x), 1)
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
