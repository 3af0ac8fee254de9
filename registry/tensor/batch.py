"""TensorList: samples of different shapes in one buffer."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, index
from typing import Any, NamedTuple, Self

import numpy as np

from registry.backends.device_views import device_of
from registry.backends.interface import HOST
from registry.core import meaning
from registry.core.dtypes import FLOAT32, Array, Shape
from registry.core.errors import ArgumentError, DTypeError, SampleIndexError, SignatureError
from registry.tensor import transfer
from registry.tensor.device_site import locate
from registry.tensor.layout import LaidOutArray
from registry.tensor.tensor import Placed, Tensor


class Extents:
    """A batch's shapes, which never change, and which batches of the same shapes share."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.shapes = tuple(shapes)
        #: Where each sample starts, in elements, and then where the last one ends.
        self.offsets: Array = np.cumsum([0, *map(math.prod, shapes)], dtype=np.int64)
        #: What ops have found out about the shapes, so that a warm call need not walk them.
        self.verified: set[object] = set()


class Batch(NamedTuple):
    """What a TensorList holds."""

    array: Array  # the samples, end to end
    extents: Extents
    offsets: Array  # those of `extents`, on the array's device

    def sample(self, k: int) -> Array:
        start, end = self.extents.offsets[k : k + 2]
        return self.array[start:end].reshape(self.extents.shapes[k])


def _gathered(samples: Iterable[Any], stream: Any) -> Batch:
    if not isinstance(samples, Iterable) or isinstance(samples, str | bytes):
        raise SignatureError(f"samples must be a list of arrays, not {type(samples).__name__}")
    if not isinstance(samples, list):  # else each sample is checked below
        meaning.check_numbers(samples, "samples")
    given = list(samples)
    site = locate(given, {"stream": stream})
    arrays = [site.array(sample, f"sample {k}") for k, sample in enumerate(given)]
    for k, array in enumerate(arrays):
        _check_like_first(k, array, arrays[0])
    extents = Extents([array.shape for array in arrays])
    dtype = arrays[0].dtype.newbyteorder("=") if arrays else FLOAT32
    memory = site.empty((int(extents.offsets[-1]),), dtype)
    batch = Batch(memory, extents, site.constant(extents.offsets))
    for k, array in enumerate(arrays):
        site.copy(batch.sample(k), array)
    site.bound(None)()
    return batch


class TensorList(Placed):
    """A batch of samples with one dtype and rank, copied end to end into one buffer.

    The samples are arrays of any kind, all on one place. On a GPU they are gathered on `stream`.
    """

    __slots__ = ("_batch",)

    def __init__(self, samples: Iterable[Any], *, stream: Any = None) -> None:
        self._batch = samples if isinstance(samples, Batch) else _gathered(samples, stream)
        self._array = self._batch.array

    def _holding(self, array: Array, stream: Any) -> Self:
        extents, device = self._batch.extents, device_of(array)
        offsets = extents.offsets
        if device != HOST:
            offsets = transfer.copied(offsets, device.executor(stream))
        return type(self)(Batch(array, extents, offsets))

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self._batch.extents.shapes

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, position: int) -> Tensor:
        """A view of one sample."""
        try:
            return Tensor(LaidOutArray(self._batch.sample(range(len(self))[index(position)])))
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


#: The way to what users do not see of a TensorList.
batch_of: Callable[[TensorList], Batch] = attrgetter("_batch")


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
