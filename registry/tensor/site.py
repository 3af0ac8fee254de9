"""Where one call runs: it takes the arguments there, allocates there, and collects the steps."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.errors import ArgumentError, OutputTypeError
from registry.core.keys import Place
from registry.runtime.launcher import as_in_numpy
from registry.runtime.memory import Storage
from registry.runtime.native import native
from registry.runtime.stream import Stream, as_stream
from registry.tensor import intake, transfer, views
from registry.tensor.tensor import Tensor, refuse_stream

Step = Callable[[], object]


class BoundCall(Protocol):
    """A checked call. It keeps its arrays alive, reads them afresh each time, and returns `out`."""

    @property
    def symbol(self) -> str: ...

    def __call__(self) -> Any: ...


class _Steps:
    def __init__(self, steps: Sequence[Step], turn: Any, symbol: str, result: Any) -> None:
        self._steps, self._turn, self.symbol, self._result = steps, turn, symbol, result

    def __call__(self) -> Any:
        with self._turn:
            for step in self._steps:
                step()
        return self._result


class Site:
    """The CPU. Nothing runs, and nothing is written, until the bound call does."""

    place = Place.cpu
    stream: Stream | None = None
    #: For the native runtime; see templates/runtime/native.h.
    device: Any = None
    #: Held while the steps run.
    turn: Any = contextlib.nullcontext()

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.symbol = ""
        self.wraps = False  # the results are Tensors

    def view(self, value: Any, name: str, writes: bool = False) -> Array | None:
        """The value's own memory, if it is an array of some kind. It must be here."""
        array = intake.view(value, name, self.stream)
        if array is not None:
            self.wraps |= isinstance(value, Tensor)
            self.use(array, name, writes)
        return array

    def use(self, array: Array, name: str, writes: bool = False) -> None:
        here = self.stream.device if self.stream else None
        if (there := views.device_of(array)) != here:
            own, others = ("the CPU" if each is None else f"GPU {each}" for each in (there, here))
            raise ArgumentError(
                f"mixed places: {name} is on {own}, but other arguments are on {others}; "
                "move it with registry.asarray(..., place=...) or .to(...)"
            )

    def array(self, value: Any, name: str) -> Array:
        """A list or a number has no place of its own, and is brought here."""
        own = self.view(value, name)
        return (
            self.constant(intake.as_array(value, name))
            if own is None
            else intake.as_array(own, name)
        )

    def operand(self, value: Any, name: str) -> Any:
        """An array or a scalar. A Python number takes on the dtype of the arrays."""
        return value if type(value) in (int, float) else self.array(value, name)

    def output(self, value: Any, name: str) -> Array:
        array = self.view(value, name, writes=True)
        if array is None:
            raise OutputTypeError(f"{name} must be an array, not {type(value).__name__}")
        if not array.flags.writeable:
            raise ArgumentError(f"{name} is read-only; pass a writable array, or leave it out")
        if native().overlaps_itself(array):
            raise ArgumentError(
                f"{name} overlaps itself (its strides are {array.strides}); pass a copy"
            )
        return array

    def constant(self, array: Array) -> Array:
        """A host array that will not change, here."""
        return array

    def mirrored(self, array: Array) -> Array:
        """A host array, as it is at each run, here."""
        return array

    def empty(self, shape: Shape, dtype: NumPyType, like: Array | None = None) -> Array:
        array: Array = as_in_numpy(views.empty, shape, dtype, like, self.stream)
        return array

    def copy(self, to: Array, source: Any) -> None:
        """Add a step that converts and broadcasts an array or a NumPy scalar into `to`."""
        self.steps.append(partial(np.copyto, to, source, casting="unsafe"))

    def copy_of(self, array: Array, dtype: NumPyType | None = None, like: Any = None) -> Array:
        """A copy in native byte order that each run refreshes."""
        made = self.empty(array.shape, dtype or array.dtype.newbyteorder("="), like)
        self.copy(made, array)
        return made

    def launch(self, call: Any) -> None:
        self.steps.append(call)
        self.symbol = call.symbol

    def claim(self) -> None:
        """Order this call's work after whatever else has used its arrays."""

    def present(self, result: Any, out: Any) -> Any:
        """The result as users get it: their own objects for `out`, and Tensors for Tensors."""
        if isinstance(result, tuple | list):
            given = out if isinstance(out, tuple | list) else [out] * len(result)
            return type(result)(map(self.present, result, given))
        if isinstance(out, tuple):
            [out] = out
        if out is not None:
            return out
        return Tensor._of(result) if self.wraps and isinstance(result, np.ndarray) else result

    def bound(self, result: Any) -> BoundCall:
        only: Any = self.steps[0] if len(self.steps) == 1 else None
        if hasattr(only, "_result"):  # one native launch needs no Python around it
            only._result = result
            return only  # type: ignore[no-any-return]
        return _Steps(self.steps, self.turn, self.symbol, result)


def _claim(stream: Stream, used: dict[Storage, bool]) -> None:
    for storage, writes in used.items():
        storage.claim(stream._queue, writes)


class DeviceSite(Site):
    """One stream of one GPU."""

    place = Place.cuda
    stream: Stream

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.stream, self.turn, self.wraps = stream, stream._lock, True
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
        if isinstance(source, np.generic):
            source = self.constant(np.asarray(source))
        source = np.broadcast_to(source, to.shape, subok=True)
        self.steps.append(transfer.converting_call(to, source, self.stream))

    def claim(self) -> None:
        _claim(self.stream, self._used)

    def bound(self, result: Any) -> BoundCall:
        steps: list[Step] = [partial(_claim, self.stream, self._used), *self.steps]
        return _Steps(steps, self.turn, self.symbol, result)


def _first_device(values: Iterable[Any], nested: bool = True) -> int | None:
    for value in values:
        if isinstance(value, tuple | list):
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
