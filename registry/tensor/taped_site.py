"""Records a call as a launch template, which gives its launches for other sizes and addresses."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.backends.device_views import Region
from registry.backends.interface import Executor
from registry.backends.launcher import as_in_numpy
from registry.backends.native import native
from registry.backends.playback import Playback
from registry.backends.symbolic_array import Address, Memory, SymbolicArray
from registry.backends.taped_launch import TapedLaunch, bind_words
from registry.codegen.recipe import Recipe, struct_format
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.tape import (
    CannotTape,
    Tape,
    Taped,
    call_on_tape,
    one_step,
    pinned,
    present,
    simplest,
)
from registry.tensor import transfer
from registry.tensor.site import Site
from registry.tensor.stand_in_site import StandInSite

#: A launch's first pointer is to the memory for temporaries. Those of the call's arrays follow.
SCRATCH = 0
_ALIGNMENT = 64


class Preparation(NamedTuple):
    """An array that is made once, from a region of the constant that an earlier pointer is to."""

    pointer: int
    region: Region
    make: Callable[[Site, Array], Array]
    key: object


class LaunchTemplate(NamedTuple):
    """A call's launches, for any sizes that its tape can be played on."""

    tape: Playback
    #: Each is a plan and its patches, for `native().filled`.
    launches: list[tuple[Any, bytes]]
    #: What the pointers after those of the call's arrays are to.
    preparations: list[Preparation]
    #: The pointers that any launch uses.
    pointers: set[int]
    #: The registers with the size of the scratch memory, and with the tables that launches read.
    scratch_bytes: int
    tables: list[int]


def table_on(executor: Executor, make: Callable[..., Array], *numbers: Any) -> Array:
    """The array that a function makes of some numbers, on an executor's device."""
    array: Array = as_in_numpy(make, *numbers)
    return (
        transfer.copied(array, executor) if executor.native_device else np.array(array, order="C")
    )


def address_of_table(table: Any) -> Any:
    """For `call_on_tape(table_on, ...)`, which may be an array or stand for one."""
    return (
        call_on_tape(native().address, table) if type(table) is Taped else native().address(table)
    )


class _ScratchExecutor(Executor):
    """Allocates stand-ins, which get their places in the scratch memory later."""

    def __init__(self, real: Executor) -> None:
        self.real, self.device, self.native_device = real, real.device, real.native_device
        self.allocated: dict[Memory, SymbolicArray] = {}

    def empty(self, shape: Shape, dtype: NumPyType) -> Any:
        memory = Memory(SCRATCH)
        self.allocated[memory] = SymbolicArray(memory, 0, shape, dtype)
        return self.allocated[memory]

    def upload(self, to: Array, source: Array) -> None:
        raise CannotTape("the planner writes an array")

    def borrow(self, producer: Any, read: Callable[..., Array], writes: bool) -> Array:
        raise CannotTape("the planner takes another library's array")


class TapedSite(StandInSite):
    """A Site whose arrays are SymbolicArrays. Its steps are TapedLaunches."""

    executor: _ScratchExecutor

    def __init__(
        self,
        executor: Executor,
        tape: Tape,
        arrays: int,
        prepare: Callable[[Preparation], Array],
    ) -> None:
        """The call has so many `arrays`. `prepare` makes an array for this very call."""
        super().__init__(_ScratchExecutor(executor))
        self._tape, self._arrays, self._prepare = tape, arrays, prepare
        self._preparations: list[Preparation] = []
        self._tables: list[int] = []
        self._starts: dict[Memory, int] = {}

    def use(self, array: Array, name: str, writes: bool = False) -> None:
        if type(array) is not SymbolicArray:  # type: ignore[comparison-overlap]
            raise CannotTape("the planner has an array of its own")

    def constant(self, array: Array) -> Any:
        return self._table(table_on(self.executor.real, np.asarray, array))

    def mirrored(self, array: Array) -> Any:
        return self.constant(array)  # a graph's formulas are frozen

    def table(self, make: Callable[..., Array], *numbers: Any) -> Any:
        return self._table(call_on_tape(table_on, self.executor.real, make, *numbers))

    def _table(self, table: Any) -> Any:
        self._tables.append(self._tape.hold(table))
        shape, dtype = _shape_of(table), present(table).dtype
        return SymbolicArray(Memory(), address_of_table(table), shape, dtype)

    @contextlib.contextmanager
    def now(self) -> Iterator[None]:
        before = len(self.steps)
        yield
        if len(self.steps) != before:
            raise CannotTape("the planner runs steps of its own")

    def prepared(self, make: Callable[[Site, Array], Array], array: Any, key: object) -> Any:
        if array.memory.pointer is None:  # a small table of the planner's own
            return make(self, array)
        region = pinned(Region(array.offset, array.shape, array.strides, array.dtype))
        wanted = Preparation(array.memory.pointer, region, make, pinned(key))
        made = self._prepare(wanted)
        self._preparations.append(wanted)
        memory = Memory(self._arrays + len(self._preparations))
        return SymbolicArray(memory, 0, made.shape, made.dtype, made.strides)

    def bind_struct(self, entry: int, symbol: str, recipe: Recipe, values: Any) -> Any:
        codes = struct_format(values.__class__)
        before, after = self.executor.real.around_arguments(recipe, values, len(codes))
        members = list(_members(values))
        for each in members:
            if type(each) is not SymbolicArray and isinstance(each, np.ndarray):
                self.use(each, "")
        codes = "q" * len(before) + codes + "q" * len(after)
        return bind_words(entry, symbol, [*before, *members, *after], codes, None, self.device)

    def bind_words(
        self, entry: int, symbol: str, words: list[Any], pointers: dict[int, Any], held: Any
    ) -> Any:
        for k, array in pointers.items():
            self.use(array, "")
            words[k] = Address(array.memory, array.offset + words[k])
        codes = "".join("P" if k in pointers else "q" for k in range(len(words)))
        return bind_words(entry, symbol, words, codes, None, self.device)

    def template(self, results: Sequence[Any] = ()) -> LaunchTemplate:
        """End the recording. The `results` that the call has allocated get the last pointers."""
        self.settle()
        temporaries, end = self.executor.allocated, 0
        for k, result in enumerate(results, 1 + self._arrays + len(self._preparations)):
            whole = temporaries.pop(result.memory)
            if result.offset or result.nbytes != whole.nbytes or not result.flags.c_contiguous:
                raise CannotTape("a result is not a whole array in C order")
            result.memory.pointer = k
        for memory, array in temporaries.items():
            self._starts[memory] = end
            end += array.nbytes + -array.nbytes % _ALIGNMENT
        steps: list[Any] = self.steps
        if any(type(each) is not TapedLaunch for each in steps):
            raise CannotTape("the call needs Python at each run")
        patches = [[self._patch(*word) for word in each.words] for each in steps]
        launches = [
            (each.plan, np.array(own, np.int64).tobytes())
            for each, own in zip(steps, patches, strict=True)
        ]
        pointers = {patch[1] for own in patches for patch in own} - {-1}
        scratch_bytes = self._tape.register_of(end)
        return LaunchTemplate(
            Playback(self._tape),
            launches,
            self._preparations,
            pointers,
            scratch_bytes,
            self._tables,
        )

    def _patch(self, word: int, value: Any) -> tuple[int, int, int, int]:
        """As native/playback.c reads it."""
        pointer = None
        if type(value) is Address:
            pointer, value = value.memory.pointer, value.offset + self._starts.get(value.memory, 0)
        value = simplest(value)
        register, number = (value.register, 0) if type(value) is Taped else (-1, value)
        return word, -1 if pointer is None else pointer, register, number


@one_step
def _shape_of(table: Array) -> Shape:
    return table.shape


def _members(values: Sequence[Any]) -> Iterator[Any]:
    for each in values:
        if issubclass(type(each), tuple):
            yield from _members(each)
        else:
            yield each
