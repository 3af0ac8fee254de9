"""The outer values that a formula can read: noting them, noticing a change, and copying them.

They are found by a walk from the function, through the names in its code, to the functions,
objects, containers and arrays behind those. A formula that reaches something that cannot be looked
into, such as a random generator, is *volatile*: it counts as changed at every call.

Installed code often leads to more than can be watched, such as all of pandas. It is then watched
only as far as the functions and plain data of its own package, or else of its subpackage.
"""

import copy
import inspect
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import Array
from registry.formula.outer import outer_values
from registry.formula.outer.holders import Copier, Holder, Slot, holder_of
from registry.formula.outer.sealed import Sealed, Use

#: Past this many objects, checking each would take as long as tracing again.
_MAX_HOLDERS = 400
#: The most parts of a module's name that pruning tells apart.
_MOST_DEPTH = 3
_TYPE_QUESTIONS = {"isinstance", "isscalar", "hasattr", "getattr", "__class__", "iterable"}


class Closure:
    """The state that a function could read when this was made. It is false if there is none."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        #: Checks on the arrays whose elements a trace has read, by `id`.
        self._contents: dict[int, Callable[[], bool]] = {}
        #: While nothing has changed, each function gives the very object beside it. The native
        #: runtime holds this list and checks it at each call, so it is only changed in place.
        self.guards: list[Slot] = []
        self._walk()

    def _walk(self) -> None:
        reached = pruned = _reach_all(self.function, 0)
        for depth in range(1, _MOST_DEPTH + 1):
            is_too_much = depth == 1 or len(pruned.holders) >= _MAX_HOLDERS
            if reached.volatile and is_too_much:
                reached = (
                    reached if (pruned := _reach_all(self.function, depth)).volatile else pruned
                )
        holders, arrays, volatile, found = reached
        self.holders, self._arrays, self.volatile = holders, arrays, volatile
        builtins = {name for each in holders.values() for name in each.builtins}
        #: Whether the code has any way to ask what type a value has.
        self.asks_types = volatile or "type" in builtins or not found.isdisjoint(_TYPE_QUESTIONS)
        self._slots = [slot for each in holders.values() for slot in each.slots()]
        contents = [(differs, False) for differs in self._contents.values()]
        self.guards[:] = [(object, None)] if volatile else self._slots + contents

    def __bool__(self) -> bool:
        return bool(self._slots or self._arrays or self.volatile)

    @property
    def can_go_stale(self) -> bool:
        """Whether the traces made so far depend on anything that can change."""
        return bool(self.guards)

    @property
    def has_read_contents(self) -> bool:
        return bool(self._contents)

    def changed(self) -> bool:
        return any(read() is not value for read, value in self.guards)

    def watch_contents(self, run: Callable[[Callable[[Any], Any]], object]) -> None:
        """Watch the elements of each array that the function reads, rather than the kernel.

        `run` must call a copy of the function, made with the `copy_leaf` that it is given.
        """
        uses = {key: Use() for key in self._arrays.keys() - self._contents.keys()}
        if not uses or self.volatile:
            return

        def sealed(array: Array) -> Any:
            return Sealed(array, uses.get(id(array), Use())) if type(array) is np.ndarray else array

        try:
            run(sealed)
        except Exception:  # the real run will raise it again, unless a seal was the cause
            uses = {key: Use(read=True) for key in uses}
        leaks = any(each.leaks for each in self.holders.values())
        for key, use in uses.items():
            if use.read or leaks or type(self._arrays[key]) is not np.ndarray:
                self._contents[key] = outer_values.comparison(self._arrays[key])
                self.guards.append((self._contents[key], False))

    def accept_additions(self) -> None:
        """Take what a trace has added to a list, a dict or an object (a log, a memo) as given."""
        if self.volatile or all(read() is value for read, value in self._slots):
            return
        if all(copy.copy(each).has_only_grown() for each in self.holders.values()):
            self._walk()

    @property
    def arrays(self) -> list[Array]:
        """The outer NumPy arrays."""
        return [each for each in self._arrays.values() if isinstance(each, np.ndarray)]

    def arrays_comparison(self) -> Callable[[], bool]:
        """A function that says whether any outer array has changed since now."""
        comparisons = list(map(outer_values.comparison, self._arrays.values()))
        return lambda: any(differs() for differs in comparisons)

    def with_names_kept(self) -> Callable[..., Any]:
        """The function, with its outer names bound for good to what they were.

        Changes inside objects and arrays still reach it.
        """
        return self._copy(None)

    def copied(self, copy_leaf: Callable[[Any], Any]) -> Callable[..., Any]:
        """The function with its own copy of all that it reads.

        `copy_leaf` gets the arrays, and whatever cannot be looked into.
        """
        return self._copy(copy_leaf)

    def frozen(self) -> Callable[..., Any]:
        """The function with every outer value as it is now."""

        def own_copy(leaf: Any) -> Any:
            with suppress(TypeError, RuntimeError):  # an open file, say, has to be shared
                return copy.deepcopy(leaf)
            return leaf

        return self.copied(own_copy)

    def _copy(self, copy_leaf: Callable[[Any], Any] | None) -> Callable[..., Any]:
        """Copy the function with all that it reads. Without `copy_leaf`, copy only functions."""
        done: dict[int, Any] = {}

        def copy_of(value: Any) -> Any:
            if (key := id(value)) in done or outer_values.is_constant(value):
                return done.get(key, value)
            done[key], holder = value, self.holders.get(key)
            if holder and (holder.is_code or copy_leaf):
                announce = partial(done.__setitem__, key)
                done[key] = holder.copy(Copier(copy_of, announce))
            elif copy_leaf:
                done[key] = copy_leaf(value)
            return done[key]

        function: Callable[..., Any] = copy_of(self.function)
        return function


class _Reached(NamedTuple):
    #: By `id`, what holds other values, and the arrays.
    holders: dict[int, Holder]
    arrays: dict[int, Any]
    #: Whether anything is out of sight.
    volatile: bool
    #: The names that the holders' code uses.
    names: set[str]


def _reach_all(function: Any, depth: int) -> _Reached:
    """Walk from a function until its code names no more attributes, since only those matter."""
    names: set[str] = set()
    while True:
        reached = _reach(function, names, depth)
        if reached.names == names or len(reached.holders) >= _MAX_HOLDERS:
            return reached
        names = reached.names


def _reach(function: Any, names: set[str], depth: int) -> _Reached:
    """Walk once from a function to all that it can read through these attribute `names`."""
    holders: dict[int, Holder] = {}
    arrays: dict[int, Any] = {}
    volatile, home = False, outer_values.package_of(function)
    #: Each value, with the installed package whose code has led to it, if that is to be pruned.
    pending = deque([(function, "")])
    while pending and len(holders) < _MAX_HOLDERS:
        value, inside = pending.popleft()
        if id(value) in holders or outer_values.is_constant(value):
            continue
        if outer_values.is_array(value):
            arrays[id(value)] = value
            continue
        module = _module_of(value)
        package = ".".join(module.split(".")[:depth]) if outer_values.is_installed(module) else ""
        if inside and package not in ("", inside):
            continue
        is_closed = inside or (package and isinstance(value, type))
        holder = holder_of(value, names, "" if is_closed else home)
        own = package if inspect.isfunction(value) else ""
        if not holder and package and not is_closed and _is_flat(value):
            holder, own = holder_of(value, names, package.partition(".")[0]), package
        if holder:
            holders[id(value)] = holder
            pending += [(each, own or inside) for each in holder.parts.values()]
        else:
            volatile |= not inside or outer_values.is_impure(value)
    found = names.union(*(each.names for each in holders.values()))
    return _Reached(holders, arrays, volatile or bool(pending), found)


def _is_flat(value: Any) -> bool:
    """Whether all of an object's state is constants and arrays in its own `__dict__`."""
    if getattr(type(value), "__slots__", ()) or not hasattr(value, "__dict__"):
        return False
    return all(
        outer_values.is_constant(k) or outer_values.is_array(k) for k in vars(value).values()
    )


def _module_of(value: Any) -> str:
    """The module that defines a function, a class or the class of an object, or that it is."""
    if inspect.ismodule(value):
        return value.__name__
    if inspect.isfunction(value):
        return str(value.__globals__.get("__name__"))
    return (value if isinstance(value, type) else type(value)).__module__
