"""Sample calls and NumPy references for the built-ins that are not plain formulas."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from registry.checking.gradients import summed_to
from registry.checking.subjects import Draw, Subject
from registry.core.dtypes import Array, Shape, is_float

SUBJECTS: dict[str, Subject] = {}


def _checks(draw: Callable[[Draw], Any], **references: Callable[..., Any]) -> None:
    SUBJECTS.update({name: Subject(draw, each) for name, each in references.items()})


def _axis(d: Draw, shape: Shape) -> int:
    return int(d.rng.integers(-len(shape), len(shape)))


def _slopes(d: Draw, douts: int) -> Any:
    shape = d.shape(d.pick(2, 4))
    x, alpha, dout = d.array(shape), d.array(shape[1:2]), d.array(shape)
    return (x, alpha, *[dout] * douts), {"mode": "channel"}


def _prelu(x: Array, alpha: Array, mode: str) -> Any:
    return np.where(x > 0, x, alpha.reshape(alpha.shape + (1,) * (x.ndim - 2)) * x)


def _prelu_grad(x: Array, alpha: Array, dout: Array, mode: str) -> Any:
    slopes = alpha.reshape(alpha.shape + (1,) * (x.ndim - 2))
    terms = summed_to(np.where(x > 0, 0, x * dout), slopes.shape)
    return np.where(x > 0, dout, slopes * dout), terms.reshape(alpha.shape)


def _addends(d: Draw, douts: int) -> Any:
    shape = d.shape()
    other = tuple(d.pick(size, 1) for size in shape)[d.rng.integers(len(shape)) :]
    return (d.array(shape), d.array(other), *[d.array(shape)] * douts), {}


_checks(partial(_slopes, douts=0), prelu=_prelu)
_checks(partial(_slopes, douts=1), prelu_grad=_prelu_grad)
_checks(partial(_addends, douts=0), elementwise_add=np.add)
_checks(
    partial(_addends, douts=1),
    elementwise_add_grad=lambda x, y, dout: (dout, summed_to(dout, y.shape)),
)


def _along(d: Draw) -> Any:
    return (d.array(shape := d.shape()),), {"axis": _axis(d, shape)}


def _max(x: Array, axis: int) -> Any:
    return x.max(axis, initial=-np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min)


def _softmax(x: Array, axis: int) -> Any:
    terms = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return terms / terms.sum(axis, keepdims=True)


_checks(
    _along, sum=np.sum, mean=lambda x, axis: x.sum(axis) / x.shape[axis], max=_max, softmax=_softmax
)


def _joined(d: Draw) -> Any:
    axis = _axis(d, shape := d.shape())
    other = [d.small() if k == axis % len(shape) else size for k, size in enumerate(shape)]
    return ([d.array(shape), d.array(tuple(other))],), {"axis": axis}


def _parted(d: Draw) -> Any:
    (x,), options = _along(d)
    cut = int(d.rng.integers(x.shape[options["axis"]] + 1))
    return (x, [cut, -1]), options


def _margins(d: Draw) -> Any:
    shape = d.shape()
    return (d.array(shape), d.rng.integers(0, 3, 2 * len(shape)).tolist()), d.scalars


def _padded(x: Array, pads: list[int], value: float = 0) -> Any:
    return np.pad(x, np.reshape(pads, (2, -1)).T, constant_values=value)


def _permuted(d: Draw) -> Any:
    return (d.array(shape := d.shape()), d.rng.permutation(len(shape)).tolist()), {}


def _flipped(boxes: Array, ltrb: bool) -> Any:
    left, top, third, last = np.moveaxis(boxes, -1, 0)
    return np.stack(
        [1 - third, top, 1 - left, last] if ltrb else [1 - (left + third), top, third, last], -1
    )


_checks(_joined, concat=np.concatenate)
_checks(_parted, split=lambda x, sections, axis: np.split(x, sections[:1], axis))
SUBJECTS["pad"] = Subject(_margins, _padded, floats=["value"])
_checks(_permuted, transpose=np.transpose)
_checks(
    lambda d: (
        (d.array((*d.shape(3)[-3 if d.image else -1 :], 4)),),
        {"ltrb": d.pick(False, True)},
    ),
    bb_flip=_flipped,
)
_checks(
    lambda d: ((d.array(_image(d, 1)),), {"scales": d.pick(2, 3)}),
    resize=lambda x, scales: x.repeat(scales, 2).repeat(scales, 3),
)


def _image(d: Draw, least: int) -> Shape:
    n, c, h, w = d.shape(4)
    return n if d.length else 0, max(c, 1), max(h, least), max(w, least)


def _windows(x: Array, size: int, stride: int, padding: int, fill: float = 0) -> Array:
    """(N, C, rows, columns, size, size)"""
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=fill)
    every = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
    return every[:, :, ::stride, ::stride]


def _pooled(d: Draw) -> Any:
    return (d.array(_image(d, 3)), d.pick(2, 3), d.pick(1, 2), d.pick(0, 1)), {}


def _mean_of_windows(x: Array, *geometry: int) -> Any:
    return _windows(x, *geometry).sum((4, 5)) / _windows(np.ones_like(x), *geometry).sum((4, 5))


def _filtered(d: Draw, transposed: bool) -> Any:
    shape, size, filters = _image(d, 3), d.pick(1, 3), d.pick(1, 5, 17)
    x = d.array(shape)
    d.special = False  # padding is a zero, and zero times a weight's NaN is not defined to count
    weight = d.array((*((shape[1], filters) if transposed else (filters, shape[1])), size, size))
    options = {"stride": d.pick(1, 2), "padding": size // 2}
    return (x, weight, d.array((filters,))), options | ({} if transposed else {"winograd": False})


def _conv2d(x: Array, weight: Array, bias: Array, stride: int, padding: int, winograd: bool) -> Any:
    windows = _windows(x, weight.shape[2], stride, padding)
    return np.einsum("ncyxij,ocij->noyx", windows, weight) + bias[:, None, None]


def _conv2d_transpose(x: Array, weight: Array, bias: Array, stride: int, padding: int) -> Any:
    spread = np.zeros((*x.shape[:2], *((size - 1) * stride + 1 for size in x.shape[2:])), x.dtype)
    spread[:, :, ::stride, ::stride] = x
    turned = weight.transpose(1, 0, 2, 3)[:, :, ::-1, ::-1]
    return _conv2d(spread, turned, bias, 1, weight.shape[2] - 1 - padding, False)


def _factors(d: Draw) -> Any:
    m, k, n = d.rng.permutation([d.length, d.small(), d.small()]).tolist()
    return (d.array((*(1, 2) * d.image, m, k)), d.array((k, n))), {}


_checks(
    _pooled,
    max_pool2d=lambda x, *geometry: _windows(x, *geometry, fill=-np.inf).max((4, 5)),  # type: ignore[misc]
    avg_pool2d=_mean_of_windows,
)
_checks(partial(_filtered, transposed=False), conv2d=_conv2d)
_checks(partial(_filtered, transposed=True), conv2d_transpose=_conv2d_transpose)
_checks(_factors, matmul=lambda a, b: np.einsum("...mk,kn->...mn", a, b))
