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
from registry.backends.native import native
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.errors import LaunchError
from registry.tensor import intake, transfer
from registry.tensor.site import BoundCall, Site, Step, Steps, result_of


class DeviceSite(Site):
    """A call on one executor of a device, such as a stream of a GPU."""

    executor: DeviceExecutor

    def __init__(self, executor: DeviceExecutor) -> None:
        self.executor, self.place = executor, executor.device.place
        super().__init__()
        self.lock, self.wraps = executor.lock, True
        self.device = executor.native_device
        #: Each allocation that the call uses, and whether it is written.
        self._used: dict[Any, bool] = {}

    def use(self, array: Array, name: str, writes: bool = False) -> None:
        super().use(array, name)
        storage = storage_of(array)
        self._used[storage] = writes or self._used.get(storage, False)

    def operand(self, value: Any, name: str) -> Any:
        if isinstance(value, np.complex128):  # a launch has no room for it
            return self.constant(np.asarray(value))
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
        self.use(placed, name, writes=True)
        self.steps.append(partial(self.executor.upload, placed, array))
        return placed

    def empty(self, shape: Shape, dtype: NumPyType, like: Array | None = None) -> Array:
        array = super().empty(shape, dtype, like)
        self._used[storage_of(array)] = True
        return array

    def copy(self, to: Array, source: Any) -> None:
        self.steps.append(transfer.converting_call(to, source, self.executor))

    def clear(self, array: Array) -> None:
        with self.now():
            self.steps.append(self.copier.call(array, array.dtype.type(0)))

    def launch(self, call: Any) -> None:
        """The native runtime may have allocated the call's results."""
        super().launch(call)
        result = result_of(call)
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, np.ndarray):
                self.use(each, "", writes=True)

    def claim(self) -> None:
        self._joined(())()

    def check_lasting(self) -> None:
        if self.executor.is_capturing():
            raise LaunchError(
                "a call cannot be bound, nor a graph made ready for new shapes, while its stream "
                "is being captured; do that first, as a warm-up"
            )

    def bound(self, result: Any) -> BoundCall:
        self.settle()
        whole: BoundCall = self._joined(self.steps, result)
        if whole is NotImplemented:
            return Steps([self._joined(()), *self.steps], self.lock, self.symbol, result)
        return whole

    def _joined(self, steps: Sequence[Step], result: Any = None) -> Any:
        """One plan that claims the call's memory and runs the steps, if each of them is a plan."""
        claims = tuple(self._used.items())
        return native().sequence(tuple(steps), self.symbol, result, self.device, claims)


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
    values = *args, *kwargs.values()
    device, stream = _first_device(values), kwargs.get("stream")
    if device is HOST and stream is None:
        return Site()
    return site_for(intake.executor_for(device, values, stream))
