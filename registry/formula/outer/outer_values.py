"""What kind of thing an outer value is: a constant, an array, a library's, or none of those."""

import datetime
import enum
import pathlib
import re
import sys
import threading
import types
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

#: Stands for a name that is not bound.
UNSET = object()
#: Their code is taken to depend on its arguments alone, and is not looked into.
_LIBRARIES = {"numpy", "scipy", "ml_dtypes", "registry", *sys.stdlib_module_names} - {"__main__"}
#: Their functions give another result each time.
_IMPURE = ("numpy.random", "random", "_random", "secrets", "time", "uuid")
_CONSTANTS = (
    *(type(None), type(...), type(threading.Lock()), type(threading.RLock())),
    *(Number, str, bytes, range, slice, enum.Enum, re.Pattern, pathlib.PurePath),
    *(np.generic, np.dtype, np.ufunc, datetime.date, datetime.timedelta),
)


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def is_library_module(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def is_constant(value: Any) -> bool:
    """Whether it can neither change nor lead to anything that can."""
    logger = getattr(sys.modules.get("logging"), "Logger", ())
    if isinstance(value, (_CONSTANTS, logger)) or type(value) is object:
        return True
    if isinstance(value, types.ModuleType | types.MethodType | partial) or is_array(value):
        return False
    if isinstance(value, types.BuiltinFunctionType):
        if not isinstance(value.__self__, types.ModuleType | None):
            return is_constant(value.__self__) and value.__self__ is not datetime.datetime
    elif hasattr(type(value), "__traced__"):  # an op
        return value.__traced__() is None
    elif not (callable(value) and hasattr(value, "__qualname__")):
        return (
            isinstance(value, types.MemberDescriptorType) or type(value).__name__ == "_tuplegetter"
        )
    module = getattr(value, "__module__", None) or type(value).__module__
    if isinstance(value, types.FunctionType):  # `functools.wraps` changes `__module__`
        module = value.__globals__.get("__name__", "")
    is_impure = any(f"{module}.".startswith(f"{each}.") for each in _IMPURE)
    wraps = "__wrapped__" in getattr(value, "__dict__", ()) and not is_constant(value.__wrapped__)
    return is_library_module(module) and not is_impure and not wraps


def is_array(value: Any) -> bool:
    """Whether it is numbers in host memory, which NumPy can read in place."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if not hasattr(type(value), "__dlpack__"):
        return isinstance(value, bytearray) or type(value).__module__ == "array"
    try:
        np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


def comparison(value: Any) -> Callable[[], bool]:
    """A function that says whether an array's contents differ from what they are now."""

    def state() -> tuple[Any, ...]:
        array = np.asarray(value)
        return array.shape, array.dtype, array.tobytes()

    before = state()
    return lambda: state() != before


def package_of(value: Any) -> str:
    """The top-level package that defines a function, a class, or the class of an object."""
    while isinstance(value, partial):
        value = value.func
    return str(getattr(value, "__module__", "")).partition(".")[0]


def is_installed(module: str | None) -> bool:
    """Whether a module belongs to an installed package, other than those taken to be constant."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(pathlib.PurePath(file).parts)
    return in_packages and not is_library_module(module)


def is_impure(value: Any) -> bool:
    """Whether it is a random generator, a clock or the like, or one of their functions."""
    owner = type(getattr(value, "__self__", value))
    module = getattr(value, "__module__", None) or owner.__module__
    return any(f"{module}.".startswith(f"{each}.") for each in _IMPURE)
