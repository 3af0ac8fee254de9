"""Tensor: an array that knows its place and layout."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Self

import numpy as np

from registry.backends.device_views import device_of
from registry.backends.interface import HOST
from registry.backends.launcher import as_in_numpy
from registry.core.dtypes import Array, DType, Shape, as_dtype
from registry.core.errors import ArgumentError, DTypeError, ExportError, SignatureError
from registry.core.keys import Layout, Place
from registry.tensor import dlpack, transfer
from registry.tensor.copying import Copier
from registry.tensor.layout import LaidOutArray


class Placed:
    """What a Tensor and a TensorList share: one array, on the host or a GPU."""

    __slots__ = ("__weakref__", "_array")
    _array: Array

    @property
    def dtype(self) -> DType:
        return as_dtype(self._array.dtype)

    @property
    def place(self) -> Place:
        return device_of(self._array).place

    @property
    def device(self) -> int | None:
        """The GPU's index, or None on the CPU."""
        return device_of(self._array).number

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def to(
        self, place: Place | str | None = None, stream: Any = None, *, device: int | None = None
    ) -> Self:
        """A copy on `place`, or this very object if it is there already.

        The copy is ordered on `stream`, after the work that produced it. A copy to the CPU is
        complete on return. The GPU is `device`, else the stream's, else the current one.
        """
        array = transfer.moved(self._array, place, stream, device)
        return self if array is self._array else self._holding(array, stream)

    def _holding(self, array: Array, stream: Any) -> Self:
        """An object like this one, around a copy of its array on another device."""
        raise NotImplementedError


class Tensor(Placed):
    """An array on the CPU or a GPU. `registry.asarray` makes one, and ops return them."""

    __slots__ = ("_details",)
    #: None if the array says it all, and registry/native/device.c can then read and make Tensors.
    _details: tuple[LaidOutArray, Sequence[Any]] | None

    def __init__(self, laid: object = None, torch_tensors: Sequence[Any] = (), /) -> None:
        if not isinstance(laid, LaidOutArray):  # which only the package has
            raise SignatureError("make a Tensor with registry.asarray")
        is_bare = laid.layout == Layout.plain and not torch_tensors
        self._array, self._details = laid.array, None if is_bare else (laid, torch_tensors)

    @property
    def _laid(self) -> LaidOutArray:
        return self._details[0] if self._details else LaidOutArray(self._array)

    @property
    def _torch_tensors(self) -> Sequence[Any]:
        """The torch tensor whose memory this is, if any, which must hear of each write."""
        return self._details[1] if self._details else ()

    def _holding(self, array: Array, stream: Any) -> Self:
        return type(self)(self._laid.holding(array))

    @property
    def shape(self) -> Shape:
        """The logical shape, which is NCHW in every layout."""
        return (self._details[0] if self._details else self._array).shape

    @property
    def layout(self) -> Layout:
        return self._details[0].layout if self._details else Layout.plain

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Self:
        """A view in the same layout, such as `t[:, 16:48]` to use as an `out`."""
        slices, laid = key if isinstance(key, tuple) else (key,), self._laid
        if len(slices) > len(self.shape) or not all(isinstance(each, slice) for each in slices):
            raise SignatureError(f"a Tensor's index is a slice for each axis, not {key!r}")
        for axis, taken in enumerate(slices):
            step = as_in_numpy(taken.indices, self.shape[axis])[2]
            if step < 1 or (step > 1 and axis == 1 and laid.block):
                raise ArgumentError(
                    f"axis {axis} of this Tensor cannot be taken in steps of {step}"
                )
            laid = laid.part(axis, taken)
        return type(self)(laid, self._torch_tensors)

    def numpy(self) -> Array:
        """In the logical shape. It is a view, unless the Tensor is blocked or on a GPU.

        From a GPU, this waits for the work that writes the Tensor.
        """
        host = self._laid.holding(transfer.to_host(self._array))
        if not host.block:
            return host.array.view()
        result = np.empty(host.shape, host.dtype)
        for call in Copier(HOST.executor()).calls(LaidOutArray(result), host):
            call()
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if (device := device_of(self._array)) != HOST:
            raise DTypeError(f"this Tensor is on {device}; call .numpy() to copy it")
        if copy is False and self._laid.block:
            raise ArgumentError(f"a Tensor in {self.layout} cannot be an array without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.label(device_of(self._array))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        array = self._array
        if self._laid.block:
            raise ExportError(
                f"DLPack has no {self.layout}; use registry.asarray(t, layout='plain')"
            )
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != dlpack.label(HOST) or copy is False:
                raise ExportError(f"this Tensor is on {device_of(self._array)}; move it with .to()")
            array, stream = self.numpy(), None
        elif copy:
            array = transfer.duplicate(array)
        return dlpack.export(array, stream, max_version, copied=array is not self._array)

    def __reduce__(self) -> Any:
        return _restored, (self._laid.holding(transfer.to_host(self._array)), self.place)

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)} {self.layout} on {device_of(self._array)}>"


#: The ways to what users do not see of a Tensor. `array_of` also takes a TensorList.
array_of: Callable[[Placed], Array] = attrgetter("_array")
laid_of: Callable[[Tensor], LaidOutArray] = attrgetter("_laid")
torch_tensors_of: Callable[[Tensor], Sequence[Any]] = attrgetter("_torch_tensors")


def _restored(laid: LaidOutArray, place: Place) -> Tensor:
    return Tensor(laid).to(place)
