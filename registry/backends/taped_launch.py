"""A launch whose struct has words that follow from sizes on a tape, or from addresses."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.backends.native import native
from registry.backends.symbolic_array import Address, SymbolicArray
from registry.core.tape import CannotTape, Taped, one_step, present, same, simplest, stays_equal

#: As KR_MAX_RANK in kr/abi.h.
_MOST_AXES = 32


class TapedLaunch(NamedTuple):
    """A plan of at most one step, and the words that `native().filled` must set in a copy of it."""

    plan: Any
    #: Each is a word's position, and an int, a Taped or an Address.
    words: list[tuple[int, Any]]
    result: Any = None

    @property
    def symbol(self) -> str:
        return str(self.plan.symbol)


def bind_words(
    entry: int, symbol: str, words: Sequence[Any], codes: str, held: Any, device: Any
) -> TapedLaunch:
    """As `native().bind_packed`, for a struct's members as `native().pack` takes them."""
    fixed, changing = [], []
    for k, (word, code) in enumerate(zip(map(simplest, words), codes, strict=True)):
        if type(word) is SymbolicArray:
            word = Address(word.memory, word.offset)
        if type(word) is Taped and code == "d":
            word = _bits_of(word)
        if type(word) in (Taped, Address):
            changing.append((k, word))
            word = None if code == "P" else 0
        fixed.append(word)
    module = native()
    packed = module.pack(tuple(fixed), codes)
    return TapedLaunch(module.bind_packed(entry, symbol, packed, codes, held, device), changing)


@one_step
def _bits_of(number: Any) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def bind_frame(
    launcher: Any, parameters: Sequence[Any], outs: Sequence[Any], device: Any
) -> TapedLaunch:
    """As a Launcher's `bind`, for SymbolicArrays.

    It is bound to arrays of one element, which leaves only the space and the operands to set.
    """
    module, shape = native(), outs[0].shape if type(outs[0]) is SymbolicArray else None
    if any(type(each) is not SymbolicArray or each.shape != shape for each in outs):
        raise CannotTape("a formula sums or allocates its result")
    arrays: dict[int, SymbolicArray] = {}

    def small(given: Any) -> Any:
        if type(given) is not SymbolicArray:
            return given
        rank = min(given.ndim, 1)
        arrays[module.address(made := np.zeros((1,) * rank, given.dtype))] = given
        return made

    plan = launcher.bind(tuple(map(small, parameters)), tuple(map(small, outs)), device)
    if plan is NotImplemented:
        raise CannotTape("a formula reads an array of its own")
    result = tuple(outs) if type(module.result(plan)) is tuple else outs[0]
    if not outs[0].size:
        return TapedLaunch(module.sequence((), plan.symbol, None), [], result)
    [(_, _, packed, codes)] = module.launches(plan)
    words = memoryview(packed).cast("q")
    operands = {k: arrays.get(words[k]) for k, code in enumerate(codes) if code == "P"}
    found = {k: each for k, each in operands.items() if each is not None}
    return TapedLaunch(plan, list(_frame_words(outs[0], found)), result)


def _frame_words(
    lead: SymbolicArray, operands: dict[int, SymbolicArray]
) -> Iterator[tuple[int, Any]]:
    """What `lay_out` of native/frame.c writes. It keeps an axis whose size is 1 only for now."""
    strides = [each.strides_in(lead.shape) for each in operands.values()]
    offsets = [each.offset for each in operands.values()]
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis in sorted(range(lead.ndim), key=lambda k: (abs(present(lead.strides[k])), -k)):
        if same(size := lead.shape[axis], 1):
            continue
        own = [each[axis] for each in strides]
        if lead.strides[axis] < 0:
            offsets = [at + step * (size - 1) for at, step in zip(offsets, own, strict=True)]
            own = [-step for step in own]
        joined = [step * sizes[-1] for step in steps[-1]] if sizes else None
        if stays_equal(own, joined):
            sizes[-1] *= size
        else:
            sizes.append(size)
            steps.append(own)
    if len(sizes) > _MOST_AXES:
        raise CannotTape("the result has too many axes")
    yield 0, max(len(sizes), 2)
    yield from enumerate(sizes, 1)
    for k, (word, array) in enumerate(operands.items()):
        yield word, Address(array.memory, offsets[k])
        yield from ((word + axis, own[k]) for axis, own in enumerate(steps, 1))
