"""Plans a node's launches once for all its sizes, and for all the nodes that are like it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from registry.backends.interface import Executor
from registry.backends.symbolic_array import Memory, SymbolicArray
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.keys import Layout, Precision
from registry.core.tape import CannotTape, Tape, Taped, simplest, with_taped
from registry.dispatch.op import Op, dispatcher_of
from registry.graph.ir import Movement, OpNode, Value
from registry.graph.weights import Weight
from registry.tensor.layout import LaidOutArray
from registry.tensor.site import Site
from registry.tensor.taped_site import LaunchTemplate, Preparation, TapedSite

#: A planner whose branches differ more often than this is run for each size instead.
MOST_TEMPLATES = 16
#: A planner that has failed on a tape this often is run for each size too.
_MOST_FAILURES = 2


class _Size(NamedTuple):
    """A size in a Signature: a factor times some of the call's variables."""

    factor: int
    variables: tuple[int, ...]


class _Position(NamedTuple):
    """Stands for one of a call's arrays among its arguments."""

    number: int


class ArrayType(NamedTuple):
    """Everything about a LaidOutArray but its address."""

    shape: Shape
    strides: Shape
    dtype: NumPyType
    is_writeable: bool
    layout: tuple[Layout, int, int, bool]

    @classmethod
    def of(cls, laid: LaidOutArray, is_constant: bool) -> "ArrayType":
        layout = laid.layout, laid.channels, laid.first_lane, laid.shares_last_block
        return cls(laid.array.shape, laid.array.strides, laid.dtype, not is_constant, layout)


class Signature(NamedTuple):
    """A node without its arrays' addresses or its sizes' values, so that like nodes share one."""

    op: Op | Movement
    #: Its args, kwargs and outputs, with a _Position for each array, and then those arrays' types.
    arguments: tuple[Any, ...]
    precision: Precision

    def emit(self, site: Site, size_of: Any, array_at: Callable[[int, ArrayType], Any]) -> None:
        """Add the call's launches to a site. Two functions give its sizes and its arrays."""
        *arguments, types = with_taped(size_of, self.arguments, _Size)
        laid = [LaidOutArray(array_at(k, own), *own.layout) for k, own in enumerate(types)]
        args, kwargs, outs = with_taped(lambda at: laid[at.number], arguments, _Position)
        if isinstance(self.op, Movement):
            site.move(outs[0], args[0])
            return
        site.op, site.precision = self.op.name, self.precision
        dispatcher_of(self.op).runner(site.place).emit(site, args, kwargs, outs)
        site.settle()

    def emit_for(
        self, site: Site, sizes: Sequence[int], array_at: Callable[[int, ArrayType], Array]
    ) -> None:
        """Plan the call on real arrays, for these values of its variables."""
        self.emit(site, partial(_evaluated, sizes), array_at)


def _evaluated(variables: Sequence[int], size: _Size) -> int:
    product = size.factor
    for k in size.variables:
        product *= variables[k]
    return product


def signature_of(
    node: OpNode, values: list[Value], types: list[ArrayType], precision: Precision
) -> tuple[Signature, tuple[int, ...]]:
    """A node's signature, and the register of each variable. `values` are its arrays."""
    positions = {value: _Position(k) for k, value in enumerate(values)}
    variables: dict[int, int] = {}

    def size(number: Taped) -> Any:
        if type(number := simplest(number)) is not Taped:
            return number
        own = (variables.setdefault(atom, len(variables)) for atom in number.atoms)
        return _Size(number.factor, tuple(own))

    if isinstance(node.op, Movement):
        args, kwargs = (positions[node.args["x"]],), dict[str, Any]()
    else:
        args, kwargs = node.arguments(positions.__getitem__)
    outs = tuple(positions[each] for each in node.outputs)
    arguments = with_taped(size, (args, kwargs, outs, types))
    return Signature(node.op, arguments, precision), tuple(variables)


def key_of(given: Any) -> Any:
    """A key for nested arguments. It is equal only for those that no planner could tell apart."""
    kind = type(given)
    if kind in (int, str, ArrayType) or given is None:
        return given
    if issubclass(kind, tuple | list):
        return kind, *map(key_of, given)
    if kind is dict:
        return kind, *((name, key_of(each)) for name, each in given.items())
    if kind is partial:
        return kind, given.func, key_of(given.args), key_of(given.keywords)
    if kind is float:
        return kind, given.hex()
    if isinstance(given, np.generic):
        return kind, given.tobytes()
    if isinstance(given, bool | str | type | np.dtype | Op):
        return kind, given
    return object()


class Templates:
    """The launch templates of one signature: one for each way that its planner has branched."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._recorded: list[LaunchTemplate] = []
        self._failures = 0

    def find(
        self, sizes: list[int], executor: Executor, weights: Sequence[Weight | None]
    ) -> tuple[LaunchTemplate, list[Any]] | None:
        """A template for these sizes, and its registers. None if there can be none.

        `weights` has the Weight, if any, of each array of some node with this signature.
        """
        for template in self._recorded:
            if (registers := template.tape.played(sizes)) is not None:
                return template, registers
        if len(self._recorded) >= MOST_TEMPLATES or self._failures >= _MOST_FAILURES:
            return None
        try:
            template, registers = self._record(sizes, executor, [None, *weights])
        except Exception:  # planning on real arrays gets past it, or else explains it
            self._failures += 1
            return None
        self._recorded.insert(0, template)
        return template, registers

    def _record(
        self, sizes: list[int], executor: Executor, weights: list[Weight | None]
    ) -> tuple[LaunchTemplate, list[Any]]:
        def prepare(wanted: Preparation) -> Array:
            weights.append(made := prepared(executor, weights, wanted))
            return made.placed(executor)

        def array_at(k: int, own: ArrayType) -> SymbolicArray:
            return SymbolicArray(
                Memory(k + 1), 0, own.shape, own.dtype, own.strides, own.is_writeable
            )

        tape = Tape(sizes)
        site = TapedSite(executor, tape, len(weights) - 1, prepare)
        self.signature.emit(site, partial(_evaluated, tape.inputs), array_at)  # type: ignore[arg-type]
        return site.template(), tape.registers


def prepared(executor: Executor, weights: Sequence[Weight | None], wanted: Preparation) -> Weight:
    """Make a preparation, given the Weight behind each earlier pointer."""
    if not (weight := weights[wanted.pointer]):
        raise CannotTape("the planner takes an array for a constant, and it is none")
    return weight.prepared(executor, wanted)
