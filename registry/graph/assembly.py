"""Adds calls to a Net, finding each result's type from the op's own checks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from registry.backends import loader
from registry.backends.interface import HOST
from registry.backends.symbolic_array import Memory, SymbolicArray
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.errors import ArgumentError, RegistryError
from registry.core.tape import Taped, pinned, same, simplest, varying
from registry.dispatch import arguments, table
from registry.dispatch.op import Op, definition_of, dispatcher_of, formula_of, traits_of
from registry.dispatch.runner import Inferred
from registry.dispatch.templated import TemplateDefinition
from registry.graph import size_arithmetic
from registry.graph.ir import COPY, RESHAPE, VIEW, Movement, Net, OpNode, Value, constant
from registry.graph.size_arithmetic import objects_of
from registry.tensor import intake, transfer
from registry.tensor.layout import LaidOutArray

#: The most elements of a run-time input that may decide a shape, an axis or an index.
MAX_STATIC = 4096
_ZEROS = bytes(16)


class NeedsValues(RegistryError):
    """The graph's shapes depend on an input's values, which are not known yet."""


def zeros(shape: Shape, dtype: NumPyType) -> Array:
    """A read-only array that takes no memory."""
    return np.ndarray(shape, dtype, _ZEROS, 0, (0,) * len(shape))


def phantom(value: Value) -> Any:
    """An array of the value's shape and dtype that takes no memory, for an op's checks."""
    if Taped in map(type, shape := tuple(map(simplest, value.shape))):
        return SymbolicArray(Memory(), 0, shape, value.dtype)
    return zeros(shape, value.dtype)


def varies(node: OpNode) -> bool:
    """Whether a node's arguments, or the shapes of its results, follow from the inputs' sizes."""
    return bool(varying([node.args, [each.shape for each in node.outputs]]))


def broadcast_shapes(*shapes: Shape) -> Shape:
    if any(size < 0 for shape in shapes for size in shape):
        raise ArgumentError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return arguments.broadcast([("one is", shapes[0]), *(("another is", k) for k in shapes[1:])])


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
            alike = any(same(k.shape, result.shape) and k.dtype == value.dtype for k in others)
            if alike and value.dtype.kind != "b":
                number = value.constant.ravel()[0]
                args[name] = int(number) if value.dtype.kind in "iu" else float(number)
    return args


def _inferred(call: OpNode) -> tuple[Op, Inferred]:
    """Return the op, with the traits that hold for this call, and the types of its results."""
    assert isinstance(call.op, Op)
    dispatcher, arguments = dispatcher_of(call.op), call.arguments(phantom)
    try:
        inferred = dispatcher.runner(HOST.place).infer(*arguments)
        return dispatcher.for_call(*arguments), inferred
    except Exception:
        if not varying(numbers := [call.args, [each.shape for each in call.inputs]]):
            raise
    call.args.update(pinned(numbers)[0])  # with ints it gets past that, or else explains it
    return _inferred(call)


class Assembler:
    """Builds a Net. `given` holds the inputs' arrays, for shapes that depend on their values."""

    def __init__(self, net: Net, given: Mapping[str, Array]) -> None:
        self.net, self._given = net, given
        #: The inputs whose values, and not only shapes, this Net was made for.
        self.static: set[str] = set()
        #: For the nodes that are added next.
        self.name = ""
        self._known: dict[Value, Array] = {}
        #: The values that nodes make of constants alone.
        self._fixed: set[Value] = set()
        #: For the small values that follow from sizes: their elements, of which some are Taped.
        self._elements: dict[Value, Array] = {}

    def _add(
        self, op: Op | Movement, args: dict[str, Any], types: Sequence[tuple[Shape, NumPyType]]
    ) -> OpNode:
        names = [self.name if len(types) == 1 else f"{self.name}[{k}]" for k in range(len(types))]
        outputs = [
            Value(name, tuple(map(simplest, shape)), dtype)
            for name, (shape, dtype) in zip(names, types, strict=True)
        ]
        node = self.net.add(OpNode(op, args, outputs, self.name))
        if all(map(self._is_fixed, node.inputs)) and not varies(node):
            self._fixed.update(outputs)
        return node

    def _is_fixed(self, value: Value) -> bool:
        return value.constant is not None or value in self._fixed

    def call(self, op: Op | str, /, *args: Any, **kwargs: Any) -> Any:
        """Add a call, with any arrays as constants. Return its Value, or a list for several."""
        op = table.find(op)
        traits, parameters = dispatcher_of(op).current().traits, op.__signature__.parameters
        named = arguments.match(op.name, op.__signature__, args, kwargs)
        if (named.pop("out"), named.pop("stream")) != (None, None):
            raise ArgumentError("a graph places its own results; leave out= and stream= out")
        named |= {k: pinned(named[k]) for k in traits.arrays if type(named[k]) is Taped}
        numbers = {name for name in traits.arrays if type(named[name]) in (int, float)}
        weak = numbers if traits.takes_numbers and len(numbers) < len(traits.arrays) else ()
        for name, each in named.items():
            if name in traits.lists and isinstance(each, list | tuple):
                named[name] = [self.value(part, name) for part in each]
            elif name in traits.arrays:
                is_absent = each is None and parameters[name].default is None
                named[name] = each if is_absent or name in weak else self.value(each, name)
            elif isinstance(each, Value):
                array = self.evaluate(each)
                named[name] = array.tolist() if each in self._elements else array
            elif name in traits.ops and isinstance(each, Op | str):
                given = table.find(each)
                named[name] = partial(given) if traits_of(given).elementwise else given
        if traits.as_elementwise:
            return self.call(traits.as_elementwise, *self._arranged(op, list(named.values())))
        if varying(named) and not isinstance(definition_of(op), TemplateDefinition):
            named = pinned(named)  # a formula's numbers are not taped
        op, (types, many) = _inferred(OpNode(op, named, [], ""))
        node = self._add(op, named, types)
        if node.is_elementwise:
            self.net.change(node, op, with_numbers(node))
        results = self._from_sizes(node) or node.outputs
        return results if many else results[0]

    def _from_sizes(self, node: OpNode) -> list[Value] | None:
        """If a node only does arithmetic on a few sizes, drop it and return its results."""
        inputs = node.inputs
        if self._elements.keys().isdisjoint(inputs) or varies(node):
            return None
        if not all(each in self._elements or self._is_fixed(each) for each in inputs):
            return None
        if any(k.size > size_arithmetic.MOST_ELEMENTS for k in (*inputs, *node.outputs)):
            return None
        arrays = {
            each: self._elements[each]
            if each in self._elements
            else objects_of(self.evaluate(each))
            for each in inputs
        }
        results = size_arithmetic.results_of(node, arrays)
        self.net.remove(node)
        return [self._holding(k, y.dtype) for k, y in zip(results, node.outputs, strict=True)]

    def _holding(self, elements: Array, dtype: NumPyType) -> Value:
        """A small Value with these elements: a constant, unless some follow from the sizes."""
        numbers = tuple(map(simplest, elements.flat))
        make = partial(size_arithmetic.array_of, dtype, elements.shape)
        if Taped not in map(type, numbers):
            return constant(make(*numbers), self.name)
        value = Value(self.name, elements.shape, dtype, computed=(make, numbers))
        self._elements[value] = elements
        return value

    def _arranged(self, op: Op, values: list[Any]) -> list[Any]:
        """An arranged formula's operands, reshaped so that they broadcast."""
        arrays, arrange = len(traits_of(op).arrays), formula_of(op).function
        shapes = [getattr(each, "shape", ()) for each in values[:arrays]]
        return [
            self.reshape(values[k], shape) if isinstance(values[k], Value) else values[k]
            for k, shape in arrange(*shapes, *values[arrays:]).inputs
        ]

    def value(self, given: Any, name: str) -> Value:
        """An argument as a Value. Anything else becomes a constant."""
        if isinstance(given, Value):
            return given
        array = intake.as_array(given, name)
        return constant(array.astype(array.dtype.newbyteorder("="), copy=False), name)

    def _view(
        self, op: Movement, x: Value, shape: Shape, /, view: Callable[[Array], Array], **how: Any
    ) -> Value:
        """Add a node that gives `view(x)`, with no copy. The view of a constant is a constant."""
        is_fixed = not varying([shape, how])
        if is_fixed and x.constant is not None:
            return constant(view(x.constant), x.name)
        if is_fixed and x in self._elements and math.prod(shape) <= size_arithmetic.MOST_ELEMENTS:
            return self._holding(view(self._elements[x]), x.dtype)
        [made] = self._add(op, {"x": x, **how}, [(shape, x.dtype)]).outputs
        made.parent, made.view = x, lambda laid: LaidOutArray(view(laid.array))
        return made

    def _copied(self, view: Value) -> Value:
        """Add a contiguous copy of a view, which is what nodes expect of their inputs."""
        if not view.parent:
            return view
        return self._add(COPY, {"x": view}, [(view.shape, view.dtype)]).outputs[0]

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        """Add a view in another shape, as every plain value is contiguous. One size may be -1."""
        sizes = tuple(simplest(k) if type(k) is Taped else int(k) for k in shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and x.size % known == 0:
            sizes = tuple(x.size // known if size == -1 else size for size in sizes)
        if math.prod(sizes) != x.size or any(size < 0 for size in sizes) or len(sizes) > 32:
            raise ArgumentError(f"shape {x.shape} cannot be reshaped to {sizes}")
        if same(sizes := tuple(map(simplest, sizes)), x.shape):
            return x
        return self._view(RESHAPE, x, sizes, lambda array: array.reshape(sizes), shape=sizes)

    def slice(self, x: Value, index: tuple[slice, ...]) -> Value:
        key: Any = (*index, ...)
        shape = SymbolicArray(Memory(), 0, x.shape, x.dtype)[key].shape
        return self._copied(self._view(VIEW, x, shape, lambda array: array[key], index=index))

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        """Add a copy of x that is broadcast to a shape."""
        sizes = tuple(shape)
        if broadcast_shapes(x.shape, sizes) != sizes:
            raise ArgumentError(f"shape {x.shape} does not broadcast to {sizes}")
        if same(sizes, x.shape):
            return x
        view = partial(np.broadcast_to, shape=sizes, subok=True)
        return self._copied(self._view(VIEW, x, sizes, view))

    def sizes(self, sizes: Sequence[int]) -> Value:
        """A vector of int64 that holds some sizes."""
        return self._holding(size_arithmetic.as_objects(sizes, (len(sizes),)), np.dtype(np.int64))

    def computed(
        self, make: Callable[..., Array], numbers: tuple[Any, ...], shape: Shape, dtype: NumPyType
    ) -> Value:
        """The array that a pure function makes of some numbers. It is made once for each size."""
        if not (varying(numbers) and loader.can_compile(self.net.place)):
            return constant(make(*pinned(numbers)))  # so what follows from it needs no kernel
        return Value(self.name, tuple(map(simplest, shape)), dtype, computed=(make, numbers))

    def evaluate(self, value: Value) -> Array:
        """Compute a value's array now, because a shape or an index depends on it.

        One that is made of a few sizes has dtype object.
        """
        if value in self._elements:
            return self._elements[value]
        pending = [value]
        while pending:
            own = pending[-1]
            if own.constant is not None or own in self._known:
                self._known.setdefault(own, own.constant)  # type: ignore[arg-type]
                pending.pop()
            elif own.computed:
                self._known[own] = own.computed[0](*pinned(own.computed[1]))
            elif own.producer is None:
                self._known[own] = self._static_input(own)
            elif waiting := [each for each in own.producer.inputs if each not in self._known]:
                pending += waiting
            else:
                node = replace(own.producer, args=pinned(own.producer.args))
                results = run_now(node, self._known.__getitem__)
                self._known.update(zip(node.outputs, results, strict=True))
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
