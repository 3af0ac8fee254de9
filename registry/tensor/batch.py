"""TensorList: samples of different shapes in one buffer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from operator import index
from typing import Any, Self

import numpy as np

from registry.backends.device_views import device_of
from registry.backends.interface import HOST
from registry.core import meaning
from registry.core.dtypes import FLOAT32, Array, Shape
from registry.core.errors import ArgumentError, DTypeError, SampleIndexError, SignatureError
from registry.tensor import transfer
from registry.tensor.device_site import locate
from registry.tensor.tensor import Placed, Tensor


class Extents:
    """A batch's shapes, which never change, and which batches of the same shapes share."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.shapes = tuple(shapes)
        #: Where each sample starts, in elements, and then where the last one ends.
        self.offsets: Array = np.cumsum([0, *map(math.prod, shapes)], dtype=np.int64)
        #: What ops have found out about the shapes, so that a warm call need not walk them.
        self.verified: set[object] = set()


class TensorList(Placed):
    """A batch of samples with one dtype and rank, copied end to end into one buffer.

    The samples are arrays of any kind, all on one place. On a GPU they are gathered on `stream`.
    """

    __slots__ = ("_extents", "_offsets")

    def __init__(self, samples: Iterable[Any], *, stream: Any = None) -> None:
        if not isinstance(samples, Iterable) or isinstance(samples, str | bytes):
            raise SignatureError(f"samples must be a list of arrays, not {type(samples).__name__}")
        if not isinstance(samples, list):  # else each sample is checked below
            meaning.check_numbers(samples, "samples")
        given = list(samples)
        site = locate(given, {"stream": stream})
        arrays = [site.array(sample, f"sample {k}") for k, sample in enumerate(given)]
        for k, array in enumerate(arrays):
            _check_like_first(k, array, arrays[0])
        self._extents = Extents([array.shape for array in arrays])
        dtype = arrays[0].dtype.newbyteorder("=") if arrays else FLOAT32
        self._array = site.empty((int(self._extents.offsets[-1]),), dtype)
        self._offsets = site.constant(self._extents.offsets)
        for k, array in enumerate(arrays):
            site.copy(self._sample(k), array)
        site.bound(None)()

    def _like(self, array: Array, offsets: Array) -> Self:
        made = type(self).__new__(type(self))
        made._array, made._extents, made._offsets = array, self._extents, offsets
        return made

    def _holding(self, array: Array, stream: Any) -> Self:
        offsets, device = self._extents.offsets, device_of(array)
        if device != HOST:
            offsets = transfer.copied(offsets, device.executor(stream))
        return self._like(array, offsets)

    def _sample(self, k: int) -> Array:
        start, end = self._extents.offsets[k : k + 2]
        return self._array[start:end].reshape(self._extents.shapes[k])

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self._extents.shapes

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, position: int) -> Tensor:
        """A view of one sample."""
        try:
            return Tensor._of(self._sample(range(len(self))[index(position)]))
        except TypeError:
            raise SignatureError(f"a TensorList's index must be an int, not {position!r}") from None
        except IndexError:
            raise SampleIndexError(f"there is no sample {position} among {len(self)}") from None

    def __iter__(self) -> Iterator[Tensor]:
        return (self[k] for k in range(len(self)))

    def __reduce__(self) -> Any:
        return _restored, ([sample.numpy() for sample in self.to("cpu")], self.place)

    def __repr__(self) -> str:
        return f"<TensorList of {len(self)} {self.dtype} samples on {device_of(self._array)}>"


def _check_like_first(k: int, array: Array, first: Array) -> None:
    if array.dtype.name != first.dtype.name:
        raise DTypeError(
            f"sample {k} has dtype {array.dtype.name}, but sample 0 has {first.dtype.name}; "
            "a TensorList has one dtype"
        )
    if array.ndim != first.ndim:
        raise ArgumentError(
            f"sample {k} has shape {array.shape}, but sample 0 has shape {first.shape}; "
            "a TensorList has one rank, also for its empty samples"
        )


def _restored(samples: list[Array], place: str) -> TensorList:
    return TensorList(samples).to(place)
