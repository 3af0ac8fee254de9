"""The Site on a GPU, and the choice of a call's Site from its arguments."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from registry.backends.cuda.memory import Storage
from registry.backends.cuda.stream import Stream, as_stream
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.keys import Place
from registry.tensor import intake, transfer, views
from registry.tensor.site import BoundCall, Site, Step, Steps
from registry.tensor.tensor import refuse_stream


def _claim(stream: Stream, used: dict[Storage, bool]) -> None:
    for storage, writes in used.items():
        storage.claim(stream._queue, writes)


class DeviceSite(Site):
    """One stream of one GPU."""

    place = Place.cuda
    stream: Stream

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        super().__init__()
        self.turn, self.wraps = stream._lock, True
        self._used: dict[Storage, bool] = {}  # whether each is written

    @property
    def device(self) -> Any:
        return self.empty, self.stream._launch

    def use(self, array: Array, name: str, writes: bool = False) -> None:
        super().use(array, name)
        storage = views.storage_of(array)
        self._used[storage] = writes or self._used.get(storage, False)

    def operand(self, value: Any, name: str) -> Any:
        if isinstance(value, bool | np.generic):  # it travels with the launch
            return intake.as_array(value, name)[()]
        return super().operand(value, name)

    def constant(self, array: Array) -> Array:
        placed = transfer.to_device(array, self.stream)
        self.use(placed, "")
        return placed

    def mirrored(self, array: Array) -> Array:
        placed = self.empty(array.shape, array.dtype.newbyteorder("="))
        self.steps.append(partial(transfer.send, placed, array, self.stream))
        return placed

    def empty(self, shape: Shape, dtype: NumPyType, like: Array | None = None) -> Array:
        array = super().empty(shape, dtype, like)
        self._used[views.storage_of(array)] = True
        return array

    def copy(self, to: Array, source: Any) -> None:
        self.steps.append(transfer.converting_call(to, source, self.stream))

    def claim(self) -> None:
        _claim(self.stream, self._used)

    def replay(self) -> Step:
        self.claim()
        launches: list[Any] = [getattr(step, "_launch", NotImplemented) for step in self.steps]
        if NotImplemented in launches:
            return Steps(self.steps, self.turn, self.symbol, None)
        return self.stream._sequence([each for each in launches if each], self.steps)

    def bound(self, result: Any) -> BoundCall:
        self.settle()
        steps: list[Step] = [partial(_claim, self.stream, self._used), *self.steps]
        return Steps(steps, self.turn, self.symbol, result)


def _first_device(values: Iterable[Any], nested: bool = True) -> int | None:
    for value in values:
        if isinstance(value, (tuple, list)):
            of_arrays = nested and value and not isinstance(value[0], int | float | list)
            device = _first_device(value, nested=False) if of_arrays else None
        else:
            device = intake.device_of(value)
        if device is not None:
            return device
    return None


def locate(args: Sequence[Any], kwargs: dict[str, Any]) -> Site:
    """The GPU of the first argument that is on one, or else the CPU."""
    device, stream = _first_device((*args, *kwargs.values())), kwargs.get("stream")
    if device is None:
        refuse_stream(stream)
        return Site()
    return DeviceSite(as_stream(stream, device))
