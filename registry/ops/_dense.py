"""For kernels that read and write dense memory, with the axes in any order."""

from collections.abc import Collection
from typing import Any, NamedTuple

from registry.core.dtypes import Array
from registry.core.keys import Layout
from registry.dispatch.templated import Job
from registry.tensor.layout import LaidOutArray, is_dense, memory_order


class Dense(NamedTuple):
    """An input and an output, contiguous and apart. Their axis k is the op's axis `order[k]`."""

    x: Array
    y: Array
    order: list[int]


def sole_input(job: Job, x: Any) -> LaidOutArray:
    """An op's only array, which chooses the kernel. It may still be byte-swapped or misaligned."""
    laid = job.site.laid(x, "x")
    job.choose_dtype(laid.array)
    return laid


def contiguous(job: Job, array: Array) -> Array:
    if array.flags.c_contiguous:
        return array
    made = job.site.laid_empty(array.shape, array.dtype, Layout.plain)
    job.site.move(made, LaidOutArray(array))
    return made.array


def contiguous_output(job: Job, array: Array) -> Array:
    if array.flags.c_contiguous:
        return array
    return job.site.on_the_way_to(LaidOutArray(array), Layout.plain, "the result").array


def arrays(
    job: Job, x: LaidOutArray, y: LaidOutArray, axes: Collection[int]
) -> tuple[Array, Array]:
    """The memory that an op along `axes` works on. Off the channels, blocks are one more axis."""
    site = job.site
    alike = x.layout == y.layout and x.is_whole and y.is_whole
    if not (x.block and alike and 1 not in axes):
        x = LaidOutArray(site.unblocked(x, "x"))
        y = site.on_the_way_to(y, Layout.plain, "the result") if y.block else y
    return job.apart(x, y).array, y.array


def axis_order(x: Array) -> list[int]:
    """The order of axes that makes x contiguous, if any does."""
    return memory_order(x) if is_dense(x) else list(range(x.ndim))


def in_memory_order(job: Job, x: Array, y: Array) -> Dense:
    order = axis_order(x)
    source, target = x.transpose(order), y.transpose(order)
    return Dense(contiguous(job, source), contiguous_output(job, target), order)
