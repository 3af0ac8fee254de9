"""ONNX's Fourier transforms and windows.

A transform is a float64 product with a matrix, which suits the short frames that models use.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from registry.core.errors import ArgumentError
from registry.graph.ir import Value, constant
from registry.onnx import limits
from registry.onnx.operators import DTYPES, Context, axis_in, operator

_FLOAT64 = np.dtype(np.float64)


def _basis(length: int, inputs: int, parts: int, inverse: bool, onesided: bool) -> Any:
    """The transform as (inputs, their parts, outputs, their parts): real, and imaginary."""
    outputs = length // 2 + 1 if onesided and not inverse else length
    roots = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length)
    terms = roots[np.outer(np.arange(inputs), np.arange(outputs)) % length]
    terms = np.stack([terms, 1j * terms][:parts], 1) / (length if inverse else 1)
    if not inverse:
        return np.stack([terms.real, terms.imag], -1)
    terms[1 : (length + 1) // 2] *= 2  # each stands for its mirror image too
    return terms.real[..., None]


def _transformed(c: Context, x: Value, length: int, inverse: bool, onesided: bool) -> Any:
    """The transform of (..., positions, parts), after it is cut or filled to the length."""
    *leading, size, parts = x.shape
    if parts not in (1, 2) or length < 1:
        raise ArgumentError(f"shape {x.shape} has no transform of length {length}")
    limits.check(length, limits.TRANSFORM, "the length of its transform")
    used = min(size, length // 2 + 1 if inverse else length)
    if used < size:
        x = c.assembler.slice(x, (*[slice(None)] * len(leading), slice(used)))
    basis = _basis(length, used, parts, inverse, onesided)
    rows = c.reshape(c.cast(x, _FLOAT64), (*leading, used * parts))
    y = c("matmul", rows, constant(basis.reshape(used * parts, -1)))
    return c.reshape(c.cast(y, x.dtype), (*leading, *basis.shape[2:]))


def _dft_objection(inverse: int = 0, onesided: int = 0, **others: Any) -> str | None:
    """ONNX's cases for this expect the very rounding errors of NumPy's float32 FFT."""
    return "inverse=1 and onesided=0" if inverse and not onesided else None


@operator("DFT", objection=_dft_objection)
def _dft(
    c: Context,
    x: Value,
    length: Any = None,
    along: Any = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Any:
    [axis] = c.ints(along, [-2 if c.opset >= 20 else axis])
    if (axis := axis_in(x.ndim, axis)) == x.ndim - 1:
        raise ArgumentError("its last axis holds the real and imaginary parts")
    order = list(range(x.ndim))
    order[axis], order[-2] = order[-2], order[axis]
    [size] = c.ints(length, [2 * x.shape[axis] - 2 if inverse else x.shape[axis]])
    y = _transformed(c, c.transpose(x, order), size, bool(inverse), bool(onesided))
    return c.transpose(y, order)


def _frames(x: Any, window: Any, step: int) -> Any:
    frames = sliding_window_view(x, len(window), 1)[:, ::step].swapaxes(2, 3)
    return frames * window[:, None]


@operator("STFT")
def _stft(
    c: Context, x: Value, step: Value, window: Any = None, length: Any = None, *, onesided: int = 1
) -> Any:
    x = c.reshape(x, (*x.shape, 1)) if x.ndim == 2 else x  # as torch exports a real signal
    [hop], [size] = c.ints(step), c.ints(length, [window.size if window else x.shape[1]])
    window = window or c.assembler.expand(constant(np.ones((), x.dtype)), (size,))
    if x.ndim != 3 or hop < 1 or window.shape != (size,) or size > x.shape[1]:
        raise ArgumentError(f"shape {x.shape} has no frames of {size} in steps of {hop}")
    return _transformed(c, c.apply(_frames, [x, window], hop), size, False, bool(onesided))


def _window(
    weights: tuple[float, ...],
    c: Context,
    size: Value,
    *,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Any:
    [count] = c.ints(size)
    limits.check(count, limits.INDICES, "its size")
    angles = 2 * np.pi * np.arange(count) / max(count - (not periodic), 1)
    terms = [weight * np.cos(k * angles) for k, weight in enumerate(weights)]
    return constant(np.sum(terms, 0).astype(DTYPES[output_datatype]))


for _name, _weights in {
    "Blackman": (0.42, -0.5, 0.08),
    "Hann": (0.5, -0.5),
}.items():
    operator(f"{_name}Window", like=None, output_datatype=DTYPES)(partial(_window, _weights))
