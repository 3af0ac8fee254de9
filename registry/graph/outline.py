"""A graph after the passes that do not weigh its sizes, for all the sizes that it holds for."""

from collections import deque
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from registry.backends.cpu.features import multiplies_bfloat16
from registry.backends.interface import Device
from registry.backends.native import native
from registry.backends.playback import Playback
from registry.core.dtypes import Array, Shape
from registry.core.keys import Place, Precision
from registry.core.tape import Tape, Taped, pinned, simplest
from registry.graph import weight_file
from registry.graph.assembly import Assembler, zeros
from registry.graph.executable import Executable, Registers
from registry.graph.ir import Net, Value
from registry.graph.passes import BY_SIZE, apply_passes
from registry.graph.source import Source
from registry.graph.templates import Templates
from registry.graph.weights import Weight, Weights
from registry.tensor import transfer

#: An Outline keeps so many Executables. The oldest goes first.
_MOST_EXECUTABLES = 16


def assembled(
    source: Source, device: Device, shapes: Mapping[str, Shape], arrays: Mapping[str, Array]
) -> tuple[Net, set[str]]:
    """The graph for these shapes, before any pass, and the inputs whose values it was made for."""
    net = Net(*device)
    net.inputs = {k: Value(k, shape, source.inputs[k].dtype) for k, shape in shapes.items()}
    assembler = Assembler(net, arrays)
    net.outputs = source.assemble(assembler)
    return net, assembler.static


def _choose_precision(net: Net, wanted: Precision) -> None:
    if wanted == Precision.exact:
        return
    if is_possible := net.place == Place.cpu and multiplies_bfloat16():
        net.precision = wanted
        note = "the steps whose symbols have bf16 multiply in bfloat16, and add in float32"
    elif net.place == Place.cpu:
        note = "no bfloat16 instructions can be used on this CPU, so it runs in float32"
    else:
        note = "only the CPU's kernels multiply in bfloat16, so it runs in float32"
    net.notes.append(("precision", is_possible, (note,)))


def contents(array: Array) -> tuple[Shape, bytes]:
    """An array's shape and bytes, as a key."""
    return array.shape, transfer.to_host(array).tobytes()


def _numbers(shapes: Mapping[str, Shape]) -> list[int]:
    """The inputs of an Outline's tape: the thread count, and then every size of every input."""
    return [native().threads(), *(size for shape in shapes.values() for size in shape)]


class Outline:
    """A graph that is assembled and optimized once for many sizes.

    Its tape has the arithmetic of the graph's shapes, and the branches that those took.
    """

    def __init__(
        self,
        source: Source,
        device: Device,
        passes: Sequence[str],
        precision: Precision,
        weights: Weights,
        shapes: Mapping[str, Shape],
        arrays: Mapping[str, Array],
        is_general: bool,
    ) -> None:
        """Assemble the graph. Unless it `is_general`, it holds for these shapes alone."""
        self._tape = tape = Tape(_numbers(shapes))
        self._ranks, sizes = list(map(len, shapes.values())), iter(tape.inputs[1:])
        taped: dict[str, Any] = {}
        for name, shape in shapes.items():
            declared = source.inputs[name].shape or [None] * len(shape)
            own = zip(declared, sizes, strict=False)
            taped[name] = tuple(size if fixed is None else fixed for fixed, size in own)
        self._net, static = assembled(
            source, device, taped if is_general else pinned(taped), arrays
        )
        _choose_precision(self._net, precision)
        #: The inputs whose values, and not only shapes, it was made for.
        self.static = {name: contents(arrays[name]) for name in static}
        self._is_only = not static and source.fixed_shapes() is not None
        self._later = [name for name in passes if name in BY_SIZE]
        stored = [each.constant for each in self._net.values if each.constant is not None]
        apply_passes(self._net, [name for name in passes if name not in BY_SIZE])
        weight_file.drop_pages(*stored)
        self._take_constants(None if self._is_only else weights, stored)
        self._pins = sum(type(simplest(each)) is not Taped for each in tape.inputs)
        self._played = Playback(tape)
        self._executables: deque[Executable] = deque(maxlen=_MOST_EXECUTABLES)

    @property
    def is_general(self) -> bool:
        """Whether it leaves free every size that the graph does."""
        return self._pins == 0

    def keep_only(self, executable: Executable) -> None:
        self._executables = deque([executable], _MOST_EXECUTABLES)

    def _take_constants(self, shared: Weights | None, stored: list[Array]) -> None:
        """Move each constant's contents to a Weight, which `shared` may have already."""
        values = [each for each in self._net.values if each.constant is not None]
        arrays: list[Array] = [*{id(each.constant): each.constant for each in values}.values()]  # type: ignore[list-item]
        weights = shared.for_arrays(arrays, stored) if shared else map(Weight, arrays)
        found = dict(zip(map(id, arrays), weights, strict=True))
        for value in values:
            value.weight, value.constant = (
                found[id(value.constant)],
                zeros(value.shape, value.dtype),
            )

    def executable_for(
        self,
        shapes: Mapping[str, Shape],
        arrays: Mapping[str, Array],
        templates: MutableMapping[object, Templates],
    ) -> tuple[Executable, Registers] | None:
        """Find or make what runs these inputs. None if this Outline does not hold for them."""
        if self._ranks != list(map(len, shapes.values())) or any(
            contents(arrays[name]) != own for name, own in self.static.items()
        ):
            return None
        numbers = _numbers(shapes)
        for executable in self._executables:
            if (registers := executable.tape.played(numbers)) is not None:
                self._executables.remove(executable)
                break
        else:
            if (registers := self._played.played(numbers)) is None:
                return None
            with self._tape.continued(registers):
                if not self._is_only:
                    pinned(self._tape.inputs[0])  # planners share out work by the thread count
                net = self._net.copy(simplest)
                apply_passes(net, self._later)
                executable = Executable(net, self._tape, templates, self._is_only)
                registers = self._tape.registers
        self._executables.appendleft(executable)
        return executable, registers
