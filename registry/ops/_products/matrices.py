"""What matmul and attention share: batches of matrices as kernels see them, and the tile."""

import math
from typing import NamedTuple, Self

import numpy as np

from registry.core.dtypes import Array, DType, Shape
from registry.core.keys import Isa, Key
from registry.core.tape import least
from registry.dispatch.templated import Job
from registry.ops._shapes import viewed_as


class Batch(NamedTuple):
    """Something for each of the three axes that a kernel's batch has."""

    outer: int = 0
    middle: int = 0
    inner: int = 0


class Matrices(NamedTuple):
    """A batch of matrices, with strides in bytes."""

    data: Array | None = None
    batch: Batch = Batch()
    row: int = 0
    column: int = 0

    @classmethod
    def of(cls, array: Array) -> Self:
        """An array of up to five axes. It is broadcast along those that it lacks or has one of."""
        axes = zip(array.shape, array.strides, strict=True)
        own = [stride * least(size - 1, 1) for size, stride in axes]
        *batch, row, column = [0] * (5 - array.ndim) + own
        return cls(array, Batch(*batch), row, column)


def batch_axes(batch: Shape) -> Batch:
    """The sizes of a batch, with any axes before the last two as one."""
    return Batch(math.prod(batch[:-2]), *(1, 1, *batch)[-2:])


def in_batch(job: Job, array: Array, batch: Shape) -> Array:
    """Matrices that broadcast to a batch, with no more axes than `batch_axes` leaves."""
    if len(batch) <= len(Batch._fields) or array.ndim <= 4:
        return array
    whole = np.broadcast_to(array, (*batch[:-2], *array.shape[-4:]), subok=True)
    shape = (math.prod(batch[:-2]), *array.shape[-4:])
    view = viewed_as(whole, shape)
    return job.site.copy_of(whole).reshape(shape) if view is None else view


def widest(key: Key) -> int:
    """The vectors across a register tile, which has six rows: for 32 registers, or else for 16."""
    return 4 if key.isa in (Isa.avx512, Isa.neon) and _is_tuned(key) else 2


def _is_tuned(key: Key) -> bool:
    return key.isa != Isa.baseline and key.dtype in (DType.float32, DType.float64)


def tile_parameters(key: Key) -> tuple[tuple[str, object], ...]:
    """Those of templates/cpu/products/tile.j2."""
    tallest = 4 if key.isa == Isa.baseline else 6
    return ("widest", widest(key)), ("tallest", tallest), ("tuned", _is_tuned(key))
