"""A stand-in for an outer array, which notes whether the formula itself looks at the elements."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from registry.core.dtypes import Array

_METADATA = ("dtype", "shape", "ndim", "size", "itemsize")


@dataclass
class Use:
    """Whether one run of a formula read the elements of an outer array, or of a view of it."""

    read: bool = False


class Sealed(NDArrayOperatorsMixin):
    """It acts as its array. Only views, metadata and use by the kernel leave the array unread."""

    def __init__(self, array: Array, use: Use) -> None:
        self._array, self._use = array.view(), use
        self._array.flags.writeable = False

    def for_the_kernel(self) -> Array:
        """The array, for a kernel to read at each call. One of rank 0 becomes a constant."""
        return self._array if self._array.ndim else self._opened()

    def _opened(self) -> Array:
        self._use.read = True
        return self._array

    def _viewed(self, result: Any) -> Any:
        if isinstance(result, np.ndarray) and np.may_share_memory(result, self._array):
            return Sealed(result, self._use)
        self._opened()
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self._array, name)
        if name in ("reshape", "transpose", "squeeze", "ravel", "swapaxes"):
            return lambda *args, **named: self._viewed(getattr(self._array, name)(*args, **named))
        return self._viewed(self._array.T) if name == "T" else getattr(self._opened(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._viewed(self._array[index])

    def __len__(self) -> int:
        return len(self._array)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self._opened(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **named: Any) -> Any:
        kinds = {type(each) for each in args} - {Sealed, np.ndarray}
        if any(hasattr(kind, "__array_ufunc__") for kind in kinds):
            return NotImplemented  # a traced argument takes the call
        opened = [Sealed._opened(each) if isinstance(each, Sealed) else each for each in args]
        return getattr(ufunc, method)(*opened, **named)


def _reading(name: str) -> Callable[[Sealed], Any]:
    return lambda self: getattr(self._opened(), name)()


for _name in "bool int float index iter repr str".split():
    setattr(Sealed, f"__{_name}__", _reading(f"__{_name}__"))
