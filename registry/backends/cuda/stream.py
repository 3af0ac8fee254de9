"""Streams: ours, each device's default one, and torch's and CuPy's."""

from collections import deque
from collections.abc import Callable
from numbers import Integral
from operator import attrgetter
from typing import Any

from registry.backends.cuda.executor import CudaExecutor, default_executor, known
from registry.backends.cuda.runtime import as_device, current_device, gpu_at
from registry.core.errors import ArgumentError, SignatureError

_recently_adopted: deque[CudaExecutor] = deque(maxlen=64)


class Stream:
    """A non-blocking queue of work on one GPU, by default the current one.

    Pass it as `stream=`. Work on a Tensor is ordered across streams for you.
    """

    def __init__(self, device: int | None = None) -> None:
        self._queue = gpu_at(as_device(device)).new_queue()
        self._executor = CudaExecutor(self._queue)

    @property
    def device(self) -> int:
        """The GPU's index."""
        return self._queue.gpu.number

    def synchronize(self) -> None:
        """Wait until all the work given so far is done."""
        self._queue.gpu.call("cuStreamSynchronize", self._queue.handle)
        self._queue.gpu.return_borrowed()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._queue.handle

    def __repr__(self) -> str:
        return f"<Stream {self._queue.handle:#x} on GPU {self.device}>"

    def __reduce__(self) -> Any:
        raise SignatureError("a Stream belongs to its process, and cannot be pickled or copied")


_executor_of: Callable[[Stream], CudaExecutor] = attrgetter("_executor")


def _handle_of(stream: Any) -> int:
    if protocol := getattr(stream, "__cuda_stream__", None):
        match protocol() if callable(protocol) else protocol:
            case (0, Integral() as number) if 0 <= int(number) < 2**64:
                return int(number)
            case other:
                raise SignatureError(f"__cuda_stream__ must give (0, a handle), not {other!r}")
    for name in ("cuda_stream", "ptr"):  # older releases of torch and CuPy
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    raise SignatureError(
        f"stream must be a registry.Stream, or a stream of torch or CuPy, not {stream!r}"
    )


def device_of_stream(stream: Any) -> int | None:
    """The GPU that a stream belongs to, if it says. CuPy's default stream says -1."""
    if isinstance(stream, Stream):
        return stream.device
    indices = (getattr(stream, name, None) for name in ("device_index", "device_id"))
    return next((index for index in indices if isinstance(index, int) and index >= 0), None)


def as_executor(stream: Any, device: int | None) -> CudaExecutor:
    """The executor of a user's stream. `device` defaults to the stream's, else the current one."""
    if stream is None:
        return default_executor(current_device() if device is None else device)
    own = device_of_stream(stream)
    if None not in (own, device) and own != device:
        raise ArgumentError(
            f"the stream is on GPU {own}, but the work is on GPU {device}; use a stream of that GPU"
        )
    if isinstance(stream, Stream):
        return _executor_of(stream)
    handle = _handle_of(stream)
    if device is None:
        device = current_device() if own is None else own
    if adopted := known(device, handle):
        return adopted
    adopted = CudaExecutor(gpu_at(device).queue(handle, owner=stream))
    _recently_adopted.append(adopted)
    return adopted
