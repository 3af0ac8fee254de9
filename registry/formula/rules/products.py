"""The rules of `@`, `dot`, `einsum` and their relatives.

A small product is a multiplication and a sum, which fuse with their neighbours. A large one is a
`matmul` node.
"""

import math
import operator
import string
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from registry.core.dtypes import Shape, is_complex, is_inexact, promote
from registry.formula.recorder.operands import traced_dtype
from registry.formula.recorder.primitives import broadcast, product, reshaped, view
from registry.formula.recorder.recording import SMALL_CONSTANT, Recording
from registry.formula.rules.functions import as_value, common_dtype, fixed, traces
from registry.formula.rules.reductions import Terms
from registry.formula.shapes.index_maps import along, axis_map
from registry.formula.shapes.sizes import MOST_CHANNELS, broadcast_shapes, is_unit, literal

#: From this many rows and columns on, and this many multiply-adds, register tiles are faster.
_LEAST_SIDE, _LEAST_WORK = 8, 4096


class _Labelled(NamedTuple):
    """An array with a label for each axis, as in einsum."""

    x: Any
    labels: Sequence[Hashable]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.x.shape, strict=True))

    def laid_along(self, labels: Sequence[Hashable]) -> Any:
        """A view with these axes. It has size 1 along those that it lacks."""
        shape = tuple(self.sizes.get(each, 1) for each in labels)
        return view(self.x, along(list(map(labels.index, self.labels)), shape))

    def at(self, label: Hashable, position: int) -> "_Labelled":
        how = axis_map(self.x.shape, self.labels.index(label), position)
        return _Labelled(view(self.x, how), [each for each in self.labels if each != label])

    def summed(self, kept: Sequence[Hashable]) -> "_Labelled":
        terms = Terms(self.x, [k for k, each in enumerate(self.labels) if each not in kept])
        total = terms.ended(terms.fold("add", self.x), keepdims=False)
        return _Labelled(total, [each for each in self.labels if each in kept])


def _is_small(x: Any) -> bool:
    sizes = [literal(size) or math.inf for size in x.shape]
    return math.prod(sizes) <= SMALL_CONSTANT and max(sizes) <= MOST_CHANNELS


def _by_channels(x: _Labelled, small: _Labelled, inner: Hashable, own: list[Hashable]) -> _Labelled:
    """A product with a small matrix, term by term. Each channel of x is then computed once."""
    terms = range(small.sizes[inner])
    channels = [x.at(inner, 0 if is_unit(x.sizes[inner]) else k) for k in terms]
    vectors = [small.at(own[0], k) for k in range(small.sizes[own[0]])] if own else [small]
    sums = [
        reduce(operator.add, (channels[k].x * each.at(inner, k).x for k in terms))
        for each in vectors
    ]
    return _Labelled(np.stack(sums, -1) if own else sums[0], [*channels[0].labels, *own])


def _pair(a: _Labelled, b: _Labelled, kept: Sequence[Hashable]) -> _Labelled:
    """The product of two arrays, summed over the labels that are not kept."""
    rows, columns = ([k for k in x.labels if k not in y.labels] for x, y in ((a, b), (b, a)))
    batch = [k for k in a.labels if k in b.labels and k in kept]
    inner = [k for k in a.labels if k in b.labels and k not in kept]
    m, n = math.prod(map(a.sizes.__getitem__, rows)), math.prod(map(b.sizes.__getitem__, columns))
    k, depth = (math.prod(map(x.sizes.__getitem__, inner)) for x in (a, b))
    for small, other, own in (b, a, columns), (a, b, rows):
        if len(inner) == 1 and len(own) <= 1 and not batch and _is_small(small.x):
            return _by_channels(other, small, inner[0], own)
    is_matrices = inner and is_inexact(a.x.dtype) and not (is_unit(m) or is_unit(n)) and k == depth
    if not (is_matrices and m >= _LEAST_SIDE and n >= _LEAST_SIDE and m * n * k >= _LEAST_WORK):
        labels = list(dict.fromkeys([*kept, *a.labels, *b.labels]))
        labels = [each for each in labels if each in a.labels or each in b.labels]
        return _Labelled(a.laid_along(labels) * b.laid_along(labels), labels).summed(kept)
    left, right = a.laid_along([*batch, *rows, *inner]), b.laid_along([*batch, *inner, *columns])
    made = product(
        reshaped(left, (*left.shape[: len(batch)], m, k)),
        reshaped(right, (*right.shape[: len(batch)], k, n)),
    )
    sizes = [*map(a.sizes.__getitem__, rows), *map(b.sizes.__getitem__, columns)]
    return _Labelled(reshaped(made, (*made.shape[:-2], *sizes)), [*batch, *rows, *columns])


def _contracted(factors: list[_Labelled], result: Sequence[Hashable], dtype: Any = None) -> Any:
    """The product of the factors, from the left, summed over the labels that the result lacks."""
    dtype = promote(each.x.dtype for each in factors) if dtype is None else traced_dtype(dtype)
    pending = []
    for x, labels in factors:
        own = _Labelled(x.converted(dtype), labels)
        if any(own.sizes[label] != size for label, size in zip(labels, x.shape, strict=True)):
            raise ValueError(f"a diagonal needs axes of one size, but the shape is {x.shape}")
        distinct = list(dict.fromkeys(labels))
        pending.append(_Labelled(own.laid_along(distinct), distinct))
    while len(pending) > 1:
        a, b, *rest = pending
        kept = [*result, *(label for each in rest for label in each.labels)]
        pending = [_pair(a.summed([*kept, *b.labels]), b.summed([*kept, *a.labels]), kept), *rest]
    return pending[0].summed(result).laid_along(result)


def _matched(a: Any, b: Any, axes_a: Sequence[int], axes_b: Sequence[int]) -> None:
    if [a.shape[k] for k in axes_a] != [b.shape[k] for k in axes_b]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} are not aligned for a product")


def _batch(count: int) -> list[Hashable]:
    """Labels for leading axes, which line up from the right."""
    return list(range(-count, 0))


def _batched(recording: Recording, a: Any, b: Any, first: str, second: str, dtype: Any) -> Any:
    """A product of the last axes, which have these labels, that sums over k."""
    a, b = as_value(recording, a), as_value(recording, b)
    spare = len(a.shape) - len(first), len(b.shape) - len(second)
    if min(spare) < 0:
        raise ValueError(f"the shapes {a.shape} and {b.shape} have too few axes for this product")
    _matched(a, b, [spare[0] + first.index("k")], [spare[1] + second.index("k")])
    factors = [
        _Labelled(a, [*_batch(spare[0]), *first]),
        _Labelled(b, [*_batch(spare[1]), *second]),
    ]
    return _contracted(factors, [*_batch(max(spare)), *(first + second).replace("k", "")], dtype)


@traces(np.matmul, np.linalg.matmul)
def _matmul(recording: Recording, a: Any, b: Any, dtype: Any = None) -> Any:
    a, b = as_value(recording, a), as_value(recording, b)
    first, second = "k" if len(a.shape) < 2 else "mk", "k" if len(b.shape) < 2 else "kn"
    return _batched(recording, a, b, first, second, dtype)


def _conjugate(recording: Recording, given: Any) -> Any:
    x: Any = as_value(recording, given)
    return np.conjugate(x) if is_complex(x.dtype) else x


@traces(np.vecdot, np.linalg.vecdot)
def vecdot(
    recording: Recording, a: Any, b: Any, dtype: Any = None, axis: Any = -1, keepdims: Any = False
) -> Any:
    a, b = (np.moveaxis(as_value(recording, each), axis, -1) for each in (a, b))
    made = _batched(recording, _conjugate(recording, a), b, "k", "k", dtype)
    return np.expand_dims(made, axis) if fixed(keepdims) else made


traces(np.matvec)(lambda own, a, b, dtype=None: _batched(own, a, b, "mk", "k", dtype))


@traces(np.vecmat)
def _vecmat(recording: Recording, a: Any, b: Any, dtype: Any = None) -> Any:
    return _batched(recording, _conjugate(recording, a), b, "k", "kn", dtype)


@traces(np.tensordot)
def _tensordot(recording: Recording, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b, axes = as_value(recording, a), as_value(recording, b), fixed(axes)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    own, other = (normalize_axis_tuple(k, len(x.shape)) for k, x in zip(pair, (a, b), strict=True))
    _matched(a, b, own, other)
    first = list(range(len(a.shape)))
    second = [own[other.index(k)] if k in other else -1 - k for k in range(len(b.shape))]
    result = [each for each in (*first, *second) if each not in own]
    return _contracted([_Labelled(a, first), _Labelled(b, second)], result)


@traces(np.dot)
def _dot(recording: Recording, a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_value(recording, a), as_value(recording, b)
    axes = ([-1], [-2 if len(b.shape) > 1 else 0]) if a.shape and b.shape else 0
    return _tensordot(recording, a, b, axes)


@traces(np.inner)
def _inner(recording: Recording, a: Any, b: Any) -> Any:
    a, b = as_value(recording, a), as_value(recording, b)
    return _tensordot(recording, a, b, ([-1], [-1]) if a.shape and b.shape else 0)


@traces(np.vdot)
def _vdot(recording: Recording, a: Any, b: Any) -> Any:
    return _dot(recording, np.ravel(_conjugate(recording, a)), np.ravel(as_value(recording, b)))


@traces(np.outer)
def _outer(recording: Recording, a: Any, b: Any, out: Any = None) -> Any:
    return np.reshape(as_value(recording, a), (-1, 1)) * np.ravel(as_value(recording, b))


def _labels(text: str, rank: int) -> list[Hashable]:
    before, dots, after = text.partition("...")
    spare = rank - len(before + after)
    if set(before + after) - set(string.ascii_letters) or spare < 0 or (spare and not dots):
        raise ValueError(f"the subscripts {text!r} do not fit an array of rank {rank}")
    return [*before, *_batch(spare), *after]


def _in_letters(given: list[Any]) -> tuple[str, tuple[Any, ...]]:
    """The arguments of `np.einsum(a, [0, 1], b, [1, 2], [0, 2])` in its usual form."""
    letters = string.ascii_uppercase + string.ascii_lowercase
    output = [given.pop()] if len(given) % 2 else []
    texts = [
        "".join("..." if k is ... else letters[k] for k in fixed(each))
        for each in (*given[1::2], *output)
    ]
    count = len(given) // 2
    return "->".join([",".join(texts[:count]), *texts[count:]]), tuple(given[::2])


@traces(np.einsum)
def _einsum(
    recording: Recording,
    subscripts: Any,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
    optimize: Any = False,
) -> Any:
    if not isinstance(subscripts, str):
        subscripts, operands = _in_letters([subscripts, *operands])
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    arrays = [as_value(recording, each) for each in operands]
    factors = [
        _Labelled(x, _labels(text, len(x.shape)))
        for x, text in zip(arrays, inputs.split(","), strict=True)
    ]
    every = [label for each in factors for label in each.labels]
    spare = len({each for each in every if isinstance(each, int)})
    if not arrow:
        once = [each for each in every if isinstance(each, str) and every.count(each) == 1]
        output = "..." + "".join(sorted(once))
    result = _labels(output, len(output.replace("...", "")) + spare)
    if len(set(result)) < len(result) or not set(result) <= set(every):
        raise ValueError(f"the result's subscripts {output!r} repeat, or are in no operand")
    sizes: dict[Hashable, Shape] = {}
    for label, size in (pair for each in factors for pair in each.sizes.items()):
        sizes[label] = broadcast_shapes(sizes.get(label, ()), (size,))
    for k, (x, labels) in enumerate(factors):  # a summed axis of size 1 stands for all of it
        own = zip(labels, x.shape, strict=True)
        shape = tuple(size if label in result else sizes[label][0] for label, size in own)
        factors[k] = _Labelled(broadcast(x, shape), labels)
    return _contracted(factors, result, common_dtype(arrays, dtype, casting))
