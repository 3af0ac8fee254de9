"""ONNX's operators that make constants, or that only move elements."""

import math
from functools import partial
from typing import Any

import numpy as np

from registry.core.errors import ArgumentError
from registry.graph.ir import Value, constant
from registry.onnx import limits
from registry.onnx.operators import Context, as_constant, axis_in, operator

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
    return as_constant(np.broadcast_to(filler, sizes))


@_moves("Shape")
def _shape(c: Context, x: Value, *, start: int = 0, end: int | None = None) -> Any:
    return constant(np.array(x.shape[start:end], np.int64))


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
    axes = c.ints(given, axes or [k for k, size in enumerate(x.shape) if size == 1])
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


@_moves("Gather")
def _gather(c: Context, x: Value, indices: Value, *, axis: int = 0) -> Any:
    """Convert Gather to a slice for each run of indices, which are fixed for the plan."""
    axis = axis_in(x.ndim, axis)
    extent, taken = x.shape[axis], np.array(c.ints(indices, most=limits.INDICES), np.int64)
    if ((taken < -extent) | (taken >= extent)).any():
        raise ArgumentError(f"an index is out of range for axis {axis} of shape {x.shape}")
    taken %= max(extent, 1)
    breaks = np.flatnonzero(np.diff(taken) != 1) + 1
    limits.check(len(breaks) + 1, limits.INDEX_RUNS, "the number of runs of consecutive indices")
    runs = np.split(taken, breaks)
    ranges = [slice(run[0], run[-1] + 1) if run.size else slice(0) for run in runs]
    parts = [c.assembler.slice(x, (*[slice(None)] * axis, each)) for each in ranges]
    joined = parts[0] if len(parts) == 1 else c("concat", parts, axis)
    return c.reshape(joined, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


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
