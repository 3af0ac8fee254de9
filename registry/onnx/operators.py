"""The table of ONNX operators. Each is a function that adds registry ops to a graph.

Its parameters are the context and the inputs, and its keyword-only ones are all the attributes that
it supports, so that no other can be ignored.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from registry.core.dtypes import Array, NumPyType, listed
from registry.core.errors import ArgumentError, UnsupportedError
from registry.graph.assembly import Assembler
from registry.graph.ir import Value, constant


@dataclass
class Context:
    assembler: Assembler
    opset: int
    outputs: int  # how many the node names

    def __call__(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.assembler.call(op, *args, **kwargs)

    def reshape(self, x: Value, shape: Any) -> Value:
        return self.assembler.reshape(x, shape)

    def numbers(self, value: Value | None, otherwise: Any = None) -> Any:
        """An input that decides shapes, as a flat list. Older opsets have an attribute instead."""
        return otherwise if value is None else self.assembler.evaluate(value).ravel().tolist()

    def cast(self, x: Value, dtype: NumPyType) -> Value:
        return x if x.dtype == dtype else self("cast", x, dtype)


class Operator(NamedTuple):
    convert: Callable[..., Any]
    #: For attributes that may take only some values.
    allowed: dict[str, Collection[Any]]
    outputs: int | None

    def objections(self, attributes: dict[str, Any], inputs: int, outputs: int) -> Iterator[str]:
        parameters = list(inspect.signature(self.convert).parameters.values())[1:]
        named = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
        for name, value in attributes.items():
            if name not in named:
                yield f"attribute {name!r}"
            elif name in self.allowed and value not in list(self.allowed[name]):
                yield f"{name}={value!r:.40}"
        variadic = any(each.kind == each.VAR_POSITIONAL for each in parameters)
        if not variadic and inputs > len(parameters) - len(named):
            yield f"{inputs} inputs"
        if self.outputs and outputs > self.outputs:
            yield f"{outputs} outputs"


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str, outputs: int | None = 1, **allowed: Collection[Any]
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def declare(convert: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS[name] = Operator(convert, allowed, outputs)
        return convert

    return declare


DTYPES = {
    code: dtype
    for code in onnx.helper.get_all_tensor_dtypes()
    if listed(dtype := np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)))
}


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise ArgumentError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def as_constant(array: Array) -> Value:
    if not listed(array.dtype):
        raise UnsupportedError(f"dtype {array.dtype} is not supported")
    return constant(array)
