"""Prepares constant weights for Winograd's inner product (templates/cpu/products/winograd.j2).

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two terms belong to a row and to a column, so two multiplications become one and two
additions. The rounding then follows the lengths of the row and the column, and not each term. That
is the same in effect if the weights are dense and of one scale, so only such panels are paired.
"""

import numpy as np

from registry.backends.native import native
from registry.core import settings
from registry.core.dtypes import Array, DType
from registry.core.keys import Isa, Key
from registry.dispatch.templated import Job

#: The vectors across a panel, and the columns.
PANEL, _COLUMNS = 2, 32
_LONGEST_CHUNK = 384
#: With less, scaling the rows and correcting the sums cost what pairing saves.
_LEAST_DEPTH, _LEAST_COLUMNS = 64, 64
#: How far a panel's columns, and its rows, may be from the usual size of a weight.
_COLUMN_SPREAD, _ROW_SPREAD = 8, 16
_MOST_ZEROS = 0.05


def has_kernel(key: Key) -> bool:
    return key.isa == Isa.avx512 and key.dtype == DType.float32


def pays(job: Job, depth: int, columns: int) -> bool:
    is_allowed = has_kernel(job.key) and settings.may_use_winograd() and native().has_idle_adders()
    return bool(is_allowed and depth >= _LEAST_DEPTH and columns >= _LEAST_COLUMNS)


def chunk_of(depth: int) -> int:
    """The steps that are summed at a time, in whole threes of vectors."""
    count = -(-depth // _LONGEST_CHUNK)
    return -(-depth // (48 * count)) * 48


def _is_even(panels: Array, widths: Array, sizes: Array, usual: float) -> Array:
    """Which panels of (steps, panels, columns) are dense, with no odd column and no small row."""
    is_padding = np.arange(_COLUMNS) >= widths[:, None]
    is_usual = (usual / _COLUMN_SPREAD <= sizes) & (sizes <= usual * _COLUMN_SPREAD)
    rows = np.sqrt(np.einsum("kpc,kpc->kp", panels, panels) / widths)
    zeros = 1 - np.count_nonzero(panels, axis=(0, 2)) / (widths * len(panels))
    # A column whose length is in a few weights is sparse in effect. A normal one's ratio is 0.8.
    is_spread = abs(panels).mean(0) >= sizes / 2
    columns = ((is_usual & is_spread) | is_padding).all(1)
    return columns & (rows >= usual / _ROW_SPREAD).all(0) & (zeros <= _MOST_ZEROS)  # type: ignore[no-any-return]


def corrections(job: Job, b: Array) -> Array:
    """For each chunk: the usual size of its weights, and each column's -sum(b0 b1).

    The size fills the first vector. A panel that is not to be paired has NaN.
    """
    (depth, columns), chunk = b.shape, chunk_of(len(b))
    count = -(-columns // _COLUMNS)
    widths = np.minimum(columns - _COLUMNS * np.arange(count), _COLUMNS)
    table = job.site.executor.aligned((-(-depth // chunk), 16 + count * _COLUMNS), job.dtype)
    padded = np.zeros((chunk, count * _COLUMNS), job.dtype)
    for row, start in zip(table, range(0, depth, chunk), strict=True):
        own = padded[: depth - start]
        own[:, :columns] = b[start : start + chunk]
        panels, paired = own.reshape(len(own), count, _COLUMNS), len(own) // 3 * 3
        with np.errstate(all="ignore"):
            sizes = np.sqrt(np.einsum("kpc,kpc->pc", panels, panels) / len(own))
            usual = float(np.median(sizes.ravel()[:columns]))
            is_even = _is_even(panels, widths, sizes, usual) & (2**-30 < usual < 2**30)
            sums = np.einsum("kpc,kpc->pc", panels[:paired:3], panels[1:paired:3], dtype="f8")
            row[:16], row[16:] = usual, np.where(is_even[:, None], -sums, np.nan).ravel()
    return table
