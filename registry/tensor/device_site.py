"""The Site on a device, and the choice of a call's Site from its arguments."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from registry.backends.device_views import device_of, storage_of
from registry.backends.interface import (
    HOST,
    Device,
    DeviceExecutor,
    Executor,
)
from registry.core.dtypes import Array, NumPyType, Shape
from registry.tensor import intake, transfer
from registry.tensor.site import BoundCall, Site, Step, Steps


def _claim(executor: Executor, used: dict[object, tuple[Array, bool]]) -> None:
    for array, writes in used.values():
        executor.claim(array, writes)


class DeviceSite(Site):
    """A call on one executor of a device, such as a stream of a GPU."""

    executor: DeviceExecutor

    def __init__(self, executor: DeviceExecutor) -> None:
        self.executor, self.place = executor, executor.device.place
        super().__init__()
        self.lock, self.wraps = executor.lock, True
        #: For each allocation that the call uses: a view of it, and whether it is written.
        self._used: dict[object, tuple[Array, bool]] = {}

    @property
    def device(self) -> Any:
        return self.executor.native_hooks(self.empty)

    def use(self, array: Array, name: str, writes: bool = False) -> None:
        super().use(array, name)
        if writes or storage_of(array) not in self._used:
            self._used[storage_of(array)] = array, writes

    def operand(self, value: Any, name: str) -> Any:
        if isinstance(value, bool | np.generic):  # it travels with the launch
            return intake.as_array(value, name)[()]
        return super().operand(value, name)

    def constant(self, array: Array) -> Array:
        placed = transfer.copied(array, self.executor)
        self.use(placed, "")
        return placed

    def mirrored(self, array: Array) -> Array:
        placed = self.empty(array.shape, array.dtype.newbyteorder("="))
        self.steps.append(partial(self.executor.upload, placed, array))
        return placed

    def reachable(self, array: Array, name: str, slot: int) -> Array:
        if device_of(array) != HOST:
            return super().reachable(array, name, slot)
        placed = self.executor.buffer(slot, array.shape, array.dtype)
        self.steps.append(partial(self.executor.upload, placed, array))
        return placed

    def empty(self, shape: Shape, dtype: NumPyType, like: Array | None = None) -> Array:
        array = super().empty(shape, dtype, like)
        self._used[storage_of(array)] = array, True
        return array

    def copy(self, to: Array, source: Any) -> None:
        self.steps.append(transfer.converting_call(to, source, self.executor))

    def claim(self) -> None:
        _claim(self.executor, self._used)

    def replay(self) -> Step:
        self.claim()
        launches: list[Any] = [getattr(step, "_launch", NotImplemented) for step in self.steps]
        if NotImplemented in launches:
            return Steps(self.steps, self.lock, self.symbol, None)
        return self.executor.sequence([each for each in launches if each], self.steps)

    def bound(self, result: Any) -> BoundCall:
        self.settle()
        steps: list[Step] = [partial(_claim, self.executor, self._used), *self.steps]
        return Steps(steps, self.lock, self.symbol, result)


def _first_device(values: Iterable[Any], nested: bool = True) -> Device:
    for value in values:
        if isinstance(value, (tuple, list)):
            of_arrays = nested and value and not isinstance(value[0], int | float | list)
            device = _first_device(value, nested=False) if of_arrays else HOST
        else:
            device = intake.device_of(value)
        if device is not HOST:
            return device
    return HOST


def site_for(executor: Executor) -> Site:
    return Site() if executor.device is HOST else DeviceSite(cast(DeviceExecutor, executor))


def locate(args: Sequence[Any], kwargs: dict[str, Any]) -> Site:
    """The site of a call: on the first device that holds an argument, or else on the host."""
    device, stream = _first_device((*args, *kwargs.values())), kwargs.get("stream")
    return Site() if device is HOST and stream is None else site_for(device.executor(stream))
