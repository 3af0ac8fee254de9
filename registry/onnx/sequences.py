"""ONNX's sequences, which exporters use for the parts of a split. No sequence reaches a plan."""

from functools import partial
from typing import Any

import numpy as np

from registry.core.dtypes import NumPyType, computed_as, is_half
from registry.core.errors import ArgumentError, DTypeError
from registry.graph.ir import Value
from registry.onnx import limits
from registry.onnx.halves import Typed
from registry.onnx.operators import DTYPES, Context, Parts, axis_in, operator


def _of(items: list[Value], dtype: NumPyType) -> Parts:
    limits.check(len(items), limits.LIST, "the length of its sequence")
    if any(each.dtype != dtype for each in items):
        raise DTypeError(f"every part of its sequence must be {dtype}")
    return Parts("a sequence", (), dtype, items=items)


def _position(c: Context, sequence: Parts, given: Value | None, spare: int = 0) -> int:
    """A checked position in a sequence with `spare` places past its end. By default the last."""
    count = len(sequence.items)
    [position] = c.ints(given, [count - 1 + spare])
    if not -count <= position < count + spare:
        raise ArgumentError(f"position {position} is out of range for a sequence of {count}")
    return int(position + count if position < 0 else position)


_on_sequence = partial(operator, takes_sequence=True)


@operator("SequenceEmpty", dtype=DTYPES)
def _empty(c: Context, *, dtype: int | None = None) -> Any:
    own = DTYPES[dtype] if dtype else np.dtype(np.float32)
    return Typed(_of([], computed_as(own) if is_half(own) else own), own)


@operator("SequenceConstruct")
def _construct(c: Context, first: Value, *rest: Value) -> Any:
    return _of([first, *rest], first.dtype)


@operator("SplitToSequence")
def _split(c: Context, x: Value, given: Any = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    sizes, extent = c.ints(given, [1]), x.shape[axis := axis_in(x.ndim, axis)]
    if not (given and given.ndim):
        limits.check(count := -(-extent // sizes[0]), limits.LIST, "the length of its sequence")
        sizes = [min(sizes[0], extent - k * sizes[0]) for k in range(count)]
    parts = c("split", x, sizes, axis) if sizes else []
    if not (given or keepdims):
        parts = [c.reshape(each, x.shape[:axis] + x.shape[axis + 1 :]) for each in parts]
    return _of(parts, x.dtype)


@_on_sequence("SequenceAt")
def _at(c: Context, sequence: Parts, position: Value) -> Any:
    return sequence.items[_position(c, sequence, position)]


@_on_sequence("SequenceInsert")
def _insert(c: Context, sequence: Parts, x: Value, position: Any = None) -> Any:
    at = _position(c, sequence, position, spare=1)
    return _of([*sequence.items[:at], x, *sequence.items[at:]], sequence.dtype)


@_on_sequence("SequenceErase")
def _erase(c: Context, sequence: Parts, position: Any = None) -> Any:
    at = _position(c, sequence, position)
    return _of([*sequence.items[:at], *sequence.items[at + 1 :]], sequence.dtype)


@_on_sequence("SequenceLength")
def _length(c: Context, sequence: Parts) -> Any:
    return c.reshape(c.assembler.sizes([len(sequence.items)]), ())


@_on_sequence("ConcatFromSequence")
def _concat(c: Context, sequence: Parts, *, axis: int, new_axis: int = 0) -> Any:
    parts = sequence.items
    if new_axis:
        axis = axis_in(parts[0].ndim + 1, axis)
        parts = [c.reshape(k, (*k.shape[:axis], 1, *k.shape[axis:])) for k in parts]
    return c("concat", parts, axis)
