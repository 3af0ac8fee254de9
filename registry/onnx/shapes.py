"""ONNX's operators that make constants, or that only move elements."""

import math
from functools import partial
from typing import Any

import numpy as np

from registry.core.dtypes import NumPyType, is_float
from registry.core.errors import ArgumentError
from registry.graph.assembly import broadcast_shapes
from registry.graph.ir import Value, constant
from registry.onnx import limits
from registry.onnx.operators import DTYPES, Context, as_constant, axis_in, operator

_moves = partial(operator, computes=False)


@_moves("Constant")
def _constant(
    c: Context,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    choices = [
        (value, None),
        (value_float, "f4"),
        (value_floats, "f4"),
        (value_int, "i8"),
        (value_ints, "i8"),
    ]
    [array] = [np.asarray(given, dtype) for given, dtype in choices if given is not None]
    return as_constant(array)


@_moves("ConstantOfShape")
def _constant_of_shape(c: Context, shape: Value, *, value: Any = None) -> Any:
    filler = np.zeros((), "f4") if value is None else value.reshape(())
    limits.check_shape(sizes := c.ints(shape), "its result")
    return c.assembler.expand(as_constant(filler), sizes)


@_moves("Shape")
def _shape(c: Context, x: Value, *, start: int = 0, end: int | None = None) -> Any:
    return c.assembler.sizes(x.shape[start:end])


@_moves("Reshape")
def _reshape(c: Context, x: Value, shape: Value, *, allowzero: int = 0) -> Any:
    limits.check(len(sizes := c.ints(shape)), limits.RANK, "the rank of its result")
    return c.reshape(
        x, [x.shape[k] if not (size or allowzero) else size for k, size in enumerate(sizes)]
    )


@_moves("Flatten")
def _flatten(c: Context, x: Value, *, axis: int = 1) -> Any:
    axis = axis if axis == x.ndim else axis_in(x.ndim, axis)
    return c.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@_moves("Squeeze")
def _squeeze(c: Context, x: Value, given: Any = None, *, axes: Any = None) -> Any:
    axes = c.ints(given) if given else axes or [k for k, n in enumerate(x.shape) if n == 1]
    dropped = {axis_in(x.ndim, axis) for axis in axes}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ArgumentError(f"axes {axes} of shape {x.shape} are not all of size 1")
    return c.reshape(x, [size for k, size in enumerate(x.shape) if k not in dropped])


@_moves("Unsqueeze")
def _unsqueeze(c: Context, x: Value, given: Any = None, *, axes: Any = None) -> Any:
    axes, sizes = c.ints(given, axes), iter(x.shape)
    limits.check(rank := x.ndim + len(axes), limits.RANK, "the rank of its result")
    added = {axis_in(rank, axis) for axis in axes}
    if len(added) < len(axes):
        raise ArgumentError(f"axes {axes} name an axis twice")
    return c.reshape(x, [1 if k in added else next(sizes) for k in range(rank)])


@_moves("Transpose")
def _transpose(c: Context, x: Value, *, perm: Any = None) -> Any:
    return c("transpose", x, perm)


@_moves("Concat")
def _concat(c: Context, *xs: Value, axis: int) -> Any:
    return c("concat", list(xs), axis)


@_moves("Split", outputs=None)
def _split(
    c: Context,
    x: Value,
    given: Any = None,
    *,
    axis: int = 0,
    split: Any = None,
    num_outputs: int = 0,
) -> Any:
    sections, extent = c.ints(given, split), x.shape[axis_in(x.ndim, axis)]
    if (len(sections) if sections else num_outputs or c.outputs) != c.outputs:
        raise ArgumentError(f"it has {c.outputs} outputs, and another number of parts")
    if not sections and num_outputs:  # the last parts are the smaller ones
        size = -(-extent // num_outputs)
        sections = [min(size, max(extent - k * size, 0)) for k in range(num_outputs)]
    return c("split", x, sections or c.outputs, axis)


def _clamped(size: int, start: int, end: int, step: int) -> slice:
    """An ONNX slice as Python's. Going backward from before the first element still takes it."""
    return slice(max(start, -size) if step < 0 else start, end, step)


@_moves("Slice")
def _slice(
    c: Context,
    x: Value,
    first: Any = None,
    last: Any = None,
    along: Any = None,
    steps: Any = None,
    *,
    starts: Any = None,
    ends: Any = None,
    axes: Any = None,
) -> Any:
    starts, ends, index = c.ints(first, starts), c.ints(last, ends), [slice(None)] * x.ndim
    axes, steps = c.ints(along, axes) or range(len(starts)), c.ints(steps, [1] * len(starts))
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        index[axis_in(x.ndim, axis)] = _clamped(x.shape[axis], *bounds)
    return c.assembler.slice(x, tuple(index))


@_moves("Pad", mode=("constant", "reflect", "edge", "wrap"))
def _pad(
    c: Context,
    x: Value,
    given: Any = None,
    filler: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
    pads: Any = None,
    value: float = 0.0,
) -> Any:
    [value] = c.numbers(filler) or [value]
    return c("pad", x, c.ints(given, pads), mode, value, c.ints(axes))


@_moves("Size")
def _size(c: Context, x: Value) -> Any:
    return c.reshape(c.assembler.sizes([x.size]), ())


@_moves("Expand")
def _expand(c: Context, x: Value, shape: Value) -> Any:
    limits.check_shape(sizes := broadcast_shapes(x.shape, tuple(c.ints(shape))), "its result")
    return c.assembler.expand(x, sizes)


@_moves("Tile")
def _tile(c: Context, x: Value, repeats: Value) -> Any:
    pairs = list(zip(c.ints(repeats), x.shape, strict=True))
    limits.check_shape(shape := [count * size for count, size in pairs], "its result")
    spaced = c.reshape(x, [size for _, own in pairs for size in (1, own)])
    return c.reshape(c.assembler.expand(spaced, [size for each in pairs for size in each]), shape)


def _progression(dtype: NumPyType, start: Any, delta: Any, count: int) -> Any:
    return (start + delta * np.arange(count, dtype=np.result_type(type(start)))).astype(dtype)


@operator("Range")
def _range(c: Context, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Any:
    c.check_one_dtype()
    read = c.numbers if is_float(start.dtype) else c.ints
    [first], [end], [step] = map(read, (start, limit, delta))
    count = max(
        math.ceil((end - first) / step) if is_float(start.dtype) else -((first - end) // step), 0
    )
    limits.check(count, limits.INDICES * 64, "the number of elements in its result")
    make = partial(_progression, start.dtype)
    return c.assembler.computed(make, (first, step, count), (count,), start.dtype)


def _blocks(x: Value, blocksize: int) -> int:
    if x.ndim != 4 or blocksize < 1:
        raise ArgumentError(f"it takes an image and a block size, not {x.shape} and {blocksize}")
    return blocksize


@_moves("DepthToSpace", mode=("DCR", "CRD"))
def _depth_to_space(c: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Any:
    b, (n, depth, h, w) = _blocks(x, blocksize), x.shape
    channels = depth // (b * b)
    if mode == "DCR":
        y = c("transpose", c.reshape(x, (n, b, b, channels, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        y = c("transpose", c.reshape(x, (n, channels, b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return c.reshape(y, (n, channels, h * b, w * b))


@_moves("SpaceToDepth", mode=("DCR", "CRD"))
def _space_to_depth(c: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Any:
    b, (n, channels, h, w) = _blocks(x, blocksize), x.shape
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    y = c("transpose", c.reshape(x, (n, channels, h // b, b, w // b, b)), order)
    return c.reshape(y, (n, channels * b * b, h // b, w // b))


def _triangle(x: Any, k: Any, *, upper: bool) -> Any:
    diagonal = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(diagonal >= k if upper else diagonal <= k, x, np.zeros_like(x))


@_moves("Trilu")
def _trilu(c: Context, x: Value, k: Any = None, *, upper: int = 1) -> Any:
    return c.formula(_triangle, x, c.reshape(k or constant(0), ()), upper=bool(upper))


def _diagonal(zeros: Any, *, k: int) -> Any:
    rows, columns = zeros.shape
    return (np.arange(columns) - np.arange(rows)[:, None] == k).astype(zeros.dtype)


@_moves("EyeLike", like=None, dtype=DTYPES)
def _eye_like(c: Context, x: Value, *, dtype: int | None = None, k: int = 0) -> Any:
    return c.formula(_diagonal, c.zeros(x.shape, DTYPES[dtype] if dtype else c.dtypes[0]), k=k)
