"""Lets the native runtime read another library's arrays, as through DLPack's C exchange table."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from registry.backends.interface import Device
from registry.backends.native import native
from registry.core import meaning
from registry.core.dtypes import Array, NumPyType
from registry.tensor import dlpack, versions

#: DLDataTypeCode by a dtype's kind.
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


class Attributes(NamedTuple):
    """How to read a type of array that lacks the table."""

    dlpack_type: int
    #: From an array to its address, shape, strides, dtype and device's number.
    read: Callable[[Any], Any]
    #: From that number to the library's current stream there, whose `ptr` is its handle.
    current_stream: Callable[[int], Any]


class Producer(NamedTuple):
    """A type of array that C can read. registry/native/exchange.c reads this."""

    table: Any
    #: Functions of a tensor, each with the very object that it must give.
    guards: list[tuple[Callable[[Any], Any], Any]]
    #: None if C may not write to such a tensor, since the table does not say which are read-only.
    mark_written: Callable[[Sequence[Any]], None] | None
    #: Those met so far, by 16 times their DLDataTypeCode plus their size.
    dtypes: dict[int, NumPyType]
    attributes: Attributes | None = None


def _producer(kind: type, table: Any) -> Producer | None:
    torch = sys.modules.get("torch")
    if not torch or kind not in (torch.Tensor, torch.nn.Parameter):
        return Producer(table, [], None, {}) if meaning.is_only_numbers(kind) else None
    # The table itself refuses tensors with no strided memory. These it would export.
    level = partial(getattr, torch.autograd.forward_ad, "_current_level")
    guards = [(attrgetter("requires_grad"), False), (torch.Tensor.is_neg, False), (level, -1)]
    in_c = getattr(torch._C, "_increment_version", None)  # what the public function calls
    return Producer(table, guards, in_c or versions.mark_written, {})


def admit(tensor: Any, view: Array, device: Device) -> None:
    """Have C read the tensors of this one's type and dtype, now that Python has read one."""
    kind, producers, dtype = type(tensor), native().producers, view.dtype
    if (cupy := sys.modules.get("cupy")) and kind is cupy.ndarray and kind not in producers:
        read = attrgetter("data.ptr", "shape", "strides", "dtype", "data.device_id")
        own = Attributes(device.backend.dlpack_types[0], read, cupy.cuda.get_current_stream)
        producers[kind] = Producer(None, [], deque(maxlen=0).extend, {}, own)  # it has no versions
    table = getattr(kind, "__dlpack_c_exchange_api__", None)
    if table is not None and (producer := producers.get(kind) or _producer(kind, table)):
        code = dlpack.NARROW_FLOATS.get(dtype.name) or _TYPE_CODES[dtype.kind]
        # Only a program that has complex tensors pays for the test of torch's lazy conjugates.
        guard: Any = getattr(kind, "is_conj", None), False
        if dtype.kind == "c" and guard[0] and guard not in producer.guards:
            producer.guards.append(guard)
        producer.dtypes[16 * code + dtype.itemsize] = dtype
        producers[kind] = producer
