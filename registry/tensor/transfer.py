"""Copies between places, each ordered after the work that produced its source."""

from collections.abc import Iterable
from typing import Any

from registry.backends import launcher, loader
from registry.backends.device_views import DeviceView, device_of
from registry.backends.interface import (
    HOST,
    DeviceExecutor,
    Executor,
    backend_for,
)
from registry.codegen.spec import Spec
from registry.core.dtypes import AnyDType, Array, DType, as_dtype, numpy_type
from registry.core.keys import Key, Layout, Place
from registry.formula.formula import Formula, Option
from registry.tensor.layout import empty_in_order, is_dense


def cast(x: Any, dtype: AnyDType) -> Any:
    """x converted to `dtype`, as by `astype`."""
    return x.astype(numpy_type(as_dtype(dtype)))


_CAST = Formula(cast, 1)


def converting_call(to: Array, source: Any, executor: Executor) -> Any:
    """A launch of `ops.cast` between two arrays on the executor's device, of any strides."""
    trace, backend = _CAST.trace((source.dtype, Option(to.dtype))), executor.device.backend
    key = Key("cast", backend.place, DType(source.dtype), Layout.plain, backend.choose_isa())
    spec = Spec(key, trace.program)
    ready = launcher.make_launcher(loader.load(spec).address, spec.symbol, trace, 2)
    return launcher.bind(ready, (source, None), (to,), executor.native_device)


def assign(to: Array, source: Array, executor: Executor) -> None:
    """Fill dense memory that the executor has claimed, from the host or from its own device."""
    if isinstance(source, DeviceView):
        executor.claim(source)
        converting_call(to, source, executor)()
    else:
        executor.upload(to, source)


def _dense(array: Array, executor: Executor) -> Array:
    """The array, or a dense copy, ready to be read by an executor of its device."""
    executor.claim(array)
    if is_dense(array):
        return array
    gathered = executor.empty(array.shape, array.dtype)
    converting_call(gathered, array, executor)()
    return gathered


def to_host(array: Array, stream: Any = None) -> Array:
    """Copy an array to the host, on a user's stream or its writer's, and wait for that.

    A host array is returned as it is.
    """
    if not isinstance(array, DeviceView):
        return array
    device = device_of(array)
    executor = device.executor(stream) if stream else device.backend.last_writer(array)
    assert isinstance(executor, DeviceExecutor)
    source = _dense(array, executor)
    result = empty_in_order(source.shape, source.dtype, source, HOST.executor())
    if result.size:
        executor.download(result, source)
    return result


def copied(array: Array, executor: Executor) -> Array:
    """A new copy on the executor's device, from anywhere. It keeps a dense memory order."""
    origin = device_of(array)
    if origin.place != executor.device.place or not isinstance(executor, DeviceExecutor):
        array = to_host(array)
        like = array if is_dense(array) else None
        result = empty_in_order(array.shape, array.dtype.newbyteorder("="), like, executor)
        executor.upload(result, array)
        return result
    nearby = executor if origin == executor.device else origin.backend.last_writer(array)
    source = _dense(array, nearby)
    result = empty_in_order(source.shape, source.dtype, source, executor)
    if result.size:
        executor.claim(source)
        executor.copy(result, source)
    return result


def duplicate(array: Array) -> Array:
    """A new copy on the array's own device. The host's is C-contiguous."""
    if isinstance(array, DeviceView):
        return copied(array, device_of(array).executor())
    return array.copy()


def moved(array: Array, place: Place | str | None, stream: Any, number: int | None) -> Array:
    """The array where a user's `.to()` wants it: itself, if it is there already."""
    origin = device_of(array)
    if place is None:  # a number alone takes a host array to the first place that has devices
        numbered = next(each for each in Place if each != HOST.place)
        place = numbered if origin == HOST and number is not None else origin.place
    executor = backend_for(Place(place)).destination(stream, number, origin)
    if executor.device == HOST:
        return to_host(array, stream)
    if executor.device != origin:
        return copied(array, executor)
    if stream is not None:
        executor.claim(array)
    return array


class _Fetched:
    """Device memory that is copied to the host if a check comes to read it."""

    def __init__(self, view: Array) -> None:
        self._view = view

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return to_host(self._view)


def readable(values: Iterable[Any]) -> list[Any]:
    """The values, with each device array as something that `np.asarray` can read."""
    return [_Fetched(each) if isinstance(each, DeviceView) else each for each in values]
