"""Finds a place's Backend and Toolchain, which are imported on first use, and names its devices."""

import importlib
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from registry.core import forks
from registry.core.keys import Place

if TYPE_CHECKING:
    from registry.backends.interface import Backend, Executor
    from registry.backends.toolchain import Toolchain


@cache
@forks.postponed()
def backend_for(place: Place) -> "Backend":
    backend: Backend = importlib.import_module(f"registry.backends.{place}.backend").BACKEND
    return backend


@cache
@forks.postponed()
def toolchain_for(place: Place) -> "Toolchain":
    found: Toolchain = importlib.import_module(f"registry.backends.{place}.toolchain").TOOLCHAIN
    return found


class Device(NamedTuple):
    """Where some memory is: a place, and the number of one of its devices if it has several."""

    place: Place
    number: int | None

    @property
    def backend(self) -> "Backend":
        return backend_for(self.place)

    def executor(self, stream: Any = None) -> "Executor":
        """The executor for a user's `stream=`, which must belong to this device."""
        return backend_for(self.place).executor(stream, self.number)

    def __str__(self) -> str:
        return self.backend.device_title.format(self.number)


#: Where Python runs and NumPy's arrays are.
HOST = Device(Place.cpu, None)
