"""ArgValue: an argument that is one value for the whole batch, or one value a sample."""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from registry.core.dtypes import Array, code_of, is_float
from registry.core.errors import ArgumentError, DTypeError
from registry.tensor import intake
from registry.tensor.batch import TensorList, batch_of
from registry.tensor.site import Site


class ArgValue(NamedTuple):
    """The struct that a kernel reads with kr/arg_value.h. Values keep their own dtype."""

    values: Array | None  # None: every sample has `constant`
    stride: int
    size: int
    is_real: int
    constant: float

    @classmethod
    def of(cls, value: Any, name: str, samples: int, site: Site, slot: int) -> Self:
        """Check a user's value. For a device, each run uploads it to the executor's `slot`."""
        if isinstance(value, int | float):
            return cls(None, 0, 0, 0, float(min(max(value, -1e308), 1e308)))
        array = _one_a_sample(value, name, samples, site)
        if not array.dtype.isnative:
            swapped, array = array, np.empty(array.shape, array.dtype.newbyteorder())
            site.steps.append(partial(np.copyto, array, swapped))
        array = site.reachable(array, name, slot)
        stride = array.strides[0] if array.ndim else 0
        return cls(array, stride, array.itemsize, is_float(array.dtype), 0.0)


def _one_a_sample(value: Any, name: str, samples: int, site: Site) -> Array:
    """A 0-d array, or a row of `samples` values."""
    if isinstance(value, TensorList):
        sizes = np.diff(batch_of(value).extents.offsets)
        if (sizes != 1).any():
            raise ArgumentError(f"{name} has a sample of {sizes[sizes != 1][0]} values, not of one")
        value = batch_of(value).array
    array = intake.as_any_array(value, name, site.executor)
    if not code_of(array.dtype):
        raise DTypeError(f"{name} must be a real number, or one for each sample, not {value!r:.40}")
    if array.ndim and (array.shape[0] != samples or array.size != samples):
        raise ArgumentError(
            f"{name} has shape {array.shape}, but the number of samples is {samples}; "
            "give one number, or one for each sample of a TensorList"
        )
    return array.reshape(samples) if array.ndim > 1 else array
