"""Launches a matmul on the CPU. The kernel cuts it up, from the sizes and strides that it gets."""

from functools import cache
from typing import NamedTuple

from registry.codegen.recipe import Recipe
from registry.core.dtypes import Array
from registry.core.keys import Key
from registry.dispatch.templated import Job, Variant
from registry.formula.expression import Program
from registry.ops import _dense
from registry.ops._broadcasts import on_stored
from registry.ops._convolution import panels
from registry.ops._convolution.activation import Activation, Scalars
from registry.ops._image import lanes_of
from registry.ops._products import winograd
from registry.ops._products.matrices import (
    Batch,
    Matrices,
    batch_axes,
    in_batch,
    tile_parameters,
    widest,
)
from registry.tensor.layout import LaidOutArray


class Activated(NamedTuple):
    """The rows that an activation's kernel works on. Only the scalars are known beforehand."""

    y: Array | None
    pitch: int
    rows: int
    columns: int
    scalars: Scalars


class Product(NamedTuple):
    a: Matrices
    b: Matrices
    y: Matrices
    bias: Matrices
    residual: Matrices
    batch: Batch
    rows: int
    columns: int
    depth: int
    panel: int  # if b is packed, the vectors across each of its panels; else 0
    corrections: Array | None  # for Winograd's inner product
    chunk: int  # of the depth, for those
    low: float
    high: float
    activation: int  # the address of its kernel, or 0
    activated: Activated


@cache
def kernel(key: Key, paired: bool) -> Variant:
    tiles = ("paired", paired), ("winograd", winograd.has_kernel(key) and not paired)
    recipe = Recipe("products/matmul", Product, (*tile_parameters(key), *tiles))
    return Variant(recipe, ("bf16",) * paired)


def kernels(key: Key) -> list[Variant]:
    return [kernel(key, False), *[kernel(key, True)] * panels.has_pairs(key)]


def _packed(job: Job, b: Array, panel: int, paired: bool) -> Array:
    """A matrix as panels of columns, each of them contiguous."""
    return panels.pack_weights(job, b.T[None, None, :, :, None, None], panel, paired)


def _activation_kernel(job: Job, program: Program) -> int:
    recipe = Recipe("products/activation", Activated, formula=program)
    return job.address_of(Variant(recipe, (program.digest[:8],)))


def run(
    job: Job,
    a: Array,
    b: Array,
    y: Array,
    bias: Array | None,
    residual: Array | None,
    activation: Activation,
    constant: bool,
) -> None:
    """Launch a matmul. The arrays broadcast to y, which only a residual that is y may overlap."""
    (depth, columns), panel, paired, batch = b.shape[-2:], 0, False, y.shape[:-2]
    if len(batch) > len(Batch._fields):
        y = _dense.contiguous_output(job, y)
    corrections, chunk = None, 0
    if constant and winograd.pays(job, depth, columns) and not panels.is_paired(job, depth):
        corrections, chunk = job.prepared(True, winograd.corrections, b), winograd.chunk_of(depth)
        b = job.prepared(True, _packed, b, panel := winograd.PANEL, False)
    elif constant and depth and 2 * columns > lanes_of(job.key):  # fewer would be mostly padding
        panel = panels.even(panels.pieces(columns, lanes_of(job.key)), widest(job.key))
        paired = panels.is_paired(job, depth)
        b, depth = job.prepared(True, _packed, b, panel, paired), depth // (1 + paired)
    else:
        b = on_stored(LaidOutArray(b), job.converted).array
    epilogue = activation.in_kernel(job)
    address = _activation_kernel(job, epilogue.program) if epilogue.program else 0
    arrays = a, b, y, bias, residual
    matrices = [Matrices() if x is None else Matrices.of(in_batch(job, x, batch)) for x in arrays]
    sizes = batch_axes(batch), y.shape[-2], columns, depth, panel, corrections, chunk
    settings = epilogue.low, epilogue.high, address, Activated(None, 0, 0, 0, epilogue.scalars)
    job.launch(kernel(job.key, paired), Product._make((*matrices, *sizes, *settings)))
    activation.finish(job, LaidOutArray(y))
