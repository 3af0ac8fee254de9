"""Streams: ours, each device's default one, and torch's and CuPy's."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Integral
from typing import Any
from weakref import WeakValueDictionary

from registry.backends.cuda import runtime as cuda
from registry.backends.cuda.memory import Pooled, return_borrowed
from registry.core import forks
from registry.core.errors import ArgumentError, SignatureError

#: The order of a sum's additions depends on this, so it is the same for every stream.
_SCRATCH_BYTES = 2**20
#: 0 and 1 name the default stream, and it is ordered with 2, which is a different one a thread.
_DEFAULT_HANDLES = (0, 1, 2)

_known: WeakValueDictionary[tuple[int, int], "Stream"] = WeakValueDictionary()
_recently_adopted: deque["Stream"] = deque(maxlen=64)


class Stream:
    """A non-blocking queue of work on one GPU, by default the current one.

    Pass it as `stream=`. Work on a Tensor is ordered across streams for you.
    """

    def __init__(self, device: int | None = None) -> None:
        self._open(cuda.Queue(cuda.as_device(device)))

    def _open(self, queue: cuda.Queue) -> "Stream":
        self._queue = queue
        #: Held across a call's uploads and launches, which share this stream's buffers.
        self._lock = forks.reentrant_lock()
        self._buffers: dict[int, Pooled] = {}
        self._scratch: Pooled | None = None
        _known[queue.device, queue.handle] = self
        return self

    @property
    def device(self) -> int:
        """The GPU's index."""
        return self._queue.device

    def synchronize(self) -> None:
        """Wait until all the work given so far is done."""
        self._queue.do("finish_stream")
        return_borrowed()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._queue.handle

    def __repr__(self) -> str:
        return f"<Stream {self._queue.handle:#x} on GPU {self.device}>"

    def __reduce__(self) -> Any:
        raise SignatureError("a Stream belongs to its process, and cannot be pickled or copied")

    def _buffer(self, slot: int, nbytes: int) -> Pooled:
        """Memory that each call on this stream may use in its turn."""
        if slot not in self._buffers or self._buffers[slot].nbytes < nbytes:
            self._buffers[slot] = Pooled(self._queue, max(2**16, 1 << nbytes.bit_length()))
        return self._buffers[slot]

    def _launch(self, symbol: str, entry: int, arguments: int) -> None:
        self._launch_all(symbol, [entry, arguments], 1)

    def _launch_all(self, what: str, pairs: Any, count: int) -> None:
        queue, runtime = self._queue, cuda.runtime()
        scratch = self._scratch = self._scratch or Pooled(queue, _SCRATCH_BYTES)
        status = runtime.lib.kr_launch(
            queue.device, queue.handle, pairs, count, scratch.address, _SCRATCH_BYTES
        )
        runtime.check(status, what)

    def _sequence(self, launches: Sequence[tuple[int, int]], held: object) -> Callable[[], None]:
        """One call that makes them all in C. `held` keeps their arguments valid."""
        pairs = cuda.runtime().ffi.new("uintptr_t[]", [each for pair in launches for each in pair])

        def replay(held: object = held) -> None:
            with self._lock:
                self._launch_all("a step of the plan", pairs, len(launches))

        return replay


@cache
def _default(device: int) -> Stream:
    return Stream.__new__(Stream)._open(cuda.Queue(device, 0))


def known(device: int, handle: int) -> Stream | None:
    """The stream with this handle, if we hold something that keeps it valid."""
    return _default(device) if handle in _DEFAULT_HANDLES else _known.get((device, handle))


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
    """CuPy's default stream says -1."""
    if isinstance(stream, Stream | cuda.Queue):
        return stream.device
    indices = (getattr(stream, name, None) for name in ("device_index", "device_id"))
    return next((index for index in indices if isinstance(index, int) and index >= 0), None)


def as_stream(stream: Any, device: int | None) -> Stream:
    """None is the default stream. With no `device`, it is the stream's, or else the current one."""
    if stream is None:
        return _default(cuda.current_device() if device is None else device)
    own = device_of_stream(stream)
    if None not in (own, device) and own != device:
        raise ArgumentError(
            f"the stream is on GPU {own}, but the work is on GPU {device}; use a stream of that GPU"
        )
    if isinstance(stream, Stream):
        return stream
    if isinstance(stream, cuda.Queue):  # its Stream may be gone
        return known(stream.device, stream.handle) or Stream.__new__(Stream)._open(stream)
    handle = _handle_of(stream)
    if device is None:
        device = cuda.current_device() if own is None else own
    if adopted := known(device, handle):
        return adopted
    adopted = Stream.__new__(Stream)._open(cuda.Queue(device, handle, owner=stream))
    _recently_adopted.append(adopted)
    return adopted
