"""Runs a function's steps for all elements at once, following every path that any may take."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from registry.core.errors import RegistryError
from registry.core.settings import PACKAGE
from registry.formula.outer.outer_values import UNSET, is_library_module
from registry.formula.scalar import calls, in_python, objects, sequences
from registry.formula.scalar.bytecode import RETURN, Step, flow_of
from registry.formula.scalar.carrying import Edge, traced_loop
from registry.formula.scalar.lanes import DeadEnd, Lanes, Location
from registry.formula.scalar.masks import ALL, NONE, Mask
from registry.formula.scalar.merging import Choice, cases_of, merge
from registry.formula.scalar.sequences import Cursor
from registry.formula.scalar.steps import Cell, Function, StackMachine

_DEEPEST_CALLS = 24
_CACHED: Any = type(cache(abs))


class _State(NamedTuple):
    """The elements that have reached a step, with their stack and variables."""

    path: Mask
    stack: tuple[Any, ...]
    #: The frame's own variables by name, and those of any frame by Cell.
    variables: dict[Hashable, Any]


class Interpreter:
    """Calls functions on numbers that vary."""

    def __init__(self, lanes: Lanes, unwrap: Callable[[Any], Any]) -> None:
        """`unwrap` gives the Python function inside an op, or else what it is given."""
        self.lanes, self._unwrap = lanes, unwrap
        self.variables: dict[Hashable, Any] = {}
        self.call_depth = self.loop_depth = 0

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
            function = Function(
                function.__code__,
                function.__globals__,
                function.__closure__ or (),
                function.__defaults__ or (),
                function.__kwdefaults__,
            )
        if not isinstance(function, Function):
            return calls.call(self, function, args, named)
        frame = partial(self._run, function, function.arguments(args, named))
        if function.code.co_flags & inspect.CO_GENERATOR:
            return objects.Generator(frame)
        return frame()

    def _run(self, function: Function, arguments: dict[str, Any], fold: Any = None) -> Any:
        if self.call_depth >= _DEEPEST_CALLS:
            self.lanes.refuse("recursion whose depth varies cannot be vectorized; write a loop")
        own, location = self.variables, self.lanes.location
        self.call_depth += 1
        try:
            frame = _Frame(self, function, fold)
            state = frame.result(arguments, {k: v for k, v in own.items() if type(k) is Cell})
        finally:
            self.variables, self.lanes.location, self.call_depth = (
                own,
                location,
                self.call_depth - 1,
            )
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


class _Frame(StackMachine):
    """One call of a function. It orders the steps, joins the paths that meet, and traces loops."""

    def __init__(self, interpreter: Interpreter, function: Function, fold: objects.Fold | None):
        super().__init__(interpreter, function, fold)
        self._steps, self._loops, self._live, self._doomed = flow_of(function.code)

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
        return {k: v for k, v in state.variables.items() if k in live or type(k) is Cell}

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
        cells = [key for key in state.variables if type(key) is Cell]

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

        lanes.path, interpreter.loop_depth = state.path, interpreter.loop_depth + 1
        edges = traced_loop(lanes, as_edge(first, state)[1], turn, interpreter.loop_depth)
        interpreter.loop_depth -= 1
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
