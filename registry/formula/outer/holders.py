"""The outer values that hold others: how a change in each kind shows, and how it is copied."""

import copy
import enum
import importlib
import inspect
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from registry.formula.outer.code_names import names_in
from registry.formula.outer.outer_values import (
    UNSET,
    cell_contents,
    is_constant,
    is_installed,
    is_library_module,
    package_of,
)

#: A function that reads something, and the very object that it gave.
Slot: TypeAlias = tuple[Callable[[], Any], Any]

#: With one of these, code can reach an attribute that it does not name.
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
#: No formula's result depends on these methods of an object that already exists.
_HOUSEKEEPING = {
    f"__{name}__"
    for name in "init new post_init del repr str hash setattr delattr setitem delitem "
    "getstate setstate reduce reduce_ex copy deepcopy init_subclass class_getitem".split()
}
#: Python calls these on an object without the formula naming them.
_VALUE_METHODS = {
    f"__{name}__"
    for name in "call getattr getitem iter len bool float int index array add mul truediv".split()
}
#: On a copy of a function, whose outer names nothing can bind again.
_KEPT = "_registry_kept_names"


class Copier(NamedTuple):
    copy_of: Callable[[Any], Any]
    #: Takes a copy before its parts are copied, since they may lead back to it.
    announce: Callable[[Any], None]


class Holder:
    """A value that leads to others, with what it held when it was looked at."""

    #: Whether it is a function or wraps one, rather than holding data.
    is_code = False
    #: Whether a copy of it can still reach the original values.
    leaks = False
    #: The names that its code uses.
    names: frozenset[str] = frozenset()
    #: Those of them that are Python's built-ins.
    builtins: frozenset[str] = frozenset()

    def __init__(self, value: Any, wanted: set[str]) -> None:
        """`wanted` has the names of the attributes that any code reads."""
        self.value, self._wanted = value, wanted
        self.parts = self._read()

    def _read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def slots(self) -> Iterator[Slot]:
        return iter(())

    def copy(self, copier: Copier) -> Any:
        return self.value

    def has_only_grown(self) -> bool:
        now = self._read()
        return all(old is UNSET or now.get(key, UNSET) is old for key, old in self.parts.items())


class _Function(Holder):
    is_code = True

    def _read(self) -> dict[Any, Any]:
        function, used = self.value, names_in(self.value.__code__)
        self.names, space = used.every, function.__globals__
        outer = [
            each for each in used.variables if each in space or each not in function.__builtins__
        ]
        self.builtins = used.variables.difference(outer)
        modules = {name: sys.modules.get(name, UNSET) for name in used.imports}
        self._readers: dict[Any, Callable[[], Any]] = {
            **{("global", name): partial(space.get, name, UNSET) for name in outer},
            **{
                ("cell", k): partial(cell_contents, c)
                for k, c in enumerate(function.__closure__ or ())
            },
            **{
                ("attribute", name): partial(vars(function).get, name, UNSET)
                for name in self._wanted & vars(function).keys()
            },
            **{
                ("import", name): partial(sys.modules.get, name, UNSET)
                for name in modules
                if not is_library_module(name)
            },
        }
        self.leaks = "super" in used.variables or not all(map(is_library_module, modules))
        defaults = [
            *enumerate(function.__defaults__ or ()),
            *(function.__kwdefaults__ or {}).items(),
        ]
        return {
            **{("import", name): module for name, module in modules.items()},
            **{key: read() for key, read in self._readers.items()},
            **{("default", key): each for key, each in defaults},
        }

    def slots(self) -> Iterator[Slot]:
        for key, read in self._readers.items():
            held = self.parts[key]
            is_library = isinstance(held, types.ModuleType) and is_library_module(held.__name__)
            if not (is_library or (key[0] in ("global", "cell") and _KEPT in vars(self.value))):
                yield read, held

    def copy(self, copier: Copier) -> Any:
        function = self.value
        if not any(self.slots()) and all(map(is_constant, self.parts.values())):
            return function
        space = dict(function.__globals__)
        if "globals" not in self.names:  # a copy would keep the module's other values alive
            space = {name: space[name] for name in space if name in self.names or name[:2] == "__"}
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        made = types.FunctionType(function.__code__, space, function.__name__, None, cells)
        vars(made).update(vars(function), **{_KEPT: True})
        for name in ("__module__", "__qualname__", "__doc__", "__annotations__"):
            setattr(made, name, getattr(function, name))
        copier.announce(made)
        defaults: dict[int | str, Any] = {}
        for (kind, key), held in self.parts.items():
            if held is UNSET:
                continue
            if kind == "cell":  # `super()` needs the class that the method was written in
                is_class = function.__code__.co_freevars[key] == "__class__"
                cells[key].cell_contents = held if is_class else copier.copy_of(held)
            elif kind != "import":
                into = {"global": space, "attribute": vars(made), "default": defaults}[kind]
                into[key] = copier.copy_of(held)
        made.__defaults__ = tuple(each for key, each in defaults.items() if type(key) is int)
        made.__kwdefaults__ = {key: each for key, each in defaults.items() if type(key) is str}
        return made


class _Wrapper(Holder):
    """Something that calls a function and cannot be changed, such as a partial or a method."""

    is_code = True

    def __init__(self, value: Any, parts: list[Any], make: Callable[..., Any] | None) -> None:
        self.value, self.parts, self._make = value, dict(enumerate(parts)), make
        self.leaks = make is None

    def _read(self) -> dict[Any, Any]:
        return self.parts

    def copy(self, copier: Copier) -> Any:
        parts = list(map(copier.copy_of, self.parts.values()))
        if self._make is None or all(map(operator.is_, parts, self.parts.values())):
            return self.value
        return self._make(*parts)


class _Module(Holder):
    def _read(self) -> dict[Any, Any]:
        space = vars(self.value)
        if self.value is np and "random" in self._wanted:  # NumPy imports it on first use
            importlib.import_module("numpy.random")
        if is_library_module(self.value.__name__) or self._wanted.isdisjoint(_ANY_ATTRIBUTE):
            return {name: space[name] for name in self._wanted & space.keys()}
        return {name: each for name, each in space.items() if not name.startswith("__")}

    def slots(self) -> Iterator[Slot]:
        if not is_library_module(self.value.__name__):
            yield from _slots_of(vars(self.value), self.parts)

    def copy(self, copier: Copier) -> Any:
        if is_library_module(self.value.__name__):
            return self.value
        copier.announce(made := types.SimpleNamespace())
        vars(made).update({name: copier.copy_of(each) for name, each in self.parts.items()})
        return made


def _slots_of(space: Mapping[str, Any], held: Mapping[str, Any]) -> Iterator[Slot]:
    size = len(space)
    yield (lambda: len(space) == size), True
    yield from ((partial(space.get, name, UNSET), each) for name, each in held.items())


class _Class(Holder):
    """A user's class. For the class of an object that exists, its constructor does not matter."""

    def __init__(
        self, value: type, wanted: set[str], closed: Sequence[type] = (), constructs: bool = True
    ) -> None:
        self._closed, self._constructs = closed, constructs
        super().__init__(value, wanted)

    def _read(self) -> dict[Any, Any]:
        any_attribute = not self._wanted.isdisjoint(_ANY_ATTRIBUTE)

        def matters(name: str, held: Any) -> bool:
            if isinstance(held, types.MemberDescriptorType | types.GetSetDescriptorType):
                return False
            if not name.startswith("__"):
                return name in self._wanted or (any_attribute and not name.startswith("_abc"))
            is_method = isinstance(held, types.FunctionType)
            return is_method and (self._constructs or name not in _HOUSEKEEPING)

        bases = [each for each in self.value.__mro__ if not is_library_module(each.__module__)]
        return {
            (base, name): held
            for base in reversed(bases)
            if base not in self._closed
            for name, held in vars(base).items()
            if matters(name, held)
        }

    def slots(self) -> Iterator[Slot]:
        for (base, name), held in self.parts.items():
            if not name.startswith("__"):
                yield partial(vars(base).get, name, UNSET), held

    def copy(self, copier: Copier) -> Any:
        """A subclass that overrides whatever could change."""
        cls, overrides = self.value, {}
        for name, held in {name: held for (_, name), held in self.parts.items()}.items():
            if (made := copier.copy_of(held)) is not held or not hasattr(held, "__get__"):
                overrides[name] = made
        if not overrides or issubclass(cls, enum.Enum):  # its members cannot change
            return cls
        return type(cls)(cls.__name__, (cls,), {"__module__": cls.__module__, **overrides})


class _Object(Holder):
    """A container, an instance of a class that is written in Python, or both."""

    def __init__(self, value: Any, wanted: set[str], closed: Sequence[type]) -> None:
        """`closed` has the base classes that are not to be looked into."""
        self._closed = closed
        super().__init__(value, wanted)

    def _read(self) -> dict[Any, Any]:
        value, cls = self.value, type(self.value)
        self._class = _Class(cls, self._wanted, self._closed, constructs=False)
        space = getattr(value, "__dict__", {})
        members = [
            name
            for base in cls.__mro__
            if "__slots__" in vars(base)
            for name, each in vars(base).items()
            if isinstance(each, types.MemberDescriptorType)
        ]
        # A library's methods are not looked into, so they may read any attribute.
        libraries = {each.__module__ for each in cls.__mro__ if is_library_module(each.__module__)}
        every = libraries - {"builtins", "types", "argparse", "abc", "typing"}
        every |= self._wanted & _ANY_ATTRIBUTE
        self._attributes = {name: space[name] for name in space if every or name in self._wanted}
        if "rvs" not in self._wanted:  # only that method of SciPy's distributions draws numbers
            self._attributes.pop("_random_state" if "scipy" in "".join(libraries) else "", None)
        self._members = {
            name: getattr(value, name, UNSET) for name in members if every or name in self._wanted
        }
        self._items = _items(value)
        return {
            **{("item", k): each for k, each in enumerate(self._items or ())},
            **self._class.parts,
            **self._attributes,
            **self._members,
        }

    def slots(self) -> Iterator[Slot]:
        value, items = self.value, self._items
        if items is not None and not isinstance(value, tuple | frozenset):

            def has_same_items() -> bool:
                now: Any = _items(value)
                return len(now) == len(items) and all(map(operator.is_, now, items))

            yield has_same_items, True
        if hasattr(value, "__dict__"):
            yield from _slots_of(vars(value), self._attributes)
        if not isinstance(value, tuple):
            yield from ((partial(getattr, value, *(k, UNSET)), v) for k, v in self._members.items())
        yield from self._class.slots()

    def copy(self, copier: Copier) -> Any:
        value = self.value
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(copier.copy_of, value))
        if type(value) is object or isinstance(value, frozenset):
            return value
        copier.announce(made := copy.copy(value))
        if isinstance(value, dict | list | deque):
            for key in value if isinstance(value, dict) else range(len(value)):
                made[key] = copier.copy_of(value[key])
        for name, held in (self._attributes | self._members).items():
            if held is not UNSET:
                object.__setattr__(made, name, copier.copy_of(held))
        if (cls := self._class.copy(copier)) is not type(value):
            object.__setattr__(made, "__class__", cls)
        return made


def _items(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return [each for pair in dict.items(value) for each in pair]
    return list(value) if isinstance(value, list | tuple | deque | set | frozenset) else None


def _is_installed(cls: type, home: str) -> bool:
    """Whether it belongs to an installed package, other than the formula's own."""
    return is_installed(cls.__module__) and package_of(cls) != home


def _may_run_code(cls: type, wanted: set[str]) -> bool:
    """Whether the formula can do more with an instance than read its plain attributes."""
    named = (vars(cls).get(name) for name in wanted | _VALUE_METHODS)
    return any(hasattr(each, "__get__") and not inspect.ismemberdescriptor(each) for each in named)


def holder_of(value: Any, wanted: set[str], home: str) -> Holder | None:
    """The Holder of a value that is no constant or array. None if it cannot be looked into.

    The classes of installed packages, but for `home`, are neither looked into nor copied.
    """
    cls = type(value)
    if cls is types.FunctionType and not is_library_module(value.__globals__.get("__name__")):
        return _Function(value, wanted)
    if isinstance(value, types.ModuleType):
        return _Module(value, wanted)
    if isinstance(value, type):
        if _is_installed(value, home):
            return _Wrapper(value, [], lambda: value)
        return None if is_library_module(value.__module__) else _Class(value, wanted)
    if hasattr(cls, "__traced__"):  # another op
        function, around = value.__traced__()
        return _Wrapper(value, [function], around)
    if isinstance(value, partial):
        count, names = len(value.args), list(value.keywords)

        def remade(function: Any, *given: Any) -> Any:
            return partial(function, *given[:count], **dict(zip(names, given[count:], strict=True)))

        return _Wrapper(value, [value.func, *value.args, *value.keywords.values()], remade)
    if cls is types.MethodType:
        return _Wrapper(value, [value.__func__, value.__self__], cls)
    if cls is types.BuiltinMethodType and not isinstance(value.__self__, types.ModuleType | type):
        return _Wrapper(value, [value.__self__], operator.attrgetter(value.__name__))
    if cls in (property, staticmethod, classmethod):
        return _Wrapper(value, [value.fget if cls is property else value.__func__], cls)
    if cls is cached_property or isinstance(value, classmethod):
        return _Wrapper(value, [value.func if cls is cached_property else value.__func__], None)
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return _Wrapper(value, [value.__wrapped__], None)
    native = {base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), type(len))} - {
        object,
        types.SimpleNamespace,
    }
    installed = [base for base in cls.__mro__ if _is_installed(base, home)]
    if (native and _items(value) is None) or hasattr(cls, "__dlpack__"):
        return None
    if any(_may_run_code(base, wanted) for base in installed):
        return None
    return _Object(value, wanted, installed)
