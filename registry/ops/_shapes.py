"""What the shape rules share."""

from operator import index
from typing import Any

import numpy as np

from registry.core.dtypes import NumPyType, promote
from registry.core.errors import ArgumentError, SignatureError
from registry.dispatch import arguments
from registry.dispatch.arguments import Shape


def as_axis(axis: Any) -> int:
    try:
        return index(axis)
    except TypeError:
        raise SignatureError(f"axis must be an int, not {axis!r}") from None


def shape_of(operand: Any) -> Shape:
    return operand.shape if isinstance(operand, np.ndarray) else ()


def viewed(operand: Any, shape: Shape) -> Any:
    """`shape` differs from the operand's only in axes of size 1, so this never copies."""
    return operand.reshape(shape) if isinstance(operand, np.ndarray) else operand


def result_dtype(*operands: Any) -> NumPyType:
    kinds = [each.dtype if isinstance(each, np.ndarray) else type(each) for each in operands]
    first = operands[0].dtype
    same = first.isnative and all(kind is first for kind in kinds)
    return first if same else promote(kinds)  # type: ignore[no-any-return]


def check_dout(dout: Any, shape: Shape) -> None:
    if dout.shape != shape:
        raise ArgumentError(f"dout has shape {dout.shape}, but the op's output has shape {shape}")


def gradients(out: Any, shapes: tuple[Shape, Shape], dtype: NumPyType) -> list[Any]:
    """The two arrays of `out`, with None for any that it leaves out."""
    return [None, None] if out is None else arguments.outputs(out, shapes, (dtype, dtype))
