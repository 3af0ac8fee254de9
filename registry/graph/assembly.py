"""Adds calls to a Net, finding each result's type from the op's own checks."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from registry.backends.interface import HOST
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.errors import ArgumentError, RegistryError
from registry.dispatch import arguments, table
from registry.dispatch.op import Op, dispatcher_of, formula_of, traits_of
from registry.graph.ir import COPY, RESHAPE, VIEW, Movement, Net, OpNode, Value, constant
from registry.graph.shapes import broadcast_shapes
from registry.tensor import intake, transfer
from registry.tensor.layout import LaidOutArray

#: The most elements of a run-time input that may decide a shape, an axis or an index.
MAX_STATIC = 4096


class NeedsValues(RegistryError):
    """The graph's shapes depend on an input's values, which are not known yet."""


def phantom(value: Value) -> Array:
    """An array with the value's shape and dtype that takes no memory."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def run_now(node: OpNode, array_of: Callable[[Value], Array]) -> list[Array]:
    """Compute a node's results now, on the CPU."""
    if isinstance(node.op, Op):
        args, kwargs = node.arguments(array_of)
        result = dispatcher_of(node.op).runner(HOST.place).call(args, kwargs)
        return list(result) if isinstance(result, tuple | list) else [result]
    source, view = array_of(node.args["x"]), node.outputs[0].view
    return [view(LaidOutArray(source)).array if view else np.array(source, order="C")]


def with_numbers(node: OpNode) -> dict[str, Any]:
    """An elementwise node's arguments, with a Python number for each constant that can be one."""
    args, [result] = dict(node.args), node.outputs
    for name, value in node.args.items():
        if isinstance(value, Value) and value.constant is not None and value.size == 1:
            others = [each for key, each in args.items() if key != name and isinstance(each, Value)]
            alike = any((each.shape, each.dtype) == (result.shape, value.dtype) for each in others)
            if alike and value.dtype.kind != "b":
                number = value.constant.ravel()[0]
                args[name] = int(number) if value.dtype.kind in "iu" else float(number)
    return args


class Assembler:
    """Builds a Net. `given` holds the inputs' arrays, for shapes that depend on their values."""

    def __init__(self, net: Net, given: Mapping[str, Array]) -> None:
        self.net, self._given = net, given
        #: The inputs whose values, and not only shapes, this Net was made for.
        self.static: set[str] = set()
        #: For the nodes that are added next.
        self.name = ""
        self._known: dict[Value, Array] = {}

    def _add(
        self, op: Op | Movement, args: dict[str, Any], types: Sequence[tuple[Shape, NumPyType]]
    ) -> OpNode:
        names = [self.name if len(types) == 1 else f"{self.name}[{k}]" for k in range(len(types))]
        outputs = [Value(name, *kind) for name, kind in zip(names, types, strict=True)]
        return self.net.add(OpNode(op, args, outputs, self.name))

    def call(self, op: Op | str, /, *args: Any, **kwargs: Any) -> Any:
        """Add a call, with any arrays as constants. Return its Value, or a list for several."""
        op = table.find(op)
        traits, parameters = dispatcher_of(op).current().traits, op.__signature__.parameters
        named = arguments.match(op.name, op.__signature__, args, kwargs)
        if (named.pop("out"), named.pop("stream")) != (None, None):
            raise ArgumentError("a graph places its own results; leave out= and stream= out")
        numbers = {name for name in traits.arrays if type(named[name]) in (int, float)}
        weak = numbers if traits.takes_numbers and len(numbers) < len(traits.arrays) else ()
        for name, each in named.items():
            if name in traits.lists and isinstance(each, list | tuple):
                named[name] = [self.value(part, name) for part in each]
            elif name in traits.arrays:
                is_absent = each is None and parameters[name].default is None
                named[name] = each if is_absent or name in weak else self.value(each, name)
            elif isinstance(each, Value):
                named[name] = self.evaluate(each)
            elif name in traits.ops and isinstance(each, Op | str):
                given = table.find(each)
                named[name] = partial(given) if traits_of(given).elementwise else given
        if traits.as_elementwise:
            return self.call(traits.as_elementwise, *self._arranged(op, list(named.values())))
        probe = OpNode(op, named, [], "")
        types, many = dispatcher_of(op).runner(HOST.place).infer(*probe.arguments(phantom))
        node = self._add(dispatcher_of(op).for_call(*probe.arguments(phantom)), named, types)
        if node.is_elementwise:
            self.net.change(node, op, with_numbers(node))
        return node.outputs if many else node.outputs[0]

    def _arranged(self, op: Op, values: list[Any]) -> list[Any]:
        """An arranged formula's operands, reshaped so that they broadcast."""
        arrays, arrange = len(traits_of(op).arrays), formula_of(op).function
        shapes = [getattr(each, "shape", ()) for each in values[:arrays]]
        return [
            self.reshape(values[k], shape) if isinstance(values[k], Value) else values[k]
            for k, shape in arrange(*shapes, *values[arrays:]).inputs
        ]

    def value(self, given: Any, name: str) -> Value:
        if isinstance(given, Value):
            return given
        array = intake.as_array(given, name)
        return constant(array.astype(array.dtype.newbyteorder("="), copy=False), name)

    def _view(
        self, op: Movement, x: Value, shape: Shape, /, view: Callable[[Array], Array], **how: Any
    ) -> Value:
        if x.constant is not None:
            return constant(view(x.constant), x.name)
        [made] = self._add(op, {"x": x, **how}, [(shape, x.dtype)]).outputs
        made.parent, made.view = x, lambda laid: LaidOutArray(view(laid.array))
        return made

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """Add a view in another shape, as every plain value is contiguous. One size may be -1."""
        sizes = tuple(map(int, shape))
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and x.size % known == 0:
            sizes = tuple(x.size // known if size == -1 else size for size in sizes)
        if math.prod(sizes) != x.size or min(sizes, default=0) < 0 or len(sizes) > 32:
            raise ArgumentError(f"shape {x.shape} cannot be reshaped to {sizes}")
        if sizes == x.shape:
            return x
        return self._view(RESHAPE, x, sizes, lambda array: array.reshape(sizes), shape=sizes)

    def slice(self, x: Value, index: tuple[slice, ...]) -> Value:
        key: Any = (*index, ...)
        shape = phantom(x)[key].shape
        part = self._view(VIEW, x, shape, lambda array: array[key])
        return (
            part
            if x.constant is not None
            else self._add(COPY, {"x": part}, [(shape, x.dtype)]).outputs[0]
        )

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        """Add a copy of x that is broadcast to a shape."""
        sizes = tuple(shape)
        if broadcast_shapes(x.shape, sizes) != sizes:
            raise ArgumentError(f"shape {x.shape} does not broadcast to {sizes}")
        if sizes == x.shape:
            return x
        whole = self._view(VIEW, x, sizes, lambda array: np.broadcast_to(array, sizes, subok=True))
        if x.constant is not None:
            return whole
        return self._add(COPY, {"x": whole}, [(sizes, x.dtype)]).outputs[0]

    def sizes(self, sizes: Sequence[int]) -> Value:
        """A vector of int64 that holds some sizes."""
        return constant(np.array(sizes, np.int64))

    def computed(
        self, make: Callable[..., Array], numbers: tuple[Any, ...], shape: Shape, dtype: NumPyType
    ) -> Value:
        """The constant that a function makes of some numbers."""
        return constant(make(*numbers))

    def evaluate(self, value: Value) -> Array:
        """Compute a value's array now, because a shape or an index depends on it."""
        pending = [value]
        while pending:
            own = pending[-1]
            if own.constant is not None or own in self._known:
                self._known.setdefault(own, own.constant)  # type: ignore[arg-type]
                pending.pop()
            elif own.producer is None:
                self._known[own] = self._static_input(own)
            elif waiting := [each for each in own.producer.inputs if each not in self._known]:
                pending += waiting
            else:
                results = run_now(own.producer, self._known.__getitem__)
                self._known.update(zip(own.producer.outputs, results, strict=True))
        return self._known[value]

    def _static_input(self, value: Value) -> Array:
        if value.size > MAX_STATIC:
            raise ArgumentError(
                f"a shape or an index depends on the values of input {value.name!r}, "
                f"which has more than {MAX_STATIC} elements"
            )
        if value.name not in self._given:
            raise NeedsValues(f"the shapes depend on the values of input {value.name!r}")
        self.static.add(value.name)
        return np.array(transfer.to_host(self._given[value.name]))
