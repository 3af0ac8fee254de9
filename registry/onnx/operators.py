"""The table of ONNX operators. Each is a function that adds registry ops to a graph.

Its parameters are the context and the inputs, and its keyword-only ones are all the attributes that
it supports, so that no other can be ignored.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx

from registry.core.dtypes import Array, DType, NumPyType
from registry.core.errors import ArgumentError, DTypeError, ModelError, UnsupportedError
from registry.core.tape import pinned
from registry.graph.assembly import Assembler
from registry.graph.ir import Value, constant
from registry.onnx import formulas, limits

FIRST_OPSET = 7
_Attribute = onnx.AttributeProto
_AS_REAL = {_Attribute.INT: _Attribute.FLOAT, _Attribute.INTS: _Attribute.FLOATS}
_BY_ANNOTATION = {
    int: _Attribute.INT,
    int | None: _Attribute.INT,
    float: _Attribute.FLOAT,
    float | None: _Attribute.FLOAT,
    list[float] | None: _Attribute.FLOATS,
    list[str] | None: _Attribute.STRINGS,
    str: _Attribute.STRING,
    str | None: _Attribute.STRING,
}
#: The attributes of any other annotation that are not lists of integers.
_BY_NAME = {
    **dict.fromkeys(("min", "max", "value_float"), _Attribute.FLOAT),
    "value_floats": _Attribute.FLOATS,
    "value_int": _Attribute.INT,
    "value": _Attribute.TENSOR,
    **dict.fromkeys(("then_branch", "else_branch"), _Attribute.GRAPH),
}


@dataclass(eq=False, repr=False)
class Parts(Value):
    """One of ONNX's sequences, with the dtype of its items. It is no value of the Net."""

    items: list[Value] = field(default_factory=list)


@dataclass
class Context:
    """What an operator's function gets first. Calling it adds a call of a registry op."""

    assembler: Assembler
    opset: int
    outputs: int  # how many the node names
    #: The dtypes that the model gives the node's inputs. A half may arrive as a float32.
    dtypes: list[NumPyType]
    #: Converts a subgraph, which sees the values around the node, and gives its outputs.
    inline: Callable[[Any], list[Any]]

    def __call__(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.assembler.call(op, *args, **kwargs)

    def formula(self, function: formulas.Function, /, *arrays: Value | None, **options: Any) -> Any:
        """Add a call of a NumPy function, as a formula. Several results come as a list."""
        given = list(filter(None, arrays))
        is_small = all(k.constant is not None and k.size <= limits.LIST for k in given)
        if not is_small or math.prod(max(k.size, 1) for k in given) > limits.LIST**2:
            return self(formulas.op_of(function), *arrays, **options)
        made = formulas.on_constants(function, [k and k.constant for k in arrays], pinned(options))
        return list(map(constant, made)) if isinstance(made, tuple) else constant(made)

    def apply(self, function: formulas.Function, arrays: list[Value], *options: Any) -> Any:
        """Add a call of `function(*arrays, *options)`. Each set of options is a new formula."""
        return self.formula(formulas.of_arrays(function, len(arrays), *pinned(options)), *arrays)

    def reshape(self, x: Value, shape: Any) -> Value:
        return self.assembler.reshape(x, shape)

    def numbers(self, value: Value | None, otherwise: Any = None, most: int = limits.LIST) -> Any:
        """The values of an input that decides shapes, or else an older opset's attribute."""
        if value is None:
            return otherwise
        limits.check(value.size, most, f"the number of elements in {value.name!r}")
        return self.assembler.evaluate(value).ravel().tolist()

    def ints(self, value: Value | None, otherwise: Any = None, most: int = limits.LIST) -> Any:
        """The values of an input that must hold integers, as `numbers` gives them."""
        if value and value.size and value.dtype.kind not in "iu":
            raise DTypeError(f"{value.name!r} must hold integers, not {value.dtype}")
        return self.numbers(value, otherwise, most)

    def cast(self, x: Value, dtype: NumPyType) -> Value:
        return x if x.dtype == dtype else self("cast", x, dtype)

    def widened(self, x: Value) -> Value:
        """x, with integers and bools as int32 or int64, which all kernels take. A uint64 wraps."""
        is_wide = x.dtype.itemsize + (x.dtype.kind == "u") > 4
        return self.cast(x, np.dtype("i8" if is_wide else "i4")) if x.dtype.kind in "iub" else x

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == list(range(x.ndim)) else self("transpose", x, order)

    def zeros(self, shape: Any, dtype: NumPyType) -> Value:
        """A constant that takes no memory, and so can bring a formula some sizes."""
        return self.assembler.expand(constant(np.zeros((), dtype)), shape)

    def check_one_dtype(self, first: int = 0) -> None:
        """Refuse inputs, from the `first` on, that differ in dtype. ONNX promotes none."""
        if others := [each for each in self.dtypes[first:] if each != self.dtypes[first]]:
            raise DTypeError(
                f"its inputs are {self.dtypes[first]} and {others[0]}, and must have one dtype"
            )


@cache
def _parameters(convert: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(convert).parameters.values())[1:]


class Operator(NamedTuple):
    """An entry of the table: the function that converts an ONNX operator, and what it takes."""

    convert: Callable[..., Any]
    #: For attributes that may take only some values.
    allowed: dict[str, Collection[Any]]
    outputs: int | None
    #: Whether it does arithmetic, which it does on halves in float32.
    computes: bool
    #: The input whose dtype its floats have, or None if it chooses their dtype itself.
    like: int | None
    #: Given the attributes, names a combination of them that is not supported.
    objection: Callable[..., str | None] | None
    #: Whether its first input is a sequence.
    takes_sequence: bool

    def objections(self, attributes: dict[str, Any], inputs: int, outputs: int) -> Iterator[str]:
        parameters = _parameters(self.convert)
        named = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
        for name, value in attributes.items():
            if name not in named:
                yield f"attribute {name!r}"
            elif name in self.allowed and value not in list(self.allowed[name]):
                yield f"{name}={value!r:.40}"
        known = {name: each for name, each in attributes.items() if name in named}
        if self.objection and (combination := self.objection(**known)):
            yield combination
        variadic = any(each.kind == each.VAR_POSITIONAL for each in parameters)
        if not variadic and inputs > len(parameters) - len(named):
            yield f"{inputs} inputs"
        if self.outputs and outputs > self.outputs:
            yield f"{outputs} outputs"


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str,
    outputs: int | None = 1,
    computes: bool = True,
    like: int | None = 0,
    objection: Callable[..., str | None] | None = None,
    takes_sequence: bool = False,
    **allowed: Collection[Any],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register the decorated function for an ONNX operator. Options are an Operator's fields."""

    def declare(convert: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS[name] = Operator(
            convert, allowed, outputs, computes, like, objection, takes_sequence
        )
        return convert

    return declare


DTYPES = {
    code: dtype
    for code in onnx.helper.get_all_tensor_dtypes()
    if (dtype := np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))).name in DType.__members__
}


@cache
def _attribute_types(kind: str) -> dict[str, int]:
    """Each attribute's type, from the annotations, since ONNX's own schemas take 8 MiB to load."""
    return {
        each.name: _BY_ANNOTATION.get(each.annotation) or _BY_NAME.get(each.name, _Attribute.INTS)
        for each in _parameters(OPERATORS[kind].convert)
        if each.kind == each.KEYWORD_ONLY
    }


def check_attribute_type(kind: str, attribute: onnx.AttributeProto) -> None:
    """Refuse an attribute of the wrong type. Integers may stand for floats."""
    wanted = _attribute_types(kind).get(attribute.name, attribute.type)
    if wanted not in (attribute.type, _AS_REAL.get(attribute.type)):
        given, right = (_Attribute.AttributeType.Name(k).lower() for k in (attribute.type, wanted))
        raise ModelError(f"{kind}'s attribute {attribute.name!r} has type {given}, not {right}")


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise ArgumentError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def as_constant(array: Array) -> Value:
    if array.dtype not in DTYPES.values():
        raise UnsupportedError(f"dtype {array.dtype} is not supported")
    return constant(array)
