"""Records a call as a relocatable launch plan, which can then run on any arrays like its own.

The call is planned on placeholders: arrays whose memory is a read-only mapping that nothing
touches. Each pointer in the launches then shows which argument, result or temporary it is inside.
"""

import contextlib
import math
import mmap
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.array_utils import byte_bounds

from registry.backends.device_views import device_view, storage_of
from registry.backends.interface import HOST, Device, Executor
from registry.backends.native import native
from registry.core.dtypes import Array, NumPyType, Shape
from registry.tensor import transfer
from registry.tensor.layout import is_dense
from registry.tensor.site import Step
from registry.tensor.stand_in_site import StandInSite

_ALIGNMENT = 64
#: The bits of the number that stands for slot 0, as an int or a float. No size is so large.
_PLACEHOLDER_BITS = 0x4000_5EED_0000_0000


class NotReusable(Exception):
    """The call needs Python at each run, or its plan would hold more than its arguments show."""


class Recorded(NamedTuple):
    """A relocatable plan and what each run allocates. registry/native/replay.c reads it."""

    plan: Any
    arena_bytes: int
    container: type | None  # of the results; None for a lone array
    #: Each is an index among the call's arrays, or a dtype and the bytes of a shape and strides.
    results: tuple[Any, ...]
    #: The arrays that it reads and no call gives, which an output must not overlap either.
    constants: tuple[Array, ...]
    #: The dtype of each number that `derive` gives.
    derived: tuple[NumPyType, ...]
    #: The memory that keeping it takes.
    nbytes: int
    #: For a plan that serves many values of a call's numbers: see `CallNumbers.deriver`.
    derive: Callable[[Sequence[Any]], list[Any] | None] | None


class _Region(NamedTuple):
    """A range of addresses, and the address in it that its slot's value will stand for."""

    start: int
    end: int
    origin: int
    slot: int | None  # None for a constant, which does not move


class _Mapping:
    """The Allocation behind a placeholder for a device's array."""

    def __init__(self, home: Device, memory: Array) -> None:
        self.home, self._memory = home, memory

    def __getattr__(self, name: str) -> NoReturn:
        raise NotReusable  # planning would read its elements


def _placeholder(
    device: Device, shape: Shape, dtype: NumPyType, strides: Shape | None, before: int, size: int
) -> tuple[Array, _Region]:
    """An array that starts `before` bytes into a new mapping of `size` bytes."""
    try:
        memory = np.frombuffer(mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
    except OSError as error:
        raise NotReusable from error
    start = native().address(memory)
    if device == HOST:
        array = native().view(np.ndarray, memory, start + before, shape, strides, dtype)
    else:
        array = device_view(_Mapping(device, memory), start + before, shape, dtype, strides)
    return array, _Region(start, start + size, start + before, None)


class _PlaceholderExecutor(Executor):
    """Binds launches as another executor does, but has no memory."""

    def __init__(self, real: Executor) -> None:
        self.real, self.device, self.native_device = real, real.device, real.native_device
        #: Each allocation by its address. Holding the arrays keeps those addresses distinct.
        self.buffers: dict[int, tuple[Array, _Region]] = {}

    def empty(self, shape: Shape, dtype: NumPyType) -> Array:
        array, region = _placeholder(
            self.device, shape, dtype, None, 0, math.prod(shape) * dtype.itemsize
        )
        self.buffers[region.start] = array, region
        return array

    def upload(self, to: Array, source: Array) -> None:
        raise NotReusable

    def borrow(self, producer: Any, read: Callable[..., Array], writes: bool) -> Array:
        raise NotReusable

    def around_arguments(self, *launch: Any) -> tuple[Shape, Shape]:
        return self.real.around_arguments(*launch)


class RecordingSite(StandInSite):
    """A Site that allocates placeholders, and leaves every step to the plan."""

    executor: _PlaceholderExecutor

    def __init__(self, executor: Executor) -> None:
        super().__init__(_PlaceholderExecutor(executor))
        self._arguments: list[Array] = []
        self._inputs: dict[object, Array] = {}  # by the memory that each stands for
        self._constants: list[Array] = []
        self._regions: list[_Region] = []
        self._slots = 0
        self._scalar_slots: dict[int, int] = {}  # by their placeholders' bits

    def argument(self, like: Array, is_output: bool = False) -> Array:
        """A placeholder for the call's next array. An output that is an input shares that one's."""
        identity = native().address(like), like.dtype.num, like.shape, like.strides
        if is_output and like.size and identity in self._inputs:
            self._next_slot()
            self._arguments.append(array := self._inputs[identity].view())
            return array
        low, high = byte_bounds(like) if like.size else [native().address(like)] * 2
        before = native().address(like) - low
        array, region = _placeholder(
            self.executor.device, like.shape, like.dtype, like.strides, before, high - low
        )
        self._arguments.append(array)
        if not is_output:
            self._inputs.setdefault(identity, array)
        self._regions.append(region._replace(slot=self._next_slot()))
        return array

    def scalar(self, kind: type) -> Any:
        """A placeholder for the call's next run-time scalar, which is an int or a float."""
        bits = _PLACEHOLDER_BITS + self._slots
        self._scalar_slots[bits] = self._next_slot()
        return bits if kind is int else float(np.int64(bits).view(float))

    def _next_slot(self) -> int:
        self._slots += 1
        return self._slots - 1

    def array(self, value: Any, name: str) -> Array:
        if isinstance(value, list | tuple):  # it may hold placeholders, which it would copy
            raise NotReusable
        return super().array(value, name)

    def constant(self, array: Array) -> Array:
        if self.device:
            array = transfer.copied(array, self.executor.real)
        self._constants.append(array)
        self._regions.append(_Region(*byte_bounds(array), 0, None))
        return array

    def mirrored(self, array: Array) -> Array:
        if self.device:  # each run must upload it again
            raise NotReusable
        return self.constant(array)

    def check_flags(self, flags: Array, check: Step) -> None:
        """A run that sets a flag stops there, and Python makes the whole call again."""
        if self.device:
            raise NotReusable
        entry = native().flag_test()
        self.steps.append(self.bind_words(entry, self.symbol, [0, flags.size], {0: flags}, None))

    @contextlib.contextmanager
    def now(self) -> Iterator[None]:
        yield

    def bound(self, result: Any) -> Any:
        if not self.device:
            return super().bound(result)
        self.settle()
        claims = tuple([(storage_of(each), False) for each in self._constants])
        return native().sequence(tuple(self.steps), self.symbol, result, self.device, claims)

    def recorded(self, plan: Any) -> Recorded:
        """Make the plan that was bound here relocatable."""
        launches, numbers = native().launches(plan), self.numbers
        if launches is NotImplemented or not self.is_reusable:
            raise NotReusable
        if numbers and numbers.parameters is None:  # the plan holds them as they were
            raise NotReusable
        result = native().result(plan)
        container = type(result) if isinstance(result, tuple | list) else None
        results = tuple(map(self._result, result if container else [result]))
        arena_bytes, slot = 0, self._next_slot()
        for _, region in self.executor.buffers.values():
            self._regions.append(region._replace(origin=region.start - arena_bytes, slot=slot))
            arena_bytes += -(-(region.end - region.start + 1) // _ALIGNMENT) * _ALIGNMENT
        self._regions.sort()
        patches = [
            (step, *patch)
            for step, (_, _, words, codes) in enumerate(launches)
            for patch in self._patches(memoryview(words).cast("q"), codes)
        ]
        native().make_relocatable(plan, np.array(patches, np.int64).tobytes(), self._constants)
        nbytes = sum(len(each[2]) for each in launches) + sum(c.nbytes for c in self._constants)
        derived, derive = (numbers.dtypes, numbers.deriver()) if numbers else ((), None)
        return Recorded(
            plan, arena_bytes, container, results, tuple(self._constants), derived, nbytes, derive
        )

    def _result(self, array: Array | None) -> Any:
        """How a run gets one result. A new one takes a slot, and has no part in the arena."""
        if array is None:  # the gradient of an array of integers
            return None
        given = next((k for k, each in enumerate(self._arguments) if each is array), None)
        if given is not None:
            return given
        if not isinstance(array, np.ndarray):
            raise NotReusable
        whole, region = self.executor.buffers.pop(native().address(array), (None, None))
        if whole is None or not region or whole.nbytes != array.nbytes or not is_dense(array):
            raise NotReusable
        self._regions.append(region._replace(slot=self._next_slot()))
        return array.dtype, struct.pack(f"{2 * array.ndim}q", *array.shape, *array.strides)

    def _patches(self, words: memoryview, codes: str) -> Iterator[tuple[int, int, int]]:
        """For each word of a struct that differs between runs: its index, a slot and an offset."""
        index = -1
        while (index := codes.find("P", index + 1)) >= 0:
            if address := words[index]:
                region = self._regions[bisect_right(self._regions, (address, math.inf)) - 1]
                if not region.start <= address <= region.end:
                    raise NotReusable
                if region.slot is not None:
                    yield index, region.slot, address - region.origin
        for index, bits in enumerate(words if self._scalar_slots else ()):
            if bits in self._scalar_slots:
                yield index, self._scalar_slots[bits], 0
