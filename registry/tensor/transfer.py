"""Copies between places. Each is ordered on a stream, after the work that produced its source."""

from typing import Any

import numpy as np

from registry.backends import launcher, loader
from registry.backends.cuda import staging
from registry.backends.cuda.stream import Stream, as_stream
from registry.backends.native import native
from registry.codegen.spec import Spec
from registry.core.dtypes import AnyDType, Array, DType, as_dtype, listed, numpy_type
from registry.core.keys import Key, Layout, Place
from registry.formula.formula import Formula, Option
from registry.tensor import views
from registry.tensor.views import DeviceView, storage_of


def cast(x: Any, dtype: AnyDType) -> Any:
    """x converted to `dtype`, as by `astype`."""
    return x.astype(numpy_type(as_dtype(dtype)))


_CAST = Formula(cast, 1)


def converting_call(to: Array, source: Any, stream: Stream) -> Any:
    """A launch of `ops.cast` between two arrays on one GPU, of any strides."""
    trace = _CAST.trace((source.dtype, Option(to.dtype)))
    dtype = listed(source.dtype) or DType.int32
    spec = Spec(Key("cast", Place.cuda, dtype, Layout.plain, None), trace.program)
    ready = launcher.make_launcher(loader.load(spec).address, spec.symbol, trace, 2)
    return launcher.bind(ready, (source, None), (to,), (None, stream._launch))


def send(to: Array, source: Array, stream: Stream) -> None:
    """From the host into dense device memory that the stream has claimed."""
    if source.dtype != to.dtype or source.strides != to.strides:
        ready = views.empty(to.shape, to.dtype, to, None)
        np.copyto(ready, source, casting="unsafe")
        source = ready
    staging.upload(stream._queue, native().address(to), native().address(source), to.nbytes)


def _dense(view: Array, stream: Stream) -> Array:
    """The view, or a dense copy, ready to be read on a stream of its GPU."""
    storage_of(view).claim(stream._queue)
    if views.is_dense(view):
        return view
    gathered = views.empty(view.shape, view.dtype, None, stream)
    converting_call(gathered, view, stream)()
    return gathered


def to_host(array: Array, stream: Any = None) -> Array:
    """Waits for the copy. A host array is returned as it is."""
    if not isinstance(array, DeviceView):
        return array
    storage = storage_of(array)
    ordered = as_stream(stream or storage.writer, storage.device)
    source = _dense(array, ordered)
    result = views.empty(source.shape, source.dtype, source, None)
    if result.size:
        address = native().address
        ordered._queue.do("download", address(result), address(source), result.nbytes)
    return result


def to_device(array: Array, stream: Stream) -> Array:
    """A new copy on the stream's GPU, from the host or any GPU. It keeps a dense memory order."""
    device = views.device_of(array)
    if device is None:
        like = array if views.is_dense(array) else None
        result = views.empty(array.shape, array.dtype.newbyteorder("="), like, stream)
        send(result, array, stream)
        return result
    nearby = stream if device == stream.device else as_stream(storage_of(array).writer, device)
    source = _dense(array, nearby)
    result = views.empty(source.shape, source.dtype, source, stream)
    if result.size:
        storage_of(source).claim(stream._queue)
        address = native().address
        stream._queue.do("copy", address(result), address(source), result.nbytes, device)
    return result
