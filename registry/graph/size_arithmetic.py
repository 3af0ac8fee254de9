"""Computes the small arrays that a model makes of its shapes, with sizes that are Taped.

Such an array has dtype object. Its elements are Python's numbers, or stand for them.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from registry.backends.interface import HOST
from registry.core.dtypes import Array, NumPyType, Shape, is_float, limits
from registry.core.tape import one_step, present, simplest, with_taped
from registry.dispatch import table
from registry.dispatch.op import definition_of, dispatcher_of
from registry.dispatch.traits import Role
from registry.graph.ir import OpNode, Value

#: A larger array is computed by a kernel at each run, as any other value is.
MOST_ELEMENTS = 64
_ARITHMETIC = {Role.ADD: operator.add, Role.SUBTRACT: operator.sub, Role.MULTIPLY: operator.mul}


def as_objects(numbers: Any, shape: Shape) -> Array:
    made = np.empty(len(numbers), object)
    for k, each in enumerate(numbers):  # NumPy must not ask a stand-in for its value
        made[k] = simplest(each)
    return made.reshape(shape)


def objects_of(array: Array) -> Array:
    numbers = array.astype(float) if is_float(array.dtype) else array
    return as_objects(numbers.ravel().tolist(), array.shape)


def array_of(dtype: NumPyType, shape: Shape, *numbers: Any) -> Array:
    return np.array(numbers, dtype).reshape(shape)


def results_of(node: OpNode, arrays: dict[Value, Array]) -> list[Array]:
    """The results of an op's node, from its inputs' elements."""
    if node.traits.role is Role.JOIN:
        return [np.concatenate([arrays[each] for each in node.operand], node.args["axis"])]
    if node.is_elementwise:
        [result] = node.outputs
        columns = zip(
            *(np.broadcast_to(k, result.shape).flat for k in arrays.values()), strict=True
        )
        made = [_element(node, dict(zip(arrays, each, strict=True))) for each in columns]
        return [as_objects(made, result.shape)]
    found = _called(node, {value: (each.shape, tuple(each.flat)) for value, each in arrays.items()})
    return [as_objects(own, value.shape) for own, value in zip(found, node.outputs, strict=True)]


def _element(node: OpNode, numbers: dict[Value, Any]) -> Any:
    """Plain arithmetic on ints is done on the tape, which then knows equal sizes for equal."""
    dtype = node.outputs[0].dtype
    first, *rest = [numbers[k] if type(k) is Value else k for k in node.args.values()]
    exact: Callable[..., Any] | None = _ARITHMETIC.get(node.traits.role)  # type: ignore[arg-type]
    if node.op is table.find("cast"):
        exact, rest = simplest, []
    elif node.op is table.find("floor_divide") and type(rest[0]) is int and rest[0]:
        exact = operator.floordiv
    if exact and dtype.kind == "i" and all(type(present(k)) is int for k in (first, *rest)):
        low, high = limits(dtype)
        if low <= (made := exact(first, *rest)) <= high:
            return made
    return _called(node, {value: ((), (each,)) for value, each in numbers.items()})[0][0]


def _called(node: OpNode, given: dict[Value, tuple[Shape, tuple[Any, ...]]]) -> Any:
    """The elements of each result, by one step of the tape that calls the op."""
    args, kwargs = node.arguments(lambda value: _Operand(value.dtype, *given[value]))
    frozen = _as_tuples(args), tuple((name, _as_tuples(each)) for name, each in kwargs.items())
    return _call(node.op, *frozen)


class _Operand(tuple[Any, ...]):
    """A dtype, a shape and the elements."""

    def __new__(cls, *parts: Any) -> "_Operand":
        return super().__new__(cls, parts)


def _as_tuples(given: Any) -> Any:
    if type(given) is np.ndarray:
        return _as_tuples(given.tolist())
    return tuple(map(_as_tuples, given)) if type(given) in (tuple, list) else given


@one_step
def _call(op: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Any:
    args, kwargs = with_taped(lambda k: array_of(k[0], k[1], *k[2]), (args, kwargs), _Operand)
    if (definition := definition_of(op)).builtin:
        made = dispatcher_of(op).runner(HOST.place).call(args, dict(kwargs))
    else:  # the importer's own formula, whose kernel is not worth compiling for this
        with np.errstate(all="ignore"):
            made = definition.function(*args, **dict(kwargs))
    results = made if isinstance(made, tuple | list) else [made]
    return tuple(tuple(objects_of(np.asarray(each)).flat) for each in results)
