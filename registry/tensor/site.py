"""Where one call runs: it takes the arguments there, allocates there, and collects the steps."""

import contextlib
import struct
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from registry.backends.device_views import device_of, start_of
from registry.backends.interface import (
    HOST,
    Executor,
)
from registry.backends.launcher import as_in_numpy
from registry.backends.native import native
from registry.codegen.recipe import Recipe, struct_format
from registry.core import settings
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.errors import ArgumentError, OutputTypeError
from registry.core.keys import Layout, Precision
from registry.tensor import intake, versions
from registry.tensor.copying import Copier
from registry.tensor.layout import LaidOutArray, as_laid, empty_in_order
from registry.tensor.tensor import Tensor, laid_of

Step = Callable[[], object]


class BoundCall(Protocol):
    """A checked call. It keeps its arrays alive, reads them afresh each time, and returns `out`."""

    @property
    def symbol(self) -> str: ...

    def __call__(self) -> Any: ...


class Steps:
    """A bound call that runs its steps from Python, since not all of them are launches."""

    def __init__(self, steps: Sequence[Step], lock: Any, symbol: str, result: Any) -> None:
        self._steps, self._lock, self.symbol, self.result = steps, lock, symbol, result

    def __call__(self) -> Any:
        with self._lock:
            for step in self._steps:
                step()
        return self.result


def result_of(call: BoundCall) -> Any:
    """What a bound call returns, without running it."""
    return native().result(call) if native().is_plan(call) else call.result  # type: ignore[attr-defined]


class Site:
    """Where a call is planned: on the host, unless a subclass says otherwise.

    A runner reads the arguments through it, allocates results and temporaries, and adds steps.
    Nothing runs, and nothing is written, until the bound call does.
    """

    place = HOST.place
    executor: Executor = HOST.executor()
    #: For the native runtime; see registry/native/native.h.
    device: Any = None
    #: Whether it plans for later runs, where read-only arrays are fixed and each copy is a kernel.
    plans = False
    #: What the factors of products and convolutions may be rounded to.
    precision = Precision.exact
    #: Whether a recorded plan would do for any later call with the same signature.
    is_reusable = True
    #: The call's CallNumbers, if the plan is being recorded for any values of them.
    numbers: Any = None
    #: What `prepared` has made, and from what, if calls for other shapes may need the same.
    packed: MutableMapping[object, tuple[Array, Array]] | None = None
    #: Held while the steps run.
    lock: Any = contextlib.nullcontext()

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.symbol = ""
        self.wraps = False  # the results are Tensors
        self.op = "asarray"
        self.copier = Copier(self.executor)
        self._owed: list[tuple[LaidOutArray, LaidOutArray]] = []  # copies that end the call
        self._layouts: dict[Shape, Layout] = {}  # of the inputs that were read as plain

    def view(self, value: Any, name: str, writes: bool = False) -> Array | None:
        """The value's own memory, if it is an array of some kind. It must be here."""
        if isinstance(value, (Tensor, LaidOutArray)) and value.layout != Layout.plain:
            laid = self.laid(value, name, writes)
            if writes:
                return (
                    self.on_the_way_to(laid, Layout.plain, name).array if laid.block else laid.array
                )
            self.note_layout(laid)
            return self.unblocked(laid, name)
        array = (
            value.array
            if isinstance(value, LaidOutArray)
            else intake.view(value, name, self.executor, writes)
        )
        if array is not None:
            self.wraps |= isinstance(value, Tensor)
            self.use(array, name, writes)
        return array

    def laid(self, value: Any, name: str, writes: bool = False) -> LaidOutArray:
        """Read an argument as a LaidOutArray, for an op that can work in any layout."""
        if type(value) is np.ndarray and not (writes or self.device):
            return LaidOutArray(intake.check_dtype(value, name))
        if not isinstance(value, (Tensor, LaidOutArray)) or value.layout == Layout.plain:
            return LaidOutArray(self.output(value, name) if writes else self.array(value, name))
        laid = laid_of(value) if isinstance(value, Tensor) else value
        self.wraps |= isinstance(value, Tensor)
        self.use(laid.array, name, writes)
        if not writes:
            intake.check_dtype(laid.array, name)
        return laid

    def use(self, array: Array, name: str, writes: bool = False) -> None:
        """Refuse an array that is on another device, and note that the call uses it."""
        if (there := device_of(array)) != (here := self.executor.device):
            raise ArgumentError(
                f"mixed places: {name} is on {there}, but other arguments are on {here}; "
                "move it with registry.asarray(..., place=...) or .to(...)"
            )

    def array(self, value: Any, name: str) -> Array:
        """Read an argument as an array. A list or a number has no place, and is brought here."""
        own = self.view(value, name)
        return (
            self.constant(intake.as_array(value, name))
            if own is None
            else intake.as_array(own, name)
        )

    def operand(self, value: Any, name: str) -> Any:
        """An array or a scalar. A Python number takes on the dtype of the arrays."""
        return value if type(value) in (int, float, complex) else self.array(value, name)

    def laid_operand(self, value: Any, name: str) -> Any:
        has_layout = isinstance(value, (Tensor, LaidOutArray))
        return self.laid(value, name) if has_layout else as_laid(self.operand(value, name))

    def output(self, value: Any, name: str) -> Array:
        """Read an argument that the call is to write to."""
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
        """Bring here a host array that will not change."""
        return array

    def mirrored(self, array: Array) -> Array:
        """Bring here a host array that may change, and so is read afresh at each run."""
        return array

    def reachable(self, array: Array, name: str, slot: int) -> Array:
        """An array that is here already, or a host array in the executor's buffer `slot`."""
        self.use(array, name)
        return array

    def empty(self, shape: Shape, dtype: NumPyType, like: Array | None = None) -> Array:
        array: Array = as_in_numpy(empty_in_order, shape, dtype, like, self.executor)
        return array

    def copy(self, to: Array, source: Any) -> None:
        """Add a step that converts an array of the same shape, or a NumPy scalar, into `to`."""
        if self.plans and to.dtype == source.dtype:
            self.steps.append(self.copier.call(to, source))
            return
        self.steps.append(partial(np.copyto, to, source, casting="unsafe"))

    def copy_of(self, array: Array, dtype: NumPyType | None = None, like: Any = None) -> Array:
        """A copy in native byte order that each run refreshes."""
        made = self.empty(array.shape, dtype or array.dtype.newbyteorder("="), like)
        self.copy(made, array)
        return made

    def laid_empty(self, shape: Shape, dtype: NumPyType, layout: Layout) -> LaidOutArray:
        """Allocate a tensor in a layout. Its padding is zero, and every kernel must leave it so."""
        laid: LaidOutArray = as_in_numpy(LaidOutArray.empty, shape, dtype, layout, self.executor)
        self.use(laid.array, "", writes=True)
        if (padding := laid.padding) is not None:
            self.clear(padding)
        return laid

    def clear(self, array: Array) -> None:
        """Zero some memory that this call has allocated, before any step runs."""
        array[...] = 0

    def zero_padding(self, laid: LaidOutArray) -> None:
        if (padding := laid.padding) is not None:
            self.steps.append(self.copier.call(padding, laid.dtype.type(0)))

    def move(self, to: LaidOutArray, source: LaidOutArray) -> None:
        if source.dtype != to.dtype:
            source = source.holding(self.copy_of(source.array, to.dtype, like=source.array))
        self.steps += self.copier.calls(to, source)

    def in_layout(self, laid: LaidOutArray, layout: Layout, name: str) -> LaidOutArray:
        """The tensor if it has this layout, or else a copy that each run refreshes."""
        if laid.layout == layout and laid.is_whole:
            return laid
        self._log_reorder(name, laid, laid.layout, layout)
        made = self.laid_empty(laid.shape, laid.dtype.newbyteorder("="), layout)
        self.move(made, laid)
        return made

    def unblocked(self, laid: LaidOutArray, name: str) -> Array:
        return (self.in_layout(laid, Layout.plain, name) if laid.block else laid).array

    def on_the_way_to(self, result: LaidOutArray, layout: Layout, name: str) -> LaidOutArray:
        """A tensor to write, which is copied into `result` when the call ends."""
        self._log_reorder(name, result, layout, result.layout)
        made = self.laid_empty(result.shape, result.dtype, layout)
        self._owed.append((result, made))
        return made

    def note_layout(self, value: Any) -> None:
        """Note an input's layout, which a plain result of the same shape is then converted to."""
        if isinstance(value, LaidOutArray):
            self._layouts.setdefault(value.shape, value.layout)

    def _log_reorder(self, name: str, laid: LaidOutArray, start: Layout, end: Layout) -> None:
        if start != end and laid.shape[2:] != (1, 1) and settings.is_verbose():
            settings.log(f"{self.op} reorders {name} {laid.shape} from {start} to {end}")

    @contextlib.contextmanager
    def now(self) -> Iterator[None]:
        """A context whose steps run at once, and are no part of the bound call."""
        later, self.steps, symbol = self.steps, [], self.symbol
        yield
        with self.lock:
            self.claim()
            for step in self.steps:
                step()
        self.steps, self.symbol = later, symbol

    def once_if(self, fixed: bool) -> contextlib.AbstractContextManager[None]:
        """A context whose steps run at once if their inputs are `fixed`, and else at each run."""
        return self.now() if fixed else contextlib.nullcontext()

    def prepared(self, make: "Callable[[Site, Array], Array]", array: Array, key: object) -> Array:
        """Make something of an array that never changes, now and only once for each `key`."""
        name = start_of(array), array.shape, array.strides, array.dtype, key
        if self.packed is not None and name in self.packed:
            self.use(made := self.packed[name][0], "")
            return made
        with self.now():
            made = make(self, array)
        if self.packed is not None:
            self.packed[name] = made, array  # which keeps its address from being used again
        return made

    def table(self, make: Callable[..., Array], *numbers: Any) -> Array:
        """The constant that a pure function makes of some sizes."""
        return self.constant(make(*numbers))

    def bind_struct(self, entry: int, symbol: str, recipe: Recipe, values: Any) -> Any:
        """A call of a template's kernel."""
        module, codes = native(), struct_format(values.__class__)
        before, after = self.executor.around_arguments(recipe, values, len(codes))
        codes = "q" * len(before) + codes + "q" * len(after)
        packed = module.pack((before, values, after), codes)
        return module.bind_packed(entry, symbol, packed, codes, values, self.device)

    def bind_words(
        self, entry: int, symbol: str, words: list[int], pointers: dict[int, Array], held: Any
    ) -> Any:
        """A call of a kernel. The words that `pointers` names are offsets into its arrays."""
        module, codes = native(), ["q"] * len(words)
        for k, array in pointers.items():
            words[k] += module.address(array)
            codes[k] = "P"
        packed = struct.pack(f"{len(words)}q", *words)
        return module.bind_packed(entry, symbol, packed, "".join(codes), held, self.device)

    def launch(self, call: Any) -> None:
        self.steps.append(call)
        self.symbol = call.symbol

    def check_flags(self, flags: Array, check: Step) -> None:
        """Add a step that has nothing to do unless one of some bools is true."""
        self.steps.append(check)

    def claim(self) -> None:
        """Order this call's work after whatever else has used its arrays."""

    def check_lasting(self) -> None:
        """Refuse to bind a call for later runs if the work that prepares it would not be done."""

    def present(self, result: Any, out: Any) -> Any:
        """End a call that has run, and return its result as users get it."""
        if out is not None:
            versions.mark_written(versions.torch_tensors(out))
        return self._presented(result, out)

    def present_later(self, result: Any, out: Any) -> BoundCall:
        """The steps as one call, whose every run returns its result as users get it."""
        if out is not None and (tensors := versions.torch_tensors(out)):
            self.steps.append(partial(versions.mark_written, tensors))
        return self.bound(self._presented(result, out))

    def _presented(self, result: Any, out: Any) -> Any:
        """The result as users get it: their own objects for `out`, and Tensors for Tensors."""
        if isinstance(result, (tuple, list)):
            given = out if isinstance(out, (tuple, list)) else [out] * len(result)
            return type(result)(map(self._presented, result, given))
        if isinstance(out, tuple) or (isinstance(out, list) and out[0] is None):
            [out] = out
        if out is not None:
            return out
        if isinstance(result, np.ndarray) and self._layouts.get(result.shape, "plain") != "plain":
            plain = LaidOutArray(result)
            result = self.laid_empty(plain.shape, plain.dtype, self._layouts[plain.shape])
            self._owed.append((result, plain))
        if isinstance(result, (np.ndarray, LaidOutArray)):
            return Tensor(as_laid(result)) if self.wraps else as_laid(result).array
        return result

    def settle(self) -> None:
        """Add the copies that `on_the_way_to` has promised."""
        while self._owed:
            self.move(*self._owed.pop())

    def replay(self) -> Step:
        """The steps alone, for an Executor to `run`."""
        return self.bound(None)

    def bound(self, result: Any) -> BoundCall:
        self.settle()
        whole: BoundCall = native().sequence(tuple(self.steps), self.symbol, result)
        return (
            Steps(self.steps, self.lock, self.symbol, result) if whole is NotImplemented else whole
        )
